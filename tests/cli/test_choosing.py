"""The flags that choose which events ``tail`` prints."""

import json
import shlex
from decimal import Decimal

from click.testing import CliRunner

from dynapoll.cli import main


def tail(arguments):
    return CliRunner().invoke(main, ["tail", "--no-follow", *shlex.split(arguments)])


def keys(arguments):
    result = tail(arguments)
    assert result.exit_code == 0, result.output
    return [json.loads(line)["timestamp"] for line in result.stdout.splitlines()]


def test_last_and_where(moto_table):
    moto_table.put(1, n=1, input={"files": ["a=b"], "rate": Decimal("0.1")})
    moto_table.put(2, n="1", **{"http.status": 500})
    moto_table.put(3, n=True, input=None, raw=b"\0")
    for flags, expected in {
        "wf -n 2": [2, 3],
        "wf --last 0": [],
        "wf --where n=1": [1, 2],
        "wf --where n=1.0": [1],
        "wf --where 'n=\"1\"'": [2],
        "wf --where n=true --where raw=AA==": [3],
        "wf --where input=null": [3],
        "wf --where input.files.0=a=b --where input.rate=0.10": [1],
        "wf --where n=1 --where http.status=500": [2],
        "--all --backfill --interval 0.01 --where http.status=500": [2],
    }.items():
        assert keys(flags) == expected, flags


def test_finding_nothing_gets_a_note_or_is_an_error(moto_table):
    moto_table.put(1)
    for flags, words in {
        "wf-typo": "no events of wf-typo",
        "wf --since 1": "no new events",
        "wf --where a=b": "matched",
    }.items():
        for more, status in (("", 0), (" --require-events", 3)):
            result = tail(flags + more)
            assert (result.exit_code, result.stdout, words in result.stderr) == (status, "", True)
    assert keys("wf --require-events") == [1]
    moto_table.put(2, kind="workflow_error")
    assert tail("wf --require-events --where a=b").exit_code == 1
