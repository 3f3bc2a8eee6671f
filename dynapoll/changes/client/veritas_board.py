"""Keeps a copy of a Veritas Kanban board, and works out the changes that each answer implies.

An answer's records don't say reliably what changed, so they and its snapshots are used differently:

- A task's fields come from its snapshot, and a change is how that differs from our copy. So a
  repeated snapshot gives no change, and nor does a record of an edit that a snapshot has shown.
- Records supply what snapshots can't: comments, why a task arrived or left, and the last status of
  a task that is gone.

``begin`` takes the first answer and ``advance`` each later one. Neither does I/O or alters its
arguments. Fields that have no ``id`` are not from a snapshot, and are only the little that is
otherwise known about a task.
"""

import json
from itertools import islice
from typing import Any

import attrs

from dynapoll._util.times import parse_time
from dynapoll.changes.board import Filter, Place
from dynapoll.changes.client.veritas_answer import (
    ARRIVALS,
    DEPARTURES,
    HIDDEN,
    PROMOTED,
    SPRINT_ARCHIVED,
    STATUS_CHANGED,
    ActivityRecord,
    Snapshot,
    VeritasAnswer,
    time_of,
    without_nones,
)
from dynapoll.changes.model import (
    ARCHIVED,
    ASSIGNED,
    COMPLETED,
    CREATED,
    DELETED,
    RESTORED,
    UPDATED,
    Change,
)

Fields = dict[str, Any]

# How many absent tasks are remembered. Every checkpoint holds them, at about 100 bytes each.
_MAX_ABSENT = 1000
# These fields change with any write, or when Veritas rereads a task's file, so they are no edit.
_BOOKKEEPING = {"updated", "updatedBy", "createdBy", "revision"}
_EMPTY: tuple[object, ...] = (None, [])
# For each way of leaving the board, the type of change that reports the task's return.
_RETURNS_AS = {ARCHIVED: RESTORED, DELETED: RESTORED, HIDDEN: UPDATED}


@attrs.frozen
class Absent:
    """What is remembered of a task that isn't on our copy of the board.

    Usually the task has left, and ``kind`` says how. But a record may say that a task has arrived
    before any snapshot shows it. ``kind`` is then the type of change that is still to be reported.
    """

    kind: str
    time: int
    fields: Fields  # The status and project, or the few fields that records have given.


@attrs.frozen
class Board:
    """Our copy of the board, by task id. A task is in at most one of the three dicts.

    ``shown`` has the tasks that match the filter and ``others`` has the rest, both as JSON text.
    Other threads read ``shown``, so a board is never edited once ``begin`` or ``advance`` has
    returned it.
    """

    shown: dict[str, str] = attrs.Factory(dict)
    others: dict[str, str] = attrs.Factory(dict)
    absent: dict[str, Absent] = attrs.Factory(dict)  # Oldest first.


def begin(answer: VeritasAnswer, filter: Filter, since: int | None) -> tuple[Board, list[Change]]:
    """Returns the board and the changes for the first answer, which must be a whole one.

    Without ``since``, the changes are a ``task.created`` for each task that matches the filter.
    With it, they are what happened after that time, as far as the answer shows.
    """
    past = [record for record in answer.records if since is None or record.time <= since]
    history = _Update(Board(), VeritasAnswer(False, answer.until, {}, past), filter, None)
    history.run()  # This finds the tasks that have left. Its changes aren't delivered.
    if since is not None:
        later = attrs.evolve(answer, records=answer.records[len(past) :])
        history.rewind(later, since)
        return advance(history.board, later, filter, since)
    for task in answer.snapshots.values():
        history.put(task.task_id, task.fields)
    tasks = map(answer.snapshots.__getitem__, history.board.shown)
    changes = [Change(CREATED, t.task_id, t.timestamp, t.fields, t.fields) for t in tasks]
    return _trimmed(history.board), changes


def advance(
    board: Board, answer: VeritasAnswer, filter: Filter, since: int | None
) -> tuple[Board, list[Change]]:
    """Returns the board after ``answer``, and the changes in it that are later than ``since``.

    The caller must already have removed the records that an earlier answer had.
    """
    update = _Update(board, answer, filter, since)
    update.run()
    return _trimmed(update.board), update.changes


def _trimmed(board: Board) -> Board:
    excess = max(len(board.absent) - _MAX_ABSENT, 0)
    return attrs.evolve(board, absent=dict(islice(board.absent.items(), excess, None)))


def _differences(before: Fields, after: Fields) -> Fields:
    """Returns the fields that changed, with ``None`` for one that was removed."""
    changed = {}
    for name in before | after:
        old, new = before.get(name), after.get(name)
        if name == "comments" and isinstance(new, list) and isinstance(old, list | None):
            new = new[: len(old or [])]  # New comments are reported from their records.
        # Reading a task's file again can also fill in an empty list.
        if old != new and name not in _BOOKKEEPING and not (old in _EMPTY and new in _EMPTY):
            changed[name] = after.get(name)
    return changed


