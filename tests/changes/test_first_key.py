"""The key that ``changes serve`` makes is shown on a terminal, and kept out of a log."""

import os
import pty
from pathlib import Path

import pytest

from tests.changes.conftest import Http
from tests.support.servers import DYNAPOLL, process

SERVE = [*DYNAPOLL, "changes", "serve", "--port", 0]


def said_until_serving(child):
    said = ""
    for line in child.stderr:
        said += line
        if line.startswith("Serving"):
            return said, Http(line.split()[1].removesuffix("/api/changes"))
    pytest.fail(said)


def test_without_a_terminal_the_key_goes_to_a_private_file():
    file = Path("keys.json.admin")
    file.write_text("The key of a keys file that has been deleted.")
    file.chmod(0o644)
    with process(SERVE) as child:
        said, feed = said_until_serving(child)
        assert feed.get(key=file.read_text().strip()).status == 200
        child.terminate()
        said += child.stdout.read() + child.stderr.read()
    assert (str(file) in said, "dpk_" in said, file.stat().st_mode & 0o777) == (True, False, 0o600)


def test_on_a_terminal_the_key_is_shown_and_stored_nowhere():
    ours, theirs = pty.openpty()
    with process(SERVE, stdout=theirs) as child, open(ours) as terminal:
        feed = said_until_serving(child)[1]
        key = next(line for line in terminal if line.startswith("dpk_"))
        assert feed.get(key=key.strip()).status == 200
    os.close(theirs)
    assert not Path("keys.json.admin").exists()


def test_no_keys_file_is_made_if_its_key_cannot_be_handed_over():
    Path("keys.json.admin").mkdir()
    with process(SERVE) as child:
        assert "can't be written" in child.stderr.readline()
        assert child.wait(30) == 2
    assert not Path("keys.json").exists()
