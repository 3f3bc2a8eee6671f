"""One table and its stream, as DynamoDB's wire protocol shows them. No I/O and no threads.

No server that runs locally rolls a shard over or trims one, so this does. It behaves well until a
test sets one of the attributes that ``Simulator.__init__`` lists, or calls one of its methods.
"""

import bisect
import collections
import json
import math
import time
import zlib
from email.utils import formatdate
from operator import attrgetter

import attrs

from dynapoll.dynamodb.codec import encode_item, to_json_values

HOUR, DAY = 3600, 86_400
ITERATOR_LIFE = 900
PAGE_BYTES = 1 << 20
UNIT_BYTES = 4096
BURST_SECONDS = 300
_HASHES = 1 << 32
_sequence = attrgetter("sequence")


class Refusal(Exception):
    """Its one argument is DynamoDB's code for the error."""


@attrs.frozen
class Record:
    sequence: int
    time: float
    text: str


@attrs.define(eq=False)
class Shard:
    id: str
    parent: str | None
    hashes: range  # Of the items whose writes it takes
    start: int
    records: list[Record] = attrs.Factory(list)
    end: int | None = None
    closed_at: float = math.inf
    trimmed_through: int = 0
    listed: bool = True
    looks_open: bool = False  # In listings, although it has closed
    hidden_until: float = -math.inf  # No listing has it before this time.


@attrs.define
class Stream:
    arn: str
    view: str
    created_at: float
    shards: dict[str, Shard] = attrs.Factory(dict)
    turned_off_at: float = math.inf


@attrs.define
class Capacity:
    """Read units that come at ``rate`` a second, of which an application steadily uses ``used``.

    As in DynamoDB, a read is let in while any units are banked, and may then overdraw them.
    """

    rate: float
    most_banked: float
    banked: float
    at: float
    used: float = 0
    overdrafts: int = 0  # Each would have throttled the application.

    def has_room(self, now):
        earned = (self.rate - self.used) * (now - self.at)
        self.banked, self.at = min(self.banked + earned, self.most_banked), now
        return self.banked > 0

    def spend(self, units):
        self.banked -= units
        self.overdrafts += self.banked < 0


