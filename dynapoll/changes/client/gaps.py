"""Reports a gap, and works out the changes that bring a watcher up to date after it.

A feed has a *gap* when its log no longer has the changes that a watcher needs next.
"""

import json
from collections.abc import Mapping

from dynapoll._util.times import parse_time
from dynapoll.changes.model import CREATED, UPDATED, Change
from dynapoll.errors import SourceError


def gap_error(url: str, cursor: str) -> SourceError:
    return SourceError(
        f"{url} no longer has the changes after {cursor}: its log was trimmed, restored or "
        "replaced. The differences from its board are delivered in their place.",
        code="Gap",
    )


def differences(
    cache: Mapping[str, str], board: list[Change], head: str, undelivered_after: int | None
) -> list[Change]:
    """Returns the changes that turn ``cache`` into ``board``, oldest first.

    ``cache`` has each task's fields as JSON text. ``board`` is the server's ``task.created`` for
    each task, as of the timestamp ``head``. A task that is only in the cache is reported as hidden.

    A cache that was loaded silently is ahead of what the watcher has seen. So a task that changed
    after ``undelivered_after`` is reported even if it matches the cache.
    """
    changes = []
    for task in board:
        if (known := cache.get(task.task_id)) is None:
            changes.append(Change(CREATED, task.task_id, task.timestamp, task.data, task.task))
        elif _canonical_json(json.loads(known)) != _canonical_json(task.data) or (
            undelivered_after is not None and parse_time(task.timestamp) > undelivered_after
        ):
            changes.append(Change(UPDATED, task.task_id, task.timestamp, task.data, task.task))
    on_board = {task.task_id for task in board}
    gone = (task_id for task_id in cache if task_id not in on_board)
    return changes + [Change(UPDATED, task_id, head, {}, hidden=True) for task_id in gone]


def _canonical_json(fields: object) -> str:
    """Returns text to compare fields by, because Python's ``==`` treats ``true`` as ``1``."""
    return json.dumps(fields, sort_keys=True)
