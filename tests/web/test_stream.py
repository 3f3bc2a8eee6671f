"""``event_stream``: what a browser is sent, and what it is sent when it comes back."""

import contextlib
import itertools
import subprocess
import sys

import pytest

import dynapoll
from tests.support.servers import eventually
from tests.support.sse import messages, pollers

QUICK = {"interval": 0.01, "recheck_after": 0.02}


@pytest.fixture
def connect(memory, stack):
    def connect(last_id=None, **settings):
        chunks = dynapoll.event_stream("wf", last_id, **QUICK | settings)
        return messages(stack.enter_context(contextlib.closing(chunks)))

    return connect


def take(stream, count):
    return list(itertools.islice(stream, count))


def said(sent):
    return [message["data"].get("timestamp") or message["data"]["reason"] for message in sent]


def test_each_event_is_a_message_and_only_the_last_is_named(memory, connect):
    memory.put(1, 2)
    stream = connect()
    first, _ = take(stream, 2)
    assert first["data"] == {"workflow_id": "wf", "timestamp": 1, "event_type": "note"}
    memory.put(3, kind="workflow_error")
    rest = list(stream)
    assert said(rest) == [3, "failed"]
    assert [message.get("event") for message in [first, *rest]] == [None, None, "end"]


@pytest.mark.parametrize("had", [1, 2, 3, 4])
def test_a_reconnection_after_any_message_repeats_nothing(memory, connect, had):
    memory.page_size = 2
    memory.put(10, 20, 30)
    memory.put(25, kind="workflow_complete")
    whole = list(connect())
    assert said(whole) == [10, 20, 30, 25, "completed"]
    assert list(connect(whole[had - 1]["id"])) == whole[had:]


def test_a_late_event_that_was_sent_is_not_sent_again(memory, connect):
    memory.put(10, 30)
    stream = connect()
    take(stream, 2)
    memory.put(20)
    [late] = take(stream, 1)
    memory.put(40, kind="workflow_complete")
    assert said([late, *connect(late["id"])]) == [20, 40, "completed"]


def test_a_late_event_while_away_replays_everything(memory, connect):
    memory.put(10, 30)
    last = take(connect(), 2)[-1]["id"]
    memory.put(20, 40)
    memory.queries.clear()
    # With a minute between polls, it can't have waited for a second one.
    assert said(take(connect(last, interval=60), 4)) == [10, 20, 30, 40]


@pytest.mark.parametrize("ends", [False, True])
def test_a_key_that_has_expired_meanwhile_replays_what_is_left(memory, connect, ends):
    memory.put(10, 20)
    last = take(connect(), 2)[-1]["id"]
    del memory.items["wf", 20]
    memory.put(30, kind="workflow_complete" if ends else "note")
    assert said(take(connect(last), 2)) == [10, 30]


@pytest.mark.parametrize(
    "garbled", ["", "20", "20:zz", "\x00\n", "é:" + "0" * 32, "20:" + "f" * 32, "9" * 100_000]
)
def test_a_garbled_id_replays_from_the_start(memory, connect, garbled):
    memory.put(10, 20)
    memory.put(30, kind="workflow_complete")
    assert said(connect(garbled)) == [10, 20, 30, "completed"]


def test_text_breaks_no_message(dynapoll_table):
    text = "</script>\r\n\r\nevent: end\ndata: {}\n\n\u2028/../%"
    dynapoll.emit(text, "workflow_complete", {text: text})
    event, end = messages(dynapoll.event_stream(text, **QUICK))
    assert event["data"][text] == event["data"]["workflow_id"] == text
    assert end["data"] == {"reason": "completed"}


def test_a_quiet_stream_sends_comments_and_closing_it_frees_its_poller(memory):
    chunks = dynapoll.event_stream("wf", heartbeat=0.05, interval=60)
    assert pollers() == []
    assert take(chunks, 3) == [b":\n\n"] * 3
    assert pollers() != []
    chunks.close()
    eventually(lambda: not pollers())


def test_heartbeats_go_on_while_a_request_hangs(memory):
    gate = memory.hang_next_query()
    with contextlib.closing(dynapoll.event_stream("wf", heartbeat=0.05)) as chunks:
        assert take(chunks, 3) == [b":\n\n"] * 3
        gate.wait_until_reached()
    gate.open()


AT_EXIT = """
import atexit
atexit.register(lambda: print(*chunks))  # It runs after dynapoll's own, which stops the pollers.
import dynapoll
chunks = dynapoll.event_stream("wf")
while b"data" not in next(chunks):
    pass
"""


def test_a_server_that_exits_does_not_tell_the_browser_to_stop(dynapoll_table):
    dynapoll.emit("wf", "note")
    result = subprocess.run([sys.executable, "-c", AT_EXIT], capture_output=True, timeout=60)
    assert (result.stdout, result.stderr) == (b"\n", b"")


def test_a_passing_error_is_only_logged(memory, connect, caplog):
    memory.failures.append("InternalServerError")
    memory.put(1, kind="workflow_complete")
    assert said(connect(max_backoff=0.01)) == [1, "completed"]
    assert "InternalServerError" in caplog.text


def test_a_permanent_error_ends_it_and_its_text_stays_on_the_server(memory, connect, caplog):
    memory.failures.append("AccessDeniedException")
    [end] = connect("20:" + "f" * 32)
    assert (end["event"], end["data"]) == ("end", {"reason": "source_error"})
    assert "workflow-events" in caplog.text


@pytest.mark.parametrize(
    ("workflow", "options", "cause"),
    [("", {}, "id is empty"), ("wf", {"heartbeat": 0}, "heartbeat"), ("wf", {"since": 1}, "since")],
)
def test_a_mistake_is_raised_before_any_byte_is_sent(workflow, options, cause):
    with pytest.raises(dynapoll.DynapollError, match=cause):
        dynapoll.event_stream(workflow, **options)
