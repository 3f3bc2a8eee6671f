"""Runs the command line in a fork of a process that has already done its imports.

That skips most of a short command's work, while it still has its own state, signals and output.
A test that is about starting up, or about Python's own variables, needs a real process instead.
"""

import atexit
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.support.warm"])


def run(arguments, environment, timeout):
    """Returns what ``subprocess.run`` would, with the output as text."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "out"), Path(folder, "err")]
        child = _forks.Process(target=_main, args=[arguments, dict(environment), outputs])
        child.start()
        try:
            child.join(timeout)
            if child.is_alive():
                raise subprocess.TimeoutExpired(arguments, timeout)
        finally:
            child.kill()
            child.join()
        texts = (path.read_text(encoding="utf-8") for path in outputs)
        return subprocess.CompletedProcess(arguments, child.exitcode, *texts)


def _main(arguments, environment, outputs):
    from dynapoll.__main__ import main

    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["dynapoll", *arguments]
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # A fork of multiprocessing would skip them.
