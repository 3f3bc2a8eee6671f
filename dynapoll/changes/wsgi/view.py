"""Decides which changes a caller is sent, and writes them as JSON.

A caller's *view* is the projects that its API key may see, together with the filter that it asked
for. A change is sent if its task was in the view before the change or is in it afterwards.
Permissions come before the filter: of a task that moves to a project that the key may not see, the
caller learns only that it is now hidden.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator

import attrs

from dynapoll._util.times import format_time
from dynapoll.changes import model
from dynapoll.changes.board import Filter, Place
from dynapoll.changes.history.entry import BoardTask, LogEntry

_PAGE_BYTES = 4_000_000
# These limits keep a narrow filter on a long log from making a slow answer. The page ends early
# instead, with hasMore.
_MAX_ENTRIES_READ = 20_000
_MAX_BYTES_READ = 16 * _PAGE_BYTES


@attrs.frozen
class ChangesPage:
    """The changes for one answer, each as JSON text."""

    changes: list[str]
    # The time up to which the log has been read, which is the caller's next since.
    through: int
    has_more: bool = False


@attrs.frozen
class View:
    """One caller's view. Its ``id``, which is in each ETag and body, is the same on any replica."""

    filter: Filter
    projects: frozenset[str] | None  # None means all of them.
    id: str = attrs.field(init=False)

    @id.default
    def _hash(self) -> str:
        projects = None if self.projects is None else sorted(self.projects)
        text = json.dumps([self.filter.status, self.filter.project, projects])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def board_body(self, head: int, tasks: Iterable[BoardTask]) -> Iterator[str]:
        """Yields the body for the board in pieces, with a ``task.created`` for each task shown."""
        opening, closing = self._envelope(head, has_more=False)
        yield opening
        comma = ""
        for task in tasks:
            if self._shows(Place(task.status, task.project)):
                yield comma + _change_json(model.CREATED, task, task.fields)
                comma = ","
        yield closing

    def page(
        self, head: int, entries: Iterable[LogEntry], limit: int, with_tasks: bool
    ) -> ChangesPage:
        """Returns up to ``limit`` of the caller's changes in ``entries``, which end at ``head``."""
        changes: list[str] = []
        sent_bytes = read_bytes = last_sent = 0
        for count, entry in enumerate(entries, 1):
            if (change := self._change_for(entry, with_tasks)) is not None:
                if len(changes) == limit or sent_bytes >= _PAGE_BYTES:
                    return ChangesPage(changes, last_sent, has_more=True)
                changes.append(change)
                sent_bytes += len(change.encode())
                last_sent = entry.time
            read_bytes += len(entry.data) + len(entry.fields)
            if count == _MAX_ENTRIES_READ or read_bytes >= _MAX_BYTES_READ:
                return ChangesPage(changes, entry.time, has_more=entry.time < head)
        return ChangesPage(changes, head)

    def page_body(self, page: ChangesPage) -> bytes:
        opening, closing = self._envelope(page.through, has_more=page.has_more)
        return f"{opening}{','.join(page.changes)}{closing}".encode()

    def concerns(self, entry: LogEntry) -> bool:
        return self._shows(entry.before) or self._shows(entry.after)

    def _envelope(self, through: int, *, has_more: bool) -> tuple[str, str]:
        """Returns the text that goes before and after the changes in a body."""
        return (
            f'{{"timestamp":"{format_time(through)}","changes":[',
            f'],"hasMore":{json.dumps(has_more)},"view":"{self.id}"}}\n',
        )

    def _may_see(self, place: Place) -> bool:
        return self.projects is None or place.project in self.projects

    def _shows(self, place: Place) -> bool:
        return self._may_see(place) and self.filter.matches(place)

    def _change_for(self, entry: LogEntry, with_task: bool) -> str | None:
        if not self.concerns(entry):
            return None
        if not self._may_see(entry.after):
            return _change_json(model.UPDATED, entry, "{}", ',"hidden":true')
        # The caller knows nothing of a task that enters its view, so it gets every field.
        data = entry.data if self._shows(entry.before) else entry.fields
        return _change_json(entry.type, entry, data, f',"task":{entry.fields}' if with_task else "")


def _change_json(kind: str, entry: LogEntry | BoardTask, data: str, extra: str = "") -> str:
    return (
        f'{{"type":"{kind}","taskId":{json.dumps(entry.task_id)},'
        f'"timestamp":"{format_time(entry.time)}","data":{data}{extra}}}'
    )
