"""Files that hold users' items are private when they are new, and keep their mode afterwards."""

import os
from pathlib import Path

import pytest

from dynapoll import follow
from dynapoll.changes import open_change_log


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes():
    return {path.name: path.stat().st_mode & 0o777 for path in Path().iterdir()}


def catch_up(memory, stamp):
    memory.put(stamp)
    events = follow("wf", 10, checkpoint="place", until=lambda: True)
    assert [event.timestamp for event in events] == [stamp]


@pytest.mark.parametrize("after_a_crash", [False, True])
def test_a_new_checkpoint_and_its_lock_are_private(memory, after_a_crash):
    if after_a_crash:
        Path("place.tmp").write_text("{")
    catch_up(memory, 1)
    assert modes() == {"place": 0o600, "place.lock": 0o600}


def test_a_rewritten_checkpoint_keeps_its_mode_and_its_owner(memory):
    catch_up(memory, 1)
    owner = (1234, 5678) if os.getuid() == 0 else (os.getuid(), os.getgroups()[-1])
    os.chown("place", *owner)
    os.chmod("place", 0o640)
    os.chmod("place.lock", 0o660)
    with open("place", "a") as file:
        file.write("{")  # A line that was cut short makes the next save rewrite the file.
    inode = os.stat("place").st_ino
    catch_up(memory, 2)
    assert os.stat("place").st_ino != inode
    assert modes() == {"place": 0o640, "place.lock": 0o660}
    assert (os.stat("place").st_uid, os.stat("place").st_gid) == owner


@pytest.mark.parametrize("through_a_link", [False, True])
def test_a_new_change_log_and_the_files_beside_it_are_private(through_a_link):
    if through_a_link:
        Path("link").symlink_to("log.db")
    with open_change_log("link" if through_a_link else "log.db") as log:
        log.record("task.created", "a")
        assert {"log.db", "log.db-wal", "log.db-shm"} <= set(modes())
        assert set(modes().values()) == {0o600}


def test_an_existing_change_log_keeps_its_mode():
    open_change_log("log.db").close()
    os.chmod("log.db", 0o664)
    with open_change_log("log.db") as log:
        log.record("task.created", "a")
        assert modes() == {"log.db": 0o664, "log.db-wal": 0o664, "log.db-shm": 0o664}
