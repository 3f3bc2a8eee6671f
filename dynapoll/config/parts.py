"""Records of only the settings that one part of dynapoll needs, made as in ``Pace.of(config)``."""

import re
from typing import Any, Self

import attrs

from dynapoll.config.settings import Config


class _Part:
    @classmethod
    def of(cls, config: Config) -> Self:
        record: Any = cls  # Only the subclasses have fields.
        return cls(**{field.name: getattr(config, field.name) for field in attrs.fields(record)})


@attrs.frozen
class Pace(_Part):
    """How long a run waits between reads, and what makes it give up."""

    interval: float
    max_interval: float | None
    max_backoff: float
    jitter: float
    idle_timeout: float | None
    stuck_after: float
    stop_on_permanent_error: bool


@attrs.frozen
class Connection(_Part):
    """The settings that say where DynamoDB is, and which credentials to call it with."""

    region: str | None
    profile: str | None
    endpoint_url: str | None
    session: Any
    max_pool_connections: int

    @classmethod
    def of(cls, config: Config) -> Self:
        connection = super().of(config)
        # A table can be reached only in its own region, so its ARN overrides the setting.
        arn = re.match(r"arn:[^:]+:dynamodb:([a-z0-9-]+):", config.table_name)
        return attrs.evolve(connection, region=arn[1]) if arn else connection
