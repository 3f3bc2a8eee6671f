"""Writes the sample workflows that ``dynapoll demo`` shows.

In each, four agents answer a support ticket, and two of them work at the same time. The sample is
made to show what dynapoll copes with: one tool call fails and is tried again, and one event arrives
late, after events with higher sort keys.
"""

import contextlib
import threading
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.times import now_micros
from dynapoll.config import Config
from dynapoll.dynamodb.codec import encode_item
from dynapoll.dynamodb.target import events_table
from dynapoll.dynamodb.write import TOKEN, new_token, put_new
from dynapoll.workflows.writer import emit

# The series stops after about a quarter of an hour, because embedded DynamoDB slows as it fills.
_MOST_TICKETS = 100
_BOUNCE = "550 5.2.2 The mailbox of customer@example.com is full, so the answer wasn't sent."
# By tool, the fields of a call's start and of its end.
_DETAILS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    tool: ({"input": given}, {"output": got})
    for tool, given, got in [
        ("crm.lookup_user", {"email": "customer@example.com"}, {"id": 7, "plan": "team"}),
        ("erp.get_invoice", {"invoice": "INV-42"}, {"total": 118.5, "lines": ["seats", "tax"]}),
        ("kb.search", {"query": "can't log in", "limit": 2}, ["Expired sessions", "Two-factor"]),
        ("auth.reset_session", {"user": 7}, {"sessions_ended": 2}),
        ("mail.send", {"to": "customer@example.com", "text": "Try again now."}, {"queued": True}),
    ]
}


class Samples:
    """Writes tickets in the background. All its threads have stopped once ``close`` returns."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._cancelled = threading.Event()
        self._threads: list[threading.Thread] = []

    def start_ticket(self, number: int = 0, delay: float = 0) -> str:
        """Starts one ticket after ``delay`` seconds, and returns its workflow id."""
        ticket = _Ticket(self._config, self._work, number, in_full=False)
        self._threads.append(_start(partial(ticket.write, delay)))
        return ticket.id

    def start_series(self) -> None:
        """Starts one ticket after another, so that the viewer always has a live one to show."""

        def write() -> None:
            for number in range(_MOST_TICKETS):
                _Ticket(self._config, self._work, number, in_full=True).write(1 if number else 0)

        self._threads.append(_start(write))

    def have_ended(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def close(self) -> None:
        self._cancelled.set()
        for thread in self._threads:
            thread.join()

    def _work(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise _Cancelled


class _Cancelled(Exception):
    """Unwinds a ticket's threads once the samples are closed."""


def _start(part: Callable[[], None]) -> threading.Thread:
    def play() -> None:
        with contextlib.suppress(_Cancelled):
            part()

    thread = threading.Thread(target=play, name="demo-agent", daemon=True)
    thread.start()
    return thread


class _Ticket:
    """One workflow. ``in_full`` adds the calls' inputs and outputs, and fails every third one."""

    def __init__(
        self, config: Config, work: Callable[[float], None], number: int, *, in_full: bool
    ) -> None:
        self._config, self._work = config, work
        self.id = f"ticket-{4127 + number}"
        self._details = _DETAILS if in_full else {}
        self._fails = in_full and number % 3 == 1

    def write(self, delay: float) -> None:
        self._work(delay)
        with self._agent("triage", "Routes the ticket"):
            self._call("triage", "crm.lookup_user", 0.6)
        for specialist in [_start(self._billing), _start(self._technical)]:
            specialist.join()
        with self._agent("reply", "Writes the answer"):
            self._call("reply", "mail.send", 0.9, error=_BOUNCE if self._fails else None)
        if self._fails:
            emit(self.id, "workflow_error", config=self._config, error_message=_BOUNCE)
        else:
            emit(self.id, "workflow_complete", config=self._config, status="completed")

    def _billing(self) -> None:
        with self._agent("billing", "Checks the invoice"):
            self._call("billing", "erp.get_invoice", 1.0, error="Read timed out")
            self._call("billing", "erp.get_invoice", 0.7)
            self._work(0.8)

    def _technical(self) -> None:
        self._work(0.15)
        with self._agent("technical", "Finds the fault"):
            self._call("technical", "kb.search", 0.4)
            # Stamped now, but slow to arrive: billing's later events are read first. A bare
            # timestamp cursor would never see it.
            item = {"workflow_id": self.id, "event_type": "note", "agent_name": "technical"}
            stamp = now_micros() // 1000 + 1
            self._work(1.5)
            wire = encode_item(item | {"text": "sent over a slow link"}) | {TOKEN: new_token()}
            while not put_new(events_table(self._config), wire | encode_item({"timestamp": stamp})):
                stamp += 1
            self._call("technical", "auth.reset_session", 1.1)

    @contextlib.contextmanager
    def _agent(self, name: str, role: str) -> Iterator[None]:
        started = real_monotonic()
        self._emit("agent_start", name, role=role)
        self._work(0.2)
        yield
        self._work(0.2)
        self._emit("agent_end", name, duration_ms=round((real_monotonic() - started) * 1000))

    def _call(self, agent: str, tool: str, seconds: float, error: str | None = None) -> None:
        system, operation = tool.split(".")
        call = {"event_id": str(uuid.uuid4()), "system": system, "operation": operation}
        given, got = self._details.get(tool, ({}, {}))
        started = real_monotonic()
        self._emit("tool_call", agent, **call, status="started", **given)
        self._work(seconds)
        outcome = {"status": "completed", **got}
        if error:
            outcome = {"status": "failed", "error_message": error}
        took = round((real_monotonic() - started) * 1000)
        self._emit("tool_call", agent, **call, **outcome, duration_ms=took)

    def _emit(self, event_type: str, agent: str, **fields: Any) -> None:
        emit(self.id, event_type, {"agent_name": agent, **fields}, config=self._config)
