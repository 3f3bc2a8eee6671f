"""Files that a release wrote still open, and mean what they meant. See ``record.py``."""

import contextlib
import fcntl
import json
import re
import shutil
import sqlite3
from pathlib import Path

import pytest
import urllib3

import dynapoll
from dynapoll import StopReason
from dynapoll.changes import ChangesPoller, ConflictError, create_app, open_change_log
from dynapoll.testing import EventRecorder
from tests.released import failures, positions, record

ADMIN, GARDENER = "dpk_sample-admin", "dpk_sample-gardener"
STORY = [(kind, task_id) for kind, task_id, _ in record.STORY]
POND = {"title": "Dig a pond", "status": "todo", "project": "garden"}
ROOF = {"title": "Mend the roof", "status": "done", "project": "house", "assignedAgents": ["Zoë"]}


since_0_2 = pytest.mark.parametrize("samples", record.RELEASES[1:], indirect=True)
since_0_3 = pytest.mark.parametrize("samples", record.RELEASES[2:], indirect=True)


@pytest.fixture(autouse=True, params=record.RELEASES)
def samples(isolated, request):
    shutil.copytree(Path(__file__).with_name(request.param), ".", dirs_exist_ok=True)


def restore_table(file_name, endpoint_url):
    stored, client = json.loads(Path(file_name).read_text()), record.plain_client(endpoint_url)
    client.create_table(**stored["table"], BillingMode="PAY_PER_REQUEST")
    for item in stored["items"]:
        client.put_item(TableName=stored["table"]["TableName"], Item=item)


@pytest.fixture
def sqlite_log(stack):
    return stack.enter_context(open_change_log("changes.db"))


@pytest.fixture
def dynamodb_log(dynapoll_table, stack):
    restore_table("changes-dynamodb.json", dynapoll_table.endpoint_url)
    return stack.enter_context(open_change_log("dynamodb://changes"))


def read_feed(app, key=ADMIN, since=None, checkpoint=None, errors=(), **options):
    """All that a watcher is given, and its board."""
    with record.serving(app) as url, ChangesPoller(url, key, **options) as poller:
        if checkpoint:
            path = Path(checkpoint)
            path.write_text(re.sub(r"http://127\.0\.0\.1:\d+", url, path.read_text()))
        recorder = EventRecorder(poller)
        poller.start_polling(since, checkpoint)
        assert poller.finish(10) is StopReason.FINISHED
        assert [error.code for error in recorder.errors] == list(errors)
        return recorder.events, dict(poller.tasks)


def told(changes):
    return [(change.type, change.task_id) for change in changes]


@pytest.mark.parametrize("kind", record.KEYS)
def test_a_workflow_checkpoint_keeps_its_floor_its_keys_and_its_held_event(dynapoll_table, kind):
    table, keys = record.events_table(kind), record.KEYS[kind][1]
    for key in keys[:4]:  # The terminal event is in the checkpoint alone.
        table.put_item(Item={"workflow_id": "wf", "timestamp": key})
    options = {"table_name": table.name, "checkpoint": f"workflow-{kind}.json"}
    events = dynapoll.follow("wf", 10, **options)
    late, last = events
    assert (late.timestamp, late.late, events.reason) == (keys[2], True, StopReason.FAILED)
    assert last.data == {"workflow_id": "wf", "timestamp": keys[4], **record.TERMINAL}
    assert list(dynapoll.follow("wf", 10, **options)) == []


