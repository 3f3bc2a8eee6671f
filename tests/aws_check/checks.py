"""The checks. Each yields sentences about what it measured, or raises ``NotSettled``."""

import collections
import itertools
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import NamedTuple

from botocore.exceptions import ClientError

from tests.aws_check.bulk import bulk_import
from tests.aws_check.table import (
    NOT_FOUND,
    PACE,
    STREAM,
    NotSettled,
    Reader,
    code_of,
    date_of,
    mark_of,
    time_of,
    wait_for,
)

INVALID = "ValidationException"
# A reader gives up after this many empty pages in a row.
MOST_EMPTY_PAGES = 500
# The highest number that DynamoDB can store, from which `dynapoll ls` continues its scan.
HIGHEST_NUMBER = "9" * 38 + "E88"


class Sizes(NamedTuple):
    idle: int  # Seconds without a write, before each of two writes
    probes: int  # Rounds of requests to a table that has just become active
    writes: int  # Timed writes, at ten a second
    rates: tuple[int, ...]  # Reads a second to try on one shard
    burst: float  # Seconds at each of those rates


FULL = Sizes(idle=120, probes=50, writes=600, rates=(4, 8, 16, 32, 64, 128), burst=5)
QUICK = Sizes(idle=1, probes=2, writes=5, rates=(10, 40), burst=0.2)


class Timed(NamedTuple):
    """One write, and its record."""

    delay: float  # Seconds from the write's reply to the reply that held its record
    date: float  # The Date header of the write's reply
    shard: str
    record: dict


