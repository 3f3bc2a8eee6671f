"""Defines ``Follower``, the iterator that ``follow`` and ``follow_table`` return."""

from collections.abc import Iterator
from typing import Generic, Self

from dynapoll.run.narration import logger
from dynapoll.run.source import E, StopReason
from dynapoll.run.stats import Stats
from dynapoll.sinks.iteration import Iteration


class Follower(Generic[E]):
    """An iterator over new events, which is also a context manager.

    Polling starts at the first ``next``. An event counts as done only when the next one is asked
    for. So if you leave the loop with ``break`` or an exception, a later run on the same checkpoint
    delivers the current event again.

    Inside a ``with`` block this is a plain iterator: a second loop carries on where the first left
    off, and the end of the block stops the polling. Outside one, leaving a loop stops the polling,
    and a later loop gets no events and logs a warning.
    """

    def __init__(self, sink: Iteration[E]) -> None:
        self._foreground, self._run = sink.foreground, sink.run
        # Only the follower refers to this generator. So when the follower is dropped, Python closes
        # the generator, and that stops the run.
        self._events = sink.events()
        self._in_with = self._was_left = False

    @property
    def reason(self) -> StopReason | None:
        """Why the loop ended, or ``None`` if it hasn't ended yet."""
        return None if (ending := self._run.ending) is None else ending.reason

    @property
    def stats(self) -> Stats:
        """A snapshot of the loop's counts and present state. Any thread may read this.

        ``handling_for`` is how long the loop's body has spent on the current event.
        """
        return self._run.stats

    def stop(self) -> None:
        """Ends the loop after its body has finished with the current event, which counts as done.

        Returns at once. It is safe to call from any thread, and from a signal handler.
        """
        self._run.stop()

    def close(self) -> None:
        """Stops polling and saves the checkpoint. As with ``break``, the current event isn't done.

        Call this on the thread that iterates, and use ``stop`` from any other. Raises
        ``CheckpointError`` if the last save of the checkpoint failed.
        """
        self._events.close()
        failure, self._foreground.save_failure = self._foreground.save_failure, None
        if failure is not None:
            raise failure

    def __iter__(self) -> Iterator[E]:
        return self if self._in_with else self._until_left()

    def __next__(self) -> E:
        if self._was_left:
            self._warn_of_leaving()
        return next(self._events)

    def __enter__(self) -> Self:
        self._in_with = True
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _until_left(self) -> Iterator[E]:
        """Yields the events, and stops the run when the ``for`` statement is left.

        Only the ``for`` statement refers to this generator, so Python closes it on a ``break`` even
        if the user still holds the follower.
        """
        if self._was_left:
            self._warn_of_leaving()
        try:
            yield from self._events
        except GeneratorExit:
            self._was_left = True
            raise

    def _warn_of_leaving(self) -> None:
        self._was_left = False
        logger.warning(
            "Following %s ended when a loop over it was left, so it has no more events. To read "
            "it in parts, use it in a 'with' block.",
            self._run.name,
        )