def test_a_checkpoint_is_refused_while_it_is_locked_as_the_release_locks_it():
    with open("workflow-text.json.lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(dynapoll.CheckpointError, match="in use"):
            next(dynapoll.follow("wf", 5, table_name="text-keys", checkpoint="workflow-text.json"))


def test_a_native_feed_checkpoint_gives_what_was_pending_then_what_is_new(sqlite_log):
    changes, board = read_feed(create_app(sqlite_log), checkpoint="feed-native.json")
    assert told(changes) == STORY[2:]
    assert (changes[0].data, changes[0].task) == ({"agent": "Zoë"}, ROOF | {"status": "todo"})
    assert board == {"roof": ROOF, "pond": POND}


def test_a_veritas_checkpoint_gives_what_was_pending_then_what_is_new():
    app = record.veritas(1, 2, 3, 4)
    changes, board = read_feed(app, checkpoint="feed-veritas.json", dialect="veritas")
    assert told(changes) == [("comment.added", "roof")] * 3
    assert [change.data["text"] for change in changes] == ["Note 2", "Note 3", "Note 4"]
    assert board["roof"]["status"] == "todo"


def test_a_keys_file_grants_what_it_granted(sqlite_log):
    app = create_app(sqlite_log, "keys.json")
    assert read_feed(app, GARDENER)[1] == {"pond": POND}
    change = {"type": "task.completed", "taskId": "pond"}
    with record.serving(app) as url:
        responses = [
            urllib3.request("POST", f"{url}/api/changes", json=change, headers={"X-API-Key": key})
            for key in ("dpk_unknown", GARDENER, ADMIN)
        ]
    assert [response.status for response in responses] == [401, 403, 201]


@pytest.mark.parametrize("store", ["sqlite_log", "dynamodb_log"])
def test_a_change_log_can_be_trimmed_and_a_watchers_checkpoint_heals(request, store):
    log = request.getfixturevalue(store)
    assert (log.trim(0), log.tasks()) == (len(STORY), {"roof": ROOF, "pond": POND})
    _, board = read_feed(create_app(log), checkpoint="feed-native.json", errors=["Gap"])
    assert board == log.tasks()
    assert log.record("task.restored", "gate").task["project"] == "garden"


@pytest.mark.parametrize("store", ["sqlite_log", "dynamodb_log"])
def test_a_change_log_gives_its_history_and_its_board_and_takes_more(request, store):
    log = request.getfixturevalue(store)
    changes, board = read_feed(create_app(log), since="2025-01-01")
    assert (told(changes), board) == (STORY, {"roof": ROOF, "pond": POND})
    assert [c.timestamp for c in changes] == [f"2026-01-01T00:00:00.00000{n}Z" for n in range(6)]
    with pytest.raises(ConflictError, match="archived"):
        log.record("task.completed", "gate")
    assert log.record("task.restored", "gate").task["project"] == "garden"


@since_0_2
@pytest.mark.parametrize("location", ["trimmed.db", "dynamodb://trimmed"])
def test_a_trimmed_log_keeps_its_tasks_its_trim_point_and_its_later_changes(
    dynapoll_table, stack, location
):
    restore_table("trimmed-dynamodb.json", dynapoll_table.endpoint_url)
    log = stack.enter_context(open_change_log(location))
    app, last_dropped = create_app(log), len(record.BEFORE_THE_TRIM) - 1
    stamp = "2026-01-01T00:00:00.{:06}Z".format
    assert told(read_feed(app, since=stamp(last_dropped))[0]) == STORY[5:]
    _, board = read_feed(app, since=stamp(last_dropped - 1), errors=["Gap"])
    assert board == log.tasks() == {"roof": ROOF, "pond": POND}
    with pytest.raises(ConflictError, match="was deleted"):
        log.record("task.created", "shed")
    assert log.record("task.restored", "gate").task["project"] == "garden"
    assert (log.trim(0), set(log.tasks())) == (2, {"roof", "pond", "gate"})


@pytest.fixture
def check_resuming(request, monkeypatch):
    def check(resume, scene, store):
        url = None
        if scene == "workflow" or store == "dynamodb":
            url = request.getfixturevalue("dynapoll_table").endpoint_url
            monkeypatch.delenv("AWS_ENDPOINT_URL_DYNAMODB_STREAMS")
            record.events_table("number")
        if store == "dynamodb":
            restore_table("checkpoints-dynamodb.json", url)
        if store == "django":
            with contextlib.closing(sqlite3.connect("django.db")) as database:
                database.executescript(Path("checkpoints-django.sql").read_text())
        before = json.loads(Path("delivered.json").read_text())[f"{scene} {store}"]
        everything, rest, again = positions.call_for(store, resume, scene, store, url)
        assert rest
        assert again == []
        # The sort is stable, so this also shows that each item's writes came in order.
        assert by_item(before + rest) == by_item(everything)
        return rest

    return check


def by_item(writes):
    return sorted(writes, key=lambda write: str(write[0]))


@since_0_2
@pytest.mark.parametrize("store", positions.STORES)
@pytest.mark.parametrize("scene", positions.SCENES)
def test_resuming_from_a_position_delivers_exactly_the_rest(check_resuming, scene, store):
    check_resuming(positions.resume, scene, store)


@since_0_3
@pytest.mark.parametrize("store", positions.STORES)
@pytest.mark.parametrize("scene", failures.SCENES)
def test_resuming_after_failures_delivers_exactly_what_failed(check_resuming, scene, store):
    rest = check_resuming(failures.resume, scene, store)
    if scene == "owed":
        assert rest.pop() == failures.BACKFILLED
    assert {number for number, _ in rest} == failures.FAILING


@since_0_3
@pytest.mark.parametrize("store", positions.STORES)
@pytest.mark.parametrize("scene", ["parked", "owed"])
def test_parked_events_reach_every_subscription(check_resuming, scene, store):
    rest = check_resuming(failures.resume_with_subscriptions, scene, store)
    assert {number for number, _ in rest} == failures.FAILING
