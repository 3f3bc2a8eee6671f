"""The command's arguments, its refusals and what it shows."""

import urllib.request
from pathlib import Path

import pytest

import dynapoll
from tests.cli.conftest import on_terminal  # noqa: F401
from tests.mirror.conftest import await_line, catch_up, item, mirror
from tests.support.copies import PostgresCopy, SqliteCopy
from tests.support.servers import free_port


def test_it_needs_no_set_up_on_embedded_dynamodb(moto_table):
    dynapoll.emit("wf", "tool_call", cost=1.5)
    copy, name = SqliteCopy("copy.db"), moto_table.name.replace("-", "_")
    catch_up(copy)
    dynapoll.emit("wf", "workflow_complete")
    catch_up(copy)
    query = f"SELECT item ->> 'event_type', item ->> 'cost' FROM {name} ORDER BY sort_key"
    assert copy.query(query) == [("tool_call", 1.5), ("workflow_complete", None)]
    assert mirror("copy.db", "--verify").exit_code == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ["postgresql://me:s3cret@127.0.0.1:1/db"],
        [" PostgreSQL://me:s3cret@127.0.0.1:1/db"],
        ["postgres://127.0.0.1:1/db?password=s3cret"],
        ["postgresql://me:a@s3cret@127.0.0.1:1/db"],
        ["postgresql://me:s3cret/a@127.0.0.1:1/db"],
        ["postgresql://me:12/s3cret@127.0.0.1:1/db"],
        ["postgresql://me:s3cret%zz@127.0.0.1:1/db"],
        ["postgresql://me:s3cret%ff@127.0.0.1:1/db"],
        ["postgresql://127.0.0.1:s3cret"],
        ["postgresql://me:s3cret@127.0.0.1:1/db?nonsense=1"],
        ["postgresql://127.0.0.1:1/db&password=s3cret"],
        ["postgresql://127.0.0.1:1/db;Password=s3cret"],
        ["copy.db", "--table", "postgresql://me:s3cret@127.0.0.1:1/db"],
        ["copy.db", "--into", "host=localhost password=s3cret"],
        ["postgresql+psycopg://me:s3cret@127.0.0.1:1/db"],
        ["postgresql:/me:s3cret@127.0.0.1:1/db"],
        ["host=127.0.0.1 password=s3cret"],
        ["orders", "postgresql://me:s3cret@127.0.0.1:1/db"],
        ["copy.db", "--into", "postgresql://me:s3cret@127.0.0.1:1/db"],
    ],
)
def test_a_password_is_never_printed_or_made_into_a_file(table, tmp_path, arguments):
    result = mirror(*arguments)
    assert result.exit_code in {2, 3}
    assert len(result.output.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "Give one TARGET"),
        (["a.db", "--table", "postgresql://127.0.0.1:1/db"], 2, "address as TARGET, and not as"),
        ([":memory:"], 2, "the path of a SQLite file"),
        (["a.db", "--into", "é" * 32], 2, "1 to 63 bytes"),
        (["a.db", "--into", " "], 2, "1 to 63 bytes"),
        (["a.db", "--into", "a\n"], 2, "no control characters"),
        (["a.db", "--into", "public.orders"], 2, "SQLite has no schemas"),
        (["a.db", "--verify", "--resync"], 2, "can't go with --resync"),
        (["a.db", "--table", "absent"], 3, "'absent'"),
        (["absent/a.db"], 3, "Can't use absent/a.db"),
        (["notes.txt"], 3, "not a database"),
    ],
)
def test_a_mistake_gets_one_line(table, arguments, status, words):
    Path("notes.txt").write_text(notes := "My notes.\n" * 100)
    result = mirror(*arguments)
    [line] = result.output.splitlines()
    assert (result.exit_code, words in line) == (status, True), line
    assert Path("notes.txt").read_text() == notes


@pytest.mark.parametrize(
    ("view", "words"), [("KEYS_ONLY", "has no new images"), (None, "has no stream")]
)
def test_a_stream_that_cannot_keep_a_copy_is_refused_with_the_cure(serve_table, view, words):
    serve_table(view=view).fill(1)
    result = mirror("copy.db")
    assert (result.exit_code, result.stderr.count(words)) == (3, 1)
    assert "dynapoll init --stream" in result.stderr
    assert not SqliteCopy("copy.db").items()


def test_a_database_that_cannot_hold_all_text_is_refused(table, cluster):
    result = mirror(PostgresCopy(cluster, "ENCODING 'LATIN1' TEMPLATE template0").target)
    assert (result.exit_code, "ENCODING 'UTF8'" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "safe"), [("2026.My-Orders", "_2026_my_orders"), ("sqlite_x", "_sqlite_x")]
)
def test_the_default_name_needs_no_quotes(table, name, safe):
    table.name = name
    table.fill(1)
    catch_up(copy := SqliteCopy("copy.db"), "--table", name)
    assert copy.query(f"SELECT count(*) FROM {safe}") == [(1,)]


def test_a_position_that_cannot_be_used_is_named_by_its_place(table):
    table.fill(1)
    catch_up(copy := SqliteCopy("copy.db"))
    copy.query("UPDATE dynapoll_mirrors SET checkpoint = 'nonsense'")
    assert "in 'workflow_events' in copy.db is damaged" in mirror("copy.db").stderr
    catch_up(copy, "--resync")


def test_only_a_terminal_is_shown_the_progress_of_a_backfill(table, on_terminal):  # noqa: F811
    table.fill(*range(1200))
    watch = table.hold_scans_until(bar := "\rBackfilling [----------] about 0% done, ")
    status, _, raw = on_terminal("mirror", "copy.db", "--no-follow", watch=watch)
    assert status == 0
    # While one segment's request is held, the others may be waiting for their share of the rate.
    assert f"{bar}0 items in this run\x1b[K" in raw.replace("held back by scan_rate, ", "")
    assert "\r\x1b[K" in raw.partition("The backfill has finished")[0]
    assert "\r" not in catch_up(SqliteCopy("other.db")).output


def test_a_mirror_that_is_waiting_is_healthy_and_can_be_stopped(table, start):
    table.put(item(1))
    await_line(start(copy := SqliteCopy("copy.db")), "Copying")
    port = free_port()
    await_line(waiter := start(copy, "--metrics", port, "--no-follow"), "Waiting")
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz") as reply:
        assert reply.status == 200
    waiter.terminate()
    assert waiter.wait() == 143
