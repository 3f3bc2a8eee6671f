"""Three copies follow a workflow, and reach their checkpoint through a bad network."""

import bisect
import json
import random
import sys
import threading
from collections import Counter

from tests.support import http
from tests.support.crashes import Scenario
from tests.support.sources import Sources
from tests.workflows.test_faults import FAULTS

BLOWS = ["kill", "freeze", "terminate"]
_FOLLOWER = """
import logging, os, signal, sys, time, dynapoll
logging.disable(logging.ERROR)
events = dynapoll.follow(
    "wf", checkpoint="dynamodb://" + sys.argv[2] + "/mirror", endpoint_url=sys.argv[1],
    table_name="workflow-events", lease=1, interval=0.02, max_backoff=0.02,
)
signal.signal(signal.SIGTERM, lambda *_: events.stop())
for event in events:
    os.write(1, b"%d %d\\n" % (os.getpid(), event.timestamp))
    time.sleep(0.0005)
"""


class _Network(Sources):
    """Fails a tenth of the checkpoint's requests, and notes who holds it and who saves."""

    def __init__(self, url):
        super().__init__()
        self.url, self.chance, self.lock = url, random.Random(1), threading.Lock()
        self.holders, self.counts = [], Counter()

    def pass_on(self, exchange):
        self.counts["requests"] += 1
        if self.chance.random() < 0.1:
            self.counts["failed"] += 1
            exchange.fetch = lambda url, fetch=exchange.fetch: self._noted(exchange, fetch)
            self.chance.choice(list(FAULTS.values()))(exchange, self.url)
        else:
            exchange.reply(*self._noted(exchange, exchange.fetch))

    def _noted(self, exchange, fetch):
        values = json.loads(exchange.body).get("ExpressionAttributeValues", {})
        with self.lock:
            reply = fetch(self.url)
            if ":holder" in values and reply[0] == 200:
                if values[":holder"]["S"] not in self.holders[-1:]:
                    self.holders.append(values[":holder"]["S"])
            elif ":saves" in values and values[":me"]["S"] != self.holders[-1]:
                self.counts["unfenced" if reply[0] == 200 else "refused"] += 1
        return reply


class Followers(Scenario):
    copies_at_once, keys = 3, 1

    def __init__(self, url, table, page_size):
        self.network, self.table = _Network(url), table
        self.network.page_size = page_size

    def set_up(self):
        proxy = self.stack.enter_context(http.serving(self.network.answer))
        return [sys.executable, "-c", _FOLLOWER, proxy.url, self.table], {}

    def write(self, numbers):
        self.network.put(*numbers)

    def finish(self, holder):
        self.await_holder(self.writes - 1)

    def repeats_by_share(self):
        repeats = Counter(self.handled()) - Counter(range(self.writes))
        return list(Counter(bisect.bisect(self.bounds, n) for n in repeats.elements()).values())
