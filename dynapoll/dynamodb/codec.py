"""Converts between Python values and DynamoDB's wire format, without losing a digit.

On the wire, each value is tagged with its type, as in ``{"S": "text"}`` or ``{"N": "1.5"}``. A
whole number decodes to ``int`` and any other to ``Decimal``. Decoding is most of the CPU that
reading a backlog takes, so msgspec parses the values into small structs, which are then unwrapped.
"""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from decimal import Context, Decimal, DecimalException, Inexact
from typing import Any, TypedDict

import msgspec

from dynapoll._util.text import quoted
from dynapoll.errors import InputError

Wire = dict[str, Any]

# The keys under which a reply has its items, once decoded or while still JSON, and their size.
DECODED, UNDECODED, MEMORY = "DecodedItems", "UndecodedItems", "Memory"

# Items are decoded this many at a time, so that each chunk's structs reuse the memory of the last.
# A whole page at once takes fewer instructions, but about a tenth more CPU time.
_CHUNK = 100
_MAX_DEPTH = 32
_DIGITS = Context(prec=38, traps=[Inexact])
_NO_TYPE = "a value has no DynamoDB type"


class Scalar(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """A wire value that is text or a number. Exactly one member is set, also in the subclasses."""

    S: str | None = None
    N: str | None = None


class _JsonValue(Scalar):
    """A wire value of a type that JSON has too."""

    M: "Mapping[str, _JsonValue] | None" = None
    L: "Sequence[_JsonValue] | None" = None
    BOOL: bool | None = None
    NULL: bool | None = None


class Value(_JsonValue):
    """A wire value of any type."""

    M: "dict[str, Value] | None" = None
    L: "list[Value] | None" = None
    B: bytes | None = None
    SS: set[str] | None = None
    NS: list[str] | None = None
    BS: set[bytes] | None = None


class _Page(TypedDict, total=False):
    """A query's or a scan's reply. Every member is kept, since a user's botocore hooks see it."""

    Items: list[msgspec.Raw]
    LastEvaluatedKey: Any
    ConsumedCapacity: Any
    Count: Any
    ScannedCount: Any


_split = msgspec.json.Decoder(_Page).decode
_parse_scalars = msgspec.json.Decoder(list[dict[str, Scalar]]).decode
_parse_json_values = msgspec.json.Decoder(list[dict[str, _JsonValue]]).decode
_parse_values = msgspec.json.Decoder(list[dict[str, Value]]).decode
# This is as exact as int(), at any size, and is quicker.
_parse_int = msgspec.json.Decoder(int).decode


def _parse(body: bytes) -> list[Any]:
    """Parse items into the smallest struct that fits, since each member costs time to set."""
    for parse in _parse_scalars, _parse_json_values:
        with suppress(msgspec.ValidationError):
            return parse(body)
    return _parse_values(body)


def decode_page(body: bytes) -> Wire:
    """Parse a query's reply, and move its decoded ``Items`` to the key ``DECODED``."""
    page = _split(body)
    return {DECODED: decode_items(page.pop("Items")), MEMORY: memory_for(body), **page}


def memory_for(body: bytes) -> int:
    """Estimate the bytes that JSON takes once decoded. A number of two digits can take 150."""
    # Nearly every value is followed by a comma. A sample is enough, and a prime stride keeps it
    # from falling into step with values of one width.
    return len(body) + 150 * 61 * body[::61].count(b",")


def split_page(body: bytes) -> Wire:
    """Parse a reply, but leave each item as JSON under ``UNDECODED``, to take far less memory."""
    page = _split(body)
    return {UNDECODED: page.pop("Items"), **page}


def decode_items(undecoded: list[msgspec.Raw]) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    for start in range(0, len(undecoded), _CHUNK):
        chunk = _parse(b"[%b]" % b",".join(undecoded[start : start + _CHUNK]))
        _unwrap(chunk)
        items += chunk
    return items


def decode_item(wire: Wire) -> dict[str, Any]:
    return unwrap_item(msgspec.convert(wire, dict[str, Value]))


def decode(wire: Wire) -> Any:
    return unwrap_item({"value": msgspec.convert(wire, Value)})["value"]


def unwrap_item(item: dict[str, Any]) -> dict[str, Any]:
    """Replace each ``Value`` with what it stands for, in place."""
    _unwrap([item])
    return item


def _unwrap(containers: list[Any]) -> None:
    """Unwrap the members of these maps and lists, and of those inside them, in place."""
    # Much of a backlog's time is spent here. So this takes many items at once, and what is nested
    # goes on a list for a second pass, instead of taking a call of its own.
    nested: list[Any] = []
    for members in containers:
        for at, value in members.items() if type(members) is dict else enumerate(members):
            if value.S is not None:
                members[at] = value.S
            elif (text := value.N) is not None:
                try:
                    members[at] = number(text) if "." in text else _parse_int(text)
                except msgspec.DecodeError:  # It has a spelling such as 1E3 or 007.
                    members[at] = number(text)
            elif type(value) is Scalar:
                raise ValueError(_NO_TYPE)
            elif (inner := value.L if value.M is None else value.M) is not None:
                members[at] = inner
                nested.append(inner)
            elif value.BOOL is not None or value.NULL is not None:
                members[at] = value.BOOL
            else:
                members[at] = _set_or_bytes(value)
    if nested:
        _unwrap(nested)


def _set_or_bytes(value: _JsonValue) -> object:
    if isinstance(value, Value):
        if value.NS is not None:
            return set(map(number, value.NS))
        for plain in value.B, value.SS, value.BS:
            if plain is not None:
                return plain
    raise ValueError(_NO_TYPE)


def number(text: str) -> int | Decimal:
    """Return an ``int`` for a whole number, even one spelt 1.0 or 1E3, and else a ``Decimal``."""
    if text.isdecimal():
        return int(text)
    exact = Decimal(text)
    return int(exact) if exact == exact.to_integral_value() else exact


def to_base64(value: bytes) -> str:
    """Return binary data as DynamoDB spells it in JSON."""
    return b64encode(value).decode()


def to_json_values(wire: Wire) -> Any:
    """Copy wire values with bytes as Base64, which both ``json.dumps`` and ``decode`` accept."""
    return json.loads(json.dumps(wire, default=to_base64))


def encode_item(item: Mapping[str, Any]) -> Wire:
    """Encode an item. Raises ``InputError``, naming the attribute, if DynamoDB can't store it."""
    wire = {}
    for name, value in item.items():
        try:
            if not isinstance(name, str) or not name:
                raise ValueError("its name must be text, and not empty")
            wire[_text(name)] = encode(value)
        except ValueError as error:
            raise InputError(f"Can't store the attribute {quoted(name)}: {error}.") from None
    return wire


def encode(value: object, depth: int = 1) -> Wire:
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} levels deep; flatten it")
    match value:
        case str():
            return {"S": _text(value)}
        case bool():
            return {"BOOL": value}
        case int() | float() | Decimal():
            return {"N": _number_text(value)}
        case None:
            return {"NULL": True}
        case bytes() | bytearray():
            return {"B": bytes(value)}
        case Mapping():
            return {"M": {_text(name): encode(value[name], depth + 1) for name in value}}
        case list() | tuple():
            return {"L": [encode(element, depth + 1) for element in value]}
        case Set():
            members = [encode(element, depth) for element in value]
            kinds = {kind for member in members for kind in member}
            if len(kinds) != 1 or (kind := kinds.pop()) not in {"S", "N", "B"}:
                raise ValueError("a set must be all text, numbers or bytes, and not empty")
            return {kind + "S": [member[kind] for member in members]}
    raise ValueError(f"DynamoDB has no type for {type(value).__name__}; convert it to text first")


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"a map's keys must be text, not {quoted(value)}")
    value.encode()  # Refuses lone surrogates.
    return value


def _number_text(value: int | float | Decimal) -> str:
    try:
        exact = Decimal(float.__repr__(value) if isinstance(value, float) else value)
        exact = exact.normalize(_DIGITS)
        fits = exact.is_finite() and -130 <= exact.adjusted() <= 125
    except DecimalException:
        fits = False
    if not fits:
        raise ValueError(
            "a number must be finite, from 1E-130 to under 1E+126 in size, and of at most "
            "38 digits; send others as text"
        )
    return f"{exact:f}" if abs(exact.adjusted()) < 38 else str(exact)


def item_size(wire: Wire) -> int:
    """Return the size that DynamoDB counts for an encoded item, to within a few bytes a number."""
    return sum(len(name.encode()) + _size(value) for name, value in wire.items())


def _size(wire: Wire) -> int:
    ((kind, value),) = wire.items()
    match kind:
        case "S":
            return len(value.encode())
        case "B":
            return len(value)
        case "N":
            return len(value.strip("-0.")) // 2 + 1
        case "M":
            return 3 + len(value) + item_size(value)
        case "L":
            return 3 + len(value) + sum(map(_size, value))
        case "SS" | "NS" | "BS":
            return sum(_size({kind[0]: element}) for element in value)
    return 1
