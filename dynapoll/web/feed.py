"""Sends the viewer's page for one workflow what it draws, as server-sent events.

A message with no name is an event. The others are:

- ``replay``: the workflow is about to be sent from its start. That happens on each connection, and
  after an outage, when writes land late and the table may even be a new one.
- ``whole``: the replay is over, so an event that wasn't in it is no longer in the table.
- ``spans``: changes to the timeline, as ``messages.SpanChanges`` gives them.
- ``status``: whether a read has worked yet, and the current error.
- ``end``: the workflow can't be followed any further.
"""

import contextlib
import json
from collections.abc import Generator, Iterator

import attrs

from dynapoll.dynamodb.failures import is_outage
from dynapoll.errors import DynapollError
from dynapoll.events import DynamoDbEvent, check_workflow_id
from dynapoll.run.loop import Run
from dynapoll.run.source import CaughtUp, Page, SourceStep, StopReason
from dynapoll.run.sync import WAIT_SLICE
from dynapoll.sinks.foreground import Foreground
from dynapoll.sinks.iteration import Iteration
from dynapoll.web import messages
from dynapoll.web.directory import Directory
from dynapoll.workflows.outcome import outcome_of
from dynapoll.workflows.source import WorkflowSource

_EVENTS_IN_A_CHUNK = 200


class Feed:
    """It goes on after a terminal event, since a run may be tried again under the same id."""

    def __init__(self, workflow_id: str, directory: Directory) -> None:
        check_workflow_id(workflow_id)
        schema = directory.keys()
        self._workflow_id = schema.partition(workflow_id)
        self._config = attrs.evolve(
            schema.config, complete_types=(), error_types=(), idle_timeout=None
        )
        self._with_endings, self._directory = schema.config, directory
        self._spans = messages.SpanChanges()
        # The last error, and the time of the last read that had worked before it.
        self._error: DynapollError | None = None
        self._failed_after: object = None
        self._has_read = self._is_whole = self._had_outage = False
        self._told = ""

    def texts(self) -> Generator[str, None, None]:
        source = None
        try:
            while True:
                previous, source = source, _Source(self._config, self._workflow_id)
                if previous and not self._had_outage:
                    source.carry_on(previous)
                else:
                    self._spans, self._is_whole = messages.SpanChanges(), False
                    self._had_outage = False
                    yield _message("replay", True)
                if (yield from self._until_swept(source)) is StopReason.STOPPED:
                    return  # This process is exiting.
        except DynapollError as error:
            self._error = error
            yield self._status() + _message("end", True)

    def _until_swept(self, source: "_Source") -> Generator[str, None, StopReason | None]:
        """Follows the workflow until an outage is over, or a new ending has had its closing sweep.

        An ending in a replay needs no sweep, because the events before it have only just been read.
        """
        run = Run(source, self._config)
        held: list[DynamoDbEvent] = []
        put_off: list[DynamoDbEvent] = []

        def on_error(error: DynapollError) -> None:
            self._error, self._failed_after = error, run.stats.last_success
            # Reading everything again would only make throttling worse.
            self._had_outage |= self._is_whole and is_outage(error)

        sink = Iteration(run, Foreground(on_error=on_error, patience=WAIT_SLICE))
        with contextlib.closing(sink.pages()) as pages:
            for page in pages:
                events, stats = list(page), run.stats
                if stats.last_success not in (None, self._failed_after):
                    self._error, self._has_read = None, True
                    if self._had_outage:
                        return None
                if held:
                    held += events
                elif self._is_whole and any(outcome_of(e, self._with_endings) for e in events):
                    held = events
                    run.finish()
                elif source.has_just_given_a_page and not source.has_caught_up:
                    # Ask for the next page first, so that it comes while this one is described.
                    put_off += events
                    continue
                else:
                    yield from self._described(put_off + events)
                    put_off.clear()
                if source.has_caught_up and not (stats.unfinished or self._is_whole):
                    self._is_whole = True
                    yield _message("whole", True)
                yield self._status()
        yield from self._described(sorted(put_off + held, key=lambda event: event.timestamp))
        return run.ending.reason if run.ending else None

    def _described(self, events: list[DynamoDbEvent]) -> Iterator[str]:
        for at in range(0, len(events), _EVENTS_IN_A_CHUNK):
            chunk = events[at : at + _EVENTS_IN_A_CHUNK]
            rows = [messages.of_event(event, self._with_endings, self._spans) for event in chunk]
            # So that the list agrees with this page when the reader goes back to it.
            self._directory.note_change(self._workflow_id, afresh=any(r["ending"] for r in rows))
            yield "".join(f"data: {json.dumps(row)}\n\n" for row in rows)
        if changes := self._spans.take():
            yield _message("spans", changes)

    def _status(self) -> str:
        """Returns a ``status`` message, or "" if it would repeat the last."""
        status = {"has_read": self._has_read, "error": self._error and str(self._error)}
        told, self._told = self._told, _message("status", status)
        return "" if told == self._told else self._told


class _Source(WorkflowSource):
    """A source that says whether it has yet read as far as the workflow's last event."""

    has_caught_up = has_just_given_a_page = False

    def next_step(self, lane: str, now: float) -> SourceStep[DynamoDbEvent]:
        step = super().next_step(lane, now)
        self.has_caught_up |= isinstance(step, CaughtUp)
        self.has_just_given_a_page = isinstance(step, Page)
        return step


def _message(name: str, data: object) -> str:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"
