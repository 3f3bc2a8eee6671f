"""What saves write, to a file and to DynamoDB, and how long a takeover takes."""

import contextlib
import json
import os
import random
import sys
import time
from decimal import Decimal
from math import ceil
from unittest import mock

import dynapoll
from dynapoll.changes import ChangesPoller, Grant, create_app, open_change_log
from dynapoll.checkpoints.stores.file import FileStore
from dynapoll.testing import EventRecorder
from tests.benchmarks.feed import host, sample_task, without_syncing
from tests.benchmarks.measure import report
from tests.checkpoints.crash_scenario import BLOWS, Followers
from tests.support import http
from tests.support.servers import process
from tests.support.sources import Sources

FIRST = 1_800_000_000_000  # Keys are in milliseconds.


class Metered(Sources):
    """A workflow of ``count`` events. It counts write units by DynamoDB's rules, deletes too."""

    def __init__(self):
        super().__init__()
        self.count = self.units = 0
        self._head, self._sizes = {"checkpoint": "live", "part": "head"}, {}

    def _page(self, query):
        values = query["ExpressionAttributeValues"]
        start = query.get("ExclusiveStartKey", {}).get("timestamp") or values.get(":lastTimestamp")
        first = max(FIRST, _after(start)) if start else FIRST
        through = _after(values[":through"]) if ":through" in values else sys.maxsize
        keys = range(first, min(FIRST + self.count, through))
        keys = keys if query["ScanIndexForward"] else keys[::-1]
        page = keys[: query.get("Limit", self.page_size)]
        items = [{"workflow_id": {"S": "wf"}, "timestamp": {"N": str(key)}} for key in page]
        return {"Items": items} | ({"LastEvaluatedKey": items[-1]} if page != keys else {})

    def pass_on(self, exchange):
        request = json.loads(exchange.body)
        if exchange.operation == "PutItem":
            item = {name: value["S"] for name, value in request["Item"].items()}
            self._sizes[item["part"]] = _size(item)
            self.units += ceil(_size(item) / 1024)
        elif exchange.operation == "UpdateItem":
            before = _size(self._head)
            for name, value in request["ExpressionAttributeValues"].items():
                if f"#{name[1:]} = {name}" in request["UpdateExpression"]:
                    [self._head[name[1:]]] = value.values()
            if b":saves" in exchange.body:
                self.units += ceil(max(before, _size(self._head)) / 1024)
        elif exchange.operation == "BatchWriteItem":
            [deletes] = request["RequestItems"].values()
            for delete in deletes:
                self.units += ceil(self._sizes[delete["DeleteRequest"]["Key"]["part"]["S"]] / 1024)
        super().pass_on(exchange)


def _after(bound):
    return int(Decimal(bound["N"])) + 1


def _size(item):
    return sum(len(name) + len(value) for name, value in item.items())


@contextlib.contextmanager
def _file_writes():
    """Gives a list, which gains the size of each write to a checkpoint's file."""
    sizes, write = [], FileStore.write

    def counted(self, holder, text, *, is_whole):
        sizes.append(len(text))
        return write(self, holder, text, is_whole=is_whole)

    with mock.patch.object(FileStore, "write", counted):
        yield sizes


@contextlib.contextmanager
def _following(count, target):
    source = Metered()
    source.count = count
    with http.serving(source.answer) as server:
        settings = {"endpoint_url": server.url, "interval": 0.01}
        with dynapoll.follow("wf", checkpoint=target, **settings) as events:
            yield source, events


def _live(keys, count, target):
    """The bytes and write units of one live event, after a backlog. Renewals are left out."""
    with _file_writes() as sizes, _following(keys + 1, target) as (source, events):
        for number, _ in enumerate(events):
            if number == keys + 1:
                before = sum(sizes), source.units
            if number == keys + 1 + count:
                break
            source.count += number >= keys
        return (sum(sizes) - before[0]) / count, (source.units - before[1]) / count


def live(options):
    # Compaction costs an event the same at any size, and comes round sooner for a small one.
    for keys, count in ((100_000, 100), (2000, 1000)):
        size, _ = _live(keys, count, f"live-{keys}")
        _, units = _live(keys, count, f"dynamodb://checkpoints/live-{keys}")
        label = f"{keys:,} keys, {count:,} live events"
        report(label, f"{size:,.0f} bytes, {units:.2f} write units an event")


def backlog(options):
    for count in (20_000, 200_000):
        with _file_writes() as sizes, _following(count, f"backlog-{count}") as (_, events):
            for _ in zip(range(count), events, strict=False):
                pass
        report(f"a backlog of {count:,}", f"{sum(sizes):,} bytes")


def board(options):
    for count in (5000, 50_000):
        with open_change_log(f"{count}.db") as log:
            without_syncing(log)
            for number in range(count):
                log.record("task.created", f"task-{number}", sample_task(number))
            url = f"http://127.0.0.1:{host(create_app(log, {'key': Grant('bench')}.get))}"
            for label in (f"a board of {count:,} tasks of 2 KB", "  then one change"):
                with _file_writes() as sizes, ChangesPoller(url, "key") as poller:
                    poller.subscribe(lambda change: None)
                    poller.start_polling(checkpoint=f"board-{count}")
                    assert poller.finish() is dynapoll.StopReason.FINISHED
                report(label, f"{sum(sizes):,} bytes")
                log.record("task.completed", "task-0")


def takeover(options):
    """From the signal until the next copy delivers, at the default lease."""
    holder = (
        "import signal, sys, dynapoll\n"
        "events = dynapoll.follow(sys.argv[1], checkpoint=sys.argv[2])\n"
        "signal.signal(signal.SIGTERM, lambda *_: events.stop())\n"
        "for event in events: print(flush=True)"
    )
    for name, blow in (("a clean stop", "terminate"), ("kill -9", "kill")):
        target = f"dynamodb://checkpoints/{blow}"
        table = dynapoll.get_dynamodb_resource().Table(dynapoll.load_config().table_name)
        table.put_item(Item={"workflow_id": blow, "timestamp": 1})
        with (
            process([sys.executable, "-c", holder, blow, target], stderr=None) as child,
            dynapoll.DynamoDbPollingService() as second,
        ):
            child.stdout.readline()
            seen = EventRecorder(second)
            second.start_polling(blow, checkpoint=target)
            time.sleep(3.5)  # Until just after a renewal, which is the worst time for a crash.
            began = time.monotonic()
            getattr(child, blow)()
            table.put_item(Item={"workflow_id": blow, "timestamp": 2})
            seen.wait_for(timeout=60)
            report(f"takeover after {name}", f"{time.monotonic() - began:.1f} s")


def crashes(options):
    followers = Followers(os.environ["DYNAPOLL_ENDPOINT_URL"], "checkpoints", page_size=100)
    followers.run(20_000, random.Random(2).sample(BLOWS * 10, 30))
    report("20,000 events in pages of 100, 30 blows", followers.damage())
    report("repeats, by share of the events", followers.repeats_by_share())
    report("tenures", len(followers.network.holders))
    report("the checkpoint's requests", dict(followers.network.counts))
