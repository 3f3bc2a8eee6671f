"""A message's id, which says what its stream has sent, and resuming from one. Pure.

An id is ``KEY:DIGEST``: the highest key sent, and a digest of them all that doesn't depend on
their order. A mere "last key" would lose an event that came late while the browser was away.
``:ending`` follows once a terminal event has been sent, and ``:ended`` on the last message.
"""

import re
from hashlib import blake2b
from typing import Any
from urllib.parse import quote

import attrs

from dynapoll.events import DynamoDbEvent, Key, id_text

_ID = re.compile(r"([\w.~%-]{0,4096}):([0-9a-f]{32})(?::(ending|ended))?", re.ASCII).fullmatch


@attrs.frozen
class Receipt:
    """An id that a browser has sent back."""

    key: str
    digest: int
    stage: str | None


def read_receipt(text: str | None) -> Receipt | None:
    """``None`` for anything that we can't have sent."""
    match = _ID(text.strip()) if text else None
    return Receipt(match[1], int(match[2], 16), match[3]) if match else None


class Tally:
    """The events that a run has given, in constant space."""

    def __init__(self, workflow_id: Key) -> None:
        # Another workflow may have the very same keys.
        self._seed = blake2b(id_text(workflow_id).encode()).digest()
        self._digest = 0
        self._highest: Any = None
        self._key = self._stage = ""

    @property
    def id(self) -> str:
        return f"{self._key}:{self._digest:032x}{self._stage}"

    def add(self, event: DynamoDbEvent) -> None:
        text = id_text(event.timestamp)
        self._digest ^= int.from_bytes(
            blake2b(text.encode(), digest_size=16, key=self._seed).digest()
        )
        if self._highest is None or event.timestamp > self._highest:
            self._highest, self._key = event.timestamp, quote(text, safe="")
        if event.is_terminal:
            self._stage = ":ending"

    def end(self) -> None:
        self._stage = ":ended"

    def matches(self, receipt: Receipt) -> bool:
        """Whether the browser has had exactly these events."""
        return self._digest == receipt.digest

    def has_passed(self, receipt: Receipt) -> bool:
        """Whether it is too late for a match. Terminal events come last, whatever their keys."""
        return self._key == receipt.key and receipt.stage is None
