"""Runs copies of a consumer, strikes the one that holds the checkpoint, and counts the damage."""

import collections
import contextlib
import itertools
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import attrs

from tests.support.servers import eventually, process
from tests.support.stream_hosts import lock


@attrs.frozen
class Damage:
    lost: int
    # Writes that were first handled after a later write to their key had been.
    out_of_order: int
    repeats: int


class Scenario:
    """Write n goes to key n % keys. The log of the copies' output is kept in the current folder.

    A subclass gives ``set_up``, which returns a copy's command and its options for ``Popen``,
    ``put``, which makes one write, and ``finish``. Unless it also gives ``holder`` and ``handled``,
    a copy prints its process id and the write's number for each write that it has handled.
    """

    copies_at_once, keys, rollovers, timeout = 2, 500, 0, 120
    # A blow falls when the holder is between these fractions of the way through a share.
    window = (0, 0.5)

    def run(self, writes, blows):
        """Each blow names a method, and has a share of the writes. A last share has no blow."""
        self.writes, self.chance, self.counts = writes, random.Random(1), collections.Counter()
        self.copies, self.frozen, self.lines, self._furthest = [], [], [], (-1, None)
        self._roll_at = {writes * (2 * n + 1) // 2 // self.rollovers for n in range(self.rollovers)}
        self.bounds = [writes * n // (len(blows) + 1) for n in range(len(blows) + 2)]
        aim = random.Random(2)  # The writer's thread has the other to itself.
        with contextlib.ExitStack() as self.stack, ThreadPoolExecutor(1) as writer:
            self._log = self.stack.enter_context(open("handled", "ab"))
            self._log.truncate(0)
            self._tail = self.stack.enter_context(open("handled", "rb"))
            self.command, self.options = self.set_up()
            self.replace()
            for blow, (first, last) in itertools.zip_longest(
                blows, itertools.pairwise(self.bounds)
            ):
                writing = writer.submit(self.write, range(first, last))
                if self.frozen:
                    self.await_holder(first)
                    self.frozen.pop().send_signal(signal.SIGCONT)
                holder = self.await_holder(first + int((last - first) * aim.uniform(*self.window)))
                if blow:
                    self.strike(blow, holder)
                writing.result()
            self.finish(holder)
            self.supervise()
            self._read_log()
        return self

    def write(self, numbers):
        for number in numbers:
            with lock:
                if number in self._roll_at:
                    self.roll_over()
                self.put(number)

    def strike(self, blow, holder):
        getattr(self, blow)(holder)
        self.replace()

    def kill(self, copy):
        if copy.poll() is not None:
            return self.supervise()
        copy.kill()
        return self.reap(copy)

    def terminate(self, copy):
        copy.terminate()
        assert self.reap(copy) == 0, "a copy failed on SIGTERM"

    def freeze(self, copy):
        """It is woken once another copy has taken over, and has reached the next share."""
        copy.send_signal(signal.SIGSTOP)
        self.frozen.append(copy)

    def reap(self, copy):
        self.copies.remove(copy)
        self.counts[f"exits with {copy.wait(self.timeout)}"] += 1
        return copy.returncode

    def replace(self):
        options = {"stdout": self._log, "stderr": None} | self.options
        while len(self.copies) < self.copies_at_once:
            self.copies.append(self.stack.enter_context(process(self.command, **options)))

    def supervise(self):
        assert all(copy.poll() is None for copy in self.copies), "a copy ended by itself"

    def wait(self, condition):
        return eventually(lambda: self.supervise() or condition(), self.timeout)

    def await_holder(self, least):
        return self.wait(lambda: self.holder(least))

    def holder(self, least):
        """The copy that is at work, once it has come as far as write ``least``."""
        self._read_log()
        number, pid = self._furthest
        return number >= least and self.copy_with(pid)

    def copy_with(self, pid):
        return next((copy for copy in self.copies if copy.pid == pid), None)

    def _read_log(self):
        """A line that is still being written is left for the next time."""
        while (line := self._tail.readline()).endswith(b"\n"):
            pid, number = map(int, line.split())
            self.lines.append((pid, number))
            self._furthest = max(self._furthest, (number, pid))
        self._tail.seek(self._tail.tell() - len(line))

    def handled(self):
        return [number for _, number in self.lines]

    def damage(self):
        handled = self.handled()
        firsts = dict.fromkeys(handled)
        lost = sum(number not in firsts for number in range(self.writes))
        return Damage(lost, self.steps_back(firsts), len(handled) - len(firsts))

    def steps_back(self, numbers):
        count, last = 0, {}
        for number in numbers:
            count += number < last.get(number % self.keys, 0)
            last[number % self.keys] = number
        return count
