"""Lays out the items of a change log's table, and reads them safely while a trim may be running.

Every item is in one partition, and its sort key ``seq`` is the change's sequence number. The local
index ``by_time`` finds a change by its time, and ``by_task`` finds a task's changes. A read that
depends on the trim mark is repeated if the mark moved meanwhile.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import attrs

from dynapoll._util.text import quoted
from dynapoll.changes.board import Place
from dynapoll.changes.history.entry import LogEntry
from dynapoll.dynamodb import codec, failures
from dynapoll.dynamodb.query import Item, page_of, query_all
from dynapoll.dynamodb.retry import call_with_retries
from dynapoll.dynamodb.table import ensure_table, key_schema
from dynapoll.dynamodb.target import Table
from dynapoll.errors import SourceError

LOG = "changes"
_KEY_TYPES = {"log": "S", "seq": "N", "time": "N", "task_seq": "S"}
_BY_TIME, _BY_TASK = "by_time", "by_task"
_ENTRY_VERSION, _MARK_VERSION, EMPTIED_VERSION = 1, 2, 3
# The "seq" and "time" of the trim mark's item. It sorts last by both, so one query returns it
# together with the last change.
_MARK_KEY = 10**30
# A page is billed whether or not its reader wants it all. This is enough for the largest answer,
# 1,000 changes, and one more to tell whether there are others.
_ITEMS_PER_PAGE = 1001


@attrs.frozen
class LogPosition:
    """A change's sequence number and time. The default, two zeros, is before the first change."""

    seq: int = 0
    time: int = 0

    @classmethod
    def of(cls, item: Item) -> "LogPosition":
        return cls(item["seq"], item["time"])


def is_valid(item: Item, mark: LogPosition) -> bool:
    return bool(item["seq"] > mark.seq or item.get("kept"))


def is_emptied(item: Item) -> bool:
    return bool(item["version"] == EMPTIED_VERSION)


def full_error(table: Table, advice: str) -> SourceError:
    return SourceError(
        f"The change log in the table {quoted(table.name)} has reached DynamoDB's limit of 10 GB. "
        f"{advice}",
        code=failures.COLLECTION_FULL,
        permanent=True,
    )


def entry_item(seq: int, entry: LogEntry) -> Item:
    keys = {"log": LOG, "seq": seq, "task_seq": f"{_task_prefix(entry.task_id)}{seq:020}"}
    return {**keys, "version": _ENTRY_VERSION, **attrs.asdict(entry)}


def mark_item(mark: LogPosition) -> Item:
    keys = {"log": LOG, "seq": _MARK_KEY, "time": _MARK_KEY}
    return {**keys, "version": _MARK_VERSION, "trimmed_seq": mark.seq, "trimmed_time": mark.time}


def entry_of(item: Item) -> LogEntry:
    """Returns the entry that an item stores. The item must not have been emptied."""
    places = Place(**item["before"]), Place(**item["after"])
    return LogEntry(
        item["time"], item["type"], item["task_id"], item["data"], item["fields"], *places
    )


