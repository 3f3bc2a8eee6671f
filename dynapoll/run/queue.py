"""Keeps the events that one sink has yet to take, and gathers them into batches. It does no I/O.

Events wait in *lines*: one for each partition key if the run has workers, and otherwise just one. A
batch takes events from the front of one or more lines, and *holds* those lines until it is done
with, through any retries and halving. So each line keeps its order, while different lines finish in
any order.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Hashable
from math import inf

from dynapoll.run.sink import Batch, Entry, Sink


class _Line(deque[Entry]):
    __slots__ = ("key",)
    key: Hashable


class Queue:
    def __init__(self, sink: Sink) -> None:
        self.sink, self._max_size = sink, sink.max_size
        # The events of pages up to this number go without waiting for more.
        self.hurried_through: float = -1
        # For each item, the unfinished events that this sink has left to be parked.
        self.left: dict[Hashable, list[Entry]] = {}
        self._lines: dict[Hashable, _Line] = {}
        # The lines that aren't held, in the order in which they became ready.
        self._ready: deque[_Line] = deque()
        # The batches that are to be offered again, and a heap of those that wait for a retry.
        self._again: deque[Batch] = deque()
        self._waiting: list[tuple[float, int, Batch]] = []
        self._turns = itertools.count()

    @property
    def is_empty(self) -> bool:
        return not self._lines

    @property
    def next_retry(self) -> float:
        return self._waiting[0][0] if self._waiting else inf

    @property
    def due(self) -> float:
        """The time at which a batch can next start."""
        return -inf if self._again else min(self._gathered_at(), self.next_retry)

    def add(self, key: Hashable, entries: list[Entry]) -> None:
        """Puts new events at the back of a line, or parked ones in front of all the new ones."""
        if (line := self._lines.get(key)) is None:
            line = self._lines[key] = _Line()
            line.key = key
            self._ready.append(line)
        if entries[0].parked is None:
            line.extend(entries)
        else:
            place = next((n for n, entry in enumerate(line) if entry.parked is None), len(line))
            line.rotate(-place)
            line.extendleft(reversed(entries))
            line.rotate(place)

    def let_time_pass(self, now: float) -> None:
        while self.next_retry <= now:
            self._again.append(heapq.heappop(self._waiting)[2])

    def next_batch(self, now: float) -> Batch | None:
        if self._again:
            return self._again.popleft()
        if not (ready := self._ready):
            return None
        if self._max_size == 1:
            line = ready.popleft()
            return Batch([line.popleft()], self, (line,))
        if self._gathered_at() > now:
            return None
        entries: list[Entry] = []
        lines, is_new = [], ready[0][0].parked is None
        while ready and len(entries) < self._max_size and (ready[0][0].parked is None) is is_new:
            lines.append(line := ready.popleft())
            while line and len(entries) < self._max_size and (line[0].parked is None) is is_new:
                entries.append(line.popleft())
        return Batch(entries, self, lines)

    def put_back(self, batch: Batch) -> None:
        self._again.appendleft(batch)

    def retry_at(self, batch: Batch, time: float) -> None:
        heapq.heappush(self._waiting, (time, next(self._turns), batch))

    def halve(self, batch: Batch) -> None:
        middle = (len(batch.entries) + 1) // 2
        batch.rest = [batch.entries[middle:], *batch.rest]
        batch.entries, batch.is_half = batch.entries[:middle], True
        self.put_back(batch)

    def release(self, batch: Batch) -> None:
        """Goes on to the batch's next half, or else lets its lines go on."""
        if batch.rest:
            batch.entries, *batch.rest = batch.rest
            self.put_back(batch)
            return
        batch.entries = []
        for line in batch.lines:
            if line:
                self._ready.append(line)
            else:
                del self._lines[line.key]

    def clear(self) -> None:
        for batch in (*self._again, *(batch for _, _, batch in self._waiting)):
            batch.entries, batch.rest = [], ()
        for line in self._lines.values():
            line.clear()
        for collection in (self.left, self._lines, self._ready, self._again, self._waiting):
            collection.clear()

    def _gathered_at(self) -> float:
        count, oldest = 0, inf
        for line in self._ready:
            count, origin = count + len(line), line[0].origin
            if count >= self._max_size or origin.number <= self.hurried_through:
                return -inf
            oldest = min(oldest, origin.read_at)
        return oldest + self.sink.max_wait
