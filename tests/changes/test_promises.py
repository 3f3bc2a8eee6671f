"""Writers and callers against a plain model of who may see what."""

import contextlib
import json
import sqlite3
import tempfile
from pathlib import Path

import attrs
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from werkzeug.test import Client

from dynapoll import SourceError
from dynapoll._util.times import parse_time
from dynapoll.changes import ConflictError, Grant, create_app, open_change_log
from dynapoll.changes.board import Filter
from dynapoll.changes.client.long_poll import LongPoll
from dynapoll.changes.client.native import NativeSource
from dynapoll.changes.client.transport import HttpReply
from dynapoll.changes.history.head import note_write
from dynapoll.changes.model import TYPES
from dynapoll.run.source import CaughtUp, Notice, Page, Read, Wait
from tests.support.sizes import cases

START = "1970-01-01T00:00:00.000000Z"
sights = st.sampled_from([None, ("red",), ("red", "blue")])
filters = st.builds(Filter, st.sampled_from([None, "todo"]), st.sampled_from([None, "red", "blue"]))
places = st.fixed_dictionaries(
    {},
    optional={
        "status": st.sampled_from(["todo", "done"]),
        "project": st.sampled_from(["red", "blue", None]),
    },
)


def sees(sight, task):
    return sight is None or task.get("project") in sight


def shows(sight, wanted, task):
    asked = {name: value for name, value in attrs.asdict(wanted).items() if value}
    return task is not None and sees(sight, task) and asked.items() <= task.items()


