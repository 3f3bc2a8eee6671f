"""Defines every exception that dynapoll raises or reports, grouped by who must act on it.

A function that you call *raises* its errors. A poller works in the background, so it *reports* its
errors instead: to ``on_error``, or else to the ``dynapoll`` logger. All of them are subclasses of
``DynapollError``.
"""

import copy
from collections.abc import Sequence
from typing import Any

from dynapoll._util.text import printable, quoted
from dynapoll._util.tracebacks import safe_to_print


class DynapollError(Exception):
    """The base class of dynapoll's exceptions. Catch this to catch any of them."""


# Errors that the programmer, or whoever typed the value, must act on.


class ConfigError(DynapollError, ValueError):
    """A setting, config file or keys file is wrong. The message says where it came from."""


class InputError(DynapollError, ValueError):
    """An argument, an event or a change to a feed was refused as invalid. Nothing was stored."""


class TooLargeError(InputError):
    """An event, or a change to a feed, is over its size limit. Nothing was stored."""


class ConflictError(InputError):
    """A change to a feed doesn't fit the present state of its task. Nothing was stored."""


class StateError(DynapollError, RuntimeError):
    """The call can't be made now, as when the poller is disposed or would wait for itself."""


class ReceiverError(DynapollError):
    """Your callback or handler raised an exception while it was handling an event.

    - ``events`` is the list of events that it was given, and ``event`` is the first of them. Only
      a batch has more than one.
    - ``cause`` is the exception that it raised. It is also this error's ``__cause__``, unless its
      traceback has control characters, which are then escaped there.
    - ``attempt`` is which try of this event failed, counting from 1.
    - ``retry_in`` is the seconds until the next try, or ``None`` if this try was the last.
    """

    _culprit = "An event receiver"

    def __init__(
        self, event: Any, cause: BaseException, attempt: int = 1, events: Sequence[Any] = ()
    ) -> None:
        super().__init__(event, cause)
        self.event, self.events = event, list(events or [event])
        self.cause, self.__cause__ = cause, safe_to_print(cause)
        self.attempt = attempt
        self.retry_in: float | None = None
        # A sentence for the end of the message, such as "It is skipped.", that says what became of
        # the event if polling went on without it.
        self.sequel = ""
        # Sentences, each after a space, about the likely cause.
        self.hint = ""

    def __str__(self) -> str:
        which = name_of(self.event)
        if (count := len(self.events)) > 1:
            which = f"a batch of {count:,} events, from {which} to {name_of(self.events[-1])}"
        what = f"{self._culprit} raised {printable(repr(self.cause), 500)} on {which}.{self.hint}"
        if self.retry_in is not None:
            return f"{what} Trying again in {self.retry_in:.3g} s."
        return f"{what} {self.sequel}".rstrip()


class HookError(ReceiverError):
    """A function that a Django command's handler registered with ``on_commit`` raised.

    The event's own writes had been committed by then.
    """

    _culprit = "An on_commit hook"


class BackfilledError(ReceiverError):
    """Your ``on_backfilled`` function raised, which stops the polling.

    The next start on the same checkpoint calls the function again. ``event`` is ``None``.
    """

    def __str__(self) -> str:
        return (
            f"on_backfilled raised {printable(repr(self.cause), 500)}. The run stops, and the "
            "next one on this checkpoint makes the call again."
        )


class ParkingError(ReceiverError):
    """An event had to be parked (set aside in the checkpoint), but couldn't be stored there.

    Polling stops before that event, so it isn't lost. ``sequel`` gives the reason, which is usually
    that the limit on parked events has been reached.
    """

    def __str__(self) -> str:
        return (
            f"Can't park {name_of(self.event)}, because {self.sequel}. The run stops before it. "
            "Fix the handler and start again, which tries the parked events first."
        )


def name_of(event: object) -> str:
    """Returns the words that name an event in a message: its keys, and any ``record_id``.

    An event supplies them as ``_name``. Any other object is named by a shortened ``repr``.
    """
    return str(getattr(event, "_name", None) or quoted(event))


class FollowTimeoutError(DynapollError, TimeoutError):
    """The ``timeout`` of a loop such as ``follow`` ran out before the loop ended."""


# Errors that whoever operates the program must act on.


class MissingExtraError(DynapollError, ImportError):
    """A feature needs an optional extra that isn't installed. The message says which."""


class CheckpointError(DynapollError):
    """A checkpoint can't be opened, used or saved. What was stored is left as it is."""


class CheckpointSaveError(CheckpointError):
    """A checkpoint couldn't be saved, which stops the polling. The last good save is kept."""


class SourceError(DynapollError):
    """A request to DynamoDB, to a feed, or to the store of a change log failed.

    - ``code`` is DynamoDB's error code, an HTTP status as text, or the name of the underlying
      exception.
    - ``permanent`` is True if trying again won't help until someone acts.
    - ``retry_after`` is the seconds that the server asked to be left alone for, or ``None``.

    When a poller reports the error, it also fills in these:

    - ``attempt`` is how many times in a row the request has failed.
    - ``retry_in`` is the seconds until the poller tries again, or ``None`` if it gives up.
    """

    def __init__(
        self,
        message: str,
        *,
        code: str = "Error",
        permanent: bool = False,
        retry_in: float | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.permanent = permanent
        self.retry_in = retry_in
        self.retry_after = retry_after
        self.attempt = 1


def restated(error: SourceError, **changes: Any) -> SourceError:
    """Returns a copy of ``error``, with its traceback and cause, and these attributes changed.

    The original isn't modified, because other code may still hold it.
    """
    new = copy.copy(error).with_traceback(error.__traceback__)
    new.__cause__ = error.__cause__
    for name, value in changes.items():
        setattr(new, name, value)
    return new
