"""Workers and retries, on the simulator, which runs in a process of its own."""

import io
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tarfile
import time
import uuid
from functools import partial
from pathlib import Path

import dynapoll
from tests.benchmarks import empty_handler
from tests.benchmarks.backlog import FIRST, fill, peak_megabytes
from tests.benchmarks.measure import apart, interleaved, ratios, report, sample_item, spread
from tests.benchmarks.streams import LIVE_SECONDS, serve_live, serve_stored, serving
from tests.streams.crash_scenarios import Workers, with_checkpoints
from tests.support import stream_hosts
from tests.support.servers import ROOT, eventually
from tests.support.stream import Simulator

RELEASE, RELEASE_COMMIT = "0.3.0", "21e8237"
SLOW_CALL = 0.2
STUCK_KEY, STUCK_EVENTS = "wf-0", 5


def serve_keys(count, keys, checkpoints_url):
    """A backlog in which the keys take turns."""
    simulator = Simulator()
    for number in range(count):
        simulator.put(sample_item(f"wf-{number % keys}", FIRST + number))
    with with_checkpoints(simulator, checkpoints_url) as url:
        print(json.dumps(url), flush=True)
        sys.stdin.read()


def time_backlog(count, workers, shortest, longest, checkpoint=None):
    """Seconds from the start until the last call returns. Each run's calls sleep equally long."""
    chance, ends = random.Random(1), []
    sleeps = [chance.uniform(shortest, longest) for _ in range(count)]
    # To warm up, and to have the checkpoint's table made.
    list(dynapoll.follow_table(until=lambda: True, checkpoint=checkpoint and f"{checkpoint}-warm"))

    def handle(event):
        time.sleep(sleeps[event.timestamp - FIRST])
        ends.append(time.monotonic())

    with dynapoll.TablePoller(workers=workers) as poller:
        poller.subscribe(handle)
        start = time.monotonic()
        poller.start_polling("oldest", checkpoint)
        assert poller.finish() is dynapoll.StopReason.FINISHED
    assert len(ends) == count
    return max(ends) - start


def speedup(options):
    count = round(10_000 * options.size)
    with serving(serve_keys, count, 20, None):
        contestants = {n: partial(apart, time_backlog, count, n, 0, 0.005) for n in (1, 16)}
        runs = interleaved(min(options.rounds, 3), contestants)
    report(f"{count:,} events on 20 keys, one worker", f"{spread(runs[1])} s")
    gain = spread(ratios(runs[1], runs[16]), 1)
    report("16 workers", f"{spread(runs[16])} s, {gain} times as fast")


def slow_backlog(options):
    workers = 64
    count = workers * max(round(80 * options.size), 1)  # Or some would be idle at the end.

    def rate(prefix):
        checkpoint = f"{prefix}{uuid.uuid4()}"
        return count / apart(time_backlog, count, workers, SLOW_CALL, SLOW_CALL, checkpoint)

    prefixes = {"a file": "position-", "DynamoDB": "dynamodb://checkpoints/"}
    with serving(serve_keys, count, 1000, os.environ["DYNAPOLL_ENDPOINT_URL"]):
        contestants = {name: partial(rate, prefix) for name, prefix in prefixes.items()}
        runs = interleaved(min(options.rounds, 3), contestants)
    for name, rates in runs.items():
        share = spread([rate / (workers / SLOW_CALL) for rate in rates], 3)
        label = f"{count:,} events, checkpoint in {name}"
        report(label, f"{spread(rates, 0)} a second, {share} of the ideal")


def follow_past_a_failing_key(others):
    """The 99th percentile of the other keys' delay in ms, and the number of failed tries."""
    delays, errors = [], []

    def handle(event):
        time.sleep(SLOW_CALL)
        if event.workflow_id == STUCK_KEY:
            raise ValueError
        delays.append(time.time() * 1e3 - event.timestamp / 1e3)

    with dynapoll.TablePoller(workers=16, retries="forever") as poller:
        poller.subscribe(handle, errors.append)
        poller.start_polling(checkpoint=f"position-{uuid.uuid4()}")
        eventually(lambda: len(delays) >= others and errors, timeout=30 + others / 10)
    return statistics.quantiles(delays, n=100, method="inclusive")[-1], len(errors)


def live(options):
    rate, keys, runs = 50, 100, []
    count = round(rate * LIVE_SECONDS * options.size)
    others = count - len(range(0, count, keys))
    for _ in range(min(options.rounds, 3)):
        with serving(serve_live, 4, 0, keys, rate, count):
            runs.append(apart(follow_past_a_failing_key, others))
    worst, tries = zip(*runs, strict=True)
    interval = dynapoll.Config().interval
    report("write to handled, p99", f"{spread(worst, 0)} ms, at an interval of {interval:g} s")
    report("tries of the key that fails", spread(tries, 0))


