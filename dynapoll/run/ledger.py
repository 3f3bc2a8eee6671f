"""Tracks the events that have been read and aren't finished, and says which may start next.

An event is *finished* when it has been handled, was wanted by nobody, or has been skipped or
parked. Only then is it acknowledged to its source, which lets the position move past it. So an
unfinished event is read again after a crash. The ledger does no I/O, and is told the time.

Events wait in queues, called *lines*: one for each partition key if the sink takes several lists at
once, and otherwise just one. These things are always true:

- An event is acknowledged exactly once, when it is finished.
- A line is *held* from when events are taken from its front until they are finished, through any
  retries. So each line keeps its order, while different lines finish in any order.
- While an item has parked events, only the oldest of them may be tried. Any new event of that item
  is parked behind them, untried.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from math import inf
from typing import Any

from dynapoll.errors import ParkingError, ReceiverError
from dynapoll.run.life import Life
from dynapoll.run.parking import NoRoom, ParkingLot
from dynapoll.run.sink import HANDLED, Action, Call, Entry, Failed, Outcome, Sink
from dynapoll.run.source import Page

# For a sink that reads ahead, reading goes on until the unfinished events reach either limit.
MOST_EVENTS, MOST_BYTES = 10_000, 64 * 2**20


class Ledger:
    """The unfinished events of one run. Each list from ``start`` must be given to ``settle``."""

    def __init__(
        self,
        sink: Sink,
        lot: ParkingLot,
        life: Life,
        partition_of: Callable[[Any], Hashable] | None,
    ) -> None:
        self._sink, self._lot, self._life = sink, lot, life
        self._width, self._max_size = sink.width, sink.max_size
        self._line_of = partition_of if sink.width > 1 else None
        self._lines: dict[Hashable, deque[Entry]] = {}
        # The lines that aren't held, in the order in which they became ready.
        self._ready: deque[deque[Entry]] = deque()
        # The lists that are to be offered again, and a heap of those that wait for a retry.
        self._again: deque[list[Entry]] = deque()
        self._waiting: list[tuple[float, int, list[Entry]]] = []
        self._turns = itertools.count()
        # The numbers of the parked events that are in a line for another try. Those in
        # ``_owed_a_try`` get one more if it fails, since it began before the latest request.
        self._retrying: set[str] = set()
        self._owed_a_try: set[str] = set()
        # How many lists the sink has.
        self.running = 0
        self.unfinished = self._bytes = 0
        # These are for ``Stats`` and the metrics.
        self.events = self.late_events = self.retries = 0
        self.endings = dict.fromkeys(["handled", "unwanted", "skipped", "parked"], 0)

    @property
    def is_full(self) -> bool:
        """Whether reading must wait."""
        if not self._sink.reads_ahead:
            return self.unfinished > 0
        return self.unfinished >= MOST_EVENTS or self._bytes >= MOST_BYTES

    @property
    def can_start(self) -> bool:
        return bool(self._ready or self._again) and self.running < self._width

    @property
    def next_retry(self) -> float:
        return self._waiting[0][0] if self._waiting else inf

    def add(self, page: Page[Any]) -> None:
        receipts = page.events if page.receipts is None else page.receipts
        same = itertools.repeat(page.done), receipts, itertools.repeat(page.event_size)
        self._enqueue(list(map(Entry, page.events, *same)))

    def retry_parked(self) -> None:
        """Queues one more try of each parked event, oldest first."""
        self._owed_a_try = self._retrying.copy()
        self._enqueue([self._entry_for(n) for n in self._lot.stored if n not in self._retrying])

    def clear(self) -> None:
        """Forgets every unfinished event, which a restored source will read again."""
        for collection in (self._lines, self._ready, self._again, self._waiting, self._retrying):
            collection.clear()
        self.unfinished = self._bytes = 0

    def let_time_pass(self, now: float) -> None:
        while self.next_retry <= now:
            self._again.append(heapq.heappop(self._waiting)[2])

    def start(self) -> list[Entry] | None:
        """Returns the next list for the sink, or ``None`` if none may start now."""
        while (self._ready or self._again) and self.running < self._width:
            if self._again:
                entries = self._again.popleft()
            elif self._max_size == 1:
                entries = [self._ready.popleft().popleft()]
            else:
                line = self._ready.popleft()
                entries = [line.popleft() for _ in range(min(len(line), self._max_size))]
            if self._lot.stored and self._is_held_back(entries):
                if self._life.ended:
                    break
                continue
            self.running += 1
            self._count(entries, 1)
            return entries
        return None

    def settle(self, entries: list[Entry], outcome: Outcome, now: float) -> None:
        if outcome is HANDLED:
            return self.handled(entries)
        self.running -= 1
        if outcome in (Call.NOT_MADE, Call.MUTED):
            self._count(entries, -1)
        if isinstance(outcome, Failed):
            self._life.errors += outcome.errors
            self._fail(entries, outcome, now)
        elif outcome is Call.NOT_MADE:
            self._again.appendleft(entries)
        else:
            # An event that was parked for its own failure stays until a handler has really had it.
            # One that only waited behind another is finished, or it would block its item for ever.
            first = entries[0]
            stays = first.is_parked and (outcome is Call.MUTED or self._lot.error(first.receipt))
            self._finish(entries, None if stays else "unwanted")
        return None

    def handled(self, entries: list[Entry]) -> None:
        """Settles a list as ``Call.HANDLED``, by the shortest way."""
        self.running -= 1
        self._finish(entries, "handled")

    def _count(self, entries: list[Entry], step: int) -> None:
        for entry in entries:
            if not entry.failures:
                self.events += step
                if getattr(entry.event, "late", False):
                    self.late_events += step

    def _finish(self, entries: list[Entry], how: str | None) -> None:
        """Acknowledges events, unless ``how`` is ``None``, and lets their line go on."""
        for entry in entries:
            if how is not None:
                self.endings[how] += 1
                entry.done(entry.receipt)
            self.unfinished -= 1
            self._bytes -= entry.size
            if entry.is_parked:
                self._retrying.remove(entry.receipt)
        if line := self._lines[entry.line]:
            self._ready.append(line)
        else:
            del self._lines[entry.line]

    def _fail(self, entries: list[Entry], failed: Failed, now: float) -> None:
        for entry in entries:
            entry.failures += 1
        if failed.then is Action.STOP:
            self._again.appendleft(entries)
            self._life.fail(failed.errors[0])
        elif failed.then is Action.SKIP:
            self._finish(entries, "skipped")
        elif failed.then is Action.PARK:
            self._park(entries, failed.errors)
        else:
            self.retries += 1
            heapq.heappush(self._waiting, (now + failed.then, next(self._turns), entries))

    def _is_held_back(self, entries: list[Entry]) -> bool:
        """Parks an event, or leaves it parked, if an earlier event of its item is parked."""
        [entry] = entries
        if (oldest := self._lot.oldest_of_item(entry.event)) is None:
            return False
        if not entry.is_parked:
            self._park(entries, [])
            return True
        self._owed_a_try.discard(entry.receipt)
        if oldest != entry.receipt:
            self._finish(entries, None)
        return bool(oldest != entry.receipt)

    def _park(self, entries: list[Entry], errors: Sequence[ReceiverError]) -> None:
        """Parks an event. If there is no room, leaves it unfinished and ends the run."""
        [entry], cause = entries, errors[0].cause if errors else None
        if entry.is_parked:
            self._lot.note_failure(entry.receipt, cause)
            if entry.receipt in self._owed_a_try:
                entry.event = self._lot.event(entry.receipt)
                self._again.append(entries)
            else:
                self._finish(entries, None)
            return
        try:
            self._lot.park(entry.event, cause)
        except NoRoom as reason:
            self._again.appendleft(entries)
            for error in errors:
                error.sequel = ""
            no_room = ParkingError(entry.event, cause or reason, entry.failures)
            no_room.sequel = str(reason)
            self._life.errors.append(no_room)
            self._life.fail(no_room)
        else:
            self._finish(entries, "parked")

    def _entry_for(self, number: str) -> Entry:
        self._retrying.add(number)
        event = self._lot.event(number)
        line = self._line_of(event) if self._line_of else None
        return Entry(event, self._unpark, number, line=line, is_parked=True)

    def _unpark(self, number: str) -> None:
        # The item's next parked event may have been parked since the retry was asked for. It must
        # then go right behind this one, to come before the item's newer events.
        following = self._lot.unpark(number)
        if following is not None and following not in self._retrying:
            entry = self._entry_for(following)
            self._lines[entry.line].appendleft(entry)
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
        if (line := self._lines.get(key)) is None:
            line = self._lines[key] = deque()
            self._ready.append(line)
        return line
