"""Takes and renews a store's lease, by the rules of ``lease.py``.

A thread makes the requests, so that a slow handler doesn't lose the lease. A store that isn't
shared gives a lease that never runs out, and so needs no thread.
"""

import contextlib
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from math import inf
from typing import TypeVar

from dynapoll._util import deadline
from dynapoll._util.backoff import doubled
from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import printable, quoted
from dynapoll.checkpoints.lease import Claim, Lease, LeaseVerdict
from dynapoll.checkpoints.store import Store
from dynapoll.errors import CheckpointError, DynapollError, SourceError

T = TypeVar("T")


class Keeper:
    """Keeps the lease on ``store``, from ``start`` until ``close``. Any thread may use it.

    ``on_change`` is called when the lease may have been gained or lost. ``on_error`` is given a
    ``SourceError`` for a failure that the keeper carries on after, and a ``CheckpointError`` if it
    gives up.
    """

    def __init__(
        self,
        store: Store,
        term: float,
        on_change: Callable[[], None],
        on_error: Callable[[DynapollError], None],
    ) -> None:
        self._store, self._on_change, self._on_error = store, on_change, on_error
        # The lease that this process holds or wants. Only ``_step`` replaces it.
        self.lease = new_lease(term if store.is_shared else inf)
        # Set this if the process can't stand by for ever. It still waits for a dead holder's lease
        # to run out, but the keeper gives up if it sees a renewal.
        self.is_impatient = False
        self._has_looked_impatiently = False
        self._refused: Lease | None = None
        self._pins = 0
        # Held during each request, so that none is under way once ``pinned`` has begun.
        self._requesting = threading.Lock()
        # These keep a series of failures, or one loss, from being reported more than once.
        self._has_told_of_failure = self._has_told_of_loss = self._last_timed_out = False
        self._is_closed = False
        self._wake_up = threading.Event()

    def start(self) -> None:
        """Makes the first try for the lease on the caller's thread, so that a bad store raises."""
        self._step()
        if self._store.is_shared:
            threading.Thread(target=self._keep, name="dynapoll-lease", daemon=True).start()

    def valid_lease(self) -> Lease | None:
        """Returns the lease if no other process can have taken it."""
        lease = self.lease
        is_valid = lease.is_taken if self._pins else lease.holds(real_monotonic())
        return lease if is_valid and lease is not self._refused else None

    def was_refused(self, lease: Lease) -> None:
        """Notes that the store has refused a request under ``lease``, which is therefore lost."""
        self._refused = lease
        self._wake_up.set()

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Leaves the lease unrenewed during a database transaction that locks the lease's row.

        Nobody can take the lease however long that lasts, and a renewal would wait for the lock.
        """
        with self._requesting:
            self._pins += 1
        try:
            yield
        finally:
            self._pins -= 1

    def close(self) -> None:
        """Releases the lease, so that a standby can take over at once."""
        self._is_closed = True
        self._wake_up.set()
        self._release()
        self._store.leave_thread()

    def _keep(self) -> None:
        was_taken = True
        try:
            while not self._is_closed:
                self._wake_up.wait(max(self.lease.due - real_monotonic(), 0))
                self._wake_up.clear()
                with self._requesting:
                    if not self._is_closed:
                        was_taken = self.lease.is_taken
                        self._step()
        except Exception as cause:
            message = f"Can't keep the lease of the checkpoint {self._store.name}: {quoted(cause)}."
            error = cause if isinstance(cause, CheckpointError) else CheckpointError(message)
            if not self._is_closed:
                self._on_error(error)
        if self._is_closed and not was_taken:
            self._release()  # This thread may have taken it just as the keeper closed.
        self._store.leave_thread()

    def _step(self) -> None:
        """Makes the next request, if one is due: a standby's read, or a holder's renewal."""
        lease, sent_at = self.lease, real_monotonic()
        try:
            if lease is self._refused:
                self._lose()
            elif sent_at < lease.due:
                return
            elif not lease.is_taken:
                self._try_to_take(lease)
            elif self._pins:
                lease.try_again_soon(sent_at)
                return
            elif _timed(lease, self._store.renew, lease.me):
                lease.granted(sent_at)
                self._has_told_of_loss = False
            else:
                self._lose()
            self._has_told_of_failure = self._last_timed_out = False
        except SourceError as error:
            lease.try_again_soon(sent_at)
            # One timeout isn't reported, since the limit is short. It is if the next try fails too.
            timed_out = error.code == deadline.RequestTimeoutError.__name__
            if not self._has_told_of_failure and (self._last_timed_out or not timed_out):
                self._has_told_of_failure = True
                self._on_error(error)
            self._last_timed_out = timed_out
            if lease.is_taken and not lease.holds(real_monotonic()):
                self._tell_of_loss()
        # Even after a renewal, since the lease may have run out while that was on its way.
        self._on_change()

    def _try_to_take(self, lease: Lease) -> None:
        # The holder counts as alive only if it renews between two impatient reads. An earlier
        # renewal could be the last one of a holder that has since died.
        is_impatient, had_looked = self.is_impatient, self._has_looked_impatiently
        claim = _timed(lease, self._store.look)
        self._has_looked_impatiently = is_impatient
        verdict = lease.saw(claim, sent_at := real_monotonic())
        if verdict is LeaseVerdict.ALIVE and had_looked:
            raise in_use(self._store.name, claim)
        if verdict is LeaseVerdict.TAKE and _timed(
            lease, self._store.take, claim, lease.me, lease.term
        ):
            lease.granted(sent_at)
            self._has_told_of_loss = self._has_looked_impatiently = False

    def _lose(self) -> None:
        self._tell_of_loss()
        self.lease = new_lease(self.lease.term)

    def _tell_of_loss(self) -> None:
        if not (self._has_told_of_loss or self._is_closed):
            self._has_told_of_loss = True
            message = (
                f"The lease of the checkpoint {self._store.name} wasn't renewed in time, so this "
                "process stands by. If it happens often, raise the setting 'lease'."
            )
            self._on_error(SourceError(message, code="LeaseLost"))

    def _release(self) -> None:
        # If this fails, the next holder only has to wait for the lease to run out.
        # A file's lock never runs out, and Ctrl-C can come before it is noted as taken.
        may_hold = (lease := self.lease).is_taken or not self._store.is_shared
        with contextlib.suppress(CheckpointError):
            for _ in closing_tries() if may_hold else ():
                with contextlib.suppress(SourceError):
                    _timed(lease, self._store.release, lease.me)
                    return


def new_lease(term: float) -> Lease:
    """Returns a lease under a new name, which tells an operator where its holder runs."""
    return Lease(f"{socket.gethostname()[:64]}:{os.getpid()}:{secrets.token_hex(4)}", term)


def in_use(name: str, claim: Claim) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {name} is held by {printable(claim.holder or '', 100)}, which is running. "
        "Stop that one first, or use another checkpoint."
    )


def closing_tries() -> Iterator[bool]:
    """Yields for each try whether it is the last. A stop is waiting, so they take only 3 s."""
    for tries in range(7):
        yield False
        threading.Event().wait(doubled(0.05, tries, 0.8))
    yield True


def _timed(lease: Lease, request: Callable[..., T], *arguments: object) -> T:
    # The limit works only for HTTP. A database driver's query can't be interrupted.
    sent_at = real_monotonic()
    try:
        with deadline.each_at_most(lease.request_timeout):
            return request(*arguments)
    finally:
        lease.note_latency(real_monotonic() - sent_at)
