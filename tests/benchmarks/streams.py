"""Following a whole table, on the simulator, which runs in a process of its own."""

import array
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
import venv
from functools import partial

import dynapoll
from tests.benchmarks.backlog import FIRST, peak_megabytes
from tests.benchmarks.measure import (
    apart,
    interleaved,
    ratios,
    report,
    sample_item,
    spread,
    started,
)
from tests.streams.crash_scenarios import Follower
from tests.support import stream_hosts
from tests.support.servers import eventually
from tests.support.stream import Simulator

BLOOP = "bloop==3.1.1"
LIVE_SECONDS = 30


def serve_stored(count, view):
    simulator = Simulator(view=view)
    for number in range(count):
        simulator.put(sample_item(f"wf-{number % 100}", FIRST + number))
    if view is None:
        simulator.turn_on()
    with stream_hosts.on_loopback(simulator) as url:
        print(json.dumps(url), flush=True)
        sys.stdin.read()


def serve_live(shards, delay, workflows, rate, count, head_start=0):
    """Once each shard is being read, write at an even rate. Sort keys are in microseconds."""
    simulator = Simulator(shards=shards)
    with stream_hosts.on_loopback(simulator, partial(time.sleep, delay)) as url:
        print(json.dumps(url), flush=True)
        eventually(lambda: simulator.calls["GetRecords"] >= 6 * shards, timeout=60)
        start = time.monotonic() + head_start
        for number in range(count):
            time.sleep(max(start + number / rate - time.monotonic(), 0))
            with stream_hosts.lock:
                simulator.put(sample_item(f"wf-{number % workflows}", time.time_ns() // 1000))
        sys.stdin.read()


@contextlib.contextmanager
def serving(server, *arguments):
    """Gives its URL, which processes that start from now on use."""
    with started(server, *arguments) as url:
        os.environ["AWS_ENDPOINT_URL"] = os.environ["DYNAPOLL_ENDPOINT_URL"] = url()
        yield os.environ["AWS_ENDPOINT_URL"]


def backlog(options):
    count = round(20_000 * options.size)
    venv.create("bloop", with_pip=True)  # It pins an old boto3.
    pythons = {"boto3": sys.executable, "bloop": "bloop/bin/python", "dynapoll": sys.executable}
    subprocess.run([pythons["bloop"], "-Im", "pip", "install", "-qq", BLOOP], check=True)

    def read(name):
        command = [pythons[name], "-m", "tests.support.stream_readers", name, str(count)]
        return float(subprocess.check_output(command))

    with serving(serve_stored, count, "NEW_AND_OLD_IMAGES"):
        runs = interleaved(min(options.rounds, 5), {n: partial(read, n) for n in pythons})
    for name, values in runs.items():
        share = spread(ratios(values, runs["dynapoll"]), 1)
        report(name, f"{spread(values, 1)} µs a record, {share} times dynapoll's")


def follow_live(workflows, count):
    """The 99th percentile of the delay in ms, the share of a core, and the peak megabytes."""
    delays = array.array("d")

    def receive(event):
        delays.append(time.time() * 1e3 - event.timestamp / 1e3)

    with dynapoll.TablePoller() as poller:
        for number in range(workflows):
            poller.subscribe(receive, workflow_id=f"wf-{number}")
        poller.start_polling()
        eventually(lambda: delays, timeout=90)
        start, cpu = time.monotonic(), time.process_time()
        while len(delays) < count:
            assert time.monotonic() - start < 3 * LIVE_SECONDS, f"only {len(delays)} events came"
            time.sleep(0.1)
        share = (time.process_time() - cpu) / (time.monotonic() - start)
    return statistics.quantiles(delays, n=100)[-1], share, peak_megabytes()


def live(options, *, shards, delay, workflows, rate):
    count, runs = round(rate * LIVE_SECONDS * options.size), []
    for _ in range(min(options.rounds, 3)):
        with serving(serve_live, shards, delay, workflows, rate, count):
            runs.append(apart(follow_live, workflows, count))
    worst, share, memory = zip(*runs, strict=True)
    interval = dynapoll.Config().interval
    report("write to callback, p99", f"{spread(worst, 0)} ms, at an interval of {interval:g} s")
    report("share of a core", spread(share))
    report("peak memory", f"{spread(memory, 0)} MB")


subscriptions = partial(live, shards=8, delay=0, workflows=10_000, rate=1000)
many_shards = partial(live, shards=100, delay=0.02, workflows=100, rate=200)


def crashes(options):
    writes, rollovers, kills = (max(round(n * options.size), 1) for n in (200_000, 50, 20))
    follower = Follower(rollovers).run(writes, ["kill"] * kills)
    damage, repeats = follower.damage(), follower.promised_repeats(kills)
    out_of_order = damage.out_of_order + sum(map(follower.steps_back, follower.runs()))
    failed, requests = follower.counts["failed requests"], len(follower.proxy.requests)
    report(f"{writes:,} writes", f"{rollovers} rollovers, {kills} kills")
    report("requests failed", f"{failed:,} of {requests:,}")
    report("lost; out of order", f"{damage.lost}; {out_of_order}")
    report("repeats of a killed run's last page", f"{sum(repeats):,}, at most {max(repeats):,}")
    report("other repeats", damage.repeats - sum(repeats))
