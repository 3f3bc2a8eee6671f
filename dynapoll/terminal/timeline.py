"""Draws the timeline in the summary of ``tail``, with a bar for each of the latest spans."""

from collections import deque
from collections.abc import Iterator

from wcwidth import wcswidth

from dynapoll._util.text import printable
from dynapoll.events import DynamoDbEvent
from dynapoll.presentation.spans import Mark, Span, mark_of, spans_of
from dynapoll.terminal.cells import Column
from dynapoll.terminal.console import Cell
from dynapoll.terminal.times import duration

# One screen of rows is drawn. Enough events are remembered to pair the starts and ends of those.
_MOST_ROWS = 40
_MOST_MARKS = 2000
_NOTE_WIDTH = 16


class Timeline:
    """Collects what is needed to draw a workflow's latest spans, in bounded memory."""

    def __init__(self) -> None:
        self._marks: deque[Mark] = deque(maxlen=_MOST_MARKS)
        self._latest = 0.0

    def add(self, event: DynamoDbEvent, at: float) -> None:
        self._latest = max(self._latest, at)
        if (mark := mark_of(event, at, event.timestamp)) is not None:
            self._marks.append(mark)

    def draw(self, width: int) -> Iterator[list[Cell]]:
        rows = spans_of(self._marks)
        if len(rows) > _MOST_ROWS:
            rows = rows[-_MOST_ROWS:]
            yield [(f"The last {_MOST_ROWS} spans and calls:", "dim")]
        if not rows:
            return
        first = min(row.start for row in rows)
        last = max(map(self._reach, rows))
        labels, most = Column(), max(width * 2 // 5, 10)
        labelled = list(_by_agent(rows))
        widest = max(wcswidth(labels.cell(label, most)) for label, _ in labelled)
        notes = _NOTE_WIDTH + max(wcswidth(printable(row.remark)) for row in rows)
        room = max(min(width, 120) - widest - notes - 3, 10)
        scale = room / ((last - first) or 1)
        for label, row in labelled:
            if row is None:
                yield [(labels.cell(label, most).rstrip(), "blue")]
                continue
            left = min(int((row.start - first) * scale), room - 1)
            right = max(round((self._reach(row) - first) * scale), left + 1)
            bar = ("┄" if row.end is None else "━" if row.call else "█") * (right - left)
            # An end with no start and no duration says only when the call happened.
            note = "unpaired" if row.unpaired else "unfinished" if row.end is None else ""
            if row.end is not None and row.end > row.start:
                note = duration(row.end - row.start)
            note = " ".join(filter(None, [note, "failed" * row.failed, printable(row.remark)]))
            alarm = "red" if row.failed else "yellow" if row.odd_status else None
            colour = alarm or ("cyan" if row.call else "magenta")
            yield [
                (labels.cell(label, most), None if row.call else "blue"),
                (" " * (left + 1) + bar + " " * (room - right + 1), colour),
                (note, alarm or "dim"),
            ]

    def _reach(self, span: Span) -> float:
        """A span with no end has lasted until the last event. An unpaired one may not have."""
        return span.start if span.unpaired else self._latest if span.end is None else span.end


def _by_agent(rows: list[Span]) -> Iterator[tuple[str, Span | None]]:
    """Yields each row's label and span, by agent. A row with no span is an agent's heading."""
    for agent in dict.fromkeys(row.agent for row in rows):
        its_rows = [row for row in rows if row.agent == agent]
        if its_rows[0].call is not None:
            yield agent, None
        for row in its_rows:
            yield (agent if row.call is None else f"  {row.call}"), row
