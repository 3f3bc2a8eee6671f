"""Decides which events the argument ``event_types`` lets through, wherever it is given."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from dynapoll._util.text import quoted
from dynapoll.config import Config
from dynapoll.errors import ConfigError, InputError, name_of
from dynapoll.events import DynamoDbEvent, is_removal


@attrs.frozen
class TypeFilter:
    """The wanted types. ``config`` is the table's settings, and is ``None`` for other sources."""

    types: frozenset[str]
    config: Config | None

    def matches(self, event: Any) -> bool:
        """Returns whether a workflow's or table's event, or a feed's change, is wanted.

        A removal has no type. It matches only if the user's own ``actions`` asked for removals, and
        then by the type that the item had, or always if the stream doesn't say. Raises
        ``ConfigError`` for any other write whose type the stream left out, so that it isn't lost.
        """
        if event.event_type is not None or self.config is None:
            return event.event_type in self.types
        if not event.keys_only:
            return False
        if not is_removal(event):
            raise ConfigError(
                f"The stream has no new image for {name_of(event)}, so event_types (--type) can't "
                "tell its type. Leave that out, or use a stream of NEW_AND_OLD_IMAGES."
            )
        if self.config.actions is None:
            return False
        if event.previous is None:
            return True
        kind = event.previous.get(self.config.type_attribute)
        return isinstance(kind, str) and kind in self.types


def type_filter(
    event_types: str | Iterable[str] | None, config: Config | None = None
) -> TypeFilter | None:
    """Returns the filter for ``event_types``, or ``None`` if that is ``None``, which means all.

    In text, commas separate types. The members of a list are taken exactly, commas and all.
    """
    if event_types is None:
        return None
    if isinstance(event_types, str):
        types = [kind for part in event_types.split(",") if (kind := part.strip())]
    else:
        types = list(event_types) if isinstance(event_types, Iterable) else []
    if not types or not all(isinstance(kind, str) and kind for kind in types):
        raise InputError(
            "event_types (--type) must name one type or more, as in 'paid,shipped', not "
            f"{quoted(event_types)}. Leave it out to get every type."
        )
    return TypeFilter(frozenset(types), config)


def removal_hint(config: Config, events: Sequence[object]) -> str:
    """Returns what to add to a handler's failure on a removal that it may not expect, or ""."""
    if config.actions is None and any(
        isinstance(e, DynamoDbEvent) and is_removal(e) for e in events
    ):
        return (
            f" That {'was' if len(events) == 1 else 'had'} a removal, whose data is only the "
            "item's keys. Check event.action, or ask for inserts and changes only, with "
            "actions='insert,modify' (--actions insert,modify)."
        )
    return ""
