"""Several threads calling a table's callbacks."""

import os
import subprocess
import sys
import threading

import pytest

import dynapoll
from dynapoll import StopReason
from tests.streams.conftest import read
from tests.support import stream_hosts
from tests.support.memory import Gate, MemoryStore
from tests.support.servers import ROOT, eventually
from tests.support.stream import DAY, Simulator


@pytest.fixture
def server():
    return stream_hosts.hook(Simulator())


@pytest.fixture
def put(server):
    def put(*keys, **fields):
        """Each key is a letter for the partition, and then a number for the item."""
        with stream_hosts.lock:
            for key in keys:
                server.put({"workflow_id": key[0], "timestamp": int(key[1:]), **fields})

    return put


def name(event):
    return f"{event.workflow_id}{event.timestamp}"


def names(**options):
    return sorted(map(name, read(**options)))


class Handler:
    """It notes each event when it has finished with it, and first waits at any gate for it."""

    def __init__(self, *held):
        self.gates, self.done = {key: Gate() for key in held}, []

    def __call__(self, event):
        if gate := self.gates.get(name(event)):
            gate.block()
        self.done.append(name(event))

    def wait_for(self, *keys):
        eventually(lambda: set(keys) <= set(self.done))

    def open(self):
        for gate in self.gates.values():
            gate.open()


@pytest.fixture
def start(server, stack, store):
    def start(handler, on_error=None, backfill=False, **settings):
        settings = {"workers": 4, "interval": 0.01} | settings
        poller = stack.enter_context(dynapoll.TablePoller(**settings))
        stack.callback(getattr(handler, "open", int))
        poller.subscribe(handler, on_error)
        poller.start_polling(None, store, backfill)
        return poller

    return start


def test_a_slow_key_keeps_its_order_and_holds_up_no_other(start, put):
    put("a1", "a2", "b1")
    poller = start(handler := Handler("a1"), workers=2)
    handler.wait_for("b1")
    put("a3", "b2", "c1")
    handler.wait_for("b2", "c1")
    assert poller.finish(0.2) is None
    handler.open()
    assert (poller.wait(10), handler.done[3:]) == (StopReason.FINISHED, ["a1", "a2", "a3"])


def test_there_are_as_many_calls_at_once_as_workers_and_no_more(start, put):
    put(*(f"{letter}1" for letter in "abcdef"))
    meeting, threads = threading.Barrier(3), set()

    def meet(event):
        threads.add(threading.current_thread())
        meeting.wait(10)

    poller = start(meet, workers=3, on_failure="stop")
    assert (poller.finish(20), len(threads)) == (StopReason.FINISHED, 3)


def test_a_key_that_waits_to_retry_needs_no_worker_and_a_stop_leaves_it_undelivered(
    start, put, store
):
    put("a1", "a2", "b1", "c1", "d1")
    done, errors = [], []

    def handle(event):
        assert event.workflow_id == "d"
        done.append(name(event))

    def on_error(error):
        errors.append(threading.current_thread().name)

    poller = start(handle, on_error, workers=2, retries="forever")
    eventually(lambda: done and len(errors) >= 3)
    assert poller.stop_polling()
    assert set(errors) == {"dynapoll-workflow-events"}
    assert (names(checkpoint=store), names(checkpoint=store)) == (["a1", "a2", "b1", "c1"], [])


def test_a_stop_starts_no_further_call_and_saves_those_that_were_running(start, put, store):
    put("a1", "a2", "b1")
    poller = start(handler := Handler("a1"))
    handler.gates["a1"].wait_until_reached()
    handler.wait_for("b1")
    assert not poller.stop_polling(0.05)
    handler.open()
    assert (poller.stop_polling(10), handler.done) == (True, ["b1", "a1"])
    assert names(checkpoint=store) == ["a2"]


@pytest.mark.parametrize("is_stopping", [False, True])
def test_what_has_finished_is_saved_while_another_call_hangs(start, put, store, is_stopping):
    put("a1", "b1", "c1")
    poller = start(handler := Handler("a1", "b1"))
    handler.wait_for("c1")
    handler.gates["b1"].wait_until_reached()
    if is_stopping:
        poller.stop_polling(0)
    handler.gates["b1"].open()

    def after_a_crash():
        (copy := MemoryStore()).save(store.load())
        return names(checkpoint=copy, since="oldest")

    eventually(lambda: after_a_crash() == ["a1"])


def test_a_shards_children_wait_for_all_of_its_events(server, start, put, clock):
    put("a1", "b1")
    server.roll_over()
    put("c1")
    poller = start(handler := Handler("a1"), clock=clock)  # Only a call's end can wake it.
    handler.wait_for("b1")
    assert (poller.finish(0.3), handler.done) == (None, ["b1"])
    handler.open()
    assert (poller.wait(10), handler.done) == (StopReason.FINISHED, ["b1", "a1", "c1"])


