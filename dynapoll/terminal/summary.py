"""What ``tail`` says at the end, of a workflow or of a table. Pure."""

from collections import Counter
from collections.abc import Iterator

from dynapoll.config import Config
from dynapoll.events import DynamoDbEvent
from dynapoll.terminal.console import Cell
from dynapoll.terminal.lines import ACTIONS, REMOVALS, duration, moment
from dynapoll.terminal.timeline import Timeline

# A table may be followed for weeks.
_MOST_WORKFLOWS = 10_000


class WorkflowSummary:
    def __init__(self) -> None:
        self._timeline = Timeline()
        self._events = self._late = 0
        self._first, self._last = float("inf"), float("-inf")

    def add(self, event: DynamoDbEvent) -> None:
        self._timeline.add(event)
        self._events += 1
        self._late += event.late
        if (at := moment(event.timestamp)) is not None:
            self._first, self._last = min(self._first, at), max(self._last, at)

    def counts(self) -> str:
        counts = _count(self._events, "event")
        if self._last > self._first:
            counts += f" in {duration(self._last - self._first)}"
        if self._late:
            counts += f", {self._late:,} of them late"
        return counts

    def draw(self, width: int) -> Iterator[list[Cell]]:
        return self._timeline.draw(width)


class TableSummary:
    def __init__(self, config: Config) -> None:
        self._error_types, self._type_attribute = config.error_types, config.type_attribute
        self._workflows: set[object] = set()
        self._actions: Counter[str] = Counter()
        self._endings: Counter[str] = Counter()

    def add(self, event: DynamoDbEvent) -> None:
        if len(self._workflows) <= _MOST_WORKFLOWS:
            self._workflows.add(event.workflow_id)
        self._actions[ACTIONS[event.action or ""][0]] += 1
        was_terminal = (
            event.previous and event.previous.get(self._type_attribute) == event.event_type
        )
        if event.is_terminal and event.action not in REMOVALS and not was_terminal:
            self._endings["failed" if event.event_type in self._error_types else "completed"] += 1

    def counts(self) -> str:
        workflows = _count(min(len(self._workflows), _MOST_WORKFLOWS), "workflow")
        over = "over " * (len(self._workflows) > _MOST_WORKFLOWS)
        return f"{_count(self._actions.total(), 'event')} of {over}{workflows}"

    def draw(self, width: int) -> Iterator[list[Cell]]:
        for title, tally in (("Items", self._actions), ("Workflows", self._endings)):
            if tally:
                parts = ", ".join(f"{count:,} {word}" for word, count in tally.items())
                yield [(f"{title}: {parts}", "dim")]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
