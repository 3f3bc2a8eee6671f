"""The feed as dynapoll serves it."""

import json
import logging
from functools import partial
from typing import Any

import attrs

from dynapoll._shapes import expect
from dynapoll._times import format_time, now_micros, parse_time
from dynapoll.changes.board import OFF_THE_BOARD, Place, merge
from dynapoll.changes.client.source import FeedSource, expect_time
from dynapoll.changes.model import TYPES, Change
from dynapoll.changes.params import MOST_AHEAD
from dynapoll.polling.source import Read

logger = logging.getLogger("dynapoll")


@attrs.frozen
class _Response:
    changes: list[Change]
    cursor: str
    has_more: bool
    view: str | None
    tag: str | None


class NativeSource(FeedSource):
    dialect = "dynapoll"

    def start_over(self) -> None:
        super().start_over()
        self._tag: str | None = None
        self._view: str | None = None
        self._board_is_stale = self._board_is_new = False
        # The head of a board that was loaded silently, while the cursor is still behind it.
        self._cache_head: str | None = None

    def _next_read(self) -> Read:
        if self._cursor is None or self._board_is_stale:
            return Read(partial(self._fetch, {}, None), self._take_board)
        # A cache from later on can't tell what a task was just after an earlier change.
        query = {"since": self._cursor, "include": self._cache_head and "task"}
        return Read(partial(self._fetch, query, self._tag), self._take_changes)

    def _fetch(self, query: dict[str, str | None], tag: str | None) -> _Response | None:
        reply = self._transport.get(query | attrs.asdict(self._filter), tag)
        if (body := reply.body) is None:
            return None
        if "success" in body and "changes" not in body:
            raise self._transport.bad_reply(
                "it looks like Veritas Kanban's, whose dialect is 'veritas'"
            )
        try:
            return _Response(
                [_change(change) for change in expect(body["changes"], list)],
                expect_time(body["timestamp"]),
                body.get("hasMore") is True,
                None if body.get("view") is None else expect(body["view"], str),
                reply.tag,
            )
        except (KeyError, TypeError, ValueError) as cause:
            raise self._transport.bad_reply("a field is missing or of the wrong type") from cause

    def _take_board(self, board: _Response) -> None:
        self._tasks = self._merged({}, board.changes)
        self._board_is_new, self._board_is_stale = self._board_is_stale, False
        self._view, self._tag = board.view, None
        self._unsaved = True
        if self._cursor is not None or self._since is not None:
            self._cache_head = board.cursor
        if self._cursor is not None:
            return  # The changes since the cursor are still to be asked for, in the new view.
        if self._since is not None:
            # From the board's head at the latest, or the cache would miss what lies between.
            self._cursor = format_time(min(self._since, parse_time(board.cursor)))
            if self._since > max(now_micros(), parse_time(board.cursor)) + MOST_AHEAD:
                logger.warning(
                    "since is in the future, so nothing is delivered until then. Check its time "
                    "zone; a time without one is read as UTC."
                )
        else:
            self._pending += board.changes
            self._cursor, self._tag, self._caught_up = board.cursor, board.tag, not board.has_more

    def _take_changes(self, response: _Response | None) -> None:
        assert self._cursor is not None
        board_was_new, self._board_is_new = self._board_is_new, False
        if response is None:
            self._caught_up = True
            return
        if response.view != self._view:
            # Replicas with different keys files may never agree, so only one try comes at once.
            self._board_is_stale, self._caught_up = True, board_was_new
            if board_was_new:
                logger.warning(
                    "The feed's view keeps changing. Do its replicas have the same keys?"
                )
            return
        was_at, now_at = parse_time(self._cursor), parse_time(response.cursor)
        changes = response.changes
        if response.view is not None:
            # Our server's stamps are unique, so these can only be a cache's repeats.
            changes = [change for change in changes if parse_time(change.timestamp) > was_at]
        if changes:
            self._tasks = self._merged(self._tasks, changes)
        if (since := self._since) is not None:
            changes = [change for change in changes if parse_time(change.timestamp) > since]
            self._since = None if now_at >= since else since
        self._pending += changes
        self._tag = response.tag
        if self._cache_head is not None and now_at >= parse_time(self._cache_head):
            self._cache_head = None
        if now_at > was_at:
            self._cursor, self._unsaved = response.cursor, True
        # A server that says hasMore but doesn't move on must not make us spin.
        self._caught_up = not (response.has_more and now_at > was_at)

    def _merged(self, tasks: dict[str, str], changes: list[Change]) -> dict[str, str]:
        """The cache after these changes. Fills in each change's ``task`` on the way."""
        tasks = tasks.copy()
        for change in changes:
            if not change.task and not change.hidden:
                known = json.loads(tasks.get(change.task_id, "{}"))
                change.task.update(merge(known, change.type, change.data))
            if change.hidden or change.type in OFF_THE_BOARD:
                tasks.pop(change.task_id, None)
            elif change.type in TYPES:
                if self._filter.matches(Place.of(change.task)):
                    tasks[change.task_id] = json.dumps(change.task)
                else:
                    tasks.pop(change.task_id, None)
        return tasks

    def _dump(self) -> dict[str, Any]:
        return {"tag": self._tag, "view": self._view, "cache_head": self._cache_head}

    def _load(self, state: dict[str, Any]) -> None:
        tag, view = state["tag"], state["view"]
        self._tag, self._view = tag and expect(tag, str), view and expect(view, str)
        self._cache_head = state["cache_head"] and expect_time(state["cache_head"])


def _change(spelt: Any) -> Change:
    return Change(
        expect(spelt["type"], str),
        expect(spelt["taskId"], str),
        expect_time(spelt["timestamp"]),
        expect(spelt.get("data") or {}, dict),
        expect(spelt.get("task") or {}, dict),
        hidden=spelt.get("hidden") is True,
    )
