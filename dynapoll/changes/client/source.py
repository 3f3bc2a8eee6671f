"""The base class of a feed's sources, with the state that both dialects need.

A *dialect* is a kind of server, and has a subclass that knows how to ask it for changes.

A source takes in each response as a whole. Its *cursor* (the time up to which it has read), its
ETag and its cache of tasks all move at once, and the response's changes join a queue of pending
changes. A checkpoint saves that queue, with those that have been given out and aren't finished. So
a stop in the middle of a response, even a whole board, loses nothing and repeats nothing.
"""

import abc
import json
import marshal
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self

import attrs
import msgspec

from dynapoll._util.times import format_time, parse_time
from dynapoll.changes.board import Filter
from dynapoll.changes.client.transport import Transport
from dynapoll.changes.model import Change
from dynapoll.run.source import CaughtUp, End, Page, Read, Source, SourceStep, StopReason

# Many pending changes are delivered in pages, with a save after each. Every save compares the whole
# state with the last one, so a large board gets larger pages instead of more of them.
_PAGE_SIZE = 1000
_MAX_PAGES_PER_BOARD = 8
# Roughly the memory that a change and its copy take, for each byte of their marshalled fields.
_MEMORY_A_BYTE = 10


class Tasks(Mapping[str, dict[str, Any]]):
    """A read-only mapping of the board at one moment, from task id to fields.

    Tasks are kept as JSON text, so each look-up returns a new dict that the caller may edit.
    """

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts

    def __getitem__(self, task_id: str) -> dict[str, Any]:
        fields: dict[str, Any] = json.loads(self._texts[task_id])
        return fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)

    def __repr__(self) -> str:
        return repr(dict(self))


class _SavedState(msgspec.Struct):
    """The part of a checkpoint's state that both dialects have."""

    cursor: str
    since: int | None
    tasks: dict[str, str]
    pending: list[Change]


def describe(state: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Yields the labels and values that ``dynapoll checkpoint show`` prints."""
    yield "read through", state["cursor"]
    yield "tasks", f"{len(state['tasks']):,}"
    yield "undelivered", f"{len(state['pending']):,}"


def checked_tasks(tasks: dict[str, str]) -> dict[str, str]:
    """Returns tasks that were read from a checkpoint, or raises if one isn't a JSON object."""
    for text in tasks.values():
        msgspec.convert(json.loads(text), dict)
    return tasks


class FeedSource(Source[Change]):
    """One run's position in a feed, its cache of tasks, and the changes still to deliver.

    The cache already includes the effect of every pending change. One thread uses a source at a
    time, except that any thread may read ``tasks``. ``since`` is in microseconds since 1970.
    """

    dialect: str
    lanes: Collection[str] = ("feed",)
    default_start = "the whole board"

    def __init__(self, transport: Transport, filter: Filter, since: int | None) -> None:
        self.name = transport.url
        self.identity = {
            "feed": transport.url,
            "dialect": self.dialect,
            "status filter": filter.status,
            "project filter": filter.project,
        }
        self._transport = transport
        self._filter = filter
        self._first_since = since
        self.given_start = None if since is None else f"since={format_time(since)}"
        self.start_over()

    def start_over(self) -> None:
        # Changes up to this time update the cache, but aren't delivered.
        self._since = self._first_since
        self._cursor: str | None = None
        # Each task's fields as JSON text. Other threads read this dict, so it is replaced, never
        # edited.
        self._tasks: dict[str, str] = {}
        self._pending: deque[Change] = deque()
        self._unfinished: deque[Change] = deque()
        # Whether the state has changed, so that it needs a save even if no change is pending.
        self._unsaved = False
        # Whether this poll has read all there is, so that the run can sleep or finish.
        self._caught_up = False
        self._finish_reason: StopReason | None = None
        self._read_since_finish = False

    @property
    def tasks(self) -> Tasks:
        """The board as of the last response. Later responses don't change the result."""
        return Tasks(self._tasks)

    def next_step(self, lane: str, now: float) -> SourceStep[Change]:
        if self._pending or self._unsaved:
            self._unsaved = False
            size = max(_PAGE_SIZE, len(self._tasks) // _MAX_PAGES_PER_BOARD)
            changes = [self._pending.popleft() for _ in range(min(size, len(self._pending)))]
            self._unfinished += changes
            return self._page_of(changes)
        if self._caught_up:
            self._caught_up = False
            if self._finish_reason is None:
                return CaughtUp()
            if self._read_since_finish:
                return End(self._finish_reason)
        self._read_since_finish = True
        return self._next_read()

    def _page_of(self, changes: list[Change]) -> Page[Change]:
        # A receiver gets a copy, since it may edit a change and then fail. The original must stay
        # as it was, because it is then saved and delivered again.
        copies, size = [], 0
        for change in changes:
            data, task = map(marshal.dumps, (change.data, change.task))
            copies.append(attrs.evolve(change, data=marshal.loads(data), task=marshal.loads(task)))
            size += _MEMORY_A_BYTE * (len(data) + len(task))
        unfinished = self._unfinished
        return Page(copies, lambda _: unfinished.popleft(), event_size=size // max(len(copies), 1))

    def id_of(self, event: Change) -> str:
        return f"{event.timestamp} {event.type} {event.task_id}"

    def finish(self, reason: StopReason, now: float) -> None:
        self._finish_reason = self._finish_reason or reason
        self._read_since_finish = False

    def snapshot(self) -> dict[str, Any] | None:
        if self._cursor is None:
            return None
        pending = [
            attrs.asdict(change, recurse=False) for change in (*self._unfinished, *self._pending)
        ]
        state = {"cursor": self._cursor, "since": self._since, "tasks": self._tasks}
        return state | {"pending": pending} | self._dump()

    def restore(self, state: dict[str, Any], /) -> None:
        saved = msgspec.convert(state, _SavedState)
        parse_time(saved.cursor)
        tasks = checked_tasks(saved.tasks)
        self.start_over()
        self._load(state)
        self._cursor, self._since = saved.cursor, saved.since
        self._tasks, self._pending = tasks, deque(saved.pending)

    def carry_on(self, previous: Self) -> None:
        """Resumes where the source of the poller's previous run stopped.

        If both have a ``since``, the later one applies. But if the previous run read nothing, a new
        ``since`` simply replaces the old one.
        """
        sinces = [since for since in (self._since, previous._since) if since is not None]
        if (state := previous.snapshot()) is not None:
            self.restore(state)
        elif self._since is not None:
            return
        self._since = self._first_since = max(sinces, default=None)

    @abc.abstractmethod
    def _next_read(self) -> Read:
        """Returns the next request, with the function that takes in its reply."""

    @abc.abstractmethod
    def _dump(self) -> dict[str, Any]:
        """Returns the dialect's own part of a snapshot."""

    @abc.abstractmethod
    def _load(self, state: dict[str, Any]) -> None:
        """Restores what ``_dump`` saved, from a whole snapshot, or raises if it is damaged."""
