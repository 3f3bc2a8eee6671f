"""Retries, and what follows the last of them."""

import sys

import pytest

import dynapoll
from dynapoll import ConfigError, StopReason
from dynapoll.changes import ChangesPoller
from dynapoll.testing import EventRecorder
from tests.support.memory import MemoryStore, stamps


def failing(times, at=2):
    """A callback that raises this many times for one event, and the keys that it was given."""
    calls = []

    def callback(event):
        calls.append(event.timestamp)
        if event.timestamp == at and calls.count(at) <= times:
            raise ValueError("not now")

    return callback, calls


@pytest.fixture
def start(memory, make_service, clock):
    """Gives a running service for the events 1 to 3, and a recorder that never fails."""
    memory.put(1, 2, 3)

    def start(callback, checkpoint=None, **settings):
        service = make_service(clock=clock, **settings)
        service.subscribe(callback)
        recorder = EventRecorder(service)
        service.start_polling("wf", checkpoint=checkpoint)
        clock.advance(0)
        return service, recorder

    return start


def test_only_the_receiver_that_raised_is_called_again_and_later_events_wait(start, clock):
    callback, calls = failing(times=2)
    service, recorder = start(callback, retries=5)
    clock.advance(2.9)
    assert (calls, service.stats.unfinished) == ([1, 2, 2], 2)
    clock.advance(0.1)
    assert (calls, stamps(recorder.events)) == ([1, 2, 2, 2, 3], [1, 2, 3])
    assert [(e.attempt, e.retry_in) for e in recorder.errors] == [(1, 1), (2, 2)]
    assert (service.stats.events, service.stats.errors) == (3, 2)


def test_the_waits_double_up_to_max_backoff_for_ever(start, clock):
    _, recorder = start(failing(times=10**6)[0], retries="forever", max_backoff=5)
    clock.advance(1000)
    assert [error.retry_in for error in recorder.errors[:5]] == [1, 2, 4, 5, 5]
    assert len(recorder.errors) > 200


@pytest.mark.parametrize(
    ("settings", "reason", "calls_in_all"),
    [
        ({}, StopReason.RECEIVER_ERROR, [1, 2, 2]),
        ({"on_failure": "stop"}, StopReason.RECEIVER_ERROR, [1, 2, 2]),
        ({"on_failure": " Skip "}, None, [1, 2, 2, 3]),
    ],
)
def test_on_failure_follows_the_last_try(start, clock, settings, reason, calls_in_all):
    callback, calls = failing(times=9)
    service, recorder = start(callback, retries=1, **settings)
    clock.advance(1)
    assert (calls, service.wait(5 if reason else 0)) == (calls_in_all, reason)
    assert [(e.attempt, e.retry_in) for e in recorder.errors] == [(1, 1), (2, None)]


def test_a_stop_cuts_the_wait_short_and_leaves_the_event_undelivered(start, clock):
    service, _ = start(failing(times=9)[0], store := MemoryStore(), retries=5)
    assert '"seen":[1]' in store.load()  # Saved before the wait, in case of a crash.
    assert service.stop_polling()
    assert stamps(dynapoll.follow("wf", 10, until=lambda: True, checkpoint=store)) == [2, 3]


def test_a_retry_gets_the_event_as_it_was_before_the_handler_changed_it(start, clock):
    seen = []

    def spoil(event):
        seen.append(event.data.pop("event_type"))
        assert len(seen) > 1

    start(spoil, retries=1)
    clock.advance(1)
    assert seen == ["note"] * 4


def test_an_exit_is_not_retried(start, clock):
    _, recorder = start(sys.exit, retries=3, on_failure="skip")
    assert [error.retry_in for error in recorder.errors] == [None] * 3


@pytest.mark.parametrize(("on_failure", "heard"), [("skip", [1, 2]), ("stop", [1])])
def test_on_failure_applies_if_the_receiver_leaves_before_its_retry(
    memory, make_service, clock, on_failure, heard
):
    memory.put(1, 2)
    service = make_service(clock=clock, retries="forever", on_failure=on_failure)
    subscription, recorder = service.subscribe(failing(9, at=1)[0]), EventRecorder(service)
    service.start_polling("wf")
    clock.advance(0)
    subscription.dispose()
    clock.advance(1)
    assert (stamps(recorder.events), [e.retry_in for e in recorder.errors]) == (heard, [1, None])


def test_waiting_to_retry_is_not_idleness(start, clock):
    callback, calls = failing(times=4)
    service, _ = start(callback, retries=9, idle_timeout=2)
    clock.advance(16)
    assert (calls[-1], service.is_polling()) == (3, True)


def test_a_report_names_its_event_as_text(memory, make_service, caplog):
    memory.put(7, workflow="a\x1b[2Jb")
    service = make_service()
    service.subscribe(lambda event: 1 / 0)
    service.start_polling("a\x1b[2Jb")
    service.finish(5)
    [record] = caplog.records
    assert record.getMessage().endswith("on the event 'a\\x1b[2Jb:7'.")


def test_a_loop_ignores_the_settings_for_handlers(memory):
    memory.put(1)
    dynapoll.configure(on_failure="park", retries=3, workers=4)
    with pytest.raises(ZeroDivisionError):
        [1 / 0 for _ in dynapoll.follow("wf", 5)]


def test_parking_is_refused_at_the_start_where_it_can_not_work(memory, make_service):
    with pytest.raises(ConfigError, match="only for a whole table"):
        make_service(on_failure="park").start_polling("wf", checkpoint="place")
    with pytest.raises(ConfigError, match="only for a whole table"):
        ChangesPoller("http://127.0.0.1:1", "key", on_failure="park").start_polling(None, "place")
    with pytest.raises(ConfigError, match="needs a checkpoint"):
        dynapoll.TablePoller(on_failure="park").start_polling()


@pytest.mark.parametrize(
    ("name", "given", "clean"),
    [("retries", " Forever", "forever"), ("retries", "3", 3), ("workers", "256", 256)],
)
def test_the_settings_are_read_as_people_type_them(name, given, clean):
    assert getattr(dynapoll.Config(**{name: given}), name) == clean


@pytest.mark.parametrize(
    "setting",
    [{"retries": -1}, {"retries": 1.5}, {"workers": 0}, {"workers": 257}, {"on_failure": "drop"}],
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(ConfigError, match=f"{next(iter(setting))} in the arguments must be"):
        dynapoll.Config(**setting)
