"""Real servers on loopback, for tests and benchmarks."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

from dynapoll._util.monotonic import real_monotonic
from tests.support import forked

ROOT = Path(__file__).parents[2]
DYNAPOLL = [sys.executable, "-m", "dynapoll"]


def eventually(condition, timeout=20):
    """Wait for what announces itself in no other way, and return its value."""
    began = real_monotonic()
    while not (value := condition()):
        waited = real_monotonic() - began
        assert waited < timeout, "the condition never came true"
        # Asking can be costly, so a long wait asks less often.
        threading.Event().wait(min(0.005 + waited / 10, 0.1))
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def process(command, **options):
    """A child that doesn't outlive the block."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with forked.popen(list(map(str, command)), **options) as child:
        try:
            yield child
        finally:
            child.kill()


@contextlib.contextmanager
def on_a_port(*command):
    """Run a server that takes --port, and give its port and process once it listens."""
    port = free_port()
    with process([*command, "--port", port], stdout=subprocess.DEVNULL, stderr=None) as child:
        _wait_for_port(port, child)
        yield port, child


def _wait_for_port(port, child):
    eventually(lambda: _listening(port) or child.poll() is not None, timeout=60)
    assert child.poll() is None, f"{child.args[0]} didn't start"


def find_dynalite():
    installed = shutil.which("dynalite", path=ROOT / ".ci/node_modules/.bin")
    return shutil.which("node") and (installed or shutil.which("dynalite"))


@contextlib.contextmanager
def dynalite():
    flags = ["--host", "127.0.0.1", "--createTableMs", "0", "--deleteTableMs", "0"]
    node = ["node", "--require", Path(__file__).with_name("outlive_resets.js")]
    with on_a_port(*node, find_dynalite(), *flags) as (port, _):
        yield f"http://127.0.0.1:{port}"


def find_ministack():
    return shutil.which("ministack", path=ROOT / ".ci/.venv/bin")


@contextlib.contextmanager
def ministack(folder):
    """Left to itself it would listen on every interface, and talk to Docker."""
    port = free_port()
    environment = {
        "BIND_HOST": "127.0.0.1",
        "GATEWAY_PORT": str(port),
        "SFTP_ENABLED": "0",
        "IOT_MTLS_ENABLED": "0",
        "DOCKER_HOST": f"unix://{folder}/no-docker",
        "AWS_ACCESS_KEY_ID": "fake",
        "AWS_SECRET_ACCESS_KEY": "fake",
        "AWS_EC2_METADATA_DISABLED": "true",
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "TMPDIR": str(folder),
    }
    with (
        open(folder / "log", "w") as log,
        process([find_ministack()], env=environment, cwd=folder, stdout=log, stderr=log) as child,
    ):
        _wait_for_port(port, child)
        yield f"http://127.0.0.1:{port}"


def complete(command, timeout=90, **options):
    """Runs a child to its end, and returns what ``subprocess.run`` would."""
    with process(command, **options) as child:
        outputs = child.communicate(timeout=timeout)
    return subprocess.CompletedProcess(command, child.returncode, *outputs)


def run(*arguments, **options):
    """The command line, to its end."""
    return complete([*DYNAPOLL, *arguments], **options)