class Checks:
    def __init__(self, table, sizes, bucket):
        self.table, self.sizes, self.bucket = table, sizes, bucket
        # What one check leaves for a later one.
        self._pair = self._timed = None

    def in_order(self):
        """Those that need a new or empty table come first, and the stream is replaced last."""
        checks = [
            ("Can a table that has just become active still be not found?", self.not_found),
            ("How many open shards does a new on-demand table have?", self.shards),
            ("How many empty pages can come before a record?", self.empty_pages),
            ("Does AT_TIMESTAMP work, also for a time before the shard opened?", self.at_timestamp),
            ("How long does a write take to reach the stream?", self.delay),
            ("Do records' times step back, or trail the Date header?", self.record_times),
            ("Can a BETWEEN query start after its own lower bound?", self.between),
            ("Can a scan jump to the next partition key?", self.scan_jumps),
            ("How fast can one shard be read, and what is the error beyond that?", self.read_limit),
            (
                "Does a bulk import write stream records?",
                lambda: bulk_import(self.table, self.bucket, min(self.sizes.idle, 10)),
            ),
            ("When does a stream start to capture writes?", self.new_stream),
        ]
        return [(number, *check) for number, check in enumerate(checks, 1)]

    def not_found(self):
        table = self.table
        key = {"TableName": table.name, "Key": {"id": {"S": "none"}, "step": {"N": "0"}}}
        wait_for(
            lambda: _unless_not_found(table.describe).get("TableStatus") == "ACTIVE",
            "the table to become active",
        )
        # Deleting an item that isn't there is a write that leaves the stream empty.
        probes = {
            "DescribeTable": table.describe,
            "GetItem": lambda: table.db.get_item(**key),
            "DeleteItem": lambda: table.db.delete_item(**key),
        }
        missed = collections.Counter(
            name
            for _ in range(self.sizes.probes)
            for name, probe in probes.items()
            if not _unless_not_found(probe)
        )
        made = f"{self.sizes.probes * len(probes)} requests made straight after it became active"
        if missed:
            yield f"Yes: {NOT_FOUND} answered {missed.total()} of {made} ({_tally(missed)})."
        else:
            yield f"Not in {made}. One table can't show that it never happens."

    def shards(self):
        yield f"Open shards: {len(self.table.open_shards(self.table.stream_arn()))}."

    def empty_pages(self):
        """Writes one item twice, each time after a pause, and then reads up to the second write."""
        table, arn = self.table, self.table.stream_arn()
        time.sleep(self.sizes.idle)
        table.put("pair", 0, "first")
        shard, (*_, first) = table.find(arn, "first")
        latest = Reader(table, arn, shard, "LATEST")
        time.sleep(self.sizes.idle)
        table.put("pair", 0, "second")
        second_shard, (*_, second) = table.find(arn, "second")
        if second_shard != shard:
            raise NotSettled("the shard closed between the two writes")
        self._pair = arn, shard, first, second
        sequence = {"SequenceNumber": first["dynamodb"]["SequenceNumber"]}
        starts = {
            "LATEST": None,
            "TRIM_HORIZON": {},
            "AT_SEQUENCE_NUMBER": sequence,
            "AFTER_SEQUENCE_NUMBER": sequence,
            "AT_TIMESTAMP": {"Timestamp": time_of(first)},
        }
        for kind, position in starts.items():
            try:
                reader = latest if position is None else self._open(arn, shard, kind, **position)
                yield f"{kind}: the longest run was {_read_to_second(reader)[1]}."
            except (ClientError, NotSettled) as error:
                yield f"{kind}: not settled: {error}"
        yield (
            f"The shard had been idle for {self.sizes.idle} s before each record. "
            "One that was idle for hours may give more; see --idle."
        )

    def _open(self, arn, shard, kind, **position):
        known = self.table.streams.meta.service_model.shape_for("ShardIteratorType").enum
        if kind not in known:
            raise NotSettled(f"this botocore has no {kind}, so upgrade it")
        return Reader(self.table, arn, shard, kind, **position)

    def at_timestamp(self):
        if self._pair is None:
            raise NotSettled("it needs the two writes of the check on empty pages")
        arn, shard, first, second = self._pair
        made = self.table.describe()["CreationDateTime"].timestamp()
        for when, moment, expected in [
            ("At the time of the second of two writes", time_of(second), second),
            ("An hour before the table was made", made - 3600, first),
        ]:
            try:
                reader = self._open(arn, shard, "AT_TIMESTAMP", Timestamp=moment)
                got = _read_to_second(reader)[0][0]
            except ClientError as error:
                verdict = "refused" if code_of(error) == INVALID else "not settled"
                yield f"{when}: {verdict}. {error}"
            else:
                verdict = "as it should" if got == mark_of(expected) else "WHICH IS WRONG"
                yield f"{when}: it starts at the {got} write, {verdict}."

    def delay(self):
        self._timed = timed = self._time_writes()
        delays = sorted(max(0, write.delay) for write in timed)
        median, p99 = (delays[math.ceil(len(delays) * part) - 1] for part in (0.5, 0.99))
        yield (
            f"Of {len(delays)} writes: median {median:.2f} s, p99 {p99:.2f} s, "
            f"longest {delays[-1]:.2f} s."
        )
        yield f"Each figure includes one request, and up to {PACE} s of rest between two reads."

    def _time_writes(self):
        """Writes from several threads while others read every shard. In each shard's order."""
        table, arn = self.table, self.table.stream_arn()
        readers = [Reader(table, arn, shard, "LATEST") for shard in table.open_shards(arn)]
        stop, written, read = threading.Event(), {}, {}

        def follow(reader):
            while not stop.wait(PACE):
                for record in reader.read():
                    read[mark_of(record)] = time.monotonic(), reader.shard, record

        def write(number):
            reply = table.put(f"timed-{number % 20}", number, str(number))
            written[str(number)] = time.monotonic(), date_of(reply)

        def all_read():
            for task in tasks:
                if task.done():
                    task.result()  # Raises what the thread raised.
            return len(written) == self.sizes.writes and written.keys() <= read.keys()

        with ThreadPoolExecutor(len(readers) + 8) as pool:
            try:
                tasks = [pool.submit(follow, reader) for reader in readers]
                for number in range(self.sizes.writes):
                    tasks.append(pool.submit(write, number))
                    time.sleep(0.1)
                wait_for(all_read, "every write to reach the stream")
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)
        return [
            Timed(read_at - written[mark][0], written[mark][1], shard, record)
            for mark, (read_at, shard, record) in read.items()
            if mark in written
        ]

    def record_times(self):
        if self._timed is None:
            raise NotSettled("it needs the writes of the check on delay")
        by_shard = collections.defaultdict(list)
        for write in self._timed:
            by_shard[write.shard].append(time_of(write.record))
        steps = [b - a for times in by_shard.values() for a, b in itertools.pairwise(times)]
        back = [-step for step in steps if step < 0]
        yield f"Steps back within a shard: {len(back)} of {len(steps)}" + (
            f", the longest by {max(back):.0f} s." if back else "."
        )
        trails = [write.date - time_of(write.record) for write in self._timed]
        yield (
            f"Records over 5 s behind their write's Date header: {sum(t > 5 for t in trails)} of "
            f"{len(trails)}. The furthest was {max(0, *trails):.0f} s behind."
        )

    def between(self):
        for step in (1, 2, 3, 4):
            self.table.put("between", step)
        partition, lowest = {"S": "between"}, {"N": "1"}
        try:
            items = self.table.db.query(
                TableName=self.table.name,
                KeyConditionExpression="#id = :id AND #step BETWEEN :low AND :high",
                ExpressionAttributeNames={"#id": "id", "#step": "step"},
                ExpressionAttributeValues={":id": partition, ":low": lowest, ":high": {"N": "3"}},
                ExclusiveStartKey={"id": partition, "step": lowest},
                ConsistentRead=True,
            )["Items"]
        except ClientError as error:
            if code_of(error) != INVALID:
                raise
            yield f"NO, it is refused. {error}"
        else:
            steps = [int(item["step"]["N"]) for item in items]
            yield f"{'Yes' if steps == [2, 3] else 'NO'}: from 1 to 3, after 1, it gave {steps}."

    def scan_jumps(self):
        table = self.table
        for number in range(9):
            table.put(f"scan-{number % 3}", number)
        scan = {"TableName": table.name, "ConsistentRead": True}
        pages = table.db.get_paginator("scan").paginate(**scan)
        stored = [item["id"]["S"] for page in pages for item in page["Items"]]
        visited, start = [], {}
        while len(visited) <= len(stored):
            reply = table.db.scan(**scan, Limit=1, **start)
            visited += [item["id"]["S"] for item in reply["Items"]]
            if not (last := reply.get("LastEvaluatedKey")):
                break
            start = {"ExclusiveStartKey": last | {"step": {"N": HIGHEST_NUMBER}}}
        yield (
            f"{'Yes' if sorted(visited) == sorted(set(stored)) else 'NO'}: it read {len(visited)} "
            f"of {len(stored)} items, and met {len(set(visited))} of {len(set(stored))} partition "
            "keys. Only a numeric sort key was tried."
        )

    def read_limit(self):
        table, arn = self.table, self.table.stream_arn()
        iterator = Reader(table, arn, table.open_shards(arn)[0], "LATEST").iterator

        def read():
            try:
                table.streams.get_records(ShardIterator=iterator)
            except ClientError as error:
                return code_of(error)
            return None

        for rate in self.sizes.rates:
            began, reads = time.monotonic(), []
            with ThreadPoolExecutor(32) as pool:
                for _ in range(round(rate * self.sizes.burst)):
                    reads.append(pool.submit(read))
                    time.sleep(1 / rate)
            reached = len(reads) / (time.monotonic() - began)
            refused = collections.Counter(filter(None, (task.result() for task in reads)))
            yield f"At {reached:.0f} a second: {refused.total()} of {len(reads)} refused" + (
                f" ({_tally(refused)})." if refused else "."
            )
            if refused:
                return
        raise NotSettled("no read was refused, so any limit is higher, or allows such a burst")

    def new_stream(self):
        table = self.table
        facts = table.describe()
        old = table.stream_arn()
        label = datetime.fromisoformat(facts["LatestStreamLabel"]).replace(tzinfo=UTC)
        after = label.timestamp() - facts["CreationDateTime"].timestamp()
        yield f"The label of the table's first stream is {after:+.3f} s from the table's creation."

        table.db.update_table(TableName=table.name, StreamSpecification={"StreamEnabled": False})
        wait_for(lambda: _is_active_without_stream(table.describe()), "the stream to turn off")
        reply = table.db.update_table(TableName=table.name, StreamSpecification=STREAM)
        if (arn := reply["TableDescription"].get("LatestStreamArn", old)) == old:
            raise NotSettled("turning the stream off and on again didn't name a new stream")
        early = []

        def write_until_enabled():
            table.put("enabling", 0, mark := f"early-{len(early)}")
            # Asked after the write, so a write that counts was certainly made before ENABLED.
            status = _unless_not_found(lambda: table.describe_stream(arn)).get("StreamStatus")
            if status != "ENABLED":
                early.append(mark)
            return status == "ENABLED"

        wait_for(write_until_enabled, "the new stream to be enabled")
        if not early:
            raise NotSettled("the new stream was enabled before any write could be made")
        # One item's writes stay in order, so any early record comes before this one.
        table.put("enabling", 0, "last")
        captured = set(map(mark_of, table.find(arn, "last")[1])).intersection(early)
        yield f"Writes captured while the stream was ENABLING: {len(captured)} of {len(early)}."


def _is_active_without_stream(facts):
    has_stream = facts.get("StreamSpecification", {}).get("StreamEnabled")
    return facts["TableStatus"] == "ACTIVE" and not has_stream


def _unless_not_found(request):
    """The reply, or an empty dict if DynamoDB says that there is no such table or stream."""
    try:
        return request()
    except ClientError as error:
        if code_of(error) != NOT_FOUND:
            raise
        return {}


def _read_to_second(reader):
    """The marks up to the write marked "second", and the longest run of empty pages before it."""
    marks, empty, longest = [], 0, 0
    while "second" not in marks:
        records = reader.read()
        marks += map(mark_of, records)
        empty = 0 if records else empty + 1
        longest = max(longest, empty)
        if empty == MOST_EMPTY_PAGES:
            raise NotSettled(f"a readable record hadn't come after {empty} empty pages")
    return marks, longest


def _tally(counts):
    return ", ".join(f"{name} {count}" for name, count in counts.items())
