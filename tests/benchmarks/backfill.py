"""A backfill's speed and memory, against ``TemplateTable`` in a process of its own."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import boto3

import dynapoll
from tests.benchmarks.backlog import peak_megabytes
from tests.benchmarks.measure import apart, interleaved, ratios, report, spread
from tests.benchmarks.streams import serving
from tests.benchmarks.template_table import TemplateTable
from tests.support import stream_hosts
from tests.support.stream import HOUR

ATTRIBUTES = 13
UNLIMITED = {"scan_rate": 1e9}
AS_ON_AWS = {"stream_delay": 2}
ITEMS_AFTER_GAP = 1000


def serve(count, latency):
    with stream_hosts.on_loopback(TemplateTable(count), partial(time.sleep, latency)) as url:
        print(json.dumps(url), flush=True)
        sys.stdin.read()


def scan(table, **request):
    """Returns how many attributes it read."""
    attributes = 0
    while True:
        page = table.scan(ConsistentRead=True, **request)
        attributes += sum(map(len, page["Items"]))
        if "LastEvaluatedKey" not in page:
            return attributes
        request["ExclusiveStartKey"] = page["LastEvaluatedKey"]


def read_with_boto3(threads):
    # A resource isn't safe to share between threads.
    tables = [boto3.resource("dynamodb").Table("workflow-events") for _ in range(threads)]
    if threads == 1:
        return scan(tables[0])
    with ThreadPoolExecutor(threads) as pool:
        parts = [
            pool.submit(scan, table, Segment=number, TotalSegments=threads)
            for number, table in enumerate(tables)
        ]
    return sum(part.result() for part in parts)


def read_with_dynapoll(settings):
    Path("position").unlink(missing_ok=True)
    events = dynapoll.follow_table(
        until=lambda: True, checkpoint="position", backfill=True, **settings
    )
    return sum(len(event.data) for event in events)


def read_table(count, threads=0, settings=None):
    """Items a second from the call to the end, microseconds of CPU an item, and peak megabytes."""
    start, cpu = time.monotonic(), time.process_time()
    attributes = read_with_boto3(threads) if threads else read_with_dynapoll(settings)
    assert attributes == count * ATTRIBUTES
    seconds, cpu = time.monotonic() - start, time.process_time() - cpu
    return count / seconds, cpu / count * 1e6, peak_megabytes()


def rate(options):
    count = round(500_000 * options.size)

    def read(latency, items, *arguments):
        with serving(serve, items, latency):
            return apart(read_table, items, *arguments)

    for latency in 0.1, 0:
        # boto3 has no fixed waits, so a tenth of the table gives its rate.
        contestants = {
            "boto3": partial(read, latency, count // 10, 1),
            "boto3, 16 threads": partial(read, latency, count // 10, 16),
            "dynapoll": partial(read, latency, count, 0, UNLIMITED | AS_ON_AWS),
        }
        runs = interleaved(min(options.rounds, 3), contestants)
        print(f"  {count:,} items, with {latency * 1000:g} ms added to each reply")
        for name, results in runs.items():
            rates, cpu, peaks = zip(*results, strict=True)
            times = spread(ratios(rates, [result[0] for result in runs["boto3"]]))
            report(
                name,
                f"{spread(rates, 0)} a second, {times} times boto3; "
                f"{spread(cpu, 1)} µs an item; {spread(peaks, 0)} MB",
            )


def _report_peaks(noun, runs):
    for count, peaks in runs.items():
        times = spread(ratios(peaks, runs[min(runs)]))
        report(f"{count:,} {noun}", f"{spread(peaks, 0)} MB, {times} times")


def memory(options):
    def peak(count):
        with serving(serve, count, 0.1):
            return apart(read_table, count, 0, UNLIMITED | AS_ON_AWS)[-1]

    counts = (round(count * options.size) for count in (200_000, 2_000_000))
    _report_peaks(
        "items", interleaved(min(options.rounds, 3), {n: partial(peak, n) for n in counts})
    )


def serve_gap(writes):
    """Saves a checkpoint, then replaces the stream with one whose backlog is an hour old."""
    table = TemplateTable(ITEMS_AFTER_GAP)
    with stream_hosts.on_loopback(table) as url:
        Path("position").unlink(missing_ok=True)
        list(dynapoll.follow_table(until=lambda: True, checkpoint="position", endpoint_url=url))
        table.skew += HOUR
        table.turn_on()
        table.add_removals(writes)
        table.skew += HOUR
        print(json.dumps(url), flush=True)
        sys.stdin.read()


def heal(writes):
    """The peak megabytes."""
    events = dynapoll.follow_table(until=lambda: True, checkpoint="position", on_gap="backfill")
    assert sum(1 for _ in events) == writes + ITEMS_AFTER_GAP
    return peak_megabytes()


def healing(options):
    def peak(writes):
        with serving(serve_gap, writes):
            return apart(heal, writes)

    counts = (round(count * options.size) for count in (60_000, 600_000))
    _report_peaks(
        "writes", interleaved(min(options.rounds, 3), {n: partial(peak, n) for n in counts})
    )
