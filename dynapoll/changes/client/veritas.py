"""The source that reads a Veritas Kanban 6.1 server. It decides what to ask for, and when.

Veritas can't be asked for the board, has no working filters, and its ETags never match. So the
source gets the whole board by asking for everything since 1970, and filters it here. Veritas also
gives a write its timestamp a little before the write can be read. So each poll starts 2 s before
the last one ended, and repeated records are recognised by their ids.
"""

import json
import logging
from functools import partial
from typing import Any

import attrs
import msgspec

from dynapoll._util.times import format_time, parse_time
from dynapoll.changes.board import Place
from dynapoll.changes.client.source import FeedSource, checked_tasks
from dynapoll.changes.client.veritas_answer import SPRINT_ARCHIVED, VeritasAnswer, read_answer
from dynapoll.changes.client.veritas_board import Absent, Board, advance, begin
from dynapoll.changes.model import ARCHIVED
from dynapoll.run.source import Read

logger = logging.getLogger("dynapoll")

# Polling every 500 ms missed 13 new tasks in 100 without this overlap, and none with it.
_OVERLAP = 2_000_000
# Veritas cuts an answer off at this many records, and keeps the newest.
_MAX_RECORDS = 5000
# Only the whole board shows that a task has left without a record. The board is large, so it is
# read only once an hour.
_RELOAD_EVERY = 3_600_000_000


class _SavedVeritasState(msgspec.Struct):
    """This dialect's own part of a checkpoint's state."""

    others: dict[str, str]
    absent: list[tuple[str, str, int, dict[str, Any]]]  # A task's id, then its Absent's fields.
    seen: dict[str, int]
    stale: bool


class VeritasSource(FeedSource):
    """One run's copy of a Veritas board. The part that matches the filter is the cache of tasks."""

    dialect = "veritas"

    def start_over(self) -> None:
        super().start_over()
        self._board = Board()
        # The ids and times of the records that the next poll will repeat, because polls overlap.
        self._seen: dict[str, int] = {}
        self._board_is_stale = False

    def _next_read(self) -> Read:
        whole = self._cursor is None or self._board_is_stale
        return Read(partial(self._fetch, None if whole else self._start()), self._take)

    def _start(self) -> int | None:
        """Returns the time from which records are wanted, or ``None`` if all of them are."""
        return self._since if self._cursor is None else max(parse_time(self._cursor) - _OVERLAP, 0)

    def _fetch(self, start: int | None) -> VeritasAnswer:
        """Requests all since ``start``, or the whole board for ``None``, on a reader thread."""
        body = self._transport.get({"since": format_time(start or 0, "milliseconds")}).body
        try:
            return read_answer(body, whole=start is None)
        except (msgspec.ValidationError, KeyError, TypeError, ValueError) as cause:
            raise self._transport.bad_reply("a field is missing or of the wrong type") from cause

    def _take(self, answer: VeritasAnswer) -> None:
        """Takes in an answer, or discards it if it shows that the whole board must be read.

        That is so if the answer was cut off, if a sprint was archived (its record names no tasks),
        or if a new hour has begun.
        """
        start, records = self._start(), answer.records
        is_truncated = (
            len(records) >= _MAX_RECORDS and start is not None and records[0].time > start
        )
        if self._cursor is None:
            board, changes = begin(answer, self._filter, self._since)
        else:
            fresh = [r for r in records if r.id not in self._seen and r.time >= (start or 0)]
            hours = {parse_time(time) // _RELOAD_EVERY for time in (self._cursor, answer.until)}
            sprint_archived = any(record.kind == SPRINT_ARCHIVED for record in fresh)
            self._board_is_stale = not answer.whole and (
                is_truncated or sprint_archived or len(hours) > 1
            )
            if self._board_is_stale:
                return  # The whole board is requested at once, and comes with these records too.
            news = attrs.evolve(answer, records=fresh)
            board, changes = advance(self._board, news, self._filter, self._since)
        if is_truncated:
            logger.warning(
                "%s cut its answer at 5,000 records: comments before %s are lost, and so is why "
                "tasks left. Poll more often.",
                self._transport.url,
                format_time(records[0].time),
            )
        self._unsaved = answer.whole or board != self._board
        self._board, self._tasks = board, board.shown
        self._pending += changes
        self._cursor = max(self._cursor or answer.until, answer.until, key=parse_time)
        seen, start = self._seen | {record.id: record.time for record in records}, self._start()
        self._seen = {key: time for key, time in seen.items() if time >= (start or 0)}
        self._caught_up = True

    def _dump(self) -> dict[str, Any]:
        absent = [[key, a.kind, a.time, a.fields] for key, a in self._board.absent.items()]
        state = {"others": self._board.others, "absent": absent}
        return state | {"seen": self._seen, "stale": self._board_is_stale}

    def _load(self, state: dict[str, Any]) -> None:
        if "known" in state:
            state = state | self._from_first_release(state)
        saved = msgspec.convert(state, _SavedVeritasState)
        absent = {key: Absent(kind, time, fields) for key, kind, time, fields in saved.absent}
        self._board = Board(state["tasks"], checked_tasks(saved.others), absent)
        self._seen, self._board_is_stale = saved.seen, saved.stale

    def _from_first_release(self, state: dict[str, Any]) -> dict[str, Any]:
        """Returns the members that a checkpoint written by 0.1.0 lacks.

        That release kept every task it had heard of in ``known``. Its board may still hold tasks
        that have left, so the board is marked as stale.
        """
        others, absent = {}, []
        for task_id, text in checked_tasks(msgspec.convert(state["known"], dict[str, str])).items():
            fields = json.loads(text)
            if task_id in state["tasks"] or "id" not in fields:
                continue
            if self._filter.matches(place := Place.of(fields)):
                absent.append([task_id, ARCHIVED, 0, attrs.asdict(place)])
            else:
                others[task_id] = text
        return {"others": others, "absent": absent, "stale": True}
