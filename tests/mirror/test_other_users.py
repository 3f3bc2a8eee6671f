"""A mirror shows nothing to the machine's other users, and harms no other client of a database."""

import os
import stat
from pathlib import Path

import pytest

from tests.conftest import need
from tests.mirror.conftest import await_line, catch_up, item, mirror
from tests.support.copies import PostgresCopy, SqliteCopy
from tests.support.postgres import find_pgbouncer, pgbouncer
from tests.support.servers import DYNAPOLL, process

# What a session can leave behind for the next client that is given its connection.
LEFT_BEHIND = """SELECT name FROM pg_settings
    WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding')
    UNION ALL SELECT statement FROM pg_prepared_statements
    UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory'
    AND pid = pg_backend_pid()"""


def modes():
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in Path().glob("copy.db*")}


def test_a_new_copy_and_the_files_beside_it_are_private(table, start, stack):
    stack.callback(os.umask, os.umask(0o022))
    await_line(start(SqliteCopy("copy.db")), "The backfill has finished")
    endings = "", "-wal", "-shm", "-workflow_events.lock"
    assert modes() == {f"copy.db{ending}": 0o600 for ending in endings}


def test_a_file_that_exists_keeps_its_mode(table):
    Path("copy.db").touch()
    Path("copy.db").chmod(0o640)
    catch_up(SqliteCopy("copy.db"))
    assert modes()["copy.db"] == 0o640


def test_a_database_that_was_made_read_only_is_not_written_to(table, cluster):
    table.fill(1)
    catch_up(copy := PostgresCopy(cluster))
    name = copy.target.rpartition("/")[2]
    copy.query(f'ALTER DATABASE "{name}" SET default_transaction_read_only = on')
    assert mirror(copy.target, "--verify").exit_code == 0
    table.fill(2)
    result = mirror(copy.target, "--no-follow")
    assert (result.exit_code, "read-only" in result.stderr, copy.items()) == (3, True, [item(1)])


@pytest.fixture
def pooled(cluster, stack):
    """Returns a new copy, whose address goes through PgBouncer."""
    need(find_pgbouncer(), "PgBouncer")

    def pooled(**settings):
        copy = PostgresCopy(cluster)
        copy.direct, copy.target = copy.target, stack.enter_context(pgbouncer(copy, **settings))
        return copy

    return pooled


def test_verify_leaves_nothing_on_a_connection_that_other_clients_share(table, pooled, stack):
    copy = pooled(pool_mode="transaction", default_pool_size=1)
    table.fill(*range(10))
    with process([*DYNAPOLL, "mirror", copy.direct]) as child:
        await_line(child, "The backfill has finished")
        [lock] = copy.query(
            "SELECT classid::int, objid::int FROM pg_locks JOIN pg_database d ON d.oid = database "
            "WHERE locktype = 'advisory' AND datname = current_database()"
        )
    # A mirror seems to be running and caught up. So each fault is read again at once, with one
    # statement, which a driver would then prepare.
    holder = stack.enter_context(pytest.importorskip("psycopg").connect(copy.direct))
    holder.execute("SELECT pg_advisory_lock(%s, %s)", lock)
    copy.query("UPDATE dynapoll_mirrors SET complete_through = complete_through + 3600")
    copy.query("UPDATE workflow_events SET item = '{}'")
    result = mirror(copy.target, "--verify")
    assert (result.exit_code, "10 different" in result.stderr) == (1, True)
    assert copy.query(LEFT_BEHIND) == []
    copy.query("CREATE TABLE mine (a int)")


def test_verify_reads_only_in_read_only_transactions(table, cluster):
    table.fill(1)
    catch_up(copy := PostgresCopy(cluster))
    copy.query(
        """CREATE USER checker; GRANT SELECT ON ALL TABLES IN SCHEMA public TO checker;
        ALTER TABLE workflow_events ENABLE ROW LEVEL SECURITY;
        ALTER TABLE dynapoll_mirrors ENABLE ROW LEVEL SECURITY;
        CREATE POLICY p ON workflow_events USING (current_setting('transaction_read_only')::bool);
        CREATE POLICY p ON dynapoll_mirrors USING (current_setting('transaction_read_only')::bool)
        """
    )
    assert mirror(copy.target.replace("//postgres:", "//checker:"), "--verify").exit_code == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"pool_mode": "transaction"},
        {"pool_mode": "transaction", "default_pool_size": 1},
        {"pool_mode": "transaction", "server_round_robin": 1},
        {"pool_mode": "statement"},
    ],
    ids=str,
)
def test_the_mirror_refuses_a_pooler_that_shares_its_connection(table, pooled, settings):
    copy = pooled(**settings)
    if "server_round_robin" in settings:
        connect = pytest.importorskip("psycopg").connect
        with connect(copy.target) as first, connect(copy.target) as second:
            first.execute("SELECT 1"), second.execute("SELECT 1")
    result = mirror(copy.target, "--no-follow")
    assert (result.exit_code, "in session mode" in result.stderr) == (2, True), result.stderr
    assert (copy.items(), copy.query(LEFT_BEHIND)) == (None, [])


@pytest.mark.parametrize(
    "settings", [{}, {"default_pool_size": 1}, {"max_client_conn": 1}], ids=str
)
def test_the_mirror_works_through_a_pooler_in_session_mode(table, pooled, settings):
    table.fill(1)
    catch_up(copy := pooled(pool_mode="session", **settings))
    copy.target = copy.direct
    assert copy.items() == [item(1)]
