import itertools
import signal
import threading

import pytest
from freezegun import freeze_time

import dynapoll
from dynapoll import StopReason
from dynapoll.testing import EventRecorder
from tests.support.memory import Gate, stamps


def test_the_first_poll_is_immediate_and_gets_everything(memory, service, clock):
    memory.put(3, 0, -5, 1)
    memory.put(2, workflow="other")
    recorder = EventRecorder(service)
    service.start_polling("wf")
    clock.advance(0)
    assert stamps(recorder.events) == [-5, 0, 1, 3]
    assert recorder.events[-1].key == "wf:3"


def test_an_idle_poll_is_one_consistent_query_every_500_ms(memory, service, clock):
    memory.put(7)
    EventRecorder(service)
    service.start_polling("wf")
    clock.advance(0.49)
    assert len(memory.queries) == 1
    clock.advance(1.01)
    assert len(memory.queries) == service.stats.polls == 4
    assert memory.queries[-1] == {
        "TableName": "workflow-events",
        "KeyConditionExpression": "#wf = :wfId AND #ts > :lastTimestamp",
        "ExpressionAttributeNames": {"#wf": "workflow_id", "#ts": "timestamp"},
        "ExpressionAttributeValues": {":wfId": {"S": "wf"}, ":lastTimestamp": {"N": "7"}},
        "ConsistentRead": True,
        "ScanIndexForward": True,
    }


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("workflow_complete", StopReason.COMPLETED), ("workflow_error", StopReason.FAILED)],
)
def test_a_terminal_event_ends_the_run(memory, service, kind, reason):
    memory.put(1)
    memory.put(2, kind=kind)
    heard = []
    service.subscribe(lambda event: heard.append(event.is_terminal), on_stop=heard.append)
    service.start_polling("wf")
    assert service.wait(5) is reason
    assert heard == [False, True, reason]
    assert (service.is_polling(), service.error) == (False, None)


def test_backoff_doubles_to_30_s_and_resets_on_success(memory, service, clock):
    memory.failures = ["ThrottlingException"] * 7
    times = []
    memory.before_reply = lambda query: times.append(clock.now())
    recorder = EventRecorder(service)
    service.start_polling("wf")
    clock.advance(91.5)
    assert [b - a for a, b in itertools.pairwise(times)] == [1, 2, 4, 8, 16, 30, 30, 0.5]
    memory.failures = ["InternalServerError"]
    clock.advance(0.5)
    assert [(e.attempt, e.retry_in) for e in recorder.errors[-3:]] == [(6, 30), (7, 30), (1, 1)]
    assert recorder.errors[0].code == recorder.errors[0].__cause__.response["Error"]["Code"]
    assert service.stats.errors == 8


def test_the_interval_grows_while_quiet_and_resets_on_an_event(memory, make_service, clock):
    service, times = make_service(clock=clock, interval=1, max_interval=4, recheck_after=()), []
    memory.before_reply = lambda query: times.append(clock.now())
    EventRecorder(service)
    service.start_polling("wf")
    clock.advance(8)
    memory.put(1)
    clock.advance(4)
    assert times == [0, 1, 3, 7, 11, 12]


@pytest.mark.parametrize("gives_up", [False, True])
def test_a_permanent_error_stops_only_when_asked(memory, make_service, clock, gives_up):
    memory.failures = ["ResourceNotFoundException"]
    service = make_service(clock=clock, stop_on_permanent_error=gives_up)
    recorder = EventRecorder(service)
    service.start_polling("wf")
    clock.advance(5)
    [error] = recorder.errors
    assert (error.permanent, error.retry_in) == (True, None if gives_up else 1)
    assert service.wait(0) is (StopReason.SOURCE_ERROR if gives_up else None)
    assert service.error is (error if gives_up else None)


def test_stopping_does_not_wait_for_a_backoff(memory, service, clock):
    memory.failures = ["ThrottlingException"] * 9
    recorder = EventRecorder(service)
    service.start_polling("wf")
    clock.advance(31)
    assert recorder.errors[-1].retry_in == 30
    assert service.stop_polling(timeout=0)
    assert service.wait(0) is StopReason.STOPPED


def test_stopping_does_not_wait_for_a_request_whose_reply_then_counts_for_nothing(
    memory, service, clock
):
    memory.put(1)
    gate, recorder = memory.hang_next_query(), EventRecorder(service)
    service.start_polling("wf")
    gate.wait_until_reached()
    assert service.stop_polling(timeout=0)
    gate.open()
    clock.advance(0)
    assert recorder.events == []
    service.start_polling("wf")
    assert stamps(recorder.wait_for()) == [1]


def test_switching_during_a_query_lets_nothing_of_the_old_workflow_through(memory, service, clock):
    memory.put(900, kind="workflow_complete", workflow="old")
    memory.put(1, workflow="new")
    gate, recorder, reasons = memory.hang_next_query(), EventRecorder(service), []
    service.subscribe(lambda event: None, on_stop=reasons.append)
    service.start_polling("old")
    gate.wait_until_reached()
    service.start_polling("new")
    recorder.wait_for()
    gate.open()
    memory.put(2, workflow="new")
    clock.advance(1)
    assert [event.key for event in recorder.events] == ["new:1", "new:2"]
    assert (reasons, service.is_polling()) == ([StopReason.REPLACED], True)


def test_an_event_reaches_all_receivers_then_on_stop_then_the_next_run(memory, service):
    memory.put(1, 2)
    gate, heard = Gate(), []
    service.subscribe(gate.block)
    service.subscribe(lambda event: heard.append(event.timestamp), on_stop=heard.append)
    recorder = EventRecorder(service)
    service.start_polling("wf")
    gate.wait_until_reached()
    assert not service.stop_polling(timeout=0.01)
    service.start_polling("wf")
    gate.open()
    recorder.wait_for(count=2)
    assert heard == [1, StopReason.STOPPED, 2]


