import os
import pty
import re
import select

import pytest

from tests.support.servers import DYNAPOLL, process


@pytest.fixture
def on_terminal(monkeypatch):
    """Run a command on a pseudo-terminal. Gives its status, its plain lines and its raw output."""
    for name, value in {"COLUMNS": "100", "TZ": "UTC", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)

    def run(*arguments, watch=lambda raw: None):
        ours, theirs = pty.openpty()
        raw = b""
        with process([*DYNAPOLL, *arguments], stdout=theirs, stderr=theirs) as child:
            while child.poll() is None or select.select([ours], [], [], 0)[0]:
                if select.select([ours], [], [], 0.05)[0]:
                    raw += os.read(ours, 65536)
                    watch(raw)
        os.close(ours), os.close(theirs)
        text = raw.decode()
        return (
            child.returncode,
            [line.rstrip() for line in re.sub(r"\x1b\[\d+m", "", text).splitlines()],
            text,
        )

    return run
