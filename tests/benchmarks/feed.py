"""The changes feed: the server's speed at two sizes of log, and what its client saves."""

import contextlib
import itertools
import json
import selectors
import socket
import sys
import threading
import time
from functools import partial
from pathlib import Path

import urllib3
from werkzeug.test import create_environ

from dynapoll.changes import ChangesPoller, Grant, create_app, open_change_log
from dynapoll.changes.waitress_adapter.capacity import find_capacity
from dynapoll.changes.waitress_adapter.loop import Server, listen
from dynapoll.changes.wsgi.keys import add_key
from dynapoll.testing import ManualClock
from tests.benchmarks.measure import interleaved, ratios, report, spread, started

SIZES = (1000, 1_000_000)
TASKS, POLLS = 50, 80  # Under the quota of one key.


def sample_task(number):
    """About 2 KB."""
    steps = [
        {"id": f"step-{n}", "title": f"Step {n} of task {number}", "done": False} for n in range(10)
    ]
    return {
        "title": f"Task {number}",
        "status": "todo",
        "project": "bench",
        "steps": steps,
        "description": "word " * 270,
    }


def without_syncing(log):
    """Only to build a log quickly."""
    with log._store._file.connection() as db:
        db.execute("PRAGMA synchronous = OFF")


def build_log(size):
    """A board of 50, after a history of tasks that came and went. Returns the last six stamps."""
    with open_change_log(f"{size}.db") as log:
        without_syncing(log)
        for number in range((size - 2 * TASKS) // 10):
            for kind in ("task.created", *["task.updated"] * 8, "task.deleted"):
                log.record(kind, f"old-{number}", {"status": "todo"})
        for number in range(TASKS):
            log.record("task.created", f"task-{number}", sample_task(number))
        return [log.record("task.completed", f"task-{n}").timestamp for n in range(TASKS)][-6:]


def hello(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain"), ("Content-Length", "5")])
    return [b"hello"]


def host(app):
    server = Server(app, listen("127.0.0.1", 0), find_capacity())
    threading.Thread(target=server.run, daemon=True).start()
    return server.effective_port


def serve(store):
    print(host(create_app(open_change_log(store)) if store else hello), flush=True)
    sys.stdin.read()


def requests_a_second(port, request, status, connections, seconds=2):
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        for _ in range(connections):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(request)
            selector.register(connection, selectors.EVENT_READ, bytearray())
        count, end = 0, time.monotonic() + seconds
        while time.monotonic() < end:
            for ready, _ in selector.select(1):
                ready.data.extend(ready.fileobj.recv(4096))
                if ready.data.endswith(b"hello" if status == b"200" else b"\r\n\r\n"):
                    assert ready.data[9:12] == status, ready.data
                    ready.data.clear()
                    ready.fileobj.sendall(request)
                    count += 1
        return count / seconds


def microseconds_a_request(app, query, changes, keys):
    environ = create_environ("/api/changes", query_string=query)
    start = time.perf_counter()
    for _ in range(300):
        [body] = app(environ | {"HTTP_X_API_KEY": str(next(keys))}, lambda status, headers: None)
    elapsed = time.perf_counter() - start
    assert len(json.loads(body)["changes"]) == changes
    return elapsed / 300 * 1e6


def serving(options):
    key = add_key(Path("keys.json"), Grant("bench"))
    stamps = {size: build_log(size) for size in SIZES}
    with contextlib.ExitStack() as stack:
        loads = {}
        for size in SIZES:
            port = stack.enter_context(started(serve, f"{size}.db"))()
            target = f"/api/changes?since={stamps[size][-1]}"
            first = urllib3.request(
                "GET", f"http://127.0.0.1:{port}{target}", headers={"X-API-Key": key}
            )
            headers = f"Host: bench\r\nX-API-Key: {key}\r\nIf-None-Match: {first.headers['ETag']}"
            request = f"GET {target} HTTP/1.1\r\n{headers}\r\n\r\n".encode()
            loads[size] = partial(requests_a_second, port, request, b"304")
        loads["hello"] = partial(
            requests_a_second, stack.enter_context(started(serve, None))(), request, b"200"
        )
        for connections in (1, 4):
            runs = interleaved(
                options.rounds, {n: partial(load, connections) for n, load in loads.items()}
            )
            report(
                f"hello world, {connections} connection(s)", f"{spread(runs['hello'], 0)} a second"
            )
            for size in SIZES:
                share = spread(ratios(runs[size], runs["hello"]))
                report(f"304s, log of {size:,}", f"{spread(runs[size], 0)} a second, {share} of it")

        keys = itertools.count()  # A new key for each request, to stay under the quota.
        apps = {
            n: create_app(stack.enter_context(open_change_log(f"{n}.db")), Grant) for n in SIZES
        }
        for label, changes in (("a poll with 5 changes", 5), ("the board of 50", TASKS)):
            queries = {size: f"since={stamps[size][0]}" if changes == 5 else "" for size in SIZES}
            timers = {
                n: partial(microseconds_a_request, apps[n], queries[n], changes, keys)
                for n in SIZES
            }
            small, large = interleaved(options.rounds, timers).values()
            report(
                label,
                f"{spread(small, 0)} µs; on the large log {spread(ratios(large, small))} times",
            )


def savings(options):
    build_log(1000)
    add_key(Path("keys.json"), Grant("first"))
    names = map(str, itertools.count())
    with open_change_log("1000.db") as log:
        # In this process, so that each poll sees the writes at once. CPU is counted by thread.
        url, pool = f"http://127.0.0.1:{host(create_app(log))}/api/changes", urllib3.PoolManager()

        def new_key():
            return add_key(Path("keys.json"), Grant(next(names)))

        def change_five():
            status = f"status-{next(names)}"
            return [log.record("task.updated", f"task-{n}", {"status": status}) for n in range(5)]

        def whole_list():
            headers, known, cpu = {"X-API-Key": new_key()}, {}, []
            for _ in range(POLLS):
                change_five()
                start = time.thread_time()
                changes = json.loads(pool.request("GET", url, headers=headers).data)["changes"]
                tasks = {change["taskId"]: change["data"] for change in changes}
                changed = [task for task_id, task in tasks.items() if known.get(task_id) != task]
                cpu.append(time.thread_time() - start)
                assert len(changed) == (5 if known else TASKS)
                known = tasks
            return sum(cpu[1:]) / (POLLS - 1) * 1e6

        def nothing_new():
            headers, cpu = {"X-API-Key": new_key()}, 0
            for _ in range(POLLS):
                change_five()
                headers["If-None-Match"] = pool.request("GET", url, headers=headers).headers["ETag"]
                start = time.thread_time()
                assert pool.request("GET", url, headers=headers).status == 304
                cpu += time.thread_time() - start
            return cpu / POLLS * 1e6

        def changes_only():
            clock, cpu = ManualClock(), []
            with ChangesPoller(url, new_key(), clock=clock) as poller:
                poller.subscribe(lambda change: cpu.append(time.thread_time()))
                poller.start_polling()
                clock.advance(0)
                for _ in range(POLLS):
                    change_five()
                    clock.advance(30)
            assert len(cpu) == TASKS + 5 * POLLS
            return (cpu[-1] - cpu[TASKS - 1]) / POLLS * 1e6

        contestants = {"whole": whole_list, "ours": changes_only, "floor": nothing_new}
        whole, ours, floor = interleaved(options.rounds, contestants).values()
        since, headers = change_five()[-1].timestamp, {"X-API-Key": new_key()}
        change_five()
        big, small = (
            len(pool.request("GET", url + q, headers=headers).data) for q in ("", f"?since={since}")
        )
        report(
            "bytes of body a poll",
            f"{small:,} against {big:,}: {100 - 100 * small / big:.1f}% saved",
        )
        saved = spread([100 - 100 * ratio for ratio in ratios(ours, whole)], 0)
        report(
            "client CPU a poll", f"{spread(ours, 0)} against {spread(whole, 0)} µs: {saved}% saved"
        )
        report("a bare 304 through urllib3", f"{spread(floor, 0)} µs")