def test_the_same_id_carries_on_and_another_clears_the_state(memory, service, clock):
    memory.put(1)
    recorder = EventRecorder(service)
    for step in ("wf", "wf", None, "wf", "other", "wf"):
        service.start_polling(step) if step else service.stop_polling()
        clock.advance(0)
    assert stamps(recorder.events) == [1, 1]


def test_an_ended_workflow_gives_its_stragglers_and_the_same_reason(memory, service):
    memory.put(5, kind="workflow_error")
    recorder = EventRecorder(service)
    service.start_polling("wf")
    service.wait(5)
    memory.put(1, 9)
    service.start_polling("wf")
    assert service.wait(5) is StopReason.FAILED
    assert stamps(recorder.events) == [5, 1, 9]


def test_since_outlives_a_stop_that_comes_before_any_reply(memory, service):
    memory.put(1, 2)
    gate, recorder = memory.hang_next_query(), EventRecorder(service)
    service.start_polling("wf", since=1)
    gate.wait_until_reached()
    service.stop_polling()
    gate.open()
    service.start_polling("wf")
    service.finish(5)
    assert stamps(recorder.events) == [2]


def test_state_methods_through_a_life(service):
    assert (service.is_polling(), service.get_current_workflow_id(), service.wait()) == (
        False,
        None,
        None,
    )
    reasons = []
    service.subscribe(print, on_stop=reasons.append)
    service.start_polling("wf")
    assert (service.is_polling(), service.wait(0.01)) == (True, None)
    service.stop_polling()
    assert (service.is_polling(), service.get_current_workflow_id()) == (False, "wf")
    service.start_polling("wf")
    service.dispose()
    assert reasons == [StopReason.STOPPED, StopReason.DISPOSED]
    assert service.get_current_workflow_id() is None
    assert not any(s.receivers for s in (service.on_event, service.on_error, service.on_stop))
    with pytest.raises(dynapoll.DynapollError, match="disposed"):
        service.start_polling("wf")


def test_the_singleton_survives_runs_and_is_replaced_once_disposed(memory):
    service = dynapoll.get_polling_service()
    dynapoll.configure(table_name="set-later")
    EventRecorder(service)
    service.start_polling("wf")
    service.finish(5)
    assert memory.queries[0]["TableName"] == "set-later"
    assert dynapoll.get_polling_service() is service
    service.start_polling("wf")
    dynapoll.reset_polling_service()
    assert service.wait(0) is StopReason.DISPOSED
    assert dynapoll.get_polling_service() is not service


def test_in_a_callback_wait_raises_and_the_rest_do_not_block(memory, service):
    memory.put(1, 2)
    results = []

    def callback(event):
        with pytest.raises(RuntimeError, match="wait for itself"):
            service.wait()
        results.extend([service.finish(), service.stop_polling(None)])

    service.subscribe(callback)
    service.start_polling("wf")
    assert service.wait(5) is StopReason.STOPPED
    assert results == [None, False]


def test_a_signal_handler_can_stop_a_wait(memory, service, stack):
    previous = signal.signal(signal.SIGUSR1, lambda *_: service.stop_polling())
    stack.callback(signal.signal, signal.SIGUSR1, previous)
    memory.put(1)
    main = threading.main_thread().ident
    service.subscribe(lambda event: signal.pthread_kill(main, signal.SIGUSR1))
    service.start_polling("wf")
    assert service.wait(5) is StopReason.STOPPED


def test_finish_makes_a_read_that_begins_after_the_call(memory, service):
    gate, recorder = memory.hang_next_query(), EventRecorder(service)
    service.start_polling("wf")
    gate.wait_until_reached()
    memory.put(1)
    assert service.finish(0) is None
    gate.open()
    assert service.wait(5) is StopReason.FINISHED
    assert stamps(recorder.events) == [1]


def test_linger_gives_slow_writers_time_and_the_closing_sweep_backs_off(
    memory, make_service, clock
):
    memory.put(10, kind="workflow_complete")
    service = make_service(clock=clock, linger=5)
    recorder = EventRecorder(service)
    service.start_polling("wf")
    clock.advance(4.9)
    assert (recorder.events, len(memory.queries)) == ([], 1)
    memory.put(3)
    memory.failures = ["InternalServerError"]
    clock.advance(1.2)
    assert [(e.timestamp, e.late) for e in recorder.events] == [(3, True), (10, False)]
    assert (service.stats.events, service.stats.late_events, service.stats.errors) == (2, 1, 1)


def test_idleness_counts_from_the_last_event_and_an_outage_is_not_idleness(
    memory, make_service, clock
):
    service = make_service(clock=clock, idle_timeout=10)
    EventRecorder(service)
    memory.failures = ["InternalServerError"] * 4
    memory.put(1)
    service.start_polling("wf")
    clock.advance(15 + 9.9)
    assert service.is_polling()
    clock.advance(0.1)
    assert service.wait(0) is StopReason.IDLE


def test_under_frozen_time_polling_goes_on_and_stamps_are_frozen(memory, make_service):
    with freeze_time("2030-01-02"):
        service = make_service(interval=0.01, recheck_after=0.02)
        recorder = EventRecorder(service)
        memory.put(5)
        service.start_polling("wf")
        recorder.wait_for()
        memory.put(1)
        assert service.finish(5) is StopReason.FINISHED
        assert service.stats.last_success.isoformat() == "2030-01-02T00:00:00+00:00"
    assert stamps(recorder.events) == [5, 1]
