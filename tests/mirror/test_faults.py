"""What can go wrong around a running mirror: locks, time limits, indexes and full disks."""

import contextlib
import random
import re
import sqlite3
import string
import urllib.request
from pathlib import Path

import pytest

from tests.mirror.conftest import await_line, catch_up, item, mirror
from tests.mirror.test_other_users import pooled  # noqa: F401
from tests.released import copies as released
from tests.support.copies import PostgresCopy, SqliteCopy, in_order
from tests.support.postgres import postgres
from tests.support.servers import eventually, free_port
from tests.support.stream import HOUR


def metric(port, name):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        [value] = re.findall(rf"^dynapoll_{name}\b.* (\S+)$", reply.read().decode(), re.MULTILINE)
    return float(value)


def configure(copy, setting):
    copy.query(f'ALTER DATABASE "{copy.target.rpartition("/")[2]}" SET {setting}')


def record_statements(copy, event, value):
    """Has each such statement on the copy put ``value`` in the table ``seen``."""
    changed = f"{'OLD' if event == 'DELETE' else 'NEW'} TABLE AS changed"
    copy.script(
        f"""CREATE TABLE seen (value text);
        CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN INSERT INTO seen SELECT {value}; RETURN NULL; END $$;
        CREATE TRIGGER see AFTER {event} ON workflow_events REFERENCING {changed}
        EXECUTE FUNCTION see()"""
    )
    return lambda: [value for (value,) in copy.query("SELECT value FROM seen")]


def test_a_lock_that_blocks_the_mirror_is_named_and_outwaited(table, cluster, start):
    table.fill(1, 2)
    child = start(copy := PostgresCopy(cluster), "--metrics", port := free_port())
    await_line(child, "The backfill has finished")
    with pytest.importorskip("psycopg").connect(copy.target, application_name="my job") as user:
        user.execute("DELETE FROM workflow_events WHERE sort_key = 2")
        table.put(item(2, n=1))
        line = child.stderr.readline()
        assert f"a lock of PostgreSQL's process {user.info.backend_pid}, postgres, my" in line
        assert metric(port, "behind_seconds") >= 4
        user.rollback()
    eventually(lambda: copy.items() == [item(2, n=1), item(1)])


def test_the_server_is_told_how_soon_to_give_up_on_a_vanished_mirror(table, cluster):
    catch_up(copy := PostgresCopy(cluster))
    seen = record_statements(copy, "INSERT", "current_setting('tcp_user_timeout')")
    table.fill(1)
    catch_up(copy)
    assert set(seen()) == {"60000"}


def test_stale_rows_are_removed_in_bounded_steps(table, cluster):
    table.fill(1)
    catch_up(copy := PostgresCopy(cluster))
    copy.query(
        "INSERT INTO workflow_events SELECT 'old', n, jsonb_build_object('a', repeat('a', 900)), "
        "0, int4send(n) FROM generate_series(1, 6000) AS n"
    )
    seen = record_statements(copy, "DELETE", "count(*) FROM changed")
    catch_up(copy, "--resync")
    steps = list(map(int, seen()))
    assert (sum(steps), copy.items()) == (6000, [item(1)])
    assert max(steps) < 2500


def test_verify_outlasts_an_idle_session_timeout(table, cluster):
    table.fill(1)
    catch_up(copy := PostgresCopy(cluster))
    configure(copy, "idle_session_timeout = 300")
    others = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'dynapoll mirror'"
    table.fill(2)
    answer = table.answer

    def answer_once_it_is_cut_off(operation, body):
        if operation == "Scan":
            eventually(lambda: not cluster.query(others))
        return answer(operation, body)

    table.answer = answer_once_it_is_cut_off
    result = mirror(copy.target, "--verify")
    assert (result.exit_code, result.stdout) == (1, "missing\twf\t2\n"), result.stderr


def test_verify_refuses_a_read_replica(table, cluster):
    with postgres() as replica:
        catch_up(copy := PostgresCopy(replica))
        replica.become_replica()
        table.fill(1)
        result = mirror(copy.target, "--verify")
    assert (result.exit_code, result.stdout, "is a read replica" in result.stderr) == (2, "", True)


def test_verify_does_not_blame_the_copy_for_a_full_temporary_folder(table, copy, monkeypatch):
    table.fill(*range(200))
    catch_up(copy)
    connect = sqlite3.connect

    def with_little_room(path, *arguments, **options):
        db = connect(path, *arguments, **options)
        if path == "":
            db.execute("PRAGMA max_page_count = 3")
        return db

    monkeypatch.setattr(sqlite3, "connect", with_little_room)
    result = mirror(copy.target, "--verify")
    assert result.exit_code == 3
    assert "temporary file: database or disk is full. The copy isn't at fault" in result.stderr


