"""Turns what a command was asked to follow into a run, and the run's end into an exit status.

A run is one spell of polling, from its start until it ends or is stopped. ``tail``, ``demo`` and
the Django commands all start theirs here, so they behave alike: a permanent error ends the run, and
so does an endpoint that can't be reached before the first successful read.
"""

import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import attrs

from dynapoll.checkpoints.targets import CheckpointTarget
from dynapoll.commands import exits
from dynapoll.commands.where import Condition, Partition
from dynapoll.config import Config
from dynapoll.dynamodb.failures import UNREACHABLE
from dynapoll.errors import DynapollError
from dynapoll.events import DynamoDbEvent
from dynapoll.metrics import serve_metrics
from dynapoll.run.assembly import assemble
from dynapoll.run.destination import Destination
from dynapoll.run.handle import RunHandle
from dynapoll.run.loop import Run
from dynapoll.run.source import Source, StopReason
from dynapoll.run.stats import Stats
from dynapoll.sinks.loop import LoopOptions
from dynapoll.streams.source import TableSource, check_on_backfilled
from dynapoll.workflows.source import WorkflowSource


@attrs.frozen(kw_only=True)
class FollowRequest:
    """What a command was asked to follow, where to start, and when to stop.

    Most fields are the flags of the same name. ``until`` is how ``--no-follow`` ends the run, and
    ``has_on_backfilled`` says that the command has a hook for the end of a backfill.
    """

    # None for the whole table.
    workflow_id: str | None
    config: Config
    since: object = None
    last: int | None = None
    backfill: bool = False
    has_on_backfilled: bool = False
    timeout: float | None = None
    until: Callable[[], object] | None = None
    checkpoint: CheckpointTarget | None = None
    # The address at which to serve metrics, if any.
    metrics: str | int | None = None
    # For ``tail``: what an event needs to be printed, and whether printing none is an error.
    partition: Partition | None = None
    where: tuple[Condition, ...] = ()
    require_events: bool = False

    @property
    def name(self) -> str:
        """Returns the workflow's id or the table's name, for messages."""
        return self.config.table_name if self.workflow_id is None else self.workflow_id

    def loop_options(
        self,
        on_error: Callable[[DynapollError], None],
        on_note: Callable[[str], None],
        on_quiet: Callable[[Stats], None] | None = None,
    ) -> LoopOptions:
        """Returns the options for the loop that delivers events, with these callbacks."""
        return LoopOptions(
            timeout=self.timeout,
            until=self.until,
            on_error=on_error,
            on_note=on_note,
            on_quiet=on_quiet,
            fatal_at_first=UNREACHABLE,
        )

    def run_to(
        self, destination: Destination[DynamoDbEvent], *, has_type_filter: bool = False
    ) -> Run[DynamoDbEvent]:
        """Assembles and returns a run that delivers to ``destination``, without starting it."""
        config = attrs.evolve(self.config, stop_on_permanent_error=True)
        source: Source[DynamoDbEvent]
        if self.workflow_id is None:
            if self.has_on_backfilled:
                check_on_backfilled(config)
            check = self.partition.check_type if self.partition else lambda key_type: None
            source = TableSource(
                config,
                self.since,
                self.backfill,
                check,
                has_on_backfilled=self.has_on_backfilled,
                has_type_filter=lambda: has_type_filter,
            )
        else:
            since = self.since.strip() if isinstance(self.since, str) else self.since
            source = WorkflowSource(config, self.workflow_id, since, self.last)
        return assemble(source, config, destination, self.checkpoint)

    def serving_metrics(self, run: Run[DynamoDbEvent]) -> AbstractContextManager[object]:
        """Returns a context in which the run's metrics are served, if ``--metrics`` was given."""
        if self.metrics is None:
            return nullcontext()
        return serve_metrics(RunHandle(run), self.metrics)


def ending_of(run: Run[DynamoDbEvent], caught: int | None) -> tuple[StopReason | None, int]:
    """Returns why a run ended, and the exit status for that.

    ``caught`` is the number of the signal that stopped the command, if one did. The reason is then
    ``None``.
    """
    if caught is not None:
        return None, exits.INTERRUPTED if caught == signal.SIGINT else exits.TERMINATED
    reason = None if run.ending is None else run.ending.reason
    return reason, exits.WORKFLOW_FAILED if reason is StopReason.FAILED else exits.OK
