"""Says how a workflow ended. Pollers, the listing, the terminal and the viewer all go by this.

An *ending*, or *terminal event*, is an event whose type is in ``complete_types`` or
``error_types``. A workflow may be tried again under the same id, so the ending with the highest
sort key decides its *outcome*, whatever other events follow that.
"""

from typing import Any

from dynapoll.config import Config
from dynapoll.events import DynamoDbEvent

COMPLETED, FAILED = "completed", "failed"


def outcome_of(event: DynamoDbEvent, config: Config) -> str | None:
    """Returns ``COMPLETED`` or ``FAILED`` for an ending, and ``None`` for any other event."""
    if event.event_type in config.error_types:
        return FAILED
    return COMPLETED if event.event_type in config.complete_types else None


def decides(key: Any, deciding_key: Any) -> bool:
    """Returns True if an ending at ``key`` takes over from the one that has decided, if any."""
    return deciding_key is None or bool(key >= deciding_key)
