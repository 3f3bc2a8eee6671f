"""Following a whole table, with callbacks or as a loop."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

from dynapoll._text import quoted
from dynapoll.checkpoints.targets import CheckpointTarget, checkpoint_for
from dynapoll.config import Config
from dynapoll.config.loader import resolve
from dynapoll.config.parts import Pace
from dynapoll.errors import DynapollError, InputError
from dynapoll.events import DynamoDbEvent, Key
from dynapoll.polling.clock import Clock
from dynapoll.polling.follower import Follower, LoopOptions
from dynapoll.polling.poller import Poller, Subscription
from dynapoll.polling.source import StopReason
from dynapoll.streams.position import Since
from dynapoll.streams.source import TableSource


class TablePoller(Poller[DynamoDbEvent]):
    """Delivers each write to a table, from its DynamoDB stream."""

    def __init__(
        self, config: Config | None = None, clock: Clock | None = None, **settings: Any
    ) -> None:
        super().__init__(clock)
        self._config = resolve(config, settings)

    def subscribe(
        self,
        callback: Callable[[DynamoDbEvent], object],
        on_error: Callable[[DynapollError], object] | None = None,
        *,
        on_stop: Callable[[StopReason], object] | None = None,
        event_types: str | Iterable[str] | None = None,
        workflow_id: Key | None = None,
    ) -> Subscription:
        """As for any poller or, with ``workflow_id``, for the items with that partition key.

        While there is any subscriber, an event that none of them wants counts as delivered.
        """
        if workflow_id is not None and (
            type(workflow_id) is bool
            or not isinstance(workflow_id, str | bytes | int | Decimal)
            or workflow_id in {"", b""}
        ):
            raise InputError(
                "workflow_id must be a partition key (text, a number or bytes), "
                f"not {quoted(workflow_id)}."
            )
        return self._subscribe(callback, on_error, on_stop, event_types, workflow_id)

    def start_polling(
        self,
        since: Since = None,
        checkpoint: CheckpointTarget | None = None,
        backfill: bool = False,
    ) -> None:
        """Deliver each write made from now on, until stopped. Returns at once.

        ``since`` is a time, an age such as ``"5m"``, or ``"oldest"``. ``backfill`` delivers every
        stored item first. A checkpoint that has been saved wins over both. While polling, this
        does nothing, and after a stop it carries on without repeats.
        """
        with self._starting() as start:
            config = self._config
            source = TableSource(config, since, backfill)
            kept = checkpoint_for(checkpoint, source, config)
            self._launch(start, config.table_name, source, Pace.of(config), kept)


def follow_table(
    timeout: float | None = None,
    until: Callable[[], object] | None = None,
    since: Since = None,
    checkpoint: CheckpointTarget | None = None,
    backfill: bool = False,
    *,
    config: Config | None = None,
    clock: Clock | None = None,
    **settings: Any,
) -> Follower[DynamoDbEvent]:
    """Iterate over the writes to a table, on your own thread, from the moment of this call.

    ``timeout`` and ``until`` are as for ``follow``, and the rest as for ``TablePoller``.
    """
    options = LoopOptions(timeout=timeout, until=until)
    config = resolve(config, {"stop_on_permanent_error": True} | settings)
    source = TableSource(config, since, backfill)
    kept = checkpoint_for(checkpoint, source, config)
    return Follower(config.table_name, source, Pace.of(config), kept, options, clock)
