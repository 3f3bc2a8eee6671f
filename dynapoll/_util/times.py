"""Converts instants between ``datetime``, ISO 8601 text, and ``micros``: microseconds since 1970.

dynapoll keeps instants as integers because those compare and add exactly. A time that has no zone
is taken to be in UTC here. ``events/since.py`` is stricter with one that a person gave.
"""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec

# Seconds since 1970, as stored. The upper bound keeps a damaged time from overflowing a datetime.
UnixTime = Annotated[float, msgspec.Meta(ge=0, lt=1e11)]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

# A UTC offset that follows a space. Its "+" may be missing, since a URL's query string turns that
# into a space.
_LOOSE_OFFSET = re.compile(r"(\d[T ]\d[\d:.,]*) +([+-]?)(\d\d(?::?\d\d)?)$")
# The usual form from a server, such as 2026-12-25T09:00:00.250Z, which needs no tidying.
_AS_SERVERS_WRITE = re.compile(r"[\d-]{10}T([01]\d|2[0-3]):\d\d:[0-5]\d(\.\d{3,6})?Z").fullmatch
# A year and a day of that year, such as 2026-359.
_ORDINAL_DATE = re.compile(r"^(\d{4})-?(\d{3})(?=$|[T ])")


def now_micros() -> int:
    """Asks ``datetime`` for the time, since freezegun freezes that on every thread."""
    return to_micros(datetime.now(UTC))


def to_micros(moment: datetime) -> int:
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MICROSECOND


def to_datetime(micros: int) -> datetime:
    return _EPOCH + micros * _MICROSECOND


def format_time(micros: int, timespec: str = "microseconds") -> str:
    """Returns ISO 8601 text that ends in ``Z``. ``timespec`` is as for ``datetime.isoformat``."""
    return to_datetime(micros).isoformat(timespec=timespec).replace("+00:00", "Z")


def parse_time(text: str) -> int:
    """Returns the microseconds since 1970 for ISO 8601 text, or raises ``ValueError``."""
    return parse_time_and_zone(text)[0]


def parse_time_and_zone(text: str) -> tuple[int, bool]:
    """Returns what ``parse_time`` does, and whether the text has a zone.

    It accepts what people type as well as the strict form: quotes, lower case, "UTC" or "GMT", a
    space before the zone, a date with a zone, and a year or a month alone.
    """
    if _AS_SERVERS_WRITE(text):
        return to_micros(datetime.fromisoformat(text)), True
    text = text.strip().strip("\"'").upper()
    # fromisoformat takes any character between date and time, so it would misread epoch numbers.
    if len(text) > 64 or re.match(r"\d{9}|\d{8}\.", text):
        raise ValueError("not an ISO 8601 time")
    text = re.sub(r" *(Z|UTC|GMT)$", "Z", text)
    text = _LOOSE_OFFSET.sub(lambda m: m[1] + (m[2] or "+") + m[3], text)
    text = _ORDINAL_DATE.sub(_calendar_date, text)
    text = re.sub(r"^(\d{4})(-\d\d)?$", lambda m: f"{m[1]}{m[2] or '-01'}-01", text)
    text = re.sub(r"^(\d{4}-?\d\d-?\d\d) ?(Z|[+-]\d\d:?\d\d)$", r"\1T00\2", text)
    # fromisoformat refuses 24:00 and leap seconds, and misreads a fraction of an hour or a minute.
    # Those are taken out of the text, and added to the result afterwards.
    text, end_of_day = re.subn(r"(?<=T)24(?=(:?00){0,2}([.,]0+)?($|[Z+-]))", "00", text)
    text, leap_second = re.subn(r"(?<=T\d\d:59:)60", "59", text)
    extra = end_of_day * 86_400_000_000 + leap_second * 1_000_000
    if match := re.search(r"[T ]\d\d(:?\d\d)?([.,]\d+)", text):
        extra += round(float(match[2].replace(",", ".")) * (60e6 if match[1] else 3600e6))
        text = text[: match.start(2)] + text[match.end(2) :]
    moment = datetime.fromisoformat(text)
    return to_micros(moment) + extra, moment.tzinfo is not None


def _calendar_date(match: re.Match[str]) -> str:
    day = datetime.strptime(f"{match[1]} {match[2]} Z", "%Y %j %z")
    if day.year != int(match[1]):
        raise ValueError("that year has no day 366")
    return day.date().isoformat()
