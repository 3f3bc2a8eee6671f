"""Defines a *source*, which is anything that can be polled: a workflow, a table or a feed.

A source holds one run's position, and decides what to read next. The run calls ``next_step``,
carries out the step, and asks again. The steps are the small classes from ``Read`` to ``End``, and
their times are seconds on the run's clock.

A source has one or more named *lanes*. Each is an independent sequence of steps with at most one
read in flight, such as the reads of one shard. A simple lane repeats ``Read``, ``Page``,
``CaughtUp``.

Only ``Read.request`` does I/O, and it must touch none of the source's state. That is why a run can
be stopped and saved while a request hangs, and why a reply that comes too late changes nothing.
"""

import abc
import enum
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from math import inf
from typing import Any, Generic, Self, TypeAlias, TypeVar

import attrs

from dynapoll.checkpoints.delta import Delta, copy_state, diff
from dynapoll.errors import DynapollError, SourceError
from dynapoll.run.stats import BackfillProgress

# The type of a source's events.
E = TypeVar("E")


class StopReason(enum.Enum):
    """Why polling ended.

    - ``COMPLETED``, ``FAILED``: the workflow's terminal event was delivered, and said which.
    - ``FINISHED``: ``finish()`` or ``until`` asked it to catch up and stop, and it has.
    - ``STOPPED``: it was told to stop, as by ``stop_polling()``, or its loop was left.
    - ``REPLACED``: the poller was started on something else.
    - ``NO_SUBSCRIBERS``: nobody was listening for events any more.
    - ``IDLE``: nothing new came within ``idle_timeout``.
    - ``RECEIVER_ERROR``: a handler raised, and the settings say to stop for that.
    - ``SOURCE_ERROR``: reading or saving failed, and won't be tried again.
    - ``DISPOSED``: the poller was disposed.
    """

    COMPLETED = "completed"
    FAILED = "failed"
    FINISHED = "finished"
    STOPPED = "stopped"
    REPLACED = "replaced"
    NO_SUBSCRIBERS = "no_subscribers"
    IDLE = "idle"
    RECEIVER_ERROR = "receiver_error"
    SOURCE_ERROR = "source_error"
    DISPOSED = "disposed"


@attrs.frozen
class Read:
    """A step that makes one request. The lane isn't asked again until the request has ended."""

    # Makes the request, on a reader thread, and returns the reply.
    request: Callable[[], Any]
    # Is given the reply, on the loop's thread. The lane is then asked for its next step.
    accept: Callable[[Any], None]
    # Is given the error if ``request`` raised, and returns the error to report. The lane then backs
    # off, and is asked for a step again.
    failed: Callable[[SourceError], SourceError] = lambda error: error
    # Whether the read counts in ``Stats.polls``.
    is_poll: bool = True
    # Is called if the run ends before the reply comes. It must not block.
    cancel: Callable[[], None] = lambda: None
    # The seconds that the reader thread waits first. This is real time, whatever clock the run has.
    delay: float = 0.0
    # True if no server is asked, so that a reply doesn't count for ``Stats.last_success``.
    is_local: bool = False
    # False if the source limits such reads itself, so that they needn't wait for room among others.
    is_counted: bool = True


@attrs.frozen
class Page(Generic[E]):
    """A step that delivers events, or with none only saves. This lane is then asked first."""

    events: Sequence[E]
    # Is called with each event's receipt when that event is finished, so that the source can move
    # its position past the event.
    done: Callable[[Any], object] = lambda receipt: None
    # One value for each event, in the same order. Without these, each event is its own receipt.
    receipts: Sequence[object] | None = None
    # Polling slows down while nothing comes, and events normally bring every lane back to the
    # shortest interval. True means that these events do so only for their own lane.
    is_separate: bool = False
    # About how many bytes of memory each event takes.
    event_size: int = 0


@attrs.frozen
class CaughtUp:
    """A step that ends one poll. The lane is asked again after the polling interval."""

    # The time at which the lane has other work to do. If the interval has grown for lack of events,
    # the lane is asked again by this time, but never sooner than the ``interval`` setting allows.
    due: float | None = None
    # An exact time to ask again, which replaces the interval.
    again: float | None = None


@attrs.frozen
class Wait:
    """A step that waits for progress elsewhere in the run, but not beyond ``until``.

    The lane is asked again whenever another lane gets a reply or gives a page, or a worker's call
    returns. So it must check what it was waiting for, and may have to wait again.
    """

    until: float | None = None
    # Whether it waits for events to be finished, which then mustn't wait for their batches to fill.
    for_events: bool = False


