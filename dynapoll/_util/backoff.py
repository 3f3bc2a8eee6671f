"""Computes waits that grow, and jitter, which keeps clients from all trying again together."""

import random

# The operating system's randomness differs in each forked child, and using it doesn't disturb a
# sequence that the user has seeded with random.seed().
_chance = random.SystemRandom().random


def doubled(first: float, times: int, most: float) -> float:
    """Returns ``first`` doubled ``times`` times, but no more than ``most``."""
    # A long outage would overflow a float, and 64 doublings are enough to pass any limit.
    return min(first * 2.0 ** min(times, 64), most)


def jittered(wait: float, share: float) -> float:
    """Returns ``wait``, shortened at random by up to the fraction ``share`` of it."""
    return wait * (1 - share * _chance()) if share else wait
