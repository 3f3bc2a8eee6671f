"""None lost, and each item in order, through a bad network and crashes."""

import sys

import pytest

from tests.streams.crash_scenarios import Follower, Workers
from tests.support.crashes import Damage


def test_rollovers_and_kill_9_behind_a_proxy_that_fails_a_third_of_requests():
    follower = Follower(rollovers=5, page_size=100).run(4000, ["kill"] * 3)
    promised = sum(follower.promised_repeats(kills=3))
    assert follower.damage() == Damage(lost=0, out_of_order=0, repeats=promised)
    assert not any(map(follower.steps_back, follower.runs()))
    assert follower.counts["failed requests"] > 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_two_copies_with_workers_lose_nothing_through_failures_a_kill_and_a_freeze(dynalite_table):
    url, table = dynalite_table.endpoint_url, f"{dynalite_table.name}-checkpoints"
    workers = Workers(url, table, rollovers=3, longest_call=0.01).run(6000, ["kill", "freeze"])
    damage = workers.damage()
    assert (damage.lost, damage.out_of_order, workers.closed_shards()) == (0, 0, 3)
    assert workers.raised > 0
