"""An argument means what its author meant, or is refused and stores nothing."""

import json

import pytest
from click.testing import CliRunner

from dynapoll import InputError, follow_table
from dynapoll.changes import create_app, open_change_log
from dynapoll.cli import main
from tests.changes.conftest import host  # noqa: F401
from tests.workflows.test_since import zone  # noqa: F401
from tests.workflows.test_writer import stored

RECORD = ("changes", "record", "task.created", "a")


def run(*arguments):
    return CliRunner().invoke(main, arguments)


def board():
    with open_change_log() as log:
        return log.tasks()


def test_a_value_is_a_number_if_it_prints_back_as_typed(moto_table):
    typed = ["a=-1.5", "b=007", 'c="1.10"', "d=0", "e=[1.10]", f"f={10**30 + 1}", "g=+5"]
    meant = {"a": -1.5, "b": "007", "c": "1.10", "d": 0, "e": [1.1], "f": 10**30 + 1, "g": "+5"}
    assert json.loads(run("emit", "wf", "note", *typed).stdout).items() >= meant.items()
    run(*RECORD, *typed)
    assert board() == {"a": meant}


@pytest.mark.parametrize(
    ("typed", "number"),
    [("1.10", "1.1"), ("2.0", "2"), ("1234e56", "1234" + "0" * 56), ("-0", "0"), ("1E-2", "0.01")],
)
def test_a_value_that_could_be_a_number_or_text_is_refused(moto_table, typed, number):
    for command in (("emit", "wf", "note"), RECORD):
        refused = run(*command, f"v={typed}")
        assert refused.exit_code == 2
        assert f"v={number} " in refused.stderr
        assert f"""v='"{typed}"'""" in refused.stderr
    assert (stored(), board()) == ([], {})


@pytest.mark.parametrize("typed", ["1e999", "12e34567890123456789012"])
def test_a_hash_that_is_too_large_for_a_number_is_refused_too(typed):
    assert f"""v='"{typed}"'""" in run(*RECORD, f"v={typed}").stderr


@pytest.fixture
def feed(stack, host, monkeypatch):  # noqa: F811
    key = run("changes", "add-key", "bot", "--write").stdout.strip()
    monkeypatch.setenv("DYNAPOLL_API_KEY", key)
    feed = host(create_app(stack.enter_context(open_change_log()), "keys.json"))
    feed.key = key
    return feed


@pytest.mark.parametrize("typed", ["0.12345678901234567891", "[9007199254740993.5]", "[1e-999]"])
def test_the_feed_refuses_a_number_that_it_would_round(feed, typed):
    assert "round" in run(*RECORD, f"v={typed}").stderr
    body = f'{{"type": "task.created", "taskId": "a", "data": {{"v": {typed}}}}}'
    answer = feed.request("POST", key=feed.key, body=body)
    assert (answer.status, b"round" in answer.data, board()) == (400, True, {})


def test_the_server_reads_a_time_with_no_zone_as_utc(feed, zone):  # noqa: F811
    zone("EST5")
    stamp = json.loads(run(*RECORD).stdout)["timestamp"]
    run("changes", "record", "task.created", "b")
    answer = feed.get(key=feed.key, since=stamp.rstrip("Z"), wait="1.125").json()
    assert [change["taskId"] for change in answer["changes"]] == ["b"]


@pytest.mark.parametrize("age", ["6m", "6M", "6 m", "1d6m"])
def test_m_is_refused_where_it_would_delete_data(moto_table, age):
    run(*RECORD)
    for refused in (run("changes", "trim", "--keep", age), run("emit", "wf", "a", f"ttl={age}")):
        assert (refused.exit_code, "90min" in refused.stderr) == (2, True)
    assert stored() == []


def test_keep_needs_a_unit_in_python_too():
    with open_change_log() as log:
        log.record("task.created", "a")
        with pytest.raises(InputError, match="unit"):
            log.trim(30)
        assert (log.trim("2 weeks"), log.trim("6min"), log.trim(0)) == (0, 0, 1)


@pytest.mark.parametrize(
    "arguments",
    [
        ("add-key", "other", "--project", "a,b"),
        ("add-key", "other", "--project", "a;b"),
        ("watch", "--project", "a,b"),
        ("watch", "--status", "todo, doing"),
        ("watch", "--project", "a", "--project", "b"),
    ],
)
def test_a_list_is_not_taken_for_one_name(feed, arguments):
    ending = (feed.url, "--no-follow") if arguments[0] == "watch" else ()
    refused = run("changes", *arguments, *ending)
    assert (refused.exit_code, "takes one" in refused.stderr) == (2, True)
    assert "other" not in run("changes", "list-keys").stdout


def test_quotes_let_a_name_have_a_comma(feed, monkeypatch):
    run(*RECORD, "project=Acme, Inc.")
    key = run("changes", "add-key", "acme", "--project", '"Acme, Inc."').stdout.strip()
    monkeypatch.setenv("DYNAPOLL_API_KEY", f'"{key}"')
    watched = run("changes", "watch", feed.url, "--no-follow", "--project", '"Acme, Inc."')
    assert json.loads(watched.stdout)["taskId"] == "a"


@pytest.mark.parametrize(("since", "count"), [("now", 0), ("oldest", 1), ("5 minutes", 1)])
def test_a_feed_takes_the_same_since(feed, since, count):
    run(*RECORD)
    watched = run("changes", "watch", feed.url, "--no-follow", "--since", since)
    assert (watched.exit_code, len(watched.stdout.splitlines())) == (0, count)


def test_a_watcher_refuses_a_time_with_no_zone(feed, zone):  # noqa: F811
    zone("EST5")
    refused = run("changes", "watch", feed.url, "--no-follow", "--since", "2026-12-25T09:00")
    assert "no time zone" in refused.stderr


def test_rewind_refuses_a_time_with_no_zone(moto_table, zone):  # noqa: F811
    list(follow_table(30, until=lambda: True, checkpoint="position"))
    zone("EST5")
    refused = run("checkpoint", "rewind", "position", "--to", "2026-12-25T09:00", "--yes")
    assert "--to has no time zone" in refused.stderr
