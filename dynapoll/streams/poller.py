"""The public ways to follow every write to a table: with callbacks, or in a ``for`` loop."""

import contextlib
import logging
from collections.abc import Callable, Iterable
from datetime import timedelta
from decimal import Decimal
from typing import Any

from dynapoll._util.calling import check_callback
from dynapoll._util.text import quoted
from dynapoll.checkpoints.targets import CheckpointTarget, store_for
from dynapoll.config import Config, scopes
from dynapoll.config.loader import resolve
from dynapoll.errors import ConfigError, DynapollError, InputError
from dynapoll.events import KEY_TYPES, DynamoDbEvent, Key, as_key_type
from dynapoll.events.filtering import type_filter
from dynapoll.run.clock import Clock
from dynapoll.run.loop import Run
from dynapoll.run.source import StopReason
from dynapoll.sinks.audience import Subscriber, Subscription
from dynapoll.sinks.batches import batch_limits
from dynapoll.sinks.follower import Follower
from dynapoll.sinks.foreground import Foreground
from dynapoll.sinks.iteration import Iteration
from dynapoll.sinks.poller import Parts, Poller
from dynapoll.streams.position import Since
from dynapoll.streams.source import TableSource, check_on_backfilled

logger = logging.getLogger("dynapoll")


class TablePoller(Poller[DynamoDbEvent]):
    """Calls its subscribers with each write to a table, which it reads from the table's stream.

    Call ``subscribe`` and then ``start_polling``. To end, call ``stop_polling``, or ``finish`` to
    deliver everything written so far first. The writes to one item arrive in order, but different
    items have no promised order. Removals are delivered too, so check ``event.action``.

    ``settings``, such as ``table_name`` or ``workers``, override those of ``config``. ``clock`` is
    for tests. Making a poller sends no request and starts no thread, and any thread may call any
    method.
    """

    def __init__(
        self, config: Config | None = None, clock: Clock | None = None, **settings: Any
    ) -> None:
        super().__init__(clock)
        takes = *scopes.WHOLE_TABLE, scopes.WATCHING, scopes.HANDLERS, scopes.WORKERS
        scopes.refuse_others("TablePoller()", settings, *takes)
        self._config = resolve(config, settings)
        # The type of the table's partition key, which is unknown until a run has described the
        # table. Until then, subscribers' ids wait in ``_unchecked_ids`` to have their types
        # checked.
        self._partition_type: str | None = None
        self._unchecked_ids: list[Key] = []
        # A token for each subscription that has ``event_types``.
        self._type_filters: set[object] = set()

    def subscribe(
        self,
        callback: Callable[[DynamoDbEvent], object],
        on_error: Callable[[DynapollError], object] | None = None,
        *,
        on_stop: Callable[[StopReason], object] | None = None,
        event_types: str | Iterable[str] | None = None,
        workflow_id: Key | None = None,
        on_backfilled: Callable[[int], object] | None = None,
        name: str | None = None,
    ) -> Subscription:
        """Calls ``callback(event)`` for each write. Returns a subscription that you can dispose of.

        ``on_error(error)`` is called for each error, and ``on_stop(reason)`` when a run ends.
        A checkpoint that records who has taken an event knows this subscription by ``name``, or
        else by its callback's qualified name.

        ``event_types`` limits the subscription to events of those types, and ``workflow_id`` to the
        items with that partition key. You may give a numeric key as text, such as ``"42"``, and a
        binary key as Base64. While there is any subscriber, an event that none of them wants counts
        as delivered, so a later subscriber won't get it.

        ``on_backfilled(generation)`` is for keeping a copy of the table. A *backfill* delivers
        every stored item (see ``start_polling``). Each backfill has a higher number than the last,
        its *generation*, which the copy stores in each row from ``event.generation``.
        ``on_backfilled`` is called once ``callback`` has had every item. The copy can then delete
        its rows of lower generations, whose items no longer exist. Disposing of such a subscription
        stops the run.

        Subscribing raises ``ConfigError`` if ``on_backfilled`` is combined with anything that could
        miss an item. So it needs every action, no ``event_types`` or ``workflow_id``, neither
        ``on_failure`` nor ``on_gap`` set to ``"skip"``, and a poller that hasn't started. A
        ``workflow_id`` that can't be a partition key raises ``InputError``.
        """
        wanted = type_filter(event_types, self._config)
        subscriber = Subscriber(callback, on_error, on_stop, wanted, name)
        return self._subscribe_to_table(subscriber, workflow_id, on_backfilled)

    def subscribe_batch(
        self,
        callback: Callable[[list[DynamoDbEvent]], object],
        on_error: Callable[[DynapollError], object] | None = None,
        *,
        max_size: int = 500,
        max_wait: float | str | timedelta = 0,
        on_stop: Callable[[StopReason], object] | None = None,
        event_types: str | Iterable[str] | None = None,
        workflow_id: Key | None = None,
        on_backfilled: Callable[[int], object] | None = None,
        name: str | None = None,
    ) -> Subscription:
        """Calls ``callback(events)`` with lists of writes. The rest is as for ``subscribe``.

        A list goes when it has ``max_size`` events, or when its oldest has waited ``max_wait``
        seconds. The position passes its events only after the call has returned. With workers, no
        two of this subscription's running lists share a partition key.

        ``retries`` applies to the whole list. To park or skip, the list is then halved until the
        events that fail alone are found, so the callback must be all or nothing, or safe to repeat.
        Raises ``ConfigError`` for a wrong ``max_size`` or ``max_wait``.
        """
        limits, wanted = batch_limits(max_size, max_wait), type_filter(event_types, self._config)
        subscriber = Subscriber(callback, on_error, on_stop, wanted, name, limits)
        return self._subscribe_to_table(subscriber, workflow_id, on_backfilled)

    def _subscribe_to_table(
        self,
        subscriber: Subscriber,
        workflow_id: Key | None,
        on_backfilled: Callable[[int], object] | None,
    ) -> Subscription:
        if on_backfilled is not None:
            check_callback(on_backfilled)
            is_filtered = subscriber.wanted is not None or workflow_id is not None
            check_on_backfilled(self._config, is_filtered=is_filtered)
            if self.is_polling():
                raise ConfigError(
                    "on_backfilled promises that every item has been handled, so subscribe with it "
                    "before start_polling."
                )
            subscriber.may_end_alone = False
            subscription = self._subscribe(subscriber)
            detach = self._audience.on_backfilled.attach(
                lambda sender, generation: on_backfilled(generation)
            )
            # Disposing stops the run. Otherwise other subscribers would carry the backfill on, past
            # items that this one never had.
            return Subscription([self._stop_for_want_of_subscribers, subscription.dispose, detach])
        if workflow_id is not None and (
            type(workflow_id) is bool
            or not isinstance(workflow_id, str | bytes | int | Decimal)
            or workflow_id in {"", b""}
        ):
            raise InputError(
                "workflow_id must be a partition key (text, a number or bytes), "
                f"not {quoted(workflow_id)}."
            )
        # The key's type may not be known yet, so subscribe to the id as each type that it could be.
        # The table has only one type of key, so at most one of these can match.
        if workflow_id is not None:
            subscriber.topics = {as_key_type(workflow_id, kind) for kind in KEY_TYPES} - {None}
            self._unchecked_ids.append(workflow_id)
        subscription = self._subscribe(subscriber)
        if self._partition_type is not None:
            self._check_ids(self._partition_type)
        if subscriber.wanted is None:
            return subscription
        self._type_filters.add(token := object())
        return Subscription([subscription.dispose, lambda: self._type_filters.discard(token)])

    def start_polling(
        self,
        since: Since = None,
        checkpoint: CheckpointTarget | None = None,
        backfill: bool = False,
    ) -> None:
        """Opens any checkpoint, starts delivering writes on a background thread, and returns.

        By default it delivers the writes made from this call on. Those of the 5 to 6 seconds before
        the call come too, as a margin for DynamoDB's inexact timestamps. ``since`` starts earlier:
        at a time in the last 24 hours, at an age such as ``"5m"``, or at the stream's ``"oldest"``
        record. ``backfill=True`` delivers every stored item as well as the new writes. Giving both
        raises ``InputError``.

        ``checkpoint`` is where the position is saved, such as a file's path. Once a position has
        been saved there, the run resumes from it and ignores ``since`` and ``backfill``. This call
        normally opens the checkpoint itself, so it can wait for the store, even to create a
        DynamoDB table, and raises ``CheckpointError`` if the checkpoint can't be used.

        Without a checkpoint, the call makes no request and doesn't wait, but raises ``ConfigError``
        under ``on_failure="park"``. Errors in reading the table go to ``on_error``.

        While the poller is running, this does nothing. After a stop, it carries on without repeats.
        """
        self._start(lambda: self._parts(since, checkpoint, backfill))

    def run(
        self,
        since: Since = None,
        checkpoint: CheckpointTarget | None = None,
        backfill: bool = False,
    ) -> StopReason:
        """Polls as ``start_polling`` does, but blocks until the run ends, and returns the reason.

        Raises the error that ended the run, if one did. On the main thread, SIGTERM and Ctrl-C stop
        the run cleanly, and Ctrl-C then raises ``KeyboardInterrupt``.
        """
        return self._run_here(lambda: self._parts(since, checkpoint, backfill))

    def retry_parked(self) -> None:
        """Gives each parked event one more try, oldest first, and returns without waiting.

        An event is *parked*, or set aside in the checkpoint, when its callback fails under
        ``on_failure="park"``. Every start retries them too, and so does a timer.
        While the poller isn't running, this
        does nothing.
        """
        if (run := self._run) is not None:
            run.retry_parked()

    def _parts(
        self, since: Since, checkpoint: CheckpointTarget | None, backfill: bool
    ) -> Parts[DynamoDbEvent]:
        source = TableSource(
            self._config,
            since,
            backfill,
            self._check_ids,
            has_on_backfilled=bool(self._audience.on_backfilled.receivers),
            has_type_filter=lambda: bool(self._type_filters),
        )
        return source, self._config, store_for(checkpoint, self._config)

    def _check_ids(self, partition_type: str) -> None:
        """Warns of each subscribed id that can never match a partition key of this type."""
        self._partition_type = partition_type
        with contextlib.suppress(IndexError):  # Another thread may be checking them too.
            while True:
                if as_key_type(workflow_id := self._unchecked_ids.pop(), partition_type) is None:
                    logger.warning(
                        "The subscription to %s will get no events. The partition key of %s needs "
                        "an id that is %s.",
                        *map(quoted, (workflow_id, self._config.table_name)),
                        KEY_TYPES[partition_type],
                    )


