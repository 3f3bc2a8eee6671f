"""Lays out the table of workflows that ``ls`` prints, to fit the terminal's width.

Ids are never cut, because people copy them into other commands. Where room is short, the first key
is left out, and then the last key becomes an age. An id or an error that still doesn't fit gets
lines of its own.
"""

from collections.abc import Iterator, Sequence

from wcwidth import wcswidth

from dynapoll._util.text import printable
from dynapoll._util.times import format_time
from dynapoll.config import Config
from dynapoll.events import Key, id_text
from dynapoll.presentation.outline import take_errors, time_in
from dynapoll.terminal.cells import Column, fit, wrap
from dynapoll.terminal.console import Cell
from dynapoll.workflows.listing import WorkflowInfo

_COLOURS = {"completed": "green", "failed": "red", "FIRST": "dim", "LAST": "dim"}
_GAP = "  "
_INDENT = "    "
# The room that is kept for the last event's type. "workflow_complete" just fits.
_TYPE_WIDTH = 17
# The room for a key that tells no time, in the narrowest layout.
_KEY_WIDTH = 12
# Errors are cut to this length, since a traceback would bury the list. ``tail`` shows them whole.
_LONGEST_ERROR = 300


def draw(
    workflows: Sequence[WorkflowInfo], config: Config, width: int, now: float
) -> Iterator[list[Cell]]:
    width -= 1  # So that no terminal wraps a line itself.
    ids = ["WORKFLOW", *(printable(id_text(w.workflow_id)) for w in workflows)]
    states = ["STATE", *(w.state for w in workflows)]
    events = [("LAST EVENT", ""), *map(_last_event, workflows)]
    first = ["FIRST", *(_exact(w.first, config) for w in workflows)]
    last = ["LAST", *(_exact(w.last, config) for w in workflows)]
    keys = Column()
    ages = ["LAST", *(_brief(w.last, config, now, keys) for w in workflows)]

    def room_for_ids(times: list[list[str]]) -> int:
        others = sum(_widest(column) + len(_GAP) for column in (states, *times))
        return width - len(_GAP) - others - min(_widest([kind for kind, _ in events]), _TYPE_WIDTH)

    layouts = [first, last], [last]
    times = next((times for times in layouts if _widest(ids) <= room_for_ids(times)), [ages])
    room = room_for_ids(times)
    id_width = _widest([name for name in ids if wcswidth(name) <= room])
    columns = [(column, _widest(column)) for column in (states, *times)]
    for row, (name, (kind, error)) in enumerate(zip(ids, events, strict=True)):
        if wcswidth(name) > id_width:
            for part in wrap(name, width):
                yield [(part, None)]
            name = ""
        line: list[Cell] = [(fit(name, id_width) + _GAP, None)]
        for column, size in columns:
            colour = _COLOURS.get(column[row] if column is states else column[0])
            line.append((fit(column[row], size) + _GAP, colour))
        left = max(width - sum(wcswidth(text) for text, _ in line), 1)
        if error and wcswidth(both := f"{kind}: {error}") <= left:
            yield [*line, (both, None)]
        else:
            yield [*line, (fit(kind, left).rstrip(), None)]
            for part in wrap(error, width - len(_INDENT)):
                yield [(_INDENT + part, "red")]


def _widest(texts: list[str]) -> int:
    return max(map(wcswidth, texts), default=0)


def _last_event(workflow: WorkflowInfo) -> tuple[str, str]:
    """Returns a type and an error. An ending says more than the clean-up that follows it."""
    event = workflow.ending or workflow.last_event
    error = " ".join(take_errors(dict(event.data)))
    return printable(event.event_type or ""), printable(error, _LONGEST_ERROR)


def _exact(key: Key, config: Config) -> str:
    time = time_in(key, config)
    return printable(id_text(key)) if time is None else format_time(round(time * 1e6), "seconds")


def _brief(key: Key, config: Config, now: float, keys: Column) -> str:
    """Returns the age that a key tells, such as "3 h ago", or else the key shortened."""
    if (time := time_in(key, config)) is None:
        return keys.shorten(id_text(key), _KEY_WIDTH)
    units = (86_400, "d"), (3600, "h"), (60, "min")
    size, unit = next((pair for pair in units if abs(now - time) >= 2 * pair[0]), (1, "s"))
    span = f"{abs(now - time) // size:.0f} {unit}"
    return f"{span} ago" if time <= now else f"in {span}"