class LogItems:
    """The queries on one change log's table.

    Threads share this object without a lock. ``mark`` may be out of date, so each method that
    relies on it either reads it again or leaves that to its caller.
    """

    def __init__(self, table: Table, *, create: bool) -> None:
        self.table = table
        self.made = False
        self.mark = LogPosition()  # The trim mark as any thread last saw it.
        self._may_create = create

    def mark_and_head(self) -> tuple[LogPosition, LogPosition]:
        """Reads the positions of the trim mark and of the last change, in one request."""
        try:
            items = self._last_two_making_table()
        except SourceError as error:
            if error.code in {failures.INVALID, failures.WRONG_KEYS}:
                raise self._unusable("isn't a change log. Name a table of its own") from error
            raise
        # A table that vanishes later is an outage, not an empty log.
        self._may_create = False
        mark = LogPosition()
        if items and items[0]["seq"] == _MARK_KEY:
            item = items.pop(0)
            mark = LogPosition(item["trimmed_seq"], item["trimmed_time"])
        self.mark = mark
        return mark, LogPosition.of(items[0]) if items else LogPosition()

    def pages(
        self, start: int, end: int = _MARK_KEY - 1
    ) -> Iterator[tuple[LogPosition, list[Item]]]:
        """Yields the items numbered from ``start`` to ``end`` inclusive, a page at a time.

        Each page comes with the trim mark that stood while it was read, to give to ``is_valid``.
        """
        mark = self.mark
        while start <= end:
            query = _query("#seq BETWEEN :start AND :end", {":start": start, ":end": end})
            reply = call_with_retries(
                self.table, "query", ConsistentRead=True, Limit=_ITEMS_PER_PAGE, **query
            )
            items, last = page_of(self.table, reply)
            mark_before, mark = mark, self.mark_and_head()[0]
            if mark == mark_before:
                yield mark, list(map(self._checked, items))
                start = end + 1 if last is None else int(last["seq"]["N"]) + 1

    def valid_at(self, seq: int) -> Item | None:
        mark, items = next(self.pages(seq, seq))
        return items[0] if items and is_valid(items[0], mark) else None

    def last_of_task(self, task_id: str) -> Item | None:
        """Returns a task's last valid item, or ``None`` if the task was never created."""
        query = _query("begins_with(#task_seq, :task)", {":task": _task_prefix(task_id)})
        query |= {"IndexName": _BY_TASK, "ScanIndexForward": False, "Limit": 1}
        while True:
            mark, listed = self.mark, query_all(self.table, **query)
            last = next(filter(None, (self.valid_at(item["seq"]) for item in listed)), None)
            # Try again if a trim has interfered. The task may have changed after the index was
            # read, and the trim may then have dropped or emptied the item that the index gave.
            if self.mark == mark and not (last and is_emptied(last)):
                return last

    def nearest(self, time: int, *, later: bool) -> LogPosition | None:
        """Finds the change at ``time``, or else the closest one that is ``later`` or earlier.

        Changes up to the trim mark that was last seen are left out.
        """
        query = _query("#time >= :time" if later else "#time <= :time", {":time": time})
        mark = self.mark
        for item in query_all(
            self.table, IndexName=_BY_TIME, ScanIndexForward=later, Limit=1, **query
        ):
            if item["time"] <= mark.time and not later:
                break
            if mark.seq < item["seq"] < _MARK_KEY:
                return LogPosition.of(item)
        return None

    def _last_two_making_table(self) -> list[Item]:
        try:
            return self._last_two()
        except SourceError as error:
            if error.code != failures.NO_TABLE or not self._may_create:
                raise
        indexes = [_index(_BY_TIME, "time"), _index(_BY_TASK, "task_seq")]
        self.made |= ensure_table(self.table, _KEY_TYPES, LocalSecondaryIndexes=indexes)
        return self._last_two()

    def _last_two(self) -> list[Item]:
        query = _query("", {}, "#seq, #time, #version, trimmed_seq, trimmed_time")
        reply = call_with_retries(
            self.table, "query", ConsistentRead=True, ScanIndexForward=False, Limit=2, **query
        )
        return list(map(self._checked, page_of(self.table, reply)[0]))

    def _checked(self, item: Item) -> Item:
        version = item.get("version")
        is_mark = item.get("seq") == _MARK_KEY
        if version not in ([_MARK_VERSION] if is_mark else [_ENTRY_VERSION, EMPTIED_VERSION]):
            raise self._unusable(f"has version {quoted(version)}, which needs a newer dynapoll")
        return item

    def _unusable(self, problem: str) -> SourceError:
        message = f"The table {quoted(self.table.name)} {problem}."
        return SourceError(message, code="StoreError", permanent=True)


def _query(condition: str, values: dict[str, Any], projection: str = "") -> dict[str, Any]:
    condition = "#log = :log" + (condition and f" AND {condition}")
    used = f"{condition} {projection}"
    return {
        "KeyConditionExpression": condition,
        "ExpressionAttributeNames": {
            f"#{name}": name for name in (*_KEY_TYPES, "version") if f"#{name}" in used
        },
        "ExpressionAttributeValues": codec.encode_item({":log": LOG, **values}),
    } | ({"ProjectionExpression": projection} if projection else {})


def _index(name: str, sort_key: str) -> dict[str, Any]:
    return {
        "IndexName": name,
        "KeySchema": key_schema("log", sort_key),
        "Projection": {"ProjectionType": "INCLUDE", "NonKeyAttributes": ["version"]},
    }


def _task_prefix(task_id: str) -> str:
    # A hash has a fixed length, so no task's prefix is the start of another's.
    return hashlib.sha256(task_id.encode()).hexdigest() + "#"
