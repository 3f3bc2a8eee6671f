"""gevent patches threading after dynapoll was imported, as under ``gunicorn --preload``."""

import subprocess
import sys

import pytest

PROGRAM = """
from dynapoll import *
from {package} import *

import gevent.monkey

gevent.monkey.patch_all()


def loop(name):
    return [event.timestamp for event in follow("wf", 5, checkpoint=name)]


def service(name):
    heard = []
    with DynamoDbPollingService(interval=0.01) as poller:
        poller.subscribe(lambda event: heard.append(event.timestamp))
        poller.start_polling("wf", checkpoint=name)
        assert poller.wait(5) is StopReason.COMPLETED
        poller.start_polling("quiet", checkpoint=name + "-quiet")
        assert poller.wait(0.05) is None
        assert poller.stop_polling()
        assert poller.wait(0) is StopReason.STOPPED
    return heard


def from_two_greenlets(read):
    greenlets = [gevent.spawn(read, name) for name in ("first", "second")]
    return [greenlet.get() for greenlet in greenlets]


assert {read}("alone") == [1, 2, 3]
assert from_two_greenlets({read}) == [[1, 2, 3], [1, 2, 3]]
assert from_two_greenlets({read}) == [[], []], "the checkpoints weren't saved"
"""


@pytest.mark.parametrize(
    ("package", "read"),
    [("dynapoll", "loop"), ("dynapoll", "service"), ("dynapoll.changes", "loop")],
)
def test_polling_works_when_gevent_patches_after_the_import(moto_table, package, read):
    moto_table.put(1, 2)
    moto_table.put(3, kind="workflow_complete")
    command = [sys.executable, "-c", PROGRAM.format(package=package, read=read)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=40)
    assert result.returncode == 0, result.stderr
