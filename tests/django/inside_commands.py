"""Commands with a ``DatabaseCheckpoint``. ``test_databases.py`` runs this inside a project."""

import contextlib
import io
import signal

import pytest
from django import db
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.db.backends.signals import connection_created

import dynapoll
from dynapoll.django import DatabaseCheckpoint, TableCommand
from dynapoll.django.checkpoints.models import Checkpoint
from tests.support.django_commands import (
    ALL,
    BATCH,
    Mirror,
    cut_the_connection,
    elsewhere,
    end_batches_by_size_alone,
    execute,
    only_on,
    rows,
    run,
)
from tests.support.django_mirror.models import Note, Row
from tests.support.stream import Simulator
from tests.support.stream_hosts import hook

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def backlog(memory, monkeypatch):
    end_batches_by_size_alone(monkeypatch)
    memory.put(*ALL)


def swallow_an_error():
    with contextlib.suppress(db.Error):
        Row.objects.create(stamp=None)


def test_a_batch_of_events_commits_at_a_time_on_one_connection():
    seen, opened = [], []
    connection_created.connect(receiver := lambda connection, **_: opened.append(connection))
    run(Mirror(120, lambda: seen.extend(elsewhere(rows))))
    connection_created.disconnect(receiver)
    run()
    assert (seen, rows()) == (ALL[:BATCH], ALL)
    assert opened.count(db.connections["default"]) <= 1


@pytest.mark.parametrize(
    ("mishap", "error"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: execute("SELECT * FROM absent"), db.DatabaseError),
        (swallow_an_error, transaction.TransactionManagementError),
    ],
)
def test_a_handler_that_raises_keeps_the_events_before(mishap, error):
    with pytest.raises(error):
        run(command := Mirror(105, mishap))
    assert rows() == command.announced == ALL[:104]
    run()
    assert rows() == ALL


@pytest.mark.django_db
def test_it_works_inside_a_tests_transaction():
    with pytest.raises(ZeroDivisionError):
        run(Mirror(105, lambda: 1 / 0))
    assert rows() == ALL[:104]
    run()
    assert rows() == ALL


# MySQL has no deferred constraints.
@only_on("postgresql", "sqlite")
def test_a_commit_that_cannot_work_ends_the_command_at_the_last_commit():
    with pytest.raises(CommandError, match=r"(?i)Can't save.*foreign key") as caught:
        run(Mirror(105, lambda: Note.objects.create(row_id=-1)))
    assert (caught.value.returncode, rows()) == (3, ALL[:BATCH])
    run()
    assert rows() == ALL


def test_a_hook_that_raises_does_not_undo_its_commit():
    with pytest.raises(db.DatabaseError):
        run(Mirror(5, lambda: transaction.on_commit(lambda: execute("SELECT * FROM absent"))))
    run()
    assert rows() == ALL


@pytest.mark.parametrize(("signals", "kept"), [(1, 105), (2, BATCH)])
def test_one_signal_commits_the_batch_and_two_abandon_it(signals, kept):
    with pytest.raises(CommandError, match="Interrupted"):
        run(Mirror(105, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(signals)]))
    assert rows() == ALL[:kept]
    run()
    assert rows() == ALL


@only_on("postgresql", "mysql")
@pytest.mark.parametrize("at", [5, 105])
def test_a_lost_connection_is_a_passing_failure(at):
    notes = run(Mirror(at, cut_the_connection))
    assert ("Trying again" in notes, rows()) == (True, ALL)


@only_on("postgresql", "mysql")
def test_a_batch_that_outlasts_the_lease_keeps_it_and_blocks_nobody():
    def rival():
        is_mysql = connection.vendor == "mysql"
        execute("SET innodb_lock_wait_timeout = 1" if is_mysql else "SET lock_timeout = '1s'")
        with pytest.raises(CommandError, match="Gave up"):
            call_command(Mirror(), "wf", checkpoint="db:mirror", lease=1, timeout=3, stderr=notes)
        if not is_mysql:  # Nor is the rival's lease thread left waiting for the row.
            with connection.cursor() as cursor:
                cursor.execute("SELECT 1 FROM pg_locks WHERE NOT granted")
                assert cursor.fetchall() == []

    notes = io.StringIO()
    assert run(Mirror(5, lambda: elsewhere(rival)), lease=1) == ""
    assert (notes.getvalue(), rows()) == ("Standing by until the checkpoint is free…\n", ALL)


def test_a_former_holder_handles_nothing_more():
    def lose_it():
        transaction.on_commit(lambda: Checkpoint.objects.update(holder="rival", term=600))

    with pytest.raises(CommandError, match="Gave up"):
        run(command := Mirror(5, lose_it), timeout=1.5)
    assert rows() == command.handled == ALL[:BATCH]


def test_an_idle_command_keeps_its_lease():
    assert run(no_follow=False, idle_timeout=1.5, lease=1) == ""


def test_a_table_command_takes_stream_delay():
    class Plain(TableCommand):
        def handle_event(self, event):
            pass

    hook(Simulator())
    flags = ["--no-follow", "--since=now", "--stream-delay", "600"]
    for command in ([Plain()], ["dynapoll_tail", "--all"]):
        with pytest.raises(CommandError, match="Gave up"):
            call_command(*command, *flags, timeout=0.5)


def test_tail_resumes():
    for expected in (len(ALL), 0):
        run("dynapoll_tail", stdout=(out := io.StringIO()))
        assert len(out.getvalue().splitlines()) == expected


def test_the_migration_matches_the_models():
    call_command("makemigrations", "dynapoll_checkpoints", check=True, dry_run=True)


def test_bad_input_gets_a_cause_and_a_cure(settings, monkeypatch):
    def refused(cure, **options):
        with pytest.raises(CommandError, match=cure) as caught:
            run(**options)
        assert caught.value.returncode == 2

    refused("name must be", checkpoint="db:")
    with pytest.raises(dynapoll.CheckpointError, match="Add it to DATABASES"):
        dynapoll.follow("wf", checkpoint=DatabaseCheckpoint("a", using="absent"))
    with monkeypatch.context() as patch:
        patch.setitem(connection.settings_dict, "AUTOCOMMIT", False)
        refused("Turn AUTOCOMMIT on")
    run()
    Checkpoint.objects.update(version=2)
    refused("upgrade dynapoll")
    call_command("migrate", "dynapoll_checkpoints", "zero", verbosity=0)
    try:
        refused("manage.py migrate")
    finally:
        call_command("migrate", verbosity=0)
    settings.INSTALLED_APPS = ["dynapoll.django"]
    refused("to INSTALLED_APPS")
