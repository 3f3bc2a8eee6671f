"""The demo's workflow: four agents on four threads, answering a support ticket."""

import contextlib
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any, Self

from dynapoll._monotonic import real_monotonic
from dynapoll._times import now_micros
from dynapoll.config import Config
from dynapoll.config.parts import events_table
from dynapoll.dynamodb.codec import encode_item
from dynapoll.dynamodb.write import TOKEN, new_token, put_new
from dynapoll.workflows.writer import emit


class _Cancelled(Exception):
    pass


class SampleWorkflow:
    """Writes from the start of a ``with`` block, and has stopped by its end."""

    def __init__(self, config: Config, place: int = 0) -> None:
        """Of several, each starts a little after the one in the ``place`` before."""
        self.id = f"ticket-{4127 + place}"
        self._delay = place * 0.7
        self._config = config
        self._cancelled = threading.Event()
        self._director = self._thread(self._direct)

    @property
    def has_ended(self) -> bool:
        return not self._director.is_alive()

    def __enter__(self) -> Self:
        self._director.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cancelled.set()
        self._director.join()

    def _direct(self) -> None:
        self._work(self._delay)
        with self._agent("triage", "Routes the ticket"):
            self._call("triage", "crm.lookup_user", 0.6)
        specialists = [self._thread(self._billing), self._thread(self._technical)]
        for specialist in specialists:
            specialist.start()
        for specialist in specialists:
            specialist.join()
        with self._agent("reply", "Writes the answer"):
            self._call("reply", "mail.send", 0.9)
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
        started = real_monotonic()
        self._emit("tool_call", agent, **call, status="started")
        self._work(seconds)
        outcome = {"status": "failed", "error_message": error} if error else {"status": "completed"}
        took = round((real_monotonic() - started) * 1000)
        self._emit("tool_call", agent, **call, **outcome, duration_ms=took)

    def _emit(self, event_type: str, agent: str, **fields: Any) -> None:
        emit(self.id, event_type, {"agent_name": agent, **fields}, config=self._config)

    def _work(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise _Cancelled

    def _thread(self, part: Callable[[], None]) -> threading.Thread:
        def play() -> None:
            with contextlib.suppress(_Cancelled):
                part()

        return threading.Thread(target=play, name="demo-agent", daemon=True)
