"""A Veritas Kanban server (6.1), read as the same eight types of change.

It has no board and no filters, its ETags never match, and it stamps a record a little before the
record can be read. So we read from 1970 for a board, filter here, and overlap each poll with the
last, telling repeats by their ids.
"""

import json
import logging
from functools import partial
from typing import Any

import attrs

from dynapoll._shapes import expect
from dynapoll._times import format_time, parse_time
from dynapoll.changes import model
from dynapoll.changes.board import OFF_THE_BOARD, Place, merge
from dynapoll.changes.client.source import FeedSource, expect_tasks, expect_time
from dynapoll.changes.client.veritas_activity import (
    Activity,
    change_data,
    creation_id,
    read_activity,
)
from dynapoll.changes.model import Change
from dynapoll.polling.source import Read

logger = logging.getLogger("dynapoll")

# At 500 ms a strict cursor missed 13 new tasks in 100; this overlap missed none.
_OVERLAP = 2_000_000
_MOST_ACTIVITY = 5000


@attrs.frozen
class _Response:
    whole: bool  # Read from 1970, so its snapshots are the board.
    until: str
    snapshots: dict[str, dict[str, Any]]
    activity: list[Activity]  # Oldest first.


class VeritasSource(FeedSource):
    dialect = "veritas"

    def start_over(self) -> None:
        super().start_over()
        # Archived tasks and those outside the filter too, to tell which activity is theirs.
        self._known: dict[str, str] = {}
        # Within the overlap, with their times: activity ids, and tasks that have left the filter.
        self._seen: dict[str, int] = {}
        self._left: dict[str, int] = {}
        self._board_is_stale = False

    def _next_read(self) -> Read:
        whole = self._cursor is None or self._board_is_stale
        return Read(partial(self._fetch, None if whole else self._start()), self._take)

    def _start(self) -> int | None:
        return self._since if self._cursor is None else max(parse_time(self._cursor) - _OVERLAP, 0)

    def _fetch(self, start: int | None) -> _Response:
        body = self._transport.get({"since": format_time(start or 0, "milliseconds")}).body
        try:
            changes = body["data"]["changes"]
            tasks = [*changes["tasks"]["created"], *changes["tasks"]["updated"]]
            activity = map(read_activity, reversed(expect(changes["activity"], list)))
            return _Response(
                start is None,
                expect_time(body["data"]["until"]),
                {expect(task["id"], str): task for task in tasks},
                sorted(activity, key=lambda item: item.time),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as cause:
            raise self._transport.bad_reply("a field is missing or of the wrong type") from cause

    def _take(self, response: _Response) -> None:
        until, start, activity = parse_time(response.until), self._start(), response.activity
        cut = len(activity) >= _MOST_ACTIVITY and start is not None and activity[0].time > start
        if cut:
            logger.warning(
                "%s cut its answer at 5,000 changes: those before %s are lost. Poll more often.",
                self._transport.url,
                format_time(activity[0].time),
            )
        # On the first read, older activity still teaches us which project a task was in.
        oldest = 0 if self._cursor is None else start or 0
        fresh = [item for item in activity if item.id not in self._seen and item.time >= oldest]
        changes = self._translate(fresh, response.snapshots)
        self._update_board(response, until)
        self._seen |= {item.id: item.time for item in activity}
        if start is None:
            changes = [_as_created(i, task, response.until) for i, task in self.tasks.items()]
            # A task can be read before its creation can.
            self._seen |= dict.fromkeys(map(creation_id, self._tasks), until)
        self._pending += changes
        self._unsaved = response.whole or bool(fresh)
        if self._cursor is None or until > parse_time(self._cursor):
            self._cursor = response.until
        self._seen, self._left = (
            {key: time for key, time in recent.items() if time >= until - 2 * _OVERLAP}
            for recent in (self._seen, self._left)
        )
        self._board_is_stale = cut and not response.whole
        self._caught_up = not self._board_is_stale

    def _translate(
        self, activity: list[Activity], snapshots: dict[str, dict[str, Any]]
    ) -> list[Change]:
        """The changes to deliver. Each is merged into what we know, for those that follow it."""
        first_status = {
            a.task_id: a.details.get("from") for a in activity[::-1] if a.changes_status
        }
        changes = []
        for item in activity:
            task_id, snapshot = item.task_id, snapshots.get(item.task_id, {})
            before = json.loads(self._known[task_id]) if task_id in self._known else dict(snapshot)
            if item.changes_status:
                before["status"] = item.details.get("from")
            data = change_data(item, before, snapshot)
            if item.type == model.CREATED and task_id in first_status:
                data["status"] = first_status[task_id]
            after = merge(before, item.type, data)
            if item.type in model.TYPES:
                self._known[task_id] = json.dumps(after)
            states = [after] if item.type == model.CREATED else [before, after]
            # The record of an edit doesn't say what changed, so it may be what moved the task.
            edited = item.record["type"] == "task_updated"
            if edited and snapshot:
                states.append(snapshot)
            wanted = any(map(self._may_match, states)) or (edited and task_id in self._left)
            if wanted and (self._since is None or item.time > self._since):
                changes.append(Change(item.type, task_id, item.timestamp, data, after))
        return changes

    def _may_match(self, fields: dict[str, Any]) -> bool:
        """Of a task that we have never seen whole, only what we know can rule a change out."""
        assumed = {} if "id" in fields else attrs.asdict(self._filter)
        return self._filter.matches(Place.of(assumed | fields))

    def _update_board(self, response: _Response, until: int) -> None:
        last_types = {a.task_id: a.type for a in response.activity if a.type in model.TYPES}
        tasks = {} if response.whole else self._tasks.copy()
        for task_id, task in response.snapshots.items():
            self._known[task_id] = json.dumps(task)
            if self._filter.matches(Place.of(task)):
                tasks[task_id] = self._known[task_id]
            elif tasks.pop(task_id, None):
                self._left[task_id] = until
        for task_id, kind in last_types.items():
            if kind in OFF_THE_BOARD:
                tasks.pop(task_id, None)
            if kind == model.DELETED:
                self._known.pop(task_id, None)
        self._tasks = tasks

    def _dump(self) -> dict[str, Any]:
        recent = {"seen": self._seen, "left": self._left}
        return recent | {"known": self._known, "stale": self._board_is_stale}

    def _load(self, state: dict[str, Any]) -> None:
        self._seen, self._left = (
            {key: expect(time, int) for key, time in state[name].items()}
            for name in ("seen", "left")
        )
        self._known, self._board_is_stale = (
            expect_tasks(state["known"]),
            expect(state["stale"], bool),
        )


def _as_created(task_id: str, task: dict[str, Any], until: str) -> Change:
    stamp = task.get("updated")
    return Change(
        model.CREATED, task_id, stamp if isinstance(stamp, str) else until, task, {**task}
    )
