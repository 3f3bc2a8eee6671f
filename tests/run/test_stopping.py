"""A stop is heard, and returns in time, whatever the run is doing."""

import _thread
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import dynapoll
from dynapoll import StopReason
from dynapoll.testing import EventRecorder
from tests.support.memory import Gate, MemoryStore, stamps
from tests.support.servers import eventually


@pytest.mark.parametrize("busy_with", ["its settings", "its checkpoint"])
def test_a_stop_from_a_thread_while_a_start_loads_stops_that_run(memory, monkeypatch, busy_with):
    memory.put(1)
    gate, store, service = Gate(), MemoryStore(), dynapoll.get_polling_service()
    if busy_with == "its checkpoint":
        store.load = gate.block
    else:
        slow_layer = lambda: gate.block() or ("a slow host", {})  # noqa: E731
        monkeypatch.setattr("dynapoll.config.loader.host_layers", [slow_layer])
    recorder = EventRecorder(service)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(service.start_polling, "wf", checkpoint=store)
        gate.wait_until_reached()
        assert service.stop_polling(0.01) is False
        gate.open()
    assert (service.wait(5), recorder.events, memory.queries) == (StopReason.STOPPED, [], [])


def test_a_stop_from_a_signal_while_a_start_loads_stops_that_run(memory, service, stack):
    previous = signal.signal(signal.SIGUSR1, lambda *_: service.stop_polling(None))
    stack.callback(signal.signal, signal.SIGUSR1, previous)
    store = MemoryStore()
    store.load = lambda: signal.raise_signal(signal.SIGUSR1)
    EventRecorder(service)
    service.start_polling("wf", checkpoint=store)
    assert (service.is_polling(), service.wait(5)) == (False, StopReason.STOPPED)
    service.start_polling("wf")
    assert service.is_polling()


@pytest.mark.parametrize("slow", ["the last save", "a page's save", "on_stop"])
def test_a_stop_keeps_its_timeout_whatever_is_slow(memory, service, clock, slow):
    memory.put(1)
    gate, store = Gate(), MemoryStore()
    service.subscribe(id, on_stop=gate.block if slow == "on_stop" else None)
    if slow == "a page's save":
        store.save = gate.block
    service.start_polling("wf", checkpoint=store)
    if slow == "a page's save":
        gate.wait_until_reached()
    elif slow == "the last save":
        clock.advance(61)  # The re-checks are over, which only the last save will record.
        store.save = gate.block
    assert service.stop_polling(timeout=0.1) is False
    gate.wait_until_reached()
    gate.open()
    assert service.stop_polling() is True


@pytest.mark.parametrize("way", ["replaced", "deserted"])
def test_a_run_that_ends_as_a_side_effect_has_closed_when_the_call_returns(
    memory, service, clock, way
):
    def on_stop(sender, reason):
        returned.wait(0.2)  # In vain, if the call is waiting for this.
        reasons.append(reason)

    reasons, returned = [], threading.Event()
    service.on_stop.connect(on_stop)
    subscription = service.subscribe(id)
    service.start_polling("wf")
    clock.advance(0)
    service.start_polling("other") if way == "replaced" else subscription.dispose()
    assert len(reasons) == 1
    returned.set()


@pytest.mark.parametrize("wait", ["wait", "follow"])
def test_ctrl_c_ends_a_wait_where_it_cannot_interrupt_a_lock(memory, service, stack, wait):
    """As on Windows: the signal is only noted, and its handler runs when Python next does."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    stack.callback(signal.signal, signal.SIGINT, previous)
    gate, left = memory.hang_next_query(), threading.Event()

    def press():
        gate.wait_until_reached()
        _thread.interrupt_main()
        in_time = left.wait(5)
        service.stop_polling()
        gate.open()
        return in_time

    with ThreadPoolExecutor(1) as pool:
        pressing = pool.submit(press)
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            if wait == "follow":
                next(dynapoll.follow("wf", interval=3600))
            service.start_polling("wf")
            service.wait()
        left.set()
    assert pressing.result()


def test_readers_end_with_the_run_or_with_their_request(memory, service):
    def readers():
        return [t for t in threading.enumerate() if t.name == "dynapoll-wf-reader"]

    gate = memory.hang_next_query()
    service.start_polling("wf")
    gate.wait_until_reached()
    assert service.stop_polling()
    assert [thread.daemon for thread in readers()] == [True]
    gate.open()
    eventually(lambda: not readers())


def test_a_reader_that_cannot_start_is_a_passing_error(memory, service, clock, monkeypatch):
    start = threading.Thread.start

    def refuse_readers(thread):
        if thread.name.endswith("-reader"):
            raise RuntimeError("can't start new thread")
        start(thread)

    memory.put(1)
    recorder = EventRecorder(service)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse_readers)
        service.start_polling("wf")
        clock.advance(0)
    clock.advance(1)
    assert ([error.retry_in for error in recorder.errors], stamps(recorder.events)) == ([1], [1])


def test_a_finish_during_the_last_page_of_a_closing_sweep_gets_a_read_of_its_own(memory, service):
    def store_and_finish(event):
        if event.timestamp == 1:
            memory.put(2)
            service.finish()

    service.subscribe(store_and_finish)
    recorder, gate = EventRecorder(service), memory.hang_next_query()
    service.start_polling("wf")
    gate.wait_until_reached()
    memory.put(1)
    service.finish(0)
    gate.open()
    assert (service.wait(5), stamps(recorder.events)) == (StopReason.FINISHED, [1, 2])
