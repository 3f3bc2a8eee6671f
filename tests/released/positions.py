"""Runs that stop part of the way, so that a later version can be asked to deliver the rest.

A scene is a generator. It makes its writes in stages, and yields between them so that a poller can
read what is there. ``record.py`` plays a scene with a poller watching. The tests play it with
nobody watching, which rebuilds the same stream, and then resume from the release's checkpoint.
So never change a scene that a release has recorded: add another.

A write is known by its sort key and its ``revision``.
"""

import contextlib
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import dynapoll
from dynapoll.testing import ManualClock
from tests.support import in_memory, stream_hosts
from tests.support.stream import HOUR, Simulator

# Keys so long that a workflow's checkpoint doesn't fit in DynamoDB's head item.
LONG = 10**15
WORKFLOWS = "number-keys"
STORES = ["file", "own", "dynamodb", "django"]


class World:
    """A simulated table with a stream, in front of a real DynamoDB for everything else."""

    def __init__(self, dynamodb_url):
        self.dynamodb_url = dynamodb_url
        self.time, self.running_since = 1_800_000_000, None
        self.stream = Simulator(self._now, shards=2)
        # Every write that a complete run delivers.
        self.expected = []
        # The poller stops once it has delivered this many writes.
        self.stop_at = None

    def put(self, keys, revision=0):
        for key in keys:
            self.stream.put({"workflow_id": "wf", "timestamp": key, "revision": revision})
            self.expected.append([key, revision])

    def emit(self, keys):
        resource = dynapoll.get_dynamodb_resource(endpoint_url=self.dynamodb_url)
        with resource.Table(WORKFLOWS).batch_writer() as batch:
            for key in keys:
                batch.put_item({"workflow_id": "long", "timestamp": key, "revision": 0})
                self.expected.append([key, 0])

    @contextlib.contextmanager
    def settings(self, scene):
        url = self.dynamodb_url or in_memory.NOWHERE
        table = WORKFLOWS if scene == "workflow" else self.stream.name
        with mock.patch.dict(in_memory.answers, {url: self._answer}):
            yield {"session": in_memory.session(), "endpoint_url": url, "table_name": table}

    def _now(self):
        return self.time + (time.monotonic() - self.running_since if self.running_since else 0)

    def _answer(self, operation, body):
        request = json.loads(body)
        if "RequestItems" in request or request.get("TableName") not in {None, self.stream.name}:
            return None
        with stream_hosts.lock:
            return self.stream.answer(operation, body)


def workflow(world):
    """Several pages, and a late key both before and after the stop."""
    world.emit(range(LONG, LONG + 100, 2))
    yield
    world.emit([LONG + 91, LONG + 100])
    yield
    world.emit(range(LONG + 101, LONG + 105))
    world.stop_at = len(world.expected) - 2
    yield
    world.emit([LONG + 93, LONG + 105])


def rollover(world):
    """One shard is finished. The stop is inside a page of a shard that has closed."""
    world.put(range(8))
    yield
    world.time += 60
    world.stream.roll_over(children=2)
    world.put(range(8, 16))
    yield
    world.time += 60
    world.stop_at = len(world.expected) + 2
    world.put(range(16), revision=1)
    world.put(range(16), revision=2)
    for shard in world.stream.open_shards:
        world.stream.roll_over(shard)
    world.put(range(16), revision=3)
    yield
    world.time += 60
    world.put(range(4), revision=4)


def backfill(world):
    """The stop is inside a scanned page. The stream has delivered some items that lie beyond it."""
    world.stream.scan_size = 5
    world.put(range(40))
    world.time += HOUR
    world.expected = [write for write in world.expected if write[0] >= 8]
    world.put(range(8), revision=1)  # So shortly before the start that the stream has them too.
    world.time += 2
    world.stop_at = 8 + 7
    yield
    world.time += 60
    world.put(range(40, 44))


SCENES = {scene.__name__: scene for scene in (workflow, rollover, backfill)}


class OwnStore:
    def __init__(self, path):
        self._path = Path(path)

    def load(self):
        return self._path.read_text() if self._path.exists() else None

    def save(self, text):
        self._path.write_text(text)


def stop_part_way(scene, store, dynamodb_url):
    """Play the scene with a poller watching, and return the writes that it delivered."""
    world, clock, delivered = World(dynamodb_url), ManualClock(), []
    make = dynapoll.DynamoDbPollingService if scene == "workflow" else dynapoll.TablePoller
    start = {
        "workflow": {"workflow_id": "long"},
        "rollover": {"since": "oldest"},
        "backfill": {"backfill": True},
    }[scene]

    def note(event):
        delivered.append(_write_of(event))
        if len(delivered) == world.stop_at:
            poller.stop_polling()

    with world.settings(scene) as settings, make(clock=clock, **settings) as poller:
        poller.subscribe(note)
        for stage, _ in enumerate(SCENES[scene](world)):
            if stage == 0:
                poller.start_polling(checkpoint=target(scene, store), **start)
            clock.advance(30)
        assert poller.wait(30) is dynapoll.StopReason.STOPPED
    return delivered


def resume(scene, store, dynamodb_url):
    """Return every write of the scene, and what each of two runs on its checkpoint delivers."""
    world = World(dynamodb_url)
    for _ in SCENES[scene](world):
        pass
    world.running_since = time.monotonic()
    follow, which = (
        (dynapoll.follow, ["long"]) if scene == "workflow" else (dynapoll.follow_table, [])
    )
    options = {"timeout": 30, "until": lambda: True, "checkpoint": target(scene, store)}
    with world.settings(scene) as settings:
        runs = [list(map(_write_of, follow(*which, **options, **settings))) for _ in range(2)]
    # Releases up to 0.3.0 scanned in one segment, and their keys are valid in no other.
    assert {total for _, _, total, _ in world.stream.scans} <= {1}
    return world.expected, *runs


def call_for(store, function, *arguments):
    """Django is global, so its store is used in a child, whose database is ``django.db``."""
    if store != "django":
        return function(*arguments)
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload([__name__, "dynapoll.django.command", "django.db.migrations"])
    with ProcessPoolExecutor(1, forks, _set_up_django) as child:
        return child.submit(function, *arguments).result()


def _set_up_django():
    import django
    from django.conf import settings
    from django.core.management import call_command

    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": os.path.abspath("django.db")}
    settings.configure(
        INSTALLED_APPS=["dynapoll.django.checkpoints"], DATABASES={"default": database}
    )
    django.setup()
    call_command("migrate", verbosity=0)


def target(scene, store):
    if store == "django":
        from dynapoll.django import DatabaseCheckpoint

        return DatabaseCheckpoint(scene)
    return {
        "file": f"{scene}-in-file.json",
        "own": OwnStore(f"{scene}-in-own-store.json"),
        "dynamodb": f"dynamodb://checkpoints/{scene}",
    }[store]


def _write_of(event):
    return [int(event.timestamp), int(event.data["revision"])]
