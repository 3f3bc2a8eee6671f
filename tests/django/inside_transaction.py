"""A batch's transaction and its hooks. ``test_databases.py`` runs this inside a project."""

import contextlib
import io
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from django import db
from django.core.management import CommandError, call_command
from django.db import connection, transaction

import dynapoll
from dynapoll.django import TableCommand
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
from tests.support.django_mirror.models import Row
from tests.support.servers import eventually
from tests.support.stream import Simulator
from tests.support.stream_hosts import hook

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def backlog(memory):
    memory.put(*ALL)


@pytest.fixture
def full_batches(monkeypatch):
    end_batches_by_size_alone(monkeypatch)


class Always(Mirror):
    """Calls ``then`` with each event's sort key, after inserting its row."""

    def __init__(self, then):
        super().__init__()
        self.then = then

    def handle_event(self, event):
        super().handle_event(event)
        self.then(event.timestamp)


def raising_hook(error, **options):
    def fail():
        raise error

    return lambda: transaction.on_commit(fail, **options)


# The connection.


def test_a_handler_may_close_old_connections():
    notes = run(command := Always(lambda _: db.close_old_connections()))
    assert (notes, rows(), command.handled) == ("", ALL, ALL)
    db.close_old_connections()
    assert connection.connection is None


@pytest.mark.parametrize("options", [{}, {"retries": "forever"}, {"on_failure": "skip"}])
@pytest.mark.usefixtures("full_batches")
def test_a_handler_that_closes_its_connection_ends_the_command_at_once(options):
    with pytest.raises(CommandError, match=r"closed the connection.*'wf:5'.*atomic=False"):
        run(command := Mirror(5, lambda: connection.close()), **options)
    assert (command.handled, command.announced, rows()) == (ALL[:5], [], [])
    run()
    assert rows() == ALL


def test_a_handler_that_closes_its_connection_and_exits_keeps_its_status():
    with pytest.raises(SystemExit, match="7"):
        run(Mirror(5, lambda: (connection.close(), sys.exit(7))))


@only_on("postgresql", "mysql")
def test_a_transaction_that_is_lost_again_and_again_backs_off():
    class Losing(TableCommand):
        def handle_event(self, event):
            losses.append(event)
            if len(losses) == 3:
                signal.raise_signal(signal.SIGTERM)
            cut_the_connection()

    losses, notes = [], io.StringIO()
    # Between the losses, a table's reader makes saves that work because they cover no event.
    hook(Simulator(shards=2)).put({"workflow_id": "wf", "timestamp": 1})
    options = {"since": "oldest", "max_backoff": 1.1, "jitter": 0, "timeout": 20}
    call_command(Losing(), checkpoint="db:mirror", stderr=notes, **options)
    assert re.findall(r"Trying again in (\S+) s", notes.getvalue()) == ["1", "1.1"]
    assert "was lost on the event 'wf:1'" in notes.getvalue()


def test_a_batch_whose_save_is_refused_is_undone():
    run(command := Mirror(5, lambda: Checkpoint.objects.update(holder="rival")), lease=1)
    assert (rows(), command.announced, command.handled.count(5)) == (ALL, ALL, 2)


@only_on("postgresql")
def test_a_child_that_a_handler_forks_leaves_the_transaction_alone():
    def fork():
        if not (child := os.fork()):
            sys.exit()
        os.waitpid(child, 0)

    parent = os.getpid()
    try:
        notes = run(command := Mirror(5, fork))
    finally:
        if os.getpid() != parent:
            os._exit(0)
    assert (notes, rows(), command.handled) == ("", ALL, ALL)


@only_on("mysql")
@pytest.mark.parametrize("at", [50, 150])
@pytest.mark.parametrize("guard", [contextlib.nullcontext, transaction.atomic])
@pytest.mark.usefixtures("full_batches")
def test_a_deadlock_that_the_handler_catches_loses_nothing(at, guard):
    first, second = (Row.objects.create(stamp=0).id for _ in range(2))
    lock = "SELECT * FROM django_mirror_row WHERE id = {} FOR UPDATE".format
    has_second, caught = threading.Event(), []

    def rival():
        with transaction.atomic():
            # The server rolls back whichever transaction has written less.
            Row.objects.bulk_create(Row(stamp=0) for _ in range(1000))
            execute(lock(second))
            has_second.set()
            execute(lock(first))
            transaction.set_rollback(True)

    def deadlock():
        execute(lock(first))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(elsewhere, rival)
            assert has_second.wait(20)
            try:
                with guard():
                    execute(lock(second))
            except db.OperationalError as error:
                caught.append(str(error))

    notes = run(command := Mirror(at, deadlock))
    assert ["Deadlock found" in error for error in caught] == [True]
    assert (rows(), command.announced) == ([0, 0, *ALL], ALL)
    assert "will be handled again" in notes


# Hooks.


@pytest.mark.parametrize("at", [5, 149])
@pytest.mark.usefixtures("full_batches")
def test_a_hook_that_raises_spares_the_others_and_then_ends_the_command(at):
    command = Mirror(at, raising_hook(KeyError("the hook's own")))
    with pytest.raises(
        KeyError, match=rf"(?s)the hook's own.*on_commit hook.*'wf:{at}'.*committed"
    ):
        run(command)
    assert command.announced == rows() == (ALL[:BATCH] if at == 5 else ALL)
    run()
    assert rows() == ALL


