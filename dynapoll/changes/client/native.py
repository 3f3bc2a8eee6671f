"""The source that reads a feed in dynapoll's own dialect.

It loads the board into its cache, and then asks for the changes since its cursor. Three things
complicate that:

- The user gave a ``since``. The board is then loaded *silently*: it fills the cache, but isn't
  delivered. The cache is ahead of the cursor until the changes reach the head that the log had when
  the board was read.
- The key's view changed, so the cache holds the wrong tasks. The board is loaded again, silently.
- The server answered 410, which means a gap. The source reports that, loads the board, and delivers
  its differences from the cache.
"""

import json
import logging
from collections.abc import Callable
from typing import Any

import attrs
import msgspec

from dynapoll._util.deadline import Cancel
from dynapoll._util.times import format_time, now_micros, parse_time
from dynapoll.changes.board import OFF_THE_BOARD, Filter, Place, merge
from dynapoll.changes.client.gaps import differences, gap_error
from dynapoll.changes.client.long_poll import LongPoll
from dynapoll.changes.client.responses import FeedResponse, parse_response
from dynapoll.changes.client.source import FeedSource
from dynapoll.changes.client.transport import HttpReply, Transport
from dynapoll.changes.model import TYPES, Change
from dynapoll.changes.wsgi.params import MAX_AHEAD
from dynapoll.errors import SourceError
from dynapoll.run.source import CaughtUp, Notice, Read, SourceStep, StopReason, Wait

logger = logging.getLogger("dynapoll")

# The outcomes of a request that have no response to take in: a 410, and being cancelled.
_GONE, _CANCELLED = "gone", "cancelled"
_Outcome = tuple[HttpReply, FeedResponse | None] | str


class _SavedCursor(msgspec.Struct):
    """This dialect's own part of a checkpoint's state."""

    tag: str | None
    view: str | None
    cache_head: str | None


