"""What needs a whole process: imports, exit, Ctrl-C and fork."""

import signal
import subprocess
import sys
import textwrap

import pytest

import dynapoll
from tests.support.servers import process


def python(script):
    return [sys.executable, "-c", "import dynapoll, os, sys\n" + textwrap.dedent(script)]


def output(script):
    result = subprocess.run(python(script), capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_importing_starts_nothing_and_leaves_boto3_and_the_extras_alone():
    assert output("""
        from dynapoll import *
        from dynapoll.changes import *
        from dynapoll.testing import *
        import threading
        heavy = {"boto3", "botocore", "moto", "werkzeug", "waitress", "limits", "django", "pytest"}
        print(threading.active_count(), *heavy & set(sys.modules))
    """) == ["1"]


def test_the_process_exits_with_a_poller_running(moto_table):
    moto_table.put(1)
    assert output("""
        from dynapoll.testing import EventRecorder
        service = dynapoll.DynamoDbPollingService(interval=3600)
        service.start_polling("wf")
        print(EventRecorder(service).wait_for(timeout=30)[0].key, service.is_polling())
    """) == ["wf:1", "True"]


def test_real_time_runs_even_if_dynapoll_is_first_imported_while_frozen(moto_table):
    assert output("""
        import freezegun
        with freezegun.freeze_time("2030-01-01"):
            events = dynapoll.follow("wf", 30, interval=0.01, idle_timeout=0.05)
            print(len(list(events)), events.reason.name)
    """) == ["0", "IDLE"]


@pytest.mark.parametrize(
    "wait",
    [
        "service.subscribe(id); service.start_polling('wf'); service.wait()",
        "list(dynapoll.follow('wf'))",
    ],
)
def test_ctrl_c_interrupts_a_wait_during_a_hung_request(serve, monkeypatch, wait):
    children = []

    def hang(exchange):
        children[0].send_signal(signal.SIGINT)
        exchange.rfile.read()

    monkeypatch.setenv("DYNAPOLL_ENDPOINT_URL", (server := serve(hang)).url)
    script = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        service = dynapoll.get_polling_service()
        try:
            {wait}
        except KeyboardInterrupt:
            sys.exit(130)
    """
    with process(python(script)) as child:
        children.append(child)
        assert child.wait(30) == 130
    assert len(server.requests) == 1


def test_a_forked_child_works_and_its_parent_is_unharmed(table):
    table.put(1)
    assert output("""
        from dynapoll.testing import EventRecorder
        service = dynapoll.get_polling_service()
        recorder = EventRecorder(service)
        service.start_polling("wf", checkpoint="position.json")
        recorder.wait_for(timeout=30)
        parents_resource = dynapoll.get_dynamodb_resource()
        if not os.fork():
            print(service.is_polling(), dynapoll.get_dynamodb_resource() is parents_resource)
            dynapoll.emit("childs", "workflow_complete")
            service.start_polling("childs")
            print(service.wait(30).name)
            service.dispose()
            sys.exit()
        os.wait()
        try:
            next(dynapoll.follow("wf", checkpoint="position.json"))
        except dynapoll.CheckpointError:
            print("locked")
        dynapoll.emit("wf", "workflow_complete")
        print(service.wait(30).name, len(recorder.events), len(recorder.errors))
    """) == ["False", "False", "COMPLETED", "locked", "COMPLETED", "2", "0"]


def test_a_child_forked_inside_a_loop_does_not_hold_or_write_the_checkpoint(moto_table):
    moto_table.put(1, 2, 3)
    assert output("""
        def read():
            return dynapoll.follow("wf", until=lambda: True, checkpoint="position.json")
        go_on, let_go = os.pipe()
        for event in read():
            if event.timestamp == 2 and not os.fork():
                os.read(go_on, 1)
                sys.exit()
        print(len(list(read())))
        os.write(let_go, b"x")
        os.wait()
        print(len(list(read())))
    """) == ["0", "0"]


def test_a_fork_right_after_the_first_start_does_not_catch_boto3_half_imported(moto_table):
    assert output("""
        import signal
        service = dynapoll.get_polling_service()
        service.start_polling("wf")
        while "boto3" not in sys.modules:
            pass
        if not os.fork():
            signal.alarm(20)
            dynapoll.emit("wf", "note")
            os._exit(0)
        print(os.wait()[1])
    """) == ["0"]


def test_an_exit_in_the_middle_of_a_page_is_clean_and_repeats_nothing(moto_table):
    moto_table.fill(300)
    first = output("""
        import threading
        service, begun = dynapoll.get_polling_service(), threading.Event()
        service.subscribe(lambda event: (print(event.timestamp), begun.set(), os.sched_yield()))
        service.start_polling("wf", checkpoint="position")
        begun.wait()
    """)
    rest = dynapoll.follow("wf", until=lambda: True, checkpoint="position")
    assert [*map(int, first), *(event.timestamp for event in rest)] == list(range(1, 301))


def test_a_loop_that_is_still_open_at_exit_is_saved(moto_table):
    moto_table.put(1, 2, 3)
    script = 'events = dynapoll.follow("wf", checkpoint="position"); next(events), next(events)'
    assert output(script) == []
    rest = dynapoll.follow("wf", until=lambda: True, checkpoint="position")
    assert [event.timestamp for event in rest] == [2, 3]


def test_at_exit_a_slow_on_stop_is_not_cut_off(moto_table):
    assert output("""
        import time
        from dynapoll.testing import ManualClock
        service = dynapoll.DynamoDbPollingService(clock=(clock := ManualClock()))
        service.subscribe(id, on_stop=lambda reason: (time.sleep(1.5), print("flushed")))
        service.start_polling("wf")
        clock.advance(0)
    """) == ["flushed"]
