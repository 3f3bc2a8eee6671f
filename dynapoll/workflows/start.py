"""Turns the arguments ``since`` and ``last`` into the floor above which a run starts.

The same ``since`` can be a key in one table and a time in another. So ``parse_start`` checks what
it can at once, and ``PendingStart.floor`` does the rest when the cursor has read a key to go by.
For ``last``, the cursor finds the floor itself by counting keys.
"""

import contextlib
import re
from datetime import datetime, timedelta
from decimal import Decimal
from typing import TypeAlias

import attrs

from dynapoll._util.text import quoted
from dynapoll.config import Config
from dynapoll.dynamodb import codec
from dynapoll.errors import InputError, SourceError
from dynapoll.events import Key, kind_of
from dynapoll.events.keys import OPAQUE, KeyFormat, recognise
from dynapoll.events.since import SPELLINGS, WRONG_SINCE, When

Since: TypeAlias = Key | float | datetime | timedelta | None

_MAX_KEY_BYTES = 1024
_is_number = re.compile(r"[+-]?[0-9.]+([eE][+-]?[0-9]{1,3})?").fullmatch


@attrs.frozen
class StartFloor:
    """The key above which a run starts.

    A time can't always be turned into an exact text key, since keys may go on with a fraction or a
    suffix. ``key`` is then a prefix that sorts a little too low, and ``excludes`` picks out the
    keys above it that are still too early.
    """

    key: Key
    # If ``since`` was a time: the keys' format, and that time in microseconds since 1970.
    format: KeyFormat | None = None
    time: int = 0

    def is_borderline(self, key: Key) -> bool:
        """Returns True if ``key`` starts with the floor's key, so only its time can place it."""
        return self.format is not None and isinstance(key, str) and key.startswith(str(self.key))

    def excludes(self, key: Key) -> bool:
        time = None if self.format is None else self.format.time_of(key)
        return time is not None and time <= self.time


@attrs.define
class PendingStart:
    """A ``since`` or ``last`` that has yet to be turned into a floor.

    It has either ``last``, or one or both of ``key`` and ``when``. It may turn out not to suit the
    table, so it is kept out of the position and is never saved in a checkpoint.
    """

    config: Config
    # ``since`` read as a sort key, and as a time. Text can be both, until the workflow's keys show
    # which was meant.
    key: Key | None = None
    when: When | None = None
    # ``when`` in microseconds since 1970, as it was at the call.
    time: int = 0
    last: int | None = None
    # True once ``since`` has been found not to suit the workflow's keys.
    refused: bool = False

    def floor(self, sample: Key) -> StartFloor:
        """Raises a permanent ``SourceError`` if ``since`` doesn't suit keys like ``sample``."""
        config, key = self.config, self.key
        format = recognise(sample, config.sort_key_prefix, config.sort_key_format)
        tells_time = format.time_of(sample) is not None
        if isinstance(key, str) and kind_of(sample) == "number" and _is_number(key.strip()):
            with contextlib.suppress(ValueError, ArithmeticError):
                key = codec.decode(codec.encode(Decimal(key.strip())))
        elif isinstance(key, str) and tells_time:
            key = key.strip()
        if key is not None and kind_of(key) == kind_of(sample):
            fits = self._is_like(key, sample, format) if tells_time else self._is_key(key, sample)
            if fits:
                if problem := _text_problem(key, config):
                    raise _wrong_since(problem)
                return StartFloor(key)
        if self.when is not None:
            return self._floor_at(self.when, format, sample)
        raise _wrong_since(
            f"since is {quoted(key)}, but the sort key {quoted(config.sort_key)} holds "
            f"{kind_of(sample)} values, such as {quoted(sample)}"
            + (
                f", in the format {format.name!r}. Give a key written like that, {SPELLINGS}."
                if tells_time
                else ". Give one of that kind."
            )
        )

    def _is_like(self, key: Key, sample: Key, format: KeyFormat) -> bool:
        """Returns True if ``key`` is written as ``sample`` is, which tells the time."""
        if key == 0:
            return True  # This is the same in every unit.
        own, theirs = (recognise(each, self.config.sort_key_prefix) for each in (key, sample))
        if self.when is None:
            # Python's isoformat() leaves out a fraction of 0, so one table's keys can differ in it.
            own = attrs.evolve(own, digits=theirs.digits)
        return own in {format, theirs} and format.time_of(key) is not None

    def _is_key(self, key: Key, sample: Key) -> bool:
        """Returns True if ``key`` is meant as a key, where ``sample`` doesn't tell the time."""
        if self.when is None or not isinstance(key, str):
            return True
        if self.config.sort_key_format == OPAQUE:
            return self.when.age is None or " " not in key.strip()
        if self.when.age is not None:
            return False
        # Keys such as 2026-12-25#a have a date, in a format that dynapoll can't convert times to.
        return re.sub(r"\d", "0", str(sample)).startswith(re.sub(r"\d", "0", key))

    def _floor_at(self, when: When, format: KeyFormat, sample: Key) -> StartFloor:
        said = f"since is a time, but keys such as {quoted(sample)}"
        if format.time_of(sample) is None:
            raise _wrong_since(
                f"{said} don't tell the time, as epoch milliseconds, ISO 8601 or ULIDs would. Give "
                "a key or use last=N (-n); or, if they do tell it, set sort_key_format. For a key "
                "that only looks like a time, set that to 'opaque'."
            )
        if format.prefix != (self.config.sort_key_prefix or ""):
            raise _wrong_since(
                f"{said} have a label before theirs, and other labels would sort apart. "
                f"Set sort_key_prefix (--sort-key-prefix) to {quoted(format.prefix)}."
            )
        if problem := when.zone_problem():
            raise _wrong_since(problem)
        time = self.time
        if when.is_now:
            # Keys are rounded down, so the next event may get one from a little before now.
            time = time // format.step * format.step - 1
        elif format.name == "iso" and re.fullmatch(r"[\d-]+Z?", str(self.key).strip()):
            time -= 1  # A date sorts before all of that day's keys, even the one at midnight.
        try:
            return StartFloor(format.bound(time), format, time)
        except OverflowError:
            raise _wrong_since(f"{said} can't reach it. Give an earlier one.") from None


