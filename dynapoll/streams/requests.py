"""The requests that a table's cursor makes, and the replies that it gets.

A few failures come back as an ``ErrorReply``. The run reports any other and repeats the request,
without the cursor seeing it.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs

from dynapoll.errors import SourceError
from dynapoll.events import DynamoDbEvent

# The names of a table's partition key and sort key. The second is None if there is no sort key.
KeyNames: TypeAlias = tuple[str, str | None]
# The values of those two keys in one item.
ItemKey: TypeAlias = tuple[Any, Any]
# A record's sequence number and time, which say where it is in its shard.
RecordRef: TypeAlias = tuple[str, float]

EXPIRED = "ExpiredIteratorException"  # The iterator is over 15 minutes old.
TRIMMED = "TrimmedDataAccessException"  # The record has left the stream.
NOT_FOUND = "ResourceNotFoundException"  # There is no such shard or stream.
THROTTLED = frozenset({"LimitExceededException", "ThrottlingException"})

# A shard that has just been opened can give many empty pages before its first record, so it counts
# as caught up only after this many in a row. AWS states no limit. Other libraries have met five,
# and allow for twenty or more.
EMPTY_PAGES_AFTER_OPENING = 30


@attrs.frozen
class DescribeTable:
    """Asks about the table and its current stream. The reply is a ``TableInfo``."""


@attrs.frozen
class ListShards:
    """Asks for up to 100 shards that follow the shard ``after``. The reply is a ``Listing``."""

    stream: str
    after: str | None


@attrs.frozen
class OpenShard:
    """Asks for an iterator for a shard. The reply is an ``Opened``.

    The iterator starts after the sequence number ``after``, or else at the time ``since`` if the
    server supports that, or else at the shard's oldest record.
    """

    stream: str
    shard: str
    after: str | None
    since: float | None


@attrs.frozen
class GetRecords:
    """Asks for the next page of a shard. The reply is a ``Records``.

    Records up to the sequence number ``after``, or from before the time ``since``, give no events.
    If the iterator can no longer be used, the reader gets another with ``reopen``.
    """

    iterator: str
    keys: KeyNames
    after: str | None
    since: float | None
    reopen: OpenShard
    generation: int


@attrs.frozen
class Scan:
    """Asks for a segment's items that follow the key ``after``. The reply is a ``ScannedPage``."""

    keys: KeyNames
    after: ItemKey | None
    segment: int
    segments: int
    limit: int | None


@attrs.frozen
class DatedReply:
    """``date`` is the server's time. It is rounded down to the second, as records' times are."""

    date: float


@attrs.frozen
class ScannedPage(DatedReply):
    """A page of a scan. Its items stay as JSON until ``Decode``, which takes far less memory."""

    undecoded: dict[str, Any]
    count: int
    units: float
    size: int  # In bytes
    more: ItemKey | None  # Where the next page starts, or None after the last


@attrs.frozen
class Decode:
    """Asks for a scanned page to be turned into events. The reply is a ``DecodedItems``.

    No server is involved. It is a request only because it is too slow for the run's loop.
    """

    keys: KeyNames
    page: ScannedPage
    generation: int
    needs_ids: bool = True


@attrs.frozen
class Pause:
    """Asks for real time to pass, even under a test's manual clock. The reply is ``None``."""

    seconds: float


Request: TypeAlias = DescribeTable | ListShards | OpenShard | GetRecords | Scan | Decode


@attrs.frozen
class ErrorReply(DatedReply):
    """An error that the cursor must decide about.

    ``ListShards``, ``OpenShard`` and ``GetRecords`` give one for the codes at the top of this
    module, ``Scan`` for a throttle, and ``Decode`` for a malformed item.
    """

    error: SourceError


@attrs.frozen
class TableInfo(DatedReply):
    arn: str
    keys: KeyNames
    partition_type: str | None  # S, N or B, if the server says
    stream: str | None  # The stream's ARN, or None if the table has no stream turned on
    # DynamoDB's name for the latest stream, which tells it from the table's earlier streams.
    label: str | None
    has_new_images: bool
    # When the stream began, or 0 if that is unknown. No record is older.
    stream_made: float
    # When the stream began, if that was after the table was made. Earlier writes have no records.
    stream_added: float | None
    # The seconds allowed for a write to reach the stream: stream_delay, or its default.
    delay: float
    # The server's time at the call that started the run, however long this request took.
    called_at: float
    # The setting, or its default for this table.
    scan_rate: float
    # DynamoDB's count, which is about six hours old.
    item_count: int
    # The command that would turn on its stream.
    init_command: str

    def is_foreign(self, stream: str) -> bool:
        """Returns whether the ARN is of another table's stream. An unknown shape gives False."""
        its_table, separator, _ = stream.rpartition("/stream/")
        ours = {self.arn, (self.stream or "").rpartition("/stream/")[0]}
        return bool(separator) and its_table not in ours


@attrs.frozen
class ListedShard:
    id: str
    parent: str | None
    closed: bool


@attrs.frozen
class Listing(DatedReply):
    shards: Sequence[ListedShard]
    label: str | None
    turned_off: bool
    more: str | None  # The shard id after which the next page starts, or None on the last page


@attrs.frozen
class Opened(DatedReply):
    iterator: str


@attrs.frozen
class Records(DatedReply):
    events: Sequence[DynamoDbEvent]
    refs: Sequence[RecordRef]  # One for each event
    # The page's first and last records, whether or not they gave events. None on an empty page.
    first: RecordRef | None
    last: RecordRef | None
    iterator: str | None  # None if the reply says that the shard ends here
    size: int  # In bytes
    record_size: int  # The bytes of memory that a record takes, on average
    # Set if the reader had to open the shard again: when it did so, and how many empty pages it
    # then skipped before this one.
    reopened_at: float | None = None
    empty_before: int = 0


@attrs.frozen
class DecodedItems(DatedReply):
    events: Sequence[DynamoDbEvent]  # One for each item, in the order of the scan
    size: int  # The bytes of memory that they take
