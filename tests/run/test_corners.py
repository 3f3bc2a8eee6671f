"""Rare turns in a run's life: races, signals, and failures at the worst moment."""

import contextlib
import itertools
import signal
import sys
import threading

import pytest

import dynapoll
from dynapoll import StopReason
from dynapoll.testing import EventRecorder
from tests.support.memory import Gate, MemoryStore, stamps
from tests.support.servers import eventually


@pytest.fixture
def on_signal(stack):
    def install(number, handler):
        stack.callback(signal.signal, number, signal.signal(number, handler))

    return install


def gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def read_all(checkpoint):
    return stamps(dynapoll.follow("wf", 10, until=lambda: True, checkpoint=checkpoint))


@pytest.mark.parametrize("failing", [False, True], ids=["rest", "backoff"])
def test_jitter_shortens_each_wait_by_a_different_share(memory, make_service, clock, failing):
    service, times = make_service(clock=clock, interval=1, max_backoff=1, jitter=0.25), []
    memory.failures = ["ThrottlingException"] * 99 * failing
    memory.before_reply = lambda query: times.append(clock.now())
    recorder = EventRecorder(service)
    service.start_polling("wf")
    clock.advance(10)
    waits = gaps(times)
    assert all(0.75 <= wait <= 1 for wait in waits)
    assert len({round(wait, 6) for wait in waits}) > 5
    if failing:
        assert [error.retry_in for error in recorder.errors[:-1]] == pytest.approx(waits)


def test_finish_cuts_a_backoff_short(memory, service, clock):
    memory.put(1)
    memory.failures = ["ThrottlingException"] * 3
    recorder = EventRecorder(service)
    service.start_polling("wf")
    clock.advance(3)
    assert recorder.errors[-1].retry_in == 4
    assert service.finish(5) is StopReason.FINISHED
    assert stamps(recorder.events) == [1]


def test_only_the_first_finish_cuts_a_backoff_short(memory, service, clock):
    memory.failures = ["ThrottlingException"] * 9
    recorder = EventRecorder(service)
    service.start_polling("wf")
    clock.advance(0)
    for _ in range(3):
        service.finish(0)
        clock.advance(0)
    assert [error.retry_in for error in recorder.errors] == [1, 2]


@contextlib.contextmanager
def thread_start_raises(error, *, once_started=False):
    """Starting the thread of a run of "wf" raises ``error``, which the caller must get."""
    real_start = threading.Thread.start

    def start(thread):
        if thread.name != "dynapoll-wf" or once_started:
            real_start(thread)
        if thread.name == "dynapoll-wf":
            raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", start)
        with pytest.raises(error):
            yield


@pytest.mark.parametrize(
    ("error", "once_started"), [(RuntimeError, False), (KeyboardInterrupt, True)]
)
def test_a_thread_that_fails_to_start_ends_the_run_and_frees_its_checkpoint(
    memory, service, error, once_started
):
    recorder, reasons = EventRecorder(service), []
    service.subscribe(id, on_stop=reasons.append)
    with thread_start_raises(error, once_started=once_started):
        service.start_polling("wf", checkpoint="position")
    assert not service.is_polling()
    assert (service.wait(5), reasons) == (StopReason.STOPPED, [StopReason.STOPPED])
    assert read_all("position") == []
    memory.put(1)
    service.start_polling("wf", checkpoint="position")
    assert stamps(recorder.wait_for()) == [1]


def test_a_thread_that_fails_to_start_still_closes_the_run_that_it_replaces(service, clock):
    reasons = []
    service.subscribe(id, on_stop=reasons.append)
    service.start_polling("old")
    clock.advance(0)
    with thread_start_raises(RuntimeError):
        service.start_polling("wf")
    eventually(lambda: StopReason.REPLACED in reasons, timeout=5)


def test_a_dispose_while_a_start_loads_its_checkpoint_ends_that_run(memory, service):
    def is_disposed():
        try:
            service.subscribe(id).dispose()
        except dynapoll.DynapollError:
            return True
        return False

    memory.put(1)
    gate, store, recorder = Gate(), MemoryStore(), EventRecorder(service)
    store.load = gate.block
    starter = threading.Thread(target=service.start_polling, args=["wf", None, store])
    starter.start()
    gate.wait_until_reached()
    (disposer := threading.Thread(target=service.dispose)).start()
    eventually(is_disposed)
    gate.open()
    starter.join(), disposer.join()
    assert (service.wait(5), service.is_polling()) == (StopReason.DISPOSED, False)
    assert (recorder.events, service.on_event.receivers) == ([], {})


def test_events_count_as_delivered_while_their_signal_is_muted(memory, service, clock):
    memory.put(1)
    recorder = EventRecorder(service)
    with service.on_event.muted():
        service.start_polling("wf")
        clock.advance(0)
    memory.put(2)
    assert service.finish(5) is StopReason.FINISHED
    assert (stamps(recorder.events), service.stats.events) == ([2], 1)


def test_a_muted_error_is_logged_and_a_muted_stop_is_not_sent(memory, service, clock, caplog):
    memory.failures = ["ThrottlingException"]
    heard = []
    service.subscribe(id, heard.append, on_stop=heard.append)
    with service.on_error.muted(), service.on_stop.muted():
        service.start_polling("wf")
        clock.advance(0)
        assert service.stop_polling()
    assert heard == []
    assert "Trying again in 1 s" in caplog.text


