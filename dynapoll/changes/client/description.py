"""Describes a feed's checkpoint for a person: how far it has read, and what it holds.

``KIND`` is also how ``checkpoints/kinds.py`` recognises a checkpoint as a feed's.
"""

from collections.abc import Iterator
from typing import Any

from dynapoll.run.source import Kind


def _describe(state: dict[str, Any]) -> Iterator[tuple[str, object]]:
    yield "read through", state["cursor"]
    yield "tasks", f"{len(state['tasks']):,}"
    yield "undelivered", f"{len(state['pending']):,}"


KIND = Kind("a changes feed", "feed", "feed", _describe)
