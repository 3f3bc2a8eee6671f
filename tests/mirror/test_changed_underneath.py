"""A copy that was restored, emptied or pointed at another table never passes for up to date."""

import os
import urllib.request

import pytest

from tests.mirror.conftest import await_line, catch_up, item, mirror
from tests.support.copies import PostgresCopy, SqliteCopy
from tests.support.servers import eventually, free_port


def back_up(copy):
    """Returns a function that restores the backup, in one transaction."""
    tables = ["workflow_events", "dynapoll_mirrors"]
    for name in tables:
        copy.query(f"CREATE TABLE old_{name} AS SELECT * FROM {name}")
    steps = [f"DELETE FROM {name}; INSERT INTO {name} SELECT * FROM old_{name}" for name in tables]
    # The mirror locks its own row first, so this does too, and they can't deadlock.
    return lambda: copy.script(f"BEGIN; {'; '.join(reversed(steps))}; COMMIT")


@pytest.mark.parametrize("is_quiet", [True, False])
def test_a_backup_restored_under_a_mirror_stops_it_and_the_next_run_catches_up(
    table, copy, start, is_quiet
):
    table.fill(1)
    await_line(child := start(copy), "The backfill has finished")
    restore = back_up(copy)
    table.fill(2)
    eventually(lambda: copy.items() == [item(1), item(2)])
    restore()
    if not is_quiet:
        table.fill(3)
    assert (child.wait(10), copy.items()) == (3, [item(1)])
    [line] = child.stderr.read().splitlines()
    assert "a backup was restored" in line
    scans = table.calls["Scan"]
    catch_up(copy)
    assert copy.items() == [item(1), item(2), item(3)][: 3 - is_quiet]
    assert table.calls["Scan"] == scans


def empty(copy):
    copy.query(f"{'TRUNCATE' if copy.is_postgres else 'DELETE FROM'} workflow_events")


def test_a_copy_emptied_between_runs_is_backfilled_again(table, copy):
    table.fill(1, 2)
    catch_up(copy)
    empty(copy)
    table.fill(3)
    catch_up(copy)
    assert copy.items() == [item(1), item(2), item(3)]


def test_a_copy_emptied_under_a_mirror_is_backfilled_again(table, copy, start):
    table.fill(1, 2)
    await_line(child := start(copy, "--metrics", port := free_port()), "The backfill has finished")
    empty(copy)
    eventually(lambda: copy.items() == [item(1), item(2)], timeout=10)
    empty(copy)
    table.fill(3)
    eventually(lambda: copy.items() == [item(1), item(2), item(3)], timeout=10)
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz") as reply:
        assert reply.status == 200
    child.terminate()
    assert (child.wait(), child.stderr.read().count("has been emptied")) == (0, 2)


def test_rows_written_during_a_slow_delete_do_not_hide_it(table, cluster, start):
    table.fill(1, 2)
    await_line(start(copy := PostgresCopy(cluster)), "The backfill has finished")
    with pytest.importorskip("psycopg").connect(copy.target) as user:
        user.execute("DELETE FROM workflow_events")
        table.fill(3)
        eventually(lambda: item(3) in copy.items())
        table.put(item(2, n=1))
        eventually(lambda: copy.query("SELECT 1 FROM pg_locks WHERE NOT granted"))
    eventually(lambda: copy.items() == [item(2, n=1), item(1), item(3)], timeout=10)


def test_an_emptying_that_was_noticed_outlives_the_mirror(table, start):
    table.fill(1, 2)
    await_line(child := start(copy := SqliteCopy("copy.db")), "The backfill has finished")
    copy.script(
        "BEGIN; DELETE FROM workflow_events; INSERT INTO workflow_events VALUES ('wf', 9, '{}', 0);"
        "COMMIT"
    )
    await_line(child, "has been emptied")
    child.kill()
    catch_up(copy)
    assert copy.items() == [item(1), item(2)]


@pytest.mark.parametrize("key", ["wf", "w\0f"])
def test_a_copy_that_the_tables_own_deletions_empty_needs_no_backfill(table, copy, start, key):
    table.put(item(1, workflow_id=key))
    await_line(child := start(copy), "The backfill has finished")
    table.remove(item(1, workflow_id=key))
    eventually(lambda: copy.items() == [])
    table.fill(2)
    eventually(lambda: copy.items() == [item(2)])
    child.terminate()
    assert (child.wait(), child.stderr.read()) == (0, "")


def test_rows_that_a_backfill_removes_are_not_taken_for_an_emptying(table, copy):
    table.fill(1)
    catch_up(copy)
    table.remove(item(1))
    table.skew += 200_000
    assert "emptied" not in catch_up(copy).stderr
    assert copy.items() == []


def test_a_table_of_the_same_name_on_another_local_server_is_refused(serve_table, copy):
    serve_table().fill(1)
    catch_up(copy)
    (other := serve_table()).turn_on()
    other.fill(2)
    for flag in "--no-follow", "--resync", "--verify":
        result = mirror(copy.target, flag)
        assert (result.exit_code, result.stderr.count(" at localhost:")) == (2, 2), result.stderr
    assert copy.items() == [item(1)]


def test_another_spelling_of_the_same_server_is_the_same_table(table, copy):
    table.fill(1)
    catch_up(copy)
    port = os.environ["DYNAPOLL_ENDPOINT_URL"].rpartition(":")[2]
    catch_up(copy, "--endpoint-url", f"http://me:s3cret@localhost:{port}/")
    assert "s3cret" not in str(copy.query("SELECT * FROM dynapoll_mirrors"))


def test_a_copy_of_a_table_on_aws_is_refused_to_a_local_table_with_its_arn(table, copy):
    table.fill(1)
    catch_up(copy)
    [(local,)] = copy.query("SELECT copy_of FROM dynapoll_mirrors")
    copy.query("UPDATE dynapoll_mirrors SET copy_of = ?", local.partition(", at ")[0])
    assert mirror(copy.target, "--no-follow").exit_code == 2
