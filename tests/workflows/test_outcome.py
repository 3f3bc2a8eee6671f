"""A poller and the listing agree on how a workflow ended, and neither guesses."""

import pytest

from dynapoll import StopReason, follow, list_workflows
from tests.support.memory import MemoryStore, stamps

FAILS, COMPLETES = "workflow_error", "workflow_complete"


def states():
    return [workflow.state for workflow in list_workflows()]


@pytest.mark.parametrize(
    ("first", "second", "outcome"), [(FAILS, COMPLETES, "completed"), (COMPLETES, FAILS, "failed")]
)
@pytest.mark.parametrize("is_resumed", [False, True])
def test_the_latest_ending_decides(moto_table, first, second, outcome, is_resumed):
    store = MemoryStore()
    moto_table.put(1, kind=first)
    before = stamps(follow("wf", 10, checkpoint=store)) if is_resumed else []
    moto_table.put(2)
    moto_table.put(3, kind=second)
    events = follow("wf", 10, checkpoint=store)
    assert before + stamps(events) == ([1, 2, 3] if is_resumed else [2, 1, 3])
    assert [events.reason.value] == states() == [outcome]


def test_an_earlier_ending_that_comes_late_changes_nothing(moto_table):
    store = MemoryStore()
    moto_table.put(5, kind=COMPLETES)
    moto_table.put(9)
    list(follow("wf", 10, checkpoint=store))
    for key, outcome in (3, "completed"), (7, "failed"):
        moto_table.put(key, kind=FAILS)
        events = follow("wf", 10, checkpoint=store)
        assert stamps(events) == [key]
        assert [events.reason.value] == states() == [outcome]


def test_a_run_ends_though_endings_keep_coming(memory):
    memory.put(1, kind=FAILS)
    memory.before_reply = lambda query: memory.put(len(memory.items) + 1, kind=COMPLETES)
    events = follow("wf", 10)
    list(events)
    assert events.reason is StopReason.COMPLETED


@pytest.mark.parametrize(("count", "state"), [(100, "running"), (101, "unknown")])
@pytest.mark.parametrize("prefix", [None, "E#"])
def test_running_means_that_no_event_is_an_ending(dynalite_table, count, state, prefix):
    dynalite_table.remake(sort_key_format="iso")
    dynalite_table.put(*(f"E#{n:03}" for n in range(count)))
    assert [w.state for w in list_workflows(state, sort_key_prefix=prefix)] == [state]
