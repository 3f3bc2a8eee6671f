"""The ways in which a real stream trips its readers, one at a time."""

import json
import time

import pytest

import dynapoll
from dynapoll import SourceError, StopReason
from dynapoll.checkpoints import delta
from dynapoll.testing import EventRecorder
from tests.streams.conftest import LISTED, codes, numbers, read
from tests.support.memory import MemoryStore
from tests.support.stream import DAY, HOUR

# Lineage


@pytest.mark.parametrize("ends_with_records", [True, False])
@pytest.mark.parametrize("looks_open", [True, False])
def test_a_parent_is_read_through_its_last_page_before_its_children(
    simulator, write, ends_with_records, looks_open
):
    simulator.page_size, simulator.ends_with_records = 2, ends_with_records
    for first in (0, 5, 10):
        write(*range(first, first + 5))
        for shard in simulator.open_shards:
            shard.looks_open = looks_open
            simulator.roll_over(shard, children=2)
    assert numbers(read(since="oldest")) == list(range(15))


@pytest.mark.parametrize(("children", "late"), [(1, 1), (2, 1), (2, 2)])
def test_a_child_that_is_listed_late_is_read_from_its_start(
    simulator, start, write, clock, children, late
):
    _, recorder = start(interval=5)
    simulator.roll_over(children=children, late=late)
    for key in range(20):
        write(key, key=key)
    clock.advance(LISTED)
    assert len(recorder.events) < 20
    simulator.settle()
    clock.advance(LISTED)
    assert sorted(numbers(recorder.events)) == list(range(20))


@pytest.mark.parametrize("shards", [1, 2])
def test_a_finish_waits_for_the_child_of_a_closed_shard(simulator, start, write, clock, shards):
    simulator.turn_on(shards=shards)
    poller, recorder = start()
    simulator.roll_over(late=1)
    for key in range(20):
        write(key, key=key)
    poller.finish(0)
    clock.advance(10)
    simulator.settle()
    clock.advance(LISTED)
    assert (poller.wait(5), len(recorder.events)) == (StopReason.FINISHED, 20)


@pytest.mark.parametrize("left_out", [0, 1])
def test_an_ancestor_that_one_listing_leaves_out_still_goes_first(simulator, write, left_out):
    simulator.page_size = 1
    for first in (0, 4):
        write(*range(first, first + 4))
        simulator.roll_over()
    write(8)
    simulator.left_out = {list(simulator.stream.shards)[left_out]}
    assert numbers(read(since="oldest")) == list(range(9))


def test_a_finished_shard_that_one_listing_leaves_out_is_not_read_again(
    simulator, start, write, clock
):
    _, recorder = start(interval=5)
    write(1)
    [child] = simulator.roll_over()
    clock.advance(LISTED)
    simulator.left_out = {child.parent}
    clock.advance(2 * LISTED)
    assert (numbers(recorder.events), simulator.left_out) == ([1], set())


def test_every_page_of_a_listing_is_read(simulator, write):
    for number in range(105):
        write(number)
        simulator.roll_over()
    assert numbers(read(since="oldest")) == list(range(105))


def test_a_finished_shard_is_forgotten_once_it_has_expired(simulator, start, clock, store):
    poller, _ = start(interval=30)
    [child] = simulator.roll_over()
    clock.advance(LISTED)
    assert child.parent in json.loads(store.load())["state"]["shards"]
    pass_hours(simulator, clock, 25)
    poller.stop_polling()
    assert list(json.loads(store.load())["state"]["shards"]) == [child.id]


# Pages and iterators


def test_a_long_run_of_empty_pages_only_delays_a_record(simulator, start, write, clock):
    simulator.empty_pages = 40
    _, recorder = start(interval=1)
    write(1)
    clock.advance(41)
    assert numbers(recorder.events) == [1]


def test_a_finish_reads_through_four_empty_pages_in_a_row(simulator, write):
    simulator.empty_pages, simulator.page_size = 4, 1
    write(1, 2, 3)
    assert numbers(read(since="oldest")) == [1, 2, 3]


@pytest.mark.parametrize("earlier", [[], [1]])
def test_an_expired_iterator_is_renewed_where_it_was(simulator, start, write, clock, earlier):
    _, recorder = start(interval=1)
    write(*earlier)
    clock.advance(1)
    write(2)
    simulator.skew += 16 * 60
    clock.advance(1)
    assert (numbers(recorder.events), codes(recorder)) == ([*earlier, 2], [])
    assert simulator.calls["GetShardIterator"] == 2


