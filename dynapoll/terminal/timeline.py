"""The closing picture of a workflow: its agents' spans and their tool calls. Pure."""

from collections import deque
from collections.abc import Iterator

import attrs
from wcwidth import wcswidth

from dynapoll.events import AgentSpanEvent, DynamoDbEvent, ToolCallEvent
from dynapoll.terminal.cells import Column
from dynapoll.terminal.console import Cell
from dynapoll.terminal.lines import FAILED_STATUSES, call_name, reported_seconds
from dynapoll.terminal.times import duration

# A screenful, and enough marks to pair its rows, however long the workflow ran.
_MOST_ROWS = 40
_MOST_MARKS = 2000
_NOTE_WIDTH = 16


@attrs.frozen
class _Mark:
    """The start or end of a span or call, without its event's bulk."""

    at: float
    agent: str
    call: str | None
    pairs_by: str
    starts: bool
    took: float | None
    failed: bool


@attrs.define
class _Row:
    agent: str
    call: str | None
    start: float
    end: float | None = None
    failed: bool = False


class Timeline:
    def __init__(self) -> None:
        self._marks: deque[_Mark] = deque(maxlen=_MOST_MARKS)

    def add(self, event: DynamoDbEvent, at: float) -> None:
        if isinstance(event, ToolCallEvent):
            call: str | None = (call_name(event) or "tool call")[:100]
            pairs_by, starts = (event.event_id or "")[:100], event.status == "started"
        elif isinstance(event, AgentSpanEvent):
            call, pairs_by, starts = None, "", event.event_type == "agent_start"
        else:
            return
        agent, failed = (event.agent_name or "(no agent)")[:100], event.status in FAILED_STATUSES
        self._marks.append(
            _Mark(at, agent, call, pairs_by, starts, reported_seconds(event), failed)
        )

    def draw(self, width: int) -> Iterator[list[Cell]]:
        rows = self._rows()
        if len(rows) > _MOST_ROWS:
            rows = rows[-_MOST_ROWS:]
            yield [(f"The last {_MOST_ROWS} spans and calls:", "dim")]
        if not rows:
            return
        first, last = min(row.start for row in rows), max(mark.at for mark in self._marks)
        labels, most = Column(), max(width * 2 // 5, 10)
        labelled = list(_by_agent(rows))
        widest = max(wcswidth(labels.cell(label, most)) for label, _ in labelled)
        room = max(min(width, 120) - widest - _NOTE_WIDTH - 3, 10)
        scale = room / ((last - first) or 1)
        for label, row in labelled:
            if row is None:
                yield [(labels.cell(label, most).rstrip(), "blue")]
                continue
            left = min(int((row.start - first) * scale), room - 1)
            right = max(round(((last if row.end is None else row.end) - first) * scale), left + 1)
            bar = ("┄" if row.end is None else "━" if row.call else "█") * (right - left)
            # An end with no start and no duration says only when the call happened.
            note = "unfinished" if row.end is None else ""
            if row.end is not None and row.end > row.start:
                note = duration(row.end - row.start)
            colour = "red" if row.failed else "cyan" if row.call else "magenta"
            yield [
                (labels.cell(label, most), None if row.call else "blue"),
                (" " * (left + 1) + bar + " " * (room - right + 1), colour),
                (note + " failed" * row.failed, "red" if row.failed else "dim"),
            ]

    def _rows(self) -> list[_Row]:
        rows: list[_Row] = []
        unfinished: dict[object, list[_Row]] = {}
        # Sorted, since an end may have been delivered before its late start.
        for mark in sorted(self._marks, key=lambda mark: mark.at):
            waiting = unfinished.setdefault(mark.pairs_by or (mark.agent, mark.call), [])
            if mark.starts or not waiting:
                start = mark.at if mark.starts else mark.at - (mark.took or 0)
                rows.append(_Row(mark.agent, mark.call, start))
                waiting.append(rows[-1])
            if not mark.starts:
                row = waiting.pop()
                row.end, row.failed = mark.at, mark.failed
        return sorted(rows, key=lambda row: (row.start, row.call is not None))


def _by_agent(rows: list[_Row]) -> Iterator[tuple[str, _Row | None]]:
    for agent in dict.fromkeys(row.agent for row in rows):
        its_rows = [row for row in rows if row.agent == agent]
        if its_rows[0].call is not None:
            yield agent, None
        for row in its_rows:
            yield (agent if row.call is None else f"  {row.call}"), row
