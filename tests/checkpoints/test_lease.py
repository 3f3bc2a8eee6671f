"""The lease's decisions, with no threads and no store."""

import heapq
import itertools
import random

import pytest

from dynapoll.checkpoints.lease import Claim, Lease, LeaseVerdict


class World:
    """Processes whose clocks disagree, and whose requests are delayed, lost or left unanswered."""

    def __init__(self, seed):
        self.chance, self.now, self.claim = random.Random(seed), 0.0, Claim()
        self.leases, self.tenures = {}, set()

    def delay(self):
        return self.chance.choice([0.01] * 12 + [0.5, 3, 12])

    def process(self, number):
        """Yields how long each of its steps takes."""
        offset, term = self.chance.uniform(-1e6, 1e6), self.chance.choice([2, 10])
        for tenure in itertools.count():
            lease = Lease(f"{number}:{tenure}", term)
            self.leases[number] = lease, offset
            while True:
                yield max(lease.due - self.now - offset, 0) + self.delay()
                seen = None
                if not lease.is_taken:
                    seen = self.claim
                    yield self.delay()
                    if lease.saw(seen, self.now + offset) is not LeaseVerdict.TAKE:
                        continue
                sent_at = self.now + offset
                yield self.delay()
                if worked := self.claim == seen if seen else self.claim.holder == lease.me:
                    self.claim = Claim(lease.me, self.claim.beat + 1, term)
                yield self.delay()
                if self.chance.random() < 0.1:
                    lease.try_again_soon(self.now + offset)
                elif worked:
                    lease.granted(sent_at)
                elif lease.is_taken:
                    break

    def run(self, steps):
        due = [(0.0, number, self.process(number)) for number in range(3)]
        for _ in range(steps):
            self.now, number, process = due[0]
            heapq.heapreplace(due, (self.now + next(process), number, process))
            holders = {lease.me for lease, by in self.leases.values() if lease.holds(self.now + by)}
            assert holders <= {self.claim.holder}
            self.tenures |= holders


def test_there_are_never_two_holders():
    worlds = [World(seed) for seed in range(30)]
    for world in worlds:
        world.run(2000)
    assert sum(len(world.tenures) for world in worlds) > 10 * len(worlds)


@pytest.mark.parametrize("term", [1, 10, 600])
def test_a_dead_holder_is_replaced_after_its_own_term_and_within_one_and_a_half(term):
    lease, dead = Lease("me", 10), Claim("other", 2, term)
    lease.saw(Claim("other", 1, term), 0)  # Just before its last renewal.
    assert lease.due < 2
    assert lease.saw(dead, lease.due) is LeaseVerdict.ALIVE
    while (verdict := lease.saw(dead, now := lease.due)) is LeaseVerdict.WAIT:
        pass
    assert verdict is LeaseVerdict.TAKE
    assert term < now < 1.5 * term


@pytest.mark.parametrize("holder", [None, "me"])
def test_a_lease_that_is_free_or_ours_already_is_taken_at_once(holder):
    assert Lease("me", 10).saw(Claim(holder, 5, 10), 0) is LeaseVerdict.TAKE


def test_a_hung_renewal_leaves_time_for_another_and_a_slow_store_is_given_longer():
    lease = Lease("me", 9)
    lease.granted(0)
    sent_at = lease.due
    given_up_at = sent_at + lease.request_timeout
    lease.note_latency(lease.request_timeout)
    lease.try_again_soon(sent_at)
    assert (given_up_at, lease.due <= given_up_at, lease.request_timeout) == (6, True, 6)
    for seconds, timeout in [(4, 8), (60, 9), (0.01, 3)]:
        lease.note_latency(seconds)
        assert lease.request_timeout == timeout
