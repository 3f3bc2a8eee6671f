"""The events that a user's code receives, how they are made, and helpers for their keys."""

import json
import re
from base64 import b64decode
from datetime import datetime
from decimal import Decimal
from typing import Any, TypeAlias, TypeVar

import attrs
import msgspec

from dynapoll._util.text import printable, quoted
from dynapoll.config import Config
from dynapoll.dynamodb.codec import encode, number, to_base64
from dynapoll.errors import InputError

Key: TypeAlias = int | Decimal | str | bytes
T = TypeVar("T")

KINDS = {int: "number", Decimal: "number", str: "text", bytes: "binary"}
# DynamoDB's types for a key, and what a user may give for each.
KEY_TYPES = {"S": "text", "N": "a number", "B": "bytes, or Base64 text"}
REMOVALS = frozenset({"remove", "expire"})
_MAX_ID_BYTES = 2048
_encode = msgspec.json.Encoder(decimal_format="number", order="deterministic").encode


@attrs.frozen
class DynamoDbEvent:
    """One item of a workflow, or one write to a table.

    - ``workflow_id`` and ``timestamp`` are the item's partition key and sort key, as stored.
    - ``event_type`` is the item's type attribute, or ``None`` if it has none that is text.
    - ``data`` is the whole item. Whole numbers are ``int``, and other numbers are ``Decimal``.
    - ``late`` is true if the event was found after one with a higher sort key.
    - ``is_terminal`` is true if the event's type is one that ends a workflow.

    The other members are set only when you follow a whole table:

    - ``action`` is ``insert``, ``modify``, ``remove``, ``expire`` or ``backfill``.
    - ``previous`` is the item before the write, if the stream has old images.
    - ``written_at`` is the time of the write, and ``record_id`` identifies the write.
    - ``generation`` identifies the latest backfill that was begun on the checkpoint, and is 0 if
      there was none. A copy stores it with each row, to find the rows of deleted items.
    - ``keys_only`` is true if ``data`` has only the keys: for a removal, or because the stream has
      no new images.

    A *removal* is an event whose action is ``remove`` or ``expire``. So that it is never taken for
    the item, its ``data`` is only the keys, it has no type, and it isn't terminal. The item that
    was removed is ``previous``.
    """

    # On most tables these are text and an int. Typing them as Any spares users a check at each use.
    workflow_id: Any
    timestamp: Any
    event_type: str | None
    data: dict[str, Any] = attrs.field(hash=False)
    late: bool = False
    is_terminal: bool = False
    action: str | None = None
    previous: dict[str, Any] | None = attrs.field(default=None, hash=False)
    written_at: datetime | None = None
    record_id: str | None = None
    # These don't count in ==, so one write is equal to itself from a poller and in Lambda.
    generation: int | None = attrs.field(default=None, eq=False)
    keys_only: bool = attrs.field(default=False, eq=False)

    @property
    def partition_key(self) -> Any:
        """Another name for ``workflow_id``."""
        return self.workflow_id

    @property
    def sort_key(self) -> Any:
        """Another name for ``timestamp``. It is ``None`` if the table has no sort key."""
        return self.timestamp

    @property
    def key(self) -> str:
        """The partition key and the sort key as text, joined by a colon, for logs and messages."""
        parts = (part for part in (self.workflow_id, self.timestamp) if part is not None)
        return ":".join(map(id_text, parts))

    def to_json(self) -> str:
        """Return the item as one line of JSON, in which numbers keep every digit.

        Names are sorted, sets become sorted lists, and binary values become Base64 text.
        """
        return to_json(self.data)

    def to_dict(self) -> dict[str, Any]:
        """Return a copy of the item that ``json.dumps`` accepts.

        A fraction becomes a float, or text where a float would lose digits.
        """
        return {name: _plain(value) for name, value in self.data.items()}

    @property
    def _name(self) -> str:
        record = "" if self.record_id is None else f" (record_id {printable(self.record_id, 80)})"
        return f"the event {printable(repr(self.key), 300)}{record}"

    def _field(self, name: str, kind: type[T]) -> T | None:
        value = self.data.get(name)
        return value if type(value) is kind else None


