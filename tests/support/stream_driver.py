"""Drives a real run of a table one turn at a time, on the test's own thread and clock.

The loop, the sinks and the checkpoint are the real ones. Only what would make a test slow or
unrepeatable is replaced: the clock, and the threads of the readers, the workers and the lease.
Whenever the run sleeps, the driver lets one request, reply or handler call go on, chosen by a
seeded ``random.Random``. If there is none, it moves the time forward.
"""

import math
from datetime import UTC, datetime
from functools import partial
from unittest import mock

from greenlet import getcurrent, greenlet

from dynapoll import SourceError
from dynapoll.checkpoints import journal
from dynapoll.checkpoints.store import Store
from dynapoll.run.loop import Run
from dynapoll.run.reading import Success
from dynapoll.sinks.audience import Audience, Subscriber
from dynapoll.sinks.callbacks import Callbacks
from dynapoll.sinks.workers import with_workers
from dynapoll.streams.source import TableSource
from tests.support.leases import kept_by_hand

_AT = datetime(2026, 1, 1, tzinfo=UTC)
# How often time stops for a worker's call that is taking a while, to let it return.
_CALL_SECONDS = 0.2


class Driver:
    """One run, with a handler that the test supplies. ``machine`` is the ``Run`` itself.

    ``clock.time`` is the time, and ``chance`` chooses which request, reply or call goes on next.
    Handled events, and the generations of ended backfills, are in ``unsaved`` until a save moves
    them to ``saved``.
    """

    def __init__(self, config, store, clock, chance, **start):
        self.saved, self.unsaved, self.errors = [], [], []
        # Returns True, or False for a call that is taking a while. It may raise.
        self.handler = lambda event: True
        self.on_backfilled = lambda: None
        # The events whose calls have begun on a worker, and haven't returned.
        self.running = []
        # Seconds that the handler takes for each event, and that each request takes.
        self.handler_seconds = self.request_seconds = 0
        self.clock, self.chance = clock, chance
        # The limits of the present call of run(), and whether one has been reached.
        self.end, self.must_pause, self._allowance = clock.time, False, math.inf

        readers, workers = _Readers(self), _Workers(chance)
        self.audience = audience = Audience(self, lambda: None, lambda: None)
        # A run that a test drops must leave no thread behind.
        audience.calls.watch = lambda name, stuck_after: None
        self.store = _Appending(self, store)
        with (
            kept_by_hand(),
            mock.patch("dynapoll.run.loop.Readers", readers.connect),
            mock.patch("dynapoll.sinks.workers.Pool", return_value=workers),
        ):
            source, run_clock = TableSource(config, **start), _Clock(self, readers, workers)
            self.machine = run = Run(source, config, self.store, run_clock, audience.calls)
            run.attach(with_workers(run, Callbacks(run, audience)))
        self.checkpoint = run.checkpoint
        self.subscription = self.subscribe(lambda event: self.handler(event))
        audience.on_error.attach(lambda sender, error: self.errors.append(error))
        audience.on_backfilled.attach(self._backfilled)

    def subscribe(self, handler, name=None, limits=None, wanted=None):
        """Adds a handler like ``handler``. With ``limits``, it is given lists."""
        callback = partial(self._handle, handler)
        return self.audience.subscribe(Subscriber(callback, None, None, wanted, name, limits))

    @property
    def closed(self):
        return self.machine.closed.is_set

    def run(self, seconds, steps=20_000, most_events=None):
        """Takes turns until the time is up, the steps are used or the run closes.

        With ``most_events``, it also returns part of the way through any page that has more.
        """
        run, self.end, self.must_pause = self.machine, self.clock.time + seconds, False
        for _ in range(steps):
            if self.closed or self.must_pause:
                return
            self._allowance = math.inf if most_events is None else most_events
            run.deadline = math.inf if self._allowance else -math.inf
            if not run.is_open:
                run.open()
            elif not run.turn():
                run.close()
            self.must_pause |= not self._allowance and run.ledger.due == -math.inf

    def _handle(self, handler, event):
        if self.machine.sink.width > 1:
            self.running.append(event)
            try:
                while getcurrent().parent.switch() or not handler(event):
                    pass
            finally:
                self.running.remove(event)
        else:
            self._allowance -= 1
            if not self._allowance:
                self.machine.deadline = -math.inf
            self.clock.time += self.handler_seconds
            while not handler(event):
                self.clock.time += self.handler_seconds
        self.unsaved.append(event)

    def _backfilled(self, sender, generation):
        self.on_backfilled()
        self.unsaved.append(generation)


