import sys

import pytest


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_three_copies_lose_nothing_through_signals_and_a_bad_network(dynalite_table):
    from tests.support.lease_crashes import crash_run

    url, table = dynalite_table.endpoint_url, f"{dynalite_table.name}-checkpoints"
    damage = crash_run(url, table, events=1000, blows=3, page_size=50)
    assert (damage.lost, damage.saves_by_former_holders) == (0, 0)
    # On a busy machine a lease may also lapse by itself. Only SIGTERM ends a tenure cleanly.
    assert sum(damage.repeats) <= 50 * (damage.tenures - 1 - damage.blows["SIGTERM"])
