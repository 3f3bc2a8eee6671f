"""Retries, parking and workers in commands. ``test_databases.py`` runs this inside a project."""

import io
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from django import db
from django.core.management import CommandError, call_command

import dynapoll
from dynapoll.django import DatabaseCheckpoint, PollingCommand, TableCommand
from dynapoll.django.checkpoints.models import Checkpoint
from tests.support.django_commands import elsewhere, only_on, rows
from tests.support.django_mirror.models import Row
from tests.support.servers import eventually
from tests.support.stream import Simulator
from tests.support.stream_hosts import hook

pytestmark = pytest.mark.django_db(transaction=True)
ALL = list(range(1, 13))
ATOMIC, NOT_ATOMIC = DatabaseCheckpoint("mirror"), DatabaseCheckpoint("mirror", atomic=False)


@pytest.fixture(autouse=True)
def stream(isolated):
    """Twelve events on four partition keys."""
    stream = hook(Simulator())
    for stamp in ALL:
        stream.put({"workflow_id": f"wf-{stamp % 4}", "timestamp": stamp})
    return stream


class Mirror(TableCommand):
    def __init__(self, then=lambda event: None, checkpoint=ATOMIC):
        """It calls ``then`` with each event, after inserting its row."""
        super().__init__()
        self.then, self.checkpoint, self.events = then, checkpoint, []

    def get_checkpoint(self):
        return self.checkpoint

    def handle_event(self, event):
        self.events.append(event)
        Row.objects.create(stamp=event.timestamp, data=event.to_dict())
        self.then(event)


def run(command, *flags, **options):
    usual = {"since": "oldest", "no_follow": True, "timeout": 20, "interval": 0.01}
    usual |= {"max_backoff": 0.01, "stderr": (notes := io.StringIO())}
    call_command(command, *flags, **usual | options)
    return notes.getvalue()


def failing(at, times=1000, error=KeyError):
    left = [error("the handler's own") for _ in range(times)]

    def fail(event):
        if event.timestamp == at and left:
            raise left.pop()

    return fail


def without(*stamps):
    return [stamp for stamp in ALL if stamp not in stamps]


def names_event_5(text, command):
    event = next(event for event in command.events if event.timestamp == 5)
    return f"the event 'wf-1:5' (record_id {event.record_id})" in text


# Retries, and what follows the last.


def test_a_retry_undoes_the_failed_try_and_shows_one_traceback():
    notes = run(command := Mirror(failing(5, times=2)), "--retries", "2")
    assert (rows(), len(command.events)) == (ALL, len(ALL) + 2)
    assert (notes.count("Traceback"), notes.count("Trying again")) == (1, 2)
    assert names_event_5(notes, command)


@pytest.mark.parametrize(("checkpoint", "workers"), [(ATOMIC, 1), (None, 1), (NOT_ATOMIC, 4)])
def test_the_last_failure_ends_the_command_with_a_traceback_that_names_the_event(
    checkpoint, workers
):
    with pytest.raises(KeyError, match=r"handle_event raised KeyError.*on_failure") as caught:
        run(command := Mirror(failing(5), checkpoint), retries=1, workers=workers)
    text = "".join(traceback.format_exception(caught.value))
    assert ("in handle_event" in text, names_event_5(text, command)) == (True, True)
    assert [event.timestamp for event in command.events].count(5) == 2


def test_one_of_dynapolls_own_errors_in_a_handler_shows_where_and_on_which_event():
    command = Mirror(failing(5, error=dynapoll.SourceError))
    with pytest.raises(CommandError) as caught:
        run(command, stderr=(notes := io.StringIO()))
    assert (caught.value.returncode, names_event_5(str(caught.value), command)) == (3, True)
    assert "in handle_event" in notes.getvalue()


def test_during_the_wait_no_transaction_is_open_and_the_lease_is_renewed():
    def watch():
        try:
            eventually(lambda: rows() == ALL[:4])
            # This would wait for a batch's lock. Four renewals take longer than one term.
            Checkpoint.objects.update(name="mirror")
            first = Checkpoint.objects.get().beat
            eventually(lambda: Checkpoint.objects.get().beat >= first + 4)
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    def fail_and_watch(event):
        if event.timestamp == 5:
            watchers[:] = watchers or [pool.submit(elsewhere, watch)]
            raise KeyError

    watchers = []
    with ThreadPoolExecutor(1) as pool:
        options = {"retries": "forever", "max_backoff": 60, "lease": 1, "timeout": 60}
        notes = run(Mirror(fail_and_watch), **options)
    watchers[0].result()
    assert "lease of" not in notes
    run(Mirror())
    assert rows() == ALL


def test_a_skipped_event_leaves_no_row_and_does_not_come_again():
    notes = run(command := Mirror(failing(5)), "--on-failure", "skip")
    assert ("Traceback" in notes, "It is skipped." in notes) == (True, True)
    assert names_event_5(notes, command)
    run(Mirror())
    assert rows() == without(5)


