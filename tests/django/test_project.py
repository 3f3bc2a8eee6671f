"""A real project with a real database. Django is global to a process, so it runs in children."""

import json
import signal
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.servers import complete, process

FILES = {
    "settings.py": """
        import json, os
        SECRET_KEY = "test"
        INSTALLED_APPS = ["dynapoll.django", "mirror"]
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
        DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
        DYNAPOLL = json.loads(os.environ.get("PROJECT_SETTINGS", "{}"))
    """,
    "mirror/__init__.py": "",
    "mirror/models.py": """
        from django.db import models

        class Event(models.Model):
            stamp = models.IntegerField()
            data = models.JSONField()

        class Position(models.Model):
            workflow = models.TextField(unique=True)
            text = models.TextField()
    """,
    "mirror/management/commands/mirror.py": """
        import threading
        from dynapoll.django import PollingCommand
        from mirror.models import Event, Position

        class Store:
            def __init__(self, workflow):
                self.row, _ = Position.objects.get_or_create(workflow=workflow)
            def load(self):
                return self.row.text or None
            def save(self, text):
                self.row.text = text
                self.row.save()

        class Command(PollingCommand):
            def add_arguments(self, parser):
                super().add_arguments(parser)
                parser.add_argument("--fail-at", type=int)
                parser.add_argument("--pause-at", type=int)
            def handle(self, *args, **options):
                self.options = options
                super().handle(*args, **options)
            def get_checkpoint(self, workflow_id):
                return super().get_checkpoint(workflow_id) or Store(workflow_id)
            def handle_event(self, event):
                assert threading.current_thread() is threading.main_thread()
                if event.timestamp == self.options["fail_at"]:
                    raise TimeoutError("the handler's own")
                if event.timestamp == self.options["pause_at"]:
                    input("paused\\n")
                Event.objects.create(stamp=event.timestamp, data=event.to_dict())
    """,
}
MANAGE = [sys.executable, "-m", "django"]


def manage(*arguments):
    return complete([*MANAGE, *arguments])


def shell(script):
    result = manage("shell", "-v0", "-c", textwrap.dedent(script))
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def mirrored():
    with closing(sqlite3.connect("db.sqlite3")) as db:
        return [stamp for (stamp,) in db.execute("SELECT stamp FROM mirror_event ORDER BY id")]


@pytest.fixture(autouse=True)
def project(isolated, monkeypatch):
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "settings")
    assert manage("migrate", "--run-syncdb").returncode == 0


@pytest.fixture
def backlog(moto_table):
    moto_table.fill(20)
    moto_table.put(21, kind="workflow_complete", cost=0.5, tags={"a"})
    return list(range(1, 22))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_in_the_middle_of_a_backlog_then_a_restart_repeats_nothing(
    backlog, number, status
):
    with process([*MANAGE, "mirror", "wf", "--pause-at", 7], stdin=subprocess.PIPE) as child:
        assert child.stdout.readline() == "paused\n"
        child.send_signal(number)
        _, errors = child.communicate("\n", timeout=30)
    assert (child.returncode, mirrored(), "Traceback" in errors) == (status, backlog[:7], False)
    assert (manage("mirror", "wf").returncode, mirrored()) == (0, backlog)


@pytest.mark.parametrize("flags", [[], ["--checkpoint", "position"]])
def test_a_handler_that_raises_ends_the_command_and_gets_its_event_again(backlog, flags):
    failed = manage("mirror", "wf", "--fail-at", "5", *flags)
    assert (failed.returncode, "the handler's own" in failed.stderr, mirrored()) == (
        1,
        True,
        backlog[:4],
    )
    assert (manage("mirror", "wf", *flags).returncode, mirrored()) == (0, backlog)
    assert Path("position").exists() == bool(flags)


