import sys
import threading

import pytest

from dynapoll.testing import EventRecorder
from tests.support.memory import stamps
from tests.support.servers import complete

USERS_SUITE = """
import boto3, dynapoll, freezegun, moto, pytest
from dynapoll.testing import EventRecorder, ManualClock

@pytest.mark.parametrize("turn", range(2))
def test_each_test_starts_clean(dynapoll_service, dynapoll_table, turn):
    assert dynapoll_service is dynapoll.get_polling_service()
    assert dynapoll_service.get_current_workflow_id() is None
    recorder = EventRecorder(dynapoll_service)
    dynapoll_table.put({"workflow_id": "wf", "timestamp": turn})
    dynapoll_service.start_polling("wf")
    assert [event.timestamp for event in recorder.wait_for()] == [turn]
    dynapoll_table.fail_next(99, "AccessDeniedException")

@freezegun.freeze_time("2030-01-01")
def test_an_outage_under_frozen_time(dynapoll_table):
    dynapoll_table.fail_next(6, "ThrottlingException")
    event = dynapoll.emit("wf", "note")
    with dynapoll.DynamoDbPollingService(clock=(clock := ManualClock())) as service:
        recorder = EventRecorder(service)
        service.start_polling("wf")
        clock.advance(61)
    assert [error.retry_in for error in recorder.errors] == [1, 2, 4, 8, 16, 30]
    assert (recorder.events, event.timestamp) == ([event], 1893456000000)

def test_beside_mock_aws(dynapoll_table):
    event = dynapoll.emit("wf", "workflow_complete")
    with moto.mock_aws():
        assert boto3.client("dynamodb").list_tables()["TableNames"] == [dynapoll_table.name]
        assert list(dynapoll.follow("wf", 10)) == [event]
    assert list(dynapoll.follow("wf", 10)) == [event]

def test_nothing_is_left_behind():
    assert dynapoll.load_config() == dynapoll.Config()
"""


@pytest.mark.parametrize("flags", [[], ["-n", "2"]])
def test_a_users_suite(pytester, flags):
    pytester.makepyfile(USERS_SUITE)
    pytester.runpytest_subprocess(*flags).assert_outcomes(passed=5)


def test_a_poller_left_running_fails_its_test_and_no_other(pytester):
    pytester.makepyfile("""
        import dynapoll
        def test_leaks(dynapoll_table):
            dynapoll.DynamoDbPollingService().start_polling("forgotten")
        def test_next(dynapoll_table):
            pass
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=2, errors=1)
    result.stdout.fnmatch_lines(["*left a poller running: forgotten*"])


def test_an_assert_that_fails_in_a_callback_fails_its_test_and_no_other(pytester):
    pytester.makepyfile("""
        import dynapoll, pytest

        def wrong(_):
            assert "found" == "wanted"

        def fails(_):
            pytest.fail("not this event")

        def raises(_):
            raise ValueError

        def ignore(_):
            pass

        def deliver(callback, on_error=None, on_stop=None, **settings):
            dynapoll.emit("wf", "workflow_complete")
            with dynapoll.DynamoDbPollingService(linger=0, **settings) as service:
                service.subscribe(callback, on_error, on_stop=on_stop)
                service.start_polling("wf")
                service.wait(20)

        @pytest.mark.parametrize("callbacks", [
            [wrong], [wrong, ignore], [fails, ignore], [raises, wrong], [ignore, None, wrong]
        ])
        def test_fails(dynapoll_table, callbacks):
            deliver(*callbacks)

        def test_fails_though_skipped(dynapoll_table):
            deliver(wrong, ignore, on_failure="skip")

        def test_another_error_is_for_the_test_to_judge(dynapoll_table):
            deliver(raises, ignore)

        @pytest.fixture
        def late(dynapoll_table):
            yield
            deliver(wrong, ignore)

        def test_fails_in_teardown(late):
            pass
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=6, passed=2, errors=1)
    result.stdout.fnmatch_lines(['>*assert "found" == "wanted"'])


def test_the_embedded_server_outlives_a_ctrl_c_that_is_handled(pytester):
    pytester.makepyfile("""
        import os, signal, dynapoll
        def test_interrupted(dynapoll_table):
            signal.signal(signal.SIGINT, lambda *_: None)
            os.killpg(0, signal.SIGINT)  # A terminal signals the whole group.
            dynapoll_table.fail_next(1, "ThrottlingException")
            dynapoll.emit("wf", "note")
    """)
    result = complete([sys.executable, "-m", "pytest"], start_new_session=True)
    assert result.returncode == 0, result.stdout