@attrs.frozen
class _AgentEvent(DynamoDbEvent):
    """The fields that agents' events share. Each is ``None`` if missing or of another type."""

    @property
    def agent_name(self) -> str | None:
        """The name of the agent that wrote the event."""
        return self._field("agent_name", str)

    @property
    def status(self) -> str | None:
        """The status that the producer wrote, such as ``started``, ``completed`` or ``failed``."""
        return self._field("status", str)

    @property
    def duration_ms(self) -> int | Decimal | None:
        """How many milliseconds the call or the agent took."""
        return self._field("duration_ms", Decimal) or self._field("duration_ms", int)

    @property
    def error_message(self) -> str | None:
        """What went wrong, if the call or the agent failed."""
        return self._field("error_message", str)

    @property
    def trace_id(self) -> str | None:
        """The id of the trace that the event belongs to."""
        return self._field("trace_id", str)

    @property
    def output(self) -> Any:
        """The result as it was stored, which may be of any type."""
        return self.data.get("output")


@attrs.frozen
class ToolCallEvent(_AgentEvent):
    """An event of the type ``tool_call``, which an agent writes as a call starts and as it ends.

    Its properties read fields of ``data``. Each is ``None`` if missing or of another type.
    """

    @property
    def event_id(self) -> str | None:
        """The id that the events for one call's start and end share."""
        return self._field("event_id", str)

    @property
    def system(self) -> str | None:
        """The name of the system that was called."""
        return self._field("system", str)

    @property
    def operation(self) -> str | None:
        """The name of the operation that was called."""
        return self._field("operation", str)

    @property
    def input(self) -> Any:
        """The call's input as stored: a map, or JSON text that its producer may have cut short."""
        return self.data.get("input")


@attrs.frozen
class AgentSpanEvent(_AgentEvent):
    """An event of the type ``agent_start`` or ``agent_end``, which bound one agent's work.

    Its properties read fields of ``data``. Each is ``None`` if missing or of another type.
    """

    @property
    def role(self) -> str | None:
        """The agent's role in the workflow."""
        return self._field("role", str)


_CLASSES: dict[str | None, type[DynamoDbEvent]] = {
    "tool_call": ToolCallEvent,
    "agent_start": AgentSpanEvent,
    "agent_end": AgentSpanEvent,
}


def is_removal(event: DynamoDbEvent) -> bool:
    return event.action in REMOVALS


def class_for(event_type: str | None) -> type[DynamoDbEvent]:
    return _CLASSES.get(event_type, DynamoDbEvent)


class _Draft(DynamoDbEvent):
    """An event that is still being made, and then has its class changed to a frozen one.

    Setting the members of a frozen class directly would cost four times as much.
    """

    __slots__ = ()
    __init__ = object.__init__
    __setattr__ = object.__setattr__
    __delattr__ = object.__delattr__


def make_event(config: Config, workflow_id: Key, item: dict[str, Any], late: bool) -> DynamoDbEvent:
    if not isinstance(kind := item.get(config.type_attribute), str):
        kind = None
    event: Any = _Draft()
    event.workflow_id, event.timestamp = workflow_id, item[config.sort_key]
    event.event_type, event.data, event.late = kind, item, late
    event.is_terminal = kind in config.complete_types or kind in config.error_types
    event.action = event.previous = event.written_at = event.record_id = event.generation = None
    event.keys_only = False
    event.__class__ = _CLASSES.get(kind, DynamoDbEvent)
    return event  # type: ignore[no-any-return]


def make_table_event(
    config: Config,
    keys: tuple[str, str | None],
    item: dict[str, Any],
    action: str,
    previous: dict[str, Any] | None,
    written_at: datetime | None,
    record_id: str,
    generation: int | None,
    keys_only: bool,
) -> DynamoDbEvent:
    # This repeats some of make_event, because one more call an event would show in a backlog's CPU.
    if not isinstance(kind := item.get(config.type_attribute), str) or action in REMOVALS:
        kind = None
    event: Any = _Draft()
    event.workflow_id, event.timestamp = item[keys[0]], keys[1] and item[keys[1]]
    event.event_type, event.data, event.late = kind, item, False
    event.is_terminal = kind in config.complete_types or kind in config.error_types
    event.action, event.previous = action, previous
    event.written_at, event.record_id = written_at, record_id
    event.generation, event.keys_only = generation, keys_only
    event.__class__ = _CLASSES.get(kind, DynamoDbEvent)
    return event  # type: ignore[no-any-return]


