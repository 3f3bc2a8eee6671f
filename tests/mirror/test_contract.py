"""What a copy promises, on both databases."""

import contextlib
import random
import signal
import sqlite3
from base64 import b64encode
from decimal import Decimal
from pathlib import Path

import pytest

from tests.mirror.conftest import await_line, catch_up, item, mirror
from tests.support.copies import SqliteCopy, in_order
from tests.support.servers import eventually
from tests.support.stream import DAY, Simulator
from tests.support.stream_hosts import lock

DIGITS = "1234567890" * 3 + "12345678"
NUMBERS = [
    *(0, -1, 2**63 - 1, 2**63, -(2**63) - 1, int(DIGITS), int(DIGITS) + 1, int(DIGITS) * 10**88),
    *map(Decimal, ["0.1", f"0.{DIGITS}", f"0.{DIGITS[:-1]}9", "1E-130", f"-1.{DIGITS[1:]}E-93"]),
]


def noise(size, alphabet="abcdefghijklmnopqrstuvwxyz0123456789"):
    """Text that doesn't compress."""
    return "".join(random.Random(size).choices(alphabet, k=size))


def agrees(copy, *arguments):
    result = mirror(copy.target, "--verify", *arguments)
    return result.exit_code == 0 and "agrees" in result.stderr


def test_every_type_is_copied_by_the_scan_and_by_the_stream(table, copy):
    fields = {
        "text": "é 😀 ' \" \\ \\u0000 % $1 \n",
        "empty": "",
        "numbers": NUMBERS,
        "yes": True,
        "nothing": None,
        "map": {"é": {"list": [[], {}]}},
    }
    sets = {"bytes": b"\0\xff", "SS": {"b", "a"}, "NS": {10, Decimal("2.5")}, "BS": {b"2", b"1"}}
    plain = {"bytes": "AP8=", "SS": ["a", "b"], "NS": [Decimal("2.5"), 10], "BS": ["MQ==", "Mg=="]}
    large = {"text": noise(409_000)}
    for first in (1, 3):
        table.put(item(first, **fields, **sets))
        table.put(item(first + 1, **large))
        catch_up(copy)
    assert copy.items() == in_order(
        [*(item(key, **fields, **plain) for key in (1, 3)), item(2, **large), item(4, **large)]
    )
    query = "SELECT item ->> 'text' FROM workflow_events WHERE partition_key = ? AND sort_key = ?"
    assert copy.query(query, "wf", 3) == [(fields["text"],)]
    assert agrees(copy)


KEYS = {
    "S": ["a", "A", "a ", "1", "1.0", "a\0", "a\ufffd", "a\0b", "é", "e\u0301", "\\u0000"],
    "N": NUMBERS,
    "B": [b"a", b"A", b"\0", b"\0\0", b"\xff"],
}
LONGEST = {
    "S": lambda size: noise(size, "abcdefghijklmnop\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"),
    "N": lambda size: -int(DIGITS) * 10**88,
    "B": lambda size: random.Random(size).randbytes(size),
}


@pytest.mark.parametrize("types", ["SS", "NN", "BB", "S"])
def test_each_key_has_a_row_of_its_own(serve_table, copy, types):
    table = serve_table(keys=list(zip(["pk", "sk"], types, strict=False)))
    values = KEYS[types[0]]
    keys = [{"pk": value, "sk": values[0]} for value in values]
    keys += [{"pk": values[0], "sk": value} for value in values[1:] if len(types) == 2]
    keys += [{"pk": LONGEST[types[0]](2048), "sk": LONGEST[types[-1]](1024)}]
    for number, key in enumerate(keys):
        table.put(key | {"n": number})
    catch_up(copy)
    assert sorted(item["n"] for item in copy.items()) == list(range(len(keys)))
    for number, key in enumerate(keys):
        table.remove(key) if number % 2 else table.put(key | {"n": -number})
    catch_up(copy)
    assert sorted(-item["n"] for item in copy.items()) == list(range(0, len(keys), 2))
    query = "SELECT sort_key FROM workflow_events WHERE partition_key = ?"
    [(sort_key,)] = copy.query(query, values[2])
    assert sort_key == (values[0] if len(types) == 2 else None)
    assert agrees(copy)


