"""Makes and reads the ids of server-sent events, by which a browser resumes after a reconnection.

A browser that reconnects sends back the id of the last message that it had, which we call a
receipt. If the id were only the last sort key, an event that came late while the browser was away
would be lost. So an id is ``KEY:DIGEST``: the highest key sent so far, and a digest of all the keys
sent, which doesn't depend on their order. ``:ending`` is added once a terminal event has been sent,
and ``:ended`` on the last message.

To resume, the server reads the workflow from its start, and tallies the events without sending
them. If the tally comes to match the receipt, the browser has had exactly those events.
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
    """An id that a browser has sent back. ``stage`` is "ending", "ended" or ``None``."""

    key: str
    digest: int
    stage: str | None


def read_receipt(text: str | None) -> Receipt | None:
    """Parses a ``Last-Event-ID`` header. Returns ``None`` unless it has the form of our ids."""
    match = _ID(text.strip()) if text else None
    return Receipt(match[1], int(match[2], 16), match[3]) if match else None


class Tally:
    """A running digest of the events that have been read from one workflow, in constant space.

    Add each event only once: the digest is an XOR, so a second addition would cancel the first.
    """

    def __init__(self, workflow_id: Key) -> None:
        # The digest is keyed by the workflow's id, since another may have the same sort keys.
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
        """Returns True if the browser has had exactly the events added so far."""
        return self._digest == receipt.digest

    def has_passed(self, receipt: Receipt) -> bool:
        """Returns True if, having failed to match, the tally can no longer match this receipt.

        That is so once the receipt's highest key has been reached. The exception is a receipt that
        includes a terminal event, because that event is delivered last whatever its key.
        """
        return self._key == receipt.key and receipt.stage is None
