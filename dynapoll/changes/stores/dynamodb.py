"""The change log in a DynamoDB table, shared by any number of replicas.

Each change is one item, numbered from 1 with no gaps. A writer reads the head, then the task, and
puts the next number only if it is still free. So no transaction is needed, and a reader who sees
an item also sees all before it.
"""

import hashlib
from collections.abc import Generator
from functools import partial
from typing import Any

import attrs

from dynapoll._backoff import doubled
from dynapoll._fork import ForkSafeLock
from dynapoll._text import quoted
from dynapoll.changes.board import Place
from dynapoll.changes.entry import Entry
from dynapoll.changes.stores import MakeEntry
from dynapoll.config.parts import Connection, Table
from dynapoll.dynamodb import codec, failures
from dynapoll.dynamodb.query import query_all
from dynapoll.dynamodb.retry import pause
from dynapoll.dynamodb.table import ensure_table, key_schema
from dynapoll.dynamodb.write import TOKEN, new_token, put_new
from dynapoll.errors import SourceError

_VERSION = 1
_LOG = "changes"
_KEY_TYPES = {"log": "S", "seq": "N", "time": "N", "task_seq": "S"}
_BY_TIME, _BY_TASK = "by_time", "by_task"
# Some 20 s of losing every race.
_MOST_RACES = 200
# A page is billed whether or not its reader wants it all.
_ITEMS_A_PAGE = 1001


class DynamoDbStore:
    def __init__(self, connection: Connection, table_name: str) -> None:
        self._table = Table(
            connection,
            table_name,
            "log",
            "seq",
            if_missing=(
                "It held the change log. Restore it, or open the log again to start an empty one."
            ),
            if_wrong_keys="Give the change log a table of its own.",
        )
        self._table_seen = False
        # Writers of one process queue here, rather than race each other at DynamoDB.
        self._write_lock = ForkSafeLock()
        # Guards the board, which is kept up to date so that only the first costs a whole read.
        self._board_lock = ForkSafeLock()
        self._board: dict[str, Entry] = {}
        self._board_head = (0, 0)

    def head(self) -> int:
        return self._last()[1]

    def append(self, task_id: str, make: MakeEntry) -> Entry:
        with self._write_lock:
            for races in range(_MOST_RACES):
                seq, head = self._last()
                entry = make(head, self._last_of_task(task_id))
                if put_new(self._table, _item(seq + 1, entry)):
                    return entry
                pause(doubled(0.005, races, 0.1))
        raise SourceError("Other writers keep the change log too busy. Try again.", code="Busy")

    def between(self, after: int, head: int) -> Generator[Entry, None, None]:
        if after >= head:
            return
        first = self._one("#time > :after", {":after": after}, IndexName=_BY_TIME)
        for _, entry in self._from(first["seq"]) if first else ():
            if entry.time > head:
                return
            yield entry

    def board(self) -> tuple[int, list[Entry]]:
        with self._board_lock:
            self._last()  # Makes the table, if this is its first use.
            seq, time = self._board_head
            if seq and ((known := self._entry_at(seq)) is None or known.time != time):
                self._board, self._board_head = {}, (0, 0)  # The table was made anew.
            for seq, entry in self._from(self._board_head[0] + 1):
                self._board.pop(entry.task_id, None)
                if entry.on_board:
                    self._board[entry.task_id] = entry
                self._board_head = seq, entry.time
            return self._board_head[1], list(self._board.values())

    def close(self) -> None:
        """The connections belong to the shared resource."""

    def _last(self) -> tuple[int, int]:
        """The number and time of the last entry."""
        try:
            item = self._newest_making_table()
        except SourceError as error:
            if error.code in {failures.INVALID, failures.WRONG_KEYS}:
                raise self._foreign("isn't a change log. Name a table of its own") from error
            raise
        self._table_seen = True
        return (item["seq"], item["time"]) if item else (0, 0)

    def _newest_making_table(self) -> dict[str, Any] | None:
        newest = partial(self._one, "", {}, IndexName=_BY_TIME, ScanIndexForward=False)
        try:
            return newest()
        except SourceError as error:
            # A table that vanishes later is an outage, not an empty log.
            if error.code != failures.NO_TABLE or self._table_seen:
                raise
        indexes = [_index(_BY_TIME, "time"), _index(_BY_TASK, "task_seq")]
        ensure_table(self._table, _KEY_TYPES, LocalSecondaryIndexes=indexes)
        return newest()

    def _last_of_task(self, task_id: str) -> Entry | None:
        values = {":task": _task_prefix(task_id)}
        options = {"IndexName": _BY_TASK, "ScanIndexForward": False}
        item = self._one("begins_with(#task_seq, :task)", values, **options)
        return None if item is None else self._entry_at(item["seq"])

    def _entry_at(self, seq: int) -> Entry | None:
        item = self._one("#seq = :seq", {":seq": seq})
        return None if item is None else _entry(item)

    def _from(self, seq: int) -> Generator[tuple[int, Entry], None, None]:
        for item in self._items("#seq >= :seq", {":seq": seq}, Limit=_ITEMS_A_PAGE):
            yield item["seq"], _entry(item)

    def _one(self, condition: str, values: dict[str, Any], **options: Any) -> dict[str, Any] | None:
        return next(self._items(condition, values, Limit=1, **options), None)

    def _items(
        self, condition: str, values: dict[str, Any], **options: Any
    ) -> Generator[dict[str, Any], None, None]:
        condition = "#log = :log" + (condition and f" AND {condition}")
        names = {f"#{name}": name for name in _KEY_TYPES if f"#{name}" in condition}
        for item in query_all(
            self._table,
            KeyConditionExpression=condition,
            ExpressionAttributeNames=names,
            ExpressionAttributeValues=codec.encode_item({":log": _LOG, **values}),
            **options,
        ):
            if (version := item.get("version")) != _VERSION:
                raise self._foreign(f"has version {quoted(version)}, which needs a newer dynapoll")
            yield item

    def _foreign(self, problem: str) -> SourceError:
        message = f"The table {quoted(self._table.name)} {problem}."
        return SourceError(message, code="StoreError", permanent=True)


def _index(name: str, sort_key: str) -> dict[str, Any]:
    return {
        "IndexName": name,
        "KeySchema": key_schema("log", sort_key),
        "Projection": {"ProjectionType": "INCLUDE", "NonKeyAttributes": ["version"]},
    }


def _task_prefix(task_id: str) -> str:
    # Of fixed length, so that no task's prefix is the start of another's.
    return hashlib.sha256(task_id.encode()).hexdigest() + "#"


def _item(seq: int, entry: Entry) -> codec.Wire:
    keys = {"log": _LOG, "seq": seq, "task_seq": f"{_task_prefix(entry.task_id)}{seq:020}"}
    wire = codec.encode_item({**keys, "version": _VERSION, **attrs.asdict(entry)})
    return wire | {TOKEN: new_token()}


def _entry(item: dict[str, Any]) -> Entry:
    places = Place(**item["before"]), Place(**item["after"])
    return Entry(item["time"], item["type"], item["task_id"], item["data"], item["fields"], *places)
