"""Sends the cursor's requests to DynamoDB, and turns the responses into its replies."""

import contextlib
import threading

import attrs

from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.times import parse_time
from dynapoll.config import Config
from dynapoll.dynamodb import codec, failures
from dynapoll.dynamodb.botocore_internals import UNPARSED
from dynapoll.dynamodb.codec import UNDECODED, Wire
from dynapoll.dynamodb.query import page_of
from dynapoll.dynamodb.request import (
    call,
    call_stream,
    can_open_at_a_time,
    date_of,
    stream_endpoint,
)
from dynapoll.dynamodb.resource import is_loopback
from dynapoll.dynamodb.scan_pace import default_rate, units_of
from dynapoll.dynamodb.table import init_command, key_names
from dynapoll.dynamodb.target import events_table
from dynapoll.errors import SourceError
from dynapoll.streams import records, requests
from dynapoll.streams.requests import DatedReply, Request

# A stream that began within this many seconds of its table's creation was created with the table.
_SAME_MOMENT = 2
# The default of stream_delay: the seconds allowed for a write to reach the stream. AWS promises
# only "near-real time". A server on this machine is allowed no delay, so that tests stay quick.
_STREAM_DELAY = 2.0
_HANDLED_BY_CURSOR = {requests.EXPIRED, requests.TRIMMED, requests.NOT_FOUND, *requests.THROTTLED}


