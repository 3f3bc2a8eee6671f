"""Presents one workflow as a source, by joining its cursor to the reader that sends queries."""

from collections.abc import Collection
from functools import partial
from typing import Any, Self

from dynapoll._util.text import quoted
from dynapoll.checkpoints.delta import Delta
from dynapoll.config import Config
from dynapoll.events import DynamoDbEvent, Key, check_workflow_id, id_text
from dynapoll.run.plans import PlanReads
from dynapoll.run.source import DECISIONS, Source, SourceStep, StopReason
from dynapoll.workflows import reader, snapshot
from dynapoll.workflows.cursor import LOOK_BACK, POLL, Cursor
from dynapoll.workflows.position import WorkflowPosition
from dynapoll.workflows.queries import QueryReply
from dynapoll.workflows.schema import Schema, retry_with_table_keys
from dynapoll.workflows.start import PendingStart, parse_start


class WorkflowSource(Source[DynamoDbEvent]):
    """Making one does no I/O. It raises ``InputError`` for a wrong id, ``since`` or ``last``."""

    lanes: Collection[str] = (POLL, LOOK_BACK)
    default_start = "its first event"

    def __init__(
        self, config: Config, workflow_id: Key, since: object = None, last: object = None
    ) -> None:
        check_workflow_id(workflow_id)
        self.name = id_text(workflow_id)
        self.identity = {
            "workflow": self.name,
            "table": config.table_name,
            "sort key": config.sort_key,
            "sort key prefix": config.sort_key_prefix,
        }
        self._config = config
        self._workflow_id = workflow_id
        self._schema = self._assumed = Schema.assumed(config, workflow_id)
        self._reads = PlanReads()
        self._since = parse_start(since, last, config)
        self.given_start = None if since is None else f"since={quoted(str(since))}"
        if last is not None:
            self.given_start = f"last={last}"
        self.start_over()

    def next_step(self, lane: str, now: float) -> SourceStep[DynamoDbEvent]:
        if isinstance(step := self._cursor.next_step(lane, now), DECISIONS):
            return step
        read = partial(reader.read, workflow_id=self._workflow_id, query=step)
        # Once there is a position, the sort key's name must not change. The position holds values
        # of one attribute, and applying it to another would lose or repeat events.
        has_position = self._cursor.has_position
        request = partial(retry_with_table_keys, self._schema, read, keep_sort_key=has_position)
        plan = self._cursor.lanes[lane]
        return self._reads.read(plan, request, self._take_answer, is_poll=lane == POLL)

    def finish(self, reason: StopReason, now: float) -> None:
        self._cursor.finish(reason, now)

    def snapshot(self) -> dict[str, Any] | None:
        position = self._cursor.position
        if position.highest is None:
            return None
        return snapshot.dump(position) | snapshot.dump_keys(self._schema)

    def changes(self, saved: dict[str, Any]) -> Delta | None:
        if (change := snapshot.appended(self._cursor.position, self._schema, saved)) is None:
            return super().changes(saved)
        return change if any(change.values()) else None

    def id_of(self, event: DynamoDbEvent) -> str:
        return id_text(event.timestamp)

    def restore(self, stored: dict[str, Any]) -> None:
        schema = snapshot.load_keys(stored, self._assumed)
        self._start_at(
            snapshot.load(stored, schema.config, schema.partition(self._workflow_id)), None
        )
        self._schema = schema

    def start_over(self) -> None:
        self._start_at(WorkflowPosition(), self._since)

    def carry_on(self, previous: Self) -> None:
        """Takes over the position of an earlier run of the same workflow, which has ended.

        If that run stopped before it could apply its ``since`` or ``last``, and this run has
        neither, this run inherits it. One that the table's keys didn't suit is not inherited.
        """
        since, theirs = self._cursor.pending_start, previous._cursor.pending_start
        if since is None and theirs is not None and not theirs.refused:
            since = self._since = theirs
        self._schema = snapshot.load_keys(snapshot.dump_keys(previous._schema), self._assumed)
        self._start_at(previous._cursor.position, since)

    def _start_at(self, position: WorkflowPosition, since: PendingStart | None) -> None:
        self._cursor = Cursor(self._config, position, since)

    def _take_answer(self, answer: tuple[Schema, QueryReply]) -> QueryReply:
        """Keeps the schema with which a query worked, and returns the reply for the cursor."""
        self._schema, reply = answer
        if self._cursor.pending_start is not None:
            self._cursor.pending_start.config = self._schema.config
        return reply
