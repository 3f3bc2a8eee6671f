"""Drops the old changes from a log in DynamoDB, while others go on reading and writing it.

The steps are in an order that lets the next trim finish the work if this one is cut short:

- Delete the items that are no longer valid.
- Flag each task's last item up to the new trim mark as ``kept``.
- Move the mark. From here on, the changes count as dropped.
- Delete the other items up to the mark.
- Clear the data and fields of deleted tasks.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from dynapoll._util.backoff import doubled
from dynapoll.changes.history.stores.dynamodb.items import (
    EMPTIED_VERSION,
    LOG,
    LogItems,
    LogPosition,
    full_error,
    is_emptied,
    is_valid,
    mark_item,
)
from dynapoll.changes.model import DELETED
from dynapoll.dynamodb import failures
from dynapoll.dynamodb.codec import encode_item
from dynapoll.dynamodb.delete import MOST_DELETES_A_REQUEST, delete_items
from dynapoll.dynamodb.retry import call_with_retries, pause
from dynapoll.dynamodb.target import Table
from dynapoll.errors import SourceError

# A batch of deletes that keeps being throttled is given up after a few minutes.
_MAX_DELETE_TRIES = 100
_CONTENTS = ("data", "fields", "before", "after")


def trim(items: LogItems, cutoff: int) -> int:
    old_mark = items.mark_and_head()[0]
    mark = items.nearest(cutoff, later=False) or old_mark
    # For each task: its last item's number and time, whether that item is flagged as kept yet, and
    # whether it is a deletion whose fields are still to be cleared.
    lasts: dict[str, tuple[int, int, bool, bool]] = {}
    # The numbers of items that no longer count, and of changes that a later one has replaced.
    dropped: list[int] = []
    replaced: list[int] = []
    emptied: set[int] = set()
    for mark_then, page in items.pages(1, mark.seq):
        for item in page:
            if not is_valid(item, mark_then):
                dropped.append(item["seq"])
                continue
            if is_emptied(item):
                emptied.add(item["seq"])
            if earlier := lasts.get(item["task_id"]):
                replaced.append(earlier[0])
            to_clear = item["type"] == DELETED and item["fields"] != "{}"
            lasts[item["task_id"]] = item["seq"], item["time"], "kept" in item, to_clear

    _delete_all(items.table, dropped)
    spare = (seq for seq in replaced if seq not in emptied)
    for seq, time, is_kept, _ in lasts.values():
        if not is_kept:
            _write_making_room(
                items.table, spare, partial(_update, items.table, seq, time, kept=True)
            )
    if mark != old_mark:
        _write_making_room(items.table, spare, partial(_move_mark, items.table, mark))
    _delete_all(items.table, replaced)
    for seq, time, _, to_clear in lasts.values():
        if to_clear:
            _update(items.table, seq, time, data="{}", fields="{}")
    return mark.seq - old_mark.seq


def _write_making_room(table: Table, spare: Iterator[int], write: Callable[[], None]) -> None:
    """Calls ``write``, and empties one of the ``spare`` changes each time the table is too full."""
    while True:
        try:
            write()
            return
        except SourceError as error:
            if error.code != failures.COLLECTION_FULL:
                raise
            if (seq := next(spare, None)) is None:
                raise full_error(
                    table,
                    "This trim can't free enough of it. Keep less. If keeping 0 fails too, the "
                    "tasks alone fill it: record those that you need in a new log.",
                ) from error
        _empty_change(table, seq)


def _empty_change(table: Table, seq: int) -> None:
    """Removes a change's contents, which DynamoDB allows even in a full table."""
    removed = ", ".join(f"#{name}" for name in _CONTENTS)
    _unless_overtaken(
        table,
        "update_item",
        Key=encode_item({"log": LOG, "seq": seq}),
        UpdateExpression=f"SET #version = :emptied REMOVE {removed}",
        ConditionExpression="attribute_exists(#version)",
        ExpressionAttributeNames={f"#{name}": name for name in ("version", *_CONTENTS)},
        ExpressionAttributeValues=encode_item({":emptied": EMPTIED_VERSION}),
    )


def _move_mark(table: Table, mark: LogPosition) -> None:
    _unless_overtaken(
        table,
        "put_item",
        Item=encode_item(mark_item(mark)),
        ConditionExpression="attribute_not_exists(trimmed_seq) OR trimmed_seq < :seq",
        ExpressionAttributeValues=encode_item({":seq": mark.seq}),
    )


def _update(table: Table, seq: int, time: int, **values: object) -> None:
    """Sets attributes of the item ``seq``, if it is still the change that was made at ``time``."""
    named = {"time": time, **values}
    _unless_overtaken(
        table,
        "update_item",
        Key=encode_item({"log": LOG, "seq": seq}),
        UpdateExpression="SET " + ", ".join(f"#{name} = :{name}" for name in values),
        ConditionExpression="#time = :time",
        ExpressionAttributeNames={f"#{name}": name for name in named},
        ExpressionAttributeValues=encode_item({f":{name}": named[name] for name in named}),
    )


def _unless_overtaken(table: Table, operation: str, **params: Any) -> None:
    """Makes a write whose condition fails only if another trim has made it needless."""
    try:
        call_with_retries(table, operation, **params)
    except SourceError as error:
        if error.code != failures.CONDITION_FAILED:
            raise


def _delete_all(table: Table, numbers: list[int]) -> None:
    for start in range(0, len(numbers), MOST_DELETES_A_REQUEST):
        _delete(table, numbers[start : start + MOST_DELETES_A_REQUEST])


def _delete(table: Table, numbers: list[int]) -> None:
    left = [encode_item({"log": LOG, "seq": seq}) for seq in numbers]
    for tries in range(_MAX_DELETE_TRIES):
        try:
            if not (left := delete_items(table, left)):
                return
        except SourceError as error:
            if error.code not in failures.THROTTLED:
                raise
        pause(doubled(0.05, tries, 2))
    raise SourceError("The change log's table is too busy to trim. Try again.", code="Busy")
