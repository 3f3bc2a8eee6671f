"""Reads the argument ``since``, in the same way for a workflow, a table, a feed and a rewind."""

import contextlib
import re
import time
from datetime import datetime, timedelta
from typing import Self

import attrs

from dynapoll._util.text import quoted
from dynapoll._util.times import now_micros, parse_time_and_zone, to_micros
from dynapoll.config import values
from dynapoll.errors import InputError

# The code of a SourceError for a ``since`` that turns out not to suit the table.
WRONG_SINCE = "WrongSince"
SPELLINGS = (
    "'now', 'oldest', an age such as 5m, 1h30m or '5 minutes', "
    "or an ISO 8601 time such as 2026-02-07T15:00Z"
)


@attrs.frozen
class When:
    """What a ``since`` says: a time, an age, "oldest" or, if it has none of those, "now"."""

    # Microseconds since 1970. If ``has_zone`` is false, the time was read as UTC.
    time: int | None = None
    has_zone: bool = True
    # In seconds.
    age: float | None = None
    oldest: bool = False

    @classmethod
    def parse(cls, since: object, name: str = "since", spellings: str = SPELLINGS) -> Self:
        if isinstance(since, timedelta) and since < timedelta(0):
            raise InputError(f"{name} is an age, which counts backwards, so it must be 0 or more.")
        if (when := cls.guess(since)) is None:
            raise InputError(f"{name} must be {spellings}; not {quoted(since)}.")
        if problem := when.zone_problem(name):
            raise InputError(problem)
        return when

    @classmethod
    def guess(cls, since: object) -> Self | None:
        """Returns what ``since`` would say if it isn't a sort key, or ``None`` if nothing."""
        if isinstance(since, datetime):
            return cls(to_micros(since), since.utcoffset() is not None)
        if isinstance(since, str):
            since = values.unquoted(since).strip()
            if since.lower() in {"now", "oldest"}:
                return cls(oldest=since.lower() == "oldest")
            # ISO 8601 allows a year alone, but 3600 is more likely meant as an age.
            if not re.fullmatch(r"\d{4}|\d{7}", since):
                with contextlib.suppress(ValueError, OverflowError):
                    return cls(*parse_time_and_zone(since))
            since = since.removesuffix(" ago")
        if isinstance(since, str | timedelta) and values.has_unit(since):
            with contextlib.suppress(ValueError):
                return cls(age=values.seconds(since))
        return None

    @property
    def is_now(self) -> bool:
        return self == When()

    def zone_problem(self, name: str = "since") -> str | None:
        """Returns an error message if the time could be either local or in UTC.

        London counts as off UTC all year, so that a program doesn't start to fail in spring.
        """
        if self.has_zone or time.timezone == time.altzone == 0:
            return None
        return (
            f"{name} has no time zone, and this machine isn't on UTC, so it could be either local "
            "time or UTC. Add Z for UTC, or an offset such as +01:00. In Python, use "
            "datetime.now(UTC), or call astimezone() on a local time."
        )

    def micros(self) -> int:
        """Returns the time by this machine's clock. "Oldest" gives 0, as does one before 1970."""
        if self.oldest:
            return 0
        return max(
            now_micros() - round((self.age or 0) * 1e6) if self.time is None else self.time, 0
        )
