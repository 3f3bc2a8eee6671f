"""Commands on a pool of one connection. ``test_databases.py`` runs this inside a project."""

import threading

import pytest
from django.db import connection, transaction

from dynapoll.django.checkpoints.models import Checkpoint
from tests.django.inside_batches import Table
from tests.django.inside_handlers import ALL, ATOMIC, NOT_ATOMIC, Mirror, failing, run, stream  # noqa: F401
from tests.support.django_commands import elsewhere, rows
from tests.support.servers import eventually

pytestmark = pytest.mark.django_db(transaction=True)


def beat():
    return elsewhere(lambda: Checkpoint.objects.get().beat)


def test_workers_may_outnumber_the_pool():
    class Meeting(Mirror):
        def handle_event(self, event):
            together.wait(20)
            super().handle_event(event)

    together = threading.Barrier(4)
    assert (connection.pool.max_size, rows()) == (1, [])
    assert run(Meeting(checkpoint=NOT_ATOMIC), workers=4) == ""
    assert sorted(rows()) == ALL


def test_a_call_that_fails_gives_its_connection_back():
    notes = run(Mirror(failing(5), NOT_ATOMIC), workers=4, on_failure="skip")
    assert (notes.count("Traceback"), sorted(rows())) == (1, ALL)


@pytest.mark.parametrize("checkpoint", [ATOMIC, NOT_ATOMIC])
def test_neither_the_commands_thread_nor_the_leases_keeps_a_connection(checkpoint):
    def watch():
        try:
            eventually(lambda: elsewhere(rows) == ALL)
            first = beat()
            renewed.append(eventually(lambda: beat() >= first + 2))
        finally:
            command.dynapoll.stop()

    def hook(stamps):
        transaction.on_commit(rows)
        if stamps[0] == 1:
            watcher.start()

    renewed, watcher = [], threading.Thread(target=watch)
    run(command := Table(hook, checkpoint), no_follow=False, lease=1)
    watcher.join()
    assert (connection.connection, renewed) == (None, [True])
