"""Peak memory while a handler is stuck, for items that are far larger once they are decoded."""

import json
import sys
import threading

import boto3

import dynapoll
from dynapoll.dynamodb.codec import encode_item
from tests.benchmarks import readers
from tests.benchmarks.backlog import FIRST, peak_megabytes
from tests.benchmarks.measure import apart, report
from tests.benchmarks.streams import serving
from tests.support import stream_hosts
from tests.support.stream import Simulator

TARGET = 250
SHAPES = {
    "embeddings": [round(number / 1537 - 0.5, 8) for number in range(1536)],
    "sets": set(range(1000, 4000)),
}
# Reading is taken to have paused when no event has come for this many seconds.
SETTLED = 1.5


def serve_wide(shape, shards, count):
    simulator, wide = Simulator(shards=shards, view="NEW_IMAGE"), encode_item({"v": SHAPES[shape]})
    for number in range(count):
        simulator.put_encoded(encode_item({"workflow_id": f"wf-{number}", "timestamp": 1}) | wide)
    with stream_hosts.on_loopback(simulator) as url:
        print(json.dumps(url), flush=True)
        sys.stdin.read()


def fill_wide(shape, count):
    client, wide = boto3.client("dynamodb"), encode_item({"v": SHAPES[shape]})
    for number in range(count):
        keys = encode_item({"workflow_id": shape, "timestamp": FIRST + number})
        client.put_item(TableName=readers.TABLE, Item=keys | wide)


def while_stuck(workflow, subscribe):
    """The peak megabytes once reading has paused, and how many events it had read."""
    is_over = threading.Event()
    poller = dynapoll.DynamoDbPollingService() if workflow else dynapoll.TablePoller(workers=16)
    with poller:
        getattr(poller, subscribe)(lambda _: is_over.wait() and None)
        poller.start_polling(workflow or "oldest")
        before = None
        while (now := (peak_megabytes(), poller.stats.unfinished)) != before or not now[1]:
            before = now
            assert poller.wait(SETTLED) is None
        poller.stop_polling(timeout=0)
        is_over.set()
    return now


def peaks(options):
    count = round(4000 * options.size)

    def measure(label, *arguments):
        peak, held = apart(while_stuck, *arguments)
        report(label, f"{peak:.0f} MB (target {TARGET}), with {held:,} events unfinished")

    for shape in SHAPES:
        fill_wide(shape, count // 4)
        measure(f"{shape}, a workflow, subscribe_batch", shape, "subscribe_batch")
    for shape in SHAPES:
        for shards in (1, 16):
            with serving(serve_wide, shape, shards, count):
                for subscribe in ("subscribe", "subscribe_batch"):
                    measure(f"{shape}, {shards} shards, {subscribe}", None, subscribe)
