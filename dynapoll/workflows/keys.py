"""The three kinds of sort key, and making ``since`` one of them. Pure."""

import contextlib
import re
from datetime import datetime
from decimal import Decimal
from typing import TypeAlias

from dynapoll._text import quoted
from dynapoll._times import format_time, parse_time, to_micros
from dynapoll.config import Config
from dynapoll.dynamodb import codec
from dynapoll.errors import InputError, SourceError
from dynapoll.events import Key
from dynapoll.events.since import WRONG_SINCE

Since: TypeAlias = Key | float | datetime | None

KINDS = {int: "number", Decimal: "number", str: "text", bytes: "binary"}
_MAX_KEY_BYTES = 1024
# 1973 to 5138 in milliseconds. Epoch seconds lie below, and microseconds above.
_MILLISECONDS = range(10**11, 10**14)


class KeyOrTime(str):
    """``since`` from a command line: a key of whichever kind the table has, or a time."""


def kind_of(key: object) -> str | None:
    return KINDS.get(type(key))


def check_since(since: object, config: Config) -> Key | None:
    """Refuse what is wrong for any table. What suits this one shows only once it is read."""
    if since is None or isinstance(since, KeyOrTime):
        return since
    if isinstance(since, datetime):
        return KeyOrTime(format_time(to_micros(since)))
    try:
        key: Key = codec.decode(codec.encode(since))
    except ValueError as error:
        raise InputError(f"since can't be {quoted(since)}: {error}.") from None
    if kind_of(key) is None or key in {"", b""}:
        raise InputError(
            f"since must be a sort key (a number, text or bytes), not {quoted(since)}."
        )
    if problem := _text_problem(key, config):
        raise InputError(problem)
    return key


def fit_since(since: Key, sample: Key, config: Config) -> Key:
    """``since`` as a key like ``sample``, which is one of the workflow's."""
    key = _key_or_time(since.strip(), sample) if isinstance(since, KeyOrTime) else since
    if kind_of(key) != kind_of(sample):
        problem: str | None = (
            f"since is {quoted(since)}, but the sort key {quoted(config.sort_key)} holds "
            f"{kind_of(sample)} values, such as {quoted(sample)}. Give one of that kind. "
            "A time will do only where keys are epoch milliseconds."
        )
    else:
        problem = _text_problem(key, config)
    if problem:
        raise SourceError(problem, code=WRONG_SINCE, permanent=True)
    return key


def _key_or_time(text: str, sample: Key) -> Key:
    if isinstance(sample, int | Decimal):
        with contextlib.suppress(ValueError, ArithmeticError):
            if re.fullmatch(r"[+-]?[0-9.]+([eE][+-]?[0-9]{1,3})?", text):
                number: Key = codec.decode(codec.encode(Decimal(text)))
                return number
            if int(sample) in _MILLISECONDS:
                return parse_time(text) // 1000
    return text


def _text_problem(key: Key, config: Config) -> str | None:
    prefix = config.sort_key_prefix
    if prefix and not (isinstance(key, str) and key.startswith(prefix)):
        return f"since is {quoted(key)}. Give a whole sort key, which starts with {quoted(prefix)}."
    raw = key.encode(errors="replace") if isinstance(key, str) else key
    if isinstance(raw, bytes) and not 0 < len(raw) <= _MAX_KEY_BYTES:
        return f"since must be a sort key, and those have 1 to {_MAX_KEY_BYTES:,} bytes."
    return None
