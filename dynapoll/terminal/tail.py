"""Following a workflow from a command, and showing it."""

import signal
from collections.abc import Callable, Iterable

import attrs

from dynapoll._text import printable
from dynapoll.config import Config
from dynapoll.config.parts import Pace
from dynapoll.dynamodb.failures import UNREACHABLE
from dynapoll.events import DynamoDbEvent
from dynapoll.polling.checkpoint import CheckpointTarget
from dynapoll.polling.follower import Follower, LoopOptions
from dynapoll.polling.source import StopReason
from dynapoll.terminal import exits
from dynapoll.terminal.console import Console
from dynapoll.terminal.lines import duration, event_line, moment
from dynapoll.terminal.signals import drain
from dynapoll.terminal.timeline import Timeline
from dynapoll.workflows.keys import KeyOrTime
from dynapoll.workflows.source import WorkflowSource

_ENDINGS: dict[StopReason | None, tuple[str, str | None]] = {
    StopReason.COMPLETED: ("completed", "green"),
    StopReason.FAILED: ("failed", "red"),
    StopReason.FINISHED: ("read to its latest event", None),
    StopReason.IDLE: ("went quiet", None),
}


@attrs.frozen(kw_only=True)
class Request:
    """What a command was asked to follow."""

    workflow_id: str
    config: Config
    since: str | None = None
    timeout: float | None = None
    follow: bool = True
    checkpoint: CheckpointTarget | None = None


def run(
    request: Request,
    console: Console,
    handle: Callable[[DynamoDbEvent], object],
    on_quiet: Callable[[], None] | None = None,
) -> tuple[StopReason | None, int]:
    """Handle each event. Returns why that ended, and the exit status that says so."""
    config = attrs.evolve(request.config, stop_on_permanent_error=True)
    source = WorkflowSource(
        config, request.workflow_id, KeyOrTime(request.since) if request.since else None
    )
    options = LoopOptions(
        checkpoint=request.checkpoint,
        timeout=request.timeout,
        until=None if request.follow else lambda: True,
        on_error=console.backing_off,
        on_quiet=on_quiet,
        fatal_at_first=UNREACHABLE,
    )
    events = Follower(request.workflow_id, source, Pace.of(config), options)
    if (caught := drain(events, handle)) is not None:
        return None, exits.INTERRUPTED if caught == signal.SIGINT else exits.TERMINATED
    return events.reason, exits.WORKFLOW_FAILED if events.reason is StopReason.FAILED else exits.OK


def show(request: Request, console: Console, types: Iterable[str] = ()) -> int:
    """Print each event of these types (or of any), then a summary. Returns the exit status."""
    view = _View(request, console, {part.strip() for kind in types for part in kind.split(",")})
    reason, status = run(request, console, view.add, view.waiting)
    if console.for_people:
        view.summarise(reason)
    return status


class _View:
    def __init__(self, request: Request, console: Console, types: set[str]) -> None:
        self._config = request.config
        self._name = printable(request.workflow_id, 80)
        self._console = console
        self._types = types
        self._timeline = Timeline()
        self._events = self._late = 0
        self._first, self._last = float("inf"), float("-inf")
        self._has_spoken = False

    def add(self, event: DynamoDbEvent) -> None:
        wanted = not self._types or event.event_type in self._types
        self._has_spoken |= wanted
        if not self._console.for_people:
            if wanted:
                self._console.text(event.to_json())
            return
        if wanted:
            self._console.line(event_line(event, self._config, self._console.width))
        self._timeline.add(event)
        self._events += 1
        self._late += event.late
        if (at := moment(event.timestamp)) is not None:
            self._first, self._last = min(self._first, at), max(self._last, at)

    def waiting(self) -> None:
        if not self._has_spoken:
            self._has_spoken = True
            self._console.note(f"Waiting for events of {self._name} in {self._config.table_name}…")

    def summarise(self, reason: StopReason | None) -> None:
        ending, colour = _ENDINGS.get(reason, ("interrupted", "yellow"))
        counts = f"{self._events:,} event{'s' * (self._events != 1)}"
        if self._last > self._first:
            counts += f" in {duration(self._last - self._first)}"
        if self._late:
            counts += f", {self._late:,} of them late"
        self._console.text("")
        self._console.line([(f"{self._name} ", None), (ending, colour), (f": {counts}", None)])
        for line in self._timeline.draw(self._console.width):
            self._console.line(line)
