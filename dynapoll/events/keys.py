"""Recognises the format of a sort key, and converts between such keys and times.

A key can tell its time as a number of seconds (or a smaller unit) since 1970, as ISO 8601 text, or
as a ULID or UUIDv7. Any other key is *opaque*. Times here are whole microseconds since 1970.
"""

import functools
import re
import secrets
import uuid
from datetime import timedelta, timezone
from decimal import Decimal

import attrs

from dynapoll._util.times import parse_time, to_datetime
from dynapoll.events import Key

OPAQUE = "opaque"
# How many nanoseconds each unit has.
_UNITS = {"seconds": 10**9, "milliseconds": 10**6, "microseconds": 10**3, "nanoseconds": 1}
# A number in this range, the years 1973 to 5138, is taken for seconds. One that is a thousand times
# larger is taken for the next smaller unit.
_EPOCH_SECONDS = 10**8, 10**11
_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"

_DIGITS = re.compile(r"([0-9]{9,20}(\.[0-9]+)?)($|[^0-9A-Za-z])").match
_ISO = re.compile(
    r"\d{4}-\d\d-\d\d([T ])\d\d:\d\d:\d\d(?:\.(\d+))?(Z|[+-]\d\d:\d\d)?", re.ASCII
).match
_ULID = re.compile(r"0[0-9A-HJKMNP-TV-Z]{25}(?![0-9A-Z])", re.IGNORECASE).match
_UUID7 = re.compile(
    r"0[0-9a-f]{7}-[0-9a-f]{4}-7[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}", re.I
).match
# Matches a label such as "EVT#", which is taken for the prefix if none is set.
_LABEL = re.compile(r"([A-Za-z][A-Za-z0-9]*[#:|_/-])+").match
_RANDOM = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-|[0-9a-f]{32}", re.IGNORECASE).search