class _Clock:
    """Spends each of the run's sleeps on one piece of the other threads' work, or on time."""

    def __init__(self, driver, readers, workers):
        self._driver, self._readers, self._workers = driver, readers, workers

    def now(self):
        return self._driver.clock.time

    def watch(self, waker):
        pass

    def sleep(self, waker, until, patience):
        if self._workers.advance() or self._readers.advance():
            return
        driver, now = self._driver, self.now()
        until = min(
            until, self._readers.next_due(), now + _CALL_SECONDS if self._workers.jobs else math.inf
        )
        assert until != math.inf or not driver.checkpoint.keeper.lease, "it would hang"
        driver.clock.time = max(now, min(until, driver.end))
        driver.must_pause = until > driver.end


class _Readers:
    """Stands in for the ``Readers``. Making a request and passing on its reply are separate turns.

    Unlike the real one, it lets an unexpected exception fail the test, instead of being retried.
    """

    def __init__(self, driver):
        self._driver = driver
        # Reads that wait before they are made, each with the time at which it stops waiting.
        self._delayed = []
        self._requests, self._replies = [], []

    def connect(self, pool, answer):
        self._answer = answer
        return self

    def send(self, send, threads_needed):
        seconds = send.read.delay + (0 if send.read.is_local else self._driver.request_seconds)
        self._delayed.append((self._driver.clock.time + seconds, send))

    def dismiss(self):
        pass

    def next_due(self):
        return min((time for time, _ in self._delayed), default=math.inf)

    def advance(self):
        """Makes one request or passes on one reply. Returns False if none is due."""
        now = self._driver.clock.time
        self._requests += [send for time, send in self._delayed if time <= now]
        self._delayed = [(time, send) for time, send in self._delayed if time > now]
        if not (count := len(self._requests) + len(self._replies)):
            return False
        if (index := self._driver.chance.randrange(count)) < len(self._replies):
            self._answer(*self._replies.pop(index))
            return True
        send = self._requests.pop(index - len(self._replies))
        try:
            self._replies.append((send, Success(send.read.request(), _AT)))
        except SourceError as error:
            self._replies.append((send, error))
        return True


class _Workers:
    """Stands in for the pool of workers. Each job is a greenlet, which can pause inside a call."""

    def __init__(self, chance):
        self.jobs, self._chance = [], chance

    def submit(self, job, threads_needed):
        self.jobs.append(job := greenlet(job))
        # Most jobs begin at once. The others may find that a stop or a takeover has come first.
        if self._chance.random() < 0.8:
            self._resume(job)

    def dismiss(self, *, wait):
        assert not self.jobs, "the run closed while a worker had a call"

    def advance(self):
        """Lets one job go on for a while. Returns whether it ended."""
        return bool(self.jobs) and self._resume(self._chance.choice(self.jobs))

    def _resume(self, job):
        job.switch()
        if job.dead:
            self.jobs.remove(job)
        return job.dead


class _Appending(Store):
    """Takes deltas as a file does, and checks that they add up to the run's whole state."""

    name, is_checked = "in memory", True

    def __init__(self, driver, memory):
        self._driver, self._memory = driver, memory

    def read(self):
        self._driver.unsaved = []
        return self._memory.load()

    def write(self, holder, text, *, is_whole):
        driver = self._driver
        if not driver.checkpoint.keeper.lease or holder != driver.checkpoint.keeper.lease.me:
            return False
        self._memory.save(text := text if is_whole else self._memory.load() + text)
        if self.is_checked and journal.parse(text).state != driver.machine.state.snapshot():
            raise SystemExit("The deltas don't add up.")  # The run would only report an Exception.
        driver.saved += driver.unsaved
        driver.unsaved = []
        return True
