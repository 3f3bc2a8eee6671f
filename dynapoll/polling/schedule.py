"""How long to wait. Pure."""

from dynapoll._backoff import doubled
from dynapoll.config import Config

# Long enough to outlast a blip, short enough that nobody notices one.
_FIRST_BACKOFF = 1.0


def backoff(config: Config, failures: int) -> float:
    """The wait after this many failures in a row: 1, 2, 4… seconds, up to ``max_backoff``."""
    return doubled(_FIRST_BACKOFF, failures - 1, config.max_backoff)


def rest(config: Config, quiet_polls: int, due_in: float | None) -> float:
    """The wait after a poll. It doubles while quiet, but not past other work that falls due."""
    wait = doubled(config.interval, quiet_polls, config.max_interval or config.interval)
    return wait if due_in is None else max(config.interval, min(wait, due_in))


def jittered(config: Config, wait: float, chance: float) -> float:
    """Shorten a wait by up to ``jitter`` of it. ``chance`` is a random number from 0 to 1."""
    return wait * (1 - config.jitter * chance)