def test_a_nul_is_replaced_only_on_postgresql(table, copy):
    table.put(item(1, **{"a\0": "\\\0 \\u0000 \\\\\0", "b": b"\0"}))
    catch_up(copy)
    nul = "\ufffd" if copy.is_postgres else "\0"
    fields = {f"a{nul}": f"\\{nul} \\u0000 \\\\{nul}", "b": b64encode(b"\0").decode()}
    assert copy.items() == [item(1, **fields)]
    assert agrees(copy)


def test_attributes_whose_names_differ_only_by_a_nul_are_all_kept(table, copy):
    fields = {"a\0": 1, "a\ufffd": 2, "a\0\ufffd": 3, "a\0\0": 4}
    table.put(item(1, inner=[fields], **fields))
    catch_up(copy)
    if copy.is_postgres:
        fields = {"a" + "\ufffd" * count: value for count, value in enumerate([2, 1, 4, 3], 1)}
    assert copy.items() == [item(1, inner=[fields], **fields)]
    assert agrees(copy)


def test_it_follows_every_action_and_heals_a_gap_whatever_the_settings_say(
    table, copy, start, monkeypatch
):
    settings = {"ACTIONS": "insert", "ON_GAP": "skip", "ON_FAILURE": "skip", "IDLE_TIMEOUT": "0.01"}
    for name, value in settings.items():
        monkeypatch.setenv(f"DYNAPOLL_{name}", value)
    table.fill(1, 2, 3, 4)
    child = start(copy)
    await_line(child, "The backfill has finished")
    table.put(item(1, n=1)), table.put(item(5))
    table.remove(item(2)), table.remove(item(3), expired=True)
    eventually(lambda: copy.items() == in_order([item(1, n=1), item(4), item(5)]))
    child.terminate()
    assert child.wait() == 0
    table.remove(item(4)), table.put(item(6))
    table.skew += 2 * DAY
    assert "The backfill has finished" in catch_up(copy).stderr.split("Starting a new backfill")[1]
    assert copy.items() == in_order([item(1, n=1), item(5), item(6)])
    assert len(copy.query("SELECT DISTINCT generation FROM workflow_events")) == 1


def test_a_second_mirror_waits_for_the_first_and_a_killed_one_loses_nothing(table, copy, start):
    table.fill(1)
    await_line(first := start(copy), "The backfill has finished")
    waiter = mirror(copy.target, "--timeout", "0.2")
    assert (waiter.exit_code, "Another mirror is writing" in waiter.stderr) == (124, True)
    await_line(second := start(copy), "Waiting until it stops")
    catch_up(copy, "--into", "other")
    scans = table.calls["Scan"]
    table.fill(2)
    first.kill()
    table.fill(3)
    eventually(lambda: copy.items() == [item(1), item(2), item(3)])
    assert table.calls["Scan"] == scans
    second.send_signal(signal.SIGINT)
    assert second.wait() == 130


def test_a_mirror_that_was_replaced_despite_its_lock_writes_nothing_more(table, copy, start):
    await_line(child := start(copy), "The backfill has finished")
    copy.query("UPDATE dynapoll_mirrors SET writer = 'another'")
    table.fill(1)
    await_line(child, "Another mirror has taken over")
    assert (child.wait(), copy.items()) == (3, [])


def test_rows_that_fail_to_commit_come_again(table, copy):
    table.fill(1)
    catch_up(copy)
    copy.query("CREATE UNIQUE INDEX one_row ON workflow_events (partition_key)")
    table.remove(item(1)), table.fill(2, 3)
    failed = mirror(copy.target, "--no-follow")
    assert (failed.exit_code, copy.items()) == (3, [item(1)])
    assert failed.stderr.splitlines()[-1].startswith("dynapoll: An index or constraint ")
    copy.query("DROP INDEX one_row")
    catch_up(copy)
    assert copy.items() == [item(2), item(3)]


