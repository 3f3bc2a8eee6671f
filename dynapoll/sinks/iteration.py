"""The sink whose events are taken by a ``for`` loop."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Generic

from dynapoll._util.calling import call
from dynapoll._util.monotonic import real_monotonic
from dynapoll.events.filtering import TypeFilter
from dynapoll.run.loop import Run
from dynapoll.run.sink import Batch, Call, Outcome, Sink
from dynapoll.run.source import E
from dynapoll.sinks.foreground import Foreground


class Iteration(Sink, Generic[E]):
    """Yields a run's events. Each is finished when the next is asked for, and not before."""

    is_watched = False  # The loop's body may rightly take any time.

    def __init__(
        self,
        run: Run[E],
        foreground: Foreground,
        wanted: TypeFilter | None = None,
        on_backfilled: Callable[[int], object] | None = None,
    ) -> None:
        self.run, self.foreground = run, foreground
        self._wanted, self._on_backfilled = wanted, on_backfilled
        self._taken: Batch | None = None
        run.attach(self)

    def take(self, batch: Batch) -> None:
        self._taken = batch  # It can be yielded only once the turn has returned.

    def backfilled(self, generation: int) -> Outcome:
        """What ``on_backfilled`` raises leaves the loop, as an exception in its body does."""
        assert self._on_backfilled is not None
        call(self._on_backfilled, generation)
        return Call.HANDLED

    def events(self) -> Generator[E, None, None]:
        with contextlib.closing(self.pages()) as pages:
            for page in pages:
                yield from page

    def pages(self) -> Generator[Iterable[E], None, None]:
        """Yields the events of each turn, if it has any. Take them all before the next."""
        with contextlib.closing(self.foreground.turns(self.run)) as turns:
            for _ in turns:
                first, self._taken = self._taken, None
                yield () if first is None else self._page(first)

    def _page(self, first: Batch) -> Iterator[E]:
        run, wanted, me = self.run, self._wanted, threading.get_ident()
        calls, handled = run.calls, run.ledger.handled
        run.waker.thread = None  # A manual clock needn't wait for the loop's body.
        for batch in itertools.chain([first], run.hand_out()):
            event = batch.entries[0].event
            if wanted is None or wanted.matches(event):
                calls.running[me] = event, real_monotonic()
                try:
                    yield event
                finally:
                    calls.end(me)
                handled(batch)
            else:
                run.settle(batch, Call.UNWANTED)
        run.waker.thread = threading.current_thread()
