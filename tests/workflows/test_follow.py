import threading
from itertools import islice

import pytest

from dynapoll import InputError, StopReason, follow
from dynapoll._util.monotonic import real_monotonic
from tests.support.memory import MemoryStore, stamps
from tests.support.servers import eventually


def polling_threads():
    return [thread for thread in threading.enumerate() if thread.name == "dynapoll-wf"]


def test_it_starts_at_the_first_next_and_ends_with_the_workflow(memory):
    memory.put(1)
    memory.put(2, kind="workflow_error")
    events = follow("wf")
    assert (polling_threads(), memory.queries, events.reason) == ([], [], None)
    assert next(events).timestamp == 1
    assert polling_threads() == []  # The loop is turned by this thread.
    assert (stamps(events), events.reason) == ([2], StopReason.FAILED)


@pytest.mark.parametrize("way", ["break", "raise", "with", "drop"])
def test_leaving_ends_the_thread_and_the_event_in_hand_comes_again(memory, way):
    memory.put(1, 2, 3)
    store = MemoryStore()
    events = follow("wf", checkpoint=store)
    if way == "break":
        for event in events:
            if event.timestamp == 2:
                break
    elif way == "raise":
        with pytest.raises(ZeroDivisionError):
            [1 / (event.timestamp - 2) for event in events]
    elif way == "with":
        with events:
            next(events), next(events)
    else:
        next(events), next(events)
        del events
    eventually(lambda: not polling_threads())
    assert stamps(follow("wf", checkpoint=store, until=lambda: True)) == [2, 3]
    assert store.threads == {threading.current_thread()}


def test_it_reads_no_further_than_the_page_in_hand(memory, clock):
    memory.put(1, 2, 3)
    memory.page_size = 1
    with follow("wf", clock=clock) as events:
        next(events)
        clock.advance(60)
        assert len(memory.queries) == 1


def test_the_timeout_is_for_the_whole_loop_even_during_a_hung_request(memory):
    gate = memory.hang_next_query()
    with pytest.raises(TimeoutError, match="'wf'"):
        list(follow("wf", timeout=0.5))
    gate.open()


def test_the_timeout_is_checked_inside_a_page_too(memory, monkeypatch):
    memory.put(1, 2)
    with follow("wf", timeout=30) as events:
        next(events)
        for module in ("sinks.foreground", "run.loop"):
            monkeypatch.setattr(f"dynapoll.{module}.real_monotonic", lambda: real_monotonic() + 31)
        with pytest.raises(TimeoutError):
            next(events)


def test_until_is_asked_on_our_thread_and_what_is_stored_by_then_arrives(memory):
    askers = []

    def until():
        askers.append(threading.current_thread())
        memory.put(100 - len(askers))
        return len(askers) == 5

    events = follow("wf", 10, until=until, interval=0.01)
    assert (sorted(stamps(events)), events.reason) == ([95, 96, 97, 98, 99], StopReason.FINISHED)
    assert set(askers) == {threading.current_thread()}


def test_stop_counts_the_event_in_hand_as_done(memory):
    memory.put(1, 2)
    events = follow("wf", checkpoint="position")
    assert [events.stop() for _ in events] == [None]
    assert stamps(follow("wf", checkpoint="position", until=lambda: True)) == [2]


def test_passing_errors_are_logged_and_outlived(memory, caplog):
    memory.put(1, kind="workflow_complete")
    memory.failures = ["ThrottlingException"] * 2
    assert stamps(follow("wf", 10, max_backoff=0.01)) == [1]
    assert caplog.text.count("throttling") == 2


@pytest.mark.parametrize("options", [{"timeout": -1}, {"timeout": "5"}, {"until": False}])
def test_bad_arguments_are_refused_at_once(options):
    with pytest.raises(InputError, match=next(iter(options))):
        follow("wf", **options)


def test_idleness_counts_from_the_first_next(memory, clock):
    events = follow("wf", 0.5, clock=clock, idle_timeout=10)
    clock.advance(60)
    with pytest.raises(TimeoutError):
        next(events)


def test_inside_with_it_is_a_plain_iterator_that_the_block_closes(memory, caplog):
    memory.put(*range(10))
    store = MemoryStore()
    with follow("wf", checkpoint=store, until=lambda: True) as events:
        parts = [stamps(islice(events, 3)) for _ in range(2)]
        for event in events:
            parts.append(event.timestamp)
            break
        parts.append(next(events).timestamp)
    assert (parts, list(events), caplog.text) == ([[0, 1, 2], [3, 4, 5], 6, 7], [], "")
    assert stamps(follow("wf", checkpoint=store, until=lambda: True)) == [7, 8, 9]


@pytest.mark.parametrize("ask_again", [list, lambda events: next(events, [])])
def test_outside_with_asking_a_loop_that_was_left_for_more_warns(memory, caplog, ask_again):
    memory.put(*range(10))
    events = follow("wf", until=lambda: True)
    assert (stamps(islice(events, 3)), caplog.text) == ([0, 1, 2], "")
    assert ask_again(events) == []
    assert "'with'" in caplog.text


def test_a_loop_that_ran_to_its_end_gives_no_warning(memory, caplog):
    events = follow("wf", until=lambda: True)
    assert (list(events), list(events), caplog.text) == ([], [], "")
