"""Copies that a release's mirror made, so that a later version can be asked to carry on with them.

``record`` writes them as SQL dumps. The tests load a dump, and rebuild the same simulated table and
stream with ``World``. So never change a scene that a release has recorded: add another.
"""

import contextlib
import os
import sqlite3
import subprocess
import tempfile
import time
from decimal import Decimal
from pathlib import Path

from tests.support.copies import PostgresCopy, SqliteCopy
from tests.support.postgres import find_postgres, postgres
from tests.support.servers import DYNAPOLL, eventually, process
from tests.support.stream import HOUR, Simulator
from tests.support.stream_hosts import lock, on_loopback

SCENES = ["finished", "backfilling"]
ITEMS, PAGE = 40, 5
# The scene "backfilling" stops when this many pages of the scan are in the copy.
PAGES_COPIED = 4


class World:
    """A table of old items. Its clock stands still while it is written to, and runs when served."""

    def __init__(self):
        self._time, self._served_since = 1_800_000_000, None
        self.table, self.items = Simulator(self._now, shards=2), {}
        self.table.scan_size = PAGE
        self.put(range(ITEMS))
        self._time += HOUR

    def put(self, keys, revision=0):
        for key in keys:
            fields = {"revision": revision, "price": Decimal("0.1"), "note": "Zoë's"}
            self.items[key] = {"workflow_id": "wf", "timestamp": key, **fields}
            self.table.put(self.items[key])

    def change(self, revision):
        """A minute later, two items change, one is deleted and one is added."""
        self._time += 60
        self.put([revision, 20 + revision, ITEMS + revision], revision)
        self.table.remove(self.items.pop(10 + revision))
        self._time += 60

    @contextlib.contextmanager
    def served(self, before_reply=lambda: None):
        """Gives the flags with which a mirror reads this table."""
        self._served_since = time.monotonic()
        with on_loopback(self.table, before_reply) as url:
            yield ["--endpoint-url", url, "--table", self.table.name, "--interval", "0.05"]
        self._served_since = None

    def _now(self):
        return self._time + (time.monotonic() - self._served_since if self._served_since else 0)


def _finished(copy):
    """The backfill has ended, and the position is past some records of the stream."""
    world = World()
    with world.served() as flags:
        command = [*DYNAPOLL, "mirror", copy.target, "--no-follow", *flags]
        subprocess.run(command, check=True)
        with lock:
            world.change(1)
        subprocess.run(command, check=True)


def _backfilling(copy):
    world = World()

    def fail_later_scans():
        if world.table.calls["Scan"] == PAGES_COPIED:
            world.table.failures["Scan"] = ["InternalServerError"] * 10_000

    with (
        world.served(fail_later_scans) as flags,
        # At this rate the scan has one segment, so its first pages are known.
        process([*DYNAPOLL, "mirror", copy.target, "--scan-rate", 375, *flags]) as child,
    ):
        eventually(lambda: len(copy.items() or ()) == PAGES_COPIED * PAGE)
        child.terminate()
        assert child.wait() == 0


def _dump(copy):
    if not copy.is_postgres:
        with contextlib.closing(sqlite3.connect(copy.target)) as database:
            return "\n".join(database.iterdump()) + "\n"
    command = [find_postgres() / "pg_dump", "--inserts", "--no-owner", copy.target]
    lines = subprocess.check_output(command, encoding="utf-8").splitlines()
    # Only psql understands the lines that start with a backslash.
    return "".join(f"{line}\n" for line in lines if line and not line.startswith(("--", "\\")))


def sample_name(scene, copy):
    return f"copy-{scene}-{'postgres' if copy.is_postgres else 'sqlite'}.sql"


def record(folder):
    """Writes a dump of each scene, in each database. The environment needs fake credentials."""
    with tempfile.TemporaryDirectory() as scratch, postgres() as cluster:
        for scene, play in zip(SCENES, [_finished, _backfilling], strict=True):
            for copy in SqliteCopy(os.path.join(scratch, scene)), PostgresCopy(cluster):
                play(copy)
                Path(folder, sample_name(scene, copy)).write_text(_dump(copy), "utf-8")
