import contextlib
import itertools
import json
import signal
import threading
from pathlib import Path

import pytest

from dynapoll._util.files import FileLock
from tests.mirror.conftest import await_line, catch_up, item, mirror
from tests.support.copies import PostgresCopy, SqliteCopy
from tests.support.servers import eventually


def verify(copy, *flags):
    return mirror(copy.target, "--verify", *flags)


def plant_faults(copy):
    copy.query("DELETE FROM workflow_events WHERE sort_key = 1")
    copy.query(
        """UPDATE workflow_events SET item = '{"timestamp": 2, "workflow_id": "wf", "n": true}'
        WHERE sort_key = 2"""
    )
    # The same item in another spelling is no fault.
    copy.query(
        """UPDATE workflow_events SET item = '{"n": 1.00, "workflow_id":"wf",  "timestamp": 3}'
        WHERE sort_key = 3"""
    )
    key_hash = ", 'x'" * copy.is_postgres
    copy.query(f"INSERT INTO workflow_events VALUES (?, NULL, '1', 0{key_hash})", "\x1b[2J")
    return ["different\twf\t2", "extra\t\\x1b[2J", "missing\twf\t1"]


def test_with_no_mirror_running_it_compares_at_once_and_says_how_old_the_copy_is(table, copy):
    table.fill(1, 2, 3, n=1)
    catch_up(copy)
    faults = plant_faults(copy)
    copy.query("UPDATE dynapoll_mirrors SET complete_through = complete_through - 7200")
    before = copy.items(), copy.query("SELECT * FROM dynapoll_mirrors")
    result = verify(copy)
    assert (result.exit_code, sorted(result.stdout.splitlines())) == (1, faults)
    assert result.stderr.splitlines() == [
        "The copy differs from the table: 1 missing, 1 extra, 1 different. The table has 3 items.",
        "No mirror is running, and the copy is 2.0 h old.",
    ]
    assert (copy.items(), copy.query("SELECT * FROM dynapoll_mirrors")) == before
    assert not table.calls["GetItem"]


@pytest.fixture
def writers(table, stack):
    """A thread that keeps making, changing and deleting the items from 10 to 39."""
    done = threading.Event()

    def write():
        for number in itertools.count():
            key = 10 + number % 30
            table.remove(item(key)) if number % 7 < 3 else table.put(item(key, n=number))
            if done.wait(0.005):
                return

    (thread := threading.Thread(target=write)).start()
    stack.callback(thread.join)
    stack.callback(done.set)


def test_it_finds_faults_and_nothing_else_while_writers_run(table, copy, start, writers):
    table.fill(1, 2, 3, n=1)
    table.lag = 0.3
    await_line(start(copy, "--stream-delay", "0.5"), "The backfill has finished")
    faults = plant_faults(copy)
    result = verify(copy)
    assert (result.exit_code, sorted(result.stdout.splitlines())) == (1, faults)
    assert "Unsettled: " in result.stderr
    assert "--resync" in result.stderr


def test_a_write_that_the_mirror_has_yet_to_read_is_waited_for(table, start):
    copy = SqliteCopy("copy.db")
    table.fill(1, 2)
    await_line(start(copy, "--stream-delay", "1"), "The backfill has finished")
    table.lag = 1
    table.remove(item(1)), table.fill(2, 3, n=1)
    result = verify(copy)
    assert (result.exit_code, result.output) == (
        0,
        "The copy agrees with the table. The table has 2 items.\n",
    )


def test_a_mirror_that_is_backfilling_or_frozen_gives_3(table, copy, start):
    table.fill(1)
    table.failures["Scan"] = ["InternalServerError"] * 10_000
    await_line(child := start(copy, "--max-backoff", "0.1"), "Trying again")
    result = verify(copy)
    assert (result.exit_code, "is backfilling" in result.stderr) == (3, True)
    table.failures.clear()
    await_line(child, "The backfill has finished")
    child.send_signal(signal.SIGSTOP)
    table.fill(2)
    result = verify(copy, "--timeout", "0.3")
    assert (result.exit_code, "hasn't caught up within 0.3 s" in result.stderr) == (3, True)