@attrs.frozen
class Rest:
    """A step that sleeps until the time ``until``, a ``Rouse`` that names it, or a finish."""

    until: float = inf


@attrs.frozen
class Rouse:
    """A step that wakes the named lanes, and creates any that don't exist yet.

    A lane that awaits a reply, or is backing off, isn't disturbed. This lane is then asked again.
    """

    lanes: Collection[str]


@attrs.frozen
class Drain:
    """A step that pauses all lanes until every event is finished. This one is then asked first."""


@attrs.frozen
class Retire:
    """A step that ends this lane. The other lanes go on."""


@attrs.frozen
class Fail:
    """A step that rejects the last reply. The error is reported, and the lane backs off."""

    error: SourceError


@attrs.frozen
class Notice:
    """A step that reports an error without backing off. This lane is then asked again."""

    error: SourceError


@attrs.frozen
class End:
    """A step that reports any error at once, and ends the run when every event is finished.

    The source may yet be asked again, since a new ``finish()`` cancels an ``End`` with no error.
    """

    reason: StopReason
    error: DynapollError | None = None


# Every kind of step but ``Read``, which is to say those that need no request.
DECISIONS = (Page, CaughtUp, Wait, Rest, Rouse, Drain, Retire, Fail, Notice, End)
SourceStep: TypeAlias = (
    Read | Page[E] | CaughtUp | Wait | Rest | Rouse | Drain | Retire | Fail | Notice | End
)


@attrs.frozen
class Backfilled:
    """The end of a backfill, of which the sink has yet to hear. Call ``done`` once it has."""

    generation: int
    done: Callable[[], None]

    @property
    def _name(self) -> str:
        """What messages call this, in place of an event's keys. See ``errors.name_of``."""
        return f"the end of the backfill {self.generation}"


class Source(abc.ABC, Generic[E]):
    """Holds one run's position in what it polls, and decides each lane's next step."""

    # What thread names and log lines call it.
    name: str
    # The values that say what is polled. A checkpoint fits only the same identity.
    identity: Mapping[str, str | None]
    # Where the caller asked to start, and where it starts otherwise. Both follow "Starting from".
    given_start: str | None = None
    default_start: str
    # If it starts from now, the Unix time of the call. That is saved until there is a position.
    began: float | None = None

    @property
    @abc.abstractmethod
    def lanes(self) -> Collection[str]:
        """The names of the lanes to start with. At least one of them must never retire."""

    @abc.abstractmethod
    def next_step(self, lane: str, now: float) -> SourceStep[E]:
        """This may be called while events of earlier pages are unfinished."""

    @abc.abstractmethod
    def finish(self, reason: StopReason, now: float) -> None:
        """Asks for one complete read that begins after this call, and then an ``End``."""

    @abc.abstractmethod
    def snapshot(self) -> dict[str, Any] | None:
        """Returns the position after the finished events, as JSON values, if there is one yet."""

    def changes(self, saved: dict[str, Any]) -> Delta | None:
        """Returns the delta since ``saved``, if any. The next call may assume it was applied."""
        state = self.snapshot()
        return None if state is None or state == saved else diff(saved, copy_state(state))

    @abc.abstractmethod
    def restore(self, state: dict[str, Any], /) -> None:
        """Resumes from a snapshot, even in the middle of a run. Raises if it is damaged."""

    @abc.abstractmethod
    def start_over(self) -> None:
        """Returns to the state that it was made in, as when its first events were rolled back."""

    @abc.abstractmethod
    def carry_on(self, previous: Self) -> None:
        """Resumes from where the source of an earlier run stopped."""

    @abc.abstractmethod
    def id_of(self, event: E) -> str:
        """Returns text by which a later run can recognise the event."""

    # Only a table overrides the rest. Any thread may read the members of ``Stats``.

    def go_back_to(self, began: float) -> None:
        """Takes an earlier run's ``began``, so that "now" still means the first call."""

    # Returns an event's partition key. Without this, all events have one order, and so there can
    # be no workers and no parking.
    partition_of: Callable[[E], Hashable] | None = None

    @property
    def lag(self) -> float | None:
        return None

    @property
    def behind(self) -> float | None:
        return None

    @property
    def backfill(self) -> BackfillProgress | None:
        return None

    @property
    def scan_units(self) -> float:
        return 0

    @property
    def owed_call(self) -> Backfilled | None:
        return None

    def mark_progress(self) -> bool:
        """Puts ``behind`` in the position, for an operator to see. Returns whether it can."""
        return False
