"""Presents a whole table as a source, and measures how far behind it is.

The cursor decides each step, the reader makes the requests, and ``snapshot.py`` converts the
position for saving.
"""

import logging
from collections.abc import Callable, Collection
from functools import partial
from operator import attrgetter
from typing import Any, Self

import attrs

from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import quoted
from dynapoll._util.times import now_micros
from dynapoll.config import Config, values
from dynapoll.errors import ConfigError
from dynapoll.events import DynamoDbEvent
from dynapoll.run.plans import PlanReads
from dynapoll.run.source import DECISIONS, Backfilled, Read, Source, SourceStep, StopReason
from dynapoll.run.stats import BackfillProgress
from dynapoll.streams import snapshot
from dynapoll.streams.context import Context
from dynapoll.streams.cursor import TableCursor
from dynapoll.streams.position import Start, TablePosition
from dynapoll.streams.reader import Reader
from dynapoll.streams.requests import (
    DatedReply,
    Decode,
    GetRecords,
    Pause,
    Request,
    Scan,
    TableInfo,
)

logger = logging.getLogger("dynapoll")


class TableSource(Source[DynamoDbEvent]):
    """Without ``since`` or ``backfill``, it starts 5 to 6 seconds before it was made."""

    default_start = "now"
    partition_of = attrgetter("workflow_id")

    def __init__(
        self,
        config: Config,
        since: object = None,
        backfill: bool = False,
        on_partition_type: Callable[[str], None] = lambda kind: None,
        *,
        has_on_backfilled: bool = False,
        has_type_filter: Callable[[], bool] = lambda: False,
        needs_ids: bool = True,
    ) -> None:
        """Raises ``InputError`` if ``since`` or ``backfill`` is wrong. Makes no request.

        ``on_partition_type`` is called with the partition key's type (S, N or B) once the table has
        been described. ``has_type_filter`` says whether any consumer has given ``event_types``.
        Without ``needs_ids``, a backfill's events have an empty ``record_id``, which saves much
        CPU. That suits only a lone sink whose events are never parked.
        """
        self._needs_ids = needs_ids
        self._has_on_backfilled = has_on_backfilled
        self._has_type_filter = has_type_filter
        self._on_partition_type = on_partition_type
        self.name = config.table_name
        self.identity = {"stream of": config.table_name}
        self._config = config
        self._reader = Reader(config)
        self._reads = PlanReads()
        self._has_warned = False
        # Adding this to real_monotonic() gives the server's time. Each reply corrects it, and until
        # the first one, this machine's clock stands in.
        self._server_offset = now_micros() / 1e6 - real_monotonic()
        # The server's times at which the last finished event was written, and was finished.
        self._last: tuple[float, float] | None = None
        self._start = Start.of(since, backfill)
        if self._start == Start():
            self.began = self._reader.called_at + self._server_offset
        self.given_start = "backfill=True" if backfill else None
        if since is not None:
            self.given_start = f"since={quoted(str(since))}"
        self.start_over()

    @property
    def lanes(self) -> Collection[str]:
        return self._cursor.lanes

    @property
    def lag(self) -> float | None:
        return None if (last := self._last) is None else max(last[1] - last[0], 0)

    @property
    def behind(self) -> float:
        if (position := self._cursor.position) is None:
            return real_monotonic() - self._reader.called_at
        return max(real_monotonic() + self._server_offset - position.progress(), 0)

    @property
    def backfill(self) -> BackfillProgress | None:
        backfill = (position := self._cursor.position) and position.backfill
        return backfill.progress() if backfill else None

    @property
    def scan_units(self) -> float:
        return self._cursor.context.scan_units

    @property
    def owed_call(self) -> Backfilled | None:
        position = self._cursor.position
        if not (self._has_on_backfilled and position and position.owes_on_backfilled):
            return None
        done = partial(setattr, position, "owes_on_backfilled", None)
        return None if position.backfill else Backfilled(position.generation, done)

    def mark_progress(self) -> bool:
        if (position := self._cursor.position) is not None:
            position.handled_through = position.progress()
        return True

    def next_step(self, lane: str, now: float) -> SourceStep[DynamoDbEvent]:
        if isinstance(step := self._cursor.next_step(lane, now), DECISIONS):
            return step
        plan = self._cursor.lanes[lane]
        if isinstance(step, Pause):
            return Read(lambda: None, plan.answer, is_poll=False, delay=step.seconds, is_local=True)
        if isinstance(step, Decode):
            decode = partial(self._reader.read, attrs.evolve(step, needs_ids=self._needs_ids))
            return Read(decode, plan.answer, is_poll=False, is_local=True)
        request, is_poll = partial(self._read, step), isinstance(step, GetRecords)
        read = self._reads.read(
            plan, request, self._take_answer, is_poll=is_poll, cancel=self._reader.cancel
        )
        return attrs.evolve(read, is_counted=False) if isinstance(step, Scan) else read

    def _take_answer(self, answer: tuple[DatedReply, float]) -> DatedReply:
        reply, self._server_offset = answer
        if isinstance(reply, TableInfo):
            self._learn_of_table(reply)
        return reply

    def finish(self, reason: StopReason, now: float) -> None:
        self._cursor.finish(reason)

    def snapshot(self) -> dict[str, Any] | None:
        return None if (position := self._cursor.position) is None else snapshot.dump(position)

    def changes(self, saved: dict[str, Any]) -> dict[str, Any] | None:
        position = self._cursor.position
        return None if position is None else snapshot.changes(saved, position)

    def id_of(self, event: DynamoDbEvent) -> str:
        # An item has the same id in every backfill, and each must reach every subscriber.
        return f"{event.generation}:{event.record_id}"

    def restore(self, stored: dict[str, Any]) -> None:
        self._start_at(Start(), snapshot.load(stored))

    def start_over(self) -> None:
        self._start_at(self._start, None)

    def go_back_to(self, began: float) -> None:
        if self.began is not None and began < self.began:
            self._reader.called_at -= self.began - began
            self.began = began

    def carry_on(self, previous: Self) -> None:
        """Takes over from the same poller's previous run, so that nothing is missed or repeated.

        - If that run had a position, this one resumes from it. The exception is when that run
          stopped at a gap and this one was given a start of its own, which is then used.
        - If that run stopped before it had a position, this one inherits its start, so that "now"
          still means the first call. The exceptions are when this run was given a start of its own,
          and when the earlier start was refused, for example for being older than the stream.
        """
        theirs, is_told = previous._cursor, self._cursor.start != Start()
        if theirs.position is not None and not (theirs.context.is_dead_end and is_told):
            theirs.position.lineage.rewind()
            self._start_at(Start(), theirs.position)
        elif not (theirs.context.is_dead_end or is_told):
            self._reader = Reader(self._config, previous._reader.called_at)
            self._start, self.began = theirs.start, previous.began
            self.start_over()

    def _start_at(self, start: Start, position: TablePosition | None) -> None:
        context = Context(self.name, self._config.on_gap, self._has_on_backfilled)
        context.on_written_at = self._note_delivery
        context.filters_by_image = self._filters_by_image
        context.warn = partial(logger.warning, "Polling %s. %s", quoted(self.name))
        self._cursor = TableCursor(context, start, position)

    def _filters_by_image(self, table: TableInfo) -> bool:
        return self._has_type_filter() and self._config.type_attribute not in table.keys

    def _note_delivery(self, written_at: float) -> None:
        self._last = written_at, real_monotonic() + self._server_offset

    def _read(self, request: Request) -> tuple[DatedReply, float]:
        """Makes a request on a reader thread. Returns the reply and the server clock's offset."""
        reply = self._reader.read(request)
        return reply, reply.date - real_monotonic()

    def _learn_of_table(self, table: TableInfo) -> None:
        if table.stream is None:  # The user is told to turn one on, and a later run starts afresh.
            self.began = None
        if table.partition_type is not None:
            self._on_partition_type(table.partition_type)
        will_be_refused = self._config.on_gap == "backfill" or self._filters_by_image(table)
        if not (table.has_new_images or self._has_warned or will_be_refused):
            self._has_warned = True
            logger.warning(
                "The stream of %s has no new images, so events have only their keys. For whole "
                "items, replace it with a stream of NEW_AND_OLD_IMAGES.",
                quoted(self._config.table_name),
            )


def check_on_backfilled(config: Config, *, is_filtered: bool = False) -> None:
    """Raises ``ConfigError`` if these settings aren't safe to use with ``on_backfilled``.

    That callback deletes a copy's rows that the backfill didn't mark. So anything that could keep
    an event from the handler, such as a filter or a skip, could get a live item's row deleted.
    ``is_filtered`` says that the subscriber gave ``event_types`` or ``workflow_id``.

    ``on_failure="park"`` is allowed, because the callback isn't called while any event is parked.
    """
    if is_filtered:
        fault = "it can't go with event_types or workflow_id"
    elif config.actions not in {None, values.actions("all")}:
        fault = "it needs every action: leave out actions (--actions)"
    elif config.on_failure == "skip":
        fault = "it can't go with on_failure='skip'. Use 'stop' or 'park'"
    elif config.on_gap == "skip":
        fault = "it can't go with on_gap='skip'. Use 'backfill' or 'stop'"
    else:
        return
    raise ConfigError(f"on_backfilled promises that every item has been handled, so {fault}.")
