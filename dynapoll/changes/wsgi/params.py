"""Parses the query string of a GET and the body of a POST, or raises ``InputError``."""

import contextlib
import json
import re
from typing import Any
from urllib.parse import parse_qsl

import attrs

from dynapoll._util.text import quoted
from dynapoll._util.times import format_time, parse_time
from dynapoll.changes.board import Filter
from dynapoll.changes.model import MAX_WAIT, exact_float
from dynapoll.config import values
from dynapoll.errors import InputError

_NAMES = {"since", "status", "project", "limit", "include", "exact", "wait"}
_MAX_LIMIT = 1000
_MAX_QUERY_LENGTH = 8192
# How far in the future a since may be. Clocks drift by less than five minutes and time zones differ
# by more, so this catches a wrong zone.
MAX_AHEAD = 5 * 60 * 1_000_000


@attrs.frozen
class Params:
    """The checked parameters of a GET."""

    since: int | None  # None asks for the whole board.
    filter: Filter
    limit: int
    with_tasks: bool  # include=task
    exact: bool  # Whether since is a timestamp that this log gave out.
    wait: float  # How many seconds the request may be held open.


def parse_query(query: str) -> Params:
    """Returns the parameters in a query string, which is Latin-1 text as WSGI gives it.

    Unknown parameters are ignored. A blank value counts as absent, since that is what a script
    sends when its variable isn't set.
    """
    if len(query) > _MAX_QUERY_LENGTH:
        raise InputError(f"The query string is over {_MAX_QUERY_LENGTH:,} characters.")
    given: dict[str, str] = {}
    for written, value in parse_qsl(query.encode("latin-1").decode(errors="replace")):
        name = written.lower()
        if name in _NAMES and value.strip() and given.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice, with different values. Give one.")
    limit = given.get("limit", str(_MAX_LIMIT)).strip()
    if not re.fullmatch("[0-9]{1,9}", limit) or not 1 <= int(limit) <= _MAX_LIMIT:
        raise InputError(
            f"limit must be a whole number from 1 to {_MAX_LIMIT}, not {quoted(limit)}."
        )
    since = _parse_since(given["since"]) if "since" in given else None
    if (include := given.get("include", "task")).strip().lower() != "task":
        raise InputError(f"include can only be 'task', not {quoted(include)}.")
    wanted = Filter(given.get("status"), given.get("project"))
    try:
        exact = values.flag(given.get("exact", False))
    except ValueError as error:
        raise InputError(f"exact must be {error}, not {quoted(given['exact'])}.") from None
    wait = parse_wait(given.get("wait", 0))
    return Params(since, wanted, int(limit), "include" in given, exact, wait)


def parse_wait(wait: object) -> float:
    """Returns ``wait`` in seconds, from 0 to 60. The client checks its own here too."""
    with contextlib.suppress(ValueError):
        # Clients send fractions such as 1.125, which can't mean thousands here.
        is_number = isinstance(wait, str) and not values.has_unit(wait)
        if (seconds := values.seconds(float(str(wait)) if is_number else wait)) <= MAX_WAIT:
            return seconds
    raise InputError(f"wait must be from 0 to {MAX_WAIT} seconds, not {quoted(wait)}.")


def _parse_since(since: str) -> int:
    try:
        return max(parse_time(since), 0)
    except (ValueError, OverflowError):
        raise InputError(
            f"since must be an ISO 8601 time, such as 2026-02-07T15:00:00Z, not {quoted(since)}."
        ) from None


def check_not_ahead(since: int, now: int, head: int) -> None:
    if since > max(now, head) + MAX_AHEAD:
        raise InputError(
            f"since is in the future: it is {format_time(now, 'seconds')} now. Check its "
            "time zone; a time without one is read as UTC."
        )


def parse_body(body: bytes) -> tuple[Any, Any, Any]:
    """Returns the type, task id and data in a POST's body, which ``check_change`` then checks."""
    try:
        change = json.loads(body, parse_float=exact_float)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        why = "nested too deep" if isinstance(error, RecursionError) else str(error)
        raise InputError(f"The body isn't valid JSON: {quoted(why)}.") from None
    if not isinstance(change, dict):
        raise InputError('The body must be a JSON object with "type", "taskId" and "data".')
    # A timestamp is ignored, so that a change can be posted as it was read.
    if unknown := change.keys() - {"type", "taskId", "data", "timestamp"}:
        raise InputError(
            f"The body has an unknown field {quoted(min(unknown))}. "
            "It takes type, taskId and data; a task's fields go inside data."
        )
    data = change.get("data")
    return change.get("type"), change.get("taskId"), {} if data is None else data
