"""Following a table delivers removals, which never look like the items that they removed."""

import json

import pytest

import dynapoll
from dynapoll import ConfigError, DynamoDbEvent, InputError, SourceError, StopReason
from dynapoll.dynamodb.codec import encode_item
from dynapoll.testing import make_event
from tests.streams.conftest import LISTED, read

KINDS = {1: "paid", 2: "tool_call", 3: "workflow_complete"}
HINT = "actions='insert,modify'"


def key(number):
    return {"workflow_id": "wf", "timestamp": number}


def item(number):
    return key(number) | {"event_type": KINDS[number], "email": "zoe@example.com"}


def write_and_remove(simulator):
    for number in KINDS:
        simulator.put(item(number))
        simulator.remove(key(number), expired=number == 2)


def by_loop(**options):
    return read(since="oldest", **options)


def by_poller(event_types=None, workflow_id=None, **settings):
    events = []
    with dynapoll.TablePoller(**settings) as poller:
        poller.subscribe(events.append, event_types=event_types, workflow_id=workflow_id)
        poller.start_polling("oldest")
        poller.finish(30)
        if poller.error:
            raise poller.error
    return events


def by_key(**options):
    return by_poller(workflow_id="wf", **options)


@pytest.fixture(params=[by_loop, by_poller, by_key])
def follow(request):
    dynapoll.configure(interval=0.01, stream_delay=0)
    return request.param


def writes(events):
    return [(event.action, event.timestamp) for event in events]


def test_removals_come_by_default_with_only_their_keys(simulator, follow):
    write_and_remove(simulator)
    removals = follow()[1::2]
    assert writes(removals) == [("remove", 1), ("expire", 2), ("remove", 3)]
    for number, event in enumerate(removals, 1):
        assert (type(event), event.event_type, event.is_terminal) == (DynamoDbEvent, None, False)
        assert (event.data, event.previous, event.keys_only) == (key(number), item(number), True)


def test_a_removal_has_no_type_even_if_a_key_holds_it(simulator, follow):
    write_and_remove(simulator)
    settings = {"partition_key": "other", "type_attribute": "workflow_id", "complete_types": "wf"}
    put, removal, *_ = follow(**settings, actions="all")
    assert (put.event_type, removal.event_type, removal.is_terminal) == ("wf", None, False)


@pytest.mark.parametrize("view", ["NEW_AND_OLD_IMAGES", "NEW_IMAGE"])
def test_event_types_alone_match_no_removal(simulator, follow, view):
    simulator.turn_on(view)
    write_and_remove(simulator)
    assert writes(follow(event_types="paid, tool_call")) == [("insert", 1), ("insert", 2)]


def test_removals_that_were_asked_for_match_by_the_type_that_the_item_had(simulator, follow):
    write_and_remove(simulator)
    simulator.put(key(4) | {"event_type": ["paid"]}), simulator.remove(key(4))
    assert writes(follow(event_types="paid", actions="all")) == [("insert", 1), ("remove", 1)]


def test_removals_that_were_asked_for_all_come_if_their_types_are_unknown(simulator, follow):
    simulator.turn_on("NEW_IMAGE")
    write_and_remove(simulator)
    events = follow(event_types="paid", actions="insert,remove")
    assert writes(events) == [("insert", 1), ("remove", 1), ("remove", 3)]


@pytest.mark.parametrize("view", ["KEYS_ONLY", "OLD_IMAGE"])
def test_event_types_are_refused_at_the_start_without_new_images(simulator, follow, view):
    simulator.turn_on(view)
    with pytest.raises(SourceError, match=r"no new images.*event_types") as caught:
        follow(event_types="paid")
    assert caught.value.code == "NoNewImages"


def test_a_type_that_is_a_key_needs_no_images(simulator, follow):
    simulator.turn_on("KEYS_ONLY")
    simulator.put(item(1))
    config = dynapoll.load_config(partition_key="other", type_attribute="workflow_id")
    assert writes(follow(event_types="wf", config=config)) == [("insert", 1)]


def test_a_filter_that_was_disposed_of_does_not_need_images(simulator, clock):
    simulator.turn_on("KEYS_ONLY")
    with dynapoll.TablePoller(clock=clock) as poller:
        poller.subscribe(print, event_types="paid").dispose()
        poller.subscribe(print)
        poller.start_polling()
        clock.advance(1)
        assert poller.is_polling()


