"""Following a workflow or a table from a command, and showing it."""

import signal
from collections.abc import Callable, Iterable

import attrs

from dynapoll._text import printable
from dynapoll.checkpoints.targets import CheckpointTarget, checkpoint_for
from dynapoll.config import Config
from dynapoll.config.parts import Pace
from dynapoll.dynamodb.failures import UNREACHABLE
from dynapoll.errors import SourceError
from dynapoll.events import DynamoDbEvent, to_json
from dynapoll.polling.follower import Follower, LoopOptions
from dynapoll.polling.machine import Stats
from dynapoll.polling.source import Source, StopReason
from dynapoll.streams.source import TableSource
from dynapoll.terminal import exits
from dynapoll.terminal.console import Console
from dynapoll.terminal.lines import EventLines
from dynapoll.terminal.signals import drain
from dynapoll.terminal.summary import TableSummary, WorkflowSummary
from dynapoll.terminal.where import Condition
from dynapoll.workflows.source import WorkflowSource
from dynapoll.workflows.start import KeyOrTime

_ENDINGS: dict[StopReason | None, tuple[str, str | None]] = {
    StopReason.COMPLETED: ("completed", "green"),
    StopReason.FAILED: ("failed", "red"),
    StopReason.FINISHED: ("read to its latest event", None),
    StopReason.IDLE: ("went quiet", None),
}


@attrs.frozen(kw_only=True)
class Request:
    """What a command was asked to follow."""

    # None for the whole table.
    workflow_id: str | None
    config: Config
    since: object = None
    last: int | None = None
    backfill: bool = False
    timeout: float | None = None
    until: Callable[[], object] | None = None
    checkpoint: CheckpointTarget | None = None
    # For ``show``: what an event needs to be printed, and whether printing none is an error.
    where: tuple[Condition, ...] = ()
    require_events: bool = False

    @property
    def name(self) -> str:
        return self.config.table_name if self.workflow_id is None else self.workflow_id


def run(
    request: Request,
    console: Console,
    handle: Callable[[DynamoDbEvent], object],
    on_quiet: Callable[[], None] | None = None,
    on_interrupt: Callable[[], None] | None = None,
) -> tuple[StopReason | None, int]:
    """Handle each event. Returns why that ended, and the exit status that says so."""
    config = attrs.evolve(request.config, stop_on_permanent_error=True)
    source: Source[DynamoDbEvent]
    if request.workflow_id is None:
        source = TableSource(config, request.since, request.backfill)
    else:
        since = None if request.since is None else KeyOrTime(str(request.since))
        source = WorkflowSource(config, request.workflow_id, since, request.last)

    def quiet(stats: Stats) -> None:
        console.standing_by(stats)
        if on_quiet and not stats.standing_by:
            on_quiet()

    options = LoopOptions(
        timeout=request.timeout,
        until=request.until,
        on_error=console.backing_off,
        on_quiet=quiet,
        fatal_at_first=UNREACHABLE,
    )
    kept = checkpoint_for(request.checkpoint, source, config)
    events = Follower(request.name, source, Pace.of(config), kept, options)
    if (caught := drain(events, handle, on_interrupt)) is not None:
        return None, exits.INTERRUPTED if caught == signal.SIGINT else exits.TERMINATED
    return events.reason, exits.WORKFLOW_FAILED if events.reason is StopReason.FAILED else exits.OK


def show(
    request: Request, console: Console, types: Iterable[str] = (), envelope: bool = False
) -> int:
    """Print each event of these types (or of any), then a summary. Returns the exit status."""
    wanted = {part.strip() for kind in types for part in kind.split(",")}
    view = _View(request, console, wanted, envelope)
    reason, status = run(request, console, view.add, view.waiting)
    if view.for_people:
        view.summarise(reason)
    if status == exits.OK and not view.has_printed:
        if request.require_events:
            raise SourceError(view.why_empty(), code="NoEvents", permanent=True)
        console.note(view.why_empty(), "yellow")
    return status


class _View:
    def __init__(self, request: Request, console: Console, types: set[str], envelope: bool) -> None:
        self.for_people = console.for_people and not envelope
        self.has_printed = False
        self._request = request
        self._config = config = request.config
        self._name = printable(request.name, 80)
        self._is_table = request.workflow_id is None
        self._console = console
        self._types = types
        self._envelope = envelope
        self._summary = TableSummary(config) if self._is_table else WorkflowSummary(config)
        self._lines = EventLines(config)
        self._has_read = self._has_waited = False

    def add(self, event: DynamoDbEvent) -> None:
        self._has_read = True
        if self.for_people:
            self._summary.add(event)
        if self._types and event.event_type not in self._types:
            return
        for condition in self._request.where:
            if not condition.holds_for(event.data):
                return
        self.has_printed = True
        if self.for_people:
            for line in self._lines.draw(event, self._console.width):
                self._console.line(line)
        else:
            self._console.text(_in_envelope(event) if self._envelope else event.to_json())

    def waiting(self) -> None:
        # With --no-follow, a quiet interval is only a slow read.
        if not (self.has_printed or self._has_waited or self._request.until):
            self._has_waited = True
            what = "writes to" if self._is_table else f"events of {self._name} in"
            self._console.note(f"Waiting for {what} {self._config.table_name}…")

    def why_empty(self) -> str:
        request, table = self._request, self._config.table_name
        place = f"in {table}" if self._is_table else f"of {self._name} in {table}"
        if self._has_read:
            return f"No event {place} matched --type or --where."
        if self._is_table or request.since or request.checkpoint or request.last == 0:
            return f"Found no new events {place}."
        return f"Found no events {place}. Check the workflow's id, the table and the region."

    def summarise(self, reason: StopReason | None) -> None:
        ending, colour = _ENDINGS.get(reason, ("interrupted", "yellow"))
        counts = self._summary.counts()
        self._console.text("")
        self._console.line([(f"{self._name} ", None), (ending, colour), (f": {counts}", None)])
        for line in self._summary.draw(self._console.width):
            self._console.line(line)


def _in_envelope(event: DynamoDbEvent) -> str:
    return to_json(
        {
            "workflow_id": event.workflow_id,
            "timestamp": event.timestamp,
            "event_type": event.event_type,
            "action": event.action,
            "written_at": event.written_at and event.written_at.isoformat(),
            "record_id": event.record_id,
            "data": event.data,
            "previous": event.previous,
        }
    )
