"""``make_event``, held against the events of a real stream."""

import functools
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import attrs
import pytest

import dynapoll
from dynapoll.testing import make_event
from tests.cli.test_table import make_table

KEYS = {"workflow_id": "wf", "timestamp": 1}


def read(**options):
    return list(dynapoll.follow_table(30, lambda: True, actions="all", interval=0.01, **options))


def without_stamps(event):
    """Its class and members, including those that == leaves out."""
    return type(event), attrs.asdict(event) | {"written_at": None, "record_id": None}


def test_each_action_gives_what_the_stream_gives(dynapoll_table):
    old = KEYS | {"event_type": "tool_call", "rate": 0.1, "whole": 2.0, "pair": (1, {"a": None})}
    new = KEYS | {"event_type": "workflow_error", "raw": bytearray(b"\0"), "tags": {"a", "b"}}
    dynapoll_table.put(old, new)
    dynapoll.get_dynamodb_resource().Table(dynapoll_table.name).delete_item(Key=KEYS)
    real = read(since="oldest")
    made = [make_event(old), make_event(new, previous=old), make_event(new, action="remove")]

    assert list(map(without_stamps, made)) == list(map(without_stamps, real))
    assert (made[0].data["rate"], type(made[0].data["whole"])) == (Decimal("0.1"), int)
    assert len({event.record_id for event in made}) == 3
    assert abs(made[0].written_at - datetime.now(UTC)) < timedelta(minutes=1)


def test_a_stored_item_gives_what_a_backfill_gives(dynapoll_table):
    dynapoll_table.put(KEYS | {"n": Decimal("1.50")})
    dynapoll_table.cause_gap()  # Or the stream would deliver so recent a write first.
    [real] = read(backfill=True)
    made = make_event(KEYS | {"n": 1.5}, "backfill", generation=real.generation)
    assert attrs.asdict(made) == attrs.asdict(real)


@pytest.mark.parametrize("generation", [7, None])
def test_a_write_has_the_generation_that_is_given(generation):
    assert make_event(KEYS, generation=generation).generation == generation


@pytest.mark.parametrize("kind", ["KEYS_ONLY", "OLD_IMAGE"])
def test_keys_only_gives_what_a_stream_without_new_images_gives(dynapoll_table, kind):
    table = make_table("bare", StreamSpecification={"StreamEnabled": True, "StreamViewType": kind})
    old, new = {"id": 1, "role": "member"}, {"id": 1, "role": "admin"}
    table.put_item(Item=old)
    table.put_item(Item=new)
    table.delete_item(Key={"id": 1})
    make = functools.partial(make_event, partition_key="id", sort_key=None)
    has_old = kind == "OLD_IMAGE"
    made = [
        make(old, keys_only=True),
        make(new, "modify", old if has_old else None, keys_only=True),
        make(new, "remove", keys_only=not has_old),
    ]
    real = read(since="oldest", table_name="bare")
    assert list(map(without_stamps, made)) == list(map(without_stamps, real))


def test_an_expiry_is_a_removal_and_the_callers_item_is_not_shared():
    item = KEYS | {"tags": ["a"]}
    event = make_event(item, "expire", previous=item)
    event.previous["tags"].append("b")
    assert (event.action, event.data, item["tags"]) == ("expire", KEYS, ["a"])


def test_the_keys_are_named_by_arguments_or_by_settings():
    item = {"PK": b"\1", "SK": "a", "kind": "done"}
    event = make_event(item, partition_key="PK", sort_key=None)
    assert (event.workflow_id, event.timestamp) == (b"\1", None)
    dynapoll.configure(partition_key="PK", sort_key="SK")
    event = make_event(item, type_attribute="kind", complete_types="done")
    assert (event.key, event.event_type, event.is_terminal) == ("AQ==:a", "done", True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((KEYS, "update"), "action must be one of insert, modify"),
        (([KEYS],), "item must be a dict"),
        (({"workflow_id": "wf"},), "item needs the key 'timestamp'.*sort_key=None"),
        ((KEYS | {"workflow_id": ""},), "needs the key 'workflow_id'"),
        ((KEYS | {"timestamp": True},), "needs the key 'timestamp'"),
        ((KEYS | {"at": datetime.now(UTC)},), "Can't store the attribute 'at'"),
        ((KEYS, "modify", {"n": 1}), "previous needs the key"),
        ((KEYS, "modify", KEYS | {"timestamp": 2}), "the same keys"),
        ((KEYS, "insert", KEYS), "previous is for the action 'modify'"),
        ((KEYS | {"n": 2}, "remove", KEYS | {"n": 1}), "previous is for the action 'modify'"),
    ],
)
def test_an_event_that_no_stream_could_give_is_refused(arguments, words):
    with pytest.raises(dynapoll.InputError, match=words):
        make_event(*arguments)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"generation": "7"}, "generation must be a whole number"),
        ({"generation": -1}, "generation must be a whole number"),
        ({"action": "backfill", "generation": None}, "always has a generation"),
        ({"action": "backfill", "keys_only": True}, "the whole item"),
    ],
)
def test_a_generation_or_bare_keys_that_no_poller_could_give_are_refused(options, words):
    with pytest.raises(dynapoll.InputError, match=words):
        make_event(KEYS, **options)
