"""Trimming: one contract on every store, then what is particular to each."""

import contextlib
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from freezegun import freeze_time
from werkzeug.test import Client

import dynapoll
from dynapoll import InputError, SourceError
from dynapoll.changes import ConflictError, Grant, create_app, open_change_log
from tests.changes.conftest import location_for
from tests.changes.test_log import START, board, read
from tests.support.servers import eventually, process


@pytest.fixture
def log(location, stack):
    return stack.enter_context(open_change_log(location))


def status(log, method="GET", **query):
    client, headers = Client(create_app(log, Grant)), {"X-API-Key": "any"}
    return client.open(
        "/api/changes", method=method, query_string=query, headers=headers
    ).status_code


def after(log, since):
    return [change["timestamp"] for change in read(log, since=since, exact=True)["changes"]]


def stored(location):
    """Each row or item, as text."""
    if isinstance(location, Path):
        with contextlib.closing(sqlite3.connect(location)) as db:
            return list(map(str, db.execute("SELECT * FROM changes")))
    table = dynapoll.get_dynamodb_resource().Table(location.removeprefix("dynamodb://"))
    return [str(item) for item in table.scan()["Items"] if "task_id" in item]


def test_a_trim_drops_old_changes_and_keeps_every_task_and_id(log, location):
    with freeze_time("2020-01-01"):
        for task in ("live", "archived", "deleted"):
            first = log.record("task.created", task, {"note": f"secret of {task}"}).timestamp
            log.record("task.updated", task, {"n": 1})
        log.record("task.archived", "archived")
        point = log.record("task.deleted", "deleted").timestamp
    recent = log.record("task.created", "recent").timestamp
    before = read(log)
    assert (log.trim("30d"), log.trim(timedelta(days=30)), read(log)) == (8, 0, before)
    assert (after(log, point), after(log, recent)) == ([recent], [])
    assert [status(log, since=since) for since in (START, first)] == [410, 410]
    assert status(log, "HEAD", since=first) == 410
    assert read(log, since=START)["error"]["code"] == "gone"
    assert (len(stored(location)), "secret of deleted" in str(stored(location))) == (4, False)
    with open_change_log(location) as replica:
        assert replica.tasks() == {"live": {"note": "secret of live", "n": 1}, "recent": {}}
        with pytest.raises(ConflictError, match="was deleted"):
            replica.record("task.created", "deleted")
        assert replica.record("task.restored", "archived").task["n"] == 1


def test_a_trim_of_everything_leaves_the_head(log, location):
    assert (log.trim(0), status(log, since=START, exact=True)) == (0, 200)
    with freeze_time("2020-01-01"):
        for number in range(3):
            log.record("task.created", str(number))
            head = log.record("task.deleted", str(number)).timestamp
        assert (log.trim("0"), read(log)["timestamp"], after(log, head)) == (6, head, [])
        assert [log.record("task.created", "new").timestamp] == after(log, head)
    assert log.trim(0) == 1


def test_exact_refuses_a_cursor_that_this_log_never_gave(log):
    with freeze_time("2020-01-01"):
        log.record("task.created", "a")
    log.record("task.created", "b")
    for stranger in ("2019-01-01", "2021-01-01", "2999-01-01"):
        assert status(log, since=stranger, exact="true") == 410
    assert [status(log, since=since, exact=1) for since in (START, "2020-01-01")] == [200, 200]
    assert status(log, since="2021-01-01", exact="False") == 200


def test_a_replicas_board_follows_changes_that_were_trimmed_before_it_saw_them(log, location):
    for task in "abc":
        log.record("task.created", task)
    assert list(board(log)) == ["a", "b", "c"]
    with open_change_log(location) as other:
        for task, kind in (("a", "task.deleted"), ("b", "task.completed"), ("c", "task.archived")):
            other.record("task.updated", task)
            other.record(kind, task)
            other.trim(0)
            assert board(log) == other.tasks()
    assert board(log) == {"b": {"status": "done"}}


def test_trims_beside_writers_and_a_reader_lose_nothing(log, location, stack):
    logs = [stack.enter_context(open_change_log(location)) for _ in range(4)]
    log.record("task.created", "first")
    written, done = [], threading.Event()

    def write(number):
        written.append(logs[number].record("task.created", str(number)).timestamp)
        for turn in range(12):
            change = logs[number].record("agent.assigned", str(number), {"agent": str(turn)})
            written.append(change.timestamp)

    def trim(number):
        while not done.is_set():
            logs[number].trim(0)

    spans, cursor = [], read(log)["timestamp"]
    with ThreadPoolExecutor(4) as pool:
        writers, trimmers = (
            [pool.submit(job, n) for n in ns] for job, ns in ((write, (0, 1)), (trim, (2, 3)))
        )
        while not all(writer.done() for writer in writers):
            page = read(log, since=cursor, exact=True)
            if "error" in page:
                cursor = read(log)["timestamp"]
            else:
                spans.append((cursor, cursor := page["timestamp"], page["changes"]))
        done.set()
    assert [job.result() for job in writers + trimmers] == [None] * 4
    for start, end, changes in spans:
        assert [c["timestamp"] for c in changes] == sorted(t for t in written if start < t <= end)
    agents = {"assignedAgents": list(map(str, range(12)))}
    assert log.tasks() == logs[3].tasks() == {"first": {}, "0": agents, "1": agents}


