"""Tracks the events that have been read and aren't finished, and says which may be handled next.

An event is *finished* when it has been handled, was wanted by nobody, or after a failure has been
skipped or *parked* (set aside in the checkpoint, to be tried later). The ledger then *acknowledges*
it to its source, which lets the saved position move past it. So an unfinished event is read again
after a crash. This module calls no handlers, does no I/O, and is told the time.

Events wait in queues, called *lines*. With several workers there is a line for each partition key,
and with one worker there is a single line. Only the event at the head of a line is ever handled. So
each line keeps its order, while different lines may finish in any order.

These things are always true:

- An event is acknowledged to its source exactly once, when it is finished.
- The head of each line is in one of three states: ready, running, or waiting for a retry. (After a
  failure that stops the run, it is ready again, and so stays unfinished.)
- While an item (a partition key and sort key) has parked events, only the oldest of them may be
  handled. Any new event of that item is parked behind them, without being tried.
"""

import enum
import heapq
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from math import inf
from typing import Any, TypeAlias

import attrs
import msgspec

from dynapoll.errors import ParkingError, ReceiverError
from dynapoll.run.parking import NoRoom, ParkingLot
from dynapoll.run.source import Page
from dynapoll.sinks.policy import Action, Policy

# With several workers, reading goes on until the unfinished events reach either of these limits.
MOST_EVENTS, MOST_BYTES = 10_000, 64 * 2**20


class Entry(msgspec.Struct, eq=False):
    """One unfinished event, with its history. Calling ``done(receipt)`` acknowledges it.

    This is a msgspec struct because one is made for each event, and those are the quickest to make.
    ``gc=False`` would save more CPU, but ``done`` leads back to the ledger, and without the garbage
    collector a run that stopped with unfinished events would never be freed.
    """

    event: Any
    done: Callable[[Any], None]
    receipt: Any
    # About how many bytes the event takes.
    size: int = 0
    # The key of the event's line: its partition key, or None if there is only one line.
    line: Hashable = None
    # How many tries have failed.
    failures: int = 0
    # The callbacks that raised at the last try. A retry calls only these.
    receivers: Sequence[object] | None = None
    # The event, pickled before any handler could change it, if it may be retried or parked.
    original: bytes | None = None
    # Whether this is another try of a parked event. If so, ``receipt`` is the event's number in the
    # parking lot, and ``done`` removes it from there.
    is_parked: bool = False


class Call(enum.Enum):
    """The outcomes of offering an event to its handlers, other than a failure."""

    # At least one handler took the event, and none raised.
    HANDLED = enum.auto()
    # Somebody is listening, but not for this event. It is finished all the same.
    UNWANTED = enum.auto()
    # The poller's ``on_event`` is switched off by blinker's ``muted()``. This is like UNWANTED, but
    # isn't counted in ``Stats.events``.
    MUTED = enum.auto()
    # No call was made, or its work was undone. The event is offered again. This doesn't count as a
    # try, and the entry keeps the ``failures`` and ``receivers`` of any earlier tries.
    NOT_MADE = enum.auto()


@attrs.frozen
class Failed:
    """The outcome of a call in which one or more handlers raised."""

    # The exceptions that were raised.
    causes: list[BaseException]
    # The keys of the callbacks that raised them, so that a retry can call only those.
    receivers: list[object] = attrs.Factory(list)
    # True if the event can't be retried, so that ``on_failure`` applies at once.
    is_last: bool = False
    # True if the run must end, whatever the settings say.
    is_fatal: bool = False
    # If set, a failure that would stop the run calls this instead, to end only some subscriptions.
    contain: Callable[[], None] | None = None


Outcome: TypeAlias = Call | Failed


@attrs.frozen
class Verdict:
    """What the run must do after an outcome: report ``errors``, and end if ``ends_with`` is set."""

    errors: Sequence[ReceiverError] = ()
    ends_with: ReceiverError | None = None


