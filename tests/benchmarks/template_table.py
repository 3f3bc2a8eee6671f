"""A simulated table of any size that stores nothing, and takes almost no CPU to serve.

On two cores, a server that builds each page item by item would set a benchmark's result. This one
makes each page from one template, with partition keys that no other page has.
"""

import json
import math
import zlib
from collections.abc import Sequence
from email.utils import formatdate

from dynapoll.dynamodb.codec import encode_item
from tests.benchmarks.backlog import FIRST
from tests.benchmarks.measure import sample_item
from tests.support.stream import PAGE_BYTES, Record, Simulator

_BLANK = "########"
_UNIT_BYTES = 4096


def _item(number):
    return encode_item(sample_item(f"{_BLANK}-{number % 100}", FIRST + number))


def _key(item):
    return {name: item[name] for name in ("workflow_id", "timestamp")}


class TemplateTable(Simulator):
    """Has ``count`` items that are older than its stream, in pages of 1 MB of JSON."""

    def __init__(self, count):
        super().__init__(shards=4)
        self._count = count
        self._page_items = PAGE_BYTES // len(json.dumps(_item(99)))
        self._texts = [json.dumps(_item(number)).encode() for number in range(self._page_items)]

    def answer(self, operation, body):
        if operation != "Scan":
            return super().answer(operation, body)
        reply = self._page(json.loads(body))
        headers = {
            "Content-Type": "application/x-amz-json-1.0",
            "Date": formatdate(self.now(), usegmt=True),
            "x-amz-crc32": str(zlib.crc32(reply)),
        }
        return 200, headers, reply

    def _page(self, request):
        """A page is named after the place of its first item in the table."""
        segment, segments = request.get("Segment", 0), request.get("TotalSegments", 1)
        start, end = (self._count * number // segments for number in (segment, segment + 1))
        if after := request.get("ExclusiveStartKey"):
            page = int(after["workflow_id"]["S"][: len(_BLANK)])
            start = page + int(after["timestamp"]["N"]) - FIRST + 1
        count = min(self._page_items, end - start, request.get("Limit", math.inf))
        items = b", ".join(self._texts[:count])
        units = {"TableName": self.name, "CapacityUnits": math.ceil(len(items) / _UNIT_BYTES)}
        rest = {"Count": count, "ScannedCount": count, "ConsumedCapacity": units}
        if start + count < end:
            rest["LastEvaluatedKey"] = _key(_item(count - 1))
        reply = b'{"Items": [%b], %b' % (items, json.dumps(rest)[1:].encode())
        return reply.replace(_BLANK.encode(), b"%0*d" % (len(_BLANK), start))

    def add_removals(self, count):
        """Fills a new stream of one shard with the removals of ``count`` different items."""
        [shard] = self.open_shards
        shard.records = _Removals(range(shard.start + 1, shard.start + 1 + count), self.now())


class _Removals(Sequence):
    """A shard's records, each made when it is read."""

    def __init__(self, sequences, time):
        self._sequences, self._time = sequences, time
        item = _item(0)
        write = {"ApproximateCreationDateTime": int(time), "SequenceNumber": _BLANK}
        write |= {"Keys": _key(item), "OldImage": item}
        self._text = json.dumps({"eventID": _BLANK, "eventName": "REMOVE", "dynamodb": write})

    def __len__(self):
        return len(self._sequences)

    def __getitem__(self, at):
        if isinstance(at, slice):
            return list(map(self._record, self._sequences[at]))
        return self._record(self._sequences[at])

    def _record(self, sequence):
        return Record(sequence, self._time, self._text.replace(_BLANK, str(sequence)))
