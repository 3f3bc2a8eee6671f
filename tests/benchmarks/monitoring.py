"""What it costs to make an idle table of 100 shards observable."""

import json
import os
import subprocess
import sys
import time

import dynapoll
from dynapoll.testing import ManualClock
from tests.benchmarks.checkpoints import Metered
from tests.benchmarks.measure import report
from tests.benchmarks.streams import serving
from tests.streams.crash_scenarios import with_checkpoints
from tests.support import http
from tests.support.servers import eventually, free_port
from tests.support.stream import Simulator

SHARDS = 100
CHECKPOINT = "dynamodb://checkpoints/"
_SCRAPER = """
import sys, time, urllib.request
for _ in range(int(sys.argv[2])):
    assert b"behind_seconds" in urllib.request.urlopen(sys.argv[1]).read()
    time.sleep(1)
"""


def serve_idle(checkpoints_url):
    with with_checkpoints(Simulator(shards=SHARDS), checkpoints_url) as url:
        print(json.dumps(url), flush=True)
        sys.stdin.read()


def write_units(seconds):
    """On a manual clock, and without the lease's renewals. The progress changes for every save."""
    source, clock = Metered(), ManualClock()
    source.stream = Simulator(lambda: 1_800_000_000 + clock.now(), shards=SHARDS)

    def answer(exchange):
        server.requests.clear()
        request = json.loads(exchange.body)
        if "RequestItems" in request or request.get("TableName") not in {None, source.stream.name}:
            source.pass_on(exchange)
        else:
            status, headers, body = source.stream.answer(exchange.operation, exchange.body)
            exchange.reply(status, body, headers)

    with (
        http.serving(answer) as server,
        dynapoll.TablePoller(clock=clock, endpoint_url=server.url, interval=14) as poller,
    ):
        poller.subscribe(print)
        poller.start_polling(checkpoint=f"{CHECKPOINT}units")
        eventually(lambda: source.stream.calls["GetRecords"] >= 30 * SHARDS, timeout=120)
        clock.advance(100)
        before = source.units
        clock.advance(seconds)
        return (source.units - before) / seconds * 10


def share_of_a_core(seconds):
    """All that the process does while it doesn't poll: scrapes, saves, listings and renewals."""
    port = free_port()
    with dynapoll.TablePoller(interval=3600) as poller:
        poller.subscribe(print)
        poller.start_polling(checkpoint=f"{CHECKPOINT}cpu")
        metrics = dynapoll.serve_metrics(poller, f"127.0.0.1:{port}")
        time.sleep(25)  # For every shard to catch up.
        start, cpu = time.monotonic(), time.process_time()
        url = f"http://127.0.0.1:{port}/metrics"
        subprocess.run([sys.executable, "-c", _SCRAPER, url, str(seconds)], check=True)
        share = (time.process_time() - cpu) / (time.monotonic() - start)
        metrics.close()
    return share


def costs(options):
    units = write_units(round(3700 * options.size))
    report("write units every 10 s", f"{units:.2f}")
    with serving(serve_idle, os.environ["DYNAPOLL_ENDPOINT_URL"]):
        share = share_of_a_core(max(round(30 * options.size), 2))
    report("share of a core, scraped once a second", f"{share:.2%}")
