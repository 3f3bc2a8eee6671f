"""Keeps a poller's subscribers, which carry over from one run to the next."""

from collections.abc import Callable, Collection, Hashable
from typing import Any, Self

import attrs

from dynapoll._util.calling import call, check_callback
from dynapoll._util.text import quoted
from dynapoll._util.tracebacks import safe_to_print
from dynapoll.errors import ConfigError, DynapollError, InputError
from dynapoll.events.filtering import TypeFilter
from dynapoll.run.calls import Calls
from dynapoll.run.narration import logger
from dynapoll.run.source import StopReason
from dynapoll.run.takers import Taker
from dynapoll.sinks.signals import PollerSignal, name_of_callback


class Subscription:
    """The callbacks of one call of ``subscribe``.

    They stay connected until you call ``dispose`` or, if you use this as a context manager, until
    the ``with`` block ends. Dropping this object doesn't disconnect them.
    """

    def __init__(self, detachers: list[Callable[[], None]]) -> None:
        self._detachers = detachers

    def dispose(self) -> None:
        """Disconnects the callbacks, without waiting for one that is running.

        If no other event subscriber is left, polling stops. Calling this again is harmless.
        """
        detachers, self._detachers = self._detachers, []
        for detach in detachers:
            detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.dispose()


@attrs.define(eq=False, slots=False)
class Subscriber(Taker):
    """What one call of ``subscribe`` or ``subscribe_batch`` asked for."""

    callback: Callable[[Any], object]
    on_error: Callable[[DynapollError], object] | None
    on_stop: Callable[[StopReason], object] | None
    wanted: TypeFilter | None
    name: str | None
    # For a batch subscription, its ``max_size`` and ``max_wait``.
    limits: tuple[int, float] | None = None
    # The partition keys that it wants, if not all.
    topics: Collection[Hashable] = ()
    # Whether it would hear that it had been ended while the run went on.
    may_end_alone: bool = attrs.field(init=False)
    subscription: Subscription = attrs.field(init=False)
    leave_events: Callable[[], None] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        check_callback(self.callback)
        for other in (self.on_error, self.on_stop):
            if other is not None:
                check_callback(other)
        if self.name is None:
            self.name = name_of_callback(self.callback)
        elif not (isinstance(self.name, str) and self.name.strip() and len(self.name) <= 255):
            raise InputError(f"name must be text of 1 to 255 characters, not {quoted(self.name)}.")
        self.may_end_alone = bool(self.on_error or self.on_stop)

    def __call__(self, sender: object, event: Any) -> object:
        """Serves a program that calls ``on_event.send`` itself."""
        return self.callback(event) if self.wants(event) else None

    @property
    def is_choosy(self) -> bool:
        return bool(self.wanted or self.topics)

    def wants(self, event: Any) -> bool:
        if self.topics and event.workflow_id not in self.topics:
            return False
        try:
            return self.wanted is None or self.wanted.matches(event)
        except ConfigError:  # The call raises this again, as the subscriber's failure.
            return True

    def end_alone(self) -> Callable[[], None]:
        """Stops its events at once. Returns what to call when it has heard of the error."""
        self.leave_events()

        def farewell() -> None:
            if self.subscription._detachers:
                self.subscription.dispose()
                if self.on_stop is not None:
                    call(self.on_stop, StopReason.RECEIVER_ERROR)

        return farewell


class Audience:
    """A poller's signals. ``sender`` is the poller. See ``PollerSignal`` for the functions."""

    def __init__(
        self, sender: object, on_change: Callable[[], None], on_disconnect: Callable[[], None]
    ) -> None:
        self.sender, self.calls = sender, Calls()
        self.on_event = PollerSignal("Each new event.", on_change, on_disconnect)
        self.on_error = PollerSignal("Each failure.")
        self.on_stop = PollerSignal("The end of each run.")
        self.on_backfilled = PollerSignal("The end of each backfill.")

    def subscribe(self, subscriber: Subscriber) -> Subscription:
        subscriber.subscription = Subscription(detachers := [])
        if (on_error := subscriber.on_error) is not None:
            detachers.append(self.on_error.attach(lambda sender, error: on_error(error)))
        if (on_stop := subscriber.on_stop) is not None:
            detachers.append(self.on_stop.attach(lambda sender, reason: on_stop(reason)))
        # The event receiver goes last. A run may be holding events until someone listens, and an
        # error or a stop may follow the moment that it connects.
        subscriber.leave_events = lambda: self.on_event.detach(subscriber, subscriber.topics)
        detachers.append(subscriber.leave_events)
        self.on_event.attach(subscriber, subscriber.topics, for_batches=bool(subscriber.limits))
        return subscriber.subscription

    def tell(self, signal: PollerSignal, **payload: Any) -> bool:
        """Calls each receiver of ``on_error`` or ``on_stop``, and returns whether there was any."""
        has_told = False
        for receiver in () if signal.is_muted else signal.receivers_for(self.sender):
            has_told = True
            guarded("".join(payload), receiver, self.sender, **payload)
        return has_told

    def clear(self) -> None:
        for signal in (self.on_event, self.on_error, self.on_stop, self.on_backfilled):
            signal.clear()


def guarded(what: str, receiver: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Calls a receiver of errors or stops, and only logs what it raises."""
    try:
        call(receiver, *args, **kwargs)
    except BaseException as cause:
        logger.error("A receiver of a poller's %s raised", what, exc_info=safe_to_print(cause))
