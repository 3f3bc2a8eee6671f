"""Lets the ``dynapoll checkpoint`` commands describe and change a table's saved state."""

from collections.abc import Iterator, Mapping
from typing import Any

from dynapoll.checkpoints.kinds import TABLE
from dynapoll.config import load_config
from dynapoll.streams import rewind
from dynapoll.streams.position import iso_time
from dynapoll.streams.reader import Reader
from dynapoll.streams.requests import DescribeTable, TableInfo
from dynapoll.streams.snapshot import OWES, dump, load


def describe(state: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Yields the labels and values that ``dynapoll checkpoint show`` prints."""
    position = load(state)
    lineage = position.lineage
    times = [lineage.shards[name].read_through for name in lineage.to_read]
    yield "stream", position.stream
    yield "read through", iso_time(min(times, default=lineage.listed_at))
    yield "shards to read", len(times)
    yield "backfill", "under way" if position.backfill else "none under way"
    if position.generation:
        yield "generation", position.generation
    if position.owes_on_backfilled:
        yield "on_backfilled", "still to be called"


def handled_through(state: dict[str, Any]) -> float:
    """Returns the server's time before which every write has been handled or parked.

    The result combines two things in the state. Each shard (a part of the stream) has its own time,
    which is saved as its events are handled. The state's ``handled_through`` is saved only every
    few seconds, but ``load`` applies it to every shard, because a quiet shard's own time is rarely
    saved. So the result depends on the stored ``handled_through``, and can be later than it.
    """
    return load(state).progress()


def rewound(
    identity: Mapping[str, Any],
    state: dict[str, Any],
    to: str,
    parked: int,
    settings: Mapping[str, Any],
) -> tuple[dict[str, Any], str]:
    """Returns the state after a rewind to ``to``, and a description of the effect.

    This makes a ``DescribeTable`` request, because an age such as ``2h`` counts back from the
    server's time, and because the stream may have been replaced since the state was saved.
    """
    start, saved = rewind.destination(to), load(state)
    config = load_config(**settings, table_name=identity[TABLE])
    table = Reader(config).read(DescribeTable())
    assert isinstance(table, TableInfo)
    position = rewind.rewound(saved, start, table, parked)
    return dump(position), rewind.effect(saved, position, parked)


def cancel_on_backfilled(state: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the state with its pending ``on_backfilled`` call cancelled, or ``None`` if none.

    Dropping a parked event needs this, because the call promises that every item has been handled.
    """
    return state | {OWES: False} if state.get(OWES) else None
