"""Defines what the engine needs from a *source*, which is anything that can be polled.

A workflow, a whole table and a changes feed each have a source. It holds the position of one *run*
(one stretch of polling), and decides what to read next. The engine does the acting: it calls
``Source.next_step``, carries out the step that is returned, and asks again. The steps are the small
classes in this module, from ``Read`` to ``End``.

A source has one or more named *lanes*. Each is an independent sequence of steps with at most one
read in flight, such as the reads of one shard of a stream. A simple lane repeats ``Read``,
``Page``, ``CaughtUp``. The times in steps are seconds on the run's clock, like ``now``.

Only ``Read.request`` does I/O, and it must touch none of the source's state. That is why a run can
be stopped and saved while a request hangs, and why a reply that comes too late changes nothing.

An event is *finished* once it has been handled, skipped, or *parked* (set aside in the checkpoint
after its handler failed). A *backfill* delivers the items that a table already holds.
"""

import enum
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from math import inf
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

import attrs

from dynapoll.errors import DynapollError, SourceError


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


class Event(Protocol):
    """The one thing that the engine needs from an event."""

    @property
    def event_type(self) -> str | None:
        """The name that ``event_types`` filters match, if the event has one."""


E = TypeVar("E", bound=Event)


@attrs.frozen
class Read:
    """A step that makes one request. The lane isn't asked again until the request has ended."""

    # Makes the request, on a reader thread, and returns the reply.
    request: Callable[[], Any]
    # Is given the reply, on the run's thread. The lane is then asked for its next step.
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


@attrs.frozen
class Page(Generic[E]):
    """A step that delivers events and then saves. A page with no events only saves.

    This lane is then asked for its next step before any other.
    """

    events: Sequence[E]
    # Is called with each event's receipt when that event is finished, so that the source can move
    # its position past the event.
    done: Callable[[Any], None] = lambda receipt: None
    # One value for each event, in the same order. Without these, each event is its own receipt.
    receipts: Sequence[object] | None = None
    # Polling slows down while nothing comes, and events normally bring every lane back to the
    # shortest interval. True means that these events do so only for their own lane.
    is_separate: bool = False
    # About how many bytes each event takes, which is used to limit the memory of unfinished events.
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


@attrs.frozen
class Rest:
    """A step that sleeps until the time ``until``, whatever progress other lanes make.

    The sleep ends early if a ``Rouse`` names this lane, or the run is asked to finish.
    """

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
    """A step that ends the run, once the events that have already been read are finished.

    ``error``, if there is one, is reported at once. No lane is asked for a step while those events
    are being finished.

    Even so, a source must be ready to be asked again, because two things cancel an ``End`` that is
    still waiting for its events. A new ``finish()`` cancels one that has no error, since that call
    is owed a read of its own. Restoring the source from a regained checkpoint cancels any.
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
    """A call of the user's ``on_backfilled`` that is still to be made, since a backfill has ended.

    ``generation`` identifies the backfill, and is passed to the user's function. The engine calls
    ``done`` once that function has returned, so that the source can record that.
    """

    generation: int
    done: Callable[[], None]

    @property
    def _name(self) -> str:
        """What messages call this, in place of an event's keys. See ``errors.name_of``."""
        return f"the end of the backfill {self.generation}"


@attrs.frozen
class Kind:
    """Describes one kind of source to the code that inspects and edits saved checkpoints.

    That code has only the stored JSON, and no running source to ask.
    """

    # The words that complete "The checkpoint is of …", such as "one workflow".
    name: str
    # A key that only this kind of source has in its ``identity``, by which the kind is recognised.
    marker: str
    # What a message calls the value of that key.
    noun: str
    # Returns (label, value) pairs that describe a saved state. Raises if the state is damaged.
    describe: Callable[[dict[str, Any]], Iterable[tuple[str, object]]]
    # Returns the server's time before which a saved state has handled every write. None if this
    # kind can't tell.
    handled_through: Callable[[dict[str, Any]], float] | None = None
    # Works out how to move a checkpoint back, without storing anything. None if this kind can't. It
    # is given the identity, the state, where to go, how many events are parked, and the settings
    # from flags. It returns the new state and a description of the effect, or raises a
    # ``DynapollError`` that says why the rewind is refused.
    rewind: (
        Callable[
            [Mapping[str, Any], dict[str, Any], str, int, Mapping[str, Any]],
            tuple[dict[str, Any], str],
        ]
        | None
    ) = None
    # Returns a saved state in which on_backfilled is no longer owed, or None if it wasn't.
    cancel_on_backfilled: Callable[[dict[str, Any]], dict[str, Any] | None] = lambda state: None


