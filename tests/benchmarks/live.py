"""Workflows that are being written: delay, losses and read units."""

import contextlib
import logging
import logging.handlers
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dynapoll
from dynapoll.dynamodb.codec import encode_item
from tests.benchmarks import readers
from tests.benchmarks.measure import report, sample_item, spread, started

SKEWS_MS = (0, 27, 53, 80)


def write(workflow_ids, rate, seconds, skews_ms):
    """One thread for each skew, at ``rate`` events a second in all. Returns how many it wrote."""
    import boto3

    client, end = boto3.client("dynamodb"), time.monotonic() + seconds

    def writer(number):
        chance, due, written = random.Random(number), time.monotonic(), 0
        while (due := due + chance.expovariate(rate / len(skews_ms))) < end:
            time.sleep(max(due - time.monotonic(), 0))
            # Microseconds, and a residue for each writer, so that no event overwrites another.
            stamp = (time.time_ns() // 1000 + skews_ms[number] * 1000) // 4 * 4 + number
            item = sample_item(chance.choice(workflow_ids), stamp)
            client.put_item(TableName=readers.TABLE, Item=encode_item(item))
            written += 1
        return written

    with ThreadPoolExecutor(len(skews_ms)) as pool:
        return sum(pool.map(writer, range(len(skews_ms))))


def delays(workflows, rate, seconds):
    """Milliseconds from the stamp to the callback, and the number of events lost."""
    ids, found = [f"{time.time_ns()}-{number}" for number in range(workflows)], []
    with contextlib.ExitStack() as stack:
        services = [stack.enter_context(dynapoll.DynamoDbPollingService()) for _ in ids]
        for service, workflow_id in zip(services, ids, strict=True):
            service.subscribe(lambda event: found.append(time.time() * 1e3 - event.timestamp / 1e3))
            service.start_polling(workflow_id)
        written = stack.enter_context(started(write, ids, rate, seconds, [0]))()
        time.sleep(2)
        return found, written - len(found)


def latency(options):
    logging.getLogger().addHandler(warnings := logging.handlers.BufferingHandler(10**6))
    for workflows, rate in ((1, 25), (100, 100)):
        runs = [delays(workflows, rate, 20) for _ in range(min(options.rounds, 3))]
        worst = [statistics.quantiles(found, n=100)[-1] for found, _ in runs]
        counts = f"{sum(lost for _, lost in runs)} lost, {len(warnings.buffer)} warnings"
        report(
            f"{workflows} workflow(s), {rate} events a second",
            f"p99 {spread(worst, 0)} ms; {counts}",
        )


def bare(workflow_id, done):
    table, last, seen, units = readers.boto3_table(), 0, 0, 0
    while True:
        final = done.wait(0.5)
        for page in readers.bare_cursor(table, workflow_id, last, ReturnConsumedCapacity="TOTAL"):
            units += max(page["ConsumedCapacity"]["CapacityUnits"], 1)
            seen += len(page["Items"])
            last = page["Items"][-1]["timestamp"] if page["Items"] else last
        if final:
            return seen, units


def ours(workflow_id, done):
    import boto3

    session, units = boto3.Session(), []
    events = session.events
    events.register(
        "provide-client-params", lambda params, **_: params.update(ReturnConsumedCapacity="TOTAL")
    )
    events.register(
        "after-call", lambda parsed, **_: units.append(parsed["ConsumedCapacity"]["CapacityUnits"])
    )
    keys = [event.key for event in dynapoll.follow(workflow_id, until=done.is_set, session=session)]
    assert len(keys) == len(set(keys))
    # DynamoDB bills an empty query up to one unit, where dynalite reports none.
    return len(keys), sum(spent or 1 for spent in units)


def skew(options):
    rates, done = (1, 5, 25, 100), threading.Event()
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2 * len(rates)) as pool:
        writers = [stack.enter_context(started(write, [str(r)], r, 120, SKEWS_MS)) for r in rates]
        pairs = [[pool.submit(reader, str(r), done) for reader in (bare, ours)] for r in rates]
        try:
            totals = [written() for written in writers]
        finally:
            done.set()
        for rate, written, pair in zip(rates, totals, pairs, strict=True):
            (bare_seen, bare_units), (seen, units) = (future.result() for future in pair)
            report(
                f"{rate} a second, {written:,} events",
                f"lost: bare cursor {written - bare_seen}, dynapoll {written - seen}; "
                f"units: {bare_units:,.0f} and {units:,.0f}, {units / bare_units:.2f} times",
            )
