"""What the tests of commands share. It can only be imported inside the mirror project."""

import contextlib
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from django import db
from django.core.management import call_command
from django.db import connection, transaction

from dynapoll.django import PollingCommand
from tests.support.django_mirror.models import Row

ALL = list(range(1, 151))
# PostgreSQL's batches end sooner, to stay within 64 subtransactions.
BATCH = 63 if connection.vendor == "postgresql" else 100


def only_on(*vendors):
    return pytest.mark.skipif(connection.vendor not in vendors, reason="is for another database")


def end_batches_by_size_alone(monkeypatch):
    """On a busy machine, a batch could otherwise be ended by its age at any event."""
    monkeypatch.setattr("dynapoll.django.transactions._MOST_SECONDS", 60)


class Mirror(PollingCommand):
    def __init__(self, at=None, then=None):
        """Once, after inserting the event ``at``, it calls ``then``."""
        super().__init__()
        self.mishaps, self.handled, self.announced = {at: then}, [], []

    def handle_event(self, event):
        self.handled.append(event.timestamp)
        Row.objects.create(stamp=event.timestamp)
        transaction.on_commit(lambda: self.announced.append(event.timestamp))
        self.mishaps.pop(event.timestamp, lambda: None)()


def run(command=None, **options):
    usual = {"checkpoint": "db:mirror", "no_follow": True, "timeout": 20, "max_backoff": 0.01}
    usual["stderr"] = notes = io.StringIO()
    call_command(command or Mirror(), "wf", **usual | options)
    return notes.getvalue()


def rows():
    return list(Row.objects.order_by("id").values_list("stamp", flat=True))


def elsewhere(job):
    """On another connection."""

    def work():
        with contextlib.closing(db.connections["default"]):
            return job()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def execute(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)


def cut_the_connection():
    is_mysql = connection.vendor == "mysql"
    execute("KILL CONNECTION_ID()" if is_mysql else "SELECT pg_terminate_backend(pg_backend_pid())")
