"""The sink that makes another sink's calls on several threads."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from dynapoll.checkpoints.checkpoint import Save
from dynapoll.errors import ConfigError, ReceiverError
from dynapoll.run.loop import Run
from dynapoll.run.pool import Pool, Scope
from dynapoll.run.sink import Action, Batch, Call, Failed, Outcome, Sink


def with_workers(run: Run[Any], sink: Sink, scope: Scope = contextlib.nullcontext) -> Sink:
    """Wraps ``sink`` if the settings ask for workers, and the source's order allows them."""
    if run.config.workers == 1 or run.source.partition_of is None:
        return sink
    return Workers(run, sink, Pool(f"dynapoll-{run.name}-worker", run.waker, scope))


class Workers(Sink):
    """Calls ``inner.take`` on the threads of a pool, which all the run's sinks share."""

    reads_ahead = True
    commit_every = 0.5  # So a crash may repeat about a second's events.

    def __init__(self, run: Run[Any], inner: Sink, pool: Pool) -> None:
        self.width, self.max_size, self.max_wait = (
            run.config.workers,
            inner.max_size,
            inner.max_wait,
        )
        self.taker, self.wants = inner.taker, inner.wants
        self.needs_originals = inner.needs_originals
        self._run, self._inner, self._pool = run, inner, pool
        self._outlets: dict[Sink, Sink] = {}

    def outlets(self) -> Sequence[Sink]:
        self._outlets = {
            sink: self._outlets.get(sink) or Workers(self._run, sink, self._pool)
            for sink in self._inner.outlets()
        }
        return list(self._outlets.values())

    def take(self, batch: Batch) -> Outcome | None:
        running = self._run.ledger.running
        try:
            self._pool.submit(partial(self._call, batch), running)
        except RuntimeError as cause:
            error = ConfigError(
                f"Can't start the thread for worker {running} of {self.width} ({cause}). Lower the "
                "setting 'workers', or raise this machine's limit on threads."
            )
            self._run.crash(error)
            return Call.NOT_MADE
        return None

    def backfilled(self, generation: int) -> Outcome:
        return self._inner.backfilled(generation)

    def commit(self, save: Save) -> None:
        self._inner.commit(save)

    def has_listeners(self) -> bool:
        return self._inner.has_listeners()

    def close(self) -> None:
        self._pool.dismiss(wait=not self._run.ledger.running)
        self._inner.close()

    def _call(self, batch: Batch) -> None:
        outcome: Outcome | None = Call.NOT_MADE
        try:
            # Since the events were handed out, the run may have stopped or lost its checkpoint.
            if self._run.may_start():
                outcome = self._inner.take(batch)
        except BaseException as cause:
            events = [entry.event for entry in batch.entries]
            error = ReceiverError(events[0], cause, batch.failures + 1, events)
            outcome = Failed([error], Action.STOP)
        if outcome is not None:
            self._run.settle_later(batch, outcome)
