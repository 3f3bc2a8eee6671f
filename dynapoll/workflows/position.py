"""The record of which events of a workflow have been delivered.

The highest key delivered wouldn't be enough, because an event can be stored late, below that key.
So the position lists the individual keys, down to the floor.
"""

from bisect import bisect_left, bisect_right
from typing import Any

import attrs

from dynapoll.events import DynamoDbEvent
from dynapoll.run.source import StopReason
from dynapoll.workflows.rechecks import KeyRange


@attrs.define
class WorkflowPosition:
    """Everything that a later run needs to carry on without losing or repeating an event.

    ``seen`` is always sorted, has no duplicates, and lies wholly above ``floor``. All the keys are
    of one kind: numbers, text or bytes. Only the cursor that has the position changes it.
    """

    floor: Any = None
    # The keys above the floor that need no delivering, or are in ``held``.
    seen: list[Any] = attrs.Factory(list)
    held: dict[Any, DynamoDbEvent] = attrs.Factory(dict)
    # COMPLETED or FAILED, once the terminal event at the key ``decided_by`` has been delivered.
    outcome: StopReason | None = None
    decided_by: Any = None
    # How many late keys have been strays, which ``disorder.py`` defines.
    strays: int = 0
    # The keys that were still due to be read again for late events. The next run does that.
    awaiting_recheck: KeyRange | None = None

    @property
    def highest(self) -> Any:
        """The highest key seen, or else the floor. The next poll reads above this key."""
        return self.seen[-1] if self.seen else self.floor

    def knows(self, key: Any) -> bool:
        if self.floor is not None and key <= self.floor:
            return True
        index = bisect_left(self.seen, key)
        return index < len(self.seen) and self.seen[index] == key

    def raise_floor(self, key: Any) -> None:
        if self.floor is None or key > self.floor:
            self.floor = key
            del self.seen[: bisect_right(self.seen, key)]