def test_sequence_numbers_are_compared_as_numbers(simulator, write, store):
    for number in range(12):
        write(number)
        assert numbers(read(since="oldest", checkpoint=store)) == [number]
    assert {len(str(record.sequence)) for record in simulator.open_shards[0].records} == {21, 22}


@pytest.mark.parametrize("operation", ["DescribeStream", "GetShardIterator", "GetRecords"])
def test_throttling_is_waited_out_and_reported_once_slowing_down_has_not_helped(
    simulator, start, write, clock, operation
):
    simulator.failures[operation] = ["LimitExceededException"] * 6
    _, recorder = start(stop_on_permanent_error=True)
    write(1)
    clock.advance(10)
    assert [error.retry_in for error in recorder.errors] == [1, 2, 4]
    assert numbers(recorder.events) == [1]


def test_an_idle_shard_costs_one_call_an_interval(simulator, start, clock):
    simulator.turn_on(shards=3)
    start(interval=2)
    clock.advance(2 * LISTED)
    simulator.calls.clear()
    clock.advance(60)
    assert simulator.calls == {"GetRecords": 3 * 30, "DescribeStream": 2}


@pytest.mark.parametrize("skew", [HOUR, -HOUR])
def test_now_is_by_the_servers_clock(simulator, write, skew):
    simulator.clock, simulator.skew = time.time, skew - 60
    write(1)
    simulator.skew = skew
    events = dynapoll.follow_table(30, lambda: True)
    write(2)
    assert numbers(events) == [2]


@pytest.mark.parametrize(
    ("view", "new", "old"),
    [
        ("NEW_AND_OLD_IMAGES", 2, 1),
        ("NEW_IMAGE", 2, None),
        ("OLD_IMAGE", None, 1),
        ("KEYS_ONLY", None, None),
    ],
)
def test_each_view_gives_what_it_has(simulator, write, caplog, view, new, old):
    simulator.turn_on(view)
    write(1, 2)
    _, event = read(since="oldest")
    assert (event.timestamp, event.data.get("number")) == (1, new)
    assert ((event.previous or {}).get("number"), len(caplog.records)) == (old, new is None)


def test_with_keys_only_a_scanned_item_comes_before_the_news_that_it_changed(simulator, write):
    simulator.turn_on("KEYS_ONLY")
    write(1)
    simulator.skew += 60
    answer = simulator.answer

    def write_after_the_scan(operation, body):
        reply = answer(operation, body)
        if operation == "Scan" and b"number" in reply[2]:
            write(2)
        return reply

    simulator.answer = write_after_the_scan
    events = read(backfill=True)
    assert [(e.action, e.data.get("number")) for e in events] == [("backfill", 1), ("modify", None)]


def test_an_item_written_just_before_a_backfill_comes_once_through_a_restart(
    simulator, stack, clock, write, store
):
    write(1)
    simulator.failures["Scan"] = ["InternalServerError"]
    recorder = EventRecorder(poller := stack.enter_context(dynapoll.TablePoller(clock=clock)))
    poller.start_polling(checkpoint=store, backfill=True)
    clock.advance(0)
    poller.stop_polling()
    assert [event.action for event in recorder.events] == ["insert"]
    assert read(checkpoint=store) == []


def test_ctrl_c_while_a_save_is_being_worked_out_repeats_nothing(simulator, write, monkeypatch):
    def interrupt(*_):
        monkeypatch.setattr(delta, "apply", apply)
        raise KeyboardInterrupt

    apply = delta.apply
    write(1)
    with dynapoll.follow_table(30, lambda: True, checkpoint="place") as events:
        assert numbers([next(events)]) == [1]
        monkeypatch.setattr(delta, "apply", interrupt)
        with pytest.raises(KeyboardInterrupt):
            next(events)
    assert read(checkpoint="place") == []


# Gaps


def pass_hours(simulator, clock, hours):
    """With a poller that keeps up: the server's clock runs fast, to spare it most listings."""
    for _ in range(hours * 6):
        simulator.skew += 570
        clock.advance(30)


def test_a_quiet_table_is_no_gap_though_its_position_is_trimmed(simulator, start, write, clock):
    poller, first = start(interval=30)
    write(1)
    pass_hours(simulator, clock, 26)
    poller.stop_polling()
    write(2)
    _, second = start()
    assert simulator.open_shards[0].trimmed_through
    assert (numbers(first.events + second.events), first.errors + second.errors) == ([1, 2], [])


