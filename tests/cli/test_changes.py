import json
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.changes.conftest import Http
from tests.support.servers import DYNAPOLL, free_port, process, run


@pytest.fixture
def server(stack, monkeypatch):
    child = stack.enter_context(process([*DYNAPOLL, "changes", "serve", "--port", 0]))
    child.url = next(line for line in child.stderr if line.startswith("Serving")).split()[1]
    child.key = Path("keys.json.admin").read_text().strip()
    monkeypatch.setenv("DYNAPOLL_API_KEY", child.key)
    return child


def test_an_empty_folder_gives_a_feed_that_can_be_written_and_watched(server, on_terminal):
    recorded = run("changes", "record", "task.created", "a", "title=Ship", "points=1.5").stdout
    with process([*DYNAPOLL, "changes", "watch", server.url, "--interval", "0.05"]) as watcher:
        assert watcher.stdout.readline() == recorded
        posted = Http(server.url.removesuffix("/api/changes")).post(
            "task.completed", "a", server.key
        )
        assert json.loads(watcher.stdout.readline()) == posted.json()
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait(30) == 130
    status, [line], _ = on_terminal("changes", "watch", server.url, "--no-follow")
    assert (status, line.split()[1:]) == (
        0,
        ["task.created", "a", "title=Ship", "points=1.5", "status=done"],
    )
    server.terminate()
    assert (server.wait(30), server.stderr.read()) == (0, "")


def test_a_key_is_printed_alone_and_can_be_revoked(server, monkeypatch):
    for project in ("red", "blue"):
        run("changes", "record", "task.created", project, f"project={project}")
    [key] = run("changes", "add-key", "bot", "--project", "red").stdout.splitlines()
    monkeypatch.setenv("DYNAPOLL_API_KEY", key)
    assert json.loads(run("changes", "watch", server.url, "--no-follow").stdout)["taskId"] == "red"
    assert "already has" in run("changes", "add-key", "bot").stderr
    assert key not in run("changes", "remove-key", key).stderr
    assert run("changes", "remove-key", "bot").returncode == 0
    refused = run("changes", "watch", server.url)
    assert (refused.returncode, "401" in refused.stderr, key in refused.stderr) == (3, True, False)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("record task.updated a", 2, "unknown"),
        ("record task.made a", 2, "task.created"),
        ("record task.created a --store absent/log.db", 3, "absent/log.db"),
        ("watch http://127.0.0.1:{port}", 3, "Can't reach"),
        ("watch http://127.0.0.1:{port} --since soon", 2, "ISO 8601"),
        ("record task.updated a", 2, "Made a new change log"),
        ("trim --keep 30d", 3, "there is none at"),
        ("trim --keep 30", 2, "--keep must be"),
        ("list-keys", 2, "doesn't exist"),
        ("remove-key a", 2, "doesn't exist"),
        ("serve --port 0 --keys ~nobody-at-all/keys.json", 2, "can't be written"),
    ],
)
def test_a_failure_is_one_line_and_a_status(monkeypatch, arguments, status, words):
    monkeypatch.setenv("DYNAPOLL_API_KEY", "any")
    result = run("changes", *shlex.split(arguments.format(port=free_port())))
    [line] = result.stderr.splitlines()
    assert (result.returncode, words in line) == (status, True)


def test_watching_without_a_key_names_the_variable():
    result = run("changes", "watch", "http://127.0.0.1:1")
    assert (result.returncode, "Set DYNAPOLL_API_KEY" in result.stderr) == (2, True)


def test_record_says_when_it_has_made_a_log_and_trim_says_what_it_dropped():
    first, second = (run("changes", "record", "task.created", task).stderr for task in "ab")
    assert (first, second) == (f"Made a new change log: {Path('changes.db').absolute()}\n", "")
    assert run("changes", "trim", "--keep", "30d").stdout.startswith(
        "Dropped 0 changes from before"
    )
    assert run("changes", "trim", "--keep", "0").stdout.startswith("Dropped 2 changes from up to")


def test_list_keys_shows_rights_and_no_secret():
    run("changes", "add-key", "admin", "--write")
    run("changes", "add-key", "bot", "--project", "red", "--project", "a\x1b")
    assert run("changes", "list-keys").stdout.splitlines() == [
        "admin  read, write  all projects",
        "bot    read         'a\\x1b', 'red'",
    ]


def test_a_bad_rate_is_refused_by_name():
    result = run("changes", "serve", "--port", 0, "--rate", "0")
    assert (result.returncode, "--rate" in result.stderr) == (2, True)


def test_watch_hears_at_once_and_sigterm_answers_whoever_waits(server, stack):
    run("changes", "record", "task.created", "a")
    watcher = stack.enter_context(process([*DYNAPOLL, "changes", "watch", server.url]))
    watcher.stdout.readline()
    feed = Http(server.url.removesuffix("/api/changes"))
    tag = feed.get(key=server.key, project="none").headers["ETag"]
    with ThreadPoolExecutor() as pool:
        held = pool.submit(feed.get, key=server.key, project="none", tag=tag, wait=60)
        recorded = run("changes", "record", "task.completed", "a").stdout
        assert pool.submit(watcher.stdout.readline).result(20) == recorded
        server.terminate()
        assert (held.result(20).status, server.wait(20)) == (200, 0)
