"""What every store promises. A test class inherits one of these, and has a fixture ``target``."""

import re
import threading
from functools import partial

import pytest

from dynapoll import CheckpointError, StopReason, TablePoller, follow, follow_table
from dynapoll.changes import ChangesPoller, Grant, create_app, open_change_log
from dynapoll.checkpoints.store import Store
from dynapoll.testing import EventRecorder
from tests.changes import conftest as feeds
from tests.support.memory import Gate, stamps
from tests.support.servers import eventually
from tests.support.sources import Sources

LEASE = 1


def let_pass(seconds):
    """Leases run on real time."""
    threading.Event().wait(seconds)


class Fixtures:
    @pytest.fixture
    def sources(self, target, serve, monkeypatch):
        monkeypatch.delenv("AWS_ENDPOINT_URL_DYNAMODB_STREAMS", raising=False)
        sources = Sources()
        sources.settings = {
            "endpoint_url": serve(sources.answer).url,
            "table_name": sources.stream.name,
            "lease": LEASE,
            "interval": 0.05,
            "max_backoff": 0.1,
        }
        return sources

    @pytest.fixture
    def read_all(self, sources, target):
        def read_all(workflow="wf"):
            return stamps(
                follow(workflow, 30, until=lambda: True, checkpoint=target, **sources.settings)
            )

        return read_all

    @pytest.fixture
    def start(self, sources, target, make_service):
        """Gives a running poller, with its recorder as ``seen``."""

        def start(callback=None, **settings):
            poller = make_service(**sources.settings | settings)
            poller.seen = EventRecorder(poller)
            if callback:
                poller.subscribe(callback)
            poller.start_polling("wf", checkpoint=target)
            return poller

        return start

    @pytest.fixture
    def crash(self, monkeypatch):
        """Ends a poller and leaves its lease behind, as a killed process does."""

        def crash(poller):
            with monkeypatch.context() as patch:
                for store in Store.__subclasses__():
                    patch.setattr(store, "release", lambda self, holder: False)
                assert poller.stop_polling(20)

        return crash


class Contract(Fixtures):
    def test_a_workflow_resumes_and_finds_a_late_key(self, sources, read_all):
        sources.put(10, 20)
        assert read_all() == [10, 20]
        sources.put(15, 30)
        assert sorted(read_all()) == [15, 30]
        assert read_all() == []

    def test_a_table_resumes(self, sources, target):
        def read_after_writing(*keys):
            for key in keys:
                sources.stream.put({"workflow_id": "wf", "timestamp": key})
            return stamps(follow_table(30, lambda: True, "oldest", target, **sources.settings))

        assert read_after_writing(1, 2) == [1, 2]
        sources.stream.roll_over()
        assert read_after_writing(3) == [3]
        assert read_after_writing() == []

    def test_parked_events_and_those_that_finished_out_of_order_are_kept(self, sources, target):
        for workflow, key in (("parked", 1), ("cut short", 2), ("done", 3)):
            sources.stream.put({"workflow_id": workflow, "timestamp": key, "text": "\0" * 700})

        def handle(event):
            if event.workflow_id == "parked":
                raise ValueError
            if event.workflow_id == "cut short":
                eventually(lambda: poller.stats.unfinished == 2)
                poller.stop_polling()

        sources.stream.put({"workflow_id": "cut short", "timestamp": 4})
        sources.stream.put({"workflow_id": "done", "timestamp": 5})
        with TablePoller(on_failure="park", workers=3, **sources.settings) as poller:
            poller.subscribe(handle, id)
            poller.start_polling("oldest", target)
            assert poller.wait(30) is StopReason.STOPPED
        read = partial(follow_table, 30, lambda: True, checkpoint=target, **sources.settings)
        assert (stamps(read()), stamps(read())) == ([1, 4], [])

    def test_a_feed_resumes_with_its_board(self, target, stack):
        log = stack.enter_context(open_change_log("changes.db"))
        host = feeds.host.__wrapped__(stack)
        url = host(create_app(log, {"key": Grant("reader")}.get)).url

        def read_after(*change):
            log.record(*change)
            with ChangesPoller(url, "key") as poller:
                seen = EventRecorder(poller)
                poller.start_polling(checkpoint=target)
                assert poller.finish(30) is StopReason.FINISHED
            return [(change.type, change.task["title"]) for change in seen.events]

        assert read_after("task.created", "a", {"title": "Café"}) == [("task.created", "Café")]
        assert read_after("task.completed", "a") == [("task.completed", "Café")]

    def test_a_large_state_survives_many_saves_and_compactions(self, sources, read_all):
        sources.page_size = 100
        for first in range(10**15, 10**15 + 3000, 1000):
            sources.put(*(keys := range(first, first + 1000)))
            assert read_all() == list(keys)
        assert read_all() == []

    def test_another_sources_checkpoint_is_refused_and_left(self, sources, target, read_all):
        sources.put(1)
        read_all()
        with pytest.raises(CheckpointError, match=r"another workflow.*left as it is"):
            read_all("other")
        with pytest.raises(CheckpointError, match="one workflow, not of a whole table"):
            next(follow_table(30, checkpoint=target, **sources.settings))
        sources.put(2)
        assert read_all() == [2]


