"""Checks the body of a reply in dynapoll's dialect, and turns it into changes.

Other servers may speak this dialect too, so only the timestamps, the list of changes, and each
change's type and task id are required.
"""

from typing import Any

import attrs
import msgspec

from dynapoll._util.times import parse_time
from dynapoll.changes.client.transport import HttpReply, Transport
from dynapoll.changes.model import Change


class _WireChange(msgspec.Struct, rename="camel"):
    """Another server may send ``null`` or ``[]`` for an empty object, hence the loose types."""

    type: str
    task_id: str
    timestamp: str
    data: Any = None
    task: Any = None
    hidden: Any = None


class _WireBody(msgspec.Struct, rename="camel"):
    timestamp: str
    changes: list[_WireChange]
    has_more: Any = None
    view: str | None = None


@attrs.frozen
class FeedResponse:
    """A checked 200 from the feed, which has either the board or a page of changes."""

    changes: list[Change]
    cursor: str  # The body's timestamp, to send as the next since.
    has_more: bool
    view: str | None  # The id of the key's view, which only dynapoll's own server gives.
    tag: str | None


def parse_response(reply: HttpReply, transport: Transport) -> FeedResponse | None:
    """Returns a reply's contents, or ``None`` for a 304. Raises if the body isn't a feed's."""
    if (body := reply.body) is None:
        return None
    if "success" in body and "changes" not in body:
        raise transport.bad_reply("it looks like Veritas Kanban's, whose dialect is 'veritas'")
    try:
        wire = msgspec.convert(body, _WireBody)
        parse_time(wire.timestamp)
        changes = list(map(_change, wire.changes))
    except (msgspec.ValidationError, ValueError) as cause:
        raise transport.bad_reply("a field is missing or of the wrong type") from cause
    return FeedResponse(changes, wire.timestamp, wire.has_more is True, wire.view, reply.tag)


def _change(wire: _WireChange) -> Change:
    parse_time(wire.timestamp)
    data, task = msgspec.convert((wire.data or {}, wire.task or {}), list[dict[str, Any]])
    return Change(wire.type, wire.task_id, wire.timestamp, data, task, hidden=wire.hidden is True)
