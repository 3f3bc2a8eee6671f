"""Works out the new position for ``dynapoll checkpoint rewind``, or refuses the rewind.

A rewind must never lose a write. So one that would move past an unhandled write is refused, unless
it is to a backfill, which delivers the item's current state instead.
"""

from dynapoll._util.text import quoted
from dynapoll.errors import CheckpointError, SourceError
from dynapoll.events.since import SPELLINGS, When
from dynapoll.streams.lineage import RETENTION
from dynapoll.streams.position import CLOCK_SLACK, Start, TablePosition, iso_time, reach
from dynapoll.streams.requests import TableInfo

_OR_BACKFILL = "Use --to backfill to deliver every stored item"


def destination(to: str) -> Start:
    """Parses the value of ``--to``."""
    if to.strip().lower() == "backfill":
        return Start(backfill=True)
    return Start.at(When.parse(to, "--to", f"'backfill', {SPELLINGS}"))


def rewound(saved: TablePosition, to: Start, table: TableInfo, parked: int) -> TablePosition:
    """Returns the position of a new run that starts at ``to``, or raises ``CheckpointError``.

    The generation, and any call owed for the end of a backfill, are carried over.
    """
    if table.is_foreign(saved.stream):
        raise _refusal(
            f"it is of another stream, {quoted(saved.stream)}", "Check the region and account"
        )
    if table.stream is None:
        raise _refusal("the table has no stream", f"Turn one on with '{table.init_command}'")
    position = to.position(table) if to.backfill else _replay(saved, to, table, parked)
    position.generation, position.owes_on_backfilled = saved.generation, saved.owes_on_backfilled
    if to.backfill:
        position.begin_backfill(table.date, bool(saved.owes_on_backfilled))
    position.lineage.advance_all_to(table.stream_made - CLOCK_SLACK)
    position.handled_through = position.progress()
    return position


def effect(saved: TablePosition, position: TablePosition, parked: int) -> str:
    """Describes what the next run will do after the rewind, for the user to confirm."""
    lines = [f"Its consumer has handled the writes before {iso_time(saved.progress())}."]
    if position.backfill is not None:
        lines += [
            "The next run will deliver every stored item, and the writes from now on.",
            "It will pass over earlier writes, so an item deleted meanwhile gives no event.",
            "If it has an on_backfilled, that is called at the end, to remove such items' rows.",
        ]
    elif position.since is None:
        lines.append("The next run will deliver every write that the stream still has.")
    else:
        lines.append(f"The next run will deliver every write from {iso_time(position.since)} on.")
    if parked:
        lines.append(f"Parked events ({parked:,}) are kept, and are tried first.")
    return "\n".join(lines)


def _replay(saved: TablePosition, to: Start, table: TableInfo, parked: int) -> TablePosition:
    through = saved.progress()
    if saved.stream != table.stream:
        raise _refusal("the table's stream has been replaced since it was saved", _OR_BACKFILL)
    if through < table.date - RETENTION:
        raise _refusal(
            f"it has only reached {iso_time(through)}, and the stream keeps 24 hours, so that "
            "would move it forwards, past writes that are gone",
            _OR_BACKFILL,
        )
    if saved.backfill is not None:
        raise _refusal(
            "a backfill is under way, and the rest of its items would never be delivered",
            "Let it finish, or start it again with --to backfill",
        )
    if parked:
        raise _refusal(
            f"it has parked events ({parked:,}), which would come before their items' older writes",
            "Run the fixed handler to deliver them, or use 'dynapoll checkpoint drop'",
        )
    forwards = _refusal(
        f"it has only reached {iso_time(through)}, so that would move it forwards and skip writes",
        "Give an earlier time",
    )
    if to.time is not None and to.time > table.date:
        raise forwards
    try:
        position = to.position(table)
    except SourceError:
        raise _refusal(
            f"that is beyond the stream's reach, which goes back to {iso_time(reach(table))}",
            f"{_OR_BACKFILL}, or --to oldest for all that the stream has",
        ) from None
    if position.since is not None and position.since > through:
        raise forwards
    # A new run reports a gap only for writes from ``listed_at`` on, which for "oldest" is 23 hours
    # ago. If the saved position hadn't got that far, the writes that it never handled count too.
    position.lineage.listed_at = min(position.lineage.listed_at, through)
    return position


def _refusal(why: str, remedy: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint isn't rewound: {why}. {remedy}.")
