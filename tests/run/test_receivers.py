import functools
import gc
import sys

import blinker
import pytest

from dynapoll import ReceiverError, StopReason
from dynapoll.testing import EventRecorder
from tests.support.memory import MemoryStore, stamps


class Listener:
    def __init__(self):
        self.heard = []

    def receive(self, sender, event):
        self.heard.append((sender, event.timestamp))


def test_the_signals_are_blinkers_and_call_in_order(memory, service, clock):
    assert isinstance(service.on_event, blinker.Signal)
    memory.put(1)
    order = []
    for number in range(20):
        sender = service if number % 2 else blinker.ANY
        service.on_event.connect(lambda s, event, n=number: order.append(n), sender, weak=False)
    service.start_polling("wf")
    clock.advance(0)
    assert order == list(range(20))


def test_a_receiver_connected_twice_is_called_once(memory, service, clock):
    memory.put(1)
    listener = Listener()
    for sender in (blinker.ANY, blinker.ANY, service):
        service.on_event.connect(listener.receive, sender)
    service.start_polling("wf")
    clock.advance(0)
    assert listener.heard == [(service, 1)]


@pytest.mark.parametrize("route", ["dispose", "disconnect", "scoped", "connected_to", "collected"])
def test_polling_stops_when_the_last_receiver_leaves(memory, service, clock, route):
    memory.put(1)
    listeners, signal = [Listener()], service.on_event
    if route == "dispose":
        leave = service.subscribe(print).dispose
    elif route == "connected_to":
        block = signal.connected_to(listeners[0].receive)
        block.__enter__()
        leave = functools.partial(block.__exit__, None, None, None)
    else:
        sender = service if route == "scoped" else blinker.ANY
        signal.connect(listeners[0].receive, sender)
        leave = (
            listeners.clear
            if route == "collected"
            else lambda: signal.disconnect(listeners[0].receive, sender)
        )
    service.on_error.connect(print, weak=False)
    other = service.subscribe(print)
    service.start_polling("wf")
    clock.advance(0)
    other.dispose()
    other.dispose()
    signal.disconnect(len)
    assert service.is_polling()
    leave()
    gc.collect()
    assert service.wait(5) is StopReason.NO_SUBSCRIBERS


def test_a_run_holds_its_first_page_for_the_first_receiver(memory, service, clock, caplog):
    memory.put(1, 2, 3)
    memory.page_size = 2
    service.on_event.connect(lambda sender, event: None)  # Gone at once.
    service.start_polling("wf")
    clock.advance(60)
    assert (len(memory.queries), service.is_polling()) == (1, True)
    assert caplog.text.count("weak reference") == 1
    assert stamps(EventRecorder(service).wait_for(count=3)) == [1, 2, 3]


def test_a_receiver_collected_before_any_delivery_was_never_there(memory, service, clock):
    listener = Listener()
    service.on_event.connect(listener.receive)
    service.start_polling("wf")
    clock.advance(1)
    del listener
    memory.put(1)
    clock.advance(1)
    assert stamps(EventRecorder(service).wait_for()) == [1]


def test_finish_while_holding_ends_with_no_subscribers(service, clock):
    service.start_polling("wf")
    clock.advance(0)
    assert service.finish(5) is StopReason.NO_SUBSCRIBERS


def test_what_a_leaver_did_not_get_goes_to_the_next_run(memory, service):
    memory.put(1, 2, 3)
    subscription = service.subscribe(lambda event: subscription.dispose())
    service.start_polling("wf")
    assert service.wait(5) is StopReason.NO_SUBSCRIBERS
    recorder = EventRecorder(service)
    service.start_polling("wf")
    service.finish(5)
    assert [(e.timestamp, e.late) for e in recorder.events] == [(2, False), (3, False)]


def test_a_receiver_removed_during_an_event_is_not_called_for_it(memory, service):
    memory.put(1)
    service.subscribe(lambda event: recorder.dispose())
    recorder = EventRecorder(service)
    service.start_polling("wf")
    service.finish(5)
    assert (service.stats.events, recorder.events) == (1, [])


def test_receivers_that_change_within_a_page_count_from_the_next_event(memory, service, clock):
    memory.put(1, 2, 3)
    listener = Listener()

    def direct(event):
        if event.timestamp == 1:
            service.on_event.connect(listener.receive, service)
            service.on_event.connect(listener.receive)
        elif event.timestamp == 2:
            service.on_event.disconnect(listener.receive, service)

    service.subscribe(direct)
    service.start_polling("wf")
    clock.advance(0)
    assert listener.heard == [(service, 2), (service, 3)]


@pytest.mark.parametrize("types", ["wanted", ["wanted", "absent"]])
def test_event_types_filter_a_subscription(memory, service, types):
    memory.put(1, kind="want")
    memory.put(2, kind="wanted")
    events = []
    with service.subscribe(events.append, event_types=types):
        service.start_polling("wf")
        service.finish(5)
    assert stamps(events) == [2]


@pytest.mark.parametrize("fault", [lambda event: 1 / 0, sys.exit])
def test_a_receiver_that_raises_harms_nobody(memory, service, fault):
    memory.put(1, 2)
    service.subscribe(fault, on_error=fault, on_stop=fault)
    recorder = EventRecorder(service)
    service.start_polling("wf")
    assert service.finish(5) is StopReason.FINISHED
    assert (stamps(recorder.events), stamps(e.event for e in recorder.errors)) == ([1, 2], [1])
    assert isinstance(recorder.errors[0].__cause__, ZeroDivisionError | SystemExit)


def test_a_failure_leaves_the_checkpoint_before_the_event(memory, make_service):
    memory.put(1, 2, 3)
    store, service = MemoryStore(), make_service()
    service.subscribe(lambda event: 1 / (event.timestamp - 2))
    service.start_polling("wf", checkpoint=store)
    assert service.wait(5) is StopReason.RECEIVER_ERROR
    assert isinstance(service.error, ReceiverError)
    recorder = EventRecorder(again := make_service())
    again.start_polling("wf", checkpoint=store)
    again.finish(5)
    assert stamps(recorder.events) == [2, 3]


def test_errors_that_nobody_listens_for_are_logged(memory, service, clock, caplog):
    memory.put(1)
    memory.failures = ["ThrottlingException"]
    service.subscribe(lambda event: 1 / 0)
    service.start_polling("wf")
    clock.advance(1)
    assert [(r.name, r.levelname) for r in caplog.records] == [
        ("dynapoll", "WARNING"),
        ("dynapoll", "ERROR"),
    ]
    assert "ZeroDivisionError" in caplog.text


def test_async_receivers_are_refused(service):
    async def receiver(*args, **kwargs):
        pass

    class Callable:
        __call__ = receiver

    for connect in (service.subscribe, service.on_event.connect, service.on_stop.connect):
        for candidate in (receiver, functools.partial(receiver), Callable()):
            with pytest.raises(TypeError, match="async def"):
                connect(candidate)
    assert not service.on_event.receivers
