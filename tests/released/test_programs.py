"""Whatever a program written for a release may call or type is still accepted."""

import json
from pathlib import Path

import pytest

from tests.released import record

KINDS = ("POSITIONAL_OR_KEYWORD", "POSITIONAL_ONLY", "KEYWORD_ONLY")
# Defaults that were changed on purpose, each with an upgrade step in the changelog.
CHANGED = {"KEYWORD_ONLY actions=('insert', 'modify')": "KEYWORD_ONLY actions=None"}


def recorded(release, name):
    return json.loads((Path(__file__).with_name(release) / name).read_text())


def positional(parameters):
    return [p.split()[1].partition("=")[0] for p in parameters if p.startswith("POSITIONAL")]


def broken_calls(then, now):
    """How calls that suited the parameters ``then`` would fail, or change meaning, ``now``."""
    if positional(now)[: len(positional(then))] != positional(then):
        yield f"the order {positional(then)} has changed"
    # A parameter may gain a default, and one taken only by name or only by place may take both.
    widened = {p.replace("POSITIONAL_OR_KEYWORD", kind) for p in now for kind in KINDS}
    widened |= {p.partition("=")[0] for p in widened}
    yield from (f"{p} is gone or changed" for p in then if CHANGED.get(p, p) not in widened)
    names = {p.split()[1] for p in then}
    for p in now:
        if "=" not in p and not p.startswith("VAR") and p.split()[1] not in names:
            yield f"{p} is required"


@pytest.mark.parametrize("release", record.RELEASES[:2])
def test_every_public_name_takes_the_calls_that_it_took(release):
    then, now = recorded(release, "calls.json"), record.calls()
    assert then.keys() - now.keys() == set()
    assert [
        f"{name}: {problem}"
        for name, parameters in then.items()
        if parameters is not None
        for problem in broken_calls(parameters, now[name])
    ] == []


@pytest.mark.parametrize(
    ("release", "command"),
    [
        (release, command)
        for release in record.RELEASES[:2]
        for command in recorded(release, "commands.json")
    ],
)
def test_every_command_takes_the_flags_that_it_took(release, command):
    then, now = recorded(release, "commands.json")[command], record.commands()[command]
    widenings = {("required", "optional"), ("value", "values"), ("store", "append")}
    changes = {flag: (takes, now.get(flag)) for flag, takes in then.items()}
    assert {f: c for f, c in changes.items() if c[0] != c[1] and c not in widenings} == {}
    assert "required" not in {now[flag] for flag in now.keys() - then.keys()}