@pytest.mark.parametrize(
    ("method", "reason"), [("stop_polling", StopReason.STOPPED), ("dispose", StopReason.DISPOSED)]
)
def test_ctrl_c_inside_on_stop_reaches_the_caller_and_the_run_still_closes(
    memory, service, clock, on_signal, method, reason
):
    def press_ctrl_c(reason):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    on_signal(signal.SIGINT, signal.default_int_handler)
    memory.put(1)
    service.subscribe(id, on_stop=press_ctrl_c)
    service.start_polling("wf", checkpoint="position")
    clock.advance(0)
    with pytest.raises(KeyboardInterrupt):
        getattr(service, method)()
    assert service.wait(5) is reason
    assert bool(service.on_stop.receivers) is (reason is StopReason.STOPPED)
    assert read_all("position") == []


@pytest.mark.parametrize(("since", "expected"), [(None, [1, 2]), (1, [2])])
def test_a_refused_since_is_forgotten_by_the_next_start(memory, make_service, since, expected):
    memory.put(1, 2)
    service = make_service(stop_on_permanent_error=True)
    recorder = EventRecorder(service)
    service.start_polling("wf", since="text", checkpoint="position")
    assert (service.wait(5), service.error.code) == (StopReason.SOURCE_ERROR, "WrongSince")
    service.start_polling("wf", since=since, checkpoint="position")
    assert (service.finish(5), service.error) == (StopReason.FINISHED, None)
    assert stamps(recorder.events) == expected


@pytest.mark.parametrize("method", ["stop_polling", "dispose"])
def test_a_last_save_that_fails_outranks_the_reason_for_stopping(memory, service, method):
    def save(text):
        if heard:
            raise OSError("The disk is full")

    def stop(event):
        heard.append(event.timestamp)
        getattr(service, method)()

    memory.put(1, 2)
    heard, store = [], MemoryStore()
    store.save = save
    service.subscribe(stop, heard.append, on_stop=heard.append)
    service.start_polling("wf", checkpoint=store)
    assert service.wait(5) is StopReason.SOURCE_ERROR
    assert isinstance(service.error, dynapoll.CheckpointError)
    assert heard == [1, service.error, StopReason.SOURCE_ERROR]


def signal_at(point, call):
    """Make a call, with SIGUSR1 at the ``point``-th place where Python could run a handler.

    False if the call had fewer such places. One that blocks gets SIGALRM.
    """
    passed = 0

    def count(frame, event, argument):
        nonlocal passed
        if event in {"call", "c_return"} and (passed := passed + 1) == point:
            signal.raise_signal(signal.SIGUSR1)

    signal.setitimer(signal.ITIMER_REAL, 10, 1)  # Repeated, since unwinding may block again.
    sys.setprofile(count)
    try:
        call()
    finally:
        sys.setprofile(None)
        signal.setitimer(signal.ITIMER_REAL, 0)
    return passed >= point


@pytest.mark.parametrize("interrupted", ["wait", "stop_polling"])
def test_a_signal_handler_can_stop_at_any_point_of_a_wait_or_another_stop(
    memory, clock, on_signal, interrupted
):
    # Not the fixture: disposing of a deadlocked service would hang before the failure is shown.
    service = dynapoll.DynamoDbPollingService(clock=clock)
    on_signal(signal.SIGUSR1, lambda *_: service.stop_polling(None))
    on_signal(signal.SIGALRM, lambda *_: pytest.fail("The stop in the handler never returned."))
    call = {"wait": lambda: service.wait(0.001), "stop_polling": service.stop_polling}[interrupted]
    reasons = []
    service.subscribe(id, on_stop=reasons.append)
    for point in itertools.count(1):
        service.start_polling("wf")
        clock.advance(0)
        if not signal_at(point, call):
            break
        assert service.wait(5) is StopReason.STOPPED
        assert reasons == [StopReason.STOPPED] * point
    service.dispose()
    assert point > 3


@pytest.mark.parametrize("interrupted", ["subscribe", "start_polling"])
def test_a_stop_from_a_handler_is_neither_lost_nor_stuck_at_any_point_of_other_calls(
    memory, service, clock, on_signal, interrupted
):
    def stop(*_):
        # If the interrupted call has woken the run already, let it go back to sleep first.
        threading.Event().wait(0.002)
        service.stop_polling(None)

    on_signal(signal.SIGUSR1, stop)
    on_signal(signal.SIGALRM, lambda *_: pytest.fail("The stop in the handler never returned."))
    argument = {"subscribe": id, "start_polling": "wf"}[interrupted]
    reasons, restarted_at = [], []
    service.subscribe(id, on_stop=reasons.append)
    for point in itertools.count(1):
        service.start_polling("wf")
        clock.advance(0)
        reasons.clear()
        if not signal_at(point, lambda: getattr(service, interrupted)(argument)):
            break
        if service.is_polling():
            # The stop came before start_polling had begun its work. It ended the run that was
            # going on, and a new one has rightly followed.
            restarted_at.append(point)
            eventually(lambda: reasons)
            assert reasons == [StopReason.STOPPED]
        else:
            assert service.wait(5) is StopReason.STOPPED
    assert point > 3
    # Only the first few points of start_polling come before it has begun its work.
    assert max(restarted_at, default=0) <= (point // 4 if interrupted == "start_polling" else 0)
