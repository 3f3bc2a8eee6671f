"""Decides what happens when a handler raises: another try, or else skip, stop or park.

The decision comes from the settings ``retries``, ``on_failure`` and ``stop_on_receiver_error``.
This module only decides, and does no I/O. ``ledger.py`` acts on the decision.
"""

import enum
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Self

import attrs

from dynapoll.config import Config
from dynapoll.config.parts import Pace
from dynapoll.events.filtering import removal_hint
from dynapoll.run.lanes import backoff


class Action(enum.Enum):
    """What becomes of an event whose handler has raised, and which has no retries left."""

    # The event counts as delivered, and polling goes on.
    SKIP = "skip"
    # Polling ends, and the event is delivered again at the next start.
    STOP = "stop"
    # The event is set aside in the checkpoint to be tried later, and polling goes on.
    PARK = "park"


@attrs.frozen
class Policy:
    """The settings for handlers that fail, with their defaults filled in."""

    # How many more tries follow the first. It is ``inf`` for "forever".
    retries: float
    on_failure: Action
    # The timing settings, of which ``max_backoff`` and ``jitter`` shape the waits between tries.
    pace: Pace
    # Returns what to add to the message of a failure on an event.
    hint_for: Callable[[object], str] = lambda event: ""

    @classmethod
    def of(cls, config: Config, default: Action | None) -> Self:
        """Returns the policy that ``config`` asks for.

        ``default`` is the action to take if no setting gives one: the ``on_failure`` setting
        overrides it.

        A ``default`` of ``None`` is for a ``for`` loop, which has no handler for dynapoll to call,
        and so ignores those two settings and ``retries``.
        """
        if default is None:
            return cls(0, Action.STOP, Pace.of(config))
        retries = inf if config.retries == "forever" else float(config.retries)
        hint_for = partial(removal_hint, config)
        return cls(retries, Action(config.on_failure or default), Pace.of(config), hint_for)

    @property
    def needs_original(self) -> bool:
        """Whether each event must be copied before a handler gets it.

        A handler may modify its event, but a retry or a parked event must be as it was read.
        """
        return self.retries > 0 or self.on_failure is Action.PARK

    def after_failure(
        self, attempt: int, causes: list[BaseException], *, is_last: bool
    ) -> float | Action:
        """Returns the seconds to wait before another try, or the ``Action`` if there is to be none.

        ``attempt`` is the try that has just failed, counting from 1, and ``causes`` is what its
        handlers raised. The waits are 1, 2, 4 and so on, up to ``max_backoff``.

        Whatever ``retries`` says, there is no retry if a cause isn't an ``Exception``, as with
        ``SystemExit``, or if ``is_last`` is true. That flag means that no further try is possible,
        because the callbacks that failed have been disconnected.
        """
        may_retry = not is_last and all(isinstance(cause, Exception) for cause in causes)
        if may_retry and attempt <= self.retries:
            return backoff(self.pace, attempt)
        return self.on_failure