@attrs.frozen
class KeyFormat:
    """The format of one table's sort keys: its ``name``, and the details of its spelling."""

    name: str
    prefix: str = ""
    # Whether an epoch number is written as text.
    is_text: bool = False
    # For ISO 8601: the character between date and time, the number of digits in the fraction of a
    # second, and the zone, which is "", "Z" or an offset.
    separator: str = "T"
    digits: int = 3
    zone: str = "Z"
    # Whether a ULID or UUID is in lower case.
    is_lower: bool = False

    @property
    def tells_time(self) -> bool:
        return self.name != OPAQUE

    @property
    def step(self) -> int:
        """The least time by which two keys can differ."""
        if self.name == "iso":
            return int(10 ** max(6 - self.digits, 0))
        return max(_UNITS.get(self.name, 10**6) // 1000, 1)

    def time_of(self, key: object) -> int | None:
        """Return the time that a key tells, or ``None`` if the key isn't of this format."""
        if isinstance(key, int | Decimal):
            return int(key * _UNITS[self.name] // 1000) if self.name in _UNITS else None
        if not (isinstance(key, str) and key.startswith(self.prefix)):
            return None
        text = key[len(self.prefix) :]
        if self.name in _UNITS and (match := _DIGITS(text)):
            return self.time_of(Decimal(match[1]))
        if self.name == "iso" and (match := _ISO(text)):
            try:
                return parse_time(match[0])
            except (ValueError, OverflowError):
                return None
        if self.name == "ulid" and _ULID(text):
            return 1000 * sum(
                _CROCKFORD.index(c) << 5 * i for i, c in enumerate(text[9::-1].upper())
            )
        if self.name == "uuid7" and _UUID7(text):
            return 1000 * int(text[:13].replace("-", ""), 16)
        return None

    def bound(self, time: int) -> Key:
        """Return a lower bound for querying from ``time``.

        It sorts before every key of a later time, and after every key of a second earlier.
        """
        time = max(time, 0)
        if self.name in _UNITS and not self.is_text:
            exact = Decimal(time * 1000) / _UNITS[self.name]
            return int(exact) if exact == int(exact) else exact
        if self.name in _UNITS:
            # Text of fewer digits wouldn't sort under the others.
            earliest = 10**9 * 10**6
            return f"{self.prefix}{max(time, earliest) * 1000 // _UNITS[self.name]}"
        if self.name == "iso":
            return self.prefix + self._iso(time)[:19]
        return self.prefix + self._id(time)[: 10 if self.name == "ulid" else 13]

    def key_at(self, time: int) -> Key:
        if self.name in _UNITS:
            number = time * 1000 // _UNITS[self.name]
            return f"{self.prefix}{number}" if self.is_text else number
        if self.name != "iso":
            return self.prefix + self._id(time)
        whole, _, fraction = self._iso(time).partition(".")
        fraction = f".{fraction[: self.digits].ljust(self.digits, '0')}" if self.digits else ""
        return f"{self.prefix}{whole}{fraction}{self.zone}"

    def _iso(self, time: int) -> str:
        moment = to_datetime(time)
        if self.zone not in {"", "Z"}:
            offset = timedelta(hours=int(self.zone[1:3]), minutes=int(self.zone[4:]))
            moment = moment.astimezone(timezone(-offset if self.zone[0] == "-" else offset))
        return moment.replace(tzinfo=None).isoformat(self.separator, "microseconds")

    def _id(self, time: int) -> str:
        bits = (time // 1000) << 80 | secrets.randbits(80)
        if self.name == "ulid":
            text = "".join(_CROCKFORD[bits >> shift & 31] for shift in range(125, -1, -5))
        else:
            text = str(uuid.UUID(int=bits & ~(0xF << 76 | 3 << 62) | 7 << 76 | 2 << 62))
        return text.lower() if self.is_lower else text.upper()


def named(name: str, prefix: str | None = None, *, is_text: bool = False) -> KeyFormat:
    """Return a format in its usual spelling, for when there is no key to learn from."""
    return KeyFormat(name, prefix or "", is_text or bool(prefix), is_lower=name == "uuid7")


def recognise(key: object, prefix: str | None = None, name: str | None = None) -> KeyFormat:
    """Return the format of ``key``. If ``name`` is given, only the spelling is learnt from it.

    With no ``prefix`` given, a label such as ``EVT#`` is taken for one.
    """
    if isinstance(key, int | Decimal):
        return _of_number(name or _unit_of(key))
    if not isinstance(key, str) or name == OPAQUE:
        return KeyFormat(OPAQUE)
    label = None if prefix else _LABEL(key)
    for start in (prefix or "", *([label[0]] if label else [])):
        found = _of_text(key.removeprefix(start), start, name)
        if found.tells_time and name in {None, found.name} and found.time_of(key) is not None:
            return found
    return KeyFormat(OPAQUE) if name is None else named(name, prefix, is_text=True)


def looks_random(key: object) -> bool:
    """Whether the key looks random, like a UUIDv4, so that new keys sort among the old ones."""
    return isinstance(key, str) and bool(_RANDOM(key)) and not recognise(key).tells_time


# Making a format takes longer than reading a key with it, and there are only a few for numbers.
_of_number = functools.cache(KeyFormat)


def _of_text(text: str, prefix: str, name: str | None) -> KeyFormat:
    if match := _ISO(text):
        return KeyFormat("iso", prefix, True, match[1], len(match[2] or ""), match[3] or "")
    if _UUID7(text) or _ULID(text):
        kind = "uuid7" if _UUID7(text) else "ulid"
        is_lower = text[:26] != text[:26].upper() or (kind == "uuid7" and text == text.lower())
        return KeyFormat(kind, prefix, True, is_lower=is_lower)
    # Leading zeros pad a counter, not a time.
    if (match := _DIGITS(text)) and text[0] != "0":
        return KeyFormat(name if name in _UNITS else _unit_of(Decimal(match[1])), prefix, True)
    return KeyFormat(OPAQUE)


def _unit_of(number: int | Decimal) -> str:
    low, high = _EPOCH_SECONDS
    if 0 < number < 10**21:
        for name, size in _UNITS.items():
            if low <= number * size // 10**9 < high:
                return name
    return OPAQUE
