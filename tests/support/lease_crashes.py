"""Three copies follow a workflow through a bad network and signals, and the damage is counted."""

import contextlib
import json
import os
import random
import signal
import sys
import threading
from collections import Counter
from pathlib import Path

import attrs

from tests.support import http
from tests.support.servers import eventually, process
from tests.support.sources import Sources
from tests.workflows.test_faults import FAULTS

LEASE = 1
BLOWS = [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM]
_FOLLOWER = f"""
import logging, os, signal, sys, time, dynapoll
logging.disable(logging.ERROR)
events = dynapoll.follow(
    "wf", checkpoint="dynamodb://" + sys.argv[2] + "/mirror", endpoint_url=sys.argv[1],
    table_name="workflow-events", lease={LEASE}, interval=0.02, max_backoff=0.02,
)
signal.signal(signal.SIGTERM, lambda *_: events.stop())
log = os.open("delivered", os.O_WRONLY | os.O_APPEND)
for event in events:
    os.write(log, b"%d %d\\n" % (os.getpid(), event.timestamp))
    time.sleep(0.0005)
"""


@attrs.frozen
class Damage:
    lost: int
    # The length of each stretch of events that came again.
    repeats: list[int]
    blows: Counter
    tenures: int
    saves_by_former_holders: int
    refused_saves: int
    failed_requests: int
    requests: int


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


def crash_run(url, table, events, blows, page_size):
    """Keeps a log in the current folder. Each blow hits the holder, in the middle of a backlog."""
    network, chance, log = _Network(url), random.Random(2), Path("delivered")
    network.page_size = page_size
    log.touch()
    plan = chance.sample(BLOWS * (blows // len(BLOWS)), blows)

    def delivered():
        return [tuple(map(int, line.split())) for line in log.read_text().split("\n")[:-1]]

    def wait_for(key):
        """Gives the process that delivered last."""

        def last():
            with log.open("rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 64, 0))
                words = file.read().split()[-2:]
            return words and int(words[1]) >= key and copies.get(int(words[0]))

        return eventually(last, timeout=60)

    def add_copy():
        command = [sys.executable, "-c", _FOLLOWER, proxy.url, table]
        child = stack.enter_context(process(command, stderr=None))
        copies[child.pid] = child

    with contextlib.ExitStack() as stack:
        proxy, copies = stack.enter_context(http.serving(network.answer)), {}
        for _ in range(3):
            add_copy()
        share = events // (blows + 1)
        for number, blow in enumerate(plan):
            network.put(*range(number * share, (number + 1) * share))
            victim = wait_for(number * share + chance.randrange(share // 2))
            tenures = len(network.holders)
            victim.send_signal(blow)
            if blow == signal.SIGSTOP:
                eventually(lambda tenures=tenures: len(network.holders) > tenures, timeout=60)
                victim.send_signal(signal.SIGCONT)
            else:
                assert victim.wait(30) == (0 if blow == signal.SIGTERM else -blow)
                del copies[victim.pid]
                add_copy()
        network.put(*range(blows * share, events))
        wait_for(events - 1)
        assert all(child.poll() is None for child in copies.values()), "a copy ended by itself"

    seen, repeats, was_repeat = set(), [], False
    for _, key in delivered():
        if is_repeat := key in seen:
            repeats.append(repeats.pop() + 1 if was_repeat else 1)
        was_repeat = is_repeat
        seen.add(key)
    counts = network.counts
    return Damage(
        events - len(seen),
        repeats,
        Counter(blow.name for blow in plan),
        len(network.holders),
        *(counts[name] for name in ("unfenced", "refused", "failed", "requests")),
    )
