"""Times and durations, as a person reads them. Times are seconds since 1970."""

from datetime import UTC, datetime

from dynapoll._times import now_micros, to_datetime
from dynapoll.config import Config
from dynapoll.events.keys import recognise

_YEAR = 366 * 86_400
_EARLIEST_LIKELY = datetime(2001, 1, 1, tzinfo=UTC).timestamp()
_LATEST_SHOWN = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def time_in(key: object, config: Config | None = None) -> float | None:
    """The time that a key tells. An unlikely one is a counter, unless the settings say not."""
    prefix, name = (config.sort_key_prefix, config.sort_key_format) if config else (None, None)
    try:
        micros = recognise(key, prefix, name).time_of(key)
    except ArithmeticError:
        return None
    low, high = (0.0, _LATEST_SHOWN) if name else (_EARLIEST_LIKELY, now_micros() / 1e6 + _YEAR)
    return micros / 1e6 if micros is not None and low <= micros / 1e6 < high else None


def clock(seconds: float, width: int, *, exact: bool = True) -> str:
    """Local time. Any day but today has its date, in place of milliseconds where room is short."""
    local = to_datetime(round(seconds * 1e6)).astimezone().replace(tzinfo=None)
    if local.date() == to_datetime(now_micros()).astimezone().date():
        return local.time().isoformat("milliseconds" if exact else "seconds")
    return local.isoformat(" ", "milliseconds" if exact and width >= 100 else "seconds")


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
