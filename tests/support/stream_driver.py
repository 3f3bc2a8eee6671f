"""Drives a real run of a table's poller one step at a time, on the test's own thread and clock.

The run comes from ``assemble``, and ``Run.take_step`` carries out every step. Only what would make
a test slow or unrepeatable is replaced: the clock, the reader threads and the worker threads.
Whenever the run sleeps, the driver lets one request, reply or handler call go on, chosen by a
seeded ``random.Random``. If there is none, it moves the time forward.
"""

import math
from datetime import UTC, datetime
from unittest import mock

from greenlet import getcurrent, greenlet

from dynapoll import SourceError
from dynapoll.checkpoints import journal
from dynapoll.checkpoints.shared import SharedTarget
from dynapoll.checkpoints.stores.custom import InUsersStore
from dynapoll.run.assembly import assemble
from dynapoll.run.calls import Calls
from dynapoll.run.checkpoint import Standing
from dynapoll.run.destination import Destination
from dynapoll.run.ledger import Call
from dynapoll.run.scheduler import ReadResult
from dynapoll.sinks.policy import Action
from dynapoll.streams.source import TableSource

_AT = datetime(2026, 1, 1, tzinfo=UTC)
# How often time stops for a worker's call that is taking a while, to let it return.
_CALL_SECONDS = 0.2


class Driver:
    """One run, with a handler that the test supplies. ``machine`` is the ``Run`` itself.

    ``clock.time`` is the time, and ``chance`` chooses which request, reply or call goes on next.
    Handled events are in ``unsaved`` until a save moves them to ``saved``.
    """

    def __init__(self, config, store, clock, chance, **start):
        self.saved, self.unsaved, self.errors = [], [], []
        # Returns the outcome of a call, or None for a call that is taking a while.
        self.handler = lambda event: Call.HANDLED
        self.on_backfilled = lambda: Call.HANDLED
        # The entries whose calls have begun on a worker, and haven't returned.
        self.running = []
        # Seconds that the handler takes for each event, and that each request takes.
        self.handler_seconds = self.request_seconds = 0
        self.clock, self.chance = clock, chance
        # The limits of the present call of run(), and whether one has been reached.
        self.end, self.most_events, self.must_pause = clock.time, None, False

        readers, workers = _Readers(self), _Workers(chance)
        with mock.patch.multiple(
            "dynapoll.run.loop", Sender=readers.connect, Pool=lambda *_: workers
        ):
            self.machine = assemble(
                TableSource(config, **start),
                config,
                _Handler(self),
                _Target(self, store),
                _Clock(self, readers, workers),
            )
        self.ledger, self.checkpoint = self.machine.ledger, self.machine.checkpoint

    @property
    def closed(self):
        return self.machine.closed.is_set

    def run(self, seconds, steps=20_000, most_events=None):
        """Takes steps until the time is up, the steps are used or the run closes.

        With ``most_events``, it also returns part of the way through any page that has more.
        """
        self.end, self.most_events, self.must_pause = self.clock.time + seconds, most_events, False
        for _ in range(steps):
            if self.closed or self.must_pause:
                return
            if not self.machine.take_step():
                self.machine.close_if_threadless()


class _Clock:
    """Spends each of the run's sleeps on one piece of the other threads' work, or on time."""

    def __init__(self, driver, readers, workers):
        self._driver, self._readers, self._workers = driver, readers, workers

    def now(self):
        return self._driver.clock.time

    def wait_until(self, event, deadline):
        if self._workers.advance() or self._readers.advance():
            return
        driver, now = self._driver, self.now()
        until = min(
            math.inf if deadline is None else deadline,
            self._readers.next_due(),
            now + _CALL_SECONDS if self._workers.jobs else math.inf,
        )
        assert until != math.inf or not driver.checkpoint.admit(), "it would hang"
        driver.clock.time = max(now, min(until, driver.end))
        driver.must_pause = until > driver.end


class _Readers:
    """Stands in for the ``Sender``. Making a request and passing on its reply are separate turns.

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
            self._replies.append((send, ReadResult(send.read.request(), _AT)))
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


class _Unwatched(Calls):
    def watch(self, stuck_after, is_over):
        """Returns at once, so that a run which a test drops leaves no thread behind."""


class _Handler(Destination):
    """Gives events to the driver's ``handler``, and collects errors in its ``errors``."""

    on_failure = Action.STOP

    def __init__(self, driver):
        self._driver, self.calls = driver, _Unwatched()
        # How many more events of this page may be handled before the driver must pause.
        self._allowance = math.inf

    def deliver(self, entries):
        most = self._driver.most_events
        self._allowance = math.inf if most is None else most
        self.call_each(entries, self.report)

    def call(self, entry):
        driver = self._driver
        if self.run.ledger.workers > 1:
            return self._call_on_worker(entry)
        if self._allowance == 0:
            driver.must_pause = True
            return Call.NOT_MADE
        self._allowance -= 1
        outcome = self._record(entry.event, driver.handler(entry.event))
        driver.clock.time += driver.handler_seconds
        return outcome or Call.NOT_MADE

    def call_on_backfilled(self, call):
        return self._record(call, self._driver.on_backfilled())

    def report(self, error):
        self._driver.errors.append(error)

    def wrap_up(self):
        self.run.checkpoint.close()

    def _call_on_worker(self, entry):
        driver, outcome = self._driver, None
        driver.running.append(entry)
        while outcome is None:
            getcurrent().parent.switch()
            outcome = driver.handler(entry.event)
        driver.running.remove(entry)
        return self._record(entry.event, outcome)

    def _record(self, subject, outcome):
        if outcome is Call.HANDLED:
            self._driver.unsaved.append(subject)
        return outcome


class _Target(SharedTarget):
    def __init__(self, driver, store):
        self._driver, self._store = driver, store

    def _checkpoint(self, state, lease):
        return _Appending(self._driver, self._store, state)


class _Appending(InUsersStore):
    """Saves deltas as a file does, and checks that they add up to the run's whole state.

    A test can set its ``standing``, as if it were shared.
    """

    _takes_deltas = is_checked = True
    standing = Standing.TO_LOAD

    def __init__(self, driver, store, state):
        super().__init__(store, state)
        self._driver = driver

    def load(self):
        self.open(self._driver.machine)
        self.standing, self._driver.unsaved = Standing.CURRENT, []
        return True

    def admit(self):
        return self.standing is Standing.CURRENT

    def save(self):
        if self.admit():
            super().save()
            self._driver.saved += self._driver.unsaved
            self._driver.unsaved = []

    def _write(self, write):
        self._store.save(text := write.text if write.is_whole else self._store.load() + write.text)
        assert not self.is_checked or journal.parse(text).state == self._source.snapshot()