class SharedContract(Contract):
    @pytest.fixture
    def holder(self, sources, start):
        """It has delivered the event 1."""
        sources.put(1)
        holder = start()
        holder.seen.wait_for(timeout=20)
        return holder

    @pytest.mark.parametrize("ending", ["clean stop", "crash"])
    def test_a_second_stands_by_and_then_takes_over(
        self, sources, holder, start, crash, ending, caplog
    ):
        caplog.set_level("INFO", "dynapoll")
        second = start()
        sources.put(2)
        holder.seen.wait_for(count=2, timeout=20)
        assert (holder.stats.standing_by, second.stats.standing_by) == (False, True)
        assert (second.stats.polls, second.seen.events) == (0, [])
        crash(holder) if ending == "crash" else holder.stop_polling(20)
        sources.put(3)
        assert stamps(second.seen.wait_for(timeout=20)) == [3]
        assert (second.stats.standing_by, second.seen.errors) == (False, [])
        assert re.search("Standing by.*Took over.*Resuming", caplog.text, re.DOTALL)

    def test_a_clean_stop_frees_the_lease(self, start):
        start(lease=600).stop_polling(20)
        assert not start().stats.standing_by

    def test_a_slow_callback_keeps_the_lease(self, sources, start):
        sources.put(1, 2)
        gate = Gate()
        slow = start(gate.block)
        gate.wait_until_reached()
        second = start()
        let_pass(2 * LEASE)
        gate.open()
        assert stamps(slow.seen.wait_for(count=2, timeout=20)) == [1, 2]
        assert (second.stats.standing_by, second.seen.events, slow.seen.errors) == (True, [], [])

    def test_timeout_runs_while_standing_by_and_idle_timeout_does_not(
        self, sources, target, holder, start
    ):
        second = start(idle_timeout=0.3)
        with pytest.raises(TimeoutError):
            next(follow("wf", 0.6, checkpoint=target, **sources.settings))
        assert second.is_polling()
        holder.stop_polling(20)
        assert second.wait(20) is StopReason.IDLE

    def test_finish_waits_out_a_dead_holder(self, sources, holder, crash, read_all):
        crash(holder)
        sources.put(2)
        assert read_all() == [2]

    def test_finish_ends_with_an_error_if_the_holder_lives(self, holder, start, read_all):
        with pytest.raises(CheckpointError, match=r"is held by .*Stop that one"):
            read_all()
        second = start()
        assert second.finish(20) is StopReason.SOURCE_ERROR
        assert isinstance(second.error, CheckpointError)
        assert (holder.is_polling(), holder.seen.errors) == (True, [])
