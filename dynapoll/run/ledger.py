"""Tracks the events that have been read and aren't finished. It does no I/O, and is told the time.

Each sink has a queue of its own. An event is *finished* when every sink has handled it, not wanted
it, skipped it or left it to be parked. Only then is it acknowledged to its source, which lets the
position move past it. So an unfinished event is read again after a crash.

These things are always true:

- An event is acknowledged exactly once, and after the earlier events of its line.
- No taker is given an event that it has taken, or one whose item has an earlier event that is
  parked and that it hasn't taken. Such an event is parked too, and goes to the other takers.
"""

import itertools
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import inf
from typing import Any

from dynapoll.errors import ParkingError
from dynapoll.run.life import Life
from dynapoll.run.parking import NoRoom, Parked, item_of
from dynapoll.run.queue import Queue
from dynapoll.run.sink import HANDLED, Action, Batch, Call, Entry, Failed, Origin, Outcome, Sink
from dynapoll.run.source import Page
from dynapoll.run.state import RunState
from dynapoll.run.takers import Taken, Taker

# For a sink that reads ahead, reading goes on until the unfinished events reach either limit.
MOST_EVENTS, MOST_BYTES = 10_000, 64 * 2**20
# How an event ended. If its sinks differ, the last of these counts.
ENDINGS = ("unwanted", "handled", "skipped", "parked")
_UNWANTED, _HANDLED, _SKIPPED, _PARKED = range(4)
_OF_PARKED = Origin(id, 0, -inf, -1)


