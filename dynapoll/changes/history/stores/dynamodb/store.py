"""Appends changes to a log in DynamoDB, and reads them back in order."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager

from dynapoll._util.backoff import doubled
from dynapoll._util.fork import ForkSafeLock
from dynapoll.changes.history.entry import BoardTask, LogEntry
from dynapoll.changes.history.stores import MakeEntry, check_reach
from dynapoll.changes.history.stores.dynamodb.board import BoardCopy
from dynapoll.changes.history.stores.dynamodb.items import (
    LogItems,
    entry_item,
    entry_of,
    full_error,
    is_emptied,
)
from dynapoll.changes.history.stores.dynamodb.trimming import trim
from dynapoll.config.parts import Connection
from dynapoll.dynamodb import failures
from dynapoll.dynamodb.codec import encode_item
from dynapoll.dynamodb.retry import pause
from dynapoll.dynamodb.target import Table
from dynapoll.dynamodb.write import TOKEN, new_token, put_new
from dynapoll.errors import SourceError

# A writer that loses every race gives up after about 20 s.
_MAX_RACES = 200


class DynamoDbLogStore:
    """The ``Store`` for a DynamoDB table. With ``create``, a missing one is made at first use."""

    def __init__(self, connection: Connection, table_name: str, *, create: bool) -> None:
        self._table = Table(
            connection,
            table_name,
            "log",
            "seq",
            if_missing=(
                "It held the change log. Restore it, or open the log again to start an empty one."
                if create
                else "Check the store's address and the region."
            ),
            if_wrong_keys="Give the change log a table of its own.",
        )
        self._items = LogItems(self._table, create=create)
        self._board = BoardCopy(self._items)
        # Writers of one process queue here, rather than race each other at DynamoDB.
        self._write_lock = ForkSafeLock()

    @property
    def made(self) -> str | None:
        return f"the DynamoDB table {self._table.name}" if self._items.made else None

    def head(self) -> int:
        return self._items.mark_and_head()[1].time

    def append(self, task_id: str, make: MakeEntry) -> LogEntry:
        with self._write_lock:
            for races in range(_MAX_RACES):
                head = self._items.mark_and_head()[1]
                previous = self._items.last_of_task(task_id)
                entry = make(head.time, None if previous is None else entry_of(previous))
                if self._put(head.seq + 1, entry):
                    return entry
                pause(doubled(0.005, races, 0.1))
        raise SourceError("Other writers keep the change log too busy. Try again.", code="Busy")

    def between(self, after: int, head: int, *, exact: bool) -> Generator[LogEntry, None, None]:
        if after >= head:
            check_reach(after, 0, is_unknown=exact and after > head)
            return
        check_reach(after, self._items.mark.time, is_unknown=False)
        first = self._items.nearest(after, later=True)
        is_known_time = first is not None and first.time == after
        for mark, page in self._items.pages(first.seq + is_known_time if first else 1):
            check_reach(after, mark.time, is_unknown=exact and not is_known_time)
            exact = False
            for item in page:
                if item["seq"] > mark.seq and item["time"] > after:
                    if item["time"] > head:
                        return
                    if is_emptied(item):
                        check_reach(after, item["time"], is_unknown=False)
                    after = item["time"]
                    yield entry_of(item)

    def board(self) -> AbstractContextManager[tuple[int, Iterator[BoardTask]]]:
        return self._board.read()

    def trim(self, cutoff: int) -> int:
        return trim(self._items, cutoff)

    def close(self) -> None:
        self._board.close()  # The connections to DynamoDB are shared, and stay open.

    def _put(self, seq: int, entry: LogEntry) -> bool:
        """Tries to store ``entry`` as number ``seq``, and returns whether it is now in the log.

        The result is False if another writer took that number, even if a trim has freed it since
        and so let the put succeed. Raises ``SourceError`` if there is no way to tell.
        """
        token = new_token()
        try:
            if not put_new(self._table, encode_item(entry_item(seq, entry)) | {TOKEN: token}):
                return False
        except SourceError as error:
            if error.code != failures.COLLECTION_FULL:
                raise
            raise full_error(
                self._table,
                "To make room, drop its older changes: dynapoll changes trim --keep AGE "
                f"--store dynamodb://{self._table.name}. Every task is kept.",
            ) from error
        if self._items.mark_and_head()[0].seq < seq:
            return True
        # A trim has passed this number. Either the put came first and the trim kept the item, or it
        # came afterwards and doesn't count. The task's last item shows which.
        last = self._items.last_of_task(entry.task_id)
        if last is None or last["seq"] <= seq:
            return last is not None and last.get(TOKEN) == token["S"]
        raise SourceError(
            "A trim overtook this write, and its task has changed since. Look at the task to see "
            "whether the change got in.",
            code="InDoubt",
        )