def test_a_parked_event_holds_back_its_item_until_a_fix_delivers_both(stream, caplog):
    stream.put({"workflow_id": "wf-1", "timestamp": 5, "text": "newer \N{GRINNING FACE}"})
    notes = run(broken := Mirror(failing(5)), "--on-failure", "park")
    assert ("It is parked." in notes, "2 events parked" in caplog.text) == (True, True)
    assert "It stays parked." in run(Mirror(failing(5)))
    assert rows() == without(5)
    assert run(fixed := Mirror(), since=None) == run(Mirror(), since=None) == ""
    assert rows() == [*without(5), 5, 5]
    assert fixed.events[0] == broken.events[4]
    assert fixed.events[1].data["text"] == "newer \N{GRINNING FACE}"


@only_on("postgresql")
def test_an_event_with_a_nul_that_postgresql_refuses_can_be_parked(stream):
    class Fixed(Mirror):
        def handle_event(self, event):
            Row.objects.create(stamp=event.timestamp, data=event.data["text"].split("\0"))

    stream.put({"workflow_id": "wf\0", "timestamp": 13, "text": "a\0b"})
    stream.put({"workflow_id": "wf\0", "timestamp": 14, "text": "c\0"})
    stream.put({"workflow_id": "wf-1", "timestamp": 15})
    with pytest.raises(db.DataError):
        run(Mirror())
    notes = run(Mirror(), on_failure="park")
    assert (notes.count("It is parked."), "\0" in notes, rows()) == (2, False, [*ALL, 15])
    run(Fixed())
    assert (rows(), Row.objects.get(stamp=13).data) == ([*ALL, 15, 13, 14], ["a", "b"])


def test_an_event_that_cannot_be_parked_ends_the_command_and_says_why(stream, monkeypatch):
    monkeypatch.setattr("dynapoll.run.parking.MOST_EVENTS", 1)
    stream.put({"workflow_id": "wf-1", "timestamp": 5, "text": "newer"})
    with pytest.raises(CommandError, match=r"Can't park the event 'wf-1:5'.*limit") as caught:
        run(Mirror(failing(5)), on_failure="park", stderr=(notes := io.StringIO()))
    assert (caught.value.returncode, notes.getvalue().count("Traceback")) == (1, 1)
    run(Mirror())
    assert rows() == [*without(5), 5, 5]


def test_parking_is_refused_for_a_workflow_and_without_a_checkpoint():
    with pytest.raises(CommandError, match="only for a whole table") as caught:
        call_command(PollingCommand(), "wf", checkpoint="db:mirror", on_failure="park", timeout=5)
    assert (caught.value.returncode, Checkpoint.objects.count()) == (2, 0)
    with pytest.raises(CommandError, match="needs a checkpoint"):
        run(Mirror(checkpoint=None), on_failure="park")


# Workers.


def test_workers_are_refused_with_an_atomic_checkpoint():
    with pytest.raises(CommandError, match=r"atomic=False.*leave out --checkpoint") as caught:
        run(Mirror(), "--workers", "2")
    assert (caught.value.returncode, rows()) == (2, [])


def test_a_polling_command_ignores_the_projects_workers(monkeypatch, memory):
    class OneWorkflow(PollingCommand):
        def handle_event(self, event):
            threads.append(threading.current_thread())

    threads = []
    memory.put(1)
    monkeypatch.setenv("DYNAPOLL_WORKERS", "4")
    call_command(OneWorkflow(), "wf", checkpoint="db:mirror", no_follow=True, timeout=20)
    assert threads == [threading.main_thread()]


def test_each_worker_has_a_connection_of_its_own_which_is_closed_at_its_end():
    def meet(event):
        used[threading.current_thread()] = db.connections["default"]
        together.wait(20)

    used, together = {}, threading.Barrier(4)
    assert run(Mirror(meet, NOT_ATOMIC), "--workers", "4") == ""
    assert len({db.connections["default"], *used.values()}) == 5
    assert [each.connection for each in used.values()] == [None] * 4
    run(Mirror())
    assert sorted(rows(), key=lambda stamp: stamp % 4) == sorted(ALL, key=lambda stamp: stamp % 4)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
@pytest.mark.parametrize("signals", [1, 2])
def test_one_signal_waits_for_the_workers_and_a_second_does_not(number, status, signals):
    class Slow(Mirror):
        def handle_event(self, event):
            if together.wait(20) == 0:
                for _ in range(signals):
                    signal.pthread_kill(threading.main_thread().ident, number)
                    # Nothing shows that a first signal has been acted on.
                    has_ended.wait(0.3)
            together.wait(20)
            if signals == 2:
                has_ended.wait(20)
            returned.append(event.timestamp)

    together, has_ended, returned, code = threading.Barrier(4), threading.Event(), [], 0
    try:
        run(Slow(checkpoint=NOT_ATOMIC), workers=4)
    except CommandError as error:
        code = error.returncode
    finished = sorted(returned)
    has_ended.set()
    assert (code, finished) == (status, ALL[:4] if signals == 1 else [])
    run(Mirror())
    assert rows() == without(*finished)


