"""A table followed through rollovers, a bad network and ``kill -9``, and a count of the damage."""

import contextlib
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import attrs

from tests.support import http, stream_hosts
from tests.support.servers import process
from tests.support.stream import Simulator
from tests.workflows.test_faults import FAULTS

ITEMS = 500
_MOST_SHARDS = 4
_FOLLOWER = """
import logging, sys, dynapoll
logging.disable(logging.WARNING)
url, is_last = sys.argv[1], sys.argv[2] == "last"
for event in dynapoll.follow_table(
    300, lambda: is_last, "oldest", "position", endpoint_url=url, interval=0.02, max_backoff=0.02
):
    print(event.data["number"], flush=True)
"""


@attrs.frozen
class Damage:
    lost: int
    out_of_order: int
    # Repeats of anything but the last page that a killed process delivered
    unpromised_repeats: int
    repeats_by_kill: list[int]
    failed_requests: int
    requests: int


def crash_run(writes, rollovers, kills, page_size=1000):
    """Keeps its checkpoint in the current folder. Write n goes to item n % ITEMS."""
    simulator, chance, faults = Simulator(shards=2), random.Random(1), []
    simulator.page_size = page_size

    def flaky(exchange):
        if chance.random() < 1 / 3:
            faults.append(fault := chance.choice(list(FAULTS)))
            FAULTS[fault](exchange, url)
        else:
            exchange.forward(url)

    def write(numbers):
        for number in numbers:
            with stream_hosts.lock:
                if number % (writes // rollovers) == writes // rollovers // 2:
                    _roll_over(simulator, chance)
                simulator.put({"workflow_id": "wf", "timestamp": number % ITEMS, "number": number})
        with stream_hosts.lock:
            simulator.settle()

    with contextlib.ExitStack() as stack:
        url = stack.enter_context(stream_hosts.on_loopback(simulator))
        proxy = stack.enter_context(http.serving(flaky))
        writer = stack.enter_context(ThreadPoolExecutor(1))
        follower, runs, seen = [sys.executable, "-c", _FOLLOWER, proxy.url], [], set()
        for first, last in itertools.pairwise(writes * n // kills for n in range(kills + 1)):
            with process([*follower, "killed"], stderr=None) as child:
                writing = writer.submit(write, range(first, last))
                runs.append(_read_then_kill(child, seen, chance.randrange(first, last) + 1))
            writing.result()
        for _ in range(2):  # The second follows a clean stop.
            with process([*follower, "last"], stderr=None) as child:
                runs.append(list(map(int, child.stdout)))
                assert child.wait() == 0
    return Damage(*_count(runs, writes, page_size), len(faults), len(proxy.requests))


def _roll_over(simulator, chance):
    simulator.settle()
    shards = simulator.open_shards
    children = chance.randint(1, 2) if len(shards) < _MOST_SHARDS else 1
    simulator.roll_over(chance.choice(shards), children=children, late=chance.randint(0, children))


def _read_then_kill(child, seen, enough):
    run = []
    while len(seen) < enough or not run:
        line = child.stdout.readline()
        assert line, "the follower ended by itself"
        run.append(int(line))
        seen.add(run[-1])
    child.kill()
    run += [int(line) for line in child.stdout if line.endswith("\n")]
    seen.update(run)
    return run


def _count(runs, writes, page_size):
    later, unpromised, repeats = set(), 0, []
    for index, run in reversed(list(enumerate(runs))):
        is_killed = index < len(runs) - 2
        tail = list(itertools.takewhile(later.__contains__, reversed(run)))[:page_size]
        promised = len(tail) if is_killed else 0
        unpromised += len(run) - len(set(run) - later) - promised
        later.update(run)
        if is_killed:
            repeats.insert(0, promised)
    firsts = dict.fromkeys(itertools.chain(*runs))
    return writes - len(later), sum(map(_steps_back, [firsts, *runs])), unpromised, repeats


def _steps_back(numbers):
    count, last = 0, {}
    for number in numbers:
        count += number < last.get(number % ITEMS, 0)
        last[number % ITEMS] = number
    return count
