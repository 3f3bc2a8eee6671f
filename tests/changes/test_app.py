"""The feed over HTTP, through waitress."""

import http.client
import json
import os
import sys
import tracemalloc
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from freezegun import freeze_time
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from dynapoll import ConfigError
from dynapoll.changes import create_app, open_change_log
from dynapoll.changes.wsgi.quota import WRITES
from tests.support.servers import eventually, process
from tests.support.sizes import IS_FULL

START = "1970-01-01T00:00:00Z"


def summary(response):
    return [
        (change["type"], change["taskId"], change["data"]) for change in response.json()["changes"]
    ]


def test_the_board_then_changes_then_a_304(feed, log):
    log.record("task.created", "a", {"status": "todo"})
    log.record("task.created", "gone")
    log.record("task.updated", "a", {"title": "Ship"})
    head = log.record("task.deleted", "gone").timestamp
    board = feed.get()
    assert summary(board) == [("task.created", "a", {"status": "todo", "title": "Ship"})]
    assert board.json().keys() == {"timestamp", "changes", "hasMore", "view"}
    assert board.json()["timestamp"] == feed.get(since=head).json()["timestamp"] == head
    tag = board.headers["ETag"]
    for again in (feed.get(tag=tag), feed.get(tag=tag, since=head)):
        assert (again.status, again.data, again.headers["ETag"]) == (304, b"", tag)
        assert again.headers["Cache-Control"] == "private, no-cache"
        assert "Connection" not in again.headers
    posted = feed.post("task.completed", "a")
    assert (posted.status, feed.get(tag=tag, since=head).json()["changes"]) == (
        201,
        [posted.json()],
    )


@pytest.mark.parametrize("rewritten", ["W/{}", " {}  ", '"other", {}', "bare", "gzip"])
def test_a_tag_matches_as_proxies_and_scripts_rewrite_it(feed, rewritten):
    tag = feed.get().headers["ETag"]
    special = {"bare": tag.strip('"'), "gzip": tag[:-1] + '-gzip"'}
    assert feed.get(tag=special.get(rewritten) or rewritten.format(tag)).status == 304


@pytest.mark.parametrize("tag", ["", "*", '""', "é", "r." * 2000], ids=range(5))
def test_any_other_tag_gets_the_changes(feed, tag):
    assert feed.get(tag=tag).status == 200


def test_a_heads_tag_stands_for_nothing_sent(feed, log):
    first = log.record("task.created", "a").timestamp
    assert feed.get(tag=feed.request("HEAD").headers["ETag"]).status == 200
    assert (
        feed.get(since=first, tag=feed.request("HEAD", since=first).headers["ETag"]).status == 304
    )
    log.record("task.created", "b")
    assert (
        feed.get(since=first, tag=feed.request("HEAD", since=first).headers["ETag"]).status == 200
    )


def test_a_write_by_this_process_shows_at_once_and_anothers_soon(feed):
    tag = feed.get().headers["ETag"]
    with open_change_log("changes.db") as second_handle:
        second_handle.record("task.created", "a")
    response = feed.get(tag=tag)
    assert response.status == 200
    with process(
        [sys.executable, "-m", "dynapoll", "changes", "record", "task.created", "b"]
    ) as child:
        assert child.wait(30) == 0
    eventually(lambda: feed.get(tag=response.headers["ETag"]).status == 200)


def test_pages_end_at_the_limit_or_at_4_mb_but_a_board_is_whole(feed, log):
    for number in range(70):
        log.record("task.created", str(number), {"bulk": "x" * 64_000})
    page = feed.get(since=START, limit=2).json()
    assert (page["hasMore"], page["timestamp"]) == (True, page["changes"][1]["timestamp"])
    page = feed.get(since=page["timestamp"]).json()
    assert (page["hasMore"], len(page["changes"])) == (True, 63)
    page = feed.get(since=page["timestamp"], limit=5).json()
    assert (page["hasMore"], len(page["changes"])) == (False, 5)
    assert len(feed.get(limit=1).json()["changes"]) == 70


def test_a_filter_shows_a_task_enter_whole_and_leave(feed, log):
    log.record("task.created", "a", {"status": "new", "title": "Ship"})
    for status in ("todo", "doing", "done"):
        log.record("task.updated", "a", {"status": status})
    assert summary(feed.get(since=START, status="todo")) == [
        ("task.updated", "a", {"status": "todo", "title": "Ship"}),
        ("task.updated", "a", {"status": "doing"}),
    ]