def test_a_filter_that_joins_later_passes_over_no_write_of_unknown_type(simulator, start, clock):
    simulator.turn_on("KEYS_ONLY")
    poller, _ = start(on_failure="stop")
    poller.subscribe(print, event_types="paid")
    simulator.put(item(1))
    clock.advance(LISTED)
    assert poller.wait(5) is StopReason.RECEIVER_ERROR
    assert "no new image" in str(poller.error)


@pytest.mark.parametrize(
    ("settings", "action", "is_hinted"),
    [({}, "remove", True), ({"actions": "all"}, "remove", False), ({}, "insert", False)],
)
def test_a_failure_on_a_removal_that_was_not_asked_for_says_so(
    simulator, start, clock, settings, action, is_hinted
):
    poller, _ = start(on_failure="stop", **settings)
    poller.subscribe(lambda event: event.action == action and event.data["missing"])
    write_and_remove(simulator)
    clock.advance(LISTED)
    assert poller.wait(5) is StopReason.RECEIVER_ERROR
    message = str(poller.error)
    assert ("a removal" in message, HINT in message) == (is_hinted, is_hinted)


def test_on_backfilled_needs_no_actions(simulator):
    generations = []
    read(backfill=True, on_backfilled=generations.append, interval=0.01, stream_delay=0)
    assert len(generations) == 1


@pytest.mark.parametrize("is_as_in_0_3_0", [False, True])
@pytest.mark.parametrize(
    ("names", "others"),
    [(("workflow_id", "timestamp"), {"count": 1}), (("PK", "SK"), {"is_sent": True, "tags": []})],
)
def test_a_parked_removal_comes_back_with_only_its_keys(
    simulator, clock, store, is_as_in_0_3_0, names, others
):
    simulator.keys, keys = dict(zip(names, "SN", strict=True)), {names[0]: "wf", names[1]: 1}
    removed = keys | others | {"event_type": "tool_call"}
    with dynapoll.TablePoller(clock=clock, actions="remove", on_failure="park") as poller:
        poller.subscribe(lambda event: 1 / 0, lambda error: None)
        poller.start_polling(checkpoint=store)
        simulator.put(removed), simulator.remove(keys)
        clock.advance(LISTED)
    if is_as_in_0_3_0:
        saved = json.loads(store.load())
        saved["state"]["parked"]["1"]["event"] |= {
            "data": encode_item(removed),
            "event_type": "tool_call",
            "is_terminal": True,
            "keys_only": False,
        }
        store.save(json.dumps(saved))
    [event] = read(checkpoint=store, actions="all", event_types="tool_call", stream_delay=0)
    assert (type(event), event.event_type, event.is_terminal) == (DynamoDbEvent, None, False)
    assert (event.data, event.previous, event.keys_only) == (keys, removed, True)


@pytest.mark.parametrize("arguments", [(item(2), "expire"), (key(2), "expire", item(2))])
def test_make_event_gives_a_removal_the_same_shape(arguments):
    event = make_event(*arguments)
    assert (type(event), event.event_type) == (DynamoDbEvent, None)
    assert (event.data, event.previous) == (key(2), item(2))


def test_make_event_refuses_a_keyword_with_no_effect():
    with pytest.raises(ConfigError, match="actions has no effect in make_event"):
        make_event(item(1), actions="remove")


def test_commas_separate_the_types_of_a_workflow_unless_they_are_in_a_list(memory, service, clock):
    for stamp, kind in enumerate(["a", "b", "c", "a,b"], 1):
        memory.put(stamp, kind=kind)
    events = []
    service.subscribe(events.append, event_types=" a, b,")
    service.start_polling("wf")
    clock.advance(0)
    assert [event.event_type for event in events] == ["a", "b"]
    for types, found in [("a,b", ["a", "b"]), (["a,b"], ["a,b"])]:
        events = dynapoll.follow("wf", 30, until=lambda: True, event_types=types)
        assert [event.event_type for event in events] == found


@pytest.mark.parametrize("types", ["", " , ", [], [""], b"paid", ["paid", None], 7])
def test_event_types_that_name_no_type_are_refused(types):
    with pytest.raises(InputError, match="event_types"):
        dynapoll.follow_table(event_types=types)
