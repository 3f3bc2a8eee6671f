"""A query of one workflow and its reply, as the cursor sees them, without DynamoDB's API."""

from collections.abc import Sequence
from typing import Any

import attrs

from dynapoll.events import DynamoDbEvent, Key


@attrs.frozen
class Query:
    """One page of the keys above ``after``, up to and with ``through``. ``None`` is no bound."""

    after: Key | None = None
    through: Key | None = None
    keys_only: bool = False
    # Mark the events in the reply as late.
    late: bool = False
    # Read from the highest key down. ``through`` is then exclusive, and ``after`` isn't used.
    descending: bool = False
    limit: int | None = None
    # Use an eventually consistent read. It is half the price, but can miss a very recent write.
    may_be_stale: bool = False


@attrs.frozen
class QueryReply:
    """One page of results: the sort keys and, unless the query was ``keys_only``, their events."""

    keys: Sequence[Any]
    events: Sequence[DynamoDbEvent] = ()
    # The sort key after which the next page starts, or None at the end of the range.
    more: Any = None
    # The server's time in epoch seconds. It is given only if there are keys.
    date: float | None = None
    # The read units used. They are given only for an ascending ``keys_only`` query that found keys.
    units: float = 0
    # The bytes of memory that an event takes, on average.
    event_size: int = 0


LAST_KEY = Query(keys_only=True, descending=True, limit=1)