def test_a_task_that_leaves_a_keys_sight_tells_it_nothing_more(feed, log):
    log.record("task.created", "a", {"project": "red", "status": "todo"})
    gone = log.record("task.completed", "a", {"project": "secret"})
    hidden = {
        "type": "task.updated",
        "taskId": "a",
        "timestamp": gone.timestamp,
        "data": {},
        "hidden": True,
    }
    assert feed.get(key="red", since=START, include="task").json()["changes"][1:] == [hidden]
    assert summary(feed.get(key="red", since=START, status="done")) == []
    assert summary(feed.get(key="red", since=START, project="secret")) == []


def test_a_key_writes_only_within_its_projects(feed, log):
    log.record("task.created", "theirs", {"project": "blue"})
    log.record("task.archived", "theirs")
    assert feed.post("task.created", "mine", key="red", project="red").status == 201
    refusals = [
        feed.post("task.created", "new", key="red"),
        feed.post("task.created", "new", key="red", project="blue"),
        feed.post("task.updated", "mine", key="red", project="blue"),
        feed.post("task.updated", "theirs", key="red", project="red"),
        feed.post("task.updated", "nobodys", key="red"),
    ]
    assert {(r.status, r.data) for r in refusals} == {(403, refusals[0].data)}
    assert feed.post("task.created", "new", key="reader").status == 403
    assert len(summary(feed.get(since=START))) == 3


@pytest.mark.parametrize(
    "typed",
    [
        "2026-02-07T15:00:00Z",
        "2026-02-07T15:00:00",
        "2026-02-07t15:00z",
        "2026-02-07T17:00:00+02:00",
        "2026-02-07T17:00:00%2B0200",
        "2026-02-07%2010:00:00%20-0500",
        "2026-02-07+15:00:00+UTC",
        "20260207T150000Z",
        "2026-02-07T15:00:00,000000999Z",
        "2026-W06-6T15",
        "2026-038T15:00Z",
        "2026-02-07T14:59:60Z",
        "2026-02-07T15,5+00:30",
        "2026-02-06T24:00:00-15:00",
        "%222026-02-07T15:00:00Z%22%0D",
    ],
)
def test_since_works_as_people_type_it(feed, log, typed):
    with freeze_time("2026-02-07T15:00:00Z"):
        log.record("task.created", "at")
        log.record("task.created", "just-after")
    assert summary(feed.get(f"since={typed}")) == [("task.created", "just-after", {})]


@pytest.mark.parametrize(
    ("query", "named"),
    [
        ("since=yesterday", "since"),
        ("since=null", "since"),
        ("since=1701011200123", "since"),
        ("since=07/02/2026", "since"),
        ("since=2026-366", "since"),
        ("since=2025-366T00:00Z", "since"),
        ("since=%FF%00", "since"),
        ("since=9999-12-31T23:59:59-23:00", "time zone"),
        ("limit=0", "limit"),
        ("limit=1001", "limit"),
        ("limit=ten", "limit"),
        ("include=all", "include"),
        ("wait=61", "wait"),
        ("wait=-1", "wait"),
        ("wait=nan", "wait"),
        ("wait=long", "wait"),
        ("exact=maybe", "exact"),
        ("status=a&status=b", "status"),
    ],
)
def test_a_bad_parameter_is_a_400_that_names_it(feed, query, named):
    response = feed.get(query)
    assert (response.status, response.json()["error"]["code"]) == (400, "bad_request")
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"", 400, "JSON"),
        (b"\xff", 400, "JSON"),
        (b"[" * 60_000, 400, "JSON"),
        (b"[]", 400, "object"),
        (b'{"type": ["task.created"], "taskId": "a"}', 400, "type"),
        (b'{"type": "task.created", "task_id": "a"}', 400, "task_id"),
        (b'{"type": "task.created", "taskId": "a", "data": {"n": 1e999}}', 400, "data"),
        (b'{"type": "task.updated", "taskId": "a"}', 409, "unknown"),
        (b" " * 70_000, 413, "64 KB"),
    ],
    ids=range(9),
)
def test_a_bad_post_is_explained_and_stores_nothing(feed, body, status, named):
    response = feed.request("POST", body=body)
    assert (response.status, summary(feed.get(since=START))) == (status, [])
    assert named in response.json()["error"]["message"]


def test_a_huge_body_is_refused_before_it_is_sent(feed):
    connection = http.client.HTTPConnection(urlsplit(feed.url).netloc, timeout=10)
    connection.request("POST", "/api/changes", headers={"Content-Length": str(10**8)})
    assert json.load(connection.getresponse())["error"]["code"] == "too_large"


def test_keys_methods_and_paths(feed, log, grants):
    assert [feed.get(key=key).status for key in (None, "", "wrong", " reader ")] == [
        401,
        401,
        401,
        200,
    ]
    assert feed.request("DELETE").headers["Allow"] == "GET, HEAD, POST"
    client = Client(create_app(log, grants.get, path="feed/"))
    statuses = [
        client.get(p, headers={"X-API-Key": "admin"}).status_code for p in ("/feed", "/api/changes")
    ]
    assert statuses == [200, 404]


