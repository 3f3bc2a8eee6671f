"""Showing how far behind a table's checkpoint is, and dropping and rewinding from the shell."""

import json
import os
import pty
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import boto3
import pytest
from click.testing import CliRunner

import dynapoll
from dynapoll.cli import main
from tests.cli.test_checkpoints import checkpoint
from tests.streams.conftest import numbers, read
from tests.support.servers import DYNAPOLL, ROOT, eventually, process
from tests.support.stream import DAY, HOUR, Simulator
from tests.support.stream_hosts import hook

SHARED = "dynamodb://checkpoints/consumer"


@pytest.fixture
def simulator():
    """Its time stands still, three days ago, until a test adds to ``skew``."""
    began = int(time.time()) - 3 * DAY
    return hook(Simulator(lambda: began))


@pytest.fixture
def write(simulator):
    def write(number, key=None, then=0):
        simulator.put({"workflow_id": "wf", "timestamp": key or number, "number": number})
        simulator.skew += then

    return write


def consume(*bad, target="place", error="bad", **start):
    """Run a poller until it has caught up, parking these numbers. Returns those it handled."""
    handled = []

    def handle(event):
        if event.data["number"] in bad:
            raise ValueError(error)
        handled.append(event.data["number"])

    with dynapoll.TablePoller(on_failure="park", interval=0.01) as poller:
        poller.subscribe(handle, lambda error: None)
        poller.start_polling(checkpoint=target, **start)
        assert poller.finish(20) is dynapoll.StopReason.FINISHED
    return handled