def test_call_command_closes_stale_connections_but_not_inside_a_transaction(backlog):
    assert shell("""
        import signal, threading
        from django.core.management import call_command
        from django.db import transaction
        from django.db.backends.signals import connection_created
        from mirror.models import Event
        print(threading.active_count())
        opened = []
        with transaction.atomic():
            connection_created.connect(lambda opened=opened, **_: opened.append(1), weak=False)
            call_command("mirror", "wf", timeout=30)
            print(Event.objects.count(), len(opened))
            transaction.set_rollback(True)
        call_command("mirror", "wf")
        print(len(opened) >= 21, signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
    """) == ["1", "21", "0", "True", "True"]


def test_a_child_forked_by_a_handler_can_be_terminated(backlog):
    assert shell("""if True:
        from django.core.management import call_command
        from dynapoll.django import PollingCommand
        class Command(PollingCommand):
            def handle_event(self, event):
                import os, signal
                if not os.fork():
                    signal.raise_signal(signal.SIGTERM)
                    os._exit(0)
                print(os.wait()[1])
        call_command(Command(), "wf", since=20)
    """) == ["15"]


@pytest.mark.parametrize("command", ["mirror", "dynapoll_tail"])
def test_exit_statuses_are_tails(moto_table, command):
    moto_table.put(1, kind="workflow_error")
    cases = [
        ["wf"],
        ["quiet", "--timeout", "0.2"],
        ["other", "--table", "absent"],
        ["quiet", "--no-follow"],
    ]
    results = [manage(command, *arguments) for arguments in cases]
    assert [result.returncode for result in results] == [1, 124, 3, 0]
    assert "The workflow 'wf' failed." in results[0].stderr
    assert not any("Traceback" in result.stderr for result in results)


def test_the_projects_settings_outrank_the_environment(moto_table, backlog, monkeypatch):
    monkeypatch.setenv("PROJECT_SETTINGS", json.dumps({"TABLE_NAME": moto_table.name}))
    monkeypatch.setenv("DYNAPOLL_TABLE_NAME", "absent")
    lines = manage("dynapoll_tail", "wf").stdout.splitlines()
    assert [json.loads(line)["timestamp"] for line in lines] == backlog


def test_the_system_check_names_every_fault(monkeypatch):
    assert manage("check").returncode == 0
    monkeypatch.setenv("PROJECT_SETTINGS", '{"tabel_name": "events", "interval": "fast"}')
    result = manage("check")
    assert result.returncode == 1
    assert "'tabel_name' in settings.DYNAPOLL. Did you mean 'table_name'?" in result.stderr
    assert "interval in settings.DYNAPOLL must be a number" in result.stderr
    monkeypatch.setenv("PROJECT_SETTINGS", "[]")
    assert "must be a dict" in manage("check").stderr


def test_a_table_command_resumes_and_tail_takes_all(moto_table):
    command = """
        from dynapoll.django import TableCommand
        from mirror.management.commands.mirror import Event, Store

        class Command(TableCommand):
            def get_checkpoint(self):
                return Store("the table")
            def handle_event(self, event):
                Event.objects.create(stamp=event.timestamp, data=event.to_dict())
    """
    Path("mirror/management/commands/mirror_all.py").write_text(textwrap.dedent(command))
    moto_table.put(1, kind="workflow_error")
    script = """
        import dynapoll, io, json
        from datetime import timedelta
        from django.core.management import CommandError, call_command

        quickly = {"no_follow": True, "interval": 0.01}
        call_command("mirror_all", backfill=True, **quickly)
        dynapoll.emit("other", "note")
        call_command("mirror_all", backfill=True, **quickly)
        out, since = io.StringIO(), timedelta(minutes=5)
        call_command("dynapoll_tail", "--all", "--envelope", since=since, stdout=out, **quickly)
        print(*(json.loads(line)["workflow_id"] for line in out.getvalue().splitlines()))
        for arguments in ([], ["--all", "--last=1"], ["wf", "--backfill"]):
            try:
                call_command("dynapoll_tail", *arguments)
            except CommandError as error:
                print(error.returncode)
    """
    assert shell(script) == ["wf", "other", "2", "2", "2"]
    assert len(mirrored()) == 2
