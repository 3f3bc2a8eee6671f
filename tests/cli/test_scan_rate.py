"""``scan_rate`` in the commands and the viewer, and the progress of a backfill on a terminal."""

import io
import json
import os
import pty
import signal
import sys
import types

import pytest
from click.testing import CliRunner

import dynapoll
from dynapoll.cli import main
from dynapoll.dynamodb import paced
from dynapoll.terminal.console import Console
from dynapoll.web.directory import Directory
from tests.mirror.conftest import catch_up, mirror, serve_table  # noqa: F401
from tests.support.copies import SqliteCopy
from tests.support.servers import DYNAPOLL, eventually, process
from tests.support.stream import HOUR

THROTTLE = "ProvisionedThroughputExceededException"


@pytest.fixture
def waits(monkeypatch):
    """The sleeps of paced reads, which move a simulated clock instead."""
    waits = []
    event = types.SimpleNamespace(wait=waits.append)
    monkeypatch.setattr(paced, "threading", types.SimpleNamespace(Event=lambda: event))
    monkeypatch.setattr(paced, "real_monotonic", lambda: sum(waits))
    return waits


@pytest.fixture
def costly(moto_table, serve):
    """Four workflows in a table of 20 units, where each read costs 100. It refuses ``refusals``."""
    moto_table.put_items({"workflow_id": f"wf-{n}", "timestamp": 1} for n in range(4))

    def answer(exchange):
        if code := proxy.refusals.get(exchange.operation):
            return exchange.refuse(code)
        status, body, _ = exchange.fetch(moto_table.endpoint_url)
        reply = json.loads(body)
        if "Table" in reply:
            reply["Table"]["ProvisionedThroughput"] = {"ReadCapacityUnits": 20}
        elif b"ReturnConsumedCapacity" in exchange.body:
            reply["ConsumedCapacity"] = {"CapacityUnits": 100}
            proxy.units += 100
        return exchange.reply(status, reply)

    proxy = serve(answer)
    proxy.refusals, proxy.units = {}, 0
    dynapoll.configure(endpoint_url=proxy.url)
    return proxy


@pytest.fixture
def stored(serve_table):  # noqa: F811
    table = serve_table()
    table.skew = -HOUR
    table.fill(1, 2, 3)
    table.skew = 0
    return table


def seconds_for(units, rate):
    """The first 500 units are free, and nothing waits after the last read."""
    return pytest.approx((units - 600) / rate, abs=0.1)


@pytest.mark.parametrize(
    ("flags", "variable", "rate"), [([], "", 10), ([], "4", 4), (["--scan-rate", "2.5"], "4", 2.5)]
)
def test_ls_keeps_to_the_flag_the_variable_or_half_the_capacity(
    costly, waits, flags, variable, rate
):
    result = CliRunner().invoke(main, ["ls", *flags], env={"DYNAPOLL_SCAN_RATE": variable or None})
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, 4)
    assert sum(waits) == seconds_for(costly.units, rate)


def test_without_describe_table_ls_is_still_paced(costly, waits):
    costly.refusals["DescribeTable"] = "AccessDeniedException"
    assert len(list(dynapoll.list_workflows())) == 4
    assert 0.1 < sum(waits) < 0.5  # As one segment, it keeps to 1,500 units a second.


def test_ls_gives_up_on_throttling_that_slowing_down_does_not_cure(costly, waits):
    costly.refusals["Scan"] = THROTTLE
    assert (CliRunner().invoke(main, ["ls"]).exit_code, waits) == (3, [1] * 7)


def scan_again(directory):
    directory.snapshot(None, rescan=True)
    return eventually(lambda: not (s := directory.snapshot(None, rescan=False))["scanning"] and s)