class Reader:
    """Makes one run's requests. ``read`` changes no state, so several threads may call it at once.

    ``called_at`` is when the caller started the run, on the monotonic clock.
    """

    def __init__(self, config: Config, called_at: float | None = None) -> None:
        self.called_at = real_monotonic() if called_at is None else called_at
        self._is_cancelled = False
        self._config = config
        self._table = events_table(config)
        # A page takes about twice its memory while it is decoded, and the GIL lets only one thread
        # decode at a time anyway. So the pages take turns.
        self._decoding = threading.Lock()

    def cancel(self) -> None:
        """Stops any read that is skipping through empty pages. Call it when the run has ended."""
        self._is_cancelled = True

    def read(self, request: Request) -> DatedReply:
        """Returns the reply, or raises ``SourceError``."""
        try:
            match request:
                case requests.GetRecords():
                    return self._read_shard(request)
                case requests.OpenShard():
                    return self._open(request)
                case requests.ListShards():
                    return self._list(request)
                case requests.Scan():
                    return self._scan(request)
                case requests.Decode():
                    return self._decode(request)
                case requests.DescribeTable():
                    return self._describe()
        except SourceError as error:
            of_stream = not isinstance(request, requests.Scan | requests.DescribeTable)
            is_throttled = isinstance(request, requests.Scan) and error.code in failures.THROTTLED
            if is_throttled or (of_stream and error.code in _HANDLED_BY_CURSOR):
                return requests.ErrorReply(date_of(getattr(error.__cause__, "response", {})), error)
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as cause:
            raise failures.bad_reply(self._table, "a field is missing or malformed") from cause

    def _describe(self) -> requests.TableInfo:
        reply = call(self._table, "describe_table")
        table = reply["Table"]
        setup = table.get("StreamSpecification") or {}
        keys, date = key_names(table), date_of(reply)
        # A stream's label is the time at which it began. If the label isn't a time, use the table's
        # creation, since the stream can't be older than that.
        made, added = 0.0, None
        with contextlib.suppress(KeyError, ValueError):
            made = table["CreationDateTime"].timestamp()
        with contextlib.suppress(KeyError, ValueError):
            table_made, made = made, parse_time(table["LatestStreamLabel"]) / 1e6
            if table_made and made - table_made > _SAME_MOMENT:
                added = made
        if (delay := self._config.stream_delay) is None:
            delay = 0 if is_loopback(stream_endpoint(self._table)) else _STREAM_DELAY
        types = {
            a["AttributeName"]: a["AttributeType"] for a in table.get("AttributeDefinitions", ())
        }
        return requests.TableInfo(
            date,
            arn=table["TableArn"],
            keys=keys,
            partition_type=types.get(keys[0]),
            stream=table.get("LatestStreamArn") if setup.get("StreamEnabled") else None,
            label=table.get("LatestStreamLabel"),
            has_new_images=setup.get("StreamViewType") not in {"KEYS_ONLY", "OLD_IMAGE"},
            stream_made=min(made, date),
            stream_added=added,
            delay=delay,
            called_at=date - (real_monotonic() - self.called_at),
            scan_rate=self._config.scan_rate or default_rate(table),
            item_count=table.get("ItemCount", 0),
            init_command=init_command(self._table),
        )

    def _list(self, request: requests.ListShards) -> DatedReply:
        start = {"ExclusiveStartShardId": request.after} if request.after else {}
        reply = call_stream(self._table, "describe_stream", StreamArn=request.stream, **start)
        stream = reply["StreamDescription"]
        shards = [
            requests.ListedShard(
                shard["ShardId"],
                shard.get("ParentShardId") or None,
                bool(shard.get("SequenceNumberRange", {}).get("EndingSequenceNumber")),
            )
            for shard in stream.get("Shards", ())
        ]
        turned_off, more = stream["StreamStatus"] == "DISABLED", stream.get("LastEvaluatedShardId")
        return requests.Listing(
            date_of(reply), shards, stream.get("StreamLabel"), turned_off, more or None
        )

    def _open(self, request: requests.OpenShard) -> requests.Opened:

        def open_at(kind: str, **where: object) -> requests.Opened:
            shard = {"StreamArn": request.stream, "ShardId": request.shard}
            reply = call_stream(
                self._table, "get_shard_iterator", **shard, ShardIteratorType=kind, **where
            )
            return requests.Opened(date_of(reply), reply["ShardIterator"])

        if request.after is not None:
            return open_at("AFTER_SEQUENCE_NUMBER", SequenceNumber=request.after)
        # Some servers, and some versions of botocore, can't open a shard at a time. Then
        # ``_get_records`` drops the records that are too old.
        if request.since is not None and can_open_at_a_time(self._table):
            try:
                return open_at("AT_TIMESTAMP", Timestamp=request.since)
            except SourceError as error:
                if error.code != failures.INVALID:
                    raise
        # Never use LATEST. If such an iterator has to be replaced, the writes in between are lost.
        return open_at("TRIM_HORIZON")

    def _read_shard(self, request: requests.GetRecords) -> requests.Records:
        """Reads a page, and opens the shard again if the iterator can no longer be used.

        The new iterator is used at once, and empty pages are skipped. If the new iterator went back
        to the cursor instead, a slow handler could let it expire again before its turn came.
        """
        try:
            return self._get_records(request, request.iterator)
        except SourceError as error:
            is_from_oldest = request.reopen.after is None and request.reopen.since is None
            if error.code != requests.EXPIRED and not (
                error.code == requests.TRIMMED and is_from_oldest
            ):
                raise
        opened = self._open(request.reopen)
        page, empty = self._get_records(request, opened.iterator), 0
        # If a read fails here, return the last page that worked. The cursor goes on from that page,
        # and will meet the failure itself if it persists.
        with contextlib.suppress(SourceError):
            while page.last is None and page.iterator and not self._is_cancelled:
                if empty + 1 == requests.EMPTY_PAGES_AFTER_OPENING:
                    break
                page, empty = self._get_records(request, page.iterator), empty + 1
        return attrs.evolve(page, reopened_at=opened.date, empty_before=empty)

    def _get_records(self, request: requests.GetRecords, iterator: str) -> requests.Records:
        reply = call_stream(self._table, "get_records", ShardIterator=iterator)
        with self._decoding:
            return self._decode_records(request, reply)

    def _decode_records(self, request: requests.GetRecords, reply: Wire) -> requests.Records:
        page = records.parse_batch(body := reply[UNPARSED])
        config, keys, actions = self._config, request.keys, records.wanted_actions(self._config)
        after, since = int(request.after or -1), request.since or 0
        events, refs, first, ref = [], [], None, None
        for record in page.records:
            write = record.dynamodb
            if write.approximate_creation_date_time is None:
                raise ValueError("a record has no time")
            ref = write.sequence_number, write.approximate_creation_date_time
            first = first or ref
            is_new = ref[1] >= since and int(ref[0]) > after
            if is_new and (action := records.action_of(record)) in actions:
                events.append(
                    records.record_event(record, action, config, keys, request.generation)
                )
                refs.append(ref)
        date, following = date_of(reply), page.next_shard_iterator or None
        record_size = codec.memory_for(body) // max(len(page.records), 1)
        return requests.Records(date, events, refs, first, ref, following, len(body), record_size)

    def _scan(self, request: requests.Scan) -> requests.ScannedPage:
        params: Wire = {"ReturnConsumedCapacity": "TOTAL"}
        if request.limit:
            params["Limit"] = request.limit
        if request.segments > 1:
            params |= {"Segment": request.segment, "TotalSegments": request.segments}
        if request.after is not None:
            key = zip(request.keys, request.after, strict=True)
            params["ExclusiveStartKey"] = {name: codec.encode(part) for name, part in key if name}
        reply = call(self._table, "scan", ConsistentRead=True, **params)
        if UNDECODED not in reply:
            # A real page has its items under UNDECODED, still as JSON. Any other reply is malformed
            # or comes from botocore's Stubber in a test, and page_of raises if it is malformed.
            page_of(self._table, reply)
        size, more = sum(map(len, items := reply.get(UNDECODED, ()))), None
        if last := reply.get("LastEvaluatedKey"):
            partition, sort = (name and codec.decode(last[name]) for name in request.keys)
            more = partition, sort
        return requests.ScannedPage(
            date_of(reply), reply, len(items), units_of(reply, size), size, more
        )

    def _decode(self, request: requests.Decode) -> DatedReply:
        page, config = request.page, self._config
        try:
            items = page_of(self._table, page.undecoded)[0]
            keys, generation, ids = request.keys, request.generation, request.needs_ids
            events = [records.backfill_event(item, config, keys, generation, ids) for item in items]
        except (SourceError, KeyError):
            # Raising would have the run retry, and decoding the same bytes again can't help.
            return requests.ErrorReply(
                page.date, failures.bad_reply(self._table, "an item is malformed")
            )
        size = codec.memory_for(b",".join(page.undecoded.get(UNDECODED, ())))
        return requests.DecodedItems(page.date, events, size)
