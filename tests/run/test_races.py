"""Signals and late replies that land at an awkward moment for the loop's thread."""

import signal
import sys
import threading
from unittest import mock

import pytest

import dynapoll
from dynapoll import StopReason
from dynapoll.checkpoints.lease import Lease
from dynapoll.checkpoints.store import Store, StoreMaker
from dynapoll.testing import EventRecorder, ManualClock
from tests.support.memory import Gate, MemoryStore, stamps


@pytest.mark.parametrize("error", [SystemExit(3), TimeoutError("too long")])
def test_run_lets_out_what_the_programs_own_signal_handler_raises(memory, service, stack, error):
    def interrupt(*_):
        raise error

    def sleep(*_):
        signal.raise_signal(signal.SIGUSR1)

    stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, interrupt))
    stack.enter_context(pytest.MonkeyPatch.context()).setattr(ManualClock, "sleep", sleep)
    stack.callback(memory.hang_next_query().open)
    recorder = EventRecorder(service)
    with pytest.raises(type(error)):
        service.run("wf")
    assert (service.wait(0), recorder.errors) == (StopReason.STOPPED, [])


def test_a_second_ctrl_c_does_not_wait_for_a_hung_save_again(memory, service):
    def save(text):
        if recorder.events:
            tries.append(text)
            if len(tries) == 1:
                signal.raise_signal(signal.SIGINT)
                signal.raise_signal(signal.SIGINT)

    memory.put(1)
    recorder, store, tries = EventRecorder(service), MemoryStore(), []
    store.save = save
    with pytest.raises(KeyboardInterrupt):
        service.run("wf", checkpoint=store)
    assert len(tries) == 1


def test_ctrl_c_frees_a_file_that_was_just_locked(memory, monkeypatch):
    memory.put(1, kind="workflow_complete")
    with monkeypatch.context() as patch:
        patch.setattr(Lease, "granted", mock.Mock(side_effect=KeyboardInterrupt))
        interrupted = dynapoll.follow("wf", checkpoint="position")
        with pytest.raises(KeyboardInterrupt):
            next(interrupted)
    assert stamps(dynapoll.follow("wf", checkpoint="position")) == [1]


def test_a_late_failure_of_the_lease_does_not_change_why_a_run_ended(memory, make_service):
    class Failing(Store, StoreMaker):
        name, is_shared = "failing", True

        def _store(self):
            return self

        def read(self):
            return None

        def write(self, holder, text, *, is_whole):
            return True

        def renew(self, holder):
            keepers.append(threading.current_thread())
            gate.block()
            raise dynapoll.CheckpointError("The table is gone.")

    gate, keepers, service = Gate(), [], make_service(lease=1)
    service.subscribe(id)
    service.start_polling("wf", checkpoint=Failing())
    gate.wait_until_reached()
    assert service.stop_polling()
    gate.open()
    keepers[0].join(5)
    assert (service.wait(0), service.error) == (StopReason.STOPPED, None)


def test_an_exit_from_a_signal_handler_during_a_callback_skips_nothing(memory, make_service):
    memory.put(1, 2)
    service, got = make_service(on_failure="skip"), []
    with service.subscribe(lambda event: sys.exit(7)), pytest.raises(SystemExit):
        service.run("wf", checkpoint="place")
    service.subscribe(got.append)
    service.start_polling("wf", checkpoint="place")
    service.finish(10)
    assert [event.timestamp for event in got] == [1, 2]
