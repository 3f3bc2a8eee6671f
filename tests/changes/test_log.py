"""One contract, on every store."""

import contextlib
import json
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from freezegun import freeze_time
from werkzeug.test import Client

import dynapoll
from dynapoll import ConfigError, InputError, SourceError
from dynapoll.changes import ConflictError, Grant, create_app, open_change_log
from tests.changes.conftest import location_for
from tests.support.servers import process

START = "1970-01-01T00:00:00Z"


@pytest.fixture
def log(location, stack):
    return stack.enter_context(open_change_log(location))


def read(log, **query):
    client = Client(create_app(log, Grant))
    return client.get("/api/changes", query_string=query, headers={"X-API-Key": "any"}).json


def history(log):
    changes, page = [], {"hasMore": True, "timestamp": START}
    while page["hasMore"]:
        changes += (page := read(log, since=page["timestamp"]))["changes"]
    return changes


def board(log):
    return {change["taskId"]: change["data"] for change in read(log)["changes"]}


def test_a_task_through_all_eight_types(log):
    log.record("task.created", "t", {"title": "Ship", "status": "todo"})
    assert log.record("task.updated", "t", {"title": "Sail"}).data == {"title": "Sail"}
    for agent in ("TARS", "CASE", "TARS"):
        log.record("agent.assigned", "t", {"agent": agent})
    comment = log.record("comment.added", "t", {"text": "é" * 300, "status": "not a field"})
    fields = {"title": "Sail", "status": "todo", "assignedAgents": ["TARS", "CASE"]}
    assert (comment.data["text"], comment.task, board(log)) == ("é" * 200, fields, {"t": fields})
    assert log.record("task.completed", "t").data == {"status": "done"}
    archived = log.record("task.archived", "t", {"archivedAt": "a client's claim"})
    assert (archived.data, board(log)) == ({"archivedAt": archived.timestamp}, {})
    restored = log.record("task.restored", "t")
    fields |= {"status": "done", "archivedAt": archived.timestamp, "restoredAt": restored.timestamp}
    assert (restored.data, board(log)) == (fields, {"t": fields})
    deleted = log.record("task.deleted", "t")
    assert (deleted.data, board(log)) == ({"deletedAt": deleted.timestamp}, {})
    assert history(log)[-1] == json.loads(deleted.to_json())
    assert len(history(log)) == 10


@pytest.mark.parametrize(
    ("past", "refused", "why"),
    [
        ([], "task.updated", "unknown"),
        (["task.created"], "task.created", "already exists"),
        (["task.created"], "task.restored", "isn't archived"),
        (["task.created", "task.archived"], "comment.added", "is archived"),
        (["task.created", "task.archived", "task.deleted"], "task.created", "was deleted"),
    ],
)
def test_a_change_that_does_not_fit_is_refused_and_not_stored(log, past, refused, why):
    for kind in past:
        log.record(kind, "t")
    with pytest.raises(ConflictError, match=why):
        log.record(refused, "t")
    assert [change["type"] for change in history(log)] == past


def test_ids_that_begin_alike_are_different_tasks(log):
    ids = ["a#1", "a", "a#", "a'\"%_", "é" * 256]
    for task_id in ids:
        log.record("task.created", task_id, {"id": task_id})
    assert board(log) == {task_id: {"id": task_id} for task_id in ids}


def test_stamps_rise_though_the_clock_stands_still_or_goes_back(log):
    with freeze_time("2030-01-01"):
        stamps = [log.record("task.created", task).timestamp for task in "ab"]
    stamps.append(log.record("task.created", "c").timestamp)
    assert stamps == [f"2030-01-01T00:00:00.00000{n}Z" for n in range(3)]
    assert [change["taskId"] for change in read(log, since=stamps[0])["changes"]] == ["b", "c"]


def test_a_full_task_grows_no_more_but_can_still_be_put_away(log):
    log.record("task.created", "t", {"a": "x" * 65_525})
    log.record("task.updated", "t", {"b": "x" * 65_525})
    with pytest.raises(ConflictError, match="128 KB"):
        log.record("task.updated", "t", {"c": "x" * 100})
    for kind in ("task.archived", "task.restored", "comment.added", "task.deleted"):
        log.record(kind, "t")
    assert len(history(log)) == 6


def test_concurrent_writers_lose_no_update_and_one_creation_wins(log, location, stack):
    logs = [log, *(stack.enter_context(open_change_log(location)) for _ in range(2))]

    def write(number):
        with contextlib.suppress(ConflictError):
            logs[number % 3].record("task.created", "t")
        for turn in range(5):
            logs[number % 3].record("agent.assigned", "t", {"agent": f"{number}.{turn}"})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(6)))
    stamps = [change["timestamp"] for change in history(log)]
    assert (len(stamps), len(board(log)["t"]["assignedAgents"])) == (31, 30)
    assert stamps == sorted(set(stamps))


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (("task.made", "t", {}), "type"),
        (("task.created", "", {}), "taskId"),
        (("task.created", "a\nb", {}), "taskId"),
        (("task.created", "x" * 513, {}), "taskId"),
        (("task.created", "t", []), "data"),
        (("task.created", "t", {"a": float("nan")}), "JSON"),
        (("task.created", "t", {"a": "\ud800"}), "JSON"),
        (("task.created", "t", {"a": {1}}), "JSON"),
        (("task.created", "t", nested(17)), "16 levels"),
        (("task.created", "t", {"a": "x" * 65_536}), "64 KB"),
        (("task.created", "t", {"project": ["a"]}), r"data\.project"),
        (("task.created", "t", {"assignedAgents": "TARS"}), "assignedAgents"),
        (("agent.assigned", "t", {}), r"data\.agent"),
        (("comment.added", "t", {"text": 1}), r"data\.text"),
    ],
    ids=range(14),
)
def test_an_ill_formed_change_is_named(change, named):
    with open_change_log() as log, pytest.raises(InputError, match=named):
        log.record(*change)