@pytest.mark.parametrize(
    ("count", "fields", "most"),
    [(13_000, {}, 11_000), (220, {"text": "x" * 390_000}, 175)],
    ids=["events", "bytes"],
)
def test_reading_goes_only_so_far_past_a_stuck_key(start, put, count, fields, most):
    put(*(f"a{number}" for number in range(count)), **fields)
    poller = start(handler := Handler("a0"))
    eventually(lambda: poller.stats.unfinished > 0.9 * most)
    assert (poller.finish(0.3), poller.stats.unfinished <= most) == (None, True)
    handler.open()
    assert (poller.wait(60), len(handler.done)) == (StopReason.FINISHED, count)


def test_a_backfill_that_finished_items_out_of_order_repeats_none(server, start, put, store):
    server.skew = -60
    put(*(keys := [f"{letter}1" for letter in "abcdefgh"]))
    server.skew, server.scan_size = 0, 5
    first, *rest = map(name, read(backfill=True))
    done = []

    def handle(event):
        assert name(event) != first
        done.append(name(event))

    poller = start(handle, id, backfill=True, retries="forever")
    eventually(lambda: len(done) == 4)
    assert (poller.stop_polling(), sorted(done)) == (True, sorted(rest[:4]))
    server.scan_size = 2
    assert sorted(done + names(checkpoint=store)) == keys


def test_a_scan_does_not_bring_back_an_item_whose_removal_is_unfinished(server, start, put):
    server.skew = -60
    put("a1", "b1")
    server.skew, answer, actions = 0, server.answer, []

    def remove_after_the_scan(operation, body):
        reply = answer(operation, body)
        if operation == "Scan" and b'"a"' in reply[2]:
            server.remove({"workflow_id": "a", "timestamp": 1})
        return reply

    def handle(event):
        actions.append((name(event), event.action))
        if event.action == "remove":
            eventually(lambda: ("b1", "backfill") in actions)

    server.answer = remove_after_the_scan
    assert start(handle, backfill=True, actions="all").finish(20) is StopReason.FINISHED
    assert sorted(actions) == [("a1", "remove"), ("b1", "backfill")]


@pytest.mark.parametrize("call", ["stop_polling", "finish", "dispose", "restart"])
def test_a_worker_may_call_its_own_poller(server, stack, put, call):
    poller, answers = stack.enter_context(dynapoll.TablePoller(workers=2, interval=0.01)), []

    def handle(event):
        with pytest.raises(RuntimeError):
            poller.wait()
        if call == "restart":
            poller.stop_polling(None), poller.start_polling()
        else:
            getattr(poller, call)(*[None] * (call != "dispose"))
        answers.append(name(event))

    put("a1")
    poller.subscribe(handle)
    poller.start_polling()
    eventually(lambda: answers)
    assert (poller.finish(10) is not None, answers, poller.stats.errors) == (True, ["a1"], 0)


def test_a_failure_that_stops_the_run_lets_the_other_calls_finish(start, put, store):
    put("a1", "b1", "b2")
    handler = Handler("b1")

    def handle(event):
        if name(event) == "a1":
            handler.gates["b1"].wait_until_reached()
            raise ValueError
        handler(event)

    poller = start(handle, lambda error: handler.open(), on_failure="stop")
    assert (poller.wait(10), handler.done) == (StopReason.RECEIVER_ERROR, ["b1"])
    assert names(checkpoint=store) == ["a1", "b2"]


def test_a_save_that_fails_ends_the_run_only_once_the_calls_have_returned(start, put, store):
    put("a1")
    poller = start(handler := Handler("a1"), id)
    handler.gates["a1"].wait_until_reached()
    store.save = lambda text: 1 / 0
    put("b1")
    eventually(lambda: not poller.is_polling())
    assert poller.wait(0.1) is None
    handler.open()
    assert poller.wait(10) is StopReason.SOURCE_ERROR


def test_a_run_is_not_idle_while_a_call_is_running(start, put):
    put("a1")
    poller = start(handler := Handler("a1"), idle_timeout=0.05)
    assert poller.wait(0.3) is None
    put("b1")
    handler.wait_for("b1")
    handler.open()
    assert poller.wait(10) is StopReason.IDLE


def test_a_second_finish_gets_a_read_of_its_own_while_the_first_waits_for_a_call(
    server, start, put
):
    put("a1")
    poller = start(handler := Handler("a1"))
    handler.gates["a1"].wait_until_reached()
    assert poller.finish(0.5) is None
    put("b1")
    poller.finish(0)
    handler.wait_for("b1")


def test_a_call_that_was_handed_out_just_before_a_stop_is_not_made(start, put, store, monkeypatch):
    begin, pollers = threading.Thread.start, []

    def stop_first(thread):
        if thread.name.endswith("-worker"):
            pollers[0].stop_polling(0)
        begin(thread)

    pollers.append(start(handler := Handler()))
    monkeypatch.setattr(threading.Thread, "start", stop_first)
    put("a1")
    assert (pollers[0].wait(10), handler.done) == (StopReason.STOPPED, [])
    assert names(checkpoint=store) == ["a1"]


