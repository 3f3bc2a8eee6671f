import pytest

from tests.support.stream import Simulator
from tests.support.stream_hosts import hook


@pytest.fixture
def simulator(clock):
    """It keeps the manual clock's time, and answers all of dynapoll's requests."""
    return hook(Simulator(lambda: 1_800_000_000 + clock.now()))
