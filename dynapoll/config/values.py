"""Parsers for the values of settings.

Each parser takes either a Python value or the text that someone typed for it, and returns the value
in its standard form. Parsing a result again leaves it unchanged. For a wrong value, a parser raises
a ``ValueError`` whose message completes the sentence "The setting must be …", so that message is
also the best description of what the parser accepts.
"""

import json
import math
import re
from collections.abc import Callable
from datetime import timedelta
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

import pytimeparse2  # type: ignore[import-untyped]

from dynapoll._util.text import printable

Parser = Callable[[Any], Any]

# The spellings that we let pytimeparse2 read: numbers that each have a unit. It would also take
# 1:30 for 90 seconds, 1.2.3s for 0, and 6M for minutes, and would give months and years a length.
_WITH_UNITS = re.compile(r"(([0-9]+(\.[0-9]+)?|\.[0-9]+) ?(?!M\b|M\d|(?i:mo|mt|y))[A-Za-z]+,? ?)+")
# Such as 100.000, which in much of the world is a hundred thousand.
_MAY_BE_THOUSANDS = re.compile(r"(?<![0-9.])[1-9][0-9]{0,2}\.[0-9]{3}(?![0-9])").search
_QUOTES = "\"'\u201c\u201d\u2018\u2019"
_QUOTED = re.compile(r"\"([^\"]*)\"|'([^']*)'|\u201c([^\u201d]*)\u201d|\u2018([^\u2019]*)\u2019")
_ACTIONS = ("insert", "modify", "remove", "expire")
# The words that turn a setting off, or that stand for an empty list.
_OFF = {"none", "null", "off", "never"}
# The longest time allowed: about 31 years, which is well within what a thread can wait for.
_MAX_SECONDS = 1e9


def unquoted(typed: str) -> str:
    """Removes the quotes around a value, and its line ending. Docker's env files keep both."""
    match = _QUOTED.fullmatch(typed.strip())
    return match[0][1:-1] if match else typed.rstrip("\r\n")


def has_debris(typed: str) -> bool:
    """Returns True if a variable has a comment after its value, or a quote at only one end."""
    typed = typed.strip()
    if not typed or _QUOTED.fullmatch(typed):
        return False
    return (typed[0] in _QUOTES) != (typed[-1] in _QUOTES) or bool(re.search(r"\s#", typed))


def shown(value: object) -> str:
    """Returns a refused value for a message, without any part that could be a URL's password.

    The value is known to be malformed, so this doesn't rely on finding a well-formed URL in it.
    """
    text = str(value) if isinstance(value, Decimal) else repr(value)
    text = re.sub(r"(?<=[\"'])([a-z]+://)?.*@", r"\1***@", text, count=1)
    return printable(re.sub(r"(?i)(password=).*", r"\1***", text), 100)


def _float(value: object) -> float:
    """Returns the value as a float. A non-number gives NaN, which fails every range check."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal | str):
        return math.nan
    try:
        return float(value)
    except (ValueError, OverflowError):
        return math.nan


def _whole(value: object) -> float:
    is_plain = (number := _float(value)).is_integer() and not _MAY_BE_THOUSANDS(str(value))
    return number if is_plain else math.nan


def _duration(value: object) -> float:
    """Returns the seconds in a number, a ``timedelta`` or text such as ``1h30m``, or else NaN."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, str):
        return _float(value)
    if _MAY_BE_THOUSANDS(value):
        raise ValueError("written as in 1.5, 1500ms or 1500, since that point may mark thousands")
    if _WITH_UNITS.fullmatch(words := " ".join(value.split())):
        return _float(pytimeparse2.parse(words))
    return _float(value)


def seconds(value: object) -> float:
    if not 0 <= (number := _duration(value)) <= _MAX_SECONDS:
        raise ValueError("a number of seconds, 0 or more, such as 0.5, 500ms, 2min or 1h30m")
    return number


def positive_seconds(value: object) -> float:
    if not 0 < (number := _duration(value)) <= _MAX_SECONDS:
        raise ValueError("a number of seconds above 0, such as 0.5, 500ms, 2min or 1h30m")
    return number


def lifetime(value: object) -> float:
    """Parses how long data is kept. The unit ``m`` is refused, since it could mean months."""
    if isinstance(value, str) and re.search(r"(?<![a-z])m(?![a-z])", value):
        raise ValueError("written with min or d, such as 90min or 180d")
    return seconds(value)


def has_unit(value: object) -> bool:
    """Returns False for a bare number, even as text."""
    return isinstance(value, str | timedelta) and math.isnan(_float(value))


