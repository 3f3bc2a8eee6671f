"""A run whose pages go to the receivers of a poller's signals."""

from collections.abc import Callable, Iterator
from typing import Any, Generic

import attrs

from dynapoll.config.parts import Pace
from dynapoll.errors import CheckpointError, DynapollError, ReceiverError
from dynapoll.polling.checkpoint import Checkpoint
from dynapoll.polling.clock import Clock
from dynapoll.polling.run import Run, log_error, logger
from dynapoll.polling.signals import PollerSignal
from dynapoll.polling.source import E, Source, StopReason
from dynapoll.polling.sync import Section


@attrs.frozen
class Audience:
    """What all the runs of one poller share."""

    sender: object
    on_event: PollerSignal
    on_error: PollerSignal
    on_stop: PollerSignal
    # Where a thread must not wait for a run, since the run may be waiting for it.
    no_waiting: Section
    after_stop: Callable[[], None]


class CallbackRun(Run[E], Generic[E]):
    def __init__(
        self,
        name: str,
        source: Source[E],
        pace: Pace,
        clock: Clock,
        audience: Audience,
        checkpoint: Checkpoint,
        previous: "CallbackRun[E] | None",
    ) -> None:
        """Raises if the checkpoint is bad, unless an earlier run may still be writing it."""
        super().__init__(name, source, pace, clock, checkpoint)
        self.announced = False
        self._stop_on_receiver_error = pace.stop_on_receiver_error
        self._audience = audience
        # The runs that must close before this one calls anybody, oldest first.
        self._earlier: list[CallbackRun[E]] = [*previous._earlier, previous] if previous else []
        self._resumed = self._saved = False
        if not any(run._is_changing_hands() for run in self._earlier):
            self._resume()

    def _is_changing_hands(self) -> bool:
        """Whether it has yet to take up its state, or has ended and has yet to let go of it."""
        return not self._saved and (self.ending is not None or not self._resumed)

    def _resume(self) -> None:
        previous = next((run for run in reversed(self._earlier) if run._resumed), None)
        if previous is not None and previous.source.identity == self.source.identity:
            self.source.carry_on(previous.source)
        self._checkpoint.open(self)
        self._resumed = True

    def _main(self) -> None:
        with self._audience.no_waiting.enter():
            super()._main()

    def _is_heard(self) -> bool:
        return self._audience.on_event.has_receivers_for(self._audience.sender)

    def _load(self) -> None:
        for run in self._earlier:
            run.closed.wait()
        if not self._resumed:
            self._resume()
        self._earlier = []
        super()._load()

    def _deliver(self, events: Iterator[E]) -> None:
        signal, sender = self._audience.on_event, self._audience.sender
        counts, receivers = self._machine.counts, signal.receivers
        version, keys = None, []
        for event in events:
            if signal.is_muted:
                continue
            taken = False
            failures = []
            topic = getattr(event, "workflow_id", None) if signal.by_topic else None
            # As signal.receivers_for does, which for each event would add a tenth to a backlog.
            if topic is not None or version is not signal.version:
                version = signal.version if topic is None else None
                keys = signal.keys_for(sender, topic)
            for key in keys:
                if (reference := receivers.get(key)) is None or (receiver := reference()) is None:
                    continue
                if not taken:
                    taken = True
                    counts.events += 1
                    counts.late_events += getattr(event, "late", False)
                try:
                    receiver(sender, event=event)
                except BaseException as cause:  # Even sys.exit() spares the thread.
                    failures.append(ReceiverError(event, cause))
            if not taken and topic is not None and signal.by_topic:
                counts.events += 1  # There are subscribers, and none of them wants it.
            elif not taken or (failures and self._blame(failures)):
                return

    def _blame(self, failures: list[ReceiverError]) -> bool:
        """Report them. True if they end the run."""
        if self._stop_on_receiver_error:
            self._machine.stop(StopReason.RECEIVER_ERROR, failures[0])
        for failure in failures:
            self._report(failure)
        return self._stop_on_receiver_error

    def _use_store(self, job: Callable[[], None]) -> None:
        job()

    def _report(self, error: DynapollError) -> None:
        self._machine.counts.errors += 1
        if not self._tell(self._audience.on_error, error=error):
            log_error(error)

    def _wrap_up(self) -> None:
        try:
            self._checkpoint.close()
        except CheckpointError as error:
            self._crash(error)
        finally:
            self._saved = True
            self._announce()

    def _announce(self) -> None:
        assert self.ending is not None
        try:
            self._tell(self._audience.on_stop, reason=self.ending.reason)
        finally:
            self.announced = True
            self._audience.after_stop()

    def _tell(self, signal: PollerSignal, **payload: Any) -> bool:
        """Call each receiver of ``on_error`` or ``on_stop``. False if there was none."""
        heard = False
        for receiver in () if signal.is_muted else signal.receivers_for(self._audience.sender):
            heard = True
            try:
                receiver(self._audience.sender, **payload)
            except BaseException:
                logger.exception("A receiver of a poller's %s raised", *payload)
        return heard
