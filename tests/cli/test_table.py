"""The commands for a whole table."""

import json
import os
import shlex
from datetime import datetime
from decimal import Decimal

import pytest
from click.testing import CliRunner

import dynapoll
from dynapoll.cli import main
from tests.support.servers import DYNAPOLL, process, run

T = 1_767_261_600_000  # 2026-01-01T10:00:00Z
ALL = ["tail", "--all", "--no-follow", "--interval", "0.01"]
DIGITS = Decimal("0.10000000000000000001")


def invoke(*arguments):
    return CliRunner().invoke(main, arguments)


def printed(result):
    assert result.exit_code == 0, result.output
    return [json.loads(line, parse_float=Decimal) for line in result.stdout.splitlines()]


@pytest.fixture
def history(moto_table):
    """A workflow that failed, and then an item that was written twice and removed."""
    moto_table.put(T, kind="workflow_error")
    key = {"workflow_id": "a-very-long-start-\x1b[2J-7", "timestamp": T}
    moto_table.put_items([key | {"n": DIGITS}, key | {"n": 2}])
    dynapoll.get_dynamodb_resource().Table(moto_table.name).delete_item(Key=key)
    return key


def test_piped_it_prints_items_past_a_failed_workflow_and_resumes(history):
    flags = [*ALL, "--since", "oldest", "--checkpoint", "place"]
    *items, removal = printed(invoke(*flags))
    assert [item.get("n") for item in items] == [None, DIGITS, 2]
    assert removal == history | {"dynapoll_action": "remove"}
    assert printed(invoke(*flags)) == []


@pytest.mark.parametrize("flag", ["--type=paid,sent", "--where=n=1"])
def test_a_filter_matches_a_removed_item_only_if_removals_were_asked_for(moto_table, flag):
    table = dynapoll.get_dynamodb_resource().Table(moto_table.name)
    for stamp, kind in [(1, "paid"), (2, "note")]:
        moto_table.put(stamp, kind=kind, n=stamp)
        table.delete_item(Key={"workflow_id": "wf", "timestamp": stamp})
    flags = [*ALL, "--since", "oldest", flag]
    [item] = printed(invoke(*flags))
    removal = {"workflow_id": "wf", "timestamp": 1, "dynapoll_action": "remove"}
    assert printed(invoke(*flags, "--actions", "all")) == [item, removal]


def test_a_type_is_refused_on_a_stream_without_new_images(dynapoll_table):
    make_table("bare", StreamSpecification={"StreamEnabled": True, "StreamViewType": "KEYS_ONLY"})
    result = invoke(*ALL, "--table", "bare", "--type", "paid")
    assert (result.exit_code, "--type" in result.stderr) == (3, True)


def test_a_gap_ends_it_unless_it_is_told_to_skip(history, moto_table):
    flags = [*ALL, "--since", "oldest", "--checkpoint", "place"]
    printed(invoke(*flags))
    dynapoll.get_dynamodb_resource().Table(moto_table.name).delete()
    dynapoll.create_table()
    moto_table.put(T, n=3)
    stopped = invoke(*flags)
    assert (stopped.exit_code, stopped.stdout) == (3, "")
    assert [item["n"] for item in printed(invoke(*flags, "--on-gap", "skip"))] == [3]


def test_an_envelope_has_every_member_and_every_digit(history):
    [line] = printed(invoke(*ALL, "--since", "5m", "--envelope", "--actions", "modify"))
    assert datetime.fromisoformat(line.pop("written_at")).tzinfo
    assert line.pop("record_id")
    members = {"event_type": None, "action": "modify", "previous": history | {"n": DIGITS}}
    assert line.pop("generation") == 0
    assert line == history | members | {"data": history | {"n": 2}}


def test_a_terminal_shows_workflows_removals_and_a_summary(history, moto_table, on_terminal):
    status, lines, raw = on_terminal(*ALL, "--since", "oldest")
    assert (status, "\x1b[2J" in raw) == (0, False)
    assert lines[0].split()[1:] == ["wf", "workflow_error"]
    assert lines[3].split()[1].startswith("a-ver…")
    assert lines[3].endswith(f"removed {T} n=2")
    assert lines[5:] == [
        f"{moto_table.name} read to its latest event: 4 events of 2 workflows",
        "Items: 2 inserted, 1 modified, 1 removed",
        "Workflows: 1 failed",
        "",
        "The latest failures:",
        lines[0],
    ]