@pytest.mark.parametrize("workers", [1, 4])
def test_sys_exit_in_a_handler_ends_the_command_whatever_the_flags_say(workers):
    command = Mirror(lambda event: event.timestamp == 5 and sys.exit(7), NOT_ATOMIC)
    with pytest.raises(SystemExit) as caught:
        run(command, workers=workers, retries="forever", on_failure="skip")
    assert caught.value.code == 7
    run(Mirror())
    assert sorted(rows()) == sorted([*ALL, 5])


# Flags.


def test_a_handler_that_raises_after_sigterm_still_fails_the_command():
    def terminate_and_fail(event):
        signal.raise_signal(signal.SIGTERM)
        raise KeyError

    with pytest.raises(KeyError):
        run(Mirror(terminate_and_fail))


def test_a_worker_that_fails_after_the_timeout_is_still_reported():
    def fail_once_stopped(event):
        eventually(lambda: command.dynapoll._run.ending)
        raise KeyError("the handler's own")

    command, notes = Mirror(fail_once_stopped, NOT_ATOMIC), io.StringIO()
    with pytest.raises(CommandError, match="Gave up"):
        run(command, workers=2, on_failure="skip", timeout=1.5, stderr=notes)
    assert notes.getvalue().count("It is skipped.") == 2


def test_a_running_command_can_see_its_stats_retry_what_is_parked_and_stop():
    fail, seen = failing(at=1, times=1), []

    def operate(event):
        fail(event)
        seen.append((event.timestamp, command.dynapoll.stats.parked))
        if event.timestamp == 12:
            command.dynapoll.retry_parked()
        elif event.timestamp == 1:
            command.dynapoll.stop()

    run(command := Mirror(operate), on_failure="park", no_follow=False)
    assert (seen[-2:], command.dynapoll.stats.parked) == ([(12, 1), (1, 1)], 0)


def test_the_flag_overrides_a_default_checkpoint():
    class Defaulting(TableCommand):
        default_checkpoint = ATOMIC
        handle_event = staticmethod(id)

    assert run(Defaulting()) == run(Defaulting(), checkpoint="db:replay") == ""
    assert sorted(Checkpoint.objects.values_list("name", flat=True)) == ["mirror", "replay"]


def test_a_flag_that_is_not_used_is_said_so_and_errors_reach_the_logger(caplog):
    run(Mirror(failing(at=1)), on_failure="skip")
    assert "since='oldest' is not used" in run(Mirror())
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert "handle_event raised KeyError" in caplog.text.splitlines()[0]


def test_a_replay_is_refused_if_it_would_use_the_commands_own_checkpoint():
    with pytest.raises(CommandError, match="'db:replay' can't be used"):
        run(Mirror(), checkpoint="db:replay")
    assert not Checkpoint.objects.exists()


def test_a_table_command_needs_a_checkpoint_or_a_start():
    with pytest.raises(CommandError, match=r'default_checkpoint = "db:inside_handlers".*since now'):
        run(command := Mirror(checkpoint=None), since=None)
    assert command.events == []
    run(command, since="now")
    assert len(command.events) == len(ALL)


@pytest.mark.parametrize("checkpoint", [ATOMIC, NOT_ATOMIC])
def test_an_async_handler_has_failed(checkpoint):
    class Async(Mirror):
        async def handle_event(self, event):
            pass

    with pytest.raises(TypeError, match="has not run"):
        run(Async(checkpoint=checkpoint))
    run(Mirror(checkpoint=checkpoint))
    assert rows() == ALL


def test_a_traceback_for_the_terminal_has_no_control_characters():
    def fail(event):
        raise ValueError("\x1b[2J")

    arguments = ["manage.py", "mirror", "--since=oldest", "--no-follow", "--skip-checks"]
    with pytest.raises(Exception, match="ValueError") as raised:
        Mirror(fail).run_from_argv(arguments)
    assert "\x1b" not in "".join(traceback.format_exception(raised.value))


class Swept(Mirror):
    def __init__(self, failures):
        super().__init__()
        self.failures = failures

    def on_backfilled(self, generation):
        assert {event.generation for event in self.events} <= {generation}
        Row.objects.create(stamp=0)
        if self.failures:
            raise self.failures.pop()


def test_what_on_backfilled_writes_commits_with_the_checkpoint_and_so_happens_once():
    exact = {"since": None, "backfill": True, "actions": "all"}
    with pytest.raises(CommandError, match="every action"):
        run(Swept([]), **exact | {"actions": "insert,modify"})
    with pytest.raises(KeyError, match="on_backfilled raised"):
        run(Swept([KeyError()]), **exact)
    assert sorted(rows()) == ALL
    run(Swept([]), **exact), run(Swept([]), **exact)
    assert sorted(rows()) == [0, *ALL]


def test_removals_come_by_default_and_a_failure_on_one_says_how_to_leave_them_out(stream):
    stream.remove({"workflow_id": "wf-1", "timestamp": 1})
    command = Mirror(lambda event: event.action == "insert" or event.data["email"])
    with pytest.raises(KeyError, match="--actions insert,modify"):
        run(command)
    assert command.events[-1].data == {"workflow_id": "wf-1", "timestamp": 1}