@pytest.mark.parametrize("keep", ["30", "6M", "soon", "-1d", "", None, True, float("nan")])
def test_a_keep_that_is_wrong_or_could_be_misread_drops_nothing(keep):
    with open_change_log() as log:
        log.record("task.created", "a")
        with pytest.raises(InputError, match="keep must be"):
            log.trim(keep)
        assert status(log, since=START) == 200


@pytest.mark.parametrize("keep", ["1d", " 1 D ", "24h", "1 day", "1440MIN", "86400s"])
def test_keep_as_people_type_it(keep):
    with open_change_log() as log:
        for task, time in (("a", "2020-01-01T11:59"), ("b", "2020-01-01T12:01")):
            with freeze_time(time):
                log.record("task.created", task)
        with freeze_time("2020-01-02T12:00"):
            assert log.trim(keep) == 1


def trim_point():
    with contextlib.closing(sqlite3.connect("changes.db")) as db:
        return db.execute("SELECT time FROM trim_point").fetchone()[0]


def fill(count):
    """Far quicker than recording them."""
    with open_change_log() as log:
        log.record("task.created", "t")
    with contextlib.closing(sqlite3.connect("changes.db")) as db, db:
        rows = ((time, "x" * 200) for time in range(1, count))
        db.executemany("INSERT INTO changes VALUES (?, '', 't', 0, 0, 0, 0, '', ?)", rows)


def test_sqlite_gives_its_space_back():
    fill(3000)
    size = Path("changes.db").stat().st_size
    with open_change_log() as log:
        assert log.trim(timedelta(days=10_000)) == 2999
        assert Path("changes.db").stat().st_size < size / 10


def test_sqlite_finishes_a_trim_that_was_killed():
    fill(30_000)
    script = "from dynapoll.changes import open_change_log; open_change_log().trim(0)"
    with process([sys.executable, "-c", script]):
        eventually(lambda: trim_point() > 0)
    with open_change_log() as log:
        assert (status(log, since=START), log.tasks(), log.trim(0)) == (410, {"t": {}}, 0)
    assert len(stored(Path("changes.db"))) == 1


@pytest.fixture
def proxied(request, dynalite, serve):
    """A log, its address, and the same log through a proxy that calls ``before`` each request."""
    log = open_change_log(location := location_for(request, "dynalite"))
    log.record("task.created", "a")
    proxy = serve(lambda exchange: proxy.before(exchange) or exchange.forward(dynalite))
    return log, location, proxy, open_change_log(location, endpoint_url=proxy.url)


def test_dynamodb_is_whole_wherever_a_trim_is_cut_short(proxied):
    log, location, proxy, trimmer = proxied
    log.record("task.created", "b", {"note": "secret"})
    log.record("task.deleted", "b")
    stamps = [log.record("task.updated", "a", {"n": n}).timestamp for n in range(30)]
    writes = []

    def allow_one_write(exchange):
        if exchange.operation != "Query":
            writes.append(exchange.operation)
            if len(writes) % 2 == 0:
                exchange.refuse("AccessDeniedException")
                return True
        return False

    proxy.before, is_done = allow_one_write, False
    while not is_done:
        with contextlib.suppress(SourceError):
            trimmer.trim(0)
            is_done = True
        assert open_change_log(location).tasks() == log.tasks() == {"a": {"n": 29}}
        assert status(log, since=stamps[0]) == 410 or after(log, stamps[0]) == stamps[1:]
    assert set(writes) == {"UpdateItem", "PutItem", "BatchWriteItem"}
    assert (len(stored(location)), "secret" in str(stored(location))) == (2, False)


def test_dynamodb_deletes_what_a_busy_table_left_undone(proxied):
    log, location, proxy, trimmer = proxied
    log.record("task.updated", "a")
    troubles = [
        lambda exchange: exchange.refuse("ProvisionedThroughputExceededException"),
        lambda exchange: exchange.reply(
            200, exchange.body.replace(b"RequestItems", b"UnprocessedItems")
        ),
    ]
    proxy.before = lambda exchange: (
        exchange.operation == "BatchWriteItem" and troubles and not troubles.pop()(exchange)
    )
    assert (trimmer.trim(0), len(stored(location))) == (2, 1)