@pytest.mark.parametrize("at", [5, 149])
@pytest.mark.usefixtures("full_batches")
def test_a_hooks_source_error_is_not_taken_for_the_commands_own(at):
    command = Mirror(at, raising_hook(dynapoll.SourceError("Another table is down.")))
    with pytest.raises(CommandError, match=rf"on_commit hook.*'wf:{at}'") as caught:
        run(command)
    assert caught.value.returncode == 3
    assert command.announced == rows() == (ALL[:BATCH] if at == 5 else ALL)


def test_hooks_run_in_the_batch_that_a_signal_ends():
    def fail_and_stop():
        raising_hook(KeyError("the hook's own"))()
        transaction.on_commit(lambda: command.announced.append("last"))
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyError, match="on_commit hook"):
        run(command := Mirror(5, fail_and_stop))
    assert (command.announced, rows()) == ([*ALL[:5], "last"], ALL[:5])


@pytest.mark.usefixtures("full_batches")
def test_the_first_of_several_failed_hooks_ends_the_command_and_the_rest_are_reported():
    command = Always(lambda stamp: stamp in {5, 7} and raising_hook(KeyError(stamp))())
    with pytest.raises(KeyError, match=r"'wf:5'"):
        run(command, stderr=(notes := io.StringIO()))
    assert re.search(r"(?s)Traceback.*hook raised KeyError\(7\).*'wf:7'", notes.getvalue())


@pytest.mark.parametrize(
    ("marks", "options"), [({"robust": True}, {}), ({}, {"on_failure": "skip", "retries": 1})]
)
def test_a_hook_that_is_robust_or_skipped_is_reported_and_not_tried_again(marks, options):
    notes = run(command := Mirror(5, raising_hook(KeyError("own"), **marks)), **options)
    assert rows() == command.announced == ALL
    assert len(re.findall(r"on_commit hook raised KeyError.*'wf:5'.*are committed", notes)) == 1
    assert "Traceback" in notes


def test_a_failed_events_hooks_never_run():
    run(command := Mirror(5, lambda: 1 / 0), on_failure="skip")
    assert rows() == command.announced == [stamp for stamp in ALL if stamp != 5]


@pytest.mark.django_db
def test_inside_a_tests_transaction_the_hooks_are_left_for_the_test(
    django_capture_on_commit_callbacks,
):
    with django_capture_on_commit_callbacks(execute=True):
        run(command := Mirror(5, lambda: 1 / 0), on_failure="skip")
        assert command.announced == []
    assert command.announced == [stamp for stamp in ALL if stamp != 5]


def test_the_lease_is_renewed_while_hooks_run():
    def slow_hook():
        # A lease is renewed three times a term, so this takes longer than one.
        first, deadline = Checkpoint.objects.get().beat, time.monotonic() + 10
        while Checkpoint.objects.get().beat < first + 4:
            assert time.monotonic() < deadline, "the lease wasn't renewed"
            time.sleep(0.05)

    notes = run(command := Mirror(5, lambda: transaction.on_commit(slow_hook)), lease=1)
    assert (notes, command.announced) == ("", ALL)


def test_a_hook_counts_as_a_handler_so_one_that_hangs_is_seen(caplog):
    def stuck_hook():
        eventually(lambda: "in stuck_hook" in caplog.text)
        seen.append(command.dynapoll.stats.handling_for)

    seen, command = [], Mirror(5, lambda: transaction.on_commit(stuck_hook))
    run(command, stuck_after=0.2)
    assert (seen[0] >= 0.2, command.dynapoll.stats.handling_for) == (True, None)
    assert any(re.search(r"(?s)'wf:5'.*in stuck_hook", text) for text in caplog.messages)


# A batch's limits.


def test_no_event_joins_a_batch_that_is_a_second_old():
    seen = []
    steps = {3: lambda: time.sleep(1), 4: lambda: seen.extend(elsewhere(rows))}
    run(Always(lambda stamp: steps.get(stamp, list)()))
    assert (seen, rows()) == (ALL[:3], ALL)


def test_a_batch_takes_its_first_event_however_long_it_took_to_begin(monkeypatch):
    monkeypatch.setattr("dynapoll.django.transactions._MOST_SECONDS", 0)
    run(since=147)
    assert rows() == ALL[147:]


@only_on("postgresql")
@pytest.mark.parametrize("own_savepoints", [0, 1, 9])
@pytest.mark.usefixtures("full_batches")
def test_a_batch_has_at_most_64_subtransactions(own_savepoints):
    def write(stamp):
        for _ in range(own_savepoints):
            with transaction.atomic():
                Row.objects.create(stamp=stamp)
        with connection.cursor() as cursor:
            cursor.execute("SELECT txid_current()")
            batches.setdefault(cursor.fetchone(), []).append(stamp)

    batches = {}
    run(Always(write))
    # A row's xmin is the subtransaction that wrote it.
    query = "SELECT count(DISTINCT xmin::text) FROM django_mirror_row WHERE stamp = ANY(%s)"
    with connection.cursor() as cursor:
        counts = [cursor.execute(query, [batch]).fetchone()[0] for batch in batches.values()]
    assert 32 < max(counts) <= 64


@pytest.mark.parametrize(("checkpoint", "since", "most"), [("db:mirror", 0, BATCH), (None, 147, 1)])
def test_the_queries_that_debug_logs_are_forgotten_on_the_way(settings, checkpoint, since, most):
    settings.DEBUG, counts = True, []

    def count_inserts(_):
        counts.append(sum("mirror_row" in query["sql"] for query in connection.queries))

    run(Always(count_inserts), checkpoint=checkpoint, since=since)
    assert 0 < max(counts) <= most


def test_a_test_can_still_count_the_queries(django_assert_max_num_queries):
    with django_assert_max_num_queries(1000) as queries:
        run()
    assert sum("mirror_row" in query["sql"] for query in queries) == len(ALL)
