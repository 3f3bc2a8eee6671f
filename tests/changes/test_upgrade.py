"""Opening a SQLite log of version 1."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from dynapoll import SourceError
from dynapoll.changes import open_change_log
from tests.changes.test_log import history
from tests.released import record
from tests.support.servers import process

RELEASED = Path(record.__file__).parent
TASKS = {"roof", "pond"}


@pytest.fixture(autouse=True)
def old_log(isolated):
    shutil.copy(RELEASED / "0.1.0/changes.db", "changes.db")


def layout(path):
    """The file's version, the definitions of its tables, and its trim points."""
    with contextlib.closing(sqlite3.connect(path)) as db:
        [(version,)] = db.execute("PRAGMA user_version")
        tables = {" ".join(sql.split()) for (sql,) in db.execute("SELECT sql FROM sqlite_master")}
        return version, tables, db.execute("SELECT time FROM trim_point").fetchall()


def assert_whole(log):
    changes = [(change["type"], change["taskId"]) for change in history(log)]
    assert changes == [(kind, task_id) for kind, task_id, _ in record.STORY]
    assert set(log.tasks()) == TASKS


@pytest.mark.parametrize("release", record.RELEASES)
def test_opening_gives_an_old_log_the_layout_of_a_new_one(release):
    shutil.copy(RELEASED / release / "changes.db", "changes.db")
    open_change_log("new.db").close()
    with open_change_log("changes.db") as log:
        version, _, trim_points = upgraded = layout("changes.db")
        assert (version, trim_points, upgraded) == (2, [(0,)], layout("new.db"))
        assert_whole(log)


def test_processes_that_open_old_logs_at_once_upgrade_each_once(stack):
    script = """if True:
        import sys
        from dynapoll.changes import open_change_log
        for path in sys.stdin:
            with open_change_log(path.strip()) as log:
                print(len(log.tasks()), flush=True)
    """
    command = [sys.executable, "-c", script]
    openers = [stack.enter_context(process(command, stdin=subprocess.PIPE)) for _ in range(3)]
    for number in range(10):
        path = shutil.copy("changes.db", f"{number}.db")
        for opener in openers:
            print(path, file=opener.stdin, flush=True)
        assert [int(opener.stdout.readline()) for opener in openers] == [len(TASKS)] * 3
        assert layout(path)[2] == [(0,)]


def test_a_read_only_log_is_read_as_it_is(monkeypatch):
    # This is how SQLite opens a file that it may not write. A file's mode wouldn't stop root.
    def read_only(uri, /, **options):
        return connect(uri.replace("mode=rw", "mode=ro"), **options)

    connect, before = sqlite3.connect, Path("changes.db").read_bytes()
    monkeypatch.setattr(sqlite3, "connect", read_only)
    with open_change_log() as log:
        assert_whole(log)
        for write in (lambda: log.record("task.created", "new"), lambda: log.trim(0)):
            with pytest.raises(SourceError, match="readonly"):
                write()
    assert Path("changes.db").read_bytes() == before


def test_an_upgrade_that_fails_is_reported_and_leaves_the_log_as_it_was():
    with contextlib.closing(sqlite3.connect("changes.db")) as db:
        db.execute("CREATE VIEW trim_point AS SELECT 1")
    before = Path("changes.db").read_bytes()
    with pytest.raises(SourceError, match="already exists"):
        open_change_log()
    assert Path("changes.db").read_bytes() == before


def test_an_old_backup_that_is_restored_into_an_open_log_is_read_and_trimmed():
    with open_change_log("live.db") as log:
        log.record("task.created", "lost")
        with (
            contextlib.closing(sqlite3.connect("changes.db")) as backup,
            contextlib.closing(sqlite3.connect("live.db")) as live,
        ):
            backup.backup(live)
        assert_whole(log)
        assert (log.trim(0), set(log.tasks())) == (len(record.STORY), TASKS)
