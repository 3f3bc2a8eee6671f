"""Retries a request, for callers that have no polling loop to do it for them."""

import threading
from collections.abc import Container
from typing import Any

from dynapoll._util.backoff import doubled, jittered
from dynapoll.dynamodb import failures
from dynapoll.dynamodb.codec import Wire
from dynapoll.dynamodb.request import call
from dynapoll.dynamodb.target import Table
from dynapoll.errors import SourceError

# These add up to about three seconds, which is short because the caller is waiting.
_RETRIES, _FIRST_WAIT, _LONGEST_WAIT = 9, 0.025, 0.7
_MAX_TIMEOUTS = 3


def pause(seconds: float) -> None:
    """Sleep for a random part of ``seconds``, so that rivals don't retry in step."""
    threading.Event().wait(jittered(seconds, 0.5))


def call_with_retries(
    table: Table, operation: str, unless: Container[str] = (), /, **params: Any
) -> Wire:
    """Make a request that is harmless to repeat, and retry it ``unless`` it gets such a code."""
    timeouts = 0
    for retries in range(_RETRIES):
        try:
            return call(table, operation, **params)
        except SourceError as error:
            timeouts += "Timeout" in error.code
            is_final = error.permanent or error.code in failures.ANSWERS or error.code in unless
            if is_final or timeouts == _MAX_TIMEOUTS:
                raise
        pause(doubled(_FIRST_WAIT, retries, _LONGEST_WAIT))
    return call(table, operation, **params)
