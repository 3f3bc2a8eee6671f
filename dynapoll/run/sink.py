"""Defines a *sink*, which is anything that takes a run's events.

Callbacks are a sink, and so are a ``for`` loop, a Django transaction and a SQL copy. The run gives
a sink a *batch*, a list of events, and learns their outcome. One event at a time is a batch of one.
"""

import abc
import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import attrs
import msgspec

from dynapoll.checkpoints.checkpoint import Save
from dynapoll.errors import ReceiverError
from dynapoll.run.parking import Parked
from dynapoll.run.takers import Taken, Taker


class Origin(msgspec.Struct, gc=False):
    """What the events of one page have in common."""

    # Acknowledges an event to its source, given its receipt.
    done: Callable[[Any], object]
    event_size: int
    read_at: float
    number: int


class Entry(msgspec.Struct, eq=False, gc=False):
    """One unfinished event, with its history.

    A backlog makes so many of these that garbage collection would take much of its CPU time. So the
    collector doesn't see them, and the ledger must let go of them when the run closes.
    """

    event: Any
    receipt: Any
    origin: Origin
    # How many sinks have yet to finish with it.
    waiting: int
    line: Hashable = None
    # None until that matters.
    taken: Taken | None = None
    # The event, pickled before any handler could change it, if it may be retried or parked.
    original: bytes | None = None
    # The record of a parked event of which this is another try.
    parked: Parked | None = None
    # Whether some taker has left it for later, and the failures if that is why.
    must_park: bool = False
    errors: Sequence[ReceiverError] = ()
    # An index of the ledger's ``ENDINGS``, and whether ``Stats`` has counted it.
    ending: int = 0
    is_counted: bool = False


class Batch(msgspec.Struct, eq=False):
    """The events of one call, through all its tries. They are all parked ones, or all new.

    A traceback can keep a batch, and the collector can't free a cycle that goes through an
    ``Entry``. So a batch is emptied when it is done with.
    """

    entries: list[Entry]
    # The ledger's ``Queue`` that it came from, and the lines there that it holds.
    queue: Any
    lines: Sequence[Any]
    failures: int = 0
    # After halving: that it is a half, and the halves that are to follow it.
    is_half: bool = False
    rest: Sequence[list[Entry]] = ()
    # The rest is for a sink with several takers, whose batches have one event. If the ledger must
    # learn who took it, ``gate`` says who has taken each earlier event of its item that is parked.
    gate: Sequence[Taken] | None = None
    # The sink's answer: the marks of those who took it, those who must wait, and those who raised.
    marks: Sequence[Taker | str] = ()
    held: Sequence[Taker] = ()
    failers: Sequence[Taker] = ()


class Call(enum.Enum):
    """The outcomes other than a failure."""

    HANDLED = enum.auto()
    # Somebody is listening, but not for these events. They are finished all the same.
    UNWANTED = enum.auto()
    # The same, because of blinker's ``muted()``. They aren't counted in ``Stats.events``.
    MUTED = enum.auto()
    # No call was made, or its work was undone. The events come again, and this wasn't a try.
    NOT_MADE = enum.auto()


# An alias, because looking up an enum's member for each event takes measurable CPU in a backlog.
HANDLED = Call.HANDLED


class Action(enum.Enum):
    """What follows a last try that has failed. The first three are the values of ``on_failure``."""

    SKIP = "skip"
    STOP = "stop"
    PARK = "park"
    HALVE = "halve"


@attrs.frozen
class Failed:
    """The outcome of a call that raised."""

    errors: Sequence[ReceiverError]
    # What follows: an action, or the seconds until another try.
    then: Action | float


Outcome: TypeAlias = Call | Failed


class Sink(abc.ABC):
    """Takes the events of one run. The thread that turns the run's loop calls these methods."""

    # A batch goes when it has this many events, or when its oldest has waited this many seconds.
    max_size = 1
    max_wait = 0.0
    # How many batches the run may have out at once. No two of one sink share a partition key.
    width = 1
    # Whether reading may go on while events are unfinished.
    reads_ahead = False
    # The least seconds between commits.
    commit_every = 0.0
    # Whether a call that takes longer than ``stuck_after`` is logged.
    is_watched = True
    # Whether each event must be copied first. A handler may modify its event, but a retry or a
    # parked event must be as it was read.
    needs_originals = False
    # Who takes its events. A sink with several takers has None, and answers in each ``Batch``.
    taker: Taker | None = Taker(None)
    # Says which events to put in its batches, if not all.
    wants: Callable[[Any], bool] | None = None

    @abc.abstractmethod
    def take(self, batch: Batch) -> Outcome | None:
        """Returns the events' outcome, or ``None`` if it will give that to the run later."""

    def backfilled(self, generation: int) -> Outcome:
        """Is told that it has had every item of a backfill. That is never retried or parked."""
        return HANDLED

    def commit(self, save: Save) -> None:
        """Makes its work durable together with the position, which ``save`` stores."""
        save()

    def outlets(self) -> Sequence["Sink"]:
        """Returns the sinks that must each be given every event, each at its own pace."""
        return (self,)

    def has_listeners(self) -> bool:
        """Returns whether anyone wants events. If not, the run holds them back."""
        return True

    def close(self) -> None:  # noqa: B027
        """Frees what it holds, after the run's last call and commit."""
