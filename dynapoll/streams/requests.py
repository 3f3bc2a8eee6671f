"""What the table's cursor asks of DynamoDB, and the replies. Times are epoch seconds, on the
server's clock.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs

from dynapoll.errors import SourceError
from dynapoll.events import DynamoDbEvent

# An item's partition key, and its sort key or None: their names, or their values.
KeyNames: TypeAlias = tuple[str, str | None]
ItemKey: TypeAlias = tuple[Any, Any]
# A record's sequence number and time.
Place: TypeAlias = tuple[str, float]

EXPIRED = "ExpiredIteratorException"
TRIMMED = "TrimmedDataAccessException"
NOT_FOUND = "ResourceNotFoundException"


@attrs.frozen
class DescribeTable:
    pass


@attrs.frozen
class ListShards:
    stream: str
    after: str | None


@attrs.frozen
class OpenShard:
    """From after this sequence number or else, as nearly as may be, from ``since``."""

    stream: str
    shard: str
    after: str | None
    since: float | None


@attrs.frozen
class GetRecords:
    """Records up to ``after``, or from before ``since``, give no events."""

    iterator: str
    keys: KeyNames
    after: str | None
    since: float | None


@attrs.frozen
class Scan:
    keys: KeyNames
    after: ItemKey | None


Request: TypeAlias = DescribeTable | ListShards | OpenShard | GetRecords | Scan


@attrs.frozen
class Reply:
    # Rounded down to the second, as a record's time is.
    date: float


@attrs.frozen
class Refusal(Reply):
    """One of the three errors above, which are answers rather than faults."""

    error: SourceError


@attrs.frozen
class TableFacts(Reply):
    arn: str
    keys: KeyNames
    stream: str | None
    has_new_images: bool
    # If the stream was turned on after the table was made, when.
    stream_added: float | None
    # Seconds from the call that started the run to this reply, by this machine's steady clock.
    elapsed: float


@attrs.frozen
class ListedShard:
    id: str
    parent: str | None
    closed: bool


@attrs.frozen
class Listing(Reply):
    shards: Sequence[ListedShard]
    turned_off: bool
    more: str | None = None


@attrs.frozen
class Opened(Reply):
    iterator: str


@attrs.frozen
class Records(Reply):
    events: Sequence[DynamoDbEvent]
    places: Sequence[Place]  # One for each event
    last: Place | None  # Of the last record, whether or not it gave an event
    iterator: str | None  # None at the end of a closed shard
    is_large: bool


@attrs.frozen
class Items(Reply):
    events: Sequence[DynamoDbEvent]
    more: ItemKey | None
