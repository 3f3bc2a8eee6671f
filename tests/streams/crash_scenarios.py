"""Consumers of a table whose shards roll over: a lone follower, and two copies with workers."""

import contextlib
import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

from tests.support import http, stream_hosts
from tests.support.crashes import Scenario
from tests.support.stream import Simulator
from tests.workflows.test_faults import FAULTS

_MOST_SHARDS = 4
_FOLLOWER = """
import logging, os, sys, dynapoll
logging.disable(logging.WARNING)
for event in dynapoll.follow_table(
    300, lambda: os.path.exists("finish"), "oldest", "position",
    endpoint_url=sys.argv[1], interval=0.02, max_backoff=0.02,
):
    os.write(1, b"%d %d\\n" % (os.getpid(), event.data["number"]))
"""
# Each call that raises adds a byte to a file. A closed stdin means finish.
_WORKERS = """
import logging, os, random, sys, time, dynapoll
logging.disable(logging.WARNING)
url, checkpoint, longest_call = sys.argv[1], sys.argv[2], float(sys.argv[3])
raised, errors = open("raised", "ab", buffering=0), []

def handle(event):
    time.sleep(random.uniform(0, longest_call))
    if random.random() < 0.01:
        raised.write(b".")
        raise ValueError
    os.write(1, b"%d %d\\n" % (os.getpid(), event.data["number"]))

with dynapoll.TablePoller(
    endpoint_url=url, table_name="workflow-events", workers=16, retries="forever",
    lease=1, interval=0.02, max_backoff=0.05,
) as poller:
    poller.subscribe(handle, errors.append)
    poller.start_polling("oldest", checkpoint)
    sys.stdin.read()
    reason = poller.finish()
assert reason is dynapoll.StopReason.FINISHED, (reason, errors[-1:])
"""


@contextlib.contextmanager
def with_checkpoints(simulator, url):
    """Serve the simulator, and pass requests for any other table on to ``url``. Gives its URL."""

    def answer(exchange):
        server.requests.clear()
        request = json.loads(exchange.body)
        is_for_stream = "Streams" in exchange.headers["X-Amz-Target"]
        if is_for_stream or request.get("TableName") == simulator.name:
            with stream_hosts.lock:
                status, headers, body = simulator.answer(exchange.operation, exchange.body)
            exchange.reply(status, body, headers)
        else:
            exchange.forward(url)

    with http.serving(answer) as server:
        yield server.url


class _RollingTable(Scenario):
    def write(self, numbers):
        super().write(numbers)
        with stream_hosts.lock:
            self.simulator.settle()

    def roll_over(self):
        self.simulator.settle()
        shards, chance = self.simulator.open_shards, self.chance
        children = chance.randint(1, 2) if len(shards) < _MOST_SHARDS else 1
        parent, late = chance.choice(shards), chance.randint(0, children)
        self.simulator.roll_over(parent, children=children, late=late)

    def closed_shards(self):
        return len(self.simulator.stream.shards) - len(self.simulator.open_shards)


class Follower(_RollingTable):
    """It keeps its checkpoint in a file, and a third of its requests fail. It takes only kills."""

    copies_at_once, window = 1, (0, 1)

    def __init__(self, rollovers, page_size=1000):
        self.rollovers, self.simulator = rollovers, Simulator(shards=2)
        self.simulator.page_size = page_size

    def set_up(self):
        def flaky(exchange):
            if chance.random() < 1 / 3:
                self.counts["failed requests"] += 1
                chance.choice(list(FAULTS.values()))(exchange, url)
            else:
                exchange.forward(url)

        chance = random.Random(1)
        url = self.stack.enter_context(stream_hosts.on_loopback(self.simulator))
        self.proxy = self.stack.enter_context(http.serving(flaky))
        return [sys.executable, "-c", _FOLLOWER, self.proxy.url], {}

    def put(self, number):
        self.simulator.put({"workflow_id": "wf", "timestamp": number % self.keys, "number": number})

    def copy_with(self, pid):
        return self.copies[0]  # On Windows, the child may be a launcher with an id of its own.

    def finish(self, holder):
        Path("finish").touch()
        assert self.reap(holder) == 0
        self.replace()  # This one follows a clean stop, so it must repeat nothing.
        assert self.reap(self.copies[0]) == 0

    def runs(self):
        """What each process handled."""
        groups = itertools.groupby(self.lines, key=lambda line: line[0])
        return [[number for _, number in lines] for _, lines in groups]

    def promised_repeats(self, kills):
        """For each killed process, how much of its last page came again."""
        later, repeats = set(), []
        for run in reversed(self.runs()):
            tail = list(itertools.takewhile(later.__contains__, reversed(run)))
            repeats.insert(0, min(len(tail), self.simulator.page_size))
            later.update(run)
        return repeats[:kills]


class Workers(_RollingTable):
    """One call in a hundred raises. The checkpoint is in ``table``, on the server at ``url``."""

    window = (0.3, 0.7)

    def __init__(self, url, table, rollovers, longest_call=0.001):
        self.url, self.arguments = url, [f"dynamodb://{table}/workers", longest_call]
        self.rollovers, self.simulator = rollovers, Simulator(shards=2, view="NEW_IMAGE")

    def set_up(self):
        front = self.stack.enter_context(with_checkpoints(self.simulator, self.url))
        return [sys.executable, "-c", _WORKERS, front, *self.arguments], {"stdin": subprocess.PIPE}

    def put(self, number):
        key = f"wf-{number % self.keys}"
        self.simulator.put({"workflow_id": key, "timestamp": 1, "number": number})

    def finish(self, holder):
        # A copy refuses to finish while another holds the checkpoint, so only one may be left.
        [standby] = [copy for copy in self.copies if copy is not holder]
        self.kill(standby)
        holder.stdin.close()
        assert self.reap(holder) == 0
        self.raised = Path("raised").stat().st_size
