"""Turns what a command was asked to follow into a run, and the run's end into an exit status.

``tail``, ``demo`` and the Django commands all make their runs here, so they behave alike: a
permanent error ends the run, and so does an endpoint that can't be reached at first.
"""

import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import attrs

from dynapoll._util.interrupts import until_signalled
from dynapoll.checkpoints.targets import CheckpointTarget, store_for
from dynapoll.commands import exits
from dynapoll.commands.handle import RunHandle
from dynapoll.commands.where import Condition, Partition
from dynapoll.config import Config
from dynapoll.dynamodb.failures import UNREACHABLE
from dynapoll.errors import DynapollError
from dynapoll.events import DynamoDbEvent
from dynapoll.metrics import serve_metrics
from dynapoll.run.loop import Run
from dynapoll.run.source import E, Source, StopReason
from dynapoll.sinks.follower import Follower
from dynapoll.sinks.foreground import Foreground
from dynapoll.sinks.iteration import Iteration
from dynapoll.streams.source import TableSource, check_on_backfilled
from dynapoll.workflows.source import WorkflowSource


@attrs.frozen(kw_only=True)
class FollowRequest:
    """What a command was asked to follow. Most fields are the flags of the same name."""

    # None for the whole table.
    workflow_id: str | None
    config: Config
    since: object = None
    last: int | None = None
    backfill: bool = False
    has_on_backfilled: bool = False
    timeout: float | None = None
    # This is how ``--no-follow`` ends the run.
    until: Callable[[], object] | None = None
    checkpoint: CheckpointTarget | None = None
    metrics: str | int | None = None
    partition: Partition | None = None
    where: tuple[Condition, ...] = ()
    require_events: bool = False

    @property
    def name(self) -> str:
        return self.config.table_name if self.workflow_id is None else self.workflow_id

    def foreground(
        self, on_error: Callable[[DynapollError], None], on_note: Callable[[str], None]
    ) -> Foreground:
        return Foreground(
            timeout=self.timeout,
            until=self.until,
            on_error=on_error,
            on_note=on_note,
            fatal_at_first=UNREACHABLE,
        )

    def make_run(self, *, has_type_filter: bool = False) -> Run[DynamoDbEvent]:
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
        return Run(source, config, store_for(self.checkpoint, config))


def serving_metrics(run: Run[Any], address: str | int | None) -> AbstractContextManager[object]:
    return nullcontext() if address is None else serve_metrics(RunHandle(run), address)


def drain(sink: Iteration[E], handle: Callable[[E], object]) -> int | None:
    """Calls ``handle`` for each event, and returns the number of any signal that stopped that."""

    def work() -> None:
        with Follower(sink) as events:
            for event in events:
                handle(event)

    return until_signalled(work, sink.run.stop)


def ending_of(run: Run[DynamoDbEvent], caught: int | None) -> tuple[StopReason | None, int]:
    """Returns why a run ended, or ``None`` if it was the signal ``caught``, and the exit status."""
    if caught is not None:
        return None, exits.INTERRUPTED if caught == signal.SIGINT else exits.TERMINATED
    reason = None if run.ending is None else run.ending.reason
    return reason, exits.WORKFLOW_FAILED if reason is StopReason.FAILED else exits.OK
