"""Saves to a checkpoint that several processes share, of which only one at a time may use it.

A checkpoint is a run's saved position. The right to use a shared one is its *lease*, which lasts
for a *term* of some seconds unless it is renewed. The process that has the lease is the *holder*,
and delivers events. The others *stand by*, and take over when the lease is released or runs out.
``lease.py`` has the timing rules, and this module makes the requests that they call for.

A process goes through three states, which the run reads as ``SharedSaver.standing``:

- ``STANDING_BY``: it doesn't have the lease, or hasn't renewed it in time. It starts no event.
- ``TO_LOAD``: it has the lease, but must first load the position that the last holder saved.
- ``CURRENT``: it has the lease and has loaded the position, so it delivers and saves.

Every write names its holder, and the store refuses it if the lease has passed to someone else. So a
former holder that wakes from a freeze can't overwrite its successor's position. It reports a
``SourceError`` with the code ``LeaseLost``, and stands by.

``SharedStore`` is what a store must provide. There is one for DynamoDB and one for Django.
"""

import abc
import contextlib
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from dynapoll._util import deadline
from dynapoll._util.backoff import doubled
from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import printable, quoted
from dynapoll.checkpoints.journal import Write, copy_state
from dynapoll.checkpoints.lease import Claim, Lease, LeaseVerdict
from dynapoll.checkpoints.run_state import RunState
from dynapoll.checkpoints.saver import Saver
from dynapoll.errors import CheckpointError, CheckpointSaveError, SourceError
from dynapoll.run.checkpoint import RunCheckpoint, Standing

LEASE_LOST = "LeaseLost"
# Retries for the last save and for the release of the lease. The waits, in seconds, add up to only
# about three, because a stop is waiting for them.
_CLOSING_TRIES, _FIRST_WAIT, _LONGEST_WAIT = 8, 0.05, 0.8

T = TypeVar("T")


class SharedStore(abc.ABC):
    """Keeps the text and the lease of one checkpoint, on behalf of one run or command.

    The methods on the lease (``look``, ``take``, ``renew`` and ``release``) may be called on a
    second thread while another thread reads or writes the text.

    ``renew``, ``release``, ``write`` and ``delete`` return True if they worked. If ``holder`` isn't
    the lease's holder, they change nothing and return False.

    Every method must be safe to call again after it has failed, even if the failed call took
    effect. A temporary failure raises ``SourceError``, and any other raises ``CheckpointError``.
    Both messages name the checkpoint.
    """

    # What messages call the checkpoint, such as "dynamodb://TABLE/NAME".
    name: str

    @abc.abstractmethod
    def look(self) -> Claim:
        """Returns the lease as it is stored, or ``Claim()`` if the checkpoint doesn't exist."""

    @abc.abstractmethod
    def take(self, seen: Claim, holder: str, term: float) -> bool:
        """Makes ``holder`` the holder for ``term`` seconds, and raises the heartbeat counter.

        Returns False, and changes nothing, if the lease is no longer as ``look`` returned it in
        ``seen``.
        """

    @abc.abstractmethod
    def renew(self, holder: str) -> bool:
        """Raises the heartbeat counter, which tells the standbys that the holder is alive."""

    @abc.abstractmethod
    def release(self, holder: str) -> bool:
        """Frees the lease, so that a standby can take it without waiting for it to run out."""

    @abc.abstractmethod
    def read(self) -> str | None:
        """Returns the checkpoint's text, or ``None`` if nothing has been saved."""

    @abc.abstractmethod
    def write(self, holder: str, text: str, *, is_whole: bool) -> bool:
        """Replaces the stored text if ``is_whole``, or else appends to it, atomically.

        A new holder must call ``read`` before its first write. Repeating a write that raised must
        not append its text twice.
        """

    @abc.abstractmethod
    def delete(self, holder: str) -> bool:
        """Deletes the checkpoint, with both its text and its lease."""

    def leave_thread(self) -> None:  # noqa: B027
        """Frees what the calling thread had for using the store, such as a database connection."""


class SharedTarget(abc.ABC):
    """A ``checkpoint=`` argument that names a shared store. Any number of runs may use it."""

    @abc.abstractmethod
    def _checkpoint(self, source: RunState, term: float) -> RunCheckpoint:
        """Returns the checkpoint for one run, whose lease will last ``term`` seconds."""