class Ledger:
    """The unfinished events of one run. One thread uses it at a time, so it has no lock.

    ``add`` takes a page of events. While ``ready`` isn't empty, ``start`` gives out an event, whose
    outcome must then be passed to ``settle``. ``unfinished`` is the number of events in all the
    lines, including those that are running, and ``lot`` holds the parked events.
    """

    def __init__(
        self,
        policy: Policy,
        workers: int = 1,
        partition_of: Callable[[Any], Hashable] | None = None,
    ) -> None:
        """``partition_of`` returns an event's partition key.

        Without it the events have a single order, so ``workers`` is ignored and one is used.
        """
        self.policy = policy
        self.workers = workers if partition_of else 1
        self.lot = ParkingLot()
        self._line_of = partition_of if self.workers > 1 else None
        self._needs_original = policy.needs_original
        # Breaks ties in ``_waiting``, since the keys of lines can't always be compared.
        self._turns = itertools.count()
        # The lines whose heads may start, in the order in which they became ready.
        self.ready: deque[Hashable] = deque()
        self._lines: dict[Hashable, deque[Entry]] = {}
        # A heap of (time of the retry, tie-breaker, line), for the lines whose heads have failed.
        self._waiting: list[tuple[float, int, Hashable]] = []
        # The numbers of the parked events that are in a line for another try.
        self._retrying: set[str] = set()
        # The parked events that get one more try if their present one fails, because it began
        # before the latest ``retry_parked``. That method puts all of ``_retrying`` here, and
        # ``start`` takes out each event whose try begins afterwards.
        self._owed_a_try: set[str] = set()
        self.unfinished = self._bytes = 0
        # For metrics: how many events have finished in each way, and how many retries were
        # scheduled.
        self.endings = dict.fromkeys(["handled", "unwanted", "skipped", "parked"], 0)
        self.retries = 0

    @property
    def is_full(self) -> bool:
        """Whether reading must wait. With one worker, any unfinished event makes it wait."""
        if self.workers == 1:
            return self.unfinished > 0
        return self.unfinished >= MOST_EVENTS or self._bytes >= MOST_BYTES

    @property
    def next_retry(self) -> float:
        """The time at which the earliest retry is due, or ``inf`` if none is waiting."""
        return self._waiting[0][0] if self._waiting else inf

    def add(self, page: Page[Any]) -> None:
        """Puts each event of a page at the back of its line."""
        receipts = page.events if page.receipts is None else page.receipts
        same = itertools.repeat(page.done), receipts, itertools.repeat(page.event_size)
        self._enqueue(list(map(Entry, page.events, *same)))

    def retry_parked(self) -> None:
        """Queues one more try of each parked event, oldest first."""
        self._owed_a_try = self._retrying.copy()
        self._enqueue([self._entry_for(n) for n in self.lot.stored if n not in self._retrying])

    def clear(self) -> None:
        """Forgets every unfinished event, without acknowledging any. None may be running.

        This follows a restore of the source, which will read those events again.
        """
        for collection in (self._lines, self.ready, self._waiting, self._retrying):
            collection.clear()
        self.unfinished = self._bytes = 0

    def let_time_pass(self, now: float) -> None:
        """Makes ready each line whose retry is due by ``now``."""
        while self.next_retry <= now:
            self.ready.append(heapq.heappop(self._waiting)[2])

    def start(self) -> Entry | Verdict:
        """Returns the entry at the head of the first ready line, for the caller to handle.

        If an earlier event of the same item is parked, this one must not be handled. It is parked
        too, or stays parked, and a ``Verdict`` is returned instead. ``ready`` must not be empty.
        """
        entry = self._lines[self.ready.popleft()][0]
        if self.lot.stored and (oldest := self.lot.oldest_of_item(entry.event)) is not None:
            if not entry.is_parked:
                return self._park(entry, [])
            self._owed_a_try.discard(entry.receipt)
            if oldest != entry.receipt:  # An earlier event of its item has failed again.
                self.finish(entry, None)
                return Verdict()
        elif self._needs_original and entry.original is None:
            entry.original = pickle.dumps(entry.event)
        return entry

    def finish(self, entry: Entry, how: str | None = "handled") -> None:
        """Removes a started entry from its line, and makes the line's next event ready.

        ``how`` is the key of ``endings`` to count it under. ``None`` means that the event stays
        parked, so it is neither counted nor acknowledged.
        """
        if how is not None:
            self.endings[how] += 1
            entry.done(entry.receipt)
        self.unfinished -= 1
        self._bytes -= entry.size
        if entry.is_parked:
            self._retrying.remove(entry.receipt)
        line = self._lines[entry.line]
        line.popleft()
        if line:
            self.ready.append(entry.line)
        else:
            del self._lines[entry.line]

    def settle(self, entry: Entry, outcome: Outcome, now: float) -> Verdict:
        """Records the outcome of a started entry, and returns what the run must do about it.

        After a failure the policy decides whether the event is retried, skipped or parked, or stops
        the run. A parked event that fails again just stays parked.
        """
        if isinstance(outcome, Failed):
            return self._fail(entry, outcome, now)
        if outcome is Call.NOT_MADE:
            self.ready.appendleft(entry.line)
        elif entry.is_parked and self._stays_parked(entry, outcome):
            self.finish(entry, None)
        else:
            self.finish(entry, "handled" if outcome is Call.HANDLED else "unwanted")
        return Verdict()

    def _stays_parked(self, entry: Entry, outcome: Call) -> bool:
        """Returns whether a parked event stays parked after a try that didn't fail.

        An event that was parked for its own failure stays until some handler has really had it. One
        that was only parked behind another is finished if nobody wants it, like any event.
        Otherwise it would hold up its item for ever.
        """
        if outcome is Call.UNWANTED:
            return self.lot.has_failed(entry.receipt)
        return outcome is Call.MUTED

    def _fail(self, entry: Entry, failed: Failed, now: float) -> Verdict:
        entry.failures += 1
        errors = [ReceiverError(entry.event, cause, entry.failures) for cause in failed.causes]
        for error in errors:
            error.hint = self.policy.hint_for(entry.event)
        if entry.original is not None:
            entry.event = pickle.loads(entry.original)
        if entry.is_parked and not failed.is_fatal:
            self.lot.note_failure(entry.receipt, failed.causes[0])
            if entry.receipt in self._owed_a_try:
                entry.event = self.lot.event(entry.receipt)
                self.ready.append(entry.line)
            else:
                self.finish(entry, None)
            return Verdict(_noting(errors, "It stays parked."))
        action = self.policy.after_failure(entry.failures, failed.causes, is_last=failed.is_last)
        if action is Action.STOP and failed.contain is not None:
            self.finish(entry, "skipped")
            failed.contain()
            return Verdict(_noting(errors, "Its subscription is ended."))
        if failed.is_fatal or action is Action.STOP:
            self.ready.appendleft(entry.line)
            return Verdict(errors, errors[0])
        if action is Action.PARK:
            return self._park(entry, errors)
        if isinstance(action, Action):
            self.finish(entry, "skipped")
            return Verdict(_noting(errors, "It is skipped."))
        entry.receivers = failed.receivers
        self.retries += 1
        heapq.heappush(self._waiting, (now + action, next(self._turns), entry.line))
        for error in errors:
            error.retry_in = action
        return Verdict(errors)

    def _park(self, entry: Entry, errors: list[ReceiverError]) -> Verdict:
        """Parks an event. If it can't be parked, leaves it unfinished and asks to end the run."""
        cause = errors[0].cause if errors else None
        try:
            self.lot.park(entry.event, cause)
        except NoRoom as reason:
            self.ready.appendleft(entry.line)
            no_room = ParkingError(entry.event, cause or reason, entry.failures)
            no_room.sequel = str(reason)
            return Verdict([*errors, no_room], no_room)
        self.finish(entry, "parked")
        return Verdict(_noting(errors, "It is parked."))

    def _entry_for(self, number: str) -> Entry:
        self._retrying.add(number)
        return Entry(self.lot.event(number), self._unpark, number, is_parked=True)

    def _unpark(self, number: str) -> None:
        """Removes a parked event from the lot, because a new try has finished it."""
        line = self._line_of(self.lot.event(number)) if self._line_of else None
        following = self.lot.unpark(number)
        # ``retry_parked`` queued only the events that were parked at that moment, so the item's
        # next parked event may not be in a line. If it isn't, put it right behind this one, so that
        # it comes before the item's newer events.
        if following is not None and following not in self._retrying:
            entry = self._entry_for(following)
            entry.line = line
            self._lines[line].insert(1, entry)
            self.unfinished += 1

    def _enqueue(self, entries: list[Entry]) -> None:
        if not entries:
            return
        self.unfinished += len(entries)
        self._bytes += len(entries) * entries[0].size
        if self._line_of is None:
            self._line(None).extend(entries)
            return
        for entry in entries:
            entry.line = self._line_of(entry.event)
            self._line(entry.line).append(entry)

    def _line(self, key: Hashable) -> deque[Entry]:
        if key not in self._lines:
            self._lines[key] = deque()
            self.ready.append(key)
        return self._lines[key]


def _noting(errors: list[ReceiverError], sequel: str) -> list[ReceiverError]:
    """Adds a sentence on what became of the event to each error, and returns the errors."""
    for error in errors:
        error.sequel = sequel
    return errors
