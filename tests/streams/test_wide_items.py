"""The memory that unfinished events take, when items are far larger decoded than on the wire."""

import contextlib
import sys
import threading

import pytest

import dynapoll
from dynapoll.dynamodb.codec import encode_item
from dynapoll.streams import records
from tests.support import stream_hosts
from tests.support.memory import Gate
from tests.support.servers import eventually
from tests.support.stream import Simulator

SHAPES = {"embedding": [n / 2048 + 0.0001 for n in range(1536)], "set": set(range(1000, 4000))}


def serve(value, count, shards=1):
    server = stream_hosts.hook(Simulator(shards=shards, view="NEW_IMAGE"))
    wide = encode_item({"v": value})
    for number in range(count):
        server.put_encoded(encode_item({"workflow_id": f"wf-{number}", "timestamp": 1}) | wide)


@pytest.mark.parametrize(
    ("shape", "subscribe"), [("embedding", "subscribe_batch"), ("set", "subscribe")]
)
def test_a_stuck_handler_leaves_no_more_than_64_mb_and_a_page_unfinished(stack, shape, subscribe):
    serve(SHAPES[shape], 500)
    poller, gate, given = stack.enter_context(dynapoll.TablePoller(workers=16)), Gate(), []
    stack.callback(gate.open)
    getattr(poller, subscribe)(lambda events: given.append(events) or gate.block())
    poller.start_polling("oldest")
    eventually(lambda: given)
    value = (given[0] if subscribe == "subscribe" else given[0][0]).data["v"]
    megabytes = (sys.getsizeof(value) + sum(map(sys.getsizeof, value))) / 2**20
    eventually(lambda: poller.stats.unfinished * megabytes > 25)
    before = None
    while before != (before := poller.stats.unfinished):
        assert poller.finish(1) is None
    assert poller.stats.unfinished * megabytes < 64 + 12


def test_the_pages_of_different_shards_are_decoded_in_turn(monkeypatch):
    serve(1, 20, shards=2)
    parse, pair, met = records.parse_batch, threading.Barrier(2), []

    def parse_beside_another(body):
        with contextlib.suppress(threading.BrokenBarrierError):
            met.append(pair.wait(0.3))
        return parse(body)

    monkeypatch.setattr(records, "parse_batch", parse_beside_another)
    assert (len(list(dynapoll.follow_table(30, lambda: True, "oldest"))), met) == (20, [])
