"""Tells when a workflow's sort keys don't grow with time, so that the floor must not rise.

Raising the floor assumes that new events land far above it. There are two signs that they won't:
the keys are plainly random, or several have been strays. A *stray* is a late key that lands deep
among the remembered ones, where no slow writer or wrong clock would explain it.
"""

import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from dynapoll.config import Config
from dynapoll.errors import SourceError
from dynapoll.events.keys import KeyFormat, recognise
from dynapoll.workflows.position import WorkflowPosition

# One or two strays may be repairs that someone made by hand.
_ENOUGH_STRAYS = 3
# A stray lands under a quarter of ``remembered``, and under at least this many keys.
_LEAST_DEPTH = 10
# Random numbers can pass for epoch times, but are then spread over more than these ten years.
_LONGEST_SPAN = 10 * 365 * 86_400 * 10**6
_UUID4 = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-", re.IGNORECASE).search
_HEX = re.compile(r"[0-9a-f]{32}", re.IGNORECASE).search


def count_strays(late_keys: Sequence[Any], seen: Sequence[Any], config: Config) -> int:
    """Returns how many of these keys, which aren't yet in ``seen``, are strays."""
    depth = max(config.remembered // 4, _LEAST_DEPTH)
    if len(seen) < depth:
        return 0
    deep = late_keys[: bisect_right(late_keys, seen[-depth])]
    format = _time_format(seen, config)
    return sum(format is None or format.time_of(key) is None for key in deep)


def refusal(position: WorkflowPosition, config: Config) -> SourceError | None:
    """Returns the error to end the run with if the keys don't grow, and otherwise ``None``."""
    seen = position.seen
    if position.strays < _ENOUGH_STRAYS and (_time_format(seen, config) or not _are_random(seen)):
        return None
    message = (
        "This workflow's sort keys don't grow with time, and it has more events than the "
        f"{config.remembered:,} that are remembered, so going on would miss some. Set remembered "
        "(--remembered) above the most events that it will have, or follow the table with "
        "follow_table() or 'dynapoll tail KEY --all'."
    )
    if position.floor is not None:
        message += (
            " Its lowest keys are already left out, so events may have been missed. To get those, "
            "start from its first event, with a new checkpoint if you use one."
        )
    return SourceError(message, code="UnorderedKeys", permanent=True)


def _middle_half(seen: Sequence[Any]) -> tuple[Any, Any]:
    """Returns two typical keys. Those at the very ends may be odd ones, such as ``META``."""
    return seen[len(seen) // 4], seen[len(seen) * 3 // 4]


def _time_format(seen: Sequence[Any], config: Config) -> KeyFormat | None:
    low, high = _middle_half(seen)
    format = recognise(high, config.sort_key_prefix, config.sort_key_format)
    start, end = format.time_of(low), format.time_of(high)
    return None if start is None or end is None or end - start > _LONGEST_SPAN else format


def _are_random(seen: Sequence[Any]) -> bool:
    """Returns True if the keys are sorted by a random id, and not by a counter before it."""
    low, high = _middle_half(seen)
    if not isinstance(low, str) or not (found := _UUID4(low) or _HEX(low)):
        return False
    label = low[: found.start()]
    if not high.startswith(label):
        return not any(map(str.isdigit, label))
    # Plain hex may begin with a time or a padded counter. Its first digits then stay the same.
    return "-" in found[0] or not high.startswith(label + found[0][:2])
