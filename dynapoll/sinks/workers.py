"""The sink that makes another sink's calls on several threads."""

import contextlib
from functools import partial
from typing import Any

from dynapoll.checkpoints.checkpoint import Save
from dynapoll.errors import ConfigError, ReceiverError
from dynapoll.run.loop import Run
from dynapoll.run.pool import Pool, Scope
from dynapoll.run.sink import Action, Call, Entry, Failed, Outcome, Sink


def with_workers(run: Run[Any], sink: Sink, scope: Scope = contextlib.nullcontext) -> Sink:
    """Wraps ``sink`` if the settings ask for workers, and the source's order allows them."""
    return Workers(run, sink, scope) if run.config.workers > 1 and run.source.partition_of else sink


class Workers(Sink):
    """Calls ``inner.take`` on worker threads, each of which lives inside ``with scope()``."""

    reads_ahead = True
    commit_every = 0.5  # So a crash may repeat about a second's events.

    def __init__(self, run: Run[Any], inner: Sink, scope: Scope) -> None:
        self.width, self.max_size = run.config.workers, inner.max_size
        self._run, self._inner = run, inner
        self._pool = Pool(f"dynapoll-{run.name}-worker", run.waker, scope)

    def take(self, entries: list[Entry]) -> Outcome | None:
        running = self._run.ledger.running
        try:
            self._pool.submit(partial(self._call, entries), running)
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

    def _call(self, entries: list[Entry]) -> None:
        outcome: Outcome | None = Call.NOT_MADE
        try:
            # Since the events were handed out, the run may have stopped or lost its checkpoint.
            if self._run.may_start():
                outcome = self._inner.take(entries)
        except BaseException as cause:
            first = entries[0]
            outcome = Failed([ReceiverError(first.event, cause, first.failures + 1)], Action.STOP)
        if outcome is not None:
            self._run.settle_later(entries, outcome)
