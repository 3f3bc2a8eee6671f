"""The flag ``--metrics``."""

import socket
import sys

from click.testing import CliRunner

from dynapoll.cli import main
from tests.metrics.scraping import scrape
from tests.support.servers import DYNAPOLL, ROOT, eventually, free_port, process

# Django is global, so it runs in a child.
DJANGO = """
import socket
import django, pytest
from django.conf import settings
from django.core.management import CommandError, call_command
settings.configure(INSTALLED_APPS=["dynapoll.django"], DYNAPOLL={"interval": 0.01})
django.setup()
from dynapoll.django import PollingCommand, TableCommand
from tests.metrics.scraping import scrape
from tests.support.servers import free_port

port, seen = free_port(), []

class Scrapes:
    def handle_event(self, event):
        seen.append(scrape(port)["handler_duration_seconds_count"])
        if event.timestamp == 2:
            raise KeyError

class OfWorkflow(Scrapes, PollingCommand): pass
class OfTable(Scrapes, TableCommand): pass

with pytest.raises(KeyError):
    call_command(OfWorkflow(), "wf", metrics=port)
with pytest.raises(KeyError):
    call_command(OfTable(), "--since=oldest", f"--metrics=127.0.0.1:{port}")
assert seen == [0, 1, 0, 1], seen
assert "--metrics [HOST:]PORT" in OfTable().create_parser("manage.py", "x").format_help()
with socket.create_server(("127.0.0.1", port)):
    with pytest.raises(CommandError, match="Can't serve metrics"):
        call_command("dynapoll_tail", "wf", metrics=port, no_follow=True)
"""


def test_django_commands_serve_until_they_end(moto_table):
    moto_table.put(1, 2)
    with process([sys.executable, "-c", DJANGO], cwd=ROOT) as child:
        _, err = child.communicate(timeout=60)
    assert child.returncode == 0, err


def test_tail_serves_while_it_follows(moto_table):
    moto_table.put(1)
    port = free_port()
    with process([*DYNAPOLL, "tail", "wf", "--interval", "0.05", "--metrics", port]) as child:
        assert child.stdout.readline()
        eventually(lambda: scrape(port)["events_total:handled"] == 1)
        moto_table.put(2, kind="workflow_complete")
        assert child.wait(30) == 0


def test_tail_reads_nothing_if_the_port_is_taken_and_frees_it_at_the_end(memory):
    memory.put(1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = ["tail", "wf", "--no-follow", "--checkpoint", "place", "--metrics", str(port)]
        refused = CliRunner().invoke(main, command)
    assert (refused.exit_code, memory.queries) == (2, [])
    assert f"Can't serve metrics on 127.0.0.1:{port}" in refused.stderr
    assert len(CliRunner().invoke(main, command).stdout.splitlines()) == 1
    socket.create_server(("127.0.0.1", port)).close()
