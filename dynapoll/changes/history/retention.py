"""Decides how much history a trim drops, and whether a log can continue from a caller's ``since``.

A *trim* drops a log's older changes. The *trim point* is the time of the newest change that has
been dropped, or 0 if none has. Times are microseconds since 1970.
"""

from dynapoll._util.text import quoted
from dynapoll._util.times import format_time
from dynapoll.config import values
from dynapoll.errors import InputError

# Later than any change's time, and still a 64-bit integer.
_END_OF_TIME = 2**63 - 1


class GoneError(Exception):
    """The log can't give every change after a ``since``. The server answers this with 410."""


def cutoff(keep: object, now: int, name: str = "keep") -> int:
    """Returns the latest time that a trim should drop, so as to keep the last ``keep`` of the log.

    A ``keep`` of 0 drops every change. Any other must have a clear unit, because what a trim drops
    is gone for good. Raises an ``InputError`` that calls the value ``name``.
    """
    try:
        if (seconds := values.lifetime(keep)) and not values.has_unit(keep):
            raise ValueError
    except ValueError:
        raise InputError(
            f"{name} must be 0, or a length of time with its unit, such as 30d, 12h or 90min; "
            f"not {quoted(keep)}."
        ) from None
    # A change's time can be ahead of this machine's clock, so keeping 0 can't just use now.
    return now - round(seconds * 1_000_000) if seconds else _END_OF_TIME


def check_reach(since: int, trim_point: int, *, is_unknown: bool) -> None:
    """Raises ``GoneError`` unless the log can give every change after ``since``.

    ``is_unknown`` means that the caller says ``since`` came from this log, but no change has that
    time. The log must then have been replaced or restored, unless ``since`` is the trim point, or
    the 0 that an empty log gives out.
    """
    if since < trim_point:
        raise GoneError(f"The changes up to {format_time(trim_point)} have been trimmed")
    if is_unknown and since not in (0, trim_point):
        raise GoneError("That since isn't from this log, which was replaced or restored")