class NativeSource(FeedSource):
    """One run's state. Its polls are paced by ``long_poll``, or else by the run's interval."""

    dialect = "dynapoll"

    def __init__(
        self,
        transport: Transport,
        filter: Filter,
        since: int | None,
        long_poll: LongPoll | None = None,
    ) -> None:
        self._long_poll = long_poll
        self._cancel = Cancel()
        super().__init__(transport, filter, since)

    def start_over(self) -> None:
        super().start_over()
        self._cancel()  # In case the server is holding a request.
        self._tag: str | None = None
        self._view: str | None = None
        # When the view changes, the board is stale until it is loaded again. It then counts as
        # reloaded until the next request for changes is answered.
        self._board_is_stale = self._board_was_reloaded = False
        # The head of a board that was loaded silently, until the changes have caught up with it.
        self._cache_head: str | None = None
        # Whether to ask the server if that head is a timestamp of its present log.
        self._must_verify_cache = False
        # After a 410, the gap must be reported, and then the board must be loaded.
        self._unreported_gap: SourceError | None = None
        self._must_recover = False
        # The last reply, until the LongPoll has been told of it.
        self._unpaced_reply: HttpReply | None = None
        # Whether the next poll follows at the LongPoll's pace, instead of after the interval.
        self._long_polls_again = False

    def next_step(self, lane: str, now: float) -> SourceStep[Change]:
        """Returns the next step, which also reports a gap and keeps long polls to their pace."""
        if (error := self._unreported_gap) is not None:
            self._unreported_gap = None
            return Notice(error)
        if (pace := self._long_poll) is None or self._finish_reason is not None:
            return super().next_step(lane, now)
        if (reply := self._unpaced_reply) is not None:
            has_news, self._unpaced_reply = bool(self._pending), None
            pace.answered(now, counts=reply.body is not None, has_news=has_news, rate=reply.rate)
        if self._pending or self._unsaved:
            return super().next_step(lane, now)
        if self._caught_up:
            self._caught_up = False
            return CaughtUp(again=pace.next_at if self._long_polls_again else None)
        return Wait(pace.next_at) if now < pace.next_at else self._next_read(pace.ask(now))

    def finish(self, reason: StopReason, now: float) -> None:
        """Ends the run after one more poll, and cancels a held request so as not to wait for it."""
        super().finish(reason, now)
        self._cancel()

    def _next_read(self, wait: float | None = None) -> Read:
        if self._must_recover:
            return self._read({}, None, self._recover_from_gap)
        if self._cursor is None or self._board_is_stale:
            return self._read({}, None, self._take_board)
        if self._must_verify_cache:
            query = {"since": self._cache_head, "exact": "true", "limit": "1"}
            return self._read(query, None, self._take_verification)
        # "exact" promises a timestamp that came from the log, which the user's since may not be.
        is_users_since = self._since is not None and self._cache_head is not None
        query = {
            "since": self._cursor,
            "exact": None if is_users_since else "true",
            # A cache that is ahead can't give a task's fields just after an earlier change.
            "include": self._cache_head and "task",
        }
        return self._read(query, self._tag, self._take_changes, None if self._cache_head else wait)

    def _read(
        self,
        query: dict[str, str | None],
        tag: str | None,
        take: Callable[[Any], None],
        wait: float | None = None,
    ) -> Read:
        """Returns a step that sends ``query``, and passes the response to ``take``.

        ``take`` is given ``None`` for a 304. It isn't called for a 410 or a cancelled request.
        """
        cancel = Cancel()
        if wait:
            self._cancel = cancel

        def request() -> _Outcome:
            try:
                reply = self._transport.get(query | attrs.asdict(self._filter), tag, wait, cancel)
            except SourceError as error:
                if cancel.is_called:
                    return _CANCELLED
                if error.code == "410" and query:
                    return _GONE
                raise
            return reply, parse_response(reply, self._transport)

        def accept(outcome: _Outcome) -> None:
            if outcome == _GONE:
                self._unreported_gap = gap_error(self._transport.url, str(query["since"]))
                self._must_recover = True
            elif not isinstance(outcome, str):
                reply, response = outcome
                take(response)
                self._unpaced_reply = reply
                # An empty answer that wasn't held means that the server isn't holding requests.
                server_holds = not wait or reply.was_held or bool(self._pending)
                self._long_polls_again = server_holds and self._cache_head is None

        return Read(request, accept, cancel=cancel)

    def _recover_from_gap(self, board: FeedResponse) -> None:
        assert self._cursor is not None
        undelivered_after = None if self._cache_head is None else parse_time(self._cursor)
        tasks = self._merged({}, board.changes)
        self._enqueue(
            differences(self._tasks, board.changes, board.cursor, undelivered_after), board
        )
        self._tasks, self._view = tasks, board.view
        self._cursor, self._tag, self._cache_head = board.cursor, board.tag, None
        self._must_recover = self._must_verify_cache = self._board_is_stale = False
        self._unsaved = self._caught_up = True

    def _take_verification(self, _: FeedResponse) -> None:
        """Notes that the log knows the cache's head. If it didn't, the reply would be a 410."""
        assert self._cursor is not None
        if self._cache_head and parse_time(self._cursor) >= parse_time(self._cache_head):
            self._cache_head = None
        self._must_verify_cache, self._caught_up = False, True

    def _take_board(self, board: FeedResponse) -> None:
        """Fills the cache from the board, which is delivered only on a start without ``since``."""
        self._tasks = self._merged({}, board.changes)
        self._board_was_reloaded, self._board_is_stale = self._board_is_stale, False
        self._view, self._tag = board.view, None
        self._unsaved = True
        if self._cursor is not None or self._since is not None:
            self._cache_head = board.cursor
        if self._cursor is not None:
            return  # The changes since the cursor are still to be asked for, in the new view.
        if self._since is not None:
            # If since is after the board's head, start at the head. Otherwise the cache would miss
            # the changes between the two.
            self._cursor = format_time(min(self._since, parse_time(board.cursor)))
            if self._since > max(now_micros(), parse_time(board.cursor)) + MAX_AHEAD:
                logger.warning(
                    "since is in the future, so nothing is delivered until then. Check its zone."
                )
        else:
            self._pending += board.changes
            self._cursor, self._tag, self._caught_up = board.cursor, board.tag, not board.has_more

    def _take_changes(self, response: FeedResponse | None) -> None:
        """Applies a page of changes and moves the cursor. ``response`` is ``None`` for a 304."""
        assert self._cursor is not None
        was_reloaded, self._board_was_reloaded = self._board_was_reloaded, False
        if response is None:
            self._caught_up = True
            return
        if response.view != self._view:
            # Replicas with different keys files may never agree on the view. So the board is
            # reloaded at once only the first time, and after that at the next poll.
            self._board_is_stale, self._caught_up = True, was_reloaded
            if was_reloaded:
                logger.warning(
                    "The feed's view keeps changing. Do its replicas have the same keys?"
                )
            return
        old_cursor, new_cursor = parse_time(self._cursor), parse_time(response.cursor)
        changes = response.changes
        if response.view is not None:
            # Only dynapoll's server gives a view, and its timestamps are unique. So a change that
            # isn't after the cursor must be a repeat from an HTTP cache.
            changes = [change for change in changes if parse_time(change.timestamp) > old_cursor]
        if changes:
            self._tasks = self._merged(self._tasks, changes)
        self._enqueue(changes, response)
        self._tag = response.tag
        if (cache_head := self._cache_head) is not None:
            timestamps = (response.cursor, *(change.timestamp for change in changes))
            if cache_head in timestamps or (
                response.view is None and new_cursor >= parse_time(cache_head)
            ):
                self._cache_head = None
        if new_cursor > old_cursor:
            self._cursor, self._unsaved = response.cursor, True
        # hasMore counts only if the cursor moved, or a faulty server would cause a busy loop.
        if not (response.has_more and new_cursor > old_cursor):
            # All changes are read. If none had the cached board's head as its timestamp, that board
            # may be from a log that has since been replaced.
            self._must_verify_cache = self._cache_head is not None
            self._caught_up = not self._must_verify_cache

    def _enqueue(self, changes: list[Change], response: FeedResponse) -> None:
        """Queues the changes that are later than ``since``, and forgets it once it is passed."""
        if (since := self._since) is not None:
            changes = [change for change in changes if parse_time(change.timestamp) > since]
            self._since = None if parse_time(response.cursor) >= since else since
        self._pending += changes

    def _merged(self, tasks: dict[str, str], changes: list[Change]) -> dict[str, str]:
        """Returns a copy of ``tasks`` with these changes, and fills in each change's ``task``."""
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
        saved = msgspec.convert(state, _SavedCursor)
        if saved.cache_head:
            parse_time(saved.cache_head)
        self._tag, self._view, self._cache_head = saved.tag, saved.view, saved.cache_head
