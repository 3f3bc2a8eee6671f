"""Runs ``tail``: follows a workflow or a table, and prints each event that passes the filters.

On a terminal it prints aligned lines and then a summary. Otherwise it prints one JSON object a
line. ``dynapoll tail``, ``dynapoll demo`` and Django's ``dynapoll_tail`` all call ``show``.
"""

from collections.abc import Iterable

import attrs

from dynapoll._util.text import printable, quoted
from dynapoll.commands import exits
from dynapoll.commands.filters import Filters
from dynapoll.commands.following import FollowRequest, drain, ending_of, serving_metrics
from dynapoll.config import Config
from dynapoll.errors import SourceError
from dynapoll.events import DynamoDbEvent, class_for, is_removal, to_json
from dynapoll.run.source import StopReason
from dynapoll.run.stats import Stats
from dynapoll.sinks.iteration import Iteration
from dynapoll.terminal.console import Console, is_stdout_piped
from dynapoll.terminal.lines import EventLines
from dynapoll.terminal.summary import TableSummary, WorkflowSummary

_ENDINGS: dict[StopReason | None, tuple[str, str | None]] = {
    StopReason.COMPLETED: ("completed", "green"),
    StopReason.FAILED: ("failed", "red"),
    StopReason.FINISHED: ("read to its latest event", None),
    StopReason.IDLE: ("went quiet", None),
}


def show(
    request: FollowRequest, console: Console, types: Iterable[str] = (), envelope: bool = False
) -> int:
    """Prints events until the run ends or is interrupted, and returns the exit status.

    If ``types`` isn't empty, only events of those types are printed. ``envelope`` prints JSON that
    wraps each item with its action and the item before. Raises the error that ended the run, if one
    did, or ``SourceError`` if events were required and none was printed.
    """
    filters = Filters(request, types)
    view = _View(request, console, filters, envelope)
    foreground = request.foreground(console.backing_off, console.note)
    foreground.on_quiet = view.waiting
    if not is_stdout_piped():
        foreground.on_backfill = console.backfill_bar
    run = request.make_run(has_type_filter=filters.types is not None)
    sink = Iteration(run, foreground)
    with serving_metrics(run, request.metrics):
        reason, status = ending_of(run, drain(sink, view.add))
    if view.for_people:
        view.summarise(reason)
    if status == exits.OK and not view.has_printed:
        if request.require_events:
            raise SourceError(view.why_empty(), code="NoEvents", permanent=True)
        console.note(view.why_empty(), "yellow")
    return status


class _View:
    """Prints one run's events, notes and summary, and remembers whether any event was printed."""

    def __init__(
        self, request: FollowRequest, console: Console, filters: Filters, envelope: bool
    ) -> None:
        self.for_people = console.for_people and not envelope
        self.has_printed = False
        self._request = request
        self._config = config = request.config
        self._name = printable(request.name, 80)
        self._is_table = request.workflow_id is None
        self._console = console
        self._filters = filters
        self._envelope = envelope
        self._summary = TableSummary(config) if self._is_table else WorkflowSummary(config)
        self._lines = EventLines(config)
        self._has_waited = False
        # What is followed, to go after the word "events".
        self._place = f"in {config.table_name}"
        if request.partition is not None:
            self._place = f"of the key {quoted(request.partition.text)} {self._place}"
        elif not self._is_table:
            self._place = f"of {self._name} {self._place}"

    def add(self, event: DynamoDbEvent) -> None:
        """Prints an event if it passes the filters. On a terminal, also adds it to the summary."""
        is_printed = self._filters.admit(event)
        if self.for_people:
            self._summary.add(event, is_printed)
        if not is_printed:
            return
        self.has_printed = True
        if self.for_people:
            for line in self._lines.draw(_for_reading(event, self._config), self._console.width):
                self._console.line(line)
        elif self._envelope:
            self._console.text(to_json(envelope_of(event)))
        elif is_removal(event):
            self._console.text(to_json(event.data | {"dynapoll_action": event.action}))
        else:
            self._console.text(event.to_json())

    def waiting(self, stats: Stats) -> None:
        """Says once that the command is waiting, if it has had nothing to print so far."""
        # With --no-follow, a quiet interval is only a slow read.
        if not (stats.standing_by or self.has_printed or self._has_waited or self._request.until):
            self._has_waited = True
            is_whole_table = self._is_table and self._request.partition is None
            what = f"writes to {self._name}" if is_whole_table else f"events {self._place}"
            self._console.note(f"Waiting for {what}…")

    def why_empty(self) -> str:
        """Returns a sentence that says why no event was printed."""
        request, place = self._request, self._place
        if why := self._filters.why_none_matched(place):
            return why
        if self._is_table or request.since or request.checkpoint or request.last == 0:
            return f"Found no new events {place}."
        return f"Found no events {place}. Check the workflow's id, the table and the region."

    def summarise(self, reason: StopReason | None) -> None:
        """Prints the summary. A ``reason`` of ``None`` means that a signal ended the run."""
        ending, colour = _ENDINGS.get(reason, ("interrupted", "yellow"))
        counts = self._summary.counts()
        self._console.text("")
        self._console.line([(f"{self._name} ", None), (ending, colour), (f": {counts}", None)])
        for sentence in self._filters.account():
            self._console.line([(sentence, "dim")])
        for line in self._summary.draw(self._console.width):
            self._console.line(line)


def _for_reading(event: DynamoDbEvent, config: Config) -> DynamoDbEvent:
    """Gives a removal its item's type and fields, since on a terminal it is marked as removed."""
    if not (is_removal(event) and event.previous):
        return event
    if not isinstance(kind := event.previous.get(config.type_attribute), str):
        kind = None
    members = attrs.asdict(event, recurse=False)
    members.update(data=event.previous, event_type=kind)
    return class_for(kind)(**members)


def envelope_of(event: DynamoDbEvent) -> dict[str, object]:
    return {
        "workflow_id": event.workflow_id,
        "timestamp": event.timestamp,
        "event_type": event.event_type,
        "action": event.action,
        "written_at": event.written_at and event.written_at.isoformat(),
        "record_id": event.record_id,
        "generation": event.generation,
        "data": event.data,
        "previous": event.previous,
    }
