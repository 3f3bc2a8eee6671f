"""Writers and callers against a plain model of who may see what."""

import contextlib
import json
import tempfile
from pathlib import Path

import attrs
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from werkzeug.test import Client

from dynapoll._times import parse_time
from dynapoll.changes import ConflictError, Grant, create_app, open_change_log
from dynapoll.changes.board import Filter
from dynapoll.changes.client.native import NativeSource
from dynapoll.changes.client.transport import Reply
from dynapoll.changes.model import TYPES
from dynapoll.polling.source import CaughtUp, Page, Read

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

    @initialize(wanted=filters, sight=sights)
    def begin(self, wanted, sight):
        self.folder = tempfile.TemporaryDirectory()
        self.log = open_change_log(Path(self.folder.name, "changes.db"))
        self.client = Client(create_app(self.log, lambda key: Grant("key", json.loads(key)[0])))
        self.history, self.tasks, self.requests = [], {}, 0
        self.stamps = ["1970-01-01T00:00:00.000000Z"]
        # Each tag ever given, with what its holder was sent.
        self.tags = [("", set())]
        self.wanted, self.sight = wanted, sight
        self.watcher, self.watched = NativeSource(self, wanted, None), []
        for task_id, project in (("a", "red"), ("b", "blue")):
            self.write("task.created", task_id, {"status": "todo", "project": project})

    def ask(self, method, sight, tag, **query):
        self.requests += 1  # A new key each time, to stay under the quota.
        headers = {"X-API-Key": json.dumps([sight, self.requests]), "If-None-Match": tag or ""}
        query = {name: value for name, value in query.items() if value}
        return self.client.open("/api/changes", method=method, headers=headers, query_string=query)

    def get(self, query, tag):
        response = self.ask("GET", self.sight, tag, limit=2, **query)
        return Reply(
            response.json if response.status_code == 200 else None, response.headers["ETag"]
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
            self.tasks[task_id] = change
            self.stamps.append(change.timestamp)

    @rule(
        method=st.sampled_from(["GET", "GET", "HEAD"]),
        sight=sights,
        wanted=filters,
        limit=st.sampled_from([1, None]),
        data=st.data(),
    )
    def call(self, method, sight, wanted, limit, data):
        for _ in range(3):
            since = data.draw(st.sampled_from([None, *reversed(self.stamps)]))
            tag, had = data.draw(st.sampled_from(self.tags[::-1]))
            response = self.ask(
                method, sight, tag, since=since, limit=limit, **attrs.asdict(wanted)
            )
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
        by_time = {change.timestamp: change for _, change in self.history}
        for change in body["changes"]:
            if not sees(sight, by_time[change["timestamp"]].task):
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
            self.check_body(self.ask("GET", sight, None, since=self.stamps[0]).json, True, sight)

    @rule(sight=sights, after_a_poll=st.booleans())
    def regrant_the_watcher(self, sight, after_a_poll):
        if after_a_poll:
            self.watch()
        self.sight = sight

    @rule(data=st.data())
    def replace_the_watcher(self, data):
        since = data.draw(st.sampled_from([None, *self.stamps]))
        self.watcher, self.watched = (
            NativeSource(self, self.wanted, since and parse_time(since)),
            [],
        )

    @rule(stop_after=st.integers(0, 3))
    def watch_a_little_and_resume(self, stop_after):
        self.watch(stop_after)
        if (state := self.watcher.snapshot()) is not None:
            self.watcher = NativeSource(self, self.wanted, None)
            self.watcher.restore(json.loads(json.dumps(state)))

    @rule()
    def catch_up(self):
        self.watch(), self.watch()
        assert self.watcher.tasks == self.board(self.sight, self.wanted)
        stamps = [change.timestamp for change in self.watched]
        assert stamps == sorted(set(stamps))
        by_time = {change.timestamp: change for _, change in self.history}
        for change in self.watched:
            if not change.hidden and change.type != "task.deleted":
                assert change.task == by_time[change.timestamp].task

    def watch(self, stop_after=None):
        while not isinstance(step := self.watcher.next_step("feed", 0), CaughtUp):
            if isinstance(step, Read):
                step.accept(step.request())
            for change in step.events if isinstance(step, Page) else ():
                if stop_after == 0:
                    return
                stop_after = stop_after and stop_after - 1
                self.watched.append(change)
                self.watcher.delivered(change)

    def teardown(self):
        if hasattr(self, "log"):
            with self.folder, self.log:
                self.catch_up()


TestPromises = Promises.TestCase
TestPromises.settings = settings(max_examples=100, stateful_step_count=40)