def new_lease(term: float) -> Lease:
    """Returns a lease that isn't taken yet, under a new holder name.

    The name is ``HOST:PID:RANDOM``. It tells an operator where the holder runs, and is different
    each time, even within one process.
    """
    return Lease(f"{socket.gethostname()[:64]}:{os.getpid()}:{secrets.token_hex(4)}", term)


class _LeaseLost(Exception):
    """The store refused a write, because this process no longer holds the lease."""


class SharedSaver(Saver):
    """Saves a run's state to a ``SharedStore``, and takes and renews the lease on it.

    The state is saved only under the lease that it was loaded under. After losing the lease and
    taking it again, the run must load again, because another holder may have moved on meanwhile.

    One thread at a time loads and saves. For a poller that is the run's thread, except that the
    caller of ``start_polling`` normally makes the first load. For a ``for`` loop it is the loop's
    own thread. Meanwhile the *lease thread*, which ``open`` starts, takes and renews the lease, so
    that a slow callback doesn't lose it. They need no lock: only the lease thread replaces
    ``_lease``, and only the thread that loads and saves sets ``_loaded_under`` and ``_refused``.

    A temporary failure of the store doesn't end the run. It is passed to the *listener*, the object
    given to ``open`` through which the saver reports to the run. After a failed load or save, the
    run pauses delivery and tries again. A failed request about the lease is only reported and
    repeated, and delivery goes on until the lease runs out.
    """

    _has_idempotent_writes = True

    def __init__(
        self, store: SharedStore, source: RunState, term: float, *, has_thread: bool = True
    ) -> None:
        """Prepares a lease of ``term`` seconds, and makes no request yet.

        With ``has_thread=False`` there is no lease thread, and the caller must call
        ``maintain_lease`` often.
        """
        super().__init__(store.name, source)
        self._has_thread = has_thread
        self._store = store
        # The lease that this process holds or wants. A lost one is replaced with a new one.
        self._lease = new_lease(term)
        # The lease under which the run's state was loaded, or None if that state can't be saved.
        self._loaded_under: Lease | None = None
        # The last lease that was found to be lost when the store refused a write.
        self._refused: Lease | None = None
        # The run's state when it was opened. If a later load finds that nothing was ever saved, the
        # run goes back to this.
        self._first_state: dict[str, Any] | None = None
        # Whether finish() has been called, and whether the lease has been read since that call.
        self._finishing = self._has_looked_since_finish = False
        # These keep a series of failed lease requests, or one loss of the lease, from being
        # reported more than once.
        self._has_reported_failure = self._has_reported_loss = False
        # Whether the last request about the lease was given up for taking too long.
        self._last_timed_out = False
        self._closed = False
        # Set this to wake the lease thread before its next request is due.
        self._wake_up = threading.Event()

    @property
    def standing(self) -> Standing:
        """Whether the run must stand by, must load, or may deliver. Any thread may ask."""
        lease = self._lease
        if lease is self._refused or not lease.holds(real_monotonic()):
            return Standing.STANDING_BY
        return Standing.CURRENT if lease is self._loaded_under else Standing.TO_LOAD

    def load(self) -> bool:
        """After gaining the lease, restores the run's state from the store.

        Returns True if it did, and reads in flight must then be discarded. Returns False if there
        is nothing to do, or if the store failed temporarily. Raises ``CheckpointError`` if the
        checkpoint can't be used.
        """
        if (lease := self._lease) is self._loaded_under or self.standing is not Standing.TO_LOAD:
            return False
        try:
            stored = self._read()
        except SourceError as error:
            self._listener.store_failed(error)
            return False
        if stored is None and self._journal is not None:
            # The run has been loaded before, but nothing that it delivered was ever saved.
            if self._first_state is None:
                self._source.start_over()
            else:
                self._source.restore(copy_state(self._first_state))
        self._restore(stored)
        self._loaded_under = lease
        return True

    def admit(self) -> bool:
        """Returns whether the next event may start, which needs a lease that is still valid."""
        return self.standing is Standing.CURRENT

    def save(self) -> None:
        """Brings the checkpoint up to date, unless this process is known to have lost the lease.

        A temporary failure goes to the listener. Any other raises ``CheckpointSaveError``.
        """
        try:
            self._save()
        except SourceError as error:
            self._listener.store_failed(error)

    def finish(self) -> None:
        """Notes that the run has been asked to finish, and so can't stand by for ever.

        To *finish* is to deliver everything written so far and then end, which needs the lease. A
        standby still waits for a dead holder's lease to run out. But if it sees a renewal after
        this call, the run ends with a ``CheckpointError``. Any thread may call this.
        """
        self._finishing = True

    def close(self) -> None:
        """Saves once more, and then releases the lease, so that a standby can take over at once.

        Each of the two is retried for about three seconds. Raises ``CheckpointSaveError`` if the
        save still fails. In a forked child this does nothing.
        """
        if os.getpid() != self._owner_pid or self._closed:
            return
        try:
            _with_closing_retries(self._save)
        except SourceError as error:
            raise failed_save(error) from error
        finally:
            self._release()

    # For a caller that saves within its own database transactions, as a Django command does.

    def renew_in_transaction(self) -> bool:
        """Renews the lease within the caller's transaction. Returns False if it has been lost.

        No standby sees the renewal until it commits, so call ``renewal_committed`` then.
        """
        if not (is_ours := self._store.renew((lease := self._lease).me)):
            self._refuse(lease)
        return is_ours

    def renewal_committed(self, sent_at: float) -> None:
        """Starts a new term from ``sent_at``, when the commit of a renewal was sent."""
        self._lease.granted(sent_at)

    def write(self) -> bool:
        """Saves as ``save`` does, but raises a temporary failure too, as a ``SourceError``.

        Returns False if nothing was saved because the lease has been lost.
        """
        self._save()
        return self._loaded_under is not None

    def unload(self) -> None:
        """Prevents saving until the state has been loaded again.

        Call this after a rollback. The run's state then counts events whose effects were undone,
        and saving it would lose them.
        """
        self._loaded_under = None

    @contextlib.contextmanager
    def with_lease_thread(self) -> Iterator[None]:
        """Runs a lease thread for as long as the block lasts, for a saver that has none."""
        is_over = False
        thread = self._start_lease_thread(lambda: is_over)
        try:
            yield
        finally:
            is_over = True
            self._wake_up.set()
            thread.join()

    # The steps that ``Saver`` leaves to a subclass.

    def _open(self) -> None:
        state = self._source.snapshot()
        self._first_state = state and copy_state(state)
        self.maintain_lease()
        # The thread starts before the load, which can outlast a lease if the checkpoint is large.
        if self._has_thread:
            self._start_lease_thread(lambda: self._closed)
        self.load()

    def _read(self) -> str | None:
        return self._store.read()

    def _save(self) -> None:
        if self._loaded_under is not None:
            with contextlib.suppress(_LeaseLost):
                super()._save()

    def _write(self, write: Write) -> None:
        lease = self._loaded_under
        assert lease is not None
        try:
            is_stored = self._store.write(lease.me, write.text, is_whole=write.is_whole)
        except CheckpointError as error:
            self._loaded_under = None
            raise failed_save(error) from error
        if not is_stored:
            self._refuse(lease)
            raise _LeaseLost

    def _release(self) -> None:
        self._closed = True
        self._wake_up.set()
        self._release_lease()

    # Keeping the lease.

    def _refuse(self, lease: Lease) -> None:
        """Notes that the store has refused ``lease``, and wakes the lease thread to replace it."""
        self._refused, self._loaded_under = lease, None
        self._wake_up.set()

    def _release_lease(self) -> None:
        # If the release fails, the next holder only has to wait for the lease to run out.
        with contextlib.suppress(SourceError, CheckpointError):
            if (lease := self._lease).is_taken:
                _with_closing_retries(lambda: _timed_request(lease, self._store.release, lease.me))
        self._store.leave_thread()

    def _start_lease_thread(self, is_over: Callable[[], bool]) -> threading.Thread:
        work = partial(self._keep_lease, is_over)
        thread = threading.Thread(target=work, name="dynapoll-lease", daemon=True)
        thread.start()
        return thread

    def _keep_lease(self, is_over: Callable[[], bool]) -> None:
        """Keeps the lease, on the lease thread. An error that retrying can't cure ends the run."""
        was_taken = True
        try:
            while not is_over():
                self._wake_up.wait(max(self._lease.due - real_monotonic(), 0))
                self._wake_up.clear()
                if not is_over():
                    was_taken = self._lease.is_taken
                    self.maintain_lease()
        except Exception as cause:
            message = f"Can't keep the lease of the checkpoint {self._store.name}: {quoted(cause)}."
            self._listener.tell(
                cause if isinstance(cause, CheckpointError) else CheckpointError(message)
            )
        if self._closed and not was_taken:
            self._release_lease()  # This thread may have taken it just as the run closed.
        self._store.leave_thread()

    def maintain_lease(self) -> None:
        """Makes the next request about the lease, if one is due.

        A standby reads the lease and takes it if it may, and a holder renews it. A temporary
        failure is reported to the listener, and tried again when it is next due. Any other raises
        ``CheckpointError``.
        """
        lease, sent_at = self._lease, real_monotonic()
        try:
            if lease is self._refused:
                self._lose()
            elif sent_at < lease.due:
                return
            elif not lease.is_taken:
                self._try_to_take(lease)
            elif _timed_request(lease, self._store.renew, lease.me):
                lease.granted(sent_at)
                self._has_reported_loss = False
            else:
                self._lose()
            self._has_reported_failure = self._last_timed_out = False
        except SourceError as error:
            lease.failed(sent_at)
            # One timeout isn't reported, since the limit is short. It is if the next try fails too.
            timed_out = error.code == deadline.RequestTimeoutError.__name__
            # Only one of a series of failures is reported, as there can be several a second.
            if not self._has_reported_failure and (self._last_timed_out or not timed_out):
                self._has_reported_failure = True
                self._listener.tell(error)
            self._last_timed_out = timed_out
            if lease.is_taken and not lease.holds(real_monotonic()):
                self._report_loss()
        # Wake the run even if the standing is as before. The lease may have run out while the
        # request was on its way, and the run may have gone to sleep as a standby.
        self._listener.wake()

    def _try_to_take(self, lease: Lease) -> None:
        """Reads the lease, and takes it if it is free or has run out.

        Raises ``CheckpointError`` if the run is finishing and the holder turns out to be alive.
        """
        # The holder counts as alive only if it renews between two reads that both follow finish().
        # An earlier renewal could be the last one of a holder that has since died.
        finishing = self._finishing
        claim = _timed_request(lease, self._store.look)
        had_looked, self._has_looked_since_finish = self._has_looked_since_finish, finishing
        verdict = lease.saw(claim, sent_at := real_monotonic())
        if verdict is LeaseVerdict.TAKE and _timed_request(
            lease, self._store.take, claim, lease.me, lease.term
        ):
            lease.granted(sent_at)
            self._has_reported_loss = self._has_looked_since_finish = False
        elif verdict is LeaseVerdict.ALIVE and had_looked:
            raise in_use(self._store.name, claim)

    def _lose(self) -> None:
        """Reports the loss of the lease, and becomes a standby under a new holder name."""
        self._report_loss()
        self._lease = new_lease(self._lease.term)

    def _report_loss(self) -> None:
        if not self._has_reported_loss and not self._closed:
            self._has_reported_loss = True
            message = (
                f"The lease of the checkpoint {self._store.name} wasn't renewed in time, so this "
                "process stands by. If it happens often, raise the setting 'lease'."
            )
            self._listener.tell(SourceError(message, code=LEASE_LOST))


