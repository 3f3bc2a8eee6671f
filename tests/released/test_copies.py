"""A copy that a release made opens, keeps its rows and position, and goes on to be exact."""

from pathlib import Path

import pytest

from tests.mirror.conftest import catch_up, copy, mirror  # noqa: F401
from tests.released import copies
from tests.support.copies import in_order

# Each scene's rows, and the pages left to scan. A full last page has an empty one after it.
_SAVED = {
    "finished": (copies.ITEMS, 0),
    "backfilling": (
        copies.PAGES_COPIED * copies.PAGE,
        copies.ITEMS // copies.PAGE - copies.PAGES_COPIED + 1,
    ),
}


@pytest.mark.parametrize("release", ["0.3.0"])
@pytest.mark.parametrize("scene", copies.SCENES)
def test_a_released_copy_carries_on_from_its_position(release, scene, copy):  # noqa: F811
    sample = Path(__file__).with_name(release) / copies.sample_name(scene, copy)
    copy.script(sample.read_text("utf-8"))
    rows, pages_left = _SAVED[scene]
    assert len(copy.items()) == rows
    generations = copy.query("SELECT DISTINCT generation FROM workflow_events")
    world = copies.World()
    world.change(1)
    world.change(2)
    with world.served() as flags:
        if scene == "finished":
            assert len(mirror(copy.target, "--verify", *flags).stdout.splitlines()) == 4
            world.table.calls.clear()
        catch_up(copy, *flags)
        assert world.table.calls["Scan"] == pages_left
        assert mirror(copy.target, "--verify", *flags).exit_code == 0
    assert copy.items() == in_order(world.items.values())
    assert copy.query("SELECT DISTINCT generation FROM workflow_events") == generations