def cpu_of(root, *arguments):
    """Run ``empty_handler`` on the copy of dynapoll that is in the folder ``root``."""
    command = [sys.executable, "-P", empty_handler.__file__, json.dumps(arguments)]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(root)})
    imported, cpu = json.loads(output)
    assert Path(imported).parent.samefile(root / "dynapoll"), f"{imported} was imported"
    return cpu


def beside_release(options):
    count, dynalite = round(100_000 * options.size), os.environ["DYNAPOLL_ENDPOINT_URL"]
    roots = {RELEASE: Path("release").absolute(), "now": ROOT}
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT, "dynapoll"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(roots[RELEASE], filter="data")
    fill(count)
    with serving(serve_stored, count, "NEW_AND_OLD_IMAGES") as simulator:
        urls = {"table_callbacks": simulator, "table_loop": simulator}
        for name, url in (urls | {"workflow_callbacks": dynalite}).items():
            contestants = {n: partial(cpu_of, root, name, url, count) for n, root in roots.items()}
            runs = interleaved(min(options.rounds, 5), contestants)
            report(
                name.replace("_", " "),
                f"{spread(runs['now'], 1)} µs an event; {RELEASE}: {spread(runs[RELEASE], 1)}; "
                f"{spread(ratios(runs['now'], runs[RELEASE]))} times",
            )
    with serving(serve_stored, 1, "NEW_AND_OLD_IMAGES") as url:
        contestants = {n: partial(cpu_of, root, "table_loop", url, 1) for n, root in roots.items()}
        for name, values in interleaved(min(options.rounds, 5), contestants).items():
            report(
                f"a table's start and finish, {name}", f"{spread([v / 1e3 for v in values], 0)} ms"
            )


def serve_behind_a_stuck_key(count):
    """Each other key is put and removed, so anything that is kept for each key would add up."""
    simulator = Simulator(view="NEW_IMAGE")
    for number in range(STUCK_EVENTS):
        simulator.put({"workflow_id": STUCK_KEY, "timestamp": number})
    for number in range(count):
        write = simulator.remove if number % 2 else simulator.put
        write({"workflow_id": f"other-{number // 2}", "timestamp": 1})
    with stream_hosts.on_loopback(simulator) as url:
        print(json.dumps(url), flush=True)
        sys.stdin.read()


def follow_past_a_stuck_key(marks):
    """The peak megabytes and the checkpoint's peak bytes, once each mark's events are handled."""
    calls, peaks, checkpoint = itertools.count(1), [], Path(f"position-{uuid.uuid4()}")
    largest = 0

    def handle(event):
        if event.workflow_id == STUCK_KEY:
            raise ValueError
        if next(calls) in marks:
            peaks.append((peak_megabytes(), largest))

    with dynapoll.TablePoller(workers=16, retries="forever", actions="all") as poller:
        poller.subscribe(handle, lambda error: None)
        poller.start_polling("oldest", checkpoint)
        while len(peaks) < len(marks):
            assert poller.wait(0.05) is None
            largest = max(largest, checkpoint.stat().st_size if checkpoint.exists() else 0)
        eventually(lambda: poller.stats.unfinished == STUCK_EVENTS)
    return peaks, checkpoint.stat().st_size


def stuck_key(options):
    marks = [round(count * options.size) for count in (100_000, 1_000_000)]
    with serving(serve_behind_a_stuck_key, marks[-1]):
        # One run gives both figures, and it is too long to repeat.
        peaks, at_rest = apart(follow_past_a_stuck_key, marks)
    for count, (memory, size) in zip(marks, peaks, strict=True):
        report(
            f"peaks after {count:,} events",
            f"{memory:.1f} MB, {memory / peaks[0][0]:.2f} times; checkpoint {size:,} bytes",
        )
    report("checkpoint after the stop", f"{at_rest:,} bytes")


def crashes(options):
    plan = {"writes": 1_000_000, "rollovers": 50, "kills": 10, "freezes": 10}
    plan = {name: max(round(count * options.size), 1) for name, count in plan.items()}
    chosen = ["kill"] * plan["kills"] + ["freeze"] * plan["freezes"]
    random.Random(1).shuffle(chosen)
    workers = Workers(os.environ["DYNAPOLL_ENDPOINT_URL"], "checkpoints", plan["rollovers"])
    damage = workers.run(plan["writes"], chosen).damage()
    blows = f"{plan['kills']} kills, {plan['freezes']} freezes"
    report(f"{plan['writes']:,} writes", f"{workers.closed_shards()} rollovers, {blows}")
    report("calls that raised", f"{workers.raised:,}")
    report("lost; out of order", f"{damage.lost}; {damage.out_of_order}")
    report("repeats", f"{damage.repeats:,}")