def in_use(name: str, claim: Claim) -> CheckpointError:
    """Returns the error for a checkpoint that is needed now, but whose holder is alive."""
    return CheckpointError(
        f"The checkpoint {name} is held by {printable(claim.holder or '', 100)}, which is running. "
        "Stop that one first, or use another checkpoint."
    )


def failed_save(error: Exception) -> CheckpointSaveError:
    """Returns the error that ends a run whose save failed. ``error`` names the checkpoint."""
    return CheckpointSaveError(
        f"Can't save the position. {error} The last good save is kept; once that is fixed, start "
        "again to resume from it."
    )


def _timed_request(lease: Lease, request: Callable[..., T], *arguments: object) -> T:
    """Makes a request about the lease, and gives it up after ``lease.request_timeout``.

    The limit works only for HTTP. A database driver's query can't be interrupted.
    """
    sent_at = real_monotonic()
    try:
        with deadline.each_at_most(lease.request_timeout):
            return request(*arguments)
    finally:
        lease.note_latency(real_monotonic() - sent_at)


def _with_closing_retries(attempt: Callable[[], object]) -> None:
    """Calls ``attempt`` until it raises no ``SourceError``, and lets the last try's error out."""
    for tries in range(_CLOSING_TRIES - 1):
        with contextlib.suppress(SourceError):
            attempt()
            return
        threading.Event().wait(doubled(_FIRST_WAIT, tries, _LONGEST_WAIT))
    attempt()
