import threading

import pytest
from click.testing import CliRunner

import dynapoll
from dynapoll.cli import main
from tests.support import in_memory
from tests.support.copies import PostgresCopy, SqliteCopy
from tests.support.servers import DYNAPOLL, process
from tests.support.stream import Simulator
from tests.support.stream_hosts import lock, on_loopback


@pytest.fixture(params=["sqlite", "postgres"])
def copy(request, tmp_path):
    if request.param == "sqlite":
        return SqliteCopy(tmp_path / "my copy?.db")
    return PostgresCopy(request.getfixturevalue("cluster"))


class Served(Simulator):
    """A simulator that a test may write to while it is being read."""

    _may_scan = None

    def answer(self, operation, body):
        if operation == "Scan" and self._may_scan and not self._may_scan.wait(20):
            self._may_scan.set()  # So that the test fails, and doesn't hang.
        reply = super().answer(operation, body)
        # A backfill waits until the second in which it began has passed, so that passes at once.
        self.skew += operation == "DescribeTable"
        return reply

    def hold_scans_until(self, words):
        """Returns a function to give a command's output to. Scans wait until it has the words."""
        self._may_scan = threading.Event()
        return lambda output: words.encode() in output and self._may_scan.set()

    def put(self, item):
        with lock:
            return super().put(item)

    def remove(self, key, **options):
        with lock:
            return super().remove(key, **options)

    def fill(self, *keys, **fields):
        for key in keys:
            self.put(item(key, **fields))


def item(key, **fields):
    return {"workflow_id": "wf", "timestamp": key, **fields}


@pytest.fixture
def serve_table(stack, monkeypatch):
    """Make the table that this process and its children are set to use."""

    def serve(**options):
        table = Served(**options)
        monkeypatch.setenv("DYNAPOLL_ENDPOINT_URL", stack.enter_context(on_loopback(table)))
        monkeypatch.setenv("DYNAPOLL_INTERVAL", "0.05")
        dynapoll.configure(session=in_memory.session())
        return table

    return serve


@pytest.fixture
def table(serve_table):
    return serve_table()


def mirror(*arguments):
    """Run the command to its end in this process."""
    result = CliRunner().invoke(main, ["mirror", *arguments], catch_exceptions=False)
    assert "s3cret" not in result.output
    return result


def catch_up(copy, *arguments):
    result = mirror(copy.target, "--no-follow", *arguments)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture
def start(stack):
    """Start a mirror in a process of its own."""
    return lambda copy, *flags: stack.enter_context(
        process([*DYNAPOLL, "mirror", copy.target, *flags])
    )


def await_line(child, words):
    assert any(words in line for line in child.stderr), f"it ended without saying {words!r}"
