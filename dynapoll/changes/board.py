"""Works out what a change does to a task's fields, and whether a task matches a filter.

The log and the client both use ``merge``, so they can't disagree about what a change means.
"""

from collections.abc import Mapping
from typing import Any

import attrs

from dynapoll.changes import model

OFF_THE_BOARD = {model.ARCHIVED, model.DELETED}


def merge(fields: Mapping[str, Any], kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a task's fields after a change of type ``kind``, without altering ``fields``.

    A comment changes no field, and neither does a type of change that dynapoll doesn't know.
    """
    if kind == model.ASSIGNED:
        agents = fields.get("assignedAgents")
        agents = agents if isinstance(agents, list) else []
        if (agent := data.get("agent")) is None or agent in agents:
            return dict(fields)
        return {**fields, "assignedAgents": [*agents, agent]}
    if kind == model.COMMENTED or kind not in model.TYPES:
        return dict(fields)
    return dict(data) if kind == model.CREATED else {**fields, **data}


@attrs.frozen
class Place:
    """A task's status and project, which are all that filters and permissions look at."""

    status: str | None
    project: str | None

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Place":
        return cls(fields.get("status"), fields.get("project"))


@attrs.frozen
class Filter:
    """The status and project that a watcher asks for. ``None`` matches any value."""

    status: str | None = None
    project: str | None = None

    def matches(self, place: Place) -> bool:
        return self.status in (None, place.status) and self.project in (None, place.project)
