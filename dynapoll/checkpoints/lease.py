"""Decides which process may use a checkpoint that several processes share.

That right is the *lease*, and the process that has it is the *holder*. The lease lasts for a
*term*, which is the setting ``lease``. The holder renews it three times a term, by raising a
heartbeat counter in the store. Every other process is a *standby*, and reads that counter
regularly. A standby may take the lease once it is released, or once the counter has stood still for
the holder's whole term.

Each process measures the term on its own monotonic clock, so their clocks needn't agree. The holder
counts from just before it sent its last renewal, and a standby counts from just after it saw that
renewal. So the holder always stops trusting its lease before a standby may take it.
"""

import enum
from math import inf

import attrs


@attrs.frozen
class Claim:
    """The lease as the store records it. ``Claim()`` means that nobody has ever taken it."""

    # None if the lease is free.
    holder: str | None = None
    # The heartbeat: a counter that goes up each time the lease is taken or renewed.
    beat: int = 0
    # The holder's term, in seconds. It may be configured differently from this process's.
    term: float = attrs.field(default=0.0, eq=False)


class LeaseVerdict(enum.Enum):
    """What a standby concludes from reading the lease."""

    TAKE = enum.auto()  # The lease is free, or its holder hasn't renewed it for a term.
    WAIT = enum.auto()  # It is too soon to tell whether the holder is alive.
    ALIVE = enum.auto()  # The lease has been renewed, or has changed hands, since the last read.


class Lease:
    """One process's view of the lease, from when it starts to want it until it loses it.

    ``me`` is the name under which it holds the lease. The lease has *run out* when a term has
    passed without a renewal. The process must then start no event, but keeps this object, since a
    late renewal can still work. The lease is *lost* only when the store refuses a renewal or a
    write under this name. The process then makes a new ``Lease`` with a new name, so that requests
    still on their way can't pass for the new holder's.

    One thread at a time may change it, and any thread may call ``holds``.
    """

    def __init__(self, me: str, term: float) -> None:
        self.me = me
        self.term = term
        # Whether the store has ever granted it. This stays true after the lease has run out.
        self.is_taken = False
        # The time at which to make the next request: a read as a standby, or else a renewal.
        self.due = -inf
        # How long to wait for a reply. A renewal is sent with two thirds of the term left. If it
        # times out after one third, the last third is left for another try.
        self.request_timeout = term / 3
        self._valid_until = -inf
        # The claim that was read last, and when it was first seen.
        self._seen: Claim | None = None
        self._seen_since = 0.0

    def holds(self, now: float) -> bool:
        """Returns whether it is certain that no other process has taken the lease."""
        return now < self._valid_until

    def saw(self, claim: Claim, now: float) -> LeaseVerdict:
        """Notes the claim that a standby has read. ``now`` must be after the reply arrived."""
        before, self._seen = self._seen, claim
        if claim != before:
            self._seen_since = now
        self.due = now + _look_every(min(claim.term, self.term) or self.term)
        # The holder is ``me`` if an earlier request took the lease, but its reply was lost.
        if claim.holder in {None, self.me} or now >= self._seen_since + claim.term:
            return LeaseVerdict.TAKE
        return LeaseVerdict.WAIT if before is None or claim == before else LeaseVerdict.ALIVE

    def granted(self, sent_at: float) -> None:
        """Notes that a request to take or renew the lease, sent at ``sent_at``, has worked."""
        self.is_taken = True
        self._valid_until, self.due = sent_at + self.term, sent_at + self.term / 3

    def note_latency(self, seconds: float) -> None:
        """Notes how long a request took to work or fail, so that a slow store is given longer."""
        self.request_timeout = min(max(self.term / 3, 2 * seconds), self.term)

    def try_again_soon(self, sent_at: float) -> None:
        """The wait counts from the sending, so a request that hung is tried again at once."""
        self.due = sent_at + _look_every(self.term) / 2


def _look_every(term: float) -> float:
    # Often enough for a standby to take over within 2 s of a release, or 1.5 terms of a crash.
    return min(term / 5, 1.0)
