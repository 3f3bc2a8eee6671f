import json
import os
import shlex
import signal
import sys
import time
from decimal import Decimal

import pytest

from tests.support.servers import DYNAPOLL, free_port, process, run

T = 1_767_261_600_000  # 2026-01-01T10:00:00Z


def keys(result):
    return [json.loads(line)["timestamp"] for line in result.stdout.splitlines()]


def without_waiting(lines):
    """A first read that takes longer than an interval adds a line, as it may on a busy machine."""
    return [line for line in lines if not line.startswith("Waiting for events")]


def test_init_emit_and_tail(table):
    assert "Created" in run("init", "--table", "fresh-" + table.name).stdout
    assert "already exists" in run("init").stdout
    fields = [
        "n=0.10000000000000000001",
        'text="42"',
        "zip=007",
        "nan=NaN",
        'map={"a":[1]}',
        "eq=a=b",
    ]
    written = run("emit", "wf", "note", *fields).stdout + run("emit", "wf", "workflow_error").stdout
    result = run("tail", "wf")
    assert (result.returncode, result.stdout) == (1, written)
    assert without_waiting(result.stderr.splitlines()) == []
    item = json.loads(written.splitlines()[0], parse_float=Decimal)
    values = [item[name] for name in ("n", "text", "zip", "nan", "map", "eq")]
    assert values == [Decimal("0.10000000000000000001"), "42", "007", "NaN", {"a": [1]}, "a=b"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--no-follow"], [T, T + 1000, T + 2000]),
        (["--idle-timeout", "100ms", "--type", "other,absent"], [T + 2000]),
        (["--no-follow", "--since", T], [T + 1000, T + 2000]),
        (["--no-follow", "--since", "2026-01-01 11:00:01+01:00"], [T + 2000]),
    ],
)
def test_ending_without_a_terminal_event(moto_table, flags, expected):
    moto_table.put(T, T + 1000)
    moto_table.put(T + 2000, kind="other")
    result = run("tail", "wf", *flags)
    assert (result.returncode, keys(result)) == (0, expected)


def test_since_is_text_where_the_keys_are(moto_table):
    moto_table.remake(sort_key_prefix="any text")
    moto_table.put("1", "2026-01-01T10:00:00Z", "2026-01-01T10:00:01Z")
    assert keys(run("tail", "wf", "--no-follow", "--since", "2026-01-01T10:00:00Z")) == [
        "2026-01-01T10:00:01Z"
    ]
    assert run("tail", "wf", "--no-follow", "--since", "1").returncode == 2


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("tail wf --table absent", 3, "no table 'absent' in region us-east-1"),
        ("tail wf --partition-key id", 3, "partition_key='id'"),
        ("tail wf --endpoint-url http://127.0.0.1:{port}", 3, "Can't reach"),
        ("tail wf --timeout 0.2 --type none", 124, "after 0.2 s"),
        ("tail wf --timeout soon", 2, "--timeout must be"),
        ("tail wf --interval 0", 2, "the flag --interval"),
        ("tail wf --profile absent", 2, "absent"),
        ("tail wf --since yesterday", 2, "holds number values"),
        ("tail wf --since 2026-01-01", 2, "epoch milliseconds"),
        ("tail wf --checkpoint .", 2, "checkpoint ."),
        ("tail ''", 2, "empty"),
        ("emit wf note status", 2, "NAME=VALUE"),
        ("emit wf note --table absent", 3, "dynapoll init"),
    ],
)
def test_a_failure_is_one_line_and_a_status(dynalite_table, arguments, status, words):
    dynalite_table.put(1)
    result = run(*shlex.split(arguments.format(port=free_port())))
    [line] = without_waiting(result.stderr.splitlines())
    assert (result.returncode, result.stdout) == (status, "")
    assert words in line


@pytest.mark.parametrize(
    ("command", "module", "extra"),
    [("demo", "moto", "local"), ("changes serve", "waitress", "server")],
)
def test_a_missing_extra_is_named(command, module, extra):
    script = f"import sys; sys.modules[{module!r}] = None; from dynapoll.cli import main; main()"
    with process([sys.executable, "-c", script, *command.split()]) as child:
        [line] = child.stderr
        assert (child.wait(), f"dynapoll[{extra}]" in line, os.listdir()) == (2, True, [])


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_it_waits_flushes_outlasts_an_outage_and_stops_on_a_signal(
    moto_table, serve, number, status
):
    proxy = serve(healthy := lambda exchange: exchange.forward(moto_table.endpoint_url))
    flags = ["--checkpoint", "position", "--interval", "0.02", "--max-backoff", "0.02"]
    with process([*DYNAPOLL, "tail", "wf", *flags, "--endpoint-url", proxy.url]) as child:
        assert "Waiting for events of wf" in child.stderr.readline()
        proxy.answer = lambda exchange: exchange.reset()
        assert "Trying again in 0.02 s" in child.stderr.readline()
        moto_table.put(1)
        proxy.answer = healthy
        assert json.loads(child.stdout.readline())["timestamp"] == 1
        child.send_signal(number)
        assert child.wait(30) == status
    assert keys(run("tail", "wf", "--no-follow", *flags)) == []


