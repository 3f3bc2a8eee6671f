"""What each part of dynapoll needs of the settings, as small records made from a ``Config``."""

from typing import Any, Self

import attrs

from dynapoll.config.settings import Config


class _Part:
    """A record whose fields are settings, by name."""

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(**{field.name: getattr(config, field.name) for field in attrs.fields(cls)})  # type: ignore[misc]


@attrs.frozen
class Pace(_Part):
    """For the engine: how long a run waits, and what ends it."""

    interval: float
    max_interval: float | None
    max_backoff: float
    jitter: float
    idle_timeout: float | None
    stop_on_receiver_error: bool
    stop_on_permanent_error: bool


@attrs.frozen
class LookBack(_Part):
    """For a workflow's cursor: how hard it looks for late events."""

    recheck_after: tuple[float, ...]
    sweep_every: float | None
    remembered: int
    linger: float


@attrs.frozen
class Connection(_Part):
    """Where DynamoDB is, and as whom to call it."""

    region: str | None
    profile: str | None
    endpoint_url: str | None
    session: Any
    max_pool_connections: int