@pytest.mark.parametrize("is_first_copy", [False, True])
def test_a_row_that_a_unique_index_refuses_is_named(table, copy, is_first_copy):
    if not is_first_copy:
        table.fill(0)
    catch_up(copy)
    copy.query("CREATE UNIQUE INDEX one_email ON workflow_events ((item ->> 'email'))")
    table.put(item(1, email="private"))
    table.put(item(2, email="private"))
    table.put(item(3, email="other"))
    if is_first_copy:
        table.skew += HOUR
    result = mirror(copy.target, "--no-follow")
    error = result.stderr.splitlines()[-1]
    assert result.exit_code == 3
    assert re.search("refused the row of 'wf', [12]: .*one_email.* for a moment", error), error
    assert "private" not in result.output
    copy.query("DROP INDEX one_email")
    catch_up(copy)
    assert len(copy.items()) == 4 - is_first_copy


def test_the_log_shrinks_after_a_long_query(table, start):
    table.fill(1)
    await_line(start(copy := SqliteCopy("copy.db")), "The backfill has finished")
    with contextlib.closing(sqlite3.connect(copy.target)) as reader:
        reader.executescript("BEGIN; SELECT * FROM workflow_events")
        table.fill(*range(2, 26), text="a" * 300_000)
        eventually(lambda: copy.query("SELECT count(*) FROM workflow_events") == [(25,)])
        assert Path("copy.db-wal").stat().st_size > 6 * 2**20
    eventually(lambda: Path("copy.db-wal").stat().st_size <= 4 * 2**20)


def test_sqlite_is_given_only_its_path_by_position(table, monkeypatch):
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda path, **options: connect(path, **options))
    catch_up(SqliteCopy("copy.db"))
    assert mirror("copy.db", "--verify").exit_code == 0