def test_sqlite_keeps_every_acknowledged_change_of_processes_that_are_killed(stack):
    script = """if True:
        import itertools, os
        from dynapoll.changes import open_change_log
        log = open_change_log("changes.db")
        for n in itertools.count():
            print(log.record("task.created", f"{os.getpid()}-{n}").task_id, flush=True)
    """
    writers = [stack.enter_context(process([sys.executable, "-c", script])) for _ in range(3)]
    acknowledged = set()
    for writer in writers:
        acknowledged |= {writer.stdout.readline().strip() for _ in range(30)}
        writer.kill()
    with open_change_log("changes.db") as log:
        assert acknowledged <= board(log).keys() == {change["taskId"] for change in history(log)}


def test_sqlite_version_1_opens():
    with contextlib.closing(sqlite3.connect("old.db")) as db:
        db.executescript("""
            CREATE TABLE changes (time INTEGER PRIMARY KEY, type, task_id, old_status, old_project,
                                  status, project, data, fields);
            CREATE TABLE tasks (task_id TEXT PRIMARY KEY, time, on_board);
            INSERT INTO changes VALUES (1, 'task.created', 't', NULL, NULL, NULL, NULL,
                                        '{"a":1}', '{"a":1}');
            INSERT INTO tasks VALUES ('t', 1, 1);
            PRAGMA application_id = 1685087084; PRAGMA user_version = 1;
        """)
    with open_change_log("old.db") as log:
        assert log.record("task.updated", "t", {"b": 2}).task == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        ("PRAGMA user_version = 3", "newer dynapoll"),
        ("PRAGMA application_id = 7", "another program"),
    ],
)
def test_sqlite_leaves_alone_a_file_that_it_does_not_know(spoil, why):
    open_change_log("changes.db").close()
    with contextlib.closing(sqlite3.connect("changes.db")) as db:
        db.execute(spoil)
    before = Path("changes.db").read_bytes()
    with pytest.raises(SourceError, match=why):
        open_change_log("changes.db")
    assert Path("changes.db").read_bytes() == before


def test_dynamodb_version_1_opens_and_a_newer_one_is_refused(request):
    log = open_change_log(location := location_for(request, "moto"))
    assert board(log) == {}
    table = dynapoll.get_dynamodb_resource().Table(location.removeprefix("dynamodb://"))
    place = {"status": None, "project": None}
    hashed = "e3b98a4da31a127d4bde6e43033f66ba274cab0eb7eb1c70ec41402bf6273dd8"
    item = {"log": "changes", "seq": 1, "time": 1, "task_seq": f"{hashed}#{1:020}", "version": 1}
    item |= {"type": "task.created", "task_id": "t", "data": '{"a":1}', "fields": '{"a":1}'}
    table.put_item(Item=item | {"before": place, "after": place})
    assert log.record("task.updated", "t", {"b": 2}).task == {"a": 1, "b": 2}
    table.put_item(Item=item | {"seq": 3, "time": 10**17, "version": 2})
    with pytest.raises(SourceError, match="newer dynapoll"):
        log.record("task.created", "u")


def test_dynamodb_refuses_a_table_that_is_for_something_else(table):
    with pytest.raises(SourceError, match="isn't a change log"):
        open_change_log(f"dynamodb://{table.name}").record("task.created", "t")


def test_dynamodb_stores_one_copy_when_a_reply_is_lost(dynalite, serve, request):
    lost = []

    def lose_first_put(exchange):
        reply = exchange.fetch(dynalite)
        if exchange.operation == "PutItem" and not lost:
            lost.append(exchange.reset())
        else:
            exchange.reply(*reply)

    log = open_change_log(location_for(request, "dynalite"), endpoint_url=serve(lose_first_put).url)
    log.record("task.created", "t")
    assert (len(lost), len(history(log))) == (1, 1)


@pytest.mark.parametrize("location", ["", ":memory:", "postgres://db", "dynamodb://"])
def test_a_store_that_cannot_work_is_refused(location):
    with pytest.raises(ConfigError):
        open_change_log(location)


@pytest.mark.parametrize(
    ("name", "value"),
    [("MAX_INTERVAL", "0.1"), ("INTERVAL", "soon"), ("SORT_KEY", "event_type")],
)
def test_dynamodb_opens_whatever_the_settings_for_polling(request, monkeypatch, name, value):
    location = location_for(request, "moto")
    monkeypatch.setenv(f"DYNAPOLL_{name}", value)
    assert open_change_log(location).record("task.created", "t").task_id == "t"


@pytest.mark.parametrize("name", ["ENDPOINT_URL", "ENDPONT_URL"])
def test_dynamodb_does_not_open_with_a_fault_in_the_way_to_it(monkeypatch, name):
    monkeypatch.setenv(f"DYNAPOLL_{name}", "nowhere")
    with pytest.raises(ConfigError, match=name):
        open_change_log("dynamodb://log")


def test_a_log_table_that_vanishes_is_not_taken_for_an_events_table(request):
    log = open_change_log(location := location_for(request, "moto"))
    log.record("task.created", "t")
    dynapoll.get_dynamodb_resource().Table(location.removeprefix("dynamodb://")).delete()
    with pytest.raises(SourceError, match="It held the change log") as caught:
        log.record("task.created", "u")
    assert "dynapoll init" not in str(caught.value)
