"""Defines a *sink*, which is anything that takes a run's events.

Callbacks are a sink, and so are a ``for`` loop, a Django transaction and a SQL copy. The run gives
a sink a list of events, and learns their outcome. One event at a time is a list of one.
"""

import abc
import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import attrs
import msgspec

from dynapoll.checkpoints.checkpoint import Save
from dynapoll.errors import ReceiverError


class Entry(msgspec.Struct, eq=False):
    """One unfinished event, with its history. ``done(receipt)`` acknowledges it to its source.

    A msgspec struct is the quickest object to make. ``gc=False`` would save more, but ``done`` can
    lead back to the ledger, so a run that stopped with unfinished events would never be freed.
    """

    event: Any
    done: Callable[[Any], None]
    receipt: Any
    # About how many bytes the event takes.
    size: int = 0
    line: Hashable = None
    failures: int = 0
    # The callbacks that raised at the last try. A retry calls only these.
    receivers: Sequence[object] | None = None
    # The event, pickled before any handler could change it, if it may be retried or parked.
    original: bytes | None = None
    # Whether this is another try of a parked event. If so, ``receipt`` is its number in the lot.
    is_parked: bool = False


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
    """What becomes of events whose last try has failed. The values are those of ``on_failure``."""

    SKIP = "skip"
    STOP = "stop"
    PARK = "park"


@attrs.frozen
class Failed:
    """The outcome of a call that raised."""

    errors: Sequence[ReceiverError]
    # What follows: an action, or the seconds until another try.
    then: Action | float


Outcome: TypeAlias = Call | Failed


class Sink(abc.ABC):
    """Takes the events of one run. The thread that turns the run's loop calls these methods."""

    # The most events in one list.
    max_size = 1
    # How many lists it may have at once. No two of them share a partition key.
    width = 1
    # Whether reading may go on while events are unfinished.
    reads_ahead = False
    # The least seconds between commits. With 0, each page is committed before the next is read.
    commit_every = 0.0
    # Whether a call that takes longer than ``stuck_after`` is logged.
    is_watched = True

    @abc.abstractmethod
    def take(self, entries: list[Entry]) -> Outcome | None:
        """Returns the events' outcome, or ``None`` if it will give that to the run later."""

    @abc.abstractmethod
    def backfilled(self, generation: int) -> Outcome:
        """Is told that it has had every item of a backfill. That is never retried or parked."""

    def commit(self, save: Save) -> None:
        """Makes its work durable together with the position, which ``save`` stores."""
        save()

    def has_listeners(self) -> bool:
        """Returns whether anyone wants events. If not, the run holds them back."""
        return True

    def close(self) -> None:  # noqa: B027
        """Frees what it holds, after the run's last call and commit."""