def make_table(name, key_type="N", **options):
    return dynapoll.get_dynamodb_resource().create_table(
        TableName=name,
        KeySchema=[{"AttributeName": "id", "KeyType": "HASH"}],
        AttributeDefinitions=[{"AttributeName": "id", "AttributeType": key_type}],
        BillingMode="PAY_PER_REQUEST",
        **options,
    )


def test_a_table_without_a_stream_gets_one_and_is_backfilled(dynapoll_table):
    make_table("old").put_item(Item={"id": 1})
    refused = invoke(*ALL, "--table", "old")
    assert (refused.exit_code, "dynapoll init --stream" in refused.stderr) == (3, True)
    for _ in range(2):
        assert "Its stream is on" in invoke("init", "--stream", "--table", "old").stdout
    assert printed(invoke(*ALL, "--table", "old", "--backfill")) == [{"id": 1}]


@pytest.mark.parametrize(
    ("kind", "warns"),
    [("NEW_AND_OLD_IMAGES", False), ("NEW_IMAGE", False), ("OLD_IMAGE", True), ("KEYS_ONLY", True)],
)
def test_init_names_the_kind_of_stream_and_warns_of_bare_keys(dynapoll_table, kind, warns):
    make_table("old", StreamSpecification={"StreamEnabled": True, "StreamViewType": kind})
    result = invoke("init", "--stream", "--table", "old")
    assert (result.exit_code, f"({kind})" in result.stdout) == (0, True)
    cure = "update-table --table-name old --stream-specification StreamEnabled=false --region"
    assert (bool(result.stderr), cure in result.stderr) == (warns, warns)


def test_no_follow_waits_out_the_stream_delay(moto_table):
    assert invoke(*ALL, "--timeout", "1", "--stream-delay", "600").exit_code == 124
    assert invoke(*ALL, "--timeout", "30", "--stream-delay", "0.01").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "Name a workflow"),
        ("wf --all -n 1", "-n is for one workflow"),
        ("wf --backfill", "--backfill is for the whole table"),
        ("wf --envelope", "--envelope is for the whole table"),
        ("wf --on-gap skip", "--on-gap is for the whole table"),
        ("wf --stream-delay 1", "--stream-delay is for the whole table"),
        ("--all --stream-delay soon", "the flag --stream-delay"),
        ("--all -n 1", "-n is for one workflow"),
        ("wf -n few", "-n must be a whole number"),
        ("wf -n 1 --since 5m", "Give one of them"),
        ("wf --where failed", "NAME=VALUE"),
        ("wf --where status!=ok", "only test that a value is equal"),
        ("wf --where n>=5", "only test that a value is equal"),
        ("wf --sort-key-format days", "the flag --sort-key-format"),
        ("--all --linger 0", "--linger is for one workflow"),
        ("--all --backfill --since 5m", "takes no since"),
        ("--all --since 12", "an age such as 5m"),
        ("--all --actions update", "insert, modify, remove, expire"),
    ],
)
def test_flags_that_do_not_fit_get_one_message(arguments, words):
    result = invoke("tail", *arguments.split())
    [line] = result.stderr.splitlines()
    assert (result.exit_code, words in line) == (2, True), line


def test_the_demo_interleaves_workflows_and_ends_by_itself(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_DYNAMODB_STREAMS", "http://127.0.0.1:1")
    result = run("demo", "--all")
    kinds = [json.loads(line)["event_type"] for line in result.stdout.splitlines()]
    assert (result.returncode, len(kinds), kinds.count("workflow_complete")) == (0, 66, 3)
    assert kinds.index("workflow_complete") > 22


def test_local_serves_the_stream_wherever_the_shell_sent_it_before(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_DYNAMODB_STREAMS", "http://127.0.0.1:1")
    with process([*DYNAPOLL, "local", "--port", 0]) as child:
        exports = dict(shlex.split(child.stdout.readline())[1].split("=") for _ in range(8))
        assert run(*ALL, env=os.environ | exports).returncode == 0
