import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.memory import MemoryStore


class Weak:
    def __init__(self):
        self.cycle = self  # So that only the collector frees it, on whichever thread.

    def receive(self, sender, event):
        pass


@pytest.mark.parametrize("seed", range(4))
def test_any_call_from_any_thread(memory, make_service, clock, stack, seed):
    """No deadlock, no overlap of callbacks, no event after its stop, and one on_stop a run."""
    stack.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(1e-5)
    memory.page_size = 5
    for workflow in "ab":
        memory.put(*range(400), workflow=workflow)
    threads = []
    # The clock is told of each run's thread, which gives a count of runs to check against.
    counting = type("Counting", (), {"now": staticmethod(clock.now)})()
    counting.watch = lambda waker: threads.append(waker.thread)
    counting.sleep = lambda waker, until, patience: waker.sleep(0.001)
    service = make_service(clock=counting)
    stores, history, faults = {"a": MemoryStore(), "b": MemoryStore()}, [], []
    alone, inner_chance = threading.Lock(), random.Random(seed)

    def meddle(chance):
        workflow = chance.choice("ab")
        chance.choice(
            [
                lambda: service.start_polling(workflow, checkpoint=stores[workflow]),
                lambda: service.stop_polling(chance.choice([0, 10])),
                lambda: service.finish(0),
                lambda: service.subscribe(id).dispose(),
                lambda: service.on_event.connect(Weak().receive, service),
                lambda: gc.collect(0),
                lambda: threading.Event().wait(0.01),
            ]
        )()

    def record(entry):
        if not alone.acquire(blocking=False):
            faults.append("two callbacks at once")
            return
        try:
            history.append((entry, threading.current_thread()))
            if inner_chance.random() < 0.2:
                meddle(inner_chance)
        except BaseException as error:
            faults.append(error)
        finally:
            alone.release()

    service.subscribe(
        lambda event: record(event.key), faults.append, on_stop=lambda _: record(None)
    )

    def hammer(number):
        chance = random.Random(seed * 100 + number)
        for _ in range(200):
            meddle(chance)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(hammer, range(4), timeout=60))
    inner_chance.random = lambda: 1
    for workflow in "ab":
        while not service.stop_polling(10) or service.is_polling():
            pass
        service.start_polling(workflow, checkpoint=stores[workflow])
        assert service.finish(30)

    assert faults == []
    stops = 0
    for key, thread in history:
        stops += key is None
        assert key is None or thread is threads[stops], "an event came outside its run"
    assert stops == len(threads) > 20
    delivered = [key for key, _ in history if key]
    assert sorted(delivered) == sorted(f"{w}:{n}" for w in "ab" for n in range(400))
