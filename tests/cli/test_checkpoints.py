import fcntl
from pathlib import Path

import boto3
import pytest
from click.testing import CliRunner

import dynapoll
from dynapoll.cli import main
from dynapoll.testing import EventRecorder
from tests.support.servers import DYNAPOLL, ROOT, eventually, process


def checkpoint(*arguments):
    result = CliRunner().invoke(main, ["checkpoint", *map(str, arguments)])
    return result.exit_code, " ".join(result.output.split())


@pytest.mark.parametrize("target", ["position", "dynamodb://checkpoints/a/b"])
def test_show_and_delete_while_held_and_afterwards(moto_table, make_service, target):
    moto_table.put(1, 7)
    EventRecorder(service := make_service(lease=1))
    service.start_polling("wf", checkpoint=target)
    eventually(lambda: "read through" in checkpoint("show", target)[1])
    assert "held by: nobody" not in checkpoint("show", target)[1]
    status, said = checkpoint("delete", target)
    assert (status, "Stop that one first" in said) == (2, True)
    service.stop_polling()
    status, said = checkpoint("show", target)
    assert (status, said.partition(" table:")[0]) == (0, "of: one workflow workflow: wf")
    assert said.endswith("read through: 7 keys remembered: 2 ended: no held by: nobody")
    assert checkpoint("delete", target)[0] == 0
    for command in ("show", "delete"):
        status, said = checkpoint(command, target)
        assert (status, "There is no checkpoint" in said) == (2, True)
    assert len(list(dynapoll.follow("wf", 20, until=lambda: True, checkpoint=target))) == 2


def test_show_takes_no_lock_and_sees_a_holder_until_it_is_killed(moto_table, monkeypatch):
    moto_table.put(1)
    locks = []
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: locks.append(arguments))
    with process([*DYNAPOLL, "tail", "wf", "--checkpoint", "position"]) as child:
        eventually(Path("position").exists)
        assert "held by: a running process" in checkpoint("show", "position")[1]
        child.kill(), child.wait(20)
    assert "held by: nobody" in checkpoint("show", "position")[1]
    assert locks == []


@pytest.mark.parametrize(
    ("flags", "region"), [([], "eu-west-2"), (["--region", "us-west-2"], "us-west-2")]
)
def test_show_looks_in_the_region_of_the_tables_arn(moto_table, monkeypatch, flags, region):
    signatures, session = [], boto3.Session()
    session.events.register(
        "before-send", lambda request, **_: signatures.append(request.headers["Authorization"])
    )
    dynapoll.configure(session=session)
    monkeypatch.setenv(
        "DYNAPOLL_TABLE_NAME", "arn:aws:dynamodb:eu-west-2:123456789012:table/orders"
    )
    checkpoint("show", "dynamodb://checkpoints/a", *flags)
    assert f"/{region}/dynamodb/" in str(signatures[0])


def test_delete_waits_out_a_dead_holder(moto_table, monkeypatch):
    moto_table.put(1)
    monkeypatch.setenv("DYNAPOLL_LEASE", "1")
    with process([*DYNAPOLL, "tail", "wf", "--checkpoint", "dynamodb://checkpoints/a"]) as child:
        child.stdout.readline()
    status, said = checkpoint("delete", "dynamodb://checkpoints/a")
    assert (status, "Waiting up to 1 s" in said) == (0, True)


def test_show_knows_tables_and_feeds(moto_table):
    list(dynapoll.follow_table(20, lambda: True, checkpoint="position"))
    assert "shards to read: 1 backfill: none under way" in checkpoint("show", "position")[1]
    released = ROOT / "tests/released/0.1.0/feed-veritas.json"
    assert "of: a changes feed" in checkpoint("show", released)[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("delete notes.txt", "isn't a checkpoint"),
        ("show notes.txt", "is damaged"),
        ("show .", "Is a directory"),
        ("show dynamodb://checkpoints", "dynamodb://TABLE/NAME"),
        ("show dynamodb://absent/name", "There is no table 'absent'"),
    ],
)
def test_what_is_not_a_checkpoint_is_refused_and_left(moto_table, arguments, words):
    Path("notes.txt").write_text("Mine")
    status, said = checkpoint(*arguments.split())
    assert (status, words in said, Path("notes.txt").read_text()) == (2, True, "Mine")