def test_an_unused_plugin_imports_nothing_and_a_missing_extra_is_named(pytester):
    pytester.makepyfile("""
        import sys
        def test_unused():
            assert "dynapoll.testing.plugin" in sys.modules
            assert not {"boto3", "moto", "blinker", "dynapoll.config"} & set(sys.modules)
            sys.modules["moto"] = None
        def test_used(dynapoll_table):
            pass
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, errors=1)
    assert "dynapoll[local]" in result.stdout.str()


def test_a_recorder_waits_by_type_or_test_and_sorts_by_key(memory, service, clock):
    memory.put(2, 3)
    memory.put(4, kind="other")
    recorder = EventRecorder(service)
    service.start_polling("wf")
    assert stamps(recorder.wait_for("other")) == [4]
    memory.put(1)
    clock.advance(2)
    assert stamps(recorder.wait_for(lambda event: event.timestamp % 2, count=2)) == [3, 1]
    assert stamps(recorder.in_key_order()) == [1, 2, 3, 4]


def test_a_failed_wait_lists_what_did_arrive(memory, service, clock):
    memory.put(7)
    memory.failures = ["ThrottlingException"]
    recorder = EventRecorder(service)
    service.start_polling("wf")
    clock.advance(1)
    with pytest.raises(
        AssertionError, match=r"(?s)1 'done' event.*'note' at 7.*ThrottlingException"
    ):
        recorder.wait_for("done", timeout=0.01)


def test_one_clock_drives_several_pollers_in_small_steps(memory, make_service, clock):
    services = [make_service(clock=clock, interval=interval) for interval in (0.3, 1)]
    for service in services:
        EventRecorder(service)
        service.start_polling("wf")
    for _ in range(30):
        clock.advance(0.1)
    assert [service.stats.polls for service in services] == [11, 4]
    with pytest.raises(ValueError, match="advance"):
        clock.advance(-1)


def test_a_wait_fails_with_the_reason_once_the_run_has_ended(memory, service):
    memory.put(1, kind="workflow_complete")
    recorder = EventRecorder(service)
    service.start_polling("wf")
    with pytest.raises(AssertionError, match=r"(?s)got 0 before .* COMPLETED.*workflow_complete"):
        recorder.wait_for("note", timeout=10)
    with pytest.raises(AssertionError, match=r"1 error.* COMPLETED"):
        recorder.wait_for_errors(timeout=10)
    assert stamps(recorder.wait_for()) == [1]


def test_a_wait_names_the_error_that_ended_the_run(memory, make_service):
    memory.failures = ["AccessDeniedException"]
    recorder = EventRecorder(service := make_service(stop_on_permanent_error=True))
    service.start_polling("wf")
    with pytest.raises(AssertionError, match=r"ended as SOURCE_ERROR \(.+\)"):
        recorder.wait_for(timeout=10)


def test_a_wait_goes_on_before_the_first_start(service):
    with pytest.raises(AssertionError, match="Waited"):
        EventRecorder(service).wait_for(timeout=0.01)


@pytest.mark.parametrize("replaced", [False, True])
def test_a_wait_goes_on_while_a_callback_is_still_to_arrive(memory, service, stack, replaced):
    reached, released = threading.Event(), threading.Event()
    stack.callback(released.set)
    memory.put(1)
    service.subscribe(lambda event: (reached.set(), released.wait(20)))
    recorder = EventRecorder(service)
    service.start_polling("wf")
    assert reached.wait(20)
    if replaced:
        service.start_polling("other")
    service.stop_polling(timeout=0)
    with pytest.raises(AssertionError, match="Waited"):
        recorder.wait_for(timeout=0.2)
    released.set()
    assert stamps(recorder.wait_for()) == [1]


def test_the_marker_is_registered_and_its_mistakes_are_named(pytester):
    pytester.makepyfile("""
        import dynapoll, pytest
        mark = pytest.mark.dynapoll_table
        wrong = [
            mark("PK"),
            mark(sortkey="SK"),
            mark(sort_key_type="str"),
            mark(sort_key_format="iso", sort_key_type="number"),
        ]
        @pytest.mark.parametrize("case", [pytest.param(0, marks=each) for each in wrong])
        def test_wrong(dynapoll_table, case):
            pass
        def test_nothing_is_left_behind():
            assert dynapoll.load_config() == dynapoll.Config()
    """)
    result = pytester.runpytest_subprocess("--strict-markers", "--tb=short")
    result.assert_outcomes(passed=1, errors=4)
    result.stdout.fnmatch_lines(
        ["*take 'PK'*", "*take 'sortkey'*", "*binary, not 'str'*", "*needs sort_key_type='text'*"]
    )
