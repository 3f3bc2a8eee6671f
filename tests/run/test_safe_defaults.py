"""With no setting given, no event is passed over, and nothing unsafe is printed."""

import logging
import signal
import subprocess
import traceback

import attrs
import pytest

import dynapoll
from dynapoll import ConfigError, ReceiverError, StopReason
from dynapoll.changes import ChangesPoller
from dynapoll.testing import EventRecorder
from tests.run.test_process import python
from tests.support.memory import Gate, MemoryStore, stamps


def fail_at_2(event):
    if event.timestamp == 2:
        raise ValueError("not now")


@pytest.fixture
def events(memory):
    memory.put(1, 2, 3)


def rest_of(store):
    return stamps(dynapoll.follow("wf", 10, until=lambda: True, checkpoint=store))


@pytest.mark.usefixtures("events")
class TestAHandlerThatRaises:
    def test_stops_a_run_that_has_a_checkpoint_and_its_event_comes_again(self, service, clock):
        service.subscribe(fail_at_2, on_error=id)
        service.subscribe(id)
        service.start_polling("wf", checkpoint=(store := MemoryStore()))
        assert service.wait(10) is StopReason.RECEIVER_ERROR
        assert rest_of(store) == [2, 3]

    @pytest.mark.parametrize("hears_by", ["on_error", "on_stop"])
    def test_ends_only_its_own_subscription_if_it_would_hear(self, service, clock, hears_by):
        calls, heard = [], []
        service.subscribe(lambda e: calls.append(e) or fail_at_2(e), **{hears_by: heard.append})
        other = EventRecorder(service)
        service.start_polling("wf")
        clock.advance(0)
        assert (stamps(calls), stamps(other.events)) == ([1, 2], [1, 2, 3])
        assert service.is_polling()
        service.stop_polling()
        assert heard == (other.errors if hears_by == "on_error" else [StopReason.RECEIVER_ERROR])
        assert "subscription is ended" in str(*other.errors)

    def test_keeps_its_subscription_until_the_last_try(self, make_service, clock):
        service, calls, reasons = make_service(clock=clock, retries=1), [], []
        service.subscribe(lambda e: calls.append(e) or fail_at_2(e), on_stop=reasons.append)
        other = EventRecorder(service)
        service.start_polling("wf")
        clock.advance(0.9)
        assert (stamps(calls), reasons) == ([1, 2], [])
        clock.advance(0.1)
        assert (stamps(calls), reasons) == ([1, 2, 2], [StopReason.RECEIVER_ERROR])
        assert stamps(other.events) == [1, 2, 3]

    @pytest.mark.parametrize(
        ("hears", "others", "settings"),
        [
            (None, [id], {}),
            (id, [], {}),
            (id, [fail_at_2], {}),
            (id, [id], {"on_failure": "stop"}),
        ],
    )
    def test_stops_any_other_run(self, make_service, hears, others, settings):
        service = make_service(**settings)
        service.subscribe(fail_at_2, hears)
        for other in others:
            service.subscribe(other, id)
        service.start_polling("wf")
        assert service.wait(10) is StopReason.RECEIVER_ERROR
        assert service.error.event.timestamp == 2


async def coroutine(*_):
    pass


def generator(*_):
    yield


async def async_generator(*_):
    yield


@pytest.mark.usefixtures("events")
@pytest.mark.parametrize("lazy", [coroutine, generator, async_generator])
class TestAFunctionWhoseCodeNeverRuns:
    def test_is_refused_as_a_callback(self, service, lazy):
        with pytest.raises(TypeError, match="plain function"):
            service.subscribe(lazy)

    def test_has_failed_if_a_callback_returns_it(self, service, lazy):
        service.subscribe(lambda event: lazy(event))
        with pytest.raises(ReceiverError, match="has not run"):
            service.run("wf", checkpoint=(store := MemoryStore()))
        assert rest_of(store) == [1, 2, 3]

    def test_is_logged_if_on_stop_returns_it(self, service, lazy, caplog):
        service.subscribe(lambda event: service.stop_polling(), on_stop=lambda reason: lazy())
        service.run("wf")
        assert "has not run" in caplog.text

    def test_is_not_taken_for_true_by_until(self, lazy):
        with pytest.raises(TypeError, match="has not run"):
            list(dynapoll.follow("wf", 10, until=lambda: lazy()))

    @pytest.mark.parametrize("method", ["load", "save"])
    def test_is_not_taken_for_a_load_or_a_save(self, lazy, method):
        setattr(store := MemoryStore(), method, lazy)
        with pytest.raises(dynapoll.CheckpointError, match="has not run"):
            rest_of(store)


def test_run_returns_the_reason_and_puts_the_signal_handlers_back(memory, service):
    memory.put(1, kind="workflow_complete")
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    recorder = EventRecorder(service)
    assert (service.run("wf"), stamps(recorder.events)) == (StopReason.COMPLETED, [1])
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before


def test_run_raises_the_error_that_ended_it(memory, make_service):
    memory.failures = ["ResourceNotFoundException"]
    service = make_service(stop_on_permanent_error=True)
    service.subscribe(id, id)
    with pytest.raises(dynapoll.SourceError) as raised:
        service.run("wf")
    assert raised.value.code == "ResourceNotFoundException"


def test_run_is_refused_in_a_callback(events, service):
    service.subscribe(lambda event: service.run("wf"))
    with pytest.raises(ReceiverError, match=r"run\(\) in a callback would wait for itself"):
        service.run("wf")


