"""Runs whose handlers fail, so that their checkpoints hold work that a later version must do.

As in ``positions.py``, never change a scene that a release has recorded. A write is known by its
item's number and its revision, which is "removed" for a removal.
"""

import time
from itertools import chain

import attrs

import dynapoll
from dynapoll.testing import ManualClock
from tests.released.positions import World, target
from tests.support.stream import HOUR

BACKFILLED = ["on_backfilled", "called"]
FAILING = {1, 4}


@attrs.frozen
class Scene:
    settings: dict
    is_backfill: bool = False
    has_on_backfilled: bool = False


SCENES = {
    # Two writes are parked, with a change and a removal behind them.
    "parked": Scene({"on_failure": "park"}),
    # Two items wait for a retry while later writes finish, in a shard or in a scanned page.
    "ahead": Scene({"workers": 4, "retries": "forever"}),
    "ahead-of-a-scan": Scene({"workers": 4, "retries": "forever"}, is_backfill=True),
    # The backfill is over, but on_backfilled has to wait for its parked items.
    "owed": Scene({"on_failure": "park"}, is_backfill=True, has_on_backfilled=True),
}


def stop_part_way(name, store, dynamodb_url):
    """Returns the writes that were handled, which leave out those of the failing items."""
    scene, clock, handled = SCENES[name], ManualClock(), []
    world, _ = _play(scene, dynamodb_url)

    def handle(event):
        if event.sort_key in FAILING:
            raise RuntimeError("The mail server is down.")
        handled.append(_write_of(event))

    with (
        world.settings(name) as settings,
        dynapoll.TablePoller(clock=clock, actions="all", **scene.settings, **settings) as poller,
    ):
        poller.subscribe(handle, on_error=id, **_on_backfilled(scene, handled))
        start = {"backfill": True} if scene.is_backfill else {"since": "oldest"}
        poller.start_polling(checkpoint=target(name, store), **start)
        for _ in range(3):
            world.time += 10
            clock.advance(10)
        assert poller.stop_polling(30)
    return handled


def resume(name, store, dynamodb_url):
    """Returns every write of the scene, and what each of two runs on its checkpoint delivers."""
    scene = SCENES[name]
    world, expected = _play(scene, dynamodb_url)
    world.time += 60
    world.running_since, runs = time.monotonic(), ([], [])
    with world.settings(name) as settings:
        for handled in runs:
            options = {"checkpoint": target(name, store), "actions": "all"}
            options |= _on_backfilled(scene, handled)
            for event in dynapoll.follow_table(30, lambda: True, **options, **settings):
                handled.append(_write_of(event))
    return expected, *runs


def resume_with_subscriptions(name, store, dynamodb_url):
    """Does as ``resume``, with two plain subscriptions and a batch one, which must agree."""
    scene = SCENES[name]
    world, expected = _play(scene, dynamodb_url)
    world.time += 60
    world.running_since, runs = time.monotonic(), (([], [], []), ([], [], []))
    with world.settings(name) as settings:
        for first, second, batched in runs:
            with dynapoll.TablePoller(actions="all", **settings) as poller:
                poller.subscribe(first.append, name="first")
                poller.subscribe(second.append, **_on_backfilled(scene, []))
                poller.subscribe_batch(batched.extend, name="batched")
                poller.start_polling(checkpoint=target(name, store))
                assert poller.finish(30) is dynapoll.StopReason.FINISHED
    rest, again = ([[*map(_write_of, events)] for events in run] for run in runs)
    assert rest[0] == rest[1] == rest[2]
    return [write for write in expected if write != BACKFILLED], rest[0], [*chain(*again)]


def _play(scene, dynamodb_url):
    world, writes = World(dynamodb_url), []
    for revision in ["first"] if scene.is_backfill else ["first", "second"]:
        for number in range(8):
            world.stream.put(_key(number) | {"revision": revision})
            writes.append([number, revision])
    if scene.is_backfill:
        world.time += HOUR
    else:
        world.stream.remove(_key(4))
        writes.append([4, "removed"])
    return world, writes + [BACKFILLED] * scene.has_on_backfilled


def _key(number):
    return {"workflow_id": f"order-{number}", "timestamp": number}


def _on_backfilled(scene, handled):
    return (
        {"on_backfilled": lambda _: handled.append(BACKFILLED)} if scene.has_on_backfilled else {}
    )


def _write_of(event):
    return [event.sort_key, "removed" if event.action == "remove" else event.data["revision"]]