def once_before(operation, job):
    jobs = [job]

    def before(exchange):
        if exchange.operation == operation and jobs:
            jobs.pop()()

    return before


def test_dynamodb_keeps_the_change_of_a_writer_that_stalled_while_its_number_was_freed(proxied):
    log, location, proxy, stalled = proxied
    heads = []

    def overtake():
        heads.extend(log.record("task.updated", "a", {"n": n}).timestamp for n in range(2))
        log.trim(0)

    proxy.before = once_before("PutItem", overtake)
    change = stalled.record("task.created", "b")
    assert after(log, heads[-1]) == [change.timestamp]
    assert open_change_log(location).tasks() == {"a": {"n": 1}, "b": {}}
    log.trim(0)
    assert len(stored(location)) == 2


def test_dynamodb_shows_nobody_a_stray_item_whose_writer_then_died(proxied):
    log, location, proxy, stalled = proxied

    def overtake_and_cut_off():
        for n in range(2):
            log.record("task.updated", "a", {"n": n})
        log.trim(0)
        proxy.before = lambda exchange: not exchange.refuse("AccessDeniedException")

    proxy.before = once_before("PutItem", overtake_and_cut_off)
    with pytest.raises(SourceError):
        stalled.record("task.created", "b", {"stray": True})
    assert (len(stored(location)), open_change_log(location).tasks()) == (2, {"a": {"n": 1}})
    assert log.record("task.created", "b").task == {}


@pytest.mark.parametrize("changed_since", [False, True])
def test_dynamodb_does_not_repeat_a_change_that_was_trimmed_at_once(proxied, changed_since):
    log, _, proxy, writer = proxied

    def trim():
        if changed_since:
            log.record("task.completed", "a")
        log.trim(0)

    proxy.before = once_before(
        "PutItem", lambda: setattr(proxy, "before", once_before("Query", trim))
    )
    with pytest.raises(SourceError, match="got in") if changed_since else contextlib.nullcontext():
        writer.record("task.updated", "a", {"n": 1})
    assert (log.tasks()["a"]["n"], log.trim(0)) == (1, 0)


@pytest.mark.parametrize("reads", ["changes", "board"])
def test_dynamodb_notices_a_trim_in_the_middle_of_a_read(proxied, dynalite, reads):
    log, _, proxy, reader = proxied
    for n in range(3):
        log.record("task.updated", "a", {"n": n})

    def trim_around_the_page(exchange):
        if b"BETWEEN" not in exchange.body:
            return False
        proxy.before = lambda exchange: False
        reply = exchange.fetch(dynalite) if reads == "board" else None
        log.trim(0)
        exchange.reply(*(reply or exchange.fetch(dynalite)))
        return True

    proxy.before = trim_around_the_page
    if reads == "board":
        assert reader.tasks() == {"a": {"n": 2}}
    else:
        assert status(reader, since=START) == 410


def meddle_before(proxy, words, job):
    """Do the job once, just before the first request that has these words."""

    def before(exchange):
        if words in exchange.body:
            proxy.before = lambda exchange: False
            job()

    proxy.before = before


def test_dynamodb_finds_a_task_that_is_changed_and_trimmed_as_it_is_looked_up(proxied):
    log, _, proxy, writer = proxied
    meddle_before(proxy, b"BETWEEN", lambda: (log.record("task.completed", "a"), log.trim(0)))
    assert writer.record("task.updated", "a", {"n": 1}).task == {"status": "done", "n": 1}


@pytest.mark.parametrize("words", [b"UpdateExpression", b"trimmed_seq <"])
def test_dynamodb_is_not_set_back_by_a_trim_that_another_has_overtaken(proxied, words):
    log, location, proxy, slow = proxied
    first = read(log)["timestamp"]
    meddle_before(proxy, words, lambda: (log.record("task.completed", "a"), log.trim(0)))
    slow.trim(0)
    table = dynapoll.get_dynamodb_resource().Table(location.removeprefix("dynamodb://"))
    assert (status(log, since=first), table.scan()["Count"]) == (410, 2)


def test_dynamodb_forgets_the_board_of_a_table_that_was_made_anew(proxied):
    log, location, *_ = proxied
    assert log.tasks() == {"a": {}}
    table = dynapoll.get_dynamodb_resource().Table(location.removeprefix("dynamodb://"))
    table.delete_item(Key={"log": "changes", "seq": 1})
    for task in "bc":
        log.record("task.created", task)
    assert list(log.tasks()) == ["b", "c"]
