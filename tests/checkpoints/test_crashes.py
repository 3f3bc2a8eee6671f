import sys

import pytest

from tests.checkpoints.crash_scenario import BLOWS, Followers


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_three_copies_lose_nothing_through_signals_and_a_bad_network(dynalite_table):
    url, table = dynalite_table.endpoint_url, f"{dynalite_table.name}-checkpoints"
    followers = Followers(url, table, page_size=50).run(1000, BLOWS)
    damage, network = followers.damage(), followers.network
    assert (damage.lost, damage.out_of_order, network.counts["unfenced"]) == (0, 0, 0)
    # On a busy machine a lease may also lapse by itself. Only SIGTERM ends a tenure cleanly.
    assert damage.repeats <= 50 * (len(network.holders) - 1 - BLOWS.count("terminate"))