@pytest.mark.parametrize(("name", "ending"), [("SIGTERM", "STOPPED"), ("SIGINT", "interrupted")])
def test_a_signal_stops_run_after_the_call_and_nothing_is_repeated(moto_table, name, ending):
    moto_table.put(1, 2, 3)
    script = f"""
        import signal, time
        def handle(event):
            os.kill(os.getpid(), signal.{name})
            while service.is_polling():
                time.sleep(0.01)
            print(event.timestamp)
        with dynapoll.DynamoDbPollingService() as service:
            service.subscribe(handle)
            try:
                print(service.run("wf", checkpoint="c.json").name)
            except KeyboardInterrupt:
                print("interrupted")
    """
    result = subprocess.run(python(script), capture_output=True, text=True, timeout=60)
    assert (result.stdout.split(), result.stderr) == (["1", ending], "")
    assert rest_of("c.json") == [2, 3]


def test_a_second_signal_does_not_wait_for_the_call(moto_table):
    moto_table.put(1)
    script = """
        import signal, time
        def handle(event):
            os.kill(os.getpid(), signal.SIGINT)
            while service.is_polling():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(600)
        with dynapoll.DynamoDbPollingService() as service:
            service.subscribe(handle)
            service.run("wf", checkpoint="c.json")
    """
    result = subprocess.run(python(script), capture_output=True, text=True, timeout=60)
    assert result.stderr.endswith("KeyboardInterrupt\n")
    assert rest_of("c.json") == [1]


def test_leaving_a_with_block_waits_for_a_slow_call_and_saves_it(events, monkeypatch, stack):
    monkeypatch.setattr("dynapoll.sinks.poller._DEFAULT_STOP_WAIT", 0.01)
    gate, store, logged = Gate(), MemoryStore(), []
    handler = logging.Handler("WARNING")
    handler.emit = lambda record: logged.append(record.getMessage()) or gate.open()
    logging.getLogger("dynapoll").addHandler(handler)
    stack.callback(logging.getLogger("dynapoll").removeHandler, handler)
    stack.callback(gate.open)
    with dynapoll.DynamoDbPollingService() as service:
        service.subscribe(gate.block)
        service.start_polling("wf", checkpoint=store)
        gate.wait_until_reached()
    assert logged == ["Polling wf is stopping, and waits for the handling of the event 'wf:1'."]
    assert rest_of(store) == [2, 3]


@pytest.mark.parametrize(("then", "warnings"), [("pass", 1), ("service.stop_polling(0)", 0)])
def test_a_script_that_ends_just_after_starting_is_told_of_run(then, warnings):
    script = f"""
        services = [dynapoll.DynamoDbPollingService() for _ in range(2)]
        dynapoll.get_dynamodb_resource()
        for service in services:
            service.subscribe(print, id)
            service.start_polling("wf")
            {then}
    """
    result = subprocess.run(python(script), capture_output=True, text=True, timeout=60)
    assert result.stderr.count("run() in its place, or wait()") == warnings


@pytest.mark.parametrize(
    ("make", "keyword"),
    [
        (dynapoll.follow_table, {"retries": 3}),
        (dynapoll.follow_table, {"workers": 4}),
        (dynapoll.follow_table, {"on_failure": "skip"}),
        (dynapoll.follow_table, {"sort_key_prefix": "EVENT#"}),
        (dynapoll.TablePoller, {"linger": 5}),
        (dynapoll.DynamoDbPollingService, {"workers": 4}),
        (dynapoll.DynamoDbPollingService, {"actions": "remove"}),
        (lambda **given: dynapoll.follow("wf", **given), {"retries": 3}),
        (lambda **given: dynapoll.follow("wf", **given), {"on_gap": "skip"}),
        (lambda **given: dynapoll.event_stream("wf", **given), {"lease": 5}),
        (lambda **given: ChangesPoller("http://127.0.0.1:1", **given), {"workers": 4}),
        (lambda **given: ChangesPoller("http://127.0.0.1:1", **given), {"region": "eu-west-1"}),
        (lambda **given: dynapoll.changes.open_change_log("c.db", **given), {"interval": 1}),
        (dynapoll.list_workflows, {"interval": 1}),
        (dynapoll.create_table, {"retries": 1}),
        (dynapoll.get_dynamodb_resource, {"retries": 1}),
    ],
)
def test_a_keyword_that_could_have_no_effect_is_refused(make, keyword):
    with pytest.raises(ConfigError, match=f"^{min(keyword)} has no effect in .* It is for "):
        make(**keyword)


def test_every_setting_is_refused_by_some_call():
    """So a new setting has to be given its scope."""
    refused = set()
    for name, value in attrs.asdict(dynapoll.Config()).items():
        for make in (dynapoll.get_dynamodb_resource, lambda **s: ChangesPoller("http://x", **s)):
            try:
                make(**{name: value})
            except ConfigError as error:
                refused |= {name} if "has no effect" in str(error) else set()
    assert refused == set(attrs.fields_dict(dynapoll.Config))


def test_settings_for_other_calls_may_come_from_a_config_or_the_environment(events, monkeypatch):
    monkeypatch.setenv("DYNAPOLL_WORKERS", "4")
    config = dynapoll.load_config(retries=3, on_failure="park")
    assert stamps(dynapoll.follow("wf", 10, until=lambda: True, config=config)) == [1, 2, 3]


def test_a_handlers_traceback_has_no_control_characters(events, service, caplog):
    def handle(event):
        raise ValueError("bad item: \x1b]0;owned\x07")

    def on_stop(reason):
        handle(None)

    service.subscribe(handle, on_stop=on_stop)
    with pytest.raises(ReceiverError) as raised:
        service.run("wf")
    assert type(raised.value.cause) is ValueError
    for text in (caplog.text, "".join(traceback.format_exception(raised.value))):
        assert "ValueError: bad item: \\x1b]0;owned\\x07" in text
        assert "in handle\n" in text
        assert "\x07" not in text
