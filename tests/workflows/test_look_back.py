"""The look-back has a lane of its own, so its troubles aren't the poll's."""

import pytest

from dynapoll import StopReason
from dynapoll.testing import EventRecorder
from tests.support.memory import Gate, stamps


def looks_back(query):
    return "ProjectionExpression" in query and ":through" in query["ExpressionAttributeValues"]


def test_when_only_large_pages_are_throttled_new_events_go_on_and_the_sweep_asks_for_less(
    memory, make_service, clock
):
    memory.put(*range(10, 2000, 10))
    service = make_service(clock=clock, recheck_after=(), sweep_every=5)
    recorder = EventRecorder(service)
    service.start_polling("wf")
    clock.advance(0)
    memory.refuse = lambda query, items: len(items) > 20 and "ThrottlingException"
    memory.put(1985)
    clock.advance(5)
    memory.put(5000)
    clock.advance(0.5)
    assert (len(recorder.errors), recorder.events[-1].timestamp) == (1, 5000)
    clock.advance(60)
    assert recorder.events[-1].timestamp == 1985
    memory.put(7, 5001, kind="workflow_complete")
    clock.advance(120)
    assert service.wait(0) is StopReason.COMPLETED
    assert sorted(stamps(recorder.events)) == sorted(stamp for _, stamp in memory.items)


def test_the_terminal_event_waits_for_a_look_back_that_is_failing(memory, service, clock):
    memory.put(10)
    memory.refuse = lambda query, items: looks_back(query) and "InternalServerError"
    recorder = EventRecorder(service)
    service.start_polling("wf")
    clock.advance(3)
    memory.put(5, 20)
    memory.put(30, kind="workflow_complete")
    clock.advance(20)
    assert stamps(recorder.events) == [10, 20]
    memory.refuse = lambda query, items: None
    clock.advance(30)
    assert stamps(recorder.events) == [10, 20, 5, 30]


def test_a_look_back_that_hangs_holds_up_no_new_event(memory, make_service):
    gate = Gate()
    memory.put(10)
    memory.before_reply = lambda query: looks_back(query) and gate.block()
    recorder = EventRecorder(service := make_service(interval=0.01, recheck_after=0.01))
    service.start_polling("wf")
    gate.wait_until_reached()
    memory.put(20)
    assert stamps(recorder.wait_for(count=2)) == [10, 20]
    gate.open()


@pytest.mark.parametrize("resumed", [False, True])
def test_no_look_back_starts_while_polls_fail(memory, service, clock, resumed):
    memory.put(10)
    recorder = EventRecorder(service)
    service.start_polling("wf")
    clock.advance(0)
    if resumed:
        service.stop_polling()
    memory.failures = ["ThrottlingException"] * 6
    service.start_polling("wf")
    clock.advance(62)
    assert [error.retry_in for error in recorder.errors] == [1, 2, 4, 8, 16, 30]


def test_a_late_terminal_event_ends_the_run_without_waiting_for_the_next_poll(
    memory, make_service, clock
):
    memory.put(10)
    service = make_service(clock=clock, interval=100)
    EventRecorder(service)
    service.start_polling("wf")
    clock.advance(0)
    memory.put(5, kind="workflow_error")
    clock.advance(100)
    assert service.wait(0) is StopReason.FAILED


def test_a_since_of_the_wrong_kind_backs_off_like_any_failure(memory, service, clock):
    memory.put(10)
    recorder = EventRecorder(service)
    service.start_polling("wf", since="text")
    clock.advance(3)
    assert [(error.code, error.retry_in) for error in recorder.errors] == [
        ("WrongSince", wait) for wait in (1, 2, 4)
    ]


@pytest.mark.parametrize(
    ("failures", "expected"),
    [
        (["InternalServerError"] * 4, [10, 20, 5]),
        (["InternalServerError"], [10, 20]),
        (["ThrottlingException"] * 4, [10, 20]),
    ],
    ids=["an outage", "one failure", "throttling"],
)
def test_only_an_outage_brings_the_sweep_forward(memory, make_service, clock, failures, expected):
    memory.put(10, 20)
    recorder = EventRecorder(service := make_service(clock=clock, recheck_after=()))
    service.start_polling("wf")
    clock.advance(1)
    memory.failures = failures.copy()
    memory.put(5)
    clock.advance(20)
    assert stamps(recorder.events) == expected
