"""Keeps the viewer's list of workflows, and decides when to read the table to refresh it.

Reading costs money, so nothing here runs on a timer. The list page asks for a snapshot about once a
second, and each request starts a background job if one is due. There are three jobs, in order of
priority:

- Scan the table for every workflow. A scan that fails is resumed where it stopped.
- Read again the workflows that are known to have changed. Open workflow pages report those, and so
  does the table's stream with ``ui --stream``.
- Read again the few running workflows that were last written to, unless the stream is working.

Scans repeat, with a longer wait on a larger table. While the stream works, one scan is enough.
"""

import heapq
import threading
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import attrs

from dynapoll._util.monotonic import real_monotonic
from dynapoll.config import Config
from dynapoll.dynamodb.failures import is_outage
from dynapoll.dynamodb.paced import PacedReads
from dynapoll.errors import DynapollError
from dynapoll.events import DynamoDbEvent, Key
from dynapoll.presentation.outline import no_types
from dynapoll.web import messages
from dynapoll.web.writes import WriteWatcher
from dynapoll.workflows.listing import Searched, WorkflowInfo, WorkflowScan, look_up
from dynapoll.workflows.schema import Schema, ask_table

MOST_WORKFLOWS = 10_000
# The shortest wait, in seconds, between two scans or two reads of the running workflows.
_LEAST_REST = 3.0
# A scan costs two read units a workflow, so this keeps scans under seven units a second.
_REST_FOR_EACH_WORKFLOW = 0.3
# Between scans, this many of the running workflows are read again: those last written to.
_WATCHED = 10
# The seconds between searches of their older events too, among which a late ending may land.
_SEARCH_AFRESH_EVERY = 60.0
# Workflows that are known to have changed are read again no more often than this.
_REST_AFTER_CHANGES = 0.9


@attrs.frozen
class _Entry:
    """What the list keeps of one workflow.

    The ``WorkflowInfo`` itself isn't kept, because its last event may be 400 KB. ``first`` is
    a sort key, ``searched`` is ``None`` if it has ended, and ``outline`` is what the page is sent.
    """

    first: Any
    searched: Searched | None
    outline: dict[str, Any]


