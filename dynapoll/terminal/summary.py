"""Builds the summary that ``tail`` prints on a terminal when it ends.

There is one class for a workflow and one for a whole table, with the same three methods. Each is
given every event as it is read, and keeps a bounded amount, since ``tail`` may run for weeks.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator

from dynapoll.config import Config
from dynapoll.events import DynamoDbEvent
from dynapoll.presentation.outline import has_error, time_in, went_wrong
from dynapoll.terminal.console import Cell
from dynapoll.terminal.lines import ACTIONS, EventLines
from dynapoll.terminal.timeline import Timeline
from dynapoll.terminal.times import duration
from dynapoll.workflows.outcome import FAILED, decides, outcome_of

_MOST_WORKFLOWS = 10_000
_MOST_FAILURES = 5


class WorkflowSummary:
    """Collects one workflow's counts, its timeline, and the events that explain a failure."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._last_fault: DynamoDbEvent | None = None
        self._failure: DynamoDbEvent | None = None
        self._timeline = Timeline()
        self._read = self._printed = self._late = 0
        self._first, self._last = float("inf"), float("-inf")

    def add(self, event: DynamoDbEvent, is_printed: bool) -> None:
        """A hidden event still goes into the timeline and the failure, which explain the whole."""
        self._read += 1
        self._printed += is_printed
        self._late += event.late and is_printed
        if outcome := outcome_of(event, self._config):
            # Endings are delivered in key order, so the last one decides.
            self._failure = event if outcome == FAILED else None
        elif went_wrong(event):
            self._last_fault = event
        if (at := time_in(event.timestamp, self._config)) is not None:
            self._timeline.add(event, at)
            self._first, self._last = min(self._first, at), max(self._last, at)

    def counts(self) -> str:
        """Returns a phrase such as "3 of 12 events in 4.2 s, 1 of them late"."""
        counts = counted(self._read, "event")
        if self._printed < self._read:
            counts = f"{self._printed:,} of {counts}"
        if self._last > self._first:
            counts += f" in {duration(self._last - self._first)}"
        if self._late:
            counts += f", {self._late:,} of them late"
        return counts

    def draw(self, width: int) -> Iterator[list[Cell]]:
        yield from self._timeline.draw(width)
        if self._failure:
            # An ending that gives no reason is best explained by what last went wrong.
            cause = None if has_error(self._failure) else self._last_fault
            events = [cause, self._failure] if cause else [self._failure]
            yield from _again("The failure:", events, self._config, width)


class TableSummary:
    """Counts a table's printed writes, workflows and endings, and keeps the latest failures."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._failures: deque[DynamoDbEvent] = deque(maxlen=_MOST_FAILURES)
        self._workflows: set[object] = set()
        self._actions: Counter[str] = Counter()
        self._endings: Counter[str] = Counter()
        # The key and outcome of the deciding ending, for the workflows that ended most recently.
        self._decided: dict[object, tuple[object, str]] = {}

    def add(self, event: DynamoDbEvent, is_printed: bool) -> None:
        """A write counts as an ending only if it made the item terminal."""
        if not is_printed:
            return
        if len(self._workflows) <= _MOST_WORKFLOWS:
            self._workflows.add(event.workflow_id)
        self._actions[ACTIONS[event.action or ""][0]] += 1
        was_terminal = (
            event.previous and event.previous.get(self._config.type_attribute) == event.event_type
        )
        if event.is_terminal and not was_terminal:
            self._count_ending(event)

    def _count_ending(self, event: DynamoDbEvent) -> None:
        """Counts a workflow's outcome, in place of the one from an earlier try."""
        if (outcome := outcome_of(event, self._config)) == FAILED:
            self._failures.append(event)
        key, earlier = self._decided.get(event.workflow_id, (None, None))
        if outcome and decides(event.timestamp, key):
            self._endings[outcome] += 1
            self._endings -= Counter([earlier] if earlier else [])
            self._decided[event.workflow_id] = event.timestamp, outcome
            if len(self._decided) > _MOST_WORKFLOWS:
                del self._decided[next(iter(self._decided))]

    def counts(self) -> str:
        """Returns a phrase such as "40 events of 3 workflows"."""
        workflows = counted(min(len(self._workflows), _MOST_WORKFLOWS), "workflow")
        over = "over " * (len(self._workflows) > _MOST_WORKFLOWS)
        return f"{counted(self._actions.total(), 'event')} of {over}{workflows}"

    def draw(self, width: int) -> Iterator[list[Cell]]:
        for title, tally in (("Items", self._actions), ("Workflows", self._endings)):
            if tally:
                parts = ", ".join(f"{count:,} {word}" for word, count in tally.items())
                yield [(f"{title}: {parts}", "dim")]
        if self._failures:
            yield from _again("The latest failures:", self._failures, self._config, width)


def _again(
    title: str, events: Iterable[DynamoDbEvent], config: Config, width: int
) -> Iterator[list[Cell]]:
    yield []
    yield [(title, "red")]
    lines = EventLines(config)
    for event in events:
        yield from lines.draw(event, width)


def counted(number: int, noun: str) -> str:
    """Returns a number with its noun, such as "1 event" or "1,200 events"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