def test_100_responses_a_minute_and_304s_and_heads_are_free(feed):
    tag = feed.get().headers["ETag"]
    for _ in range(99):
        assert (feed.get(tag=tag).status, feed.get().status) == (304, 200)
    over = feed.get()
    assert (over.status, 1 <= int(over.headers["Retry-After"]) <= 60) == (429, True)
    free = (
        feed.get(tag=tag),
        feed.request("HEAD"),
        feed.get(key="reader"),
        feed.post("task.created", "a"),
    )
    assert [response.status for response in free] == [304, 200, 200, 201]


def test_6000_posts_a_minute(log, grants, monkeypatch):
    assert (WRITES.amount, WRITES.get_expiry()) == (6000, 60)
    if not IS_FULL:
        monkeypatch.setattr(WRITES, "amount", 60)
    client = Client(create_app(log, grants.get))
    statuses = [
        client.post("/api/changes", headers={"X-API-Key": "admin"}).status_code
        for _ in range(WRITES.amount + 1)
    ]
    assert statuses[-2:] == [400, 429]


def test_an_unreadable_store_is_a_503_and_never_a_304(feed, caplog):
    tag = feed.get().headers["ETag"]
    os.rename("changes.db", "away.db")
    responses = feed.get(), feed.get(tag=tag), feed.post("task.created", "a")
    assert ([r.status for r in responses], Path("changes.db").exists()) == ([503] * 3, False)
    assert "changes.db" in caplog.text
    os.rename("away.db", "changes.db")
    assert feed.get(tag=tag).status == 304


@pytest.mark.parametrize("keys", [lambda key: {}[key], lambda key: True])
def test_a_faulty_keys_function_lets_nobody_in_and_logs_no_key(host, log, caplog, keys):
    assert host(create_app(log, keys)).get(key="s3cret").status == 503
    assert "keys function" in caplog.text
    assert "s3cret" not in caplog.text


def test_the_feed_outlives_its_redis(host, log, grants, redis, caplog):
    feed = host(create_app(log, grants.get, limiter_uri=redis.url))
    assert feed.get().status == 200
    redis.kill()
    redis.wait()
    assert [feed.get().status for _ in range(101)] == [200] * 100 + [429]
    assert "counts alone" in caplog.text


def test_a_bad_limiter_is_refused_without_its_password(log, grants):
    with pytest.raises(ConfigError, match="redis://HOST") as caught:
        create_app(log, grants.get, limiter_uri="reddis://:s3cret@127.0.0.1:1")
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("mount", "path"),
    [("/api/changes", "/api/changes"), ("/api", "/api/changes"), ("/v1", "/v1/api/changes")],
)
def test_it_works_where_another_app_mounts_it(log, grants, mount, path):
    client = Client(DispatcherMiddleware(None, {mount: create_app(log, grants.get)}))
    found = [client.get(path + end, headers={"X-API-Key": "admin"}) for end in ("", "/", "/health")]
    assert [response.status_code for response in found] == [200] * 3
    assert client.get(f"{path}/x").json["error"]["message"].endswith(f"The feed is at {path}.")


def test_health_needs_no_key_and_tells_only_whether_the_store_can_be_read(log, grants):
    client = Client(create_app(log, grants.get))
    assert client.get("/api/changes/health").json == {"status": "ok"}
    assert client.post("/api/changes/health").status_code == 405
    os.rename("changes.db", "away.db")
    eventually(lambda: client.get("/api/changes/health").status_code == 503)
    assert "changes.db" not in client.get("/api/changes/health").text


def test_the_quota_can_be_set(log, grants):
    client = Client(create_app(log, grants.get, rate=2))
    asked = (client.get("/api/changes", headers={"X-API-Key": "admin"}) for _ in range(3))
    assert [response.status_code for response in asked] == [200, 200, 429]


@pytest.mark.parametrize("option", [{"rate": 0}, {"rate": "many"}, {"max_waiters": -1}])
def test_a_bad_option_is_refused_by_name(log, grants, option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        create_app(log, grants.get, **option)


def test_a_large_board_is_whole_and_is_never_in_memory(log, grants):
    for number in range(200):
        log.record("task.created", str(number), {"bulk": "é" * 30_000})
    client = Client(create_app(log, grants.get))
    tracemalloc.start()
    with client.get("/api/changes", headers={"X-API-Key": "admin"}) as response:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4_000_000 < 12_000_000 < len(response.data) == response.content_length
        assert {c["taskId"]: c["data"] for c in response.json["changes"]} == log.tasks()
