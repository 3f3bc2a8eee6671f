"""Keeps a checkpoint that several processes share in a DynamoDB table.

The table's partition key, ``checkpoint``, is the checkpoint's name. Its sort key, ``part``, tells
two kinds of item apart:

- The *head* item has the lease (its ``holder``, the heartbeat counter ``beat``, and its ``term`` in
  seconds), the format's ``version``, a count of ``saves``, a list of the chunks (``series``), and
  the end of the checkpoint's text (``tail``).
- A *chunk* item has up to 100,000 characters of the text. The whole text is the chunks that the
  head lists, in order, followed by the tail.

Most saves only add to the tail, which is one small write. When the tail would pass 600 characters,
it is moved into new chunks. Those are put first, and count only once the head lists them. The head
is written last, on condition that the lease is still ours. So a save is atomic without a
transaction.

A chunk's key is ``SERIES#NUMBER``. Each holder writes to a *series* with a random name of its own,
so a former holder that is still writing can't overwrite its successor's chunks. Chunks that the
head doesn't list are *garbage*, and some are deleted after each save.

All of a checkpoint's items are in one partition, and share its limit on writes. Chunks are put and
deleted at a pace below that limit, so that they never crowd out a renewal of the lease.
"""

import contextlib
import json
import re
import secrets
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import printable, quoted
from dynapoll.checkpoints.checkpoint import refusal
from dynapoll.checkpoints.lease import Claim
from dynapoll.checkpoints.store import Store
from dynapoll.config.parts import Connection
from dynapoll.dynamodb import codec, failures
from dynapoll.dynamodb.delete import MOST_DELETES_A_REQUEST, delete_items
from dynapoll.dynamodb.query import query_all
from dynapoll.dynamodb.request import call
from dynapoll.dynamodb.retry import call_with_retries
from dynapoll.dynamodb.table import ensure_table
from dynapoll.dynamodb.target import Table
from dynapoll.errors import CheckpointError, SourceError, restated

_VERSION = 1
_HEAD = "head"
# In characters. It keeps the head within one write unit.
_LONGEST_TAIL = 600
# In characters. A chunk costs about 100 write units, so a second can see _UNITS_A_SECOND and one
# chunk more, and still be under the partition's limit of 1,000.
_LONGEST_CHUNK = 100_000
# A partition takes 1,000 write units a second. Putting or deleting an item costs one for each KB.
_UNITS_A_SECOND = 800
# Each holder adds a series to the head's list. A holder that finds this many rewrites the text as
# one series, which keeps the head small.
_MOST_SERIES = 8
# The write units that one request may spend on deleting garbage: about those of one full chunk.
_MOST_DELETED_UNITS = 100


