"""None lost, and each item in order, through a bad network and crashes."""

from tests.support.stream_crashes import crash_run


def test_rollovers_and_kill_9_behind_a_proxy_that_fails_a_third_of_requests():
    damage = crash_run(writes=4000, rollovers=5, kills=3, page_size=100)
    assert (damage.lost, damage.out_of_order, damage.unpromised_repeats) == (0, 0, 0)
    assert damage.failed_requests > 0