def test_a_mirror_that_cannot_read_the_stream_does_not_pass_for_caught_up(table, start):
    await_line(child := start(copy := SqliteCopy("copy.db")), "The backfill has finished")
    table.failures["GetRecords"] = ["InternalServerError"] * 10_000
    await_line(child, "Trying again")
    table.fill(1)
    result = verify(copy, "--timeout", "2")
    assert (result.exit_code, "hasn't caught up" in result.stderr) == (3, True)


@pytest.fixture
def scripted(table):
    """A copy of one item whose mirror seems to be running, and always to have caught up."""
    table.fill(1, n="right")
    catch_up(copy := SqliteCopy("copy.db"))
    copy.query("UPDATE dynapoll_mirrors SET complete_through = complete_through + 3600")
    with contextlib.closing(FileLock(Path("copy.db-workflow_events"), wait=False)):
        yield copy


@pytest.mark.parametrize(
    ("during", "becomes", "status", "last_words"),
    [
        ("GetItem", "right", 0, "The copy agrees"),
        ("GetItem", "newer", 0, "Unsettled: 1"),
        ("Scan", "wrong", 1, "To mend it"),
    ],
)
def test_a_row_that_changes_before_a_second_look(
    table, scripted, monkeypatch, during, becomes, status, last_words
):
    def set_row(n):
        scripted.query("UPDATE workflow_events SET item = ?", json.dumps(item(1, n=n)))

    def answer(operation, body, answer=table.answer):
        if operation == during:
            set_row(becomes)
        return answer(operation, body)

    set_row("older")
    monkeypatch.setattr(table, "answer", answer)
    result = verify(scripted)
    assert (result.exit_code, last_words in result.stderr.splitlines()[-1]) == (status, True)


@pytest.mark.parametrize(("key", "finding"), [("'1'", "extra\twf\t1"), ("'x'", "extra\twf\tx")])
def test_a_row_added_by_hand_is_extra_even_if_it_repeats_an_item(scripted, key, finding):
    scripted.query(f"INSERT INTO workflow_events SELECT 'wf', {key}, item, 0 FROM workflow_events")
    assert verify(scripted).stdout.splitlines() == [finding]


def test_a_row_spoilt_by_hand_is_found_among_several_pages(table, copy):
    table.fill(1, 2, 3)
    catch_up(copy)
    table.scan_size = 1
    change = "sort_key = 9" if copy.is_postgres else "item = 'no JSON'"
    copy.query(f"UPDATE workflow_events SET {change} WHERE sort_key = 2")
    assert verify(copy).stdout.splitlines() == ["different\twf\t2"]


def test_a_backfill_after_a_gap_counts_as_backfilling(table, start):
    table.fill(1)
    catch_up(copy := SqliteCopy("copy.db"))
    table.skew += 200_000
    table.failures["Scan"] = ["InternalServerError"] * 10_000
    await_line(child := start(copy), "Trying again")
    assert "is backfilling" in verify(copy).stderr
    child.kill()
    eventually(lambda: child.poll() is not None)
    table.failures.clear()
    assert "stopped before its backfill had finished" in verify(copy).stderr


def test_a_wrong_copy_gives_1_even_if_nobody_reads_the_list(table, start):
    catch_up(copy := SqliteCopy("copy.db"))
    table.fill(1)
    (child := start(copy, "--verify")).stdout.close()
    assert (child.wait(), child.stderr.read()) == (1, "")


def test_a_reader_with_a_schema_of_its_own_sees_the_running_mirror(table, cluster, start):
    await_line(start(copy := PostgresCopy(cluster)), "The backfill has finished")
    copy.query("CREATE USER reader; CREATE SCHEMA reader AUTHORIZATION reader")
    copy.query("GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader")
    result = mirror(copy.target.replace("//postgres:", "//reader:"), "--verify")
    assert result.output == "The copy agrees with the table. The table has 0 items.\n"


def test_another_verification_is_not_taken_for_a_mirror(table):
    fcntl = pytest.importorskip("fcntl")
    catch_up(copy := SqliteCopy("copy.db"))
    with open("copy.db-workflow_events.lock") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        assert "No mirror is running" in verify(copy).stderr


def test_it_makes_nothing_where_there_is_no_copy(table, tmp_path):
    copy = SqliteCopy("copy.db")
    assert verify(copy).exit_code == 3
    assert not list(tmp_path.iterdir())
    copy.query("CREATE TABLE mine (a)")
    result = verify(copy)
    assert (result.exit_code, "There is no copy 'workflow_events'" in result.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["copy.db"]
