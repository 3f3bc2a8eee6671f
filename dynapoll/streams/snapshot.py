"""Converts a table's position to the JSON ``state`` that a checkpoint stores, and back.

The ``_Stored`` classes describe the layout. It is a stored format, so its keys must not change, and
checkpoints from earlier releases must still load. To add a field, give it a default in its class,
and handle it in ``dump``, ``changes`` and ``load``.

Workers can finish events out of order. A shard or a scan is saved at its first unfinished event, so
that a restart loses nothing. ``ahead`` lists what has finished beyond that point, so that a restart
doesn't repeat it.
"""

import json
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from dynapoll._util.times import UnixTime
from dynapoll.checkpoints.delta import Delta, diff
from dynapoll.dynamodb import codec
from dynapoll.streams.lineage import Lineage, Shard, State
from dynapoll.streams.position import Backfill, Segment, TablePosition
from dynapoll.streams.requests import ItemKey

# The flags that store each state. A shard may also have "has_children", and "rumoured" if it is
# unlisted. A skipped shard is stored as unread.
_FLAGS = {
    State.UNREAD: (),
    State.BEGUN: ("begun",),
    State.ENDED: ("begun", "done"),
    State.GIVEN_UP: ("done",),
}
_STATES = {frozenset(flags): state for state, flags in _FLAGS.items()}
# ``ahead`` has an entry for each shard that needs one (see _StoredAhead), whose size is bounded by
# the limit on unfinished events. Its entry "scan" has the keys of the backfill's finished items.
# Both kinds store their sets as JSON objects, because those give the smallest deltas.
_AHEAD, _SCAN = "ahead", "scan"
OWES = "owes_on_backfilled"

# Sequence numbers have up to 40 digits, so they are stored as text.
_SequenceNumber = Annotated[str, msgspec.Meta(pattern=r"\A\d+\Z")]


class _StoredShard(msgspec.Struct):
    parent: str | None
    through: UnixTime
    after: _SequenceNumber | None
    flags: frozenset[str]


class _StoredSegment(msgspec.Struct):
    after: list[Any] | None
    done: bool


class _StoredBackfill(msgspec.Struct):
    early: list[list[Any]]
    # By their numbers. Before version 4 there was one, and the backfill itself had its ``after``.
    segments: dict[str, _StoredSegment] | None = None
    after: list[Any] | None = None
    scanned: int = 0


class _StoredAhead(msgspec.Struct):
    """A shard's entry in ``ahead``: all up to ``finished_to`` is finished, but ``unfinished``."""

    finished_to: _SequenceNumber
    unfinished: dict[_SequenceNumber, bool] = msgspec.field(name="except")


class _StoredPosition(msgspec.Struct):
    """The whole state. The fields with defaults are missing from older releases' checkpoints."""

    stream: str
    since: UnixTime | None
    listed_at: UnixTime
    shards: dict[str, _StoredShard]
    backfill: _StoredBackfill | None
    handled_through: UnixTime | None = None
    generation: int = 0
    owes_on_backfilled: bool | None = None
    ahead: dict[str, dict[str, Any]] = {}


def dump(position: TablePosition) -> dict[str, Any]:
    backfill = position.backfill
    return {
        "stream": position.stream,
        "since": position.since,
        "listed_at": position.lineage.listed_at,
        "handled_through": position.handled_through,
        "shards": {name: _dump_shard(shard) for name, shard in position.lineage.shards.items()},
        "backfill": backfill
        and _dump_scan(backfill) | {"early": list(map(_dump_key, backfill.early))},
        "generation": position.generation,
        OWES: position.owes_on_backfilled,
        _AHEAD: _dump_ahead(position, position.lineage.shards),
    }