class Promises(RuleBasedStateMachine):
    url = "the watcher's transport is this machine"

    @initialize(wanted=filters, sight=sights, waits=st.booleans())
    def begin(self, wanted, sight, waits):
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "changes.db")
        self.log = open_change_log(self.path)
        self.client = Client(
            create_app(self.log, lambda key: Grant("key", json.loads(key)[0]), max_waiters=1)
        )
        self.history, self.tasks, self.trim_point = [], {}, START
        self.requests = self.now = 0
        # Every change ever made and its stamp, in logs that have been replaced too.
        self.by_time, self.stamps = {}, [START]
        self.backups = []
        self.back_up()
        # Each tag ever given, with what its holder was sent.
        self.tags = [("", set())]
        self.wanted, self.sight, self.waits = wanted, sight, waits
        # A write to make while the next request is held.
        self.meanwhile = None
        self.new_watcher(None)
        for task_id, project in (("a", "red"), ("b", "blue")):
            self.write("task.created", task_id, {"status": "todo", "project": project})

    def source(self, since):
        return NativeSource(self, self.wanted, since, LongPoll(30, None) if self.waits else None)

    def new_watcher(self, since):
        self.watcher = self.source(since and parse_time(since))
        self.watched, self.gaps = [], 0
        # Whether it has been told of every task in its cache.
        self.told_all = since is None

    def ask(self, method, sight, tag, **query):
        self.requests += 1  # A new key each time, to stay under the quota.
        headers = {"X-API-Key": json.dumps([sight, self.requests]), "If-None-Match": tag or ""}
        query = {name: value for name, value in query.items() if value}
        return self.client.open(
            "/api/changes",
            method=method,
            headers=headers,
            query_string=query,
            environ_base={"dynapoll.parked": self.parked},
        )

    @contextlib.contextmanager
    def parked(self):
        write, self.meanwhile = self.meanwhile, None
        if write:
            self.write(*write)
        yield lambda: False

    def get(self, query, tag, wait, cancel):
        response = self.ask("GET", self.sight, tag, **{"limit": 2, "wait": wait and 0.002} | query)
        if response.status_code == 410:
            raise SourceError("Gone", code="410")
        return HttpReply(
            response.json if response.status_code == 200 else None, response.headers["ETag"], True
        )

    def board(self, sight, wanted):
        live = (c for c in self.tasks.values() if c.type not in {"task.archived", "task.deleted"})
        return {c.task_id: c.task for c in live if shows(sight, wanted, c.task)}

    @rule(
        kind=st.sampled_from([*TYPES, "task.updated", "task.updated"]),
        task_id=st.sampled_from("abc"),
        place=places,
    )
    def write(self, kind, task_id, place):
        with contextlib.suppress(ConflictError):
            change = self.log.record(kind, task_id, place | {"agent": f"#{len(self.history)}"})
            before = self.tasks.get(task_id)
            self.history.append((before and before.task, change))
            self.tasks[task_id] = self.by_time[change.timestamp] = change
            self.stamps.append(change.timestamp)

    @rule(task_id=st.sampled_from("ab"), place=places)
    def write_during_the_next_long_poll(self, task_id, place):
        self.meanwhile = "task.updated", task_id, place

    @rule(data=st.data())
    def trim(self, data):
        stamps = [change.timestamp for _, change in self.history]
        point = data.draw(st.sampled_from([START, *stamps]))
        dropped = self.log._store.trim(parse_time(point))
        assert dropped == sum(self.trim_point < stamp <= point for stamp in stamps)
        self.trim_point = max(self.trim_point, point)

    @rule()
    def back_up(self):
        copy = sqlite3.connect(":memory:")
        with contextlib.closing(sqlite3.connect(self.path)) as db:
            db.backup(copy)
        self.backups.append((copy, list(self.history), dict(self.tasks), self.trim_point))

    @rule(data=st.data())
    def restore(self, data):
        """The first backup is of an empty log, so that one replaces it."""
        copy, history, tasks, self.trim_point = data.draw(st.sampled_from(self.backups[::-1]))
        with contextlib.closing(sqlite3.connect(self.path)) as db:
            copy.backup(db)
        self.history, self.tasks = list(history), dict(tasks)
        note_write()  # In place of waiting for the cached head to age.

    @rule(
        method=st.sampled_from(["GET", "GET", "HEAD"]),
        sight=sights,
        wanted=filters,
        limit=st.sampled_from([1, None]),
        extra=st.sampled_from([{}, {"exact": "true"}, {"wait": 0.002}]),
        data=st.data(),
    )
    def call(self, method, sight, wanted, limit, extra, data):
        for _ in range(3):
            since = data.draw(st.sampled_from([None, *reversed(self.stamps)]))
            tag, had = data.draw(st.sampled_from(self.tags[::-1]))
            response = self.ask(
                method, sight, tag, since=since, limit=limit, **attrs.asdict(wanted), **extra
            )
            known = [None, START, *(change.timestamp for _, change in self.history)]
            is_gone = since is not None and (
                since < self.trim_point or ("exact" in extra and since not in known)
            )
            if response.status_code == 410:
                assert is_gone
                continue
            assert response.status_code == 304 or not is_gone
            if since is None:
                due = [
                    ("board", task_id, str(task))
                    for task_id, task in self.board(sight, wanted).items()
                ]
            else:
                due = [
                    change.timestamp
                    for before, change in self.history
                    if change.timestamp > since
                    and (shows(sight, wanted, before) or shows(sight, wanted, change.task))
                ]
            if response.status_code == 304:
                assert set(due) <= had, "a 304 hid a change"
            elif method == "HEAD":
                self.tags.append((response.headers["ETag"], set()))
            else:
                sent = self.check_body(response.json, since, sight)
                assert sent == due[:limit] if since else sorted(sent) == sorted(due)
                assert response.json["hasMore"] == (len(sent) < len(due))
                self.tags.append((response.headers["ETag"], set(sent)))
                method = data.draw(st.sampled_from(["GET", "HEAD"]))

    def check_body(self, body, since, sight):
        for change in body["changes"]:
            if not sees(sight, self.by_time[change["timestamp"]].task):
                assert (change["type"], change["data"], change["hidden"]) == (
                    "task.updated",
                    {},
                    True,
                )
        return [
            c["timestamp"] if since else ("board", c["taskId"], str(c["data"]))
            for c in body["changes"]
        ]

    @rule(task_id=st.sampled_from("ab"), project=st.sampled_from(["blue", "red", "secret"]))
    def move_while_watched(self, task_id, project):
        self.watch()
        self.write("task.updated", task_id, {"project": project})
        for sight in (("red",), ("red", "blue")):
            self.check_body(self.ask("GET", sight, None, since=self.trim_point).json, True, sight)

    @rule(sight=sights, after_a_poll=st.booleans())
    def regrant_the_watcher(self, sight, after_a_poll):
        if after_a_poll:
            self.watch()
        self.sight, self.told_all = sight, False

    @rule(data=st.data())
    def replace_the_watcher(self, data):
        self.new_watcher(data.draw(st.sampled_from([None, *self.stamps])))

    @rule(stop_after=st.integers(0, 3))
    def watch_a_little_and_resume(self, stop_after):
        self.watch(stop_after)
        if (state := self.watcher.snapshot()) is not None:
            self.watcher = self.source(None)
            self.watcher.restore(json.loads(json.dumps(state)))

    @rule()
    def catch_up(self):
        self.meanwhile = None
        self.watch(), self.watch()
        board = self.board(self.sight, self.wanted)
        assert self.watcher.tasks == board
        stamps = [change.timestamp for change in self.watched]
        assert self.gaps or stamps == sorted(set(stamps))
        told = {}
        for change in self.watched:
            if not change.hidden and change.type != "task.deleted":
                assert change.task == self.by_time[change.timestamp].task
            is_there = change.type not in {"task.archived", "task.deleted"} and not change.hidden
            told[change.task_id] = (
                is_there and shows(None, self.wanted, change.task) and change.task
            )
        if self.told_all:
            assert {task_id: task for task_id, task in told.items() if task} == board

    def watch(self, stop_after=None):
        while not isinstance(step := self.watcher.next_step("feed", self.now), CaughtUp):
            if isinstance(step, Read):
                step.accept(step.request())
            elif isinstance(step, Wait):
                self.now = step.until
            self.gaps += isinstance(step, Notice)
            for change in step.events if isinstance(step, Page) else ():
                if stop_after == 0:
                    return
                stop_after = stop_after and stop_after - 1
                self.watched.append(change)
                step.done(change)

    def teardown(self):
        if hasattr(self, "log"):
            with self.folder, self.log:
                self.catch_up()
            for copy, *_ in self.backups:
                copy.close()


TestPromises = Promises.TestCase
TestPromises.settings = settings(max_examples=cases(100), stateful_step_count=40)
