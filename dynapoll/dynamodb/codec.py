"""DynamoDB's typed wire values to Python values and back, exactly. Pure."""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Mapping, Set
from decimal import Context, Decimal, DecimalException, Inexact
from typing import Any

from dynapoll._text import quoted
from dynapoll.errors import InputError

Wire = dict[str, Any]

DECODED = "DecodedItems"

_ITEMS = re.compile(r'"Items"\s*:\s*\[\s*')
_BARE_KEY = re.compile(r'(\{"(\w+)":\{"N":")[0-9]+"\}\}').match
# Characters. Fewer objects than set off Python's collector.
_CHUNK = 4000
_MAX_DEPTH = 32
_DIGITS = Context(prec=38, traps=[Inexact])


def decode_page(text: str) -> Wire:
    """The body of a query's reply, with its ``Items`` decoded and moved to ``DECODED``.

    The items are parsed a few at a time. Parsing the whole page first would make some 50,000
    small dicts, and collecting garbage among them costs a fifth of a backlog's CPU.
    """
    # Every attribute's value is an object, so nothing else in a reply can look like this.
    if (opening := _ITEMS.search(text)) is None:
        raise ValueError("no Items")
    items, at = _bare_keys(text, opening.end())
    # Items tend to open with the same attribute. A cut anywhere but between two wouldn't parse.
    between_items = "}," + text[at : text.find(":", at) + 1]
    while (cut := text.find(between_items, at + _CHUNK)) > 0:
        try:
            chunk = json.loads(f"[{text[at : cut + 1]}]")
        except ValueError:
            break
        items += map(decode_item, chunk)
        at = cut + 2
    page: Wire = json.loads(text[: opening.end()] + text[at:])
    items += map(decode_item, page.pop("Items"))
    return page | {DECODED: items}


def _bare_keys(text: str, at: int) -> tuple[list[dict[str, Any]], int]:
    """A keys-only page of whole numbers and where it ends, or else nothing and ``at``.

    Every event's key is read several times more. With the wrapping struck out, such a page is a
    plain list of numbers, which parses in a fraction of the time.
    """
    if first := _BARE_KEY(text, at):
        end = text.find("]", at)
        numbers = text[at + len(first[1]) : end].replace('"}},' + first[1], ",").removesuffix('"}}')
        if end > 0 and numbers.replace(",", "").isdecimal():
            name = first[2]
            return [{name: key} for key in json.loads(f"[{numbers}]")], end
    return [], at


def decode_item(wire: Wire) -> dict[str, Any]:
    item = wire.copy()  # Already the right size.
    # Much of a backlog's time is spent here, so the two commonest types skip the call.
    for name, value in wire.items():
        if "S" in value:
            item[name] = value["S"]
        elif "N" in value and (digits := value["N"]).isdecimal():
            item[name] = int(digits)
        else:
            item[name] = decode(value)
    return item


def decode(wire: Wire) -> Any:
    ((kind, value),) = wire.items()
    match kind:
        case "M":
            return decode_item(value)
        case "N":
            return number(value)
        case "S" | "BOOL":
            return value
        case "L":
            return [decode(element) for element in value]
        case "NULL":
            return None
        case "B":
            # Base64 in a reply's body, but bytes where botocore made the reply.
            return b64decode(value) if isinstance(value, str) else value
        case "SS" | "NS" | "BS":
            return {decode({kind[0]: element}) for element in value}
    raise ValueError(f"unknown DynamoDB type {quoted(kind)}")


def number(text: str) -> int | Decimal:
    """Whole numbers are ``int``, however they are spelt."""
    exact = Decimal(text)
    return int(exact) if exact == exact.to_integral_value() else exact


def to_base64(value: bytes) -> str:
    """Binary as DynamoDB spells it in JSON."""
    return b64encode(value).decode()


def to_json_values(wire: Wire) -> Any:
    """Encoded values as ``json.dumps`` takes them, and ``decode`` too."""
    return json.loads(json.dumps(wire, default=to_base64))


def encode_item(item: Mapping[str, Any]) -> Wire:
    """Raises ``InputError``, naming the attribute, for what DynamoDB can't store."""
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
    """The bytes that an encoded item counts for, to within a few for each number."""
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