def rate(value: object) -> float:
    # 1.000 is a thousand to some people, and 1,000 is one.
    is_ambiguous = isinstance(value, str) and re.search(r"[1-9]\d{0,2}\.\d{3}$", value.strip())
    if is_ambiguous or not 0 < (number := _float(value)) < math.inf:
        raise ValueError("a number of read units a second, above 0, such as 50 or 6000")
    return number


def share(value: object) -> float:
    if not 0 <= (number := _float(value)) <= 1:
        raise ValueError("a number from 0 to 1")
    return number


def count(value: object) -> int:
    if not (number := _whole(value)) >= 1:
        raise ValueError("a whole number above 0, in plain digits such as 100 or 100000")
    return int(number)


def flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in {"true", "yes", "on", "1", "false", "no", "off", "0"}:
        raise ValueError("true or false")
    return word in {"true", "yes", "on", "1"}


def exact_text(value: object) -> str:
    """Parses text whose surrounding spaces matter, such as a key's prefix."""
    if not isinstance(value, str) or not value.strip():
        raise ValueError("text that isn't blank")
    return value


def text(value: object) -> str:
    return exact_text(value).strip()


def table(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(
        r"(arn:\S+:table/)?[\w.-]{3,255}", value.strip(), re.ASCII
    ):
        raise ValueError("a table's ARN, or a name of 3 to 255 letters, digits, '_', '-' and '.'")
    return value.strip()


def region(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[a-z0-9-]+", value.strip().lower()):
        raise ValueError("a region's code, such as us-east-1")
    return value.strip().lower()


def url(value: object) -> str:
    try:
        parts = urlsplit(text(value))
        valid = parts.scheme in {"http", "https"} and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"[\x00-\x20\x7f]", parts.geturl()):
        raise ValueError("a URL that starts with http:// or https://")
    return parts.geturl()


def session(value: object) -> object:
    if not (hasattr(value, "resource") and hasattr(value, "get_credentials")):
        raise ValueError("a boto3.Session, given in code")
    return value


def or_off(parse: Parser) -> Parser:
    return lambda value: None if str(value).strip().lower() in _OFF else parse(value)


def _items(value: object) -> list[object]:
    """Takes a collection, one member, a JSON array, or text with commas or semicolons."""
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if not isinstance(value, str):
        return [value]
    value = value.strip()
    if value.lower() in _OFF:
        return []
    if value.startswith("["):
        try:
            return list(json.loads(value))
        except ValueError:
            raise ValueError("a list, as JSON or separated by commas") from None
    return [unquoted(part) for part in re.split(r"[,;]", value.strip("()")) if part.strip()]


def delays(value: object) -> tuple[float, ...]:
    if isinstance(value, str):
        for member in re.split(r"[,;]", value):
            if re.search(r"[A-Za-z] +[0-9]", member) and not math.isnan(_duration(member)):
                raise ValueError("a list with commas, as in 1m,30s, or one delay, as in 1m30s")
        # Spaces may separate the members, as in "2 60", but "2 m" is one member.
        value = re.sub(r"(?<=[0-9a-z]) +(?=[0-9])", ",", value)
    try:
        return tuple(sorted({positive_seconds(item) for item in _items(value)}))
    except ValueError:
        raise ValueError("a list of seconds above 0, such as 2,60") from None


def names(value: object) -> tuple[str, ...]:
    try:
        return tuple(text(item) for item in _items(value))
    except ValueError:
        raise ValueError("a list of event types, such as done,finished") from None


def actions(value: object) -> tuple[str, ...]:
    given = {word for item in _items(value) for word in str(item).lower().split()}
    if given == {"all"}:
        return _ACTIONS
    if not given or not given <= set(_ACTIONS):
        raise ValueError(f"'all', or one or more of {', '.join(_ACTIONS)}")
    return tuple(action for action in _ACTIONS if action in given)


def one_of(*words: str) -> Parser:
    def parse(value: object) -> str:
        if (word := str(value).strip().lower()) not in words:
            raise ValueError(f"{', '.join(words[:-1])} or {words[-1]}")
        return word

    return parse


def retries(value: object) -> int | str:
    if str(value).strip().lower() == "forever":
        return "forever"
    if not (number := _whole(value)) >= 0:
        raise ValueError("a whole number in plain digits, 0 or more, or 'forever'")
    return int(number)


def workers(value: object) -> int:
    if not 1 <= (number := _whole(value)) <= 256:
        raise ValueError("a whole number from 1 to 256")
    return int(number)


def lease(value: object) -> float:
    if not 1 <= (number := _duration(value)) <= _MAX_SECONDS:
        raise ValueError("1 s or more, since it is renewed three times over in that time")
    return number