class Simulator:
    arn_shape = "{table}/stream/{label}"

    def __init__(
        self,
        clock=time.time,
        *,
        shards=1,
        view="NEW_AND_OLD_IMAGES",
        keys=(("workflow_id", "S"), ("timestamp", "N")),
    ):
        """``clock`` gives seconds since 1970. With ``view=None`` the table has no stream."""
        self.clock = clock
        self.skew = 0  # Seconds that the server is ahead of ``clock``
        self.lag = 0  # Seconds from a write until its record can be read
        self.retention = DAY  # DynamoDB may keep records for longer.
        self.page_size = self.scan_size = 1000
        self.listing_size = 100
        self.empty_pages = 0  # Before each page that has records
        self.ends_with_records = True  # Otherwise a shard's last page is an empty one.
        self.at_timestamp = False  # Whether that type of iterator is known
        self.left_out = set()  # Ids of shards, each missing from the next listing only
        self.failures = collections.defaultdict(list)  # By operation, its next calls' error codes
        self.false_ends = collections.Counter()  # By shard id, pages that will lack an iterator
        self.denials = collections.Counter()  # By shard id, requests that won't find it
        self.checks_place = True  # Otherwise only GetRecords refuses a place that was trimmed.
        self.ends_shards = True  # Otherwise a closed shard goes on giving iterators.
        self.reads_a_second = self.listings_a_second = math.inf  # More are throttled.
        self.throttled = 0
        self.latency = 0  # Real seconds that each reply takes, on loopback
        self.size_factor = 1  # A read counts each item as this many times its size.
        self.capacity, self._throughput = None, {}  # See ``provision``.
        self.partitions, self.partition_rate = 1, math.inf  # DynamoDB's rate is 3,000.
        self.skew_of_segments = 1  # Above 1, the first segments get most of the partition keys.
        self.scans = []  # The time, segment, total of segments and units of each Scan that worked
        self.ids_tell_time = False  # Whether new shards' ids have their opening time, as AWS's do
        self.calls = collections.Counter()  # By operation
        self._recent = collections.defaultdict(collections.deque)  # Times, by what is limited

        self.name, self.keys = "workflow-events", dict(keys)
        self.created_at = None  # If set, a stream that is younger than the table shows as that.
        self.stream, self._streams = None, {}
        # By place, which is the hash of an item's key and then the key. Scans go in that order.
        self._items, self._places = {}, []
        self._segments = {}  # By a total of segments, each one's places
        self._partitions = {}  # By number, its Capacity
        self._last_write = None, None  # Its place, and the item that a stale scan sees there
        # Soon a digit longer, so that comparing them as text goes wrong.
        self._sequence = 10**21 - 60
        if view:
            self.turn_on(view, shards)

    def now(self):
        return self.clock() + self.skew

    def provision(self, units, *, on_demand=False):
        """Limits reads to this many units a second, and returns the table's ``Capacity``."""
        self._throughput = {
            "ProvisionedThroughput": {"ReadCapacityUnits": 0 if on_demand else units},
            "OnDemandThroughput": {"MaxReadRequestUnits": units if on_demand else -1},
        }
        banked = units * BURST_SECONDS
        self.capacity = Capacity(units, banked, banked, self.now())
        return self.capacity

    # Writes. Each returns its record's sequence number, or None if it has no record.

    def put(self, item):
        return self.put_encoded(to_json_values(encode_item(item)))

    def put_encoded(self, wire):
        return self._write(wire, json.dumps(wire))

    def remove(self, key, *, expired=False):
        return self._write(to_json_values(encode_item(key)), None, expired)

    # The stream's life.

    @property
    def open_shards(self):
        return [shard for shard in self.stream.shards.values() if shard.end is None]

    def roll_over(self, shard=None, *, children=1, late=0):
        """Close a shard, and return its children. The last ``late`` of them aren't listed yet."""
        shard = shard or self.open_shards[0]
        self._close(shard)
        born = self._open(shard.id, shard.hashes, children)
        for child in born[children - late :]:
            child.listed = False
        return born

    def settle(self):
        """Make listings tell the truth."""
        self.left_out.clear()
        for stream in self._streams.values():
            for shard in stream.shards.values():
                shard.listed, shard.looks_open, shard.hidden_until = True, False, -math.inf

    def turn_off(self):
        for shard in self.open_shards:
            self._close(shard)
        self.stream.turned_off_at = min(self.stream.turned_off_at, self.now())

    def turn_on(self, view="NEW_AND_OLD_IMAGES", shards=1):
        """Start a new stream, in place of any other."""
        if self.stream:
            self.turn_off()
        label = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(self.now()))
        arn = self.arn_shape.format(table=self._table_arn, label=f"{label}.{len(self._streams):03}")
        self.stream = self._streams[arn] = Stream(arn, view, self.now())
        self._open(None, range(_HASHES), shards)

    # The wire.

    def answer(self, operation, body):
        """The status, headers and body of the reply to a request."""
        self.calls[operation] += 1
        try:
            if self.failures[operation]:
                raise Refusal(self.failures[operation].pop(0))
            status, text = 200, self._OPERATIONS[operation](self, json.loads(body))
        except Refusal as code:
            error = {"__type": f"com.amazonaws.dynamodb.v20120810#{code}", "message": "Refused"}
            status, text = 400, json.dumps(error)
        reply = text.encode()
        headers = {
            "Content-Type": "application/x-amz-json-1.0",
            "Date": formatdate(self.now(), usegmt=True),
            "x-amz-crc32": str(zlib.crc32(reply)),
        }
        return status, headers, reply

    def _describe_table(self, request):
        self._check_table(request)
        table = {
            "TableName": self.name,
            "TableArn": self._table_arn,
            "TableStatus": "ACTIVE",
            "CreationDateTime": self.created_at,
            "ItemCount": len(self._items),
            **self._throughput,
            "KeySchema": self._key_schema,
            "AttributeDefinitions": [
                {"AttributeName": name, "AttributeType": kind} for name, kind in self.keys.items()
            ],
        }
        if stream := self.stream:
            table["LatestStreamArn"] = stream.arn
            table["LatestStreamLabel"] = stream.arn.rpartition("/")[2]
            if stream.turned_off_at == math.inf:
                table["StreamSpecification"] = {
                    "StreamEnabled": True,
                    "StreamViewType": stream.view,
                }
        return json.dumps({"Table": table})

    def _scan(self, request):
        self._check_table(request)
        after = request.get("ExclusiveStartKey")
        segment, total = request.get("Segment", 0), request.get("TotalSegments", 1)
        if not 0 <= segment < total or (after and self._part_of(after, total) != segment):
            raise Refusal("ValidationException")
        ours = self._places_of(segment, total)
        start = bisect.bisect_right(ours, self._place(after)) if after else 0
        limit = min(request.get("Limit", math.inf), self.scan_size)
        places = ours[start : min(start + limit, len(ours))]
        stale = {} if request.get("ConsistentRead") else dict([self._last_write])
        texts = (stale.get(place, self._items[place]) or "" for place in places)
        items = _one_page(texts, PAGE_BYTES / self.size_factor)
        first = json.loads(places[0][1]) if places else None
        units, reply = self._charge(request, first, sum(map(len, items)))
        self.scans.append((self.now(), segment, total, units))
        reply |= {"Count": len(items), "ScannedCount": len(items)}
        # A full page carries a key even if nothing follows it.
        if len(items) == limit or len(items) < len(places):
            reply["LastEvaluatedKey"] = json.loads(places[len(items) - 1][1])
        return _with_list(reply, "Items", filter(None, items))

    def _part_of(self, key, total):
        """Which of ``total`` segments or partitions has the key. Only its partition key counts."""
        share = zlib.crc32(repr(key[next(iter(self.keys))]).encode()) / _HASHES
        return int(share**self.skew_of_segments * total)

    def _places_of(self, segment, total):
        if total == 1:
            return self._places
        if total not in self._segments:
            self._segments[total] = segments = [[] for _ in range(total)]
            for place in self._places:
                segments[self._part_of(json.loads(place[1]), total)].append(place)
        return self._segments[total][segment]

    def _lists_with(self, key):
        return [self._places, *(s[self._part_of(key, n)] for n, s in self._segments.items())]

    def _charge(self, request, key, size):
        """Throttles a read at ``key``, or returns its units and what its reply says of them."""
        units = max(math.ceil(size * self.size_factor / UNIT_BYTES), 1)
        units /= 1 if request.get("ConsistentRead") else 2
        limits, now = [self.capacity] if self.capacity else [], self.now()
        if key and (rate := self.partition_rate) < math.inf:
            number = self._part_of(key, self.partitions)
            limits.append(self._partitions.setdefault(number, Capacity(rate, rate, rate, now)))
        if not all(limit.has_room(now) for limit in limits):
            self.throttled += 1
            raise Refusal("ProvisionedThroughputExceededException")
        for limit in limits:
            limit.spend(units)
        if request.get("ReturnConsumedCapacity", "NONE") == "NONE":
            return units, {}
        return units, {"ConsumedCapacity": {"TableName": self.name, "CapacityUnits": units}}

    def _get_item(self, request):
        self._check_table(request)
        if {name: next(iter(value)) for name, value in request["Key"].items()} != self.keys:
            raise Refusal("ValidationException")
        item = self._items.get(self._place(request["Key"]))
        reply = self._charge(request, request["Key"], len(item or ""))[1]
        return json.dumps(reply | ({"Item": json.loads(item)} if item else {}))

    def _describe_stream(self, request):
        stream = self._find_stream(request["StreamArn"])
        self._limit_rate(stream.arn, self.listings_a_second)
        after = request.get("ExclusiveStartShardId", "")
        shards = [
            shard
            for shard in stream.shards.values()
            if shard.id > after and shard.listed and not self._is_gone(shard.closed_at)
            if shard.hidden_until <= self.now()
        ]
        page = shards[: min(request.get("Limit", 100), self.listing_size)]
        description = {
            "StreamArn": stream.arn,
            "StreamLabel": stream.arn.rpartition("/")[2],
            "StreamStatus": "ENABLED" if stream.turned_off_at == math.inf else "DISABLED",
            "StreamViewType": stream.view,
            "CreationRequestDateTime": stream.created_at,
            "TableName": self.name,
            "KeySchema": self._key_schema,
            "Shards": [_listed(shard) for shard in page if shard.id not in self.left_out],
        }
        self.left_out -= {shard.id for shard in page}
        if len(page) < len(shards):
            description["LastEvaluatedShardId"] = page[-1].id
        return json.dumps({"StreamDescription": description})

    def _get_shard_iterator(self, request):
        arn, kind = request["StreamArn"], request["ShardIteratorType"]
        shard = self._find_shard(arn, request["ShardId"])
        if kind == "TRIM_HORIZON":
            after = shard.trimmed_through
        elif kind == "LATEST":
            after = self._sequence
        elif kind == "AT_TIMESTAMP" and self.at_timestamp:
            older = [r.sequence for r in shard.records if int(r.time) < request["Timestamp"]]
            after = max(older, default=shard.trimmed_through)
        elif kind in {"AT_SEQUENCE_NUMBER", "AFTER_SEQUENCE_NUMBER"}:
            sequence = int(request["SequenceNumber"])
            if not shard.start <= sequence <= (shard.end or self._sequence):
                raise Refusal("ValidationException")
            # Even if no later record was trimmed.
            if sequence <= shard.trimmed_through and self.checks_place:
                raise Refusal("TrimmedDataAccessException")
            after = sequence - (kind == "AT_SEQUENCE_NUMBER")
        else:
            raise Refusal("ValidationException")
        return json.dumps({"ShardIterator": self._iterator(arn, shard, after)})

    def _get_records(self, request):
        arn, shard_id, after, empties, issued_at = json.loads(request["ShardIterator"])
        if self.now() - issued_at > ITERATOR_LIFE:
            raise Refusal("ExpiredIteratorException")
        shard = self._find_shard(arn, shard_id)
        self._limit_rate(shard_id, self.reads_a_second)
        if after < shard.trimmed_through:
            raise Refusal("TrimmedDataAccessException")
        start = bisect.bisect_right(shard.records, after, key=_sequence)
        records = shard.records[start : start + min(request.get("Limit", 1000), self.page_size)]
        readable = self.now() - self.lag
        texts = _one_page(record.text for record in records if record.time <= readable)
        if texts and empties < self.empty_pages:
            texts, empties = [], empties + 1
        elif texts:
            after, empties = records[len(texts) - 1].sequence, 0
        drained = shard.end is not None and start + len(texts) == len(shard.records)
        reply = {}
        if self.false_ends[shard_id]:
            self.false_ends[shard_id] -= 1
        elif not (drained and self.ends_shards) or (texts and not self.ends_with_records):
            reply["NextShardIterator"] = self._iterator(arn, shard, after, empties)
        return _with_list(reply, "Records", texts)

    _OPERATIONS = {  # noqa: RUF012
        "DescribeTable": _describe_table,
        "Scan": _scan,
        "GetItem": _get_item,
        "DescribeStream": _describe_stream,
        "GetShardIterator": _get_shard_iterator,
        "GetRecords": _get_records,
    }

    # What the above share.

    @property
    def _table_arn(self):
        return f"arn:aws:dynamodb:us-east-1:123456789012:table/{self.name}"

    @property
    def _key_schema(self):
        roles = zip(self.keys, ["HASH", "RANGE"], strict=False)
        return [{"AttributeName": name, "KeyType": role} for name, role in roles]

    def _place(self, wire):
        # The sort key first, since a record's keys come in no promised order.
        key = json.dumps({name: wire[name] for name in reversed(self.keys)})
        return zlib.crc32(key.encode()), key

    def _write(self, wire, new, expired=False):
        place = self._place(wire)
        if (old := self._items.get(place)) == new:
            return None
        self._last_write = place, old
        if new is None:
            del self._items[place]
            for places in self._lists_with(wire):
                del places[bisect.bisect_left(places, place)]
        else:
            self._items[place] = new
            for places in self._lists_with(wire) if old is None else ():
                bisect.insort(places, place)
        if not self.stream or self.stream.turned_off_at < math.inf:
            return None
        return self._record(place, old, new, expired)

    def _record(self, place, old, new, expired):
        sequence, now, view = self._next_sequence(), self.now(), self.stream.view
        change = [
            f'"ApproximateCreationDateTime": {int(now)}',
            f'"Keys": {place[1]}',
            *([f'"NewImage": {new}'] if new and "NEW" in view else []),
            *([f'"OldImage": {old}'] if old and "OLD" in view else []),
            f'"SequenceNumber": "{sequence}"',
            f'"SizeBytes": {len(new or old)}',
            f'"StreamViewType": "{view}"',
        ]
        head = {
            "eventID": f"{sequence:032x}",
            "eventName": "REMOVE" if new is None else "MODIFY" if old else "INSERT",
            "eventVersion": "1.1",
            "eventSource": "aws:dynamodb",
            "awsRegion": "us-east-1",
        }
        if expired:
            head["userIdentity"] = {"PrincipalId": "dynamodb.amazonaws.com", "Type": "Service"}
        text = f'{json.dumps(head)[:-1]}, "dynamodb": {{{", ".join(change)}}}}}'
        [shard] = [shard for shard in self.open_shards if place[0] in shard.hashes]
        shard.records.append(Record(sequence, now, text))
        return sequence

    def _next_sequence(self):
        self._sequence += 7
        return self._sequence

    def _open(self, parent, hashes, count):
        born = []
        for number in range(count):
            start = self._next_sequence()
            part = hashes[len(hashes) * number // count : len(hashes) * (number + 1) // count]
            born.append(Shard(self._shard_id(start), parent, part, start))
        self.stream.shards.update({shard.id: shard for shard in born})
        return born

    def _shard_id(self, start):
        if self.ids_tell_time:
            return f"shardId-{int(self.now() * 1000):020}-{start % 16**8:08x}"
        return f"shardId-{start:024}-0a1b2c3d"

    def _close(self, shard):
        shard.end, shard.closed_at = self._next_sequence(), self.now()

    def _iterator(self, arn, shard, after, empties=0):
        return json.dumps([arn, shard.id, after, empties, self.now()])

    def _limit_rate(self, what, most):
        recent = self._recent[what]
        while recent and recent[0] <= self.now() - 1:
            recent.popleft()
        if len(recent) >= most:
            self.throttled += 1
            raise Refusal("LimitExceededException")
        if most != math.inf:
            recent.append(self.now())

    def _is_gone(self, since):
        return since < self.now() - self.retention

    def _check_table(self, request):
        if request["TableName"] != self.name:
            raise Refusal("ResourceNotFoundException")

    def _find_stream(self, arn):
        if arn not in self._streams or self._is_gone(self._streams[arn].turned_off_at):
            raise Refusal("ResourceNotFoundException")
        return self._streams[arn]

    def _find_shard(self, arn, shard_id):
        """The shard, trimmed."""
        shard = self._find_stream(arn).shards.get(shard_id)
        if self.denials[shard_id]:
            self.denials[shard_id] -= 1
            raise Refusal("ResourceNotFoundException")
        if shard is None or self._is_gone(shard.closed_at):
            raise Refusal("ResourceNotFoundException")
        if old := bisect.bisect_left(shard.records, True, key=lambda r: not self._is_gone(r.time)):
            shard.trimmed_through = shard.records[old - 1].sequence
            del shard.records[:old]
        return shard


def _listed(shard):
    numbers = {"StartingSequenceNumber": str(shard.start)}
    if shard.end is not None and not shard.looks_open:
        numbers["EndingSequenceNumber"] = str(shard.end)
    parent = {"ParentShardId": shard.parent} if shard.parent else {}
    return {"ShardId": shard.id, "SequenceNumberRange": numbers, **parent}


def _one_page(texts, most=PAGE_BYTES):
    page, size = [], 0
    for text in texts:
        if (size := size + len(text)) > most and page:
            break
        page.append(text)
    return page


def _with_list(reply, name, texts):
    """JSON for a reply, with a member whose elements are JSON already."""
    rest = "".join(f", {json.dumps(key)}: {json.dumps(value)}" for key, value in reply.items())
    return f'{{"{name}": [{", ".join(texts)}]{rest}}}'
