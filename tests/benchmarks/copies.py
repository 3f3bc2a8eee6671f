"""``dynapoll mirror`` on both databases, against a simulated table in a process of its own."""

import contextlib
import json
import math
import sqlite3
import statistics
import subprocess
import sys
import time
import uuid
from functools import partial
from pathlib import Path

import boto3
import psycopg

from dynapoll.cli import main
from tests.benchmarks import backfill, streams
from tests.benchmarks.backlog import peak_megabytes
from tests.benchmarks.measure import apart, interleaved, ratios, report, spread
from tests.benchmarks.template_table import TemplateTable
from tests.mirror.crash_scenario import BLOWS, Mirrors
from tests.support import stream_hosts
from tests.support.copies import PostgresCopy, SqliteCopy
from tests.support.postgres import postgres
from tests.support.servers import DYNAPOLL, eventually, process

LATENCY = 0.05
# The script is slow, and no faster on a larger table. So it reads only this share of the items.
SCRIPT_SHARE = 0.05
QUIET_TABLES, QUIET_SECONDS, QUIET_MEGABYTES = 10, 10, 120


def each_database():
    """Gives its name, and a function that makes an empty one."""
    yield "SQLite", lambda: SqliteCopy(f"{uuid.uuid4().hex}.db")
    with postgres() as cluster:
        yield "PostgreSQL", partial(PostgresCopy, cluster)


def script(target, count=math.inf):
    """What a user would write to make the first copy: a page of a scan for each transaction.

    It stops after about ``count`` items. Gives their number, and the seconds that they took.
    """
    if target.startswith("postgresql:"):
        db, item_type, marks = psycopg.connect(target), "jsonb", "%s, %s, %s"
    else:
        db, item_type, marks = sqlite3.connect(target), "text", "?, ?, ?"
    db.execute(
        f"CREATE TABLE workflow_events (partition_key text, sort_key numeric, item {item_type}, "
        "PRIMARY KEY (partition_key, sort_key))"
    )
    table, start = boto3.resource("dynamodb").Table("workflow-events"), {}
    copied, began = 0, time.monotonic()
    while start is not None and copied < count:
        page = table.scan(ConsistentRead=True, **start)
        rows = [
            (item["workflow_id"], int(item["timestamp"]), json.dumps(item, default=int))
            for item in page["Items"]
        ]
        db.cursor().executemany(f"INSERT INTO workflow_events VALUES ({marks})", rows)
        db.commit()
        start = (last := page.get("LastEvaluatedKey")) and {"ExclusiveStartKey": last}
        copied += len(rows)
    return copied, time.monotonic() - began


def command(target, flag):
    """Run it with the stream_delay that it has on AWS. Gives the process's peak megabytes."""
    with open("log", "a") as log, contextlib.redirect_stderr(log):
        status = main(["mirror", target, flag, "--stream-delay", "2"], standalone_mode=False)
    assert status == 0
    return peak_megabytes()


def rate(options):
    count = round(500_000 * options.size)

    def timed(make, function, *arguments):
        copy, start = make(), time.monotonic()
        result = apart(function, copy.target, *arguments)
        seconds, copied = time.monotonic() - start, count
        if function is script:  # Its start-up counts once, as it would for the whole table.
            copied, copying = result
            seconds += copying * (count / copied - 1)
        assert copy.query("SELECT count(*) FROM workflow_events") == [(copied,)]
        copy.query("DROP VIEW IF EXISTS workflow_events_view")
        copy.query("DROP TABLE workflow_events")
        return count / seconds

    with streams.serving(backfill.serve, count, LATENCY):
        for name, make in each_database():
            contestants = {
                "script": partial(timed, make, script, count * SCRIPT_SHARE),
                "mirror": partial(timed, make, command, "--no-follow"),
            }
            runs = interleaved(min(options.rounds, 5), contestants)
            for who, rates in runs.items():
                share = spread(ratios(rates, runs["script"]))
                report(f"{name}, {who}", f"{spread(rates, 0)} a second, {share} times")


def memory(options):
    for count in (round(50_000 * options.size), round(500_000 * options.size)):
        with streams.serving(backfill.serve, count, LATENCY):
            for name, make in each_database():
                target = make().target
                peaks = [apart(command, target, flag) for flag in ("--no-follow", "--verify")]
                report(
                    f"{name}, {count:,} items", "mirror {:.0f} MB, verify {:.0f} MB".format(*peaks)
                )


class EveryTable(TemplateTable):
    """Answers to any table's name."""

    def _check_table(self, request):
        self.name = request["TableName"]


def serve_every_table(count):
    with stream_hosts.on_loopback(EveryTable(count)) as url:
        print(json.dumps(url), flush=True)
        sys.stdin.read()


def quiet_tables(options):
    """The peak memory of one process that copies some tables of 100 items, and follows them."""

    def peak(copy, count):
        names = [f"table_{number}" for number in range(count)]
        command = [*DYNAPOLL, "mirror", copy.target, *(f"--table={name}" for name in names)]
        with process(command) as child:
            for _ in names:
                assert any("The backfill has finished" in line for line in child.stderr)
            time.sleep(QUIET_SECONDS * options.size)
            assert child.poll() is None
            status = Path(f"/proc/{child.pid}/status").read_text()
        assert all(len(copy.items(name)) == 100 for name in names)
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    with streams.serving(serve_every_table, 100):
        for name, make in each_database():
            one, many = peak(make(), 1), peak(make(), QUIET_TABLES)
            report(name, f"1 table {one:.0f} MB, {QUIET_TABLES} tables {many:.0f} MB")
            assert many < QUIET_MEGABYTES


def live(options):
    count = round(200 * streams.LIVE_SECONDS * options.size)
    for name, make in each_database():
        worst = []
        for _ in range(min(options.rounds, 3)):
            with streams.serving(streams.serve_live, 4, 0.02, 100, 200, count, 4):
                worst.append(delay_to_row(make(), count))
        report(f"{name}, write to row, p99", f"{spread(worst, 0)} ms")


def delay_to_row(copy, count):
    """The 99th percentile in ms. Sort keys are the times of the writes, in microseconds."""
    delays = {}

    def look():
        recent = time.time_ns() // 1000 - 5_000_000
        with contextlib.suppress(copy.errors):
            rows = copy.query("SELECT sort_key FROM workflow_events WHERE sort_key > ?", recent)
            for (stamp,) in rows:
                delays.setdefault(stamp, time.time() * 1e3 - float(stamp) / 1e3)
        time.sleep(0.02)
        return len(delays) == count

    with process([*DYNAPOLL, "mirror", copy.target], stderr=subprocess.DEVNULL):
        eventually(look, timeout=3 * streams.LIVE_SECONDS)
    return statistics.quantiles(delays.values(), n=100)[-1]


def crashes(options):
    writes = round(200_000 * options.size)
    for name, make in each_database():
        for label, value in Mirrors(make()).run(writes, BLOWS).counts.items():
            report(f"{name}, {label}", value)