class Source(Protocol[E]):
    """Holds one run's position in what it polls, and decides each lane's next step.

    One thread uses a source at a time, so it needs no lock. The exceptions are ``lag``, ``behind``
    and ``backfilled``, which any thread may read at any time.
    """

    @property
    def name(self) -> str:
        """The name to use for this source in thread names and log lines."""

    @property
    def is_in_dynamodb(self) -> bool:
        """Whether the run's settings say where DynamoDB is, so that a checkpoint can use them too.

        This is False for a feed, which is read over HTTP.
        """

    @property
    def partition_of(self) -> Callable[[E], Hashable] | None:
        """A function that returns an event's partition key, or ``None`` if there is one order.

        Only a source with this function can have several workers, or park events. With several
        workers, events of different partition keys may finish out of order.
        """

    @property
    def identity(self) -> Mapping[str, str | None]:
        """The values that identify what is polled. A checkpoint fits only the same identity."""

    @property
    def lanes(self) -> Collection[str]:
        """The names of the lanes to start with. At least one of them must never retire."""

    @property
    def lag(self) -> float | None:
        """The seconds from the last event's write to its delivery, or ``None`` if unknown."""

    @property
    def behind(self) -> float | None:
        """The seconds since the latest moment up to which every write is finished, or ``None``."""

    @property
    def backfilled(self) -> int | None:
        """How many items this run's backfill has delivered, or ``None`` if none is running."""

    @property
    def owed_call(self) -> Backfilled | None:
        """The call of ``on_backfilled`` that is still to be made for an ended backfill, if any.

        The engine makes the call once no event is unfinished or parked.
        """

    @property
    def mark_progress(self) -> Callable[[], None] | None:
        """A function that records the source's progress in the state to be saved, or ``None``.

        The progress is the latest moment up to which every write is finished, as in ``behind``.
        Saving it lets an operator see from the checkpoint how far behind the run is. The engine
        calls the function periodically and at the end. A source that can't tell has ``None``.
        """

    @property
    def given_start(self) -> str | None:
        """Where the caller asked to start, in words that follow "Starting from", or ``None``."""

    @property
    def default_start(self) -> str:
        """Where the source starts if the caller didn't say, worded like ``given_start``."""

    def next_step(self, lane: str, now: float) -> SourceStep[E]:
        """Returns the next step of the named lane.

        With one worker, this is called only when every event of the previous page is finished. With
        more, it may be called while events are still being handled.
        """

    def finish(self, reason: StopReason, now: float) -> None:
        """Asks the source for one complete read that begins after this call, then an ``End``."""

    def snapshot(self) -> dict[str, Any] | None:
        """Returns the position to save, as JSON values, or ``None`` if there is none to keep yet.

        The position covers the events that are finished, and not those that have only been read.
        """

    @property
    def changes(self) -> Callable[[dict[str, Any]], dict[str, Any] | None] | None:
        """A function that finds what to save faster than comparing whole snapshots, or ``None``.

        The function is given the state that was last saved. It returns the delta from there to the
        present state (see ``checkpoints/delta.py``), or ``None`` if nothing has changed. Its next
        call may assume that this delta has been applied.
        """

    def restore(self, state: dict[str, Any], /) -> None:
        """Resumes from a snapshot, which overrides any ``since``. Raises if the state is damaged.

        This may be called again in the middle of a run, after a shared checkpoint has been
        regained. The run then discards every read in flight.
        """

    def start_over(self) -> None:
        """Returns the source to the state that it was made in.

        A shared checkpoint calls this in place of ``restore`` when it must load again and nothing
        has ever been saved, as when the database transaction of the first events was rolled back.
        """

    def carry_on(self, previous: Self) -> None:
        """Resumes from where ``previous``, the source of an earlier run that has ended, stopped."""