def test_the_viewers_scans_share_one_pace_which_failed_reads_do_not_use_up(costly, waits, stack):
    stack.callback((directory := Directory(dynapoll.load_config())).close)
    costly.refusals["Scan"] = "AccessDeniedException"
    for _ in range(4):
        assert scan_again(directory)["error"]
    assert waits == []
    costly.refusals.clear()
    scan_again(directory)
    first = sum(waits)
    assert len(scan_again(directory)["workflows"]) == 4
    assert sum(waits) - first >= 800 / 10 > first > 0


@pytest.mark.parametrize("text", ["0", "-5", "fast", "nan", "inf", "1,000", "1.000"])
def test_a_rate_that_is_not_a_positive_number_is_refused(text):
    for command in (["ls"], ["ui"], ["tail", "--all"], ["mirror", "copy.db"]):
        result = CliRunner().invoke(main, [*command, "--scan-rate", text])
        assert (result.exit_code, "read units a second, above 0" in result.stderr) == (2, True)
    assert (
        "DYNAPOLL_SCAN_RATE"
        in CliRunner().invoke(main, ["ls"], env={"DYNAPOLL_SCAN_RATE": text}).stderr
    )
    with pytest.raises(dynapoll.ConfigError, match="scan_rate"):
        dynapoll.TablePoller(scan_rate=text)


def test_verify_goes_on_through_long_throttling(stored, waits):
    catch_up(SqliteCopy("copy.db"))
    stored.failures["Scan"] = [THROTTLE] * 30
    assert (mirror("copy.db", "--verify").exit_code, sum(waits) >= 30) == (0, True)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
def test_a_throttled_verify_obeys_a_signal(stored, number, status):
    catch_up(SqliteCopy("copy.db"))
    stored.failures["Scan"] = [THROTTLE] * 1000
    with process([*DYNAPOLL, "mirror", "copy.db", "--verify"]) as child:
        eventually(lambda: len(stored.failures["Scan"]) < 1000, timeout=30)
        child.send_signal(number)
        assert child.wait(10) == status


def test_tail_removes_its_bar_before_it_prints(stored, on_terminal):
    watch = stored.hold_scans_until(bar := "\rBackfilling [----------] about 0% done")
    status, _, raw = on_terminal("tail", "--all", "--backfill", "--no-follow", watch=watch)
    assert (status, bar in raw) == (0, True)
    kept = [line.rpartition("\r\x1b[K")[2] for line in raw.split("\r\n")]
    assert not any("Backfilling" in line for line in kept)


COMMAND = """
import django
from django.conf import settings
from django.core.management import call_command
settings.configure(INSTALLED_APPS=["dynapoll.django"])
django.setup()
from dynapoll.django import TableCommand

class Command(TableCommand):
    def handle_event(self, event):
        pass

call_command(Command(), backfill=True, no_follow=True)
"""


def errors_on_a_terminal(command, **options):
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb", 0) as terminal:
        with process(command, stderr=terminal, **options) as child:
            assert child.wait(60) == 0
        terminal.write(b".")
        return screen.read(65536).decode()


def test_tail_shows_a_bar_beside_a_file_but_not_beside_another_program(stored):
    tail = [*DYNAPOLL, "tail", "--all", "--backfill", "--no-follow"]
    with open(os.devnull, "w") as file:
        assert "in this run\x1b[K\r\x1b[K" in errors_on_a_terminal(tail, stdout=file)
    assert "Backfilling" not in errors_on_a_terminal(tail)


def test_a_django_command_prints_whole_lines(stored):
    shown = errors_on_a_terminal([sys.executable, "-c", COMMAND])
    assert ("Backfilling" in shown, "\x1b[K" in shown) == (True, False)


def test_a_narrow_terminal_drops_whole_clauses(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    progress = dynapoll.BackfillProgress(210_000, 0.429, 754, "scan_rate")
    Console(io.StringIO(), terminal).backfill_bar(progress)
    bar = "Backfilling [####------] about 42% done, 0:12:34 left, held back by scan_rate"
    assert terminal.getvalue() == f"\r{bar}\x1b[K"
