"""Names the states of a run, and decides which it is in. It does no I/O.

A run has *ended* once it has a reason to stop. From then on no event starts and no read is sent. It
has *closed* once its calls have returned, it has tried its last save, and it has said so.

=============  ===========  ==================================================================
From           To           When
=============  ===========  ==================================================================
any            ENDING       There is a reason to stop. Only closing follows.
any other      STANDING_BY  The lease isn't ours, or wasn't renewed in time.
any other      PAUSED       The checkpoint's store has failed, and its backoff isn't over.
STANDING_BY    LOADING      The lease has been gained.
PAUSED         LOADING      The backoff is over, after a failed load or a rollback.
LOADING        RUNNING      The calls from before have returned, and the position is loaded.
STANDING_BY    RUNNING      A late renewal has worked, so nobody else has had the lease.
PAUSED         RUNNING      The backoff is over, after a failed save. That save comes first.
=============  ===========  ==================================================================
"""

import enum
from collections import deque

import attrs

from dynapoll.checkpoints.checkpoint import Standing
from dynapoll.errors import DynapollError
from dynapoll.run.source import StopReason


class State(enum.Enum):
    STANDING_BY = enum.auto()
    PAUSED = enum.auto()
    LOADING = enum.auto()
    RUNNING = enum.auto()
    ENDING = enum.auto()


@attrs.frozen
class Ending:
    reason: StopReason
    error: DynapollError | None = None


class Life:
    """Why a run has ended, and the errors that its user has yet to hear of.

    Each change is one atomic write, so any thread may make it, and so may a signal handler.
    """

    def __init__(self) -> None:
        self.errors: deque[DynapollError] = deque()
        # The first handler's failure that called for a stop, even if the run had ended already.
        self.failure: DynapollError | None = None
        # Whether the run may close without waiting for its calls, and without committing them.
        self.is_abandoned = False
        # Has at most one item. ``setdefault`` is atomic, so the first reason wins without a lock.
        self.ended: dict[None, Ending] = {}

    def stop(self, reason: StopReason, error: DynapollError | None = None) -> None:
        """Gives the run a reason to end, unless it has one already."""
        self.ended.setdefault(None, Ending(reason, error))

    def fail(self, error: DynapollError) -> None:
        """Ends the run because of a handler's failure."""
        self.failure = self.failure or error
        self.stop(StopReason.RECEIVER_ERROR, error)

    def crash(self, error: DynapollError) -> None:
        """Reports an error that trying again can't cure, which replaces any earlier reason."""
        self.errors.append(error)
        self.ended[None] = Ending(StopReason.SOURCE_ERROR, error)

    def state(self, standing: Standing, *, is_paused: bool) -> State:
        if self.ended:
            return State.ENDING
        if standing is Standing.STANDING_BY:
            return State.STANDING_BY
        if is_paused:
            return State.PAUSED
        return State.LOADING if standing is Standing.TO_LOAD else State.RUNNING
