import pytest
from freezegun import freeze_time
from wcwidth import wcswidth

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


UUID = "0b6f2a4e-9c1d-4f7a-8e35-5d2c7b90a1f3"


@pytest.fixture
def listed(moto_table, capsys, monkeypatch):
    def lines(width):
        monkeypatch.setattr("sys.stdout.isatty", lambda: True)
        monkeypatch.setenv("NO_COLOR", "1")
        monkeypatch.setenv("COLUMNS", str(width))
        with freeze_time("2026-01-01T13:00:00Z"):
            main(["ls"], standalone_mode=False)
        printed = capsys.readouterr().out.splitlines()
        assert max(map(wcswidth, printed)) < width
        return printed

    return lines


@pytest.mark.parametrize(
    ("width", "times"),
    [(80, "3 h ago"), (100, "2026-01-01T10:00:00Z"), (120, "2026-01-01T10:00:00Z " * 2)],
)
def test_the_times_give_way_to_a_whole_id(moto_table, listed, width, times):
    moto_table.put(1767261600000, kind="workflow_complete", workflow_id=UUID)
    assert listed(width)[1].split() == [UUID, "completed", *times.split(), "workflow_complete"]


def test_a_long_id_or_error_gets_lines_of_its_own(moto_table, listed):
    error = "The query was refused. " * 5 + "The end."
    moto_table.put(1, kind="workflow_error", error_message=error, workflow_id="注文" * 5)
    moto_table.put(2, kind="k" * 200, workflow_id=UUID * 2)
    headings, failed, *wrapped, long_id, rest = listed(80)
    assert failed.split() == ["注文" * 5, "failed", "1", "workflow_error"]
    assert " ".join(line.strip() for line in wrapped) == error
    assert (long_id, rest.index("running")) == (UUID * 2, headings.index("STATE"))


def test_a_traceback_does_not_bury_the_list(moto_table, listed):
    moto_table.put(1, kind="workflow_error", error_message="x" * 5000)
    shown = "".join(line.strip() for line in listed(80)[2:])
    assert shown == "x" * 299 + "…"


@pytest.mark.parametrize("state", ["running", "failed"])
def test_a_filter_says_that_it_left_out_workflows_that_might_match(dynalite_table, capsys, state):
    dynalite_table.put(0, kind="workflow_error")
    dynalite_table.put(*range(1, 101))
    main(["ls", "--state", state], standalone_mode=False)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "Left out 1 workflow whose state is unknown" in printed.err