def follow_table(
    timeout: float | None = None,
    until: Callable[[], object] | None = None,
    since: Since = None,
    checkpoint: CheckpointTarget | None = None,
    backfill: bool = False,
    *,
    event_types: str | Iterable[str] | None = None,
    on_backfilled: Callable[[int], object] | None = None,
    config: Config | None = None,
    clock: Clock | None = None,
    **settings: Any,
) -> Follower[DynamoDbEvent]:
    """Returns an iterator over the writes to a table, for a loop on your own thread.

    By default it yields the writes made from this call on, and never ends. Those of the 5 to 6
    seconds before the call come too, as a margin for DynamoDB's inexact timestamps. ``timeout``
    limits the whole loop, and raises ``TimeoutError``. ``until`` is called between polls. Once it
    returns true, the writes made by then are delivered and the loop ends. ``event_types`` limits
    the loop to events of those types.

    ``since`` starts earlier: at a time in the last 24 hours, at an age such as ``"5m"``, or at the
    stream's ``"oldest"`` record. ``backfill=True`` instead yields every stored item as well as the
    new writes. ``checkpoint`` is where the position is saved, and a saved position overrides both.
    Any events that are parked (set aside after a failure) in the checkpoint come first. An event
    counts as handled when you ask for the next, so the one in hand at a ``break`` or an exception
    comes again in the next run.

    ``on_backfilled(generation)`` is as for ``TablePoller.subscribe``. It is called on your thread
    between two events, and whatever it raises leaves the loop. ``config``, ``clock`` and
    ``settings`` are as for ``TablePoller``.

    An error that needs fixing, such as a missing table, raises ``SourceError`` from the loop.
    Others are logged and tried again. To retry both kinds, pass ``stop_on_permanent_error=False``
    as a keyword: its value in ``config`` or the environment is ignored here.
    """
    scopes.refuse_others("follow_table()", settings, *scopes.WHOLE_TABLE, scopes.WATCHING)
    config = resolve(config, {"stop_on_permanent_error": True} | settings)
    wanted = type_filter(event_types, config)
    foreground = Foreground(timeout=timeout, until=until)
    if on_backfilled is not None:
        check_callback(on_backfilled)
        check_on_backfilled(config, is_filtered=event_types is not None)
    source = TableSource(
        config,
        since,
        backfill,
        has_on_backfilled=on_backfilled is not None,
        has_type_filter=lambda: wanted is not None,
    )
    run = Run(source, config, store_for(checkpoint, config), clock)
    return Follower(Iteration(run, foreground, wanted, on_backfilled))
