"""Parses and tests two of the filters of ``tail``: ``--where NAME=VALUE``, and a partition key.

A shell gives only text, and doesn't say whether ``42`` is a number or a string. So each filter
keeps every value that its text could mean, and matches any of them.
"""

import contextlib
import json
import re
from decimal import Decimal
from typing import Self

import attrs

from dynapoll._util.text import quoted
from dynapoll.dynamodb.codec import to_base64
from dynapoll.errors import InputError
from dynapoll.events import KEY_TYPES, DynamoDbEvent, Key, as_key_type, check_workflow_id

MISSING = object()
_WORDS = {"true": True, "false": False, "null": None, "none": None}
# Quotes that reach us because a shell, such as Windows's, or a word processor has left them.
_IN_QUOTES = re.compile("""['"\u2018\u201c](.*)['"\u2019\u201d]""", re.DOTALL)


@attrs.frozen
class Condition:
    """One ``--where NAME=VALUE``."""

    name: str
    # Every value that the text after "=" can mean, so that 42 finds both the number and the text.
    values: tuple[object, ...]

    @classmethod
    def parse(cls, pair: str) -> Self:
        name, equals, text = pair.partition("=")
        if not name.strip() or not equals:
            raise InputError(f"--where takes NAME=VALUE, like status=failed, not {quoted(pair)}.")
        if name[-1] in "!<>~":
            raise InputError(
                f"--where can only test that a value is equal, so it can't take {quoted(pair)}. "
                "For other tests, pipe the output to a program such as jq."
            )
        return cls(name, (text, *_meanings(text.removeprefix("=").strip())))

    def value_in(self, event: DynamoDbEvent) -> object:
        """Returns the value that the name refers to in this event, or ``MISSING``.

        ``previous.NAME`` looks in the item from before the write, unless the item has an attribute
        called ``previous``. Bytes are returned as Base64, which is how they are typed.
        """
        item = event.data
        if event.previous is not None and "previous" not in item:
            item = item | {"previous": event.previous}
        if (found := _find(item, self.name)) is MISSING:
            found = _find(item, re.sub(r"\[(\d+)\]", r".\1", self.name.strip()))
        return to_base64(found) if isinstance(found, bytes) else found

    def accepts(self, found: object) -> bool:
        if isinstance(found, set):  # It is given as a list, in any order.
            members = [to_base64(one) if isinstance(one, bytes) else one for one in found]
            lists = (value for value in self.values if isinstance(value, list))
            return any(
                len(given) == len(members) and all(one in given for one in members)
                for given in lists
            )
        # Python would take true for 1.
        return any(
            isinstance(found, bool) == isinstance(value, bool) and found == value
            for value in self.values
        )


def _meanings(text: str) -> list[object]:
    """Returns the text, followed by the boolean, null, number or JSON that it spells, if any."""
    if text.lower() in _WORDS:
        return [text, _WORDS[text.lower()]]
    with contextlib.suppress(ArithmeticError):
        if (number := Decimal(text)).is_finite():
            return [text, number]
    # The second spelling is for a set that is typed as a terminal shows it: {"a", "b"}.
    for spelling in text, re.sub(r"^\{(.*)\}$", r"[\1]", text):
        with contextlib.suppress(ValueError, ArithmeticError, RecursionError):
            return [text, json.loads(spelling, parse_float=Decimal)]
    return [text, inside[1]] if (inside := _IN_QUOTES.fullmatch(text)) else [text]


def _find(value: object, name: str) -> object:
    """Follows a dotted path. An attribute whose own name has the dots is preferred."""
    if isinstance(value, list):
        value = {str(index): member for index, member in enumerate(value)}
    if not isinstance(value, dict):
        return MISSING
    if name in value:
        return value[name]
    inside = (
        _find(member, name[len(key) + 1 :])
        for key, member in value.items()
        if name.startswith(f"{key}.")
    )
    return next((found for found in inside if found is not MISSING), MISSING)


@attrs.frozen
class Partition:
    """The KEY of ``tail KEY --all``, which is parsed before the table's key type is known."""

    text: str
    # What the text can mean, for each type of key: S, N and B.
    keys: dict[str, set[Key]]

    @classmethod
    def parse(cls, text: str) -> Self:
        check_workflow_id(text)
        texts = {text, text.strip()}
        if inside := _IN_QUOTES.fullmatch(text.strip()):
            texts.add(inside[1])
        keys = {
            kind: {key for one in texts if (key := as_key_type(one, kind)) is not None}
            for kind in KEY_TYPES
        }
        return cls(text, keys)

    def holds_for(self, event: DynamoDbEvent) -> bool:
        return any(event.workflow_id in keys for keys in self.keys.values())

    def check_type(self, key_type: str) -> None:
        if not self.keys[key_type]:
            raise InputError(
                f"No item can have the key {quoted(self.text)}, because this table's partition key "
                f"must be {KEY_TYPES[key_type]}."
            )
