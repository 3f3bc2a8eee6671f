"""Sends one workflow to a browser as server-sent events.

"Stream" in this module means the body of that HTTP response, and not a table's stream. The body has
a message for each event and a last one named ``end``. While the workflow is quiet it has
heartbeats, which are comments that a browser ignores. A server learns that a tab has closed only
when a write fails, so the heartbeats are what ends polling for a closed tab. ``receipts`` explains
how a browser resumes.
"""

import contextlib
import json
from collections.abc import Generator
from typing import Any

from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import quoted
from dynapoll.config import Config, scopes, values
from dynapoll.config.loader import resolve
from dynapoll.errors import DynapollError, InputError
from dynapoll.events import Key, check_workflow_id
from dynapoll.run.loop import Run
from dynapoll.run.narration import log_error
from dynapoll.run.source import StopReason
from dynapoll.run.sync import WAIT_SLICE
from dynapoll.sinks.foreground import Foreground
from dynapoll.sinks.iteration import Iteration
from dynapoll.web.receipts import Receipt, Tally, read_receipt
from dynapoll.workflows.source import WorkflowSource

_HEARTBEAT = ":\n\n"
_CHUNK_SIZE = 65536


def event_stream(
    workflow_id: Key,
    last_event_id: str | None = None,
    heartbeat: float = 15,
    *,
    config: Config | None = None,
    **settings: Any,
) -> Generator[bytes, None, None]:
    """Returns the body of a ``text/event-stream`` response that follows one workflow.

    The body has a message for each event, with the item as JSON, and then one named ``end``. Check
    first that the user may see the workflow.

    ``last_event_id`` is the request's ``Last-Event-ID`` header, by which a browser resumes.
    ``config`` and ``settings`` are as for ``follow``. Polling starts at the first ``next`` and
    stops at ``close()``, which a WSGI server calls once a write has failed. So that a closed tab is
    noticed, a comment is sent after ``heartbeat`` seconds of quiet.

    Raises ``InputError`` for a bad id or heartbeat, and ``ConfigError`` for bad settings. Errors in
    reading the table are logged and not raised, and a permanent one ends the body.
    """
    stream = Stream.of(workflow_id, heartbeat, config, settings)
    return without_blanks(stream.chunks(last_event_id))


def with_heartbeats(
    texts: Generator[str, None, None], every: float
) -> Generator[bytes, None, None]:
    """Yields the texts as bytes, and a heartbeat after ``every`` seconds of quiet.

    While there is nothing to send, ``texts`` yields "" every ``WAIT_SLICE`` seconds. That becomes
    an empty chunk, which gives the caller a chance to stop.
    """
    yield _HEARTBEAT.encode()  # Most servers send the headers only with the first bytes.
    sent_at = real_monotonic()
    with contextlib.closing(texts):
        for text in texts:
            if text or real_monotonic() - sent_at >= every - WAIT_SLICE:
                yield (text or _HEARTBEAT).encode()
                sent_at = real_monotonic()
            else:
                yield b""


def without_blanks(chunks: Generator[bytes, None, None]) -> Generator[bytes, None, None]:
    """Yields the chunks that aren't empty. Closing the result closes ``chunks`` too."""
    with contextlib.closing(chunks):
        yield from filter(None, chunks)


class Stream:
    """Produces the server-sent events of one workflow, as ``chunks`` is iterated."""

    def __init__(self, workflow_id: Key, heartbeat: float, config: Config) -> None:
        check_workflow_id(workflow_id)
        try:
            self._heartbeat = values.positive_seconds(heartbeat)
        except ValueError as error:
            raise InputError(f"heartbeat must be {error}, not {quoted(heartbeat)}.") from None
        self._workflow_id = workflow_id
        self._config = config

    @staticmethod
    def of(
        workflow_id: Key, heartbeat: float, config: Config | None, settings: dict[str, Any]
    ) -> "Stream":
        """Returns a stream for a user's settings. By default, a permanent error ends it."""
        scopes.refuse_others("event_stream()", settings, *scopes.ONE_WORKFLOW)
        settings = {"stop_on_permanent_error": True} | settings
        return Stream(workflow_id, heartbeat, resolve(config, settings))

    def chunks(self, last_event_id: str | None) -> Generator[bytes, None, None]:
        """Returns the response's bytes, resuming from ``last_event_id`` if possible."""
        return with_heartbeats(self._texts(read_receipt(last_event_id)), self._heartbeat)

    def _texts(self, receipt: Receipt | None) -> Generator[str, None, None]:
        """Resumes from the receipt or, if that doesn't fit the table, starts from the beginning."""
        if not (yield from self._follow(receipt)):
            yield from self._follow(None)

    def _follow(self, unmatched: Receipt | None) -> Generator[str, None, bool]:
        """Reads the workflow from its start, skips the events of a receipt, and yields the rest.

        ``unmatched`` is the receipt, and becomes ``None`` once the events read so far match it.
        Returns False, having sent no event, if they never do.
        """
        source, tally = WorkflowSource(self._config, self._workflow_id), Tally(self._workflow_id)
        run = Run(source, self._config)
        # Errors are only logged. Their text names tables and roles, so a browser mustn't get it.
        sink = Iteration(run, Foreground(patience=WAIT_SLICE))
        try:
            with contextlib.closing(sink.pages()) as pages:
                for page in pages:
                    text = ""
                    for event in page:
                        tally.add(event)
                        if unmatched is None:
                            text += f"id: {tally.id}\ndata: {event.to_json()}\n\n"
                        elif tally.matches(unmatched):
                            unmatched = None
                        elif tally.has_passed(unmatched):
                            return False
                        if len(text) >= _CHUNK_SIZE:
                            yield text
                            text = ""
                    if unmatched and run.stats.polls > 1:
                        return False  # Everything stored has been read, with no match.
                    yield text
        except DynapollError as error:
            log_error(error)
            unmatched = None
        assert run.ending is not None
        # This process is exiting. With no ``end`` message, the browser reconnects to another.
        if run.ending.reason is StopReason.STOPPED:
            return True
        if unmatched is None:
            tally.end()
            reason = json.dumps({"reason": run.ending.reason.value})
            yield f"id: {tally.id}\nevent: end\ndata: {reason}\n\n"
        return unmatched is None
