"""``--exclude``, which keeps attributes out of everything that a mirror writes."""

import contextlib
import logging
import sqlite3
from pathlib import Path

import pytest

from dynapoll.mirror.exclusions import strip
from tests.mirror.conftest import await_line, catch_up, item, mirror
from tests.support.copies import SqliteCopy, in_order
from tests.support.servers import eventually

PRIVATE = "private-7f3a"


def on_disk(copy, text):
    """Whether the text is in any of the database's files, including its write-ahead log."""
    if copy.is_postgres:
        copy.query("CHECKPOINT")
        [(home, number, log)] = copy.query(
            "SELECT current_setting('data_directory'), oid, pg_walfile_name(pg_current_wal_lsn()) "
            "FROM pg_database WHERE datname = current_database()"
        )
        files = [*Path(home, "base", str(number)).iterdir(), Path(home, "pg_wal", log)]
    else:
        files = Path(copy.target).parent.iterdir()
    return any(text.encode() in file.read_bytes() for file in files if file.is_file())


@pytest.mark.parametrize(
    ("path", "before", "after"),
    [
        ("a", {"a": None, "A": 1, "b": {"a": 1}}, {"A": 1, "b": {"a": 1}}),
        ("a.b", {"a": {"b": 1, "c": 2}, "a.b": 3, "b": 4}, {"a": {"c": 2}, "b": 4}),
        ("a.b", {"a": [{"b": 1}, 2, [{"b": 3}], {"b": 4}]}, {"a": [{}, 2, [{}], {}]}),
        ("a.b.c", {"a.b": {"c": 1}, "a": {"b.c": 2, "b": {"c": 3}}}, {"a.b": {}, "a": {"b": {}}}),
    ],
)
def test_a_path_removes_everything_that_it_could_mean(path, before, after):
    assert (strip(before, [path, "absent"]), before) == ([path], after)


@pytest.mark.parametrize("value", ["b", {"b"}, ["b"], 1, None, {}])
def test_a_path_that_leads_nowhere_changes_nothing(value):
    assert (strip(found := {"a": value}, ["a.b"]), found) == ([], {"a": value})


def test_an_excluded_value_is_in_no_file_log_or_error(table, copy, start, caplog):
    def fill(*keys):
        table.fill(*keys, email=PRIVATE, cards=[{"number": PRIVATE, "kind": "public-7f3a"}])

    def rows(*keys):
        return in_order(item(key, cards=[{"kind": "public-7f3a"}]) for key in keys)

    fill(1, 2)
    child = start(copy, "--exclude", "email", "--exclude", "cards.number", "--exclude", "Phone")
    await_line(child, "The backfill has finished")
    assert "has 'Phone' to exclude" in child.stderr.readline()
    fill(3), table.remove(item(2))
    eventually(lambda: copy.items() == rows(1, 3))
    child.kill()  # This leaves SQLite's log in place.
    assert child.stderr.read() == ""
    assert (on_disk(copy, "public-7f3a"), on_disk(copy, PRIVATE)) == (True, False)

    # The stored list applies when the flag is left off.
    caplog.set_level(logging.DEBUG, "dynapoll")
    fill(4)
    results = [mirror(copy.target, flag) for flag in ("--no-follow", "--resync", "--verify")]
    assert copy.items() == rows(1, 3, 4)
    copy.query("DELETE FROM workflow_events")
    results.append(catch_up(copy))
    copy.query("DELETE FROM workflow_events WHERE sort_key > 1")
    copy.query("CREATE UNIQUE INDEX one_row ON workflow_events (partition_key)")
    results += [mirror(copy.target, flag) for flag in ("--verify", "--resync")]
    assert [result.exit_code for result in results] == [0, 0, 0, 0, 1, 3]
    assert PRIVATE not in "".join(result.output for result in results) + caplog.text
    assert not on_disk(copy, PRIVATE)
    with pytest.raises(copy.errors, match="email"):
        copy.query("SELECT email FROM workflow_events_view")


def test_another_list_needs_resync_and_no_list_needs_a_new_copy(table, copy):
    table.fill(1, a=1, b=2)
    catch_up(copy, "--exclude", "a")
    catch_up(copy, "--exclude", "a", "--exclude", "a")
    for flag in "--no-follow", "--verify":
        result = mirror(copy.target, flag, "--exclude", "a", "--exclude", "b")
        assert (result.exit_code, "excludes 'a'. Leave" in result.stderr) == (2, True)
    assert copy.items() == [item(1, b=2)]
    result = catch_up(copy, "--resync", "--exclude", "b")
    assert ("VACUUM FULL" in result.stderr) == copy.is_postgres
    assert "VACUUM" not in catch_up(copy).stderr
    assert copy.query("SELECT a, b FROM workflow_events_view") == [(1, None)]
    copy.query("DROP TABLE workflow_events" + " CASCADE" * copy.is_postgres)
    catch_up(copy)
    assert copy.items() == [item(1, a=1, b=2)]


def test_a_longer_list_erases_old_values_from_sqlite_even_if_interrupted(table, stack):
    table.fill(*range(50), email=PRIVATE * 500)
    catch_up(copy := SqliteCopy("copy.db"))
    # While another program has the file open, SQLite doesn't remove its log.
    other = stack.enter_context(contextlib.closing(sqlite3.connect("copy.db")))
    other.execute("PRAGMA secure_delete = OFF")
    with other:
        other.execute("DELETE FROM workflow_events WHERE sort_key > 5")
    table.failures["Scan"] = ["AccessDeniedException"]
    assert mirror("copy.db", "--resync", "--exclude", "email").exit_code == 3
    assert on_disk(copy, PRIVATE)
    catch_up(copy)
    assert not on_disk(copy, PRIVATE)
    assert copy.items() == in_order(map(item, range(50)))


def test_it_says_so_if_a_query_keeps_old_values_in_sqlite(table, stack, monkeypatch):
    monkeypatch.setattr("dynapoll.mirror.sqlite._BUSY_TIMEOUT", 0.1)
    table.fill(1, email=PRIVATE)
    catch_up(copy := SqliteCopy("copy.db"))
    reader = stack.enter_context(contextlib.closing(sqlite3.connect("copy.db")))
    reader.execute("BEGIN")
    reader.execute("SELECT * FROM workflow_events").fetchall()
    assert "wal_checkpoint(TRUNCATE)" in catch_up(copy, "--resync", "--exclude", "email").stderr
    reader.rollback()
    reader.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert not on_disk(copy, PRIVATE)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("workflow_id", "is a key"),
        ("timestamp", "is a key"),
        ("", "needs an attribute's name"),
        (" email", "no space around it"),
        ("email,phone", "repeat the flag"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(table, path, words):
    result = mirror("copy.db", "--no-follow", "--exclude", path)
    assert (result.exit_code, words in result.stderr) == (2, True)
    assert not Path("copy.db").exists()