def test_an_old_sqlite_is_refused(table, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    result = mirror("copy.db", "--no-follow")
    assert (result.exit_code, "needs SQLite 3.35" in result.stderr) == (2, True)
    assert not Path("copy.db").exists()


def test_a_copy_can_be_kept_in_a_schema_through_a_pooler(table, pooled):  # noqa: F811
    copy, into = pooled(pool_mode="session"), ("--into", "My Data.orders")
    copy.query('CREATE SCHEMA "My Data"')
    table.fill(1)
    catch_up(copy, *into)
    assert mirror(copy.target, "--verify", *into).exit_code == 0
    assert copy.query('SELECT workflow_id FROM "My Data".orders_view') == [("wf",)]
    made = "SELECT table_name FROM information_schema.tables WHERE table_schema = 'public'"
    assert copy.query(made) == []


def test_a_schema_that_does_not_exist_is_named(table, cluster):
    result = mirror(PostgresCopy(cluster).target, "--no-follow", "--into", "absent.orders")
    assert (result.exit_code, 'schema "absent" does not exist' in result.stderr) == (3, True)


def assert_ranges_use_one_index(copy):
    row = "'{}', 1, int4send(n)" if copy.is_postgres else "'{}', 1"
    copy.query(
        "WITH RECURSIVE numbers (n) AS (SELECT 1000 UNION SELECT n + 1 FROM numbers WHERE n < 6000)"
        f" INSERT INTO workflow_events SELECT 'wf' || (n / 2000), n, {row} FROM numbers"
    )
    copy.query("ANALYZE")
    for name, partition, sort in [
        ("workflow_events", "partition_key", "sort_key"),
        ("workflow_events_view", "workflow_id", '"timestamp"'),
    ]:
        query = f"SELECT * FROM {name} WHERE {partition} = 'wf1' AND {sort} BETWEEN 1990 AND 2010"
        if copy.is_postgres:
            plan = str(copy.query(f"EXPLAIN {query}"))
            assert re.search("Index Cond: [^,]*partition_key =[^,]*sort_key >=", plan), plan
        else:
            plan = str(copy.query(f"EXPLAIN QUERY PLAN {query}"))
            assert "(partition_key=? AND sort_key>? AND sort_key<?)" in plan, plan


def test_a_range_of_sort_keys_is_an_index_scan(table, copy):
    table.fill(1)
    catch_up(copy)
    assert_ranges_use_one_index(copy)


def random_text(length):
    """PostgreSQL would compress anything more regular."""
    return "".join(random.Random(length).choices(string.ascii_letters + string.digits, k=length))


def methods(copy):
    query = "SELECT indexdef FROM pg_indexes WHERE tablename = 'workflow_events'"
    return sorted(text.partition(" USING ")[2] for (text,) in copy.query(query))


@pytest.mark.parametrize("is_first_copy", [False, True])
def test_the_longest_keys_still_work(serve_table, cluster, is_first_copy):
    table, copy = serve_table(keys=(("pk", "S"), ("sk", "S"))), PostgresCopy(cluster)
    table.put(short := {"pk": "a", "sk": "b"})
    if not is_first_copy:
        catch_up(copy)
    table.put(long := {"pk": random_text(2048), "sk": random_text(1024)})
    table.skew += HOUR * is_first_copy
    catch_up(copy)
    assert copy.items() == in_order([short, long])
    assert methods(copy) == ["btree (key_hash)", "spgist (partition_key)", "spgist (sort_key)"]


def test_a_released_copy_gains_the_index_and_still_takes_the_longest_keys(cluster):
    copy, world = PostgresCopy(cluster), released.World()
    sample = Path(released.__file__).with_name("0.3.0") / released.sample_name("finished", copy)
    copy.script(sample.read_text("utf-8"))
    before = methods(copy)
    world.change(1)
    with world.served() as flags:
        catch_up(copy, *flags)
        copy.query("DROP INDEX workflow_events_sort_key_idx")  # It would serve the range too.
        assert_ranges_use_one_index(copy)
        # Each NUL is stored as three bytes.
        world.table.put(item(1, workflow_id=(key := "\0".join(random_text(1024)))))
        catch_up(copy, *flags)
    query = "SELECT count(*) FROM workflow_events WHERE partition_key = ?"
    assert copy.query(query, key.replace("\0", "\ufffd")) == [(1,)]
    assert methods(copy) == before


def test_a_time_limit_does_not_stop_the_change_of_indexes(serve_table, cluster):
    table, copy = serve_table(keys=(("pk", "S"), ("sk", "S"))), PostgresCopy(cluster)
    catch_up(copy)
    copy.script(
        """CREATE FUNCTION dawdle() RETURNS event_trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM pg_sleep(1.1); END $$;
        CREATE EVENT TRIGGER dawdle ON ddl_command_end WHEN TAG IN ('DROP INDEX')
        EXECUTE FUNCTION dawdle()"""
    )
    configure(copy, "statement_timeout = 1000")
    table.put(long := {"pk": random_text(2048), "sk": random_text(1024)})
    catch_up(copy)
    assert copy.items() == [long]


def test_a_standbys_metrics_say_so_until_it_takes_over(table, start):
    await_line(first := start(copy := SqliteCopy("copy.db")), "Copying")
    await_line(start(copy, "--metrics", port := free_port()), "Waiting")
    assert metric(port, "standing_by") == 1
    first.terminate()
    eventually(lambda: metric(port, "standing_by") == 0)
    assert metric(port, "running") == 1


# The first copy goes into PostgreSQL by COPY, where it can.


def fill_in_the_past(table, *items):
    for one in items:
        table.put(one)
    table.skew += HOUR


def test_a_first_copy_goes_by_copy_and_is_exact(table, cluster):
    catch_up(copy := PostgresCopy(cluster))
    seen = record_statements(copy, "INSERT", "split_part(current_query(), ' ', 1)")
    texts = ["a\tb\r\n", "\\.", "\\N", "\\u0000", '"é', "a\0b"]
    fill_in_the_past(table, *(item(10**37 + 1, workflow_id=text, text=text) for text in texts))
    catch_up(copy)
    assert set(seen()) == {"COPY"}
    assert len(copy.items()) == len(texts)
    assert mirror(copy.target, "--verify").exit_code == 0


def test_a_row_that_is_there_already_does_not_stop_a_first_copy(table, cluster):
    table.fill(1)
    catch_up(copy := PostgresCopy(cluster))
    copy.script("CREATE TABLE old AS SELECT * FROM workflow_events; TRUNCATE workflow_events")
    fill_in_the_past(table, item(1, n=1), item(2))
    answer = table.answer

    def put_the_old_row_back(operation, body):
        if operation == "Scan":
            copy.query("INSERT INTO workflow_events SELECT * FROM old ON CONFLICT DO NOTHING")
        return answer(operation, body)

    table.answer = put_the_old_row_back
    catch_up(copy)
    assert copy.items() == [item(1, n=1), item(2)]


def test_row_level_security_does_not_stop_a_first_copy(table, cluster):
    copy = PostgresCopy(cluster)
    copy.query("CREATE USER copier; GRANT CREATE ON SCHEMA public TO copier")
    copy.target = copy.target.replace("//postgres:", "//copier:")
    catch_up(copy)
    copy.query(
        """ALTER TABLE workflow_events ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        CREATE POLICY p ON workflow_events USING (true)"""
    )
    fill_in_the_past(table, item(1))
    catch_up(copy)
    assert copy.items() == [item(1)]
