"""Makes Ctrl-C and SIGTERM stop polling between two events, and not in the middle of one.

By default Python raises ``KeyboardInterrupt`` wherever the main thread happens to be. An event
could then be half handled, and be delivered again when polling resumes from its checkpoint.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def handling(handler: Callable[[int], None]) -> Iterator[None]:
    """Calls ``handler`` with the signal's number for SIGINT and SIGTERM, inside a ``with`` block.

    The earlier handlers are restored afterwards. Off the main thread this does nothing, since
    Python delivers signals only there.
    """
    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
    owner = os.getpid()

    def restore() -> None:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)

    def receive(number: int, frame: object) -> None:
        if os.getpid() == owner:
            handler(number)
        else:  # A child that the user's code forked must still be able to be terminated.
            restore()
            signal.raise_signal(number)

    before = {number: signal.signal(number, receive) for number in numbers}
    try:
        yield
    finally:
        restore()


def until_signalled(
    work: Callable[[], None], stop: Callable[[], None], abandon: Callable[[], None] = lambda: None
) -> int | None:
    """Calls ``work``, and returns the number of the signal that ended it, or ``None``.

    The first signal calls ``stop``, which should make ``work`` return once the current event is
    finished, so that a checkpoint repeats nothing. A second signal doesn't wait: it calls
    ``abandon``, and interrupts ``work`` wherever it is. Both functions are called inside the signal
    handler.
    """
    caught: list[int] = []

    def receive(number: int) -> None:
        caught.append(number)
        if len(caught) > 1:
            abandon()
            raise KeyboardInterrupt
        stop()

    with handling(receive), contextlib.suppress(KeyboardInterrupt):
        work()
        return caught[0] if caught else None
    return caught[0] if caught else signal.SIGINT