class Directory:
    """The list of a table's workflows, as it was last read.

    Request threads call the public methods, and the stream's thread reports writes. At most one
    background job runs at a time, and only that job changes ``_entries``, so the job may read them
    without the lock. The lock is never held during a call to DynamoDB. ``_version`` goes up
    whenever an entry is added, changed or removed.

    With ``stream``, the table's stream is followed from construction until ``close``.
    """

    def __init__(self, config: Config, *, stream: bool = False) -> None:
        self._config = config
        self._is_closed = False
        self._schema: Schema | None = None
        # Guards every field below.
        self._lock = threading.Lock()
        # The scan that is under way or was interrupted, and the workflows that it has found.
        self._scan: WorkflowScan | None = None
        self._reads = PacedReads(config.scan_rate)
        self._found: set[Key] = set()
        self._entries: dict[Key, _Entry] = {}
        # The workflows to read again. The value is ``afresh``, as given to ``note_change``.
        self._changed: dict[Key, bool] = {}
        self._version = 0
        self._error: str | None = None
        self._is_working = self._is_scanning = False
        # Whether an outage has cut the scan in two, so that its first part may be of an old table.
        self._is_split = False
        self._scanned_at: float | None = None
        # When each job is next due, on the monotonic clock. -inf is at once, and inf is never.
        self._scan_due = self._watch_due = self._changes_due = -inf
        self._search_due = real_monotonic() + _SEARCH_AFRESH_EVERY
        # Whether the stream has worked ever since the last scan began, so that no other is needed.
        self._stream_suffices = False
        self._writes = (
            WriteWatcher(config, self._on_write, self._on_stream_error) if stream else None
        )

    def snapshot(self, known_version: str | None, *, rescan: bool) -> dict[str, Any]:
        """Returns the list and the scan's state, ready for JSON, and starts any job that is due.

        It never waits for the table. ``workflows`` is ``None`` if ``known_version`` is still
        current, and ``due_in`` is ``None`` if the stream makes another scan unnecessary. ``rescan``
        starts a new scan, unless one is running.
        """
        stream_error = self._writes.error if self._writes else None
        with self._lock:
            now, is_streaming = real_monotonic(), bool(self._writes) and not stream_error
            if not self._is_scanning and (rescan or (now >= self._scan_due and not self._scan)):
                # A scan that the user asks for relies on nothing that was read before.
                self._scan = (
                    WorkflowScan(self._config, reads=self._reads)
                    if rescan
                    else WorkflowScan(self._config, self._searched, self._reads)
                )
                self._scan_due, self._found, self._stream_suffices = -inf, set(), is_streaming
            if not self._is_working:
                self._start_what_is_due(now, is_streaming=is_streaming)
            is_known = known_version == str(self._version)
            has_types = any(entry.outline["type"] for entry in self._entries.values())
            warnings = (
                stream_error and f"{stream_error}\nThe list is kept fresh by scanning instead.",
                no_types(self._config) if self._entries and not has_types else None,
            )
            return {
                "table": self._config.table_name,
                "version": self._version,
                "workflows": None if is_known else [e.outline for e in self._entries.values()],
                "scanning": self._is_scanning or self._scan_due == -inf,
                "found": len(self._found),
                "age": None if self._scanned_at is None else now - self._scanned_at,
                "due_in": None if self._scan_due == inf else max(self._scan_due - now, 0),
                "partial": len(self._entries) >= MOST_WORKFLOWS,
                "error": self._error or "\n".join(filter(None, warnings)) or None,
                "is_current": self._error is None,
            }

    def keys(self) -> Schema:
        """Returns the table's keys as DynamoDB describes them, or else as the last scan found them.

        A workflow's page needs the real keys, because a query with the wrong ones doesn't always
        fail. It may just miss events. Raises ``SourceError`` in an outage, or if the table has no
        sort key.
        """
        assumed = Schema.assumed(self._config, "")
        if self._schema is None or self._schema.sort_type is None:
            self._schema = ask_table(assumed) or self._schema
        return self._schema or assumed

    def note_change(self, workflow_id: Key, *, afresh: bool) -> None:
        """Marks a workflow to be read again when a page next asks for the list.

        A read normally trusts the entry's first key, and looks for an ending only among newer
        events. Pass ``afresh`` if that could miss the change, as with a deletion or a late ending.
        """
        with self._lock:
            self._changed[workflow_id] = afresh or self._changed.get(workflow_id, False)
            if len(self._changed) > MOST_WORKFLOWS:  # No page has asked for a long time.
                self._changed.clear()
                # A scan that has already begun may have passed the workflows that are dropped.
                self._scan_due, self._stream_suffices = -inf, False

    def close(self) -> None:
        """Stops following the stream, and tells a running job to stop. It doesn't wait."""
        self._is_closed = True
        if self._writes:
            self._writes.close()

    def _on_write(self, event: DynamoDbEvent) -> None:
        """Notes a write from the stream. Only a plain insert leaves an entry fit to build on."""
        entry = self._entries.get(event.workflow_id)
        only_adds = entry and event.action == "insert" and event.timestamp > entry.first
        self.note_change(event.workflow_id, afresh=event.is_terminal or not only_adds)

    def _on_stream_error(self) -> None:
        """Schedules another scan, since the stream may have missed writes."""
        with self._lock:
            self._stream_suffices = False
            self._scan_due = min(self._scan_due, self._next_scan())

    def _next_scan(self) -> float:
        return real_monotonic() + max(_LEAST_REST, len(self._entries) * _REST_FOR_EACH_WORKFLOW)

    def _start_what_is_due(self, now: float, *, is_streaming: bool) -> None:
        """Starts the most urgent job that is due, if any. Call it with the lock held."""
        job: Callable[[], None]
        if self._scan is not None:
            if now < self._scan_due:
                return  # The error of an interrupted scan stands until the scan goes on.
            job, self._is_scanning = partial(self._go_on_with, self._scan), True
        elif self._changed and now >= self._changes_due:
            job = self._read_changed
        elif now >= self._watch_due and not is_streaming:
            job = self._watch
        else:
            return
        threading.Thread(target=self._work, args=[job], name="dynapoll-list", daemon=True).start()
        self._is_working = True

    def _work(self, job: Callable[[], None]) -> None:
        problem, had_outage = None, False
        try:
            job()
        except DynapollError as error:
            problem, had_outage = str(error), is_outage(error)
        finally:
            with self._lock:
                self._error, self._watch_due = problem, real_monotonic() + _LEAST_REST
                self._schedule_scan(had_outage=had_outage)
                self._is_working = self._is_scanning = False

    def _schedule_scan(self, *, had_outage: bool) -> None:
        """Decides, as a job ends, when to scan next. Call it with the lock held."""
        if self._scan is not None and had_outage and self._found:
            self._is_split = True
        # A scan must go on if it was interrupted, and be repeated if it was split.
        is_incomplete = self._is_scanning and (self._scan is not None or self._is_split)
        if had_outage or is_incomplete:
            self._scan_due = self._watch_due
        elif self._is_scanning:
            self._scan_due = inf if self._stream_suffices else self._next_scan()
        if self._scan is None:
            self._is_split = False

    def _go_on_with(self, scan: WorkflowScan) -> None:
        """Runs a scan to its end, and then drops the entries of workflows that it didn't find.

        A scan can take minutes, so changed workflows are read along the way.
        """
        for schema, workflow in scan:
            self._schema, self._error = schema, None
            self._keep(workflow.workflow_id, schema, workflow)
            if self._is_closed or len(self._found) >= MOST_WORKFLOWS:
                break
            if real_monotonic() >= self._changes_due:
                self._read_changed()
        with self._lock:
            gone = self._entries.keys() - self._found
            for workflow_id in gone:
                del self._entries[workflow_id]
            self._version += bool(gone)
            self._scan, self._scanned_at = None, real_monotonic()

    def _watch(self) -> None:
        lasts = {key: e.searched.last for key, e in self._entries.items() if e.searched}
        if afresh := real_monotonic() >= self._search_due:
            self._search_due = real_monotonic() + _SEARCH_AFRESH_EVERY
        for key in heapq.nlargest(_WATCHED, lasts, key=lasts.__getitem__):
            self.note_change(key, afresh=afresh)
        self._read_changed()

    def _read_changed(self) -> None:
        """Reads each workflow that is marked as changed. One that can't be read stays marked."""
        with self._lock:
            changed = list(self._changed)
        for key in changed:
            if self._is_closed:
                return
            # The mark is removed before the read, so that a write during the read sets it again.
            with self._lock:
                afresh = self._changed.pop(key, True) or key not in self._entries
            try:
                schema = self._schema or self.keys()
                known = () if afresh else (self._entries[key].first, self._searched(key))
                self._keep(key, schema, look_up(schema, key, *known))
            except DynapollError:
                self.note_change(key, afresh=afresh)
                raise
        self._changes_due = real_monotonic() + _REST_AFTER_CHANGES

    def _searched(self, workflow_id: Key) -> Searched | None:
        entry = self._entries.get(workflow_id)
        return entry.searched if entry else None

    def _keep(self, key: Key, schema: Schema, workflow: WorkflowInfo | None) -> None:
        """Stores a workflow's entry, or removes the entry if ``workflow`` is ``None``."""
        with self._lock:
            before = self._entries.get(key)
            if workflow is None:
                self._entries.pop(key, None)
                self._found.discard(key)
            elif before or self._is_scanning or len(self._entries) < MOST_WORKFLOWS:
                outline = messages.of_workflow(workflow, schema.config)
                searched = None if workflow.ending else Searched(workflow.last, workflow.state)
                self._entries[key] = _Entry(workflow.first, searched, outline)
                self._found.add(key)
            self._version += self._entries.get(key) != before
