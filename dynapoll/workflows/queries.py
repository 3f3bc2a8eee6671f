"""The cursor's queries, and their replies."""

from collections.abc import Sequence
from typing import Any

import attrs

from dynapoll.events import DynamoDbEvent, Key


@attrs.frozen
class Query:
    """One page of the keys above ``after`` and up to ``through``. ``None`` leaves an end open."""

    after: Key | None = None
    through: Key | None = None
    keys_only: bool = False
    late: bool = False
    # Only the last key of the range.
    highest: bool = False
    # At most this many items, where a whole page has been throttled.
    limit: int | None = None


@attrs.frozen
class Reply:
    """``more`` is the key to go on after, or ``None`` at the end of the range."""

    keys: Sequence[Any]
    events: Sequence[DynamoDbEvent] = ()
    more: Any = None


HIGHEST = Query(keys_only=True, highest=True)
