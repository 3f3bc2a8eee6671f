"""Ctrl-C before a command has got going."""

import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.support.servers import DYNAPOLL

SCRIPT = [Path(sysconfig.get_path("scripts"), "dynapoll")]

# Python runs this before the command. The signal comes on entering one function.
SITECUSTOMIZE = """
import signal, sys

def watch(frame, event, argument):
    if frame.f_code.co_name == {function!r} and {module!r} in sys.modules:
        sys.setprofile(None)
        print("pressed", flush=True)
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.{handler})
sys.setprofile(watch)
"""


@pytest.fixture
def interrupt(tmp_path, monkeypatch):
    """Run a command, with Ctrl-C in the first call of ``function`` once ``module`` is loading."""

    def interrupt(command, module, function, handler="default_int_handler"):
        text = SITECUSTOMIZE.format(module=module, function=function, handler=handler)
        (tmp_path / "sitecustomize.py").write_text(text)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert result.stdout.startswith("pressed")
        return result.returncode, result.stderr.strip()

    return interrupt


@pytest.mark.parametrize("start", [DYNAPOLL, SCRIPT], ids=["module", "script"])
@pytest.mark.parametrize(
    ("module", "function"),
    [
        pytest.param("click", "<module>", id="importing"),
        pytest.param("click", "cb", id="in a callback of the import system"),
        pytest.param("click", "__set_name__", id="making a class"),
        pytest.param("dynapoll.cli", "parse_args", id="parsing"),
    ],
)
def test_ctrl_c_while_starting_exits_130_quietly(interrupt, start, module, function):
    assert interrupt([*start, "tail", "wf"], module, function) == (130, "")


@pytest.mark.parametrize("command", ["init", "emit wf note"])
def test_ctrl_c_while_a_command_imports_boto3_exits_130_quietly(interrupt, command):
    assert interrupt([*DYNAPOLL, *command.split()], "boto3", "__set_name__") == (130, "")


def test_a_command_started_with_ctrl_c_ignored_goes_on(interrupt):
    assert interrupt([*DYNAPOLL, "--version"], "click", "<module>", "SIG_IGN") == (0, "")