def changes(saved: dict[str, Any], position: TablePosition) -> Delta | None:
    """Returns the delta from the state ``saved`` to the position, or ``None`` if they are equal.

    Only the shards in ``lineage.unsaved`` are compared, so the cost doesn't depend on how many
    shards there are. This empties that set, so apply the delta to ``saved`` before calling again.
    """
    lineage, backfill = position.lineage, position.backfill
    rarely_changed = position.stream, position.generation, position.owes_on_backfilled
    if (saved["stream"], saved.get("generation"), saved.get(OWES)) != rarely_changed:
        return {"is": dump(position)}
    names, lineage.unsaved = lineage.unsaved, set()
    old = {
        "listed_at": saved["listed_at"],
        "shards": {name: saved["shards"][name] for name in names if name in saved["shards"]},
        "backfill": saved["backfill"]
        and {k: v for k, v in saved["backfill"].items() if k != "early"},
    }
    if "handled_through" in saved:
        old["handled_through"] = saved["handled_through"]
    if _AHEAD in saved:
        old[_AHEAD] = {n: saved[_AHEAD][n] for n in (*names, _SCAN) if n in saved[_AHEAD]}
    new = {
        "listed_at": lineage.listed_at,
        "handled_through": position.handled_through,
        "shards": {n: _dump_shard(lineage.shards[n]) for n in names if n in lineage.shards},
        "backfill": backfill and _dump_scan(backfill),
        _AHEAD: _dump_ahead(position, names & lineage.shards.keys()),
    }
    delta = diff(old, new)
    # The list ``early`` only grows, so append its new keys without comparing the old ones.
    if backfill and (count := len(saved["backfill"]["early"])) < len(backfill.early):
        added = {"is": list(map(_dump_key, backfill.early[count:]))}
        of_backfill = delta["keys"].setdefault("backfill", {"keys": {}})
        of_backfill["keys"]["early"] = {"parts": [[0, count], added]} if count else added
    return delta if delta["keys"] else None


def _dump_shard(shard: Shard) -> dict[str, Any]:
    flags = list(_FLAGS.get(shard.state, ()))
    if shard.has_children:
        flags.append("has_children")
    if shard.unlisted:
        flags.append("rumoured")
    after, through = shard.restart_point
    return {"parent": shard.parent, "through": through, "after": after, "flags": flags}


def _dump_ahead(position: TablePosition, names: Iterable[str]) -> dict[str, Any]:
    ahead: dict[str, Any] = {}
    for name in names:
        shard = position.lineage.shards[name]
        if shard.finished_to > int(shard.restart_point[0] or 0):
            unfinished = shard.unfinished_below()
            ahead[name] = {"finished_to": str(shard.finished_to), "except": unfinished}
    if position.backfill and position.backfill.finished:
        ahead[_SCAN] = {json.dumps(_dump_key(key)): True for key in position.backfill.finished}
    return ahead


def _dump_scan(backfill: Backfill) -> dict[str, Any]:
    segments = {
        str(number): {"after": segment.after and _dump_key(segment.after), "done": segment.is_done}
        for number, segment in enumerate(backfill.segments)
    }
    return {"segments": segments, "scanned": backfill.scanned}


def load(state: dict[str, Any]) -> TablePosition:
    """Returns the position in a stored state. A damaged state can raise any kind of exception."""
    stored = msgspec.convert(state, _StoredPosition)
    shards = {name: _load_shard(shard) for name, shard in stored.shards.items()}
    position = TablePosition(
        stored.stream,
        stored.since,
        Lineage(stored.listed_at, shards),
        handled_through=stored.handled_through,
        generation=stored.generation,
        owes_on_backfilled=stored.owes_on_backfilled,
    )
    if (backfill := stored.backfill) is not None:
        early = list(map(_load_key, backfill.early))
        if (by_number := backfill.segments) is None:
            by_number = {"0": _StoredSegment(backfill.after, False)}
        segments = [_load_segment(by_number[str(n)]) for n in range(len(by_number))]
        finished = {_load_key(json.loads(key)): None for key in stored.ahead.get(_SCAN, ())}
        position.backfill = Backfill(segments, set(early), early, finished, backfill.scanned)
    # A quiet shard's own time is saved only hourly, but every shard was read at least this far.
    for shard in shards.values():
        shard.quiet_through = stored.handled_through or 0
    for name in stored.ahead.keys() - {_SCAN}:
        ahead = msgspec.convert(stored.ahead[name], _StoredAhead)
        shards[name].finished_to = int(ahead.finished_to)
        shards[name].to_redeliver = dict.fromkeys(ahead.unfinished, True)
    return position


def _load_segment(stored: _StoredSegment) -> Segment:
    return Segment(None if stored.after is None else _load_key(stored.after), stored.done)


def _load_shard(stored: _StoredShard) -> Shard:
    if (state := _STATES.get(stored.flags - {"has_children", "rumoured"})) is None:
        raise ValueError("a shard has an unknown flag")
    has_children, unlisted = "has_children" in stored.flags, "rumoured" in stored.flags
    return Shard(stored.parent, stored.through, stored.after, state, has_children, unlisted)


def _dump_key(key: ItemKey) -> object:
    """Returns an item's two keys in DynamoDB's JSON form, which keeps their types."""
    return [
        {"B": codec.to_base64(part)} if isinstance(part, bytes) else codec.encode(part)
        for part in key
    ]


def _load_key(stored: Any) -> ItemKey:
    partition, sort = map(codec.decode, stored)
    return partition, sort