class _Update:
    """Applies one answer to its own copy of a ``board``, and collects the ``changes``."""

    def __init__(
        self, board: Board, answer: VeritasAnswer, filter: Filter, since: int | None
    ) -> None:
        self.board = Board(board.shown.copy(), board.others.copy(), board.absent.copy())
        self.changes: list[Change] = []
        self._answer, self._filter, self._since = answer, filter, since
        self._records: dict[str, list[ActivityRecord]] = {}
        for record in answer.records:
            self._records.setdefault(record.task_id, []).append(record)
        self._leaves_at = {r.task_id: r.time for r in answer.records if r.kind in DEPARTURES}

    def run(self) -> None:
        """Applies the answer's records and snapshots in order of time."""
        answer, absent = self._answer, self.board.absent
        # A snapshot is applied after the record that says how its task arrived.
        arrives_at = {r.task_id: r.time for r in answer.records if r.kind in ARRIVALS}
        steps: list[tuple[int, ActivityRecord | Snapshot]] = [(r.time, r) for r in answer.records]
        steps += [(max(s.time, arrives_at.get(s.task_id, 0)), s) for s in answer.snapshots.values()]
        for _, step in sorted(steps, key=lambda step: step[0]):
            if isinstance(step, ActivityRecord):
                self._take_record(step)
            elif not self._has_left_since(step.task_id, step.time):
                self._take_fields(step.task_id, step.fields, step.timestamp)
        if answer.whole:  # Whatever the records say, exactly these tasks are on the board.
            for task_id in [*self.board.shown, *self.board.others]:
                if task_id not in answer.snapshots:
                    self._leave(task_id, HIDDEN, time_of(self._fields(task_id)), answer.until, {})
            for task_id in [task_id for task_id in absent if task_id in answer.snapshots]:
                self._take_fields(task_id, answer.snapshots[task_id].fields, answer.until)

    def rewind(self, later: VeritasAnswer, since: int) -> None:
        """Rebuilds the board as it stood at ``since``, as far as the ``later`` answer shows."""
        moves = {r.task_id: r.kind for r in later.records[::-1] if r.kind in ARRIVALS | DEPARTURES}
        statuses = {
            # A bulk update gives the new status as the old, and an agent's run gives neither.
            r.task_id: None if r.data.get("from") == r.data.get("status") else r.data.get("from")
            for r in later.records[::-1]
            if r.kind in (STATUS_CHANGED, "agent_completed")
        }
        for task_id, move in moves.items():
            if move in DEPARTURES:
                self.put(task_id, self._fields(task_id))
        for task_id, task in later.snapshots.items():
            if task.time <= since:
                self.put(task_id, task.fields)
            elif moves.get(task_id) not in ARRIVALS and time_of(task.fields, "created") <= since:
                fields = {name: task.fields.get(name) for name in ("status", "project", "agent")}
                self.put(task_id, fields | {"status": statuses.get(task_id, fields["status"])})

    def put(self, task_id: str, fields: Fields) -> None:
        """Puts a task on the board with these fields, without reporting a change."""
        shown = self._filter.matches(Place.of(fields))
        (self.board.others if shown else self.board.shown).pop(task_id, None)
        (self.board.shown if shown else self.board.others)[task_id] = json.dumps(fields)
        self.board.absent.pop(task_id, None)

    def _take_record(self, record: ActivityRecord) -> None:
        task_id, kind = record.task_id, record.kind
        if kind == SPRINT_ARCHIVED:
            for member in [*self.board.shown, *self.board.others]:
                if self._is_missing(member) and self._fields(member).get("sprint") == task_id:
                    self._leave(member, ARCHIVED, record.time, record.timestamp, record.data)
            return
        if kind in ARRIVALS | DEPARTURES and self._has_left_since(task_id, record.time + 1):
            return  # This record showed up late, and the task has left since.
        if not self._is_on_board(task_id):
            self._take_arrival(record)
        fields = self._fields(task_id)
        if kind in DEPARTURES:
            self._leave(task_id, kind, record.time, record.timestamp, record.data)
        elif kind == STATUS_CHANGED:
            leaves = self._is_missing(task_id) or self._leaves_at.get(task_id, 0) >= record.time
            if leaves and self._is_on_board(task_id) and record.time > time_of(fields):
                status = without_nones({"status": record.data.get("status")})
                self._take_fields(task_id, fields | status, record.timestamp)
        elif kind not in ARRIVALS and kind != UPDATED and self._may_match(fields):
            self._report(Change(kind, task_id, record.timestamp, record.data, fields))

    def _take_arrival(self, record: ActivityRecord) -> None:
        """Reports the arrival of a task that isn't on the board, ahead of a record about it.

        If the task has no snapshot yet, the report waits for one. But a task that leaves again in
        this answer will never have one, so it is reported with the fields that its records give.
        """
        task_id, absent = record.task_id, self.board.absent
        if record.kind in ARRIVALS and not (record.kind == CREATED and task_id in absent):
            to_report = record.kind
            if to_report == PROMOTED:
                to_report = UPDATED if task_id in absent else CREATED
            self._mark_absent(
                task_id, Absent(to_report, record.time, self._fields(task_id) | record.data)
            )
        if self._has_left_since(task_id, 0):
            return
        if task_id in self._answer.snapshots:
            if self._since is None or record.time > self._since:
                self._take_fields(task_id, self._answer.snapshots[task_id].fields, record.timestamp)
        elif task_id in absent and self._leaves_at.get(task_id, 0) >= record.time:
            self._take_fields(task_id, absent[task_id].fields, record.timestamp)

    def _take_fields(self, task_id: str, after: Fields, timestamp: str) -> None:
        """Stores a task's new fields, and reports the changes that they imply."""
        before, absent = self._fields(task_id), self.board.absent.get(task_id)
        was_on_board, was_shown = self._is_on_board(task_id), task_id in self.board.shown
        self.put(task_id, after)
        if before == after and was_on_board:
            return
        if not (self._may_match(after) or (was_on_board and self._may_match(before))):
            return
        kind = UPDATED if was_on_board else CREATED
        if absent is not None:
            kind = _RETURNS_AS.get(absent.kind, absent.kind)
        # A new task that already has an agent, or is already done, gets those changes too.
        changed = _differences({} if kind == CREATED else before, after)
        is_edit = was_on_board or kind == CREATED
        assigned = is_edit and bool(changed.get("agent"))
        completed = is_edit and changed.get("status") == "done"
        data = {name: value for name, value in changed.items() if name != "agent" or not assigned}
        if not was_shown or "id" not in before:
            data = after
        records = self._records.get(task_id, [])
        actor = next((r.actor for r in records if r.time >= parse_time(timestamp)), None)

        def report(kind: str, data: Fields, **extras: object) -> None:
            self._report(Change(kind, task_id, timestamp, data | without_nones(extras), after))

        if kind == RESTORED:
            report(kind, data, restoredBy=actor, restoredAt=timestamp)
        elif kind == CREATED:
            report(kind, data)
            data, actor = {"status": "done"}, None
        elif data and not completed:
            report(kind, data)
        if assigned:
            report(ASSIGNED, {"agent": after["agent"]}, assignedBy=actor)
        if completed:
            report(COMPLETED, data, completedBy=actor)

    def _leave(self, task_id: str, kind: str, time: int, timestamp: str, data: Fields) -> None:
        """Takes a task off the board, and reports that unless it had left this way already."""
        fields, absent = self._fields(task_id), self.board.absent.get(task_id)
        place = {name: fields.get(name) for name in ("status", "project")}
        self._mark_absent(task_id, Absent(kind, time, place if "id" in fields else fields))
        if self._may_match(fields) and (absent is None or absent.kind != kind):
            if kind == HIDDEN:
                self._report(Change(UPDATED, task_id, timestamp, {}, hidden=True))
            else:
                self._report(Change(kind, task_id, timestamp, data, fields | data))

    def _mark_absent(self, task_id: str, absent: Absent) -> None:
        for tasks in (self.board.shown, self.board.others, self.board.absent):
            tasks.pop(task_id, None)
        self.board.absent[task_id] = absent

    def _report(self, change: Change) -> None:
        if self._since is None or parse_time(change.timestamp) > self._since:
            self.changes.append(change)

    def _fields(self, task_id: str) -> Fields:
        if task_id in self.board.absent:
            return self.board.absent[task_id].fields
        text = self.board.shown.get(task_id) or self.board.others.get(task_id, "{}")
        fields: Fields = json.loads(text)
        return fields

    def _may_match(self, fields: Fields) -> bool:
        """Applies the filter, assuming that a status or project that isn't known matches it."""
        assumed = {} if "id" in fields else attrs.asdict(self._filter)
        return self._filter.matches(Place.of(assumed | fields))

    def _is_on_board(self, task_id: str) -> bool:
        return task_id in self.board.shown or task_id in self.board.others

    def _is_missing(self, task_id: str) -> bool:
        """Returns whether the answer has the whole board, and this task isn't on it."""
        return self._answer.whole and task_id not in self._answer.snapshots

    def _has_left_since(self, task_id: str, time: int) -> bool:
        absent = self.board.absent.get(task_id)
        return absent is not None and absent.kind in DEPARTURES and absent.time >= time