def test_a_poller_that_is_started_again_without_a_checkpoint_repeats_and_loses_nothing(
    server, stack, put
):
    put("a1", "b1")
    poller, done = stack.enter_context(dynapoll.TablePoller(workers=2, retries="forever")), []
    first = poller.subscribe(lambda e: done.append(name(e)) if name(e) == "b1" else 1 / 0, id)
    poller.start_polling()
    eventually(lambda: done)
    poller.stop_polling(), first.dispose()
    poller.subscribe(lambda event: done.append(name(event)))
    poller.start_polling()
    assert (poller.finish(10), done) == (StopReason.FINISHED, ["b1", "a1"])


def test_a_slow_store_leaves_time_for_the_workers(server, stack, put, clock):
    put(*(f"a{number}" for number in range(50)))
    store = MemoryStore()
    store.save = lambda text: (store.saves.append(text), clock.advance(0.6))
    poller = stack.enter_context(dynapoll.TablePoller(clock=clock, workers=2))
    poller.subscribe(handler := Handler())
    poller.start_polling(checkpoint=store)
    handler.wait_for("a49")
    assert len(store.saves) < 5


def test_a_retry_that_is_asked_for_during_a_try_that_fails_is_still_made(start, put):
    put("a1")
    gate, tries = Gate(), []

    def handle(event):
        tries.append(name(event))
        if len(tries) == 2:
            gate.block()
        assert len(tries) > 2

    poller = start(handle, id, on_failure="park")
    eventually(lambda: poller.stats.parked)
    poller.retry_parked()
    gate.wait_until_reached()
    polls = poller.stats.polls
    poller.retry_parked()
    eventually(lambda: poller.stats.polls > polls + 2)
    gate.open()
    eventually(lambda: not poller.stats.parked)
    assert (poller.finish(10), len(tries)) == (StopReason.FINISHED, 3)


def test_an_event_that_comes_during_its_items_retry_follows_it(start, put):
    put("a1")
    handler, is_fixed = Handler("a2"), []
    poller = start(lambda e: handler(e) if is_fixed else 1 / 0, id, on_failure="park")
    eventually(lambda: poller.stats.parked)
    is_fixed.append(True)
    put("a2"), put("a1", again=True)
    handler.gates["a2"].wait_until_reached()
    eventually(lambda: poller.stats.unfinished == 2)
    poller.retry_parked()
    eventually(lambda: poller.stats.unfinished == 3)
    handler.open()
    assert (poller.finish(10), handler.done) == (StopReason.FINISHED, ["a2", "a1", "a1"])


@pytest.mark.parametrize("on_gap", ["stop", "skip"])
def test_events_that_were_read_before_a_gap_are_still_handled(server, start, put, on_gap):
    put("a1", "a2")
    poller = start(handler := Handler("a1"), (errors := []).append, on_gap=on_gap)
    handler.gates["a1"].wait_until_reached()
    with stream_hosts.lock:
        server.skew += 2 * DAY
    eventually(lambda: errors)
    poller.finish(0)
    handler.open()
    reason = StopReason.SOURCE_ERROR if on_gap == "stop" else StopReason.FINISHED
    assert (poller.wait(10), handler.done) == (reason, ["a1", "a2"])


def test_the_next_stream_waits_for_the_events_of_one_that_has_vanished(server, start, put):
    put("a1", "a2")
    poller = start(handler := Handler("a1"), (errors := []).append, on_gap="skip")
    handler.gates["a1"].wait_until_reached()
    with stream_hosts.lock:
        server.turn_on()
        server.retention, described = 0, server.calls["DescribeTable"]
    eventually(lambda: server.calls["DescribeTable"] > described)
    assert (poller.wait(0.2), errors) == (None, [])
    handler.open()
    eventually(lambda: errors)
    assert (errors[0].code, handler.done) == ("Gap", ["a1", "a2"])


def test_calls_that_fail_after_a_failed_save_are_all_reported(start, put, store):
    put("a1", "b1")
    handler, errors = Handler("a1", "b1"), []

    def handle(event):
        handler(event)
        assert name(event) == "c1"

    def on_error(error):
        errors.append(error)
        handler.open()
        handler.wait_for("a1", "b1")

    poller = start(handle, on_error)
    handler.gates["b1"].wait_until_reached()
    store.save = lambda text: 1 / 0
    put("c1")
    assert (poller.wait(10), len(errors)) == (StopReason.SOURCE_ERROR, 3)


@pytest.mark.parametrize("where", ["a worker", "on_error"])
def test_a_child_that_is_forked_in_a_callback_ends_when_that_returns(where):
    script = f"""
import os, threading, dynapoll
from tests.support import stream_hosts, stream
server = stream_hosts.hook(stream.Simulator())
for key in "ab":
    server.put({{"workflow_id": key, "timestamp": 1}})
forked = threading.Event()
def fork(*_):
    if child := os.fork():
        print(os.waitpid(child, 0)[1])
        forked.set()
def handle(event):
    if event.workflow_id == "a":
        forked.wait()
    else:
        fork() if {where!r} == "a worker" else 1 / 0
with dynapoll.TablePoller(workers=2) as poller:
    poller.subscribe(handle, fork)
    poller.start_polling()
    poller.finish()
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=60
    )
    assert result.stdout == "0\n", result.stderr