def with_only_keys(removal: DynamoDbEvent) -> DynamoDbEvent:
    """Returns a removal that release 0.3.0 parked, with the whole item as its data, as it is now.

    The keys' names weren't stored, so they are found by their values. Unless they are the default
    names, an attribute that repeats a key's value can't be told from the key, and is kept too.
    """
    keys = [key for key in (removal.workflow_id, removal.timestamp) if key is not None]
    data = {name: value for name, value in removal.data.items() if kind_of(value) and value in keys}
    usual = {"workflow_id": removal.workflow_id, "timestamp": removal.timestamp}
    members = attrs.asdict(removal, recurse=False)
    members["data"] = usual if usual.items() <= data.items() else data
    members.update(event_type=None, is_terminal=False, keys_only=True)
    return DynamoDbEvent(**members)


def kind_of(key: object) -> str | None:
    return KINDS.get(type(key))


def type_of(key: Key) -> str:
    return "S" if isinstance(key, str) else "B" if isinstance(key, bytes) else "N"


def as_key_type(key: Key, key_type: str) -> Key | None:
    """Convert a value to the key type S, N or B. Returns ``None`` if that isn't possible."""
    if type_of(key) == key_type:
        return key
    if not isinstance(key, str):
        return id_text(key) if key_type == "S" and not isinstance(key, bytes) else None
    try:
        return (
            number(encode(Decimal(key))["N"]) if key_type == "N" else b64decode(key, validate=True)
        )
    except (ValueError, ArithmeticError):
        return None


def id_text(key: Key) -> str:
    """Return a key's value as text, with bytes in Base64."""
    return to_base64(key) if isinstance(key, bytes) else str(key)


def check_workflow_id(workflow_id: object) -> None:
    if not isinstance(workflow_id, str | bytes):
        if kind_of(workflow_id) is None:
            raise InputError(
                f"The workflow id must be text, a number or bytes, not {quoted(workflow_id)}. "
                "Use str()."
            )
        try:
            encode(workflow_id)
        except ValueError as error:
            raise InputError(f"The workflow id can't be a key: {error}.") from None
        return
    if not (workflow_id.strip() if isinstance(workflow_id, str) else workflow_id):
        raise InputError("The workflow id is empty. Give the partition key of its events.")
    try:
        size = len(workflow_id.encode() if isinstance(workflow_id, str) else workflow_id)
    except UnicodeEncodeError:
        raise InputError(f"The workflow id {quoted(workflow_id)} isn't valid Unicode.") from None
    if size > _MAX_ID_BYTES:
        raise InputError(
            f"The workflow id is too long: {size:,} bytes, and DynamoDB's limit is "
            f"{_MAX_ID_BYTES:,}. Use a shorter one."
        )


def to_json(value: object) -> str:
    """Return one line of JSON in printable ASCII, with exact numbers and sorted names and sets."""
    try:
        text = msgspec.json.format(_encode(value), indent=0).decode()
    except UnicodeEncodeError:  # msgspec refuses text that has half of a surrogate pair.
        return json.dumps(_plain(value), sort_keys=True)
    if text.isascii() and "\x7f" not in text:
        return text
    # msgspec leaves these characters as they are, and some of them can steer a terminal.
    return re.sub(r"[^ -~]+", lambda match: json.dumps(match[0])[1:-1], text)


def _plain(value: object) -> object:
    match value:
        case dict():
            return {name: _plain(inner) for name, inner in value.items()}
        case list():
            return list(map(_plain, value))
        case set():
            return list(map(_plain, sorted(value)))
        case Decimal():
            return float(value) if Decimal(repr(float(value))) == value else str(value)
        case bytes():
            return to_base64(value)
    return value
