"""Converts a workflow's position to and from the JSON values that a checkpoint stores.

That is the checkpoint's ``state``. Later releases must be able to read it, so these can't change:

- ``kind`` is the kind of all the sort keys: ``number``, ``text`` or ``binary``.
- ``floor`` is the key at or below which nothing more is delivered, or null.
- ``seen`` lists the keys above the floor that have been dealt with, in ascending order.
- ``unsettled`` is the range ``[after, through]`` that is still to be re-checked, or null.
- ``held`` lists the terminal events that have been read but not delivered.
- ``outcome`` is ``completed`` or ``failed`` once the workflow has ended, and otherwise null.
- ``decided_by`` is the key of the terminal event that gave the outcome. If an outcome is stored
  without it, the highest key stands in.
- ``strays`` counts the late keys that suggest that keys don't grow with time. If missing, it is 0.
- ``keys`` has the names of the two keys and the partition key's type. It is present only if they
  had to be looked up in the table's description.
"""

from base64 import b64decode
from collections.abc import Callable, Iterator
from operator import index, lt
from typing import Any

import attrs
import msgspec

from dynapoll.checkpoints.delta import Delta, diff
from dynapoll.config import Config
from dynapoll.dynamodb import codec
from dynapoll.events import Key, kind_of, make_event
from dynapoll.run.source import StopReason
from dynapoll.workflows.position import WorkflowPosition
from dynapoll.workflows.rechecks import KeyRange
from dynapoll.workflows.schema import Schema

_OUTCOMES = {None: None, "completed": StopReason.COMPLETED, "failed": StopReason.FAILED}


# Gives keys as JSON can hold them exactly: a fraction as text, and bytes as Base64.
_dump = msgspec.to_builtins
_LOAD_KEY: dict[str, Callable[[Any], object]] = {
    "number": lambda key: codec.number(key) if isinstance(key, str) else key,
    "text": lambda key: key,
    "binary": lambda key: b64decode(key, validate=True),
}


def dump(position: WorkflowPosition) -> dict[str, Any]:
    key_range = position.awaiting_recheck
    return {
        "kind": kind_of(position.highest),
        "floor": _dump(position.floor),
        "seen": _dump(position.seen),
        "unsettled": key_range and [_dump(key_range.after), _dump(key_range.through)],
        # A held event is saved whole, because it may not be possible to read it again: the item may
        # expire, or the floor may pass it.
        "held": [
            {"item": codec.to_json_values(codec.encode_item(event.data)), "late": event.late}
            for event in position.held.values()
        ],
        "outcome": position.outcome and position.outcome.value,
        "decided_by": _dump(position.decided_by),
        "strays": position.strays,
    }


def appended(position: WorkflowPosition, schema: Schema, saved: dict[str, Any]) -> Delta | None:
    """Returns the delta from an earlier dump, or ``None`` unless keys came only at the end.

    That is the usual case. It needn't visit every key, which would slow each save of a backlog.
    """
    rest = saved.copy()
    count = len(old := rest.pop("seen"))
    # Keys leave only when the floor rises. So if the last one is in its place, all of them are.
    state = dump(attrs.evolve(position, seen=position.seen[count - 1 :])) | dump_keys(schema)
    tail = state.pop("seen")
    if not old or tail[:1] != old[-1:] or state["floor"] != rest["floor"]:
        return None
    change = diff(rest, state)
    if added := tail[1:]:
        change["keys"]["seen"] = {"parts": [[0, count], {"is": added}]}
    return change


def describe(state: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Yields the labelled facts that the command line shows for a saved state."""
    yield "read through", state["seen"][-1] if state["seen"] else state["floor"]
    yield "keys remembered", f"{len(state['seen']):,}"
    yield "ended", state["outcome"] or "no"


def dump_keys(schema: Schema) -> dict[str, Any]:
    """Saves keys that were looked up, since a position holds only for its own sort key."""
    if schema.config is schema.settings:
        return {}
    return {"keys": [schema.config.partition_key, schema.config.sort_key, schema.partition_type]}


def load_keys(state: dict[str, Any], assumed: Schema) -> Schema:
    return assumed.with_keys(*state["keys"]) if "keys" in state else assumed


def load(state: dict[str, Any], config: Config, workflow_id: Key) -> WorkflowPosition:
    """Raises an exception such as ``ValueError`` or ``KeyError`` if the state is damaged."""

    def checked(key: object) -> Any:
        if kind_of(key) != state["kind"]:
            raise ValueError("a key is of the wrong kind")
        return key

    def key(stored: object) -> Any:
        return checked(_LOAD_KEY[state["kind"]](stored))

    if not isinstance(state["seen"], list) or not isinstance(state["held"], list):
        raise ValueError("seen and held must be lists")
    floor = None if state["floor"] is None else key(state["floor"])
    position = WorkflowPosition(
        floor, list(map(key, state["seen"])), outcome=_OUTCOMES[state["outcome"]]
    )
    ordered = position.seen if floor is None else [floor, *position.seen]
    if not all(map(lt, ordered, ordered[1:])):
        raise ValueError("the keys are out of order")
    position.strays = index(state.get("strays", 0))
    if position.outcome is not None:
        stored = state.get("decided_by")
        position.decided_by = position.highest if stored is None else key(stored)
    if state["unsettled"] is not None:
        after, through = state["unsettled"]
        position.awaiting_recheck = KeyRange(None if after is None else key(after), key(through))
    for held in state["held"]:
        event = make_event(config, workflow_id, codec.decode_item(held["item"]), bool(held["late"]))
        position.held[checked(event.timestamp)] = event
    return position