class Ledger:
    """The unfinished events of one run. Each batch from ``start`` must be given to ``settle``."""

    def __init__(self, state: RunState, life: Life, width: int, now: Callable[[], float]) -> None:
        self._state, self._lot, self._life = state, state.lot, life
        self._width, self._now, self._time = width, now, -inf
        self._line_of = state.source.partition_of if width > 1 else None
        # The unfinished events: the new ones by their lines, and the parked ones being tried.
        self._lines: dict[Hashable, deque[Entry]] = {}
        self._tries: set[Entry] = set()
        # The queues of the present sinks, and those with the queues of any that have left.
        self._open: dict[Sink, Queue] = {}
        self._queues: deque[Queue] = deque()
        self._pages = itertools.count()
        self._origins: weakref.WeakSet[Origin] = weakref.WeakSet()
        # Whether it matters who takes what. With one sink and no failures it doesn't, which is the
        # usual case and much quicker.
        self._is_tracking = False
        # The takers that have failed, or have been offered the parked events.
        self._acquainted: weakref.WeakSet[Taker] = weakref.WeakSet()
        self.reads_ahead = False
        # How many batches the sinks have.
        self.running = 0
        self.unfinished = self._bytes = 0
        # These are for ``Stats`` and the metrics.
        self.events = self.late_events = self.retries = 0
        self.endings = [0] * len(ENDINGS)

    @property
    def has_new_events(self) -> bool:
        return bool(self._lines)

    @property
    def is_full(self) -> bool:
        """Whether reading must wait."""
        if not self.reads_ahead:
            return self.unfinished > 0
        return self.unfinished >= MOST_EVENTS or self._bytes >= MOST_BYTES

    @property
    def due(self) -> float:
        """The time at which a batch can next start, if no call returns first."""
        dues = [queue.due for queue in self._queues] if self.running < self._width else []
        return min(dues, default=inf)

    @property
    def awaits_a_retry(self) -> bool:
        return any(queue.next_retry < inf for queue in self._queues)

    # What comes in.

    def serve(self, sinks: Sequence[Sink]) -> None:
        """Sets who is given events. A newcomer gets all those that are unfinished."""
        for sink in sinks:
            if sink not in self._open:
                self._open[sink] = queue = Queue(sink)
                self._queues.append(queue)
                for key, line in self._lines.items():
                    for entry in line:
                        entry.waiting += 1
                    self._offer(queue, key, list(line))
        if len(self._queues) > len(sinks):  # A sink that has left declines what it still has.
            for sink in self._open.keys() - sinks:
                self._open.pop(sink).hurried_through = inf
            self._queues = deque(q for q in self._queues if q.sink in sinks or not q.is_empty)
        self._is_tracking |= len(self._queues) > 1
        self.reads_ahead = any(sink.reads_ahead for sink in sinks)

    def add(self, page: Page[Any]) -> None:
        if not self.unfinished:
            self._is_tracking = len(self._queues) > 1 or bool(self._lot.stored)
        origin = Origin(page.done, page.event_size, self._now(), next(self._pages))
        self._origins.add(origin)
        receipts = page.events if page.receipts is None else page.receipts
        same = itertools.repeat(origin), itertools.repeat(len(self._open))
        entries = list(map(Entry, page.events, receipts, *same))
        if self._state.partly_taken:
            self._is_tracking = True
            for entry in entries:
                entry.taken = self._state.recall(entry.event, origin.read_at)
        self._bytes += len(entries) * page.event_size
        for key, line in self._enqueue(entries).items():
            self._lines.setdefault(key, deque()).extend(line)
            if self._open:
                self._advance(key)

    def let_time_pass(self, now: float, *, may_try_parked: bool) -> bool:
        """Lets retries that are due start. Returns whether the parked events' timer was due."""
        self._time = now
        for queue in self._queues:
            queue.let_time_pass(now)
        if is_due := may_try_parked and self._lot.due <= now:
            self._try_again(self._lot.take_due(now))
        return is_due

    def hurry(self) -> None:
        """Lets the events so far go without waiting for their batches to fill."""
        number = next(self._pages)
        for queue in self._open.values():
            queue.hurried_through = number

    def clear(self) -> None:
        """Forgets the unfinished events, though not their count. They will be read again."""
        for origin in self._origins:
            origin.done = id
        for entry in itertools.chain(self._tries, *self._lines.values()):
            entry.forget()
        self._lines.clear()
        self._tries.clear()
        for queue in self._queues:
            queue.clear()

    def start_over(self) -> None:
        self.clear()
        self.unfinished = self._bytes = 0

    def partly_taken(self) -> Iterable[tuple[Any, Taken]]:
        return ((e.event, e.taken) for line in self._lines.values() for e in line if e.taken)

    def _try_again(self, records: Sequence[Parked]) -> None:
        self._is_tracking, entries = True, []
        for parked in records:
            parked.is_out, parked.is_done = True, False
            event = self._lot.event(parked.number)
            entry = Entry(event, None, _OF_PARKED, len(self._open))
            entry.parked, entry.taken = parked, parked.taken
            entries.append(entry)
        self._tries.update(entries)
        self._enqueue(entries)
        for entry in entries:
            if not entry.waiting:
                self._end_try(entry)

    def _enqueue(self, entries: list[Entry]) -> dict[Hashable, list[Entry]]:
        self.unfinished += len(entries)
        by_line: dict[Hashable, list[Entry]] = {}
        if self._line_of is not None:
            for entry in entries:
                entry.line = key = self._line_of(entry.event)
                by_line.setdefault(key, []).append(entry)
        elif entries:
            by_line[None] = entries
        for queue in self._open.values():
            for key, line in by_line.items():
                self._offer(queue, key, line)
        return by_line

    def _offer(self, queue: Queue, key: Hashable, entries: list[Entry]) -> None:
        if (wants := queue.sink.wants) is not None and (taker := queue.sink.taker) is not None:
            self._is_tracking, entries, offered = True, [], entries
            for entry in offered:
                if wants(entry.event):
                    entries.append(entry)
                else:
                    entry.waiting -= 1
                    self._mark(entry, [taker])
                    self._count([entry])
        if entries:
            queue.add(key, entries)

    # What goes out.

    def start(self) -> Batch | None:
        """Returns the next batch, or ``None`` if none may start now."""
        if self.running >= self._width:
            return None
        for queue in self._queues:
            while (batch := queue.next_batch(self._time)) is not None:
                if self._is_tracking and not self._screen(batch):
                    if self._life.ended:
                        return None
                    continue
                self.running += 1
                self._count(batch.entries)
                if queue.sink.needs_originals or self._lot.stored:
                    for entry in batch.entries:
                        entry.original = entry.original or pickle.dumps(entry.event)
                if self._is_tracking:  # The sinks take turns.
                    self._queues.rotate(-1 - self._queues.index(queue))
                return batch
        return None

    def _screen(self, batch: Batch) -> bool:
        """Takes out what the sink mustn't be given. Returns False if that leaves nothing."""
        queue, taker = batch.queue, batch.queue.sink.taker
        for entry in batch.entries:
            if entry.parked is not None:
                self._lot.begin_try(entry.parked, self._time)
        if taker is None:
            batch.gate = self._gate(queue, batch.entries[0])
            return True
        admitted, dropped, items = [], [], set()
        may_block = bool(self._lot.stored or queue.left)
        for entry in batch.entries:
            if taker.has(entry.taken):
                dropped.append(entry)
            elif not may_block:
                admitted.append(entry)
            elif item_of(entry.event) in items or all(map(taker.has, self._gate(queue, entry))):
                admitted.append(entry)
                items.add(item_of(entry.event))
            else:
                self._hold(queue, entry, [taker])
                dropped.append(entry)
        batch.entries = admitted
        self._let_go(dropped, _UNWANTED)
        if not admitted:
            queue.release(batch)
        return bool(admitted)

    def _gate(self, queue: Queue, entry: Entry) -> list[Taken]:
        """Returns who has taken each earlier event of the item that is, or will be, parked."""
        if not (self._lot.stored or queue.left):
            return []
        gate = [parked.taken for parked in self._lot.before(entry.event, entry.parked)]
        left = queue.left.get(item_of(entry.event), ()) if entry.parked is None else ()
        return gate + [other.taken or set() for other in left if other is not entry]

    # What comes back.

    def handled(self, batch: Batch) -> None:
        """Does as ``settle(batch, HANDLED)``, by a shorter way if it can."""
        if self._is_tracking:
            self.settle(batch, HANDLED)
            return
        for entry in batch.entries:
            origin, line = entry.origin, self._lines[entry.line]
            origin.done(entry.receipt)
            line.popleft()
            if not line:
                del self._lines[entry.line]
            self._bytes -= origin.event_size
            self.endings[_HANDLED] += 1
            self.unfinished -= 1
        self.running -= 1
        batch.queue.release(batch)

    def settle(self, batch: Batch, outcome: Outcome) -> None:
        self.running -= 1
        queue, entries, taker = batch.queue, batch.entries, batch.queue.sink.taker
        if self._is_tracking or isinstance(outcome, Failed):
            marks = taker.marks() if taker and outcome is HANDLED else batch.marks
            for entry in entries:
                self._mark(entry, marks)
                if batch.held:
                    self._hold(queue, entry, batch.held)
        if isinstance(outcome, Failed):
            self._fail(batch, outcome)
            return
        if outcome in (Call.NOT_MADE, Call.MUTED) and not batch.failures:
            self._uncount(entries)
        if outcome is Call.NOT_MADE:
            queue.put_back(batch)
            return
        for entry in entries if outcome is Call.MUTED else ():
            entry.must_park |= entry.parked is not None
        queue.release(batch)
        self._let_go(entries, _HANDLED if outcome is HANDLED else _UNWANTED)

    def _fail(self, batch: Batch, failed: Failed) -> None:
        queue, entries, taker = batch.queue, batch.entries, batch.queue.sink.taker
        failers = batch.failers if taker is None else [taker]
        self._acquainted.update(failers)
        self._life.errors += failed.errors
        batch.failures += not batch.is_half
        if failed.then is Action.STOP:
            queue.put_back(batch)
            self._life.fail(failed.errors[0])
        elif failed.then is Action.HALVE:
            queue.halve(batch)
        elif failed.then is Action.SKIP:
            for entry in entries:
                self._mark(entry, [mark for failer in failers for mark in failer.marks()])
            queue.release(batch)
            self._let_go(entries, _SKIPPED)
        elif failed.then is Action.PARK:
            entries[0].errors = failed.errors
            self._hold(queue, entries[0], ())
            queue.release(batch)
            self._let_go(entries, _UNWANTED)
        else:
            self.retries += 1
            queue.retry_at(batch, self._now() + failed.then)

    def _count(self, entries: list[Entry]) -> None:
        for entry in entries:
            if not entry.is_counted:
                entry.is_counted = True
                self.events += 1
                if getattr(entry.event, "late", False):
                    self.late_events += 1

    def _uncount(self, entries: list[Entry]) -> None:
        for entry in entries:
            if entry.is_counted and not entry.taken:
                entry.is_counted = False
                self.events -= 1
                self.late_events -= getattr(entry.event, "late", False)

    def _mark(self, entry: Entry, marks: Sequence[Taker | str]) -> None:
        self._is_tracking = True
        if entry.taken is None:
            entry.taken = set()
        entry.taken.update(marks)
        if entry.parked is not None:
            self._lot.note_takers(entry.parked)

    def _hold(self, queue: Queue, entry: Entry, takers: Sequence[Taker]) -> None:
        """Leaves an event to be parked, because it failed or these takers must wait for another."""
        entry.must_park = True
        if entry.parked is None:
            left = queue.left.setdefault(item_of(entry.event), [])
            if not (left and left[-1] is entry):
                left.append(entry)
        if not self._acquainted.issuperset(takers):  # A late subscriber needn't wait for a retry.
            self._acquainted.update(takers)
            self._lot.ask_for_tries()

    def _let_go(self, entries: list[Entry], ending: int) -> None:
        """Notes that one sink has finished with these events."""
        for entry in entries:
            entry.waiting -= 1
            entry.ending = max(entry.ending, ending)
            if entry.parked is not None and not entry.waiting:
                self._end_try(entry)
        for key in {entry.line for entry in entries}:
            self._advance(key)

    def _advance(self, key: Hashable) -> None:
        """Finishes the events at the front of a line that no sink is still to take."""
        while (line := self._lines.get(key)) and not (entry := line[0]).waiting:
            is_behind = self._lot.stored and self._lot.before(entry.event)
            if (entry.must_park or is_behind) and not self._park(entry):
                return
            entry.origin.done(entry.receipt)
            line.popleft()
            if not line:
                del self._lines[key]
            self._bytes -= entry.origin.event_size
            self.endings[entry.ending] += 1
            self.unfinished -= 1
            entry.forget()

    def _park(self, entry: Entry) -> bool:
        """Parks an event. If there is no room, leaves it unfinished and ends the run."""
        event = entry.event if entry.original is None else pickle.loads(entry.original)
        cause, earlier = entry.errors[0].cause if entry.errors else None, self._lot.before(event)
        try:
            parked = self._lot.park(event, cause, entry.taken or set(), self._now())
        except NoRoom as reason:
            if not isinstance(self._life.failure, ParkingError):
                for error in entry.errors:
                    error.sequel = ""
                no_room = ParkingError(event, cause or reason)
                no_room.sequel = str(reason)
                self._life.errors.append(no_room)
                self._life.fail(no_room)
            return False
        entry.ending = _PARKED
        for queue in self._queues:
            if (left := queue.left.get(parked.item)) and left[0] is entry:
                del left[0]
                if not left:
                    del queue.left[parked.item]
        if cause is None and (not earlier or earlier[-1].is_out):  # It has just missed a try.
            self._try_again([parked])
        return True

    def _end_try(self, entry: Entry) -> None:
        assert entry.parked is not None
        self.unfinished -= 1
        if entry.errors:
            self._lot.note_error(entry.parked, entry.errors[0].cause)
        elif entry.ending == _HANDLED and not entry.must_park:
            self._lot.note_error(entry.parked, None)
        # An event that has failed stays until a handler has really had it.
        is_done = not (entry.must_park or self._lot.error(entry.parked.number))
        self.endings[entry.ending] += self._lot.bring_back(entry.parked, is_done=is_done)
        self._tries.remove(entry)
        entry.forget()
