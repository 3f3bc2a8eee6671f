"""Carrying out one of the table cursor's requests on DynamoDB."""

import contextlib

from dynapoll._monotonic import real_monotonic
from dynapoll._times import parse_time
from dynapoll.config import Config
from dynapoll.config.parts import events_table
from dynapoll.dynamodb import codec, failures
from dynapoll.dynamodb.codec import Wire
from dynapoll.dynamodb.fastpath import UNPARSED
from dynapoll.dynamodb.query import page_of
from dynapoll.dynamodb.request import call, call_stream, can_open_at_a_time, date_of
from dynapoll.dynamodb.table import key_names
from dynapoll.errors import SourceError
from dynapoll.streams import records, requests
from dynapoll.streams.requests import Reply, Request

# A page ends at 1 MB or 1,000 records, which are never smaller than this in all. So it suggests
# that more are waiting.
_LARGE_BYTES = 200_000
# A stream whose label is this close to its table's making came with the table.
_SAME_MOMENT = 2


class Reader:
    def __init__(self, config: Config, called_at: float | None = None) -> None:
        self.called_at = real_monotonic() if called_at is None else called_at
        self._config = config
        self._table = events_table(config)

    def read(self, request: Request, limit: int | None) -> Reply:
        try:
            match request:
                case requests.GetRecords():
                    return self._get_records(request)
                case requests.OpenShard():
                    return self._open(request)
                case requests.ListShards():
                    return self._list(request)
                case requests.Scan():
                    return self._scan(request, limit)
                case requests.DescribeTable():
                    return self._describe()
        except SourceError as error:
            of_stream = not isinstance(request, requests.Scan | requests.DescribeTable)
            if of_stream and error.code in {requests.EXPIRED, requests.TRIMMED, requests.NOT_FOUND}:
                return requests.Refusal(date_of(getattr(error.__cause__, "response", {})), error)
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as cause:
            raise failures.bad_reply(self._table, "a field is missing or malformed") from cause

    def _describe(self) -> requests.TableFacts:
        reply = call(self._table, "describe_table")
        table = reply["Table"]
        setup = table.get("StreamSpecification") or {}
        added = None
        with contextlib.suppress(KeyError, ValueError):
            label = parse_time(table["LatestStreamLabel"]) / 1e6
            if label - table["CreationDateTime"].timestamp() > _SAME_MOMENT:
                added = label
        return requests.TableFacts(
            date_of(reply),
            table["TableArn"],
            key_names(table),
            table.get("LatestStreamArn") if setup.get("StreamEnabled") else None,
            setup.get("StreamViewType") not in {"KEYS_ONLY", "OLD_IMAGE"},
            added,
            real_monotonic() - self.called_at,
        )

    def _list(self, request: requests.ListShards) -> Reply:
        start = {"ExclusiveStartShardId": request.after} if request.after else {}
        reply = call_stream(self._table, "describe_stream", StreamArn=request.stream, **start)
        stream = reply["StreamDescription"]
        # Some local servers answer for the table's present stream, whichever was asked for.
        if not request.stream.endswith(stream.get("StreamLabel") or ""):
            error = failures.bad_reply(self._table, "it describes another stream")
            return requests.Refusal(date_of(reply), error)
        shards = [
            requests.ListedShard(
                shard["ShardId"],
                shard.get("ParentShardId") or None,
                bool(shard.get("SequenceNumberRange", {}).get("EndingSequenceNumber")),
            )
            for shard in stream.get("Shards", ())
        ]
        turned_off, more = stream["StreamStatus"] == "DISABLED", stream.get("LastEvaluatedShardId")
        return requests.Listing(date_of(reply), shards, turned_off, more or None)

    def _open(self, request: requests.OpenShard) -> requests.Opened:
        def open_at(kind: str, **where: object) -> requests.Opened:
            shard = {"StreamArn": request.stream, "ShardId": request.shard}
            reply = call_stream(
                self._table, "get_shard_iterator", **shard, ShardIteratorType=kind, **where
            )
            return requests.Opened(date_of(reply), reply["ShardIterator"])

        if request.after is not None:
            return open_at("AFTER_SEQUENCE_NUMBER", SequenceNumber=request.after)
        if request.since is not None and can_open_at_a_time(self._table):
            try:
                return open_at("AT_TIMESTAMP", Timestamp=request.since)
            except SourceError as error:
                if error.code != failures.INVALID:
                    raise
        # Never LATEST, which loses what is written between two iterators.
        return open_at("TRIM_HORIZON")

    def _get_records(self, request: requests.GetRecords) -> requests.Records:
        reply = call_stream(self._table, "get_records", ShardIterator=request.iterator)
        page = records.parse_batch(reply[UNPARSED])
        config, keys, actions = self._config, request.keys, self._config.actions
        after, since = int(request.after or -1), request.since or 0
        events, places, place = [], [], None
        for record in page.records:
            write = record.dynamodb
            if write.approximate_creation_date_time is None:
                raise ValueError("a record has no time")
            place = write.sequence_number, write.approximate_creation_date_time
            is_new = place[1] >= since and int(place[0]) > after
            if is_new and (action := records.action_of(record)) in actions:
                events.append(records.record_event(record, action, config, keys))
                places.append(place)
        is_large = len(reply[UNPARSED]) >= _LARGE_BYTES
        following = page.next_shard_iterator or None
        return requests.Records(date_of(reply), events, places, place, following, is_large)

    def _scan(self, request: requests.Scan, limit: int | None) -> requests.Items:
        params: Wire = {"Limit": limit} if limit else {}
        if request.after is not None:
            key = zip(request.keys, request.after, strict=True)
            params["ExclusiveStartKey"] = {name: codec.encode(part) for name, part in key if name}
        reply = call(self._table, "scan", ConsistentRead=True, **params)
        items, last = page_of(self._table, reply)
        events = [records.backfill_event(item, self._config, request.keys) for item in items]
        if last is None:
            return requests.Items(date_of(reply), events, None)
        partition, sort = (name and codec.decode(last[name]) for name in request.keys)
        return requests.Items(date_of(reply), events, (partition, sort))
