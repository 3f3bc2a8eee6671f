"""A table's position as the ``state`` of a checkpoint, and back. Pure."""

from typing import Any

from dynapoll._shapes import expect
from dynapoll.dynamodb import codec
from dynapoll.streams.lineage import Lineage, Shard
from dynapoll.streams.position import Backfill, Position
from dynapoll.streams.requests import ItemKey

_FLAGS = ("begun", "done", "has_children", "rumoured")


def dump(position: Position) -> dict[str, Any]:
    backfill = position.backfill
    return {
        "stream": position.stream,
        "since": position.since,
        "listed_at": position.lineage.listed_at,
        "shards": {
            name: {
                "parent": shard.parent,
                "through": shard.through,
                "after": shard.after,
                "flags": [flag for flag in _FLAGS if getattr(shard, flag)],
            }
            for name, shard in position.lineage.shards.items()
        },
        "backfill": backfill
        and {
            "after": backfill.after and _dump_key(backfill.after),
            "early": list(map(_dump_key, backfill.early)),
        },
    }


def load(state: dict[str, Any]) -> Position:
    """Raises on anything that ``dump`` can't have written."""
    shards = {name: _load_shard(shard) for name, shard in state["shards"].items()}
    since = None if state["since"] is None else _time(state["since"])
    position = Position(
        expect(state["stream"], str), since, Lineage(_time(state["listed_at"]), shards)
    )
    if (stored := state["backfill"]) is not None:
        early = set(map(_load_key, stored["early"]))
        after = None if stored["after"] is None else _load_key(stored["after"])
        position.backfill = Backfill(after, early.copy(), early)
    return position


def _load_shard(stored: dict[str, Any]) -> Shard:
    parent, after = stored["parent"], stored["after"]
    if after is not None and not expect(after, str).isdecimal():
        raise ValueError("a sequence number isn't digits")
    if not set(expect(stored["flags"], list)) <= set(_FLAGS):
        raise ValueError("a shard has an unknown flag")
    flags = dict.fromkeys(stored["flags"], True)
    return Shard(parent and expect(parent, str), _time(stored["through"]), after, **flags)


def _time(stored: Any) -> float:
    if type(stored) not in {int, float} or not 0 <= stored < 1e11:
        raise ValueError("a time is out of range")
    return float(stored)


def _dump_key(key: ItemKey) -> object:
    return [codec.to_json_values(codec.encode(part)) for part in key]


def _load_key(stored: Any) -> ItemKey:
    partition, sort = map(codec.decode, stored)
    return partition, sort