def parse_start(since: object, last: object, config: Config) -> PendingStart | None:
    """Raises ``InputError`` for a value that no table would suit. An age counts from this call."""
    if last is not None:
        if type(last) is not int or last < 0:
            raise InputError(f"last must be a whole number, 0 or more, not {quoted(last)}.")
        if since is not None:
            raise InputError("since and last (-n) each say where to start. Give one of them.")
        return PendingStart(config, last=last)
    when = When.parse(since) if isinstance(since, datetime | timedelta) else When.guess(since)
    if since is None or (when is not None and when.oldest):
        return None
    if when is not None:
        key = since if isinstance(since, str) and not when.is_now else None
        return PendingStart(config, key, when, when.micros())
    try:
        stored: Key = codec.decode(codec.encode(since))
    except ValueError as error:
        raise InputError(f"since can't be {quoted(since)}: {error}.") from None
    if kind_of(stored) is None or stored in {"", b""}:
        raise InputError(
            "since must be a sort key (a number, text or bytes), a time or an age, "
            f"not {quoted(since)}."
        )
    if problem := _text_problem(stored, config):
        raise InputError(problem)
    return PendingStart(config, stored)


def _wrong_since(message: str) -> SourceError:
    return SourceError(message, code=WRONG_SINCE, permanent=True)


def _text_problem(key: Key, config: Config) -> str | None:
    prefix = config.sort_key_prefix
    if prefix and not (isinstance(key, str) and key.startswith(prefix)):
        return (
            f"since is {quoted(key)}. Give a whole sort key, which starts with {quoted(prefix)}, "
            f"or {SPELLINGS}."
        )
    raw = key.encode(errors="replace") if isinstance(key, str) else key
    if isinstance(raw, bytes) and not 0 < len(raw) <= _MAX_KEY_BYTES:
        return f"since must be a sort key, and those have 1 to {_MAX_KEY_BYTES:,} bytes."
    return None