def test_a_quiet_run_saves_at_least_hourly(simulator, start, clock, store):
    start(interval=30)
    pass_hours(simulator, clock, 1)
    for _ in range(3):
        saves = len(store.saves)
        pass_hours(simulator, clock, 1)
        assert len(store.saves) > saves
    after_a_crash = MemoryStore()
    after_a_crash.save(store.load())
    simulator.skew += 22 * HOUR
    assert read(checkpoint=after_a_crash) == []


def test_a_stop_of_under_a_day_is_no_gap(simulator, write, store):
    read(checkpoint=store)
    write(1)
    simulator.roll_over()
    write(2)
    simulator.skew += DAY - 60
    assert numbers(read(checkpoint=store)) == [1, 2]


def test_a_child_that_is_opened_late_is_only_as_far_behind_as_its_parents_end(
    simulator, start, write, store
):
    read(checkpoint=store)
    simulator.skew += 23 * HOUR
    write(1)
    [child] = simulator.roll_over()
    write(2)
    simulator.denials[child.id] = 1
    poller, recorder = start()
    poller.stop_polling()
    simulator.skew += 2 * HOUR
    assert (numbers(recorder.events), numbers(read(checkpoint=store))) == ([1], [2])


@pytest.mark.parametrize("lost", [[], [1]])
def test_a_stop_of_over_a_day_is_a_gap_each_time_it_is_tried(simulator, write, store, lost):
    read(checkpoint=store)
    write(*lost)
    simulator.skew += DAY + 60
    for _ in range(2):
        with pytest.raises(SourceError, match=r"from 2027.* to 2027.*backfill.*on_gap") as caught:
            read(checkpoint=store)
        assert caught.value.code == "Gap"


@pytest.mark.parametrize("rolls_over", [False, True])
def test_a_skipped_gap_is_reported_once_and_what_is_left_is_read(
    simulator, start, write, clock, rolls_over
):
    start()[0].stop_polling()
    write(1)
    if rolls_over:
        simulator.roll_over()
    simulator.skew += 2 * HOUR
    write(2)
    simulator.skew += DAY - HOUR
    _, recorder = start(on_gap="skip", interval=5)
    clock.advance(5 * LISTED)
    assert (codes(recorder), numbers(recorder.events)) == (["Gap"], [2])


def test_a_shard_that_fails_for_a_day_is_a_gap_though_listings_work(simulator, start, write, clock):
    poller, recorder = start(interval=30)
    simulator.failures["GetRecords"] = ["InternalServerError"] * 10_000
    write(1)
    pass_hours(simulator, clock, 25)
    simulator.failures.clear()
    clock.advance(LISTED)
    assert (poller.wait(5), poller.error.code) == (StopReason.SOURCE_ERROR, "Gap")
    assert recorder.events == []


def test_records_trimmed_under_a_live_iterator_are_a_gap(simulator, start, write, clock):
    start()[0].stop_polling()
    write(1)
    simulator.skew += DAY - 60
    simulator.failures["GetRecords"] = ["InternalServerError"]
    poller, _ = start()
    simulator.skew += 120
    clock.advance(1)
    assert (poller.wait(5), poller.error.code) == (StopReason.SOURCE_ERROR, "Gap")


@pytest.mark.parametrize(("change", "words"), [("turn_off", "turned off"), ("turn_on", "replaced")])
def test_a_stream_that_ends_is_drained_and_is_then_a_gap(
    simulator, start, write, clock, change, words
):
    poller, recorder = start()
    write(1)
    simulator.roll_over()
    write(2)
    getattr(simulator, change)()
    write(3)
    clock.advance(LISTED)
    assert (poller.wait(5), poller.error.code) == (StopReason.SOURCE_ERROR, "Gap")
    assert words in str(poller.error)
    assert numbers(recorder.events) == [1, 2]


def test_skipping_goes_on_to_the_stream_that_replaces_it(simulator, start, write, clock):
    _, recorder = start(on_gap="skip", interval=5)
    write(1)
    simulator.turn_off()
    write(2)
    clock.advance(LISTED)
    simulator.turn_on()
    write(3)
    clock.advance(LISTED)
    assert (codes(recorder).count("Gap"), numbers(recorder.events)) == (1, [1, 3])


def test_a_checkpoint_file_moves_to_the_stream_that_replaces_it(simulator, stack, write, clock):
    poller = stack.enter_context(dynapoll.TablePoller(clock=clock, on_gap="skip", interval=5))
    recorder = EventRecorder(poller)
    poller.start_polling(checkpoint="place")
    clock.advance(0)
    simulator.turn_on()
    write(1)
    clock.advance(LISTED)
    poller.stop_polling()
    write(2)
    assert (numbers(recorder.events), numbers(read(checkpoint="place"))) == ([1], [2])
