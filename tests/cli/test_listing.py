from freezegun import freeze_time

from dynapoll.cli import main


def test_ls_on_a_terminal_says_why_a_run_failed_and_keeps_text_as_text(dynalite_table, on_terminal):
    dynalite_table.put(1767261600000, kind="workflow_error", error_message="no\x1b[2J")
    status, (headings, row), _ = on_terminal("ls")
    assert (status, headings.split()[:2]) == (0, ["WORKFLOW", "STATE"])
    times = ["2026-01-01T10:00:00Z"] * 2
    assert row.split() == ["wf", "failed", *times, "workflow_error:", r"no\x1b[2J"]


@freeze_time("2026-06-01")
def test_ls_shows_a_time_as_one_and_a_large_version_as_it_is(moto_table, capsys, monkeypatch):
    moto_table.put(1_767_261_600, 2_147_483_647)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("NO_COLOR", "1")
    main(["ls"], standalone_mode=False)
    row = capsys.readouterr().out.splitlines()[1]
    assert row.split() == ["wf", "running", "2026-01-01T10:00:00Z", "2147483647", "note"]
