"""Builds a run from its parts. Every poller, ``for`` loop and command gets its run from here.

A *run* is one stretch of polling, from a start to its stop. The caller supplies the *source* (what
is polled) and the *destination* (where the events go). This module adds the failure policy, the
ledger that tracks unfinished events, and the checkpoint that saves the position.
"""

from typing import Any

from dynapoll.checkpoints.run_state import RunState
from dynapoll.checkpoints.targets import CheckpointTarget, checkpoint_for
from dynapoll.config import Config
from dynapoll.errors import ConfigError
from dynapoll.run.clock import Clock, SystemClock
from dynapoll.run.destination import Destination
from dynapoll.run.ledger import Ledger
from dynapoll.run.loop import Run
from dynapoll.run.source import E, Source
from dynapoll.sinks.policy import Action, Policy


def assemble(
    source: Source[E],
    config: Config,
    destination: Destination[E],
    checkpoint: CheckpointTarget | None = None,
    clock: Clock | None = None,
) -> Run[E]:
    """Returns a run that hasn't been started. Does no I/O, so the checkpoint isn't opened yet.

    The caller must still have the destination open the checkpoint, and start the run. A poller does
    both in ``start_polling``, and a loop when it is first iterated. A checkpoint that is damaged or
    locked raises only then.

    Without ``checkpoint`` nothing is saved, and without ``clock`` the run uses real time. The
    ``workers`` setting applies only if the destination calls handlers (a poller's callbacks, or a
    command's handler) and the source is a whole table. For any other source, ``Ledger`` uses one
    worker. A ``for`` loop has no handlers, so it always has one worker, and its policy ignores
    ``on_failure``.

    Raises ``ConfigError`` if a destination with handlers has ``on_failure="park"`` where that can't
    work (see ``check_parking``). Raises ``InputError`` if ``checkpoint`` is none of the
    accepted forms, and ``CheckpointError`` if it names the table that is being followed.
    """
    has_handlers = destination.on_failure is not None
    policy = Policy.of(config, destination.on_failure)
    if policy.on_failure is Action.PARK:
        check_parking(source, checkpoint)
    ledger = Ledger(policy, config.workers if has_handlers else 1, source.partition_of)
    state = RunState(source, ledger.lot)
    kept = checkpoint_for(checkpoint, state, config, of_table=source.is_in_dynamodb)
    return Run(source, ledger, destination, state, kept, policy.pace, clock or SystemClock())


def check_parking(source: Source[Any], checkpoint: CheckpointTarget | None) -> None:
    """Raises ``ConfigError`` unless this source and checkpoint allow ``on_failure="park"``.

    To *park* an event whose handler failed is to store it in the checkpoint and carry on. That
    needs a checkpoint, and a source whose events don't all have to come in one order.
    """
    if source.partition_of is None:
        raise ConfigError(
            "on_failure='park' is only for a whole table, since the events of one workflow or feed "
            "must all come in order. Use 'stop' or 'skip', with retries if you like."
        )
    if checkpoint is None:
        raise ConfigError(
            "on_failure='park' needs a checkpoint (--checkpoint), to keep the parked events in."
        )