def as_json(*arguments):
    result = CliRunner().invoke(main, ["checkpoint", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def rewind(to):
    return checkpoint("rewind", "place", "--to", to, "--yes")


def refused(*arguments):
    """Returns what it said, having checked that the checkpoint is as it was."""
    before = Path("place").read_bytes()
    status, said = checkpoint(*arguments)
    assert (status, Path("place").read_bytes()) == (2, before), said
    return said


def refused_rewind(to):
    return refused("rewind", "place", "--to", to, "--yes")


def head():
    return json.loads(Path("place").read_text().partition("\n")[0])


# How far behind.


def test_show_says_how_far_behind_and_fails_beyond_the_limit(simulator, write):
    simulator.skew = 3 * DAY - HOUR
    write(1), write(2)
    consume(2)
    [shown] = as_json("show", "place", "--json", "--max-behind", "2h")
    assert shown.pop("behind") == pytest.approx(HOUR, abs=60)
    assert shown.pop("handled_through").endswith("Z")
    identity = {"stream of": "workflow-events"}
    assert shown == {"of": "a whole table", "identity": identity, "held_by": None, "parked": 1}
    status, said = checkpoint("show", "place", "--max-behind", "2m")
    assert (status, "behind: 60." in said, "min behind, and the limit" in said) == (1, True, True)


def test_a_quiet_table_is_not_behind(simulator, write):
    write(1)
    consume()
    for _ in range(6):
        simulator.skew += DAY / 2
        consume()
    assert checkpoint("show", "place", "--max-behind", "2m")[0] == 0


def test_a_checkpoint_of_the_last_release_is_behind_by_its_shards():
    [shown] = as_json("show", ROOT / "tests/released/0.2.0/rollover-in-file.json", "--json")
    said = checkpoint("show", ROOT / "tests/released/0.2.0/rollover-in-file.json")[1]
    assert f"read through: {shown['handled_through']}" in said


def test_a_limit_fails_while_nothing_is_saved(simulator):
    simulator.turn_off()
    with dynapoll.TablePoller() as poller:
        poller.subscribe(print, lambda error: None)
        poller.start_polling("oldest", checkpoint="place")
        status, said = checkpoint("show", "place", "--max-behind", "1d")
        [shown] = as_json("show", "place", "--json")
    assert (status, "has nothing saved yet" in said) == (1, True)
    assert (shown["of"], shown["behind"], shown["held_by"]) == (None, None, "a running process")


@pytest.mark.parametrize("name", ["workflow-in-file.json", "feed-native.json"])
def test_only_a_table_has_a_limit_or_a_rewind(name):
    Path("place").write_bytes((ROOT / "tests/released/0.2.0" / name).read_bytes())
    assert as_json("show", "place", "--json")[0]["behind"] is None
    assert as_json("parked", "place") == []
    assert "is for a whole table" in refused("show", "place", "--max-behind", "2m")
    assert "only a whole table's" in refused_rewind("2h")


# Parked events.


@pytest.mark.parametrize("target", ["place", SHARED])
def test_delete_counts_the_parked_events_and_asks(dynapoll_table, target):
    dynapoll_table.put(*({"workflow_id": "wf", "timestamp": n, "number": n} for n in (1, 2, 3)))
    consume(1, 2, target=target, since="oldest")
    status, said = checkpoint("delete", target)
    assert (status, "2 parked events" in said, "Give --yes" in said) == (2, True, True)
    assert len(as_json("parked", target)) == 2
    assert checkpoint("delete", target, "--yes")[0] == 0
    assert "There is no checkpoint" in checkpoint("show", target)[1]


def test_delete_asks_if_it_cannot_count_the_parked_events(write):
    write(1)
    consume(1)
    Path("place").write_bytes(Path("place").read_bytes()[:100])
    assert "may hold parked events" in refused("delete", "place")
    assert (checkpoint("delete", "place", "--yes")[0], Path("place").exists()) == (0, False)


@pytest.mark.parametrize(
    ("answer", "runs_meanwhile", "status"), [("y", False, 0), ("n", False, 2), ("y", True, 2)]
)
def test_delete_drops_only_the_events_that_were_agreed_to(write, answer, runs_meanwhile, status):
    write(1)
    consume(1)
    ours, theirs = pty.openpty()
    with process([*DYNAPOLL, "checkpoint", "delete", "place"], stdin=theirs) as child:
        assert "1 parked event," in child.stderr.readline()
        if runs_meanwhile:
            write(2), consume(1, 2)
        os.write(ours, f"{answer}\n".encode())
        assert child.wait(20) == status
    os.close(ours), os.close(theirs)
    assert Path("place").exists() == (status != 0)


def test_parked_lists_events_and_drop_forgets_only_those_named(write):
    write(1), write(2), write(3, key=1)
    consume(1, 2)
    listed = [(p["id"], p["error"], p["data"]["number"]) for p in as_json("parked", "place")]
    assert listed == [(1, "ValueError('bad')", 1), (2, "ValueError('bad')", 2), (3, None, 3)]
    assert "with the ID '9'" in refused("drop", "place", 1, 9, "--yes")
    assert "Give --yes" in refused("drop", "place", 1)
    status, said = checkpoint("drop", "place", 1, 1, "--yes")
    assert (status, said.endswith("Dropped 1 parked event, which leaves 2.")) == (0, True)
    write(4)
    assert (head()["version"], consume()) == (4, [2, 3, 4])


def test_a_dropped_event_never_comes(write):
    write(1)
    consume(1)
    assert checkpoint("drop", "place", 1, "--yes")[0] == 0
    assert consume() == []


def test_a_terminal_is_shown_an_items_text_as_text(simulator, on_terminal):
    odd = "\x1b[2J\n"
    for number in (1, 2):
        simulator.put({"workflow_id": odd, "timestamp": 1, "event_type": odd, "number": number})
    consume(1, error=odd)
    status, lines, raw = on_terminal("checkpoint", "parked", "place")
    assert (status, len(lines), "\x1b[2J" in raw) == (0, 5, False)
    assert lines[1].endswith(r"insert    \x1b[2J\n:1  \x1b[2J\n")
    assert "it waits behind 1" in lines[4]


def test_parked_has_all_that_an_envelope_has(write):
    write(1)
    consume(1, backfill=True)
    flags = ["tail", "--all", "--backfill", "--no-follow", "--envelope"]
    envelope = json.loads(CliRunner().invoke(main, flags).stdout.splitlines()[0])
    [parked] = as_json("parked", "place")
    assert parked.keys() - {"id", "error", "taken_by"} == envelope.keys()
    assert (parked["workflow_id"], parked["timestamp"]) == ("wf", 1)
    assert min(parked["generation"], envelope["generation"]) > 0


# Events that only some subscriptions have taken.


def mail_and_index(*bad, on_failure="park"):
    """Returns the numbers that the mailer got. The indexer fails on the bad ones."""
    mailed = []

    def index(event):
        assert event.data["number"] not in bad

    with dynapoll.TablePoller(on_failure=on_failure, interval=0.01) as poller:
        poller.subscribe(lambda event: mailed.append(event.data["number"]), id, name="mailer")
        poller.subscribe(index, id, name="indexer")
        poller.start_polling(checkpoint="place")
        poller.finish(20)
    return mailed


def test_parked_says_who_has_taken_an_event_and_a_rewind_forgets_that(write):
    write(1), write(2, key=1)
    assert mail_and_index(1) == [1, 2]
    assert [parked["taken_by"] for parked in as_json("parked", "place")] == [["mailer"]] * 2
    said = refused("drop", "place", 2)
    assert "It hasn't failed: it waits behind 1" in said
    assert "Already taken by mailer." in said
    assert rewind("backfill")[0] == 0
    assert [parked["taken_by"] for parked in as_json("parked", "place")] == [[], []]
    assert mail_and_index()[:2] == [1, 2]


@pytest.mark.parametrize(
    ("command", "again"),
    [(["drop", "place", 1], []), (["rewind", "place", "--to", "backfill"], [1, 2])],
)
def test_drop_keeps_who_took_an_unfinished_event_and_a_rewind_does_not(write, command, again):
    write(1)
    mail_and_index(1), write(2)
    assert mail_and_index(1, 2, on_failure="stop") == [2]
    assert "partly taken by: mailer" in checkpoint("show", "place")[1]
    assert checkpoint(*command, "--yes")[0] == 0
    assert ("partly taken" in checkpoint("show", "place")[1]) == (not again)
    assert sorted(set(mail_and_index())) == again


@pytest.mark.parametrize("name", ["parked-in-file.json", "workflow-text.json", "feed-native.json"])
def test_a_checkpoint_may_have_takers_and_no_position(name):
    first_line = (ROOT / "tests/released/0.3.0" / name).read_text().partition("\n")[0]
    stored = json.loads(first_line) | {"version": 4, "state": {"taken": {"mailer": ["a"]}}}
    Path("place").write_text(json.dumps(stored) + "\n")
    is_table = name.startswith("parked")
    assert "position: none saved yet partly taken by: mailer" in checkpoint("show", "place")[1]
    assert checkpoint("show", "place", "--max-behind", "2m")[0] == (1 if is_table else 2)
    assert ("no position yet" if is_table else "only a whole table's") in refused_rewind("oldest")
    assert "No event is parked" in refused("drop", "place", 1, "--yes")
    assert (checkpoint("delete", "place")[0], Path("place").exists()) == (0, False)


# Rewinding.


def test_a_rewind_to_an_age_or_a_time_replays_exactly_from_then(simulator, write):
    assert consume() == []
    write(1, then=HOUR), simulator.roll_over(), write(2, then=30)
    third = datetime.fromtimestamp(simulator.now(), UTC)
    write(3, then=HOUR), simulator.roll_over(children=2), write(4, key=3, then=HOUR)
    assert consume() == [1, 2, 3, 4]
    behind = as_json("show", "place", "--json")[0]["behind"]
    assert rewind("2h")[0] == 0
    assert as_json("show", "place", "--json")[0]["behind"] - behind > 2 * HOUR - 60
    simulator.skew += HOUR
    assert (consume(), consume()) == ([3, 4], [])
    for later, expected in [(0, [3, 4]), (1, [4])]:
        assert rewind((third + timedelta(seconds=later)).isoformat())[0] == 0
        assert consume() == expected
    assert rewind("oldest")[0] == 0
    assert consume() == [1, 2, 3, 4]


def test_a_rewind_forgets_what_finished_out_of_order(simulator, write):
    consume()
    simulator.skew += 60
    write(1), simulator.put({"workflow_id": "other", "timestamp": 1, "number": 2})
    handled = []

    def handle(event):
        assert event.data["number"] == 2
        handled.append(event)

    with dynapoll.TablePoller(workers=2, retries="forever") as poller:
        poller.subscribe(handle, lambda error: None)
        poller.start_polling(checkpoint="place")
        eventually(lambda: handled)
    assert rewind("5m")[0] == 0
    assert consume() == [1, 2]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_backfill_cures_a_gap_and_keeps_parked_events(simulator, write, is_replaced):
    write(1), write(2)
    consume(1)
    write(3, key=1), write(4, then=3 * DAY)
    if is_replaced:
        simulator.turn_on()
    assert "--to backfill" in refused_rewind("oldest")
    status, said = rewind("backfill")
    assert (status, "Parked events (1) are kept" in said) == (0, True)
    first, *rest = consume()
    assert (first, sorted(rest)) == (1, [2, 3, 4])
    write(5)
    assert consume() == [5]


@pytest.mark.parametrize(
    ("to", "words"),
    [
        ("1h", "move it forwards"),
        ("2999-01-01", "move it forwards"),
        ("25h", "beyond the stream's reach"),
        ("yesterday", "--to must be"),
    ],
)
def test_a_rewind_to_the_wrong_time_is_refused(simulator, to, words):
    consume()
    simulator.skew += 2 * HOUR
    assert words in refused_rewind(to)


@pytest.mark.parametrize("to", ["2h", "oldest"])
def test_a_replay_that_would_lose_or_reorder_events_is_refused(simulator, write, to):
    write(1)
    consume(1)
    assert "it has parked events (1)" in refused_rewind(to)
    consume()
    assert rewind("backfill")[0] == 0
    assert "a backfill is under way" in refused_rewind(to)
    consume()
    simulator.skew += DAY + 60
    assert "past writes that are gone" in refused_rewind(to)
    simulator.turn_on()
    assert "has been replaced" in refused_rewind(to)


def test_unhandled_writes_that_expire_after_a_rewind_to_oldest_are_still_a_gap(simulator, write):
    simulator.skew += DAY
    consume()
    write(1, then=DAY - 600)
    assert rewind("oldest")[0] == 0
    simulator.skew += 1200
    with pytest.raises(dynapoll.SourceError, match="may be gone unread"):
        read(checkpoint="place")


def test_a_rewind_to_oldest_is_no_further_behind_than_the_stream_is_old(simulator):
    consume()
    assert rewind("oldest")[0] == 0
    assert as_json("show", "place", "--json")[0]["behind"] == pytest.approx(3 * DAY, abs=60)


def test_a_rewind_needs_the_same_table_and_a_stream(simulator):
    consume()
    simulator.turn_off()
    assert "has no stream" in refused_rewind("backfill")
    simulator.turn_on()
    Path("place").write_text(Path("place").read_text().replace("us-east-1", "eu-west-1"))
    assert "Check the region" in refused_rewind("backfill")


@pytest.mark.parametrize("name", ["notes.txt", "absent"])
def test_what_is_not_a_checkpoint_is_given_no_lock_file(name):
    Path("notes.txt").write_text("Mine")
    assert checkpoint("rewind", name, "--to", "2h", "--yes")[0] == 2
    assert os.listdir() == ["notes.txt"]


# Holding and asking.


@pytest.mark.parametrize("target", ["place", SHARED])
def test_a_held_checkpoint_is_refused_and_a_changed_one_is_left_free(moto_table, target):
    consume(target=target)
    moto_table.put(1, number=1), moto_table.put(2, number=2)
    consume(1, target=target)
    with dynapoll.TablePoller(lease=1) as poller:
        poller.subscribe(lambda event: 1 / 0, lambda error: None)
        poller.start_polling(checkpoint=target)
        for command in (["drop", target, 1], ["rewind", target, "--to", "backfill"]):
            status, said = checkpoint(*command, "--yes")
            assert (status, "Stop that one first" in said) == (2, True)
    assert checkpoint("drop", target, 1, "--yes")[0] == 0
    assert checkpoint("rewind", target, "--to", "oldest", "--yes")[0] == 0
    assert as_json("show", target, "--json")[0]["held_by"] is None
    assert numbers(read(checkpoint=target)) == [1, 2]


def test_a_change_is_refused_if_another_process_takes_over_just_before_it(moto_table):
    moto_table.put(1, number=1)
    consume(1, target=SHARED, since="oldest")
    client = boto3.client("dynamodb", endpoint_url=moto_table.endpoint_url)

    def take_over(request, **_):
        if b"dynapoll-checkpoint" in request.body:
            client.update_item(
                TableName="checkpoints",
                Key={"checkpoint": {"S": "consumer"}, "part": {"S": "head"}},
                AttributeUpdates={"holder": {"Value": {"S": "another"}}},
            )

    (session := boto3.Session()).events.register("before-send", take_over)
    dynapoll.configure(session=session)
    status, said = checkpoint("drop", SHARED, 1, "--yes")
    assert (status, "Another process took over" in said) == (2, True)
    [shown] = as_json("show", SHARED, "--json")
    assert (shown["held_by"], shown["parked"]) == ("another", 1)


@pytest.mark.parametrize(
    ("answer", "runs_meanwhile", "status", "left"),
    [("y", False, 0, []), ("n", False, 2, [1]), ("y", True, 2, [2])],
)
def test_it_asks_and_changes_only_what_was_agreed_to(write, answer, runs_meanwhile, status, left):
    write(1)
    consume(1)
    ours, theirs = pty.openpty()
    command = [*DYNAPOLL, "checkpoint", "drop", "place", "1"]
    with process(command, stdin=theirs, stderr=subprocess.PIPE) as child:
        while "ValueError" not in (line := child.stderr.readline()):
            assert line
        if runs_meanwhile:  # Another event then has the ID that was shown.
            consume(), write(2), consume(2)
        os.write(ours, f"{answer}\n".encode())
        assert child.wait(20) == status
    os.close(ours), os.close(theirs)
    assert [parked["data"]["number"] for parked in as_json("parked", "place")] == left


IN_DJANGO = """
import django, dynapoll
from django.core.management import call_command
from dynapoll.django import DatabaseCheckpoint
from tests.cli.test_levers import as_json, checkpoint, consume

django.setup()
call_command("migrate", verbosity=0)
target = DatabaseCheckpoint("consumer")
assert consume(1, target=target, since="oldest") == [2]
assert [parked["id"] for parked in as_json("parked", "db:consumer")] == [1]
assert checkpoint("drop", "db:consumer", 1, "--yes")[0] == 0
assert consume(target=target) == []
assert checkpoint("show", "db:consumer", "--max-behind", "2m")[0] == 0
assert checkpoint("rewind", "db:consumer", "--to", "oldest", "--yes")[0] == 0
assert consume(target=target) == [1, 2]
assert checkpoint("delete", "db:consumer")[0] == 0
assert "There is no checkpoint" in checkpoint("show", "db:consumer")[1]
"""


def test_the_commands_work_on_djangos_database(moto_table, monkeypatch):
    moto_table.put(1, number=1), moto_table.put(2, number=2)
    Path("settings.py").write_text(
        'INSTALLED_APPS = ["dynapoll.django.checkpoints"]\n'
        'DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}\n'
    )
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "settings")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    child = subprocess.run([sys.executable, "-c", IN_DJANGO], capture_output=True, timeout=60)
    assert child.returncode == 0, child.stderr.decode()
