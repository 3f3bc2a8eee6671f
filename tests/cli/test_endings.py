"""On a terminal, a workflow and its calls end as they do in the viewer."""

import re

import pytest

T = 1_767_261_600_000


@pytest.mark.parametrize("field", ["error_message", "error"])
def test_ls_gives_the_error_of_a_failure_that_clean_up_followed(dynalite_table, on_terminal, field):
    dynalite_table.put(1, kind="workflow_error", **{field: "No stock"})
    dynalite_table.put(*range(2, 7), kind="cleanup")
    _, (_, row), _ = on_terminal("ls", "--state", "failed")
    assert row.endswith("workflow_error: No stock")


def call(at, status, event_id=None, **fields):
    fields |= {"operation": "get", "status": status, "event_id": event_id}
    return {"timestamp": T + at, "event_type": "tool_call", **fields}


@pytest.mark.parametrize(
    ("calls", "notes"),
    [
        pytest.param(
            [call(0, "started", 1), call(100, "started", 2), call(300, "failed", 1)],
            ["300 ms failed", "unfinished"],
            id="numeric ids",
        ),
        pytest.param(
            [call(0, "started"), call(100, "started"), call(300, "failed", duration_ms=298)],
            ["300 ms failed", "unfinished"],
            id="a duration",
        ),
        pytest.param(
            [call(0, "started"), call(100, "started"), call(300, "failed"), call(400, "completed")],
            ["unpaired", "unpaired", "failed", ""],
            id="nothing to go by",
        ),
        pytest.param(
            [call(0, "started", "a"), call(100, "running", "a"), call(300, "failed", "a")],
            ["300 ms failed"],
            id="an update",
        ),
        pytest.param(
            [call(100 * n, s) for n, s in enumerate(["started", *["started", "completed"] * 2])],
            ["unpaired", "100 ms", "100 ms"],
            id="one that never ends",
        ),
        pytest.param(
            [call(100 * n, s, 1) for n, s in enumerate(["started", "failed", "retrying", "gone"])],
            ["300 ms gone 2 tries"],
            id="a retry and an unknown status",
        ),
        pytest.param(
            [call(0, "started", "a"), call(100, "uploading", "a"), call(300, "failed", "a")],
            ["300 ms failed"],
            id="an unknown update",
        ),
        pytest.param(
            [call(0, "started"), call(300, "timeout", error_message="Slow")],
            ["300 ms failed"],
            id="a timeout",
        ),
    ],
)
def test_the_timeline_pairs_a_calls_events(dynalite_table, on_terminal, calls, notes):
    dynalite_table.put_items(calls)
    _, lines, _ = on_terminal("tail", "wf", "--no-follow")
    assert [found[1] for line in lines if (found := re.search("[━┄]+ *(.*)", line))] == notes


def test_after_a_retry_tail_and_ls_both_say_completed(dynalite_table, on_terminal):
    dynalite_table.put(1, kind="workflow_error", error="No stock")
    dynalite_table.put(2, kind="workflow_complete")
    status, lines, _ = on_terminal("tail", "wf")
    assert (status, lines[-1]) == (0, "wf completed: 2 events")
    assert on_terminal("ls")[1][1].split()[1] == "completed"


def test_a_tables_summary_counts_a_retried_workflow_once(moto_table, on_terminal):
    moto_table.put(1, kind="workflow_error")
    moto_table.put(2, kind="workflow_complete")
    _, lines, _ = on_terminal("tail", "--all", "--backfill", "--no-follow", "--stream-delay", "0")
    assert "Workflows: 1 completed" in lines