def test_a_closed_pipe_is_quiet(moto_table):
    moto_table.fill(5, bulk="x" * 100_000)
    with process([*DYNAPOLL, "tail", "wf"]) as child:
        child.stdout.readline()
        child.stdout.close()
        assert (without_waiting(child.stderr), child.wait(30)) == ([], 0)


def test_the_terminal_view_and_its_timeline(moto_table, on_terminal):
    call = {"kind": "tool_call", "agent_name": "planner", "system": "erp", "operation": "stock"}
    moto_table.put(T, kind="agent_start", agent_name="planner", ttl=1)
    moto_table.put(T + 1000, **call, event_id="1", status="started", input={"sku": "A1"})
    moto_table.put(T + 2000, **call, event_id="1", status="failed", error_message="No")
    moto_table.put(T + 3000, **call, event_id="2", status="started")
    moto_table.put(T + 3500, **call, status="completed")
    moto_table.put(T + 4000, kind="agent_end", agent_name="planner", duration_ms=4000)
    moto_table.put(T + 5000, kind="workflow_complete")
    status, lines, raw = on_terminal("tail", "wf")
    assert (status, "\x1b[31m" in raw) == (0, True)
    assert without_waiting(lines) == [
        "2026-01-01 10:00:00.000  agent_start  planner",
        '2026-01-01 10:00:01.000  tool_call    planner  erp.stock started input={"sku":"A1"}',
        "2026-01-01 10:00:02.000  tool_call    planner  erp.stock failed No",
        "2026-01-01 10:00:03.000  tool_call    planner  erp.stock started",
        "2026-01-01 10:00:03.500  tool_call    planner  erp.stock completed",
        "2026-01-01 10:00:04.000  agent_end    planner  4.0 s",
        "2026-01-01 10:00:05.000  workflow_complete",
        "",
        "wf completed: 7 events in 5.0 s",
        f"{'planner':11} {'█' * 56}{' ' * 14} 4.0 s",
        f"{'  erp.stock':11} {' ' * 14}{'━' * 14}{' ' * 42} 1.0 s failed",
        f"{'  erp.stock':11} {' ' * 42}{'┄' * 28} unfinished",
        f"{'  erp.stock':11} {' ' * 49}━",
    ]


def test_odd_values_and_control_characters_stay_text(moto_table, on_terminal, monkeypatch):
    evil = "\x1b]0;title\x07\x9b2J\r\n\u202e"
    moto_table.put(-1, 10**37, kind=evil, agent_name=evil, **{evil: {evil: [b"\0", {1, 2}]}})
    moto_table.put(T, kind="agent_end", agent_name=evil, duration_ms=-(10**30), status=[1])
    moto_table.put(T + 1, kind="tool_call", operation=evil * 99, duration_ms=Decimal("1E+100"))
    moto_table.put_items([{"timestamp": T + 2}, {"timestamp": T + 3, "event_type": 5}])
    monkeypatch.setenv("NO_COLOR", "1")
    for flags, count in (([], 12), (["--json"], 6)):
        status, lines, raw = on_terminal("tail", "wf", "--no-follow", *flags)
        assert (status, len(lines), raw.replace("\r\n", "").isprintable()) == (0, count, True)
        assert flags or max(map(len, lines)) <= 100


def test_the_demo_shows_events_as_they_are_written_and_ends_by_itself(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    monkeypatch.setenv("DYNAPOLL_SORT_KEY", "not the demo's")
    with process([*DYNAPOLL, "demo"]) as child:
        first = json.loads(child.stdout.readline())
        seen_at = time.time()
        events = [first, *map(json.loads, child.stdout)]
        assert child.wait(30) == 0
    assert (len(events), events[-1]["event_type"]) == (22, "workflow_complete")
    assert seen_at * 1000 < events[-1]["timestamp"]


def test_local_prints_all_that_another_shell_needs():
    with process([*DYNAPOLL, "local", "--port", (port := free_port())]) as child:
        exports = dict(shlex.split(child.stdout.readline())[1].split("=") for _ in range(7))
        shell = {
            k: v for k, v in os.environ.items() if "_KEY" not in k and "REGION" not in k
        } | exports
        assert run("emit", "wf", "workflow_complete", env=shell).returncode == 0
        assert len(keys(run("tail", "wf", env=shell))) == 1
        assert "Choose another" in run("local", "--port", port).stderr
        child.send_signal(signal.SIGINT)
        assert child.wait(30) == 130
    assert run("tail", "wf", env=shell).returncode == 3
