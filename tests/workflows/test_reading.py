"""Reading from real servers."""

import json
import pickle
from datetime import UTC, datetime
from decimal import Decimal

import attrs
import pytest

import dynapoll
from dynapoll import AgentSpanEvent, DynamoDbEvent, InputError, SourceError, ToolCallEvent, follow
from dynapoll.testing import EventRecorder
from tests.support.memory import stamps


def stored(**options):
    return list(follow("wf", 30, until=lambda: True, **options))


def make_table(table, sort_type):
    dynapoll.get_dynamodb_resource().Table(table.name).delete()
    dynapoll.get_dynamodb_resource().Table(table.name).wait_until_not_exists(
        WaiterConfig={"Delay": 0.05}
    )
    dynapoll.get_dynamodb_resource().create_table(
        TableName=table.name,
        KeySchema=[
            {"AttributeName": "workflow_id", "KeyType": "HASH"},
            {"AttributeName": "timestamp", "KeyType": "RANGE"},
        ],
        AttributeDefinitions=[
            {"AttributeName": "workflow_id", "AttributeType": "S"},
            {"AttributeName": "timestamp", "AttributeType": sort_type},
        ],
        BillingMode="PAY_PER_REQUEST",
    )
    dynapoll.create_table()  # Waits until it is usable.


def test_every_page_is_read_in_one_poll(table, make_service, clock):
    table.fill(30, bulk="x" * 100_000)
    recorder = EventRecorder(service := make_service(clock=clock))
    service.start_polling("wf")
    assert stamps(recorder.wait_for(count=30, timeout=30)) == stamps(stored()) == list(range(1, 31))


@pytest.mark.parametrize(
    ("sort_type", "keys"),
    [
        ("N", [-1, 0, Decimal("1767261600.000001"), Decimal("1767261600.25")]),
        ("N", [10**37, 10**37 + 1, 10**37 + 2, 10**37 + 3]),
        ("S", ["2026-01-01T00:00:00Z", "2026-01-01T00:00:00Z#a", "z", "é"]),
        ("B", [b"a", b"ab", b"b", b"c"]),
    ],
)
def test_any_sort_key_is_rechecked_and_checkpointed(table, make_service, clock, sort_type, keys):
    make_table(table, sort_type)
    table.put(keys[2])
    recorder = EventRecorder(service := make_service(clock=clock))
    service.start_polling("wf", checkpoint="position")
    clock.advance(0)
    table.put(keys[1])
    clock.advance(2)
    service.stop_polling()
    assert [(e.timestamp, e.late) for e in recorder.events] == [(keys[2], False), (keys[1], True)]
    table.put(keys[0], keys[3])
    assert stamps(stored(checkpoint="position")) == [keys[0], keys[3]]
    assert stamps(stored(since=keys[1])) == keys[2:]


def test_a_prefix_keeps_a_shared_tables_other_items_out(table, make_service, clock):
    table.remake(sort_key_prefix="EVENT#")
    table.put("CONFIG", "EVENT$", "META", kind="workflow_complete")
    table.put("EVENT#5")
    recorder = EventRecorder(service := make_service(clock=clock, sort_key_prefix="EVENT#"))
    service.start_polling("wf")
    clock.advance(1)
    table.put("EVENT#1", "EVENT#9")
    assert service.finish(10) is dynapoll.StopReason.FINISHED
    assert (stamps(recorder.events), recorder.errors) == (["EVENT#5", "EVENT#1", "EVENT#9"], [])
    assert stamps(stored(sort_key_prefix="EVENT#", since="EVENT#2")) == ["EVENT#5", "EVENT#9"]


def test_names_may_be_reserved_words_or_hold_punctuation(table):
    names = {"partition_key": "a.b #c", "sort_key": "order"}
    table.remake(**names)
    config = dynapoll.load_config(**names, type_attribute="type", complete_types="done")
    written = dynapoll.emit("' OR :x", "done", config=config)
    assert list(follow("' OR :x", 10, config=config)) == [written]


