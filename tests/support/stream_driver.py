"""One run of a table's poller with no threads: the test takes each step, and moves the time."""

import contextlib
from datetime import UTC, datetime

from dynapoll import SourceError
from dynapoll.checkpoints.targets import checkpoint_for
from dynapoll.config.parts import Pace
from dynapoll.polling.lanes import Send
from dynapoll.polling.machine import Do, Machine, Reply, Report, Sleep
from dynapoll.streams.source import TableSource

_AT = datetime(2026, 1, 1, tzinfo=UTC)


class Driver:
    """``clock.time`` is the time. A request and its reply each travel when ``chance`` says."""

    def __init__(self, config, store, clock, chance, **start):
        source = TableSource(config, **start)
        self.checkpoint = checkpoint_for(store, source, config)
        self.machine = Machine(source, Pace.of(config), lambda: True, self.checkpoint)
        self.saved, self.unsaved, self.errors = [], [], []
        self.closed = False
        self._clock, self._chance = clock, chance
        self._requests, self._replies = [], []

    def run(self, seconds, steps=20_000, most_events=None):
        """Until the time is up, the steps are used or the run closes."""
        end = self._clock.time + seconds
        for _ in range(steps):
            if self.closed or not self._step(end, most_events):
                return

    def _step(self, end, most_events):
        match step := self.machine.next_step(self._clock.time):
            case Do.LOAD:
                self.checkpoint.open(None)
            case Send():
                self._requests.append(step)
            case Do.DELIVER:
                with contextlib.closing(self.machine.hand_out()) as events:
                    for count, event in enumerate(events):
                        if count == most_events:
                            return False
                        self.unsaved.append(event)
            case Do.SAVE | Do.CLOSE:
                self.checkpoint.save()
                self.saved += self.unsaved
                self.unsaved, self.closed = [], step is Do.CLOSE
            case Report(error):
                self.errors.append(error)
            case Sleep() if self._requests or self._replies:
                self._carry_one()
            case Sleep(until):
                assert until is not None, "it would hang"
                self._clock.time = max(self._clock.time, min(until, end))
                return until <= end
        return True

    def _carry_one(self):
        index = self._chance.randrange(len(self._requests) + len(self._replies))
        if index < len(self._replies):
            self.machine.answer(*self._replies.pop(index))
            return
        send = self._requests.pop(index - len(self._replies))
        try:
            self._replies.append((send, Reply(send.read.request(), _AT)))
        except SourceError as error:
            self._replies.append((send, error))