def test_it_exits_with_3_if_the_database_goes_even_when_the_table_is_quiet(table, copy, start):
    await_line(child := start(copy), "The backfill has finished")
    if copy.is_postgres:
        copy.query(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE application_name = 'dynapoll mirror'"
        )
    else:
        Path(copy.target).unlink()
    assert child.wait() == 3
    [line] = child.stderr.read().splitlines()
    assert line.startswith("dynapoll: Can't use ")
    assert "s3cret" not in line


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--timeout", "0.5"], 124)])
def test_it_stops_while_the_database_keeps_it_waiting(table, copy, start, stack, flags, status):
    if flags:
        catch_up(copy)
    else:
        await_line(child := start(copy), "The backfill has finished")
    connect = pytest.importorskip("psycopg").connect if copy.is_postgres else sqlite3.connect
    blocker = stack.enter_context(contextlib.closing(connect(copy.target)))
    blocker.execute("LOCK dynapoll_mirrors" if copy.is_postgres else "BEGIN IMMEDIATE")
    if flags:
        child = start(copy, *flags)
    else:
        child.terminate()
    assert child.wait(20) == status


@pytest.mark.parametrize("keys", [{"a": "S", "b": "S"}, {"a": "N"}, {"b": "S"}])
def test_a_table_made_again_with_other_keys_leaves_the_copy_as_it_was(serve_table, start, keys):
    (table := serve_table(keys=[("a", "S")])).put({"a": "old"})
    await_line(child := start(copy := SqliteCopy("copy.db")), "The backfill has finished")
    with lock:
        Simulator.__init__(table, keys=keys.items())
        table.turn_on()
        Simulator.put(table, {"a": 1 if keys == {"a": "N"} else "1", "b": "2"})
    assert (child.wait(20), copy.items()) == (3, [{"a": "old"}])
    assert "made again with other keys" in child.stderr.read().splitlines()[-1]


def test_a_file_is_known_by_another_path_and_from_a_replaced_file(table, start):
    await_line(child := start(SqliteCopy("copy.db")), "The backfill has finished")
    Path("link.db").symlink_to("copy.db")
    assert "No mirror is running" not in mirror("link.db", "--verify").stderr
    Path("new.db").touch()
    Path("new.db").replace("copy.db")
    assert (child.wait(10), "has been replaced" in child.stderr.read()) == (3, True)


def test_resync_mends_a_copy_and_a_dropped_table_is_made_again(table, copy):
    table.fill(1, 2, 3)
    catch_up(copy)
    copy.query("DELETE FROM workflow_events WHERE sort_key = 1")
    copy.query("UPDATE workflow_events SET generation = generation + 1000, item = '{}'")
    table.remove(item(3))
    assert mirror(copy.target, "--resync").exit_code == 0
    assert copy.items() == [item(1), item(2)]
    copy.query("DROP TABLE workflow_events" + " CASCADE" * copy.is_postgres)
    catch_up(copy)
    assert copy.items() == [item(1), item(2)]


def test_it_leaves_alone_a_table_that_is_not_its_own(serve_table, copy):
    def refusal(*flags):
        result = mirror(copy.target, "--resync", *flags)
        assert result.exit_code == 2
        return result.stderr

    serve_table().fill(1)
    catch_up(copy)
    assert "didn't make" in refusal("--into", "dynapoll_mirrors")
    serve_table(keys=[("id", "S")])
    assert "is a copy of arn:aws:dynamodb:" in refusal()
    copy.query("UPDATE dynapoll_mirrors SET version = version + 1")
    assert "needs a newer dynapoll" in refusal()
    copy.query("ALTER TABLE workflow_events RENAME TO kept")
    assert "didn't make" in refusal("--into", "kept")
    copy.query("CREATE TABLE workflow_events AS SELECT * FROM kept")
    assert "didn't make" in refusal()
    assert copy.items() == copy.items("kept") == [item(1)]


def test_the_name_of_the_table_stays_a_name(table, copy):
    table.fill(1)
    name = 'A "b"; DROP %s $1 / é'
    catch_up(copy, "--into", name)
    assert copy.items(name.replace('"', '""')) == [item(1)]
    assert agrees(copy, "--into", name)