def test_items_that_expire_cause_no_repeat(table, make_service, clock):
    table.put(1, 2, 3)
    recorder = EventRecorder(service := make_service(clock=clock, interval=30))
    service.start_polling("wf")
    clock.advance(0)
    for stamp in (1, 3):
        key = {"workflow_id": "wf", "timestamp": stamp}
        dynapoll.get_dynamodb_resource().Table(table.name).delete_item(Key=key)
    table.put(4)
    clock.advance(330)
    assert (stamps(recorder.events), recorder.errors) == ([1, 2, 3, 4], [])


def test_a_since_of_the_wrong_kind_is_explained_and_never_saved(table):
    table.put(1767261600000, 1767261601000)
    with pytest.raises(SourceError, match="holds number values, such as 1767261601000"):
        stored(since="first", checkpoint="position")
    since = datetime(2026, 1, 1, 10, tzinfo=UTC)
    assert stamps(stored(since=since, checkpoint="position")) == [1767261601000]


@pytest.mark.parametrize("since", [True, float("nan"), [1], "", "x" * 1025], ids=range(5))
def test_a_since_that_no_table_could_take_is_refused_at_once(since):
    with pytest.raises(InputError, match="since"):
        follow("wf", since=since)


@pytest.mark.parametrize("workflow_id", ["", "  ", "é" * 1025, None, "\udc80"], ids=range(5))
def test_a_bad_workflow_id_is_refused_at_once(service, workflow_id):
    for use in (service.start_polling, follow, lambda bad: dynapoll.emit(bad, "note")):
        with pytest.raises(InputError, match="workflow id"):
            use(workflow_id)


def test_events_are_typed_and_odd_items_are_delivered_as_they_are(table):
    table.put(1, kind="tool_call", operation="search", duration_ms=0, input='{"cut": "sho')
    table.put(2, kind="agent_end", role="Plans", agent_name=7, duration_ms="long")
    table.put(3, kind=["not", "text"])
    table.put_items([{"timestamp": 4}])
    call, span, odd, bare = stored()
    assert [type(e) for e in (call, span, odd)] == [ToolCallEvent, AgentSpanEvent, DynamoDbEvent]
    assert (call.operation, call.duration_ms, call.input, call.status) == (
        "search",
        0,
        '{"cut": "sho',
        None,
    )
    assert (span.role, span.agent_name, span.duration_ms) == ("Plans", None, None)
    assert (odd.event_type, odd.data["event_type"], bare.event_type) == (
        None,
        ["not", "text"],
        None,
    )
    assert len({call, span, call}) == 2
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        call.late = True


@pytest.mark.parametrize("text", ["plain", "\x7f", "\x1b\x9b\u202e é😀\\", "half \ud800"])
def test_an_item_as_json_is_one_line_of_printable_ascii(text):
    data = {"z": {text: text}, "a": {Decimal("1.5"), 1}}
    line = dynapoll.DynamoDbEvent("wf", 1, None, data).to_json()
    assert line == json.dumps({"a": [1, 1.5], "z": {text: text}})


def test_every_value_comes_back_and_converts_without_losing_a_digit(table):
    long = Decimal("0.12345678901234567890123456789012345678")
    fields = {
        "long": long,
        "half": 0.5,
        "raw": b"\0\xff",
        "set": {2, 1},
        "deep": [{"a": None, "b": True}],
    }
    table.put(1, **fields)
    [event] = stored()
    base = {"workflow_id": "wf", "timestamp": 1, "event_type": "note"} | fields
    assert event == dynapoll.DynamoDbEvent("wf", 1, "note", base)
    assert event == pickle.loads(pickle.dumps(event))
    plain = base | {"raw": "AP8=", "set": [1, 2]}
    assert json.loads(event.to_json(), parse_float=Decimal) == plain
    assert json.loads(json.dumps(event.to_dict())) == plain | {"long": str(long)}
