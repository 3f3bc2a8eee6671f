"""The pace of a scan, as a decision on a simulated clock."""

import pytest

from dynapoll.dynamodb.scan_pace import ScanPace, default_rate, segments_for, units_of
from tests.support.stream import Capacity


def scan(pace, seconds, *, segments=1, latency=0.02, item_units=0.25, start=0):
    """Scans an endless table. Returns the time, segment and units of each request."""
    sent, out, now = [], {}, start
    while now < start + seconds or out:
        times = {n: out[n][0].sent_at + latency for n in out}
        if now < start + seconds:
            times = {n: max(pace.due(n), now) for n in range(segments)} | times
        now = times[segment := min(times, key=times.get)]
        if segment in out:
            permit, items = out.pop(segment)
            pace.end(permit, now, max(items * item_units, 1), items, int(items * item_units * 4096))
        else:
            permit = pace.begin(segment, now)
            items = min(permit.limit or 10**9, int(256 / item_units))
            out[segment] = permit, items
            sent.append((now, segment, max(items * item_units, 1)))
    return sent


def rate_of(sent, start, end):
    return sum(units for time, _, units in sent if start <= time < end) / (end - start)


def throttle(pace, now):
    return pace.throttled(pace.begin(0, now), now)


@pytest.mark.parametrize(
    ("provisioned", "most", "rate"), [(100, -1, 50), (1, -1, 0.5), (0, 400, 200), (0, -1, 6000)]
)
def test_the_default_is_half_of_the_tables_capacity(provisioned, most, rate):
    description = {
        "ProvisionedThroughput": {"ReadCapacityUnits": provisioned},
        "OnDemandThroughput": {"MaxReadRequestUnits": most},
    }
    assert (default_rate(description), default_rate({})) == (rate, 6000)


def test_the_segments_follow_from_the_rate():
    assert [segments_for(rate) for rate in (0.5, 375, 376, 6000, 1e9)] == [1, 1, 2, 16, 16]


def test_a_read_costs_what_its_reply_says_or_else_its_size():
    assert units_of({"ConsumedCapacity": {"CapacityUnits": 7.5}}, 1) == 7.5
    assert (units_of({}, 4097), units_of({}, 0)) == (2, 1)


@pytest.mark.parametrize("latency", [0.01, 0.6])
@pytest.mark.parametrize("item_units", [0.05, 1, 100])
@pytest.mark.parametrize("units", [10, 100, 1000, 10_000])
def test_a_scan_gets_its_allowance_and_leaves_the_application_alone(units, item_units, latency):
    segments = segments_for(rate := units / 2)
    seconds = 3000 if units < 1000 else 100
    pace = ScanPace(rate, segments)
    sent = scan(pace, seconds, segments=segments, latency=latency, item_units=item_units)
    # Far less is banked than DynamoDB's 300 s, which would hide a scan that was too fast.
    table = Capacity(units, 800 + units, 800 + units, at=0, used=0.4 * units)
    for time, _, cost in sent:
        table.has_room(time)
        table.spend(cost)
    assert table.overdrafts == 0
    assert 0.9 * rate <= rate_of(sent, 10, seconds) <= 1.02 * rate


def test_the_first_500_units_are_free_and_then_a_page_is_a_seconds_allowance():
    sent = scan(ScanPace(5), 20, latency=0)
    assert 500 <= sum(units for time, _, units in sent if time == 0) <= 505
    assert {units for time, _, units in sent if time > 0} == {5}


def test_a_pause_earns_no_burst():
    scan(pace := ScanPace(50), 10)
    assert rate_of(scan(pace, 2, start=1000), 1000, 1002) <= 75


def test_a_segment_that_is_left_alone_keeps_to_1500_units_a_second():
    pace = ScanPace(6000, 16)
    assert rate_of(scan(pace, 20, latency=0.001), 1, 20) == pytest.approx(1500, rel=0.02)


def test_a_throttle_halves_the_rate_which_then_recovers_slowly():
    throttle(pace := ScanPace(100), 0)
    assert (pace.due(0), pace.held_back_by(0, 0)) == (1, "throttling")
    sent = scan(pace, 100)
    assert 50 <= rate_of(sent, 1, 11) <= 60
    assert rate_of(sent, 60, 100) == pytest.approx(100, rel=0.03)


def test_requests_that_are_throttled_together_halve_the_rate_once():
    pace = ScanPace(6000, 16)
    for permit in [pace.begin(segment, 0) for segment in range(16)]:
        assert not pace.throttled(permit, 0.1)
    assert 3000 <= rate_of(scan(pace, 7, segments=16, start=0.1), 2, 7) <= 3400


def test_throttling_is_reported_only_when_slowing_down_has_not_cured_it():
    pace = ScanPace(100)
    assert [throttle(pace, now) for now in range(9)] == [False] * 7 + [True] * 2
    pace.end(pace.begin(0, 9), 9, 1, 1, 1)
    assert not throttle(pace, 10)


@pytest.mark.parametrize(
    ("rate", "segments", "reason"), [(50, 1, "scan_rate"), (6000, 16, None), (6000, 1, None)]
)
def test_scan_rate_is_blamed_only_if_raising_it_would_help(rate, segments, reason):
    pace = ScanPace(rate, segments)
    assert pace.held_back_by(0, 0) is None
    pace.end(pace.begin(0, 0), 0, 700, 700, 0)
    assert (pace.due(0) > 0, pace.held_back_by(0, 0)) == (True, reason)


def test_scan_rate_is_not_blamed_when_every_segment_is_at_its_limit():
    pace = ScanPace(1e6, 16)
    scan(pace, 1, segments=16, latency=0.001)
    pace.begin(0, 2), pace.begin(1, 2)
    assert (pace.due(2) > 2, pace.held_back_by(2, 2)) == (True, None)
