"""Commands with ``handle_batch``. ``test_databases.py`` runs this inside a project."""

import contextlib
import threading

import pytest
from django import db
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from dynapoll.django import PollingCommand, TableCommand
from dynapoll.django.checkpoints.models import Part
from tests.django.inside_handlers import ALL, ATOMIC, NOT_ATOMIC, run, stream, without  # noqa: F401
from tests.support.django_commands import (
    cut_the_connection,
    elsewhere,
    end_batches_by_size_alone,
    only_on,
    rows,
)
from tests.support.django_mirror.models import Row
from tests.support.servers import eventually

pytestmark = pytest.mark.django_db(transaction=True)


class InBulk:
    max_size = 5

    def __init__(self, then=lambda stamps: None, checkpoint=ATOMIC, **limits):
        """It calls ``then`` with each batch's sort keys, after inserting their rows."""
        super().__init__()
        self.then, self.default_checkpoint = then, checkpoint
        self.batches, self.announced = [], []
        vars(self).update(limits)

    def handle_batch(self, events):
        self.batches.append(stamps := [event.timestamp for event in events])
        Row.objects.bulk_create(Row(stamp=stamp) for stamp in stamps)
        transaction.on_commit(lambda: self.announced.extend(stamps))
        events.clear()  # The list is the handler's own.
        self.then(stamps)


class Table(InBulk, TableCommand):
    pass


class Workflow(InBulk, PollingCommand):
    pass


def failing_on(*bad):
    def fail(stamps):
        if set(bad) & set(stamps):
            raise KeyError("the handler's own")

    return fail


@pytest.mark.parametrize("checkpoint", [ATOMIC, NOT_ATOMIC])
def test_a_polling_command_is_given_lists_and_resumes(checkpoint, memory):
    memory.put(*ALL)
    for expected in ([ALL[:5], ALL[5:10], ALL[10:]], []):
        call_command(workflow := Workflow(checkpoint=checkpoint), "wf", no_follow=True, timeout=20)
        assert workflow.batches == expected
    assert rows() == ALL


@pytest.mark.parametrize("checkpoint", [ATOMIC, NOT_ATOMIC])
def test_a_table_command_is_given_lists_and_resumes(checkpoint):
    run(first := Table(checkpoint=checkpoint)), run(second := Table(checkpoint=checkpoint))
    assert (first.batches, second.batches, rows()) == ([ALL[:5], ALL[5:10], ALL[10:]], [], ALL)


@only_on("postgresql", "mysql")
def test_a_batch_and_its_position_become_visible_together(monkeypatch):
    def look(_):
        seen.append(
            elsewhere(lambda: (rows(), "".join(Part.objects.values_list("text", flat=True))))
        )

    monkeypatch.setattr("dynapoll.django.transactions._MOST_SECONDS", 0)
    seen = []
    run(Table(look))
    assert [stamps for stamps, _ in seen] == [[], ALL[:5], ALL[:10]]
    assert len({position for _, position in seen}) == 3


def test_batches_that_are_ready_share_a_transaction_with_a_savepoint_each(monkeypatch):
    end_batches_by_size_alone(monkeypatch)
    with CaptureQueriesContext(connection) as queries:
        run(Table())
    assert sum(query["sql"].startswith("SAVEPOINT") for query in queries) == 1 + 3


def test_by_default_a_failed_batch_is_undone_and_comes_again_whole():
    words = r"handle_batch raised KeyError.*a batch of 5 events.*stops at this batch"
    with pytest.raises(KeyError, match=words):
        run(command := Table(failing_on(7)))
    assert (command.batches, command.announced, rows()) == ([ALL[:5], ALL[5:10]], ALL[:5], ALL[:5])
    run(Table())
    assert rows() == ALL


@pytest.mark.parametrize(("action", "later"), [("park", [2, 8]), ("skip", [])])
def test_halving_undoes_the_writes_and_hooks_of_each_failed_call(action, later):
    notes = run(command := Table(failing_on(2, 8)), on_failure=action, retries=1)
    assert command.batches[:7] == [ALL[:5], ALL[:5], [1, 2, 3], [1, 2], [1], [2], [3]]
    assert rows() == command.announced == without(2, 8)
    assert ("handle_batch raised" in notes, "handle_event" in notes) == (True, False)
    run(Table())
    assert rows() == without(2, 8) + later


@only_on("postgresql", "mysql")
def test_a_batch_whose_transaction_is_lost_comes_again():
    def cut_once(stamps):
        if len(command.batches) == 2:
            cut_the_connection()

    notes = run(command := Table(cut_once))
    assert rows() == command.announced == ALL
    assert "was lost on a batch of 5 events, from the event 'wf-2:6'" in notes


def test_a_stop_leaves_a_half_gathered_batch():
    def stop_while_it_gathers():
        eventually(lambda: command.announced == ALL[:10])
        eventually(lambda: command.dynapoll.stats.unfinished == 2)
        command.dynapoll.stop()

    command = Table(max_wait="1h")
    (stopper := threading.Thread(target=stop_while_it_gathers)).start()
    run(command, no_follow=False)
    stopper.join()
    assert rows() == ALL[:10]
    run(Table())
    assert rows() == ALL


@only_on("postgresql", "mysql")
def test_workers_run_batches_that_share_no_partition_key():
    together = threading.Barrier(4)
    run(command := Table(lambda _: together.wait(20), NOT_ATOMIC, max_size=3), workers=4)
    assert sorted(command.batches) == [ALL[first::4] for first in range(4)]
    assert sorted(rows()) == ALL


def test_the_other_messages_name_handle_batch():
    def swallow(_):
        with contextlib.suppress(db.Error):
            Row.objects.create(stamp=None)

    with pytest.raises(CommandError, match="If handle_batch can"):
        run(Table(), workers=2)
    with pytest.raises(CommandError, match=r"handle_batch closed the connection.*a batch of 5"):
        run(Table(lambda _: connection.close()))
    with pytest.raises(db.Error, match="handle_batch left its transaction broken"):
        run(Table(swallow))
    with pytest.raises(ZeroDivisionError, match=r"hook raised.*a batch of 5.*batch's own writes"):
        run(Table(lambda _: transaction.on_commit(lambda: 1 / 0)))
    run(Table())
    assert rows() == ALL


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"max_size": 0}, "max_size must"),
        ({"max_wait": "soon"}, "max_wait must"),
        ({"handle_event": id}, "Keep one"),
    ],
)
def test_a_command_that_makes_no_sense_is_refused(wrong, words):
    with pytest.raises(CommandError, match=words) as caught:
        run(Table(**wrong))
    assert (caught.value.returncode, rows()) == (2, [])
