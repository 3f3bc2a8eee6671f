"""What ``tail --all`` says on a terminal: what each write changed, and what was hidden."""

import functools
import shlex
from datetime import datetime
from decimal import Decimal

import pytest
from freezegun import freeze_time

import dynapoll
from dynapoll.cli import main
from dynapoll.terminal.lines import EventLines
from dynapoll.testing import make_event
from tests.cli.test_table import make_table
from tests.support.servers import ROOT

KEY = {"workflow_id": "u1"}


def changes(old, new, width=200):
    event = make_event(KEY | new, previous=KEY | old, sort_key=None)
    drawn = EventLines(dynapoll.load_config()).draw(event, width)
    lines = ["".join(text for text, _ in line) for line in drawn]
    assert max(map(len, lines)) < width
    return " ".join(line.strip() for line in lines).partition("modified ")[2]


def test_the_manuals_sample_is_what_is_drawn():
    settings = {"partition_key": "PK", "sort_key": "SK"}
    old = {"PK": "USER#1", "SK": "PROFILE", "role": "member", "nick": "Ada", "tags": {"alpha"}}
    old["address"] = {"city": "London"}
    admin = old | {"role": "admin"}
    moved = admin | {"address": {"city": "New York"}, "tags": {"alpha", "beta"}, "team": "core"}
    del moved["nick"]
    lines, drawn = EventLines(dynapoll.load_config(**settings)), ""
    for time, before, after in [("16:47:10", old, admin), ("16:47:12", admin, moved)]:
        with freeze_time(datetime.fromisoformat(f"2026-01-01 {time}").astimezone()):
            for line in lines.draw(make_event(after, previous=before, **settings), 80):
                drawn += "".join(text for text, _ in line).rstrip() + "\n"
    assert f"```text\n{drawn}```" in (ROOT / "docs/command-line.md").read_text(encoding="utf-8")


def nested(value):
    return {"a": functools.reduce(lambda inner, _: [inner], range(30), value)}


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        ({"name": "Al", "role": "member"}, {"name": "Al", "role": "admin"}, "role: member → admin"),
        ({"a": {"b": {"c": 1, "d": 2}}}, {"a": {"b": {"c": 3, "d": 2}}}, "a.b.c: 1 → 3"),
        ({"nick": "Al"}, {"team": {"id": None}}, '-nick: Al, +team: {"id": null}'),
        ({"ttl": 1}, {"ttl": 2}, "ttl: 1 → 2"),
        ({"a": [1, 2, 3]}, {"a": [1, 9, 2, 3]}, "+a.1: 9"),
        ({"a": [1, 1]}, {"a": [1]}, "-a.1: 1"),
        ({"a": [{"n": 1}, 5]}, {"a": [{"n": 2}, 5]}, "a.0.n: 1 → 2"),
        ({"a": {"x", "y"}}, {"a": {"y", "z"}}, 'a: +{"z"} -{"x"}'),
        ({"a": 1}, {"a": "1"}, 'a: 1 → "1"'),
        ({"a": [1]}, {"a": [True]}, "a.0: 1 → true"),
        ({"a": None}, {"a": "null"}, 'a: null → "null"'),
        ({"a": ""}, {"a": b"\0"}, 'a: "" → <AA==>'),
        ({"a": "Al"}, {"a": "Al "}, 'a: "Al" → "Al "'),
        ({"a": "Al"}, {"a": "A\u200bl"}, r'a: "Al" → "A\u200bl"'),
        ({"\x1b[2J": 1}, {"\x1b[2J": "\n"}, r'\x1b[2J: 1 → "\n"'),
        ({"a": 0.1}, {"a": Decimal("0.1" + "0" * 30 + "1")}, f"a: 0.1 → 0.1{'0' * 30}1"),
        ({"a": 1}, {"a": 1.0}, "(nothing changed)"),
        (nested(1), nested(2), f"a{'.0' * 30}: 1 → 2"),
    ],
)
def test_a_modification_shows_only_what_changed(old, new, shown):
    assert changes(old, new) == shown


def test_a_long_value_is_cut_around_its_change_but_an_error_is_whole():
    before, after = (f"{'x' * 100_000} is {word} {'y' * 100_000}" for word in ("off", "on"))
    shown = changes({"bio": before}, {"bio": after}, 80)
    assert shown == f"bio: …xxx is off {'y' * 13}… → …xxx is on {'y' * 14}…"
    error = "It was refused. " * 20 + "The end."
    assert changes({}, {"error": error}, 80) == f"+error: {error}"
    failure = {"event_type": "workflow_error"}
    assert changes(failure, failure | {"why": error}, 80) == f"+why: {error}"


def test_one_write_does_not_fill_the_screen():
    shown = changes({}, {f"f{number:03}": 1 for number in range(500)}, 80)
    assert shown.endswith("+f019: 1, and 480 more (see --envelope)")


@pytest.fixture
def tail(capsys, monkeypatch):
    def lines(arguments):
        monkeypatch.setattr("sys.stdout.isatty", lambda: True)
        monkeypatch.setenv("NO_COLOR", "1")
        monkeypatch.setenv("COLUMNS", "80")
        main(["tail", "--interval", "0.01", *shlex.split(arguments)], standalone_mode=False)
        return capsys.readouterr().out.splitlines()

    return lines


def test_the_summary_counts_what_was_printed_and_what_was_hidden(moto_table, tail):
    table = dynapoll.get_dynamodb_resource().Table(moto_table.name)
    for name in ("wf", "other"):
        moto_table.put(1, 2, role="member", workflow_id=name)
        moto_table.put(1, role="admin", workflow_id=name)
        for stamp in (1, 2):
            table.delete_item(Key={"workflow_id": name, "timestamp": stamp})
    flags = "wf --all --since oldest --no-follow --where role=admin"
    line, _, title, *rest = tail(flags)
    assert line.endswith("wf  note  modified 1 role: member → admin")
    assert title.endswith(": 1 event of 1 workflow")
    assert rest == [
        "Hidden: 5 events of other keys.",
        "Hidden: 4 events that didn't match --type or --where.",
        "Items: 1 modified",
    ]
    assert tail(f"{flags} --actions all")[-2:] == [
        "Hidden: 3 events that didn't match --type or --where.",
        "Items: 1 modified, 1 removed",
    ]


def test_a_workflows_summary_counts_what_was_printed_and_still_gives_the_failure(moto_table, tail):
    moto_table.put(1, 2)
    moto_table.put(3, kind="workflow_error", error="No.")
    lines = tail("wf --type note --linger 0")
    assert (lines[3], lines[-1]) == ("wf failed: 2 of 3 events", "3  workflow_error  No.")


def test_leaving_out_actions_loses_no_item_of_a_backfill(moto_table, tail):
    moto_table.put(1)
    table = dynapoll.get_dynamodb_resource().Table(moto_table.name)
    table.delete_item(Key={"workflow_id": "wf", "timestamp": 1})
    moto_table.put(1)
    assert tail("--all --backfill --actions modify --no-follow")[-1] == "Items: 1 stored"


@pytest.mark.parametrize(("kind", "shown"), [("NEW_IMAGE", "role=admin"), ("OLD_IMAGE", "")])
def test_a_stream_with_one_image_claims_no_changes(dynapoll_table, tail, kind, shown):
    stream = {"StreamEnabled": True, "StreamViewType": kind}
    table = make_table("users", StreamSpecification=stream)
    for role in ("member", "admin"):
        table.put_item(Item={"id": 7, "role": role})
    lines = tail("--all --since oldest --no-follow --table users")
    assert lines[1].partition("modified")[2].strip() == shown
