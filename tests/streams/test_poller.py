"""A table's poller as its user meets it: events, subscriptions, where it starts, and refusals."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest

import dynapoll
from dynapoll import CheckpointError, ConfigError, InputError, SourceError, StopReason, follow_table
from dynapoll._util.monotonic import real_monotonic
from dynapoll.testing import EventRecorder
from tests.support import stream_hosts
from tests.support.memory import MemoryStore, stamps
from tests.support.stream import Simulator

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


@pytest.fixture
def server(clock):
    return stream_hosts.hook(Simulator(lambda: NOON.timestamp() + clock.now()))


@pytest.fixture
def poller(server, stack, clock):
    return stack.enter_context(dynapoll.TablePoller(clock=clock))


def note(stamp, workflow="wf", **fields):
    return {"workflow_id": workflow, "timestamp": stamp, "event_type": "note", **fields}


def read(**options):
    return list(follow_table(20, lambda: True, **options))


def test_each_kind_of_write_has_its_members_and_actions_chooses_among_them(server):
    first, second = note(1, n=1), note(1, n=2, event_type="workflow_complete")
    server.put(first), server.put(second), server.remove(first)
    server.put(first), server.remove(first, expired=True)
    events, key = read(since="oldest"), {"workflow_id": "wf", "timestamp": 1}
    assert [(e.action, e.data, e.previous, e.is_terminal) for e in events] == [
        ("insert", first, None, False),
        ("modify", second, first, True),
        ("remove", key, second, False),
        ("insert", first, None, False),
        ("expire", key, first, False),
    ]
    assert {(e.key, e.written_at, e.late) for e in events} == {("wf:1", NOON, False)}
    assert len({event.record_id for event in events}) == 5
    assert read(since="oldest", actions="insert,modify") == [events[0], events[1], events[3]]


@pytest.mark.parametrize(
    ("keys", "item", "key"),
    [
        ([("id", "N")], {"id": 0}, "0"),
        (
            [("id", "S"), ("event_type", "N")],
            {"id": "a", "event_type": Decimal("0.5")},
            "a:0.5",
        ),
    ],
)
def test_any_keys_will_do_and_a_backfill_resumes_on_them(keys, item, key):
    server = stream_hosts.hook(Simulator(keys=keys))
    server.skew = -60
    server.put(item), server.put(item | {"id": item["id"] * 2 or 1})
    server.skew = 0
    with follow_table(20, backfill=True, checkpoint="position") as events:
        first, _ = next(events), next(events)
    both = [first, *read(checkpoint="position")]
    assert {(e.action, e.written_at) for e in both} == {("backfill", None)}
    assert (len(both), key in {e.key for e in both}) == (2, True)


def test_a_backfilled_items_record_id_follows_its_content_and_not_its_spelling(server):
    def record_id(**fields):
        server.put(note(1, **fields))
        server.skew += 60
        [event] = read(backfill=True)
        return event.record_id

    assert record_id(a={2, 1}, b="x") == record_id(b="x", a={1, 2})
    different = [Decimal("0.5"), "0.5", {"0.5"}, ["0.5"], Decimal("0.05"), 5]
    assert len({record_id(a=value) for value in different}) == len(different)


def test_subscribers_to_one_workflow_are_called_in_order_among_the_others(server, poller, clock):
    heard = []
    for name, workflow in (("a", "a"), ("all", None), ("b", "b"), ("a again", "a")):
        poller.subscribe(lambda event, name=name: heard.append(name), workflow_id=workflow)
    poller.start_polling()
    server.put(note(1, "a")), server.put(note(1, "c"))
    clock.advance(1)
    assert heard == ["a", "all", "a again", "all"]
    assert len(poller.on_event.receivers) == 4


def test_an_event_that_no_subscriber_wants_is_delivered_and_the_last_to_leave_stops_it(
    server, poller, clock
):
    heard = []
    subscriptions = [poller.subscribe(heard.append, workflow_id=name) for name in "aab"]
    poller.start_polling(checkpoint="position")
    server.put(note(1, "c")), server.put(note(2, "b"))
    clock.advance(1)
    for subscription in subscriptions:
        assert poller.is_polling()
        subscription.dispose()
    assert (poller.wait(5), stamps(heard)) == (StopReason.NO_SUBSCRIBERS, [2])
    assert read(checkpoint="position") == []


def test_what_the_last_subscriber_did_not_get_waits_for_the_next_run(server, poller, clock):
    subscription = poller.subscribe(lambda event: subscription.dispose(), workflow_id="wf")
    server.put(note(1)), server.put(note(2))
    poller.start_polling()
    assert poller.wait(5) is StopReason.NO_SUBSCRIBERS
    recorder = EventRecorder(poller)
    poller.start_polling()
    assert stamps(recorder.wait_for()) == [2]


def test_lag_is_by_the_servers_clock(server, poller, clock):
    server.put(note(1))
    server.skew = 100
    EventRecorder(poller)
    assert poller.stats.lag is None
    poller.start_polling(since="oldest")
    clock.advance(0)
    assert 100 <= poller.stats.lag < 110


def test_a_quiet_table_ends_as_idle(server):
    events = follow_table(20, idle_timeout=0.05, interval=0.01)
    assert (list(events), events.reason) == ([], StopReason.IDLE)


@pytest.mark.parametrize(
    "since",
    ["5m", " 5 MIN ", timedelta(minutes=5), NOON.replace(minute=5), "2026-01-01 13:05+01:00"],
)
def test_since_is_a_time_or_an_age(server, since):
    for minute in (4, 6):
        server.skew = minute * 60
        server.put(note(minute))
    server.skew = 600
    assert stamps(read(since=since)) == [6]


@pytest.mark.parametrize(
    ("since", "words"), [("25h", "backfill=True"), (NOON + timedelta(minutes=1), "future")]
)
def test_a_since_out_of_reach_is_refused_and_not_saved(server, since, words):
    store = MemoryStore()
    with pytest.raises(SourceError, match=words):
        read(since=since, checkpoint=store)
    assert store.saves == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"since": 300}, "an age such as 5m"),
        ({"since": "300"}, "an age such as 5m"),
        ({"since": "yesterday"}, "ISO 8601"),
        ({"since": timedelta(minutes=-5)}, "0 or more"),
        ({"since": "5m", "backfill": True}, "no since"),
        ({"backfill": "no"}, "True or False"),
        ({"actions": "insert,delete"}, "insert, modify, remove, expire"),
        ({"actions": ()}, "one or more"),
        ({"on_gap": "ignore"}, "stop, skip or backfill"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, words):
    with pytest.raises((InputError, ConfigError), match=words):
        follow_table(**options)


@pytest.mark.parametrize("workflow_id", ["", True, 1.5, ["a"]], ids=range(4))
def test_a_workflow_id_that_no_table_could_have_is_refused(poller, workflow_id):
    with pytest.raises(InputError, match="partition key"):
        poller.subscribe(id, workflow_id=workflow_id)


def test_a_table_with_no_stream_names_the_command_that_gives_it_one():
    stream_hosts.hook(Simulator(view=None))
    with pytest.raises(SourceError, match="dynapoll init --stream"):
        read()


@pytest.mark.parametrize(
    "action", ["DescribeTable", "DescribeStream", "GetShardIterator", "GetRecords", "Scan"]
)
def test_a_missing_permission_is_named(server, action):
    server.failures[action] = ["AccessDeniedException"]
    with pytest.raises(SourceError, match=f"dynamodb:{action}"):
        read(backfill=True)


def test_too_many_readers_is_explained_and_outlived(server, poller, clock):
    server.put(note(1))
    server.failures["GetRecords"] = ["LimitExceededException"] * 4
    recorder = EventRecorder(poller)
    poller.start_polling()
    clock.advance(5)
    assert stamps(recorder.events) == [1]
    assert ["two readers" in str(error) for error in recorder.errors] == [True]


def test_a_checkpoint_of_anything_else_is_refused_and_left_as_it_is(server):
    read(checkpoint=(path := Path("position")))
    with pytest.raises(CheckpointError, match="is of a whole table, not of one workflow"):
        next(dynapoll.follow("wf", checkpoint=path))
    with pytest.raises(CheckpointError, match="another table: 'workflow-events', not 'other'"):
        read(checkpoint=path, table_name="other")
    path.write_text(text := path.read_text().replace("us-east-1", "eu-west-1"))
    with pytest.raises(CheckpointError, match="another stream"):
        read(checkpoint=path)
    assert "eu-west-1" in path.read_text()
    path.write_text(text.replace('"flags":[', '"flags":["odd",'))
    with pytest.raises(CheckpointError, match="damaged"):
        read(checkpoint=path)


def test_a_stream_that_is_younger_than_the_start_is_no_silent_loss(server, monkeypatch):
    server.created_at, server.skew = server.now(), 600
    events = follow_table(20, lambda: True)
    # A minute goes by before its first reply, and the stream is replaced meanwhile.
    later = real_monotonic() + 60
    monkeypatch.setattr("dynapoll.streams.reader.real_monotonic", lambda: later)
    server.skew += 60
    server.turn_on()
    with pytest.raises(SourceError, match="turned on only then") as caught:
        next(events)
    assert caught.value.code == "Gap"
    with pytest.raises(SourceError, match="before the stream's reach"):
        read(since="5m")
