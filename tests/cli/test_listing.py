def test_ls_on_a_terminal_says_why_a_run_failed_and_keeps_text_as_text(dynalite_table, on_terminal):
    dynalite_table.put(1767261600000, kind="workflow_error", error_message="no\x1b[2J")
    status, (headings, row), _ = on_terminal("ls")
    assert (status, headings.split()[:2]) == (0, ["WORKFLOW", "STATE"])
    times = ["2026-01-01T10:00:00Z"] * 2
    assert row.split() == ["wf", "failed", *times, "workflow_error:", r"no\x1b[2J"]