class DynamoDbCheckpointStore(Store):
    """The checkpoint called ``name`` in ``table``. With ``may_create``, a missing table is made.

    The object remembers the head as it last read or wrote it, so that a save needs no read. That
    memory changes only after the head's write has succeeded, so a failed save can be repeated. Only
    the thread that reads and writes the text uses it. The methods on the lease don't, and may run
    on another thread.
    """

    is_shared = True

    def __init__(self, connection: Connection, table: str, name: str, *, may_create: bool) -> None:
        self.name = printable(f"dynamodb://{table}/{name}", 200)
        self._key = name
        self._table = Table(
            connection,
            table,
            "checkpoint",
            "part",
            if_missing="Check its name and the region.",
            if_wrong_keys="Checkpoints need a table of their own: name a new one, and it is made.",
        )
        self._may_create = may_create
        # Whether any request has worked, which shows that the table and the credentials were good.
        self._has_answered = False
        # The head as last read or written: each series with its number of chunks, the tail, and the
        # count of saves.
        self._series: dict[str, int] = {}
        self._tail = ""
        self._saves = 0
        # The series to which this holder adds chunks.
        self._own_series = ""
        # The very string object that the last successful write was given.
        self._last_text: str | None = None
        # The text of all the chunks. It is kept only if there are too many series, until the next
        # write has joined them into one.
        self._chunks_text: str | None = None
        # The text of each chunk that an unfinished write has stored, so that its retry can skip it.
        self._stored_so_far: dict[str, str] = {}
        # The write units of each chunk that the head names.
        self._chunk_units: dict[str, int] = {}
        # The write units of each chunk that the head doesn't name, oldest first.
        self._garbage: dict[str, int] = {}
        # The time before which the next request on chunks must not be sent.
        self._next_turn = 0.0

    def look(self) -> Claim:
        with self._translating_errors():
            try:
                reply = call(
                    self._table, "get_item", Key=self._item_key(_HEAD), ConsistentRead=True
                )
            except SourceError as error:
                if error.code == failures.INVALID:  # Only the key can be invalid in this request.
                    evidence = "they aren't the strings 'checkpoint' and 'part'"
                    raise failures.wrong_keys(self._table, evidence) from error
                # A table that vanishes later is a fault, not an empty checkpoint.
                if error.code != failures.NO_TABLE or self._has_answered or not self._may_create:
                    raise
                ensure_table(self._table, {"checkpoint": "S", "part": "S"})
                return Claim()
        if "Item" not in reply:
            return Claim()
        head = self._checked(codec.decode_item(reply["Item"]))
        with self._reporting_damage():
            if not isinstance(head.get("holder", ""), str):
                raise TypeError("its holder isn't a name")
            return Claim(head.get("holder"), int(head["beat"]), float(head["term"]))

    def take(self, seen: Claim, holder: str, term: float) -> bool:
        values = {"holder": holder, "term": term, "version": _VERSION, "beat": seen.beat + 1}
        if seen.holder is None:
            # The heartbeat is compared even though the lease is free. Otherwise a request that was
            # delayed on its way could hand the lease to a process that no longer wants it.
            unchanged = "#beat = :was AND attribute_not_exists(#holder)"
            return self._set(
                values, f"attribute_not_exists(#beat) OR ({unchanged})", {"was": seen.beat}
            )
        was = {"seen": seen.holder, "was": seen.beat}
        return self._set(values, "#holder = :seen AND #beat = :was", was)

    def renew(self, holder: str) -> bool:
        return self._update("ADD #beat :one", "#holder = :me", {"me": holder, "one": 1})

    def release(self, holder: str) -> bool:
        return self._update("REMOVE #holder", "#holder = :me", {"me": holder})

    def read(self) -> str | None:
        """Also prepares for writing: it names a new series, and notes any garbage that it finds."""
        # A query isn't atomic, so a save during it can make a chunk seem to be missing. Read again
        # in that case. If the count of saves is then the same, the chunk really is missing.
        saves_before = None
        while True:
            with self._translating_errors():
                items = {item.get("part"): item for item in self._items()}
            head = self._checked(items.pop(_HEAD)) if _HEAD in items else {}
            with self._reporting_damage():
                self._series = dict(json.loads(head.get("series", "[]")))
                self._tail, self._saves = head.get("tail", ""), int(head.get("saves", 0))
                if self._saves == saves_before or all(p in items for p in _parts(self._series)):
                    break
            saves_before = self._saves
        with self._reporting_damage():
            chunks = {part: items.pop(part)["text"] for part in _parts(self._series)}
            text = "".join(chunks.values())
            whole = text + self._tail
        self._chunks_text = text if len(self._series) >= _MOST_SERIES else None
        self._own_series, self._stored_so_far = secrets.token_hex(6), {}
        self._chunk_units = {part: _units(chunk) for part, chunk in chunks.items()}
        self._garbage = _units_by_part(items.values())
        return whole or None

    def write(self, holder: str, text: str, *, is_whole: bool) -> bool:
        """A repeat puts the same text under the same keys, and skips the chunks that are there."""
        if text is self._last_text:  # This write worked, but Ctrl-C came before it returned.
            return True
        own, series, tail = self._own_series, self._series.copy(), self._tail + text
        if is_whole or self._chunks_text is not None:
            # Start a new series, so that the old text stays whole until the head is written. Its
            # name is this holder's random prefix and the count of saves, so a retry has the same.
            tail = text if is_whole else f"{self._chunks_text}{tail}"
            own, series = f"{own[:12]}{self._saves}", {}
        chunks = {}
        if len(tail) > _LONGEST_TAIL:
            for start in range(0, len(tail), _LONGEST_CHUNK):
                number = series.get(own, 0)
                chunks[f"{own}#{number}"] = tail[start : start + _LONGEST_CHUNK]
                series[own] = number + 1
            tail = ""
        self._put_chunks(chunks)
        values = {"series": json.dumps([*series.items()]), "tail": tail, "saves": self._saves + 1}
        # Comparing the count of saves keeps a request that was delayed on its way from undoing a
        # later save. The count may be equal, because this may be a retry of a write that worked.
        is_next = "#holder = :me AND (attribute_not_exists(#saves) OR #saves <= :saves)"
        if not self._set(values, is_next, {"me": holder}):
            return False
        overdue = set()
        if own != self._own_series:  # The text was replaced, so all its old chunks are garbage.
            overdue = set(self._garbage)
            self._garbage, self._chunk_units = self._garbage | self._chunk_units, {}
        self._own_series, self._series, self._tail = own, series, tail
        self._saves, self._chunks_text, self._last_text = self._saves + 1, None, text
        self._chunk_units |= {part: _units(chunk) for part, chunk in chunks.items()}
        self._stored_so_far = {}
        # One request a save usually keeps up with the garbage. In case it doesn't, a save that
        # replaces the text goes on deleting until all the garbage from earlier saves is gone.
        while self._delete_some_garbage() and not overdue.isdisjoint(self._garbage):
            pass
        return True

    def delete(self, holder: str) -> bool:
        """Deletes the head, which ends the checkpoint, and then as many chunks as it can."""
        with self._translating_errors():
            chunks = _units_by_part(item for item in self._items() if item.get("part") != _HEAD)
        if not self._conditionally("delete_item", "#holder = :me", {"me": holder}):
            return False
        self._garbage = chunks
        while self._delete_some_garbage():
            pass
        return True

    def _delete_some_garbage(self) -> bool:
        """Deletes about one full chunk's worth of garbage. Returns False if none was deleted.

        A temporary failure is ignored. What is left is tried after the next save, or by the next
        holder.
        """
        parts: list[str] = []
        units = 0
        for part, cost in self._garbage.items():
            is_full = len(parts) == MOST_DELETES_A_REQUEST
            if is_full or (parts and units + cost > _MOST_DELETED_UNITS):
                break
            parts.append(part)
            units += cost
        if not parts:
            return False
        self._wait_for_turn(units)
        try:
            with self._translating_errors():
                left = delete_items(self._table, map(self._item_key, parts))
        except SourceError:
            return False
        for part in set(parts) - {key["part"]["S"] for key in left}:
            del self._garbage[part]
        return len(left) < len(parts)

    def _items(self) -> Iterator[dict[str, Any]]:
        return query_all(
            self._table,
            KeyConditionExpression="#checkpoint = :name",
            ExpressionAttributeNames={"#checkpoint": "checkpoint"},
            ExpressionAttributeValues={":name": {"S": self._key}},
        )

    def _put_chunks(self, chunks: dict[str, str]) -> None:
        missing = [part for part, text in chunks.items() if self._stored_so_far.get(part) != text]
        for part in missing:
            # The first chunk is tried once, so that an outage is reported promptly. Once it has got
            # through, the table is up and at worst is throttling us, so the others are retried
            # here. Failing the save instead would lengthen the run's backoff each time, or use up
            # the few tries that a stop allows.
            send = call if part == missing[0] else call_with_retries
            item = self._item_key(part) | {"text": {"S": chunks[part]}}
            self._wait_for_turn(_units(chunks[part]))
            with self._translating_errors():
                send(self._table, "put_item", Item=item)
            self._stored_so_far[part] = chunks[part]

    def _wait_for_turn(self, units: int) -> None:
        threading.Event().wait(self._next_turn - real_monotonic())
        self._next_turn = real_monotonic() + units / _UNITS_A_SECOND

    def _set(self, values: dict[str, Any], condition: str, others: dict[str, Any]) -> bool:
        """Sets the head's attributes to ``values``. ``others`` are only for the condition."""
        update = "SET " + ", ".join(f"#{name} = :{name}" for name in values)
        return self._update(update, condition, values | others)

    def _update(self, update: str, condition: str, values: dict[str, Any]) -> bool:
        return self._conditionally("update_item", condition, values, UpdateExpression=update)

    def _conditionally(
        self, operation: str, condition: str, values: dict[str, Any], **update: str
    ) -> bool:
        """Updates or deletes the head. Returns False if ``condition`` doesn't hold.

        In the expressions, ``#name`` is the attribute of that name, and ``:name`` is
        ``values[name]``.
        """
        names = re.findall(r"#\w+", " ".join([condition, *update.values()]))
        with self._translating_errors(), failures.ignoring(failures.CONDITION_FAILED):
            call(
                self._table,
                operation,
                Key=self._item_key(_HEAD),
                ConditionExpression=condition,
                ExpressionAttributeNames={name: name[1:] for name in names},
                ExpressionAttributeValues={f":{k}": codec.encode(v) for k, v in values.items()},
                **update,
            )
            return True
        return False

    def _item_key(self, part: str) -> codec.Wire:
        return {"checkpoint": {"S": self._key}, "part": {"S": part}}

    def _checked(self, head: dict[str, Any]) -> dict[str, Any]:
        if type(version := head.get("version")) is not int:
            raise refusal(self.name, "is damaged: it has no version")
        if version > _VERSION:
            raise refusal(self.name, f"has version {version}, which needs a newer dynapoll")
        return head

    @contextlib.contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError) as error:
            raise refusal(self.name, f"is damaged: {quoted(error)}") from error

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Names the checkpoint in a request's error, and makes a permanent one fatal to the run."""
        try:
            yield
        except SourceError as cause:
            error = failures.in_a_run(cause, has_read=self._has_answered)
            message = f"Can't use the checkpoint {self.name}. {error}"
            if error.permanent:
                raise CheckpointError(message) from cause
            raise restated(error, args=(message,)) from cause.__cause__
        self._has_answered = True


def _parts(series: dict[str, int]) -> Iterator[str]:
    """Returns the sort keys of the chunks of these series, in the order of the text."""
    return (f"{name}#{number}" for name, count in series.items() for number in range(count))


def _units(text: str) -> int:
    """Returns the write units that a chunk costs. The text is ASCII, so a character is a byte."""
    return len(text) // 1024 + 1


def _units_by_part(items: Iterable[dict[str, Any]]) -> dict[str, int]:
    return {str(item.get("part")): _units(str(item.get("text"))) for item in items}
