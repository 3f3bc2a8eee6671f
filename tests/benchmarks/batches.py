"""The rate of batches whose destination is slow, beside that of an empty handler."""

import time
import uuid
from functools import partial

import dynapoll
from tests.benchmarks.backlog import fill
from tests.benchmarks.measure import apart, interleaved, ratios, report, spread
from tests.benchmarks.streams import serve_stored, serving

SIZE, CALL, TARGET = 500, 0.02, 0.8


def rate(source, count, seconds):
    """Events a second, with batches that take ``seconds``, or else with an empty handler.

    It leaves out a workflow's last event, which is held until all the keys have been read again.
    """
    is_table, handled, end = source == "table", 0, None
    timed = count if is_table else count - 1

    def handle_batch(events):
        nonlocal handled, end
        time.sleep(seconds)
        if (handled := handled + len(events)) == timed:
            end = time.monotonic()

    def handle(event):
        nonlocal handled, end
        if (handled := handled + 1) == timed:
            end = time.monotonic()

    # To warm up.
    list(dynapoll.follow_table(until=lambda: True) if is_table else dynapoll.follow("25"))
    with dynapoll.TablePoller() if is_table else dynapoll.DynamoDbPollingService() as poller:
        if seconds:
            poller.subscribe_batch(handle_batch, max_size=SIZE)
        else:
            poller.subscribe(handle)
        start = time.monotonic()
        poller.start_polling("oldest" if is_table else str(count), checkpoint=str(uuid.uuid4()))
        poller.finish() if is_table else poller.wait()
    assert handled == count
    return timed / (end - start)


def compare(source, count, rounds):
    runs = interleaved(rounds, {n: partial(apart, rate, source, count, n) for n in (0, CALL)})
    limits = [min(empty, SIZE / CALL) for empty in runs[0]]
    report(f"a {source}, empty handler", f"{spread(runs[0], 0)} a second")
    report(f"batches of {SIZE} that take {CALL * 1e3:g} ms", f"{spread(runs[CALL], 0)} a second")
    report(f"share of the lower limit (target {TARGET})", spread(ratios(runs[CALL], limits)))


def slow_destination(options):
    count = round(100_000 * options.size)
    fill(25)
    fill(count)
    compare("workflow", count, options.rounds)
    with serving(serve_stored, count, "NEW_IMAGE"):
        compare("table", count, options.rounds)
