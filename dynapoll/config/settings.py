"""Defines ``Config``, which lists every setting with its default, its parser and a line of help.

To add a setting, add a field here and a row in ``docs/settings.md``. The environment variable and
the key in the config file follow from the field's name. ``values.py`` has the parsers, and
``loader.py`` finds the values.
"""

from __future__ import annotations

import difflib
from typing import Any

import attrs

from dynapoll._util.text import quoted, without_password
from dynapoll.config import values
from dynapoll.errors import ConfigError


def _takes(parse: values.Parser, about: str) -> dict[str, object]:
    """Returns a field's metadata: the parser of its value, and a line that describes it."""
    return {"parse": parse, "about": about}


@attrs.frozen(kw_only=True)
class Config:
    """A complete and checked set of settings, which can't be changed once it is made.

    ``Config(table_name="orders")`` starts from the defaults alone. Usually you want ``load_config``
    instead, which also reads ``configure``, Django's settings, the environment and the config file.
    Pass the result to any function that takes ``config=``.

    Values may be given as text, such as ``interval="500ms"``, and are stored parsed, with lengths
    of time in seconds. A wrong value raises ``ConfigError``. ``docs/settings.md`` explains each
    setting.
    """

    table_name: str = attrs.field(
        default="workflow-events", metadata=_takes(values.table, "Table of workflow events.")
    )
    region: str | None = attrs.field(
        default=None, metadata=_takes(values.optional(values.region), "AWS region.")
    )
    profile: str | None = attrs.field(
        default=None, metadata=_takes(values.optional(values.text), "AWS profile.")
    )
    endpoint_url: str | None = attrs.field(
        default=None,
        repr=lambda url: without_password(repr(url)),
        metadata=_takes(values.optional(values.url), "DynamoDB endpoint."),
    )
    session: Any = attrs.field(
        default=None, metadata=_takes(values.optional(values.session), "A boto3 Session.")
    )
    max_pool_connections: int = attrs.field(
        default=128, metadata=_takes(values.count, "Connections kept open.")
    )
    partition_key: str = attrs.field(
        default="workflow_id", metadata=_takes(values.text, "Name of the partition key.")
    )
    sort_key: str = attrs.field(
        default="timestamp", metadata=_takes(values.text, "Name of the sort key.")
    )
    sort_key_prefix: str | None = attrs.field(
        default=None,
        metadata=_takes(values.optional(values.exact_text), "Start of every event's sort key."),
    )
    sort_key_format: str | None = attrs.field(
        default=None,
        metadata=_takes(values.optional(values.key_format), "How sort keys tell the time."),
    )
    type_attribute: str = attrs.field(
        default="event_type", metadata=_takes(values.text, "Attribute with the event's type.")
    )
    complete_types: tuple[str, ...] = attrs.field(
        default=("workflow_complete",),
        metadata=_takes(values.names, "Types that end a workflow well."),
    )
    error_types: tuple[str, ...] = attrs.field(
        default=("workflow_error",), metadata=_takes(values.names, "Types that end it in failure.")
    )
    interval: float = attrs.field(
        default=0.5, metadata=_takes(values.positive_seconds, "Wait between polls.")
    )
    max_interval: float | None = attrs.field(
        default=None,
        metadata=_takes(values.or_off(values.positive_seconds), "Longest wait while quiet."),
    )
    max_backoff: float = attrs.field(
        default=30.0, metadata=_takes(values.positive_seconds, "Longest wait after a failure.")
    )
    jitter: float = attrs.field(
        default=0.0, metadata=_takes(values.share, "Share by which a wait may be shortened.")
    )
    recheck_after: tuple[float, ...] = attrs.field(
        default=(2.0, 60.0), metadata=_takes(values.delays, "When to look again for late events.")
    )
    sweep_every: float | None = attrs.field(
        default=300.0,
        metadata=_takes(values.or_off(values.positive_seconds), "How often to compare all keys."),
    )
    remembered: int = attrs.field(
        default=100_000, metadata=_takes(values.count, "How many keys to remember.")
    )
    linger: float = attrs.field(
        default=0.0, metadata=_takes(values.seconds, "Wait before the closing sweep.")
    )
    idle_timeout: float | None = attrs.field(
        default=None,
        metadata=_takes(
            values.or_off(values.positive_seconds), "End after this long with no event."
        ),
    )
    lease: float = attrs.field(
        default=10.0,
        metadata=_takes(values.lease, "How long a shared checkpoint's silent holder keeps it."),
    )
    # None delivers every kind, as "all" does, but doesn't count as asking for removals.
    actions: tuple[str, ...] | None = attrs.field(
        default=None,
        metadata=_takes(
            values.optional(values.actions),
            "Writes to deliver: insert, modify, remove, expire or all.",
        ),
    )
    on_gap: str = attrs.field(
        default="stop",
        metadata=_takes(values.on_gap, "If writes are gone unread: stop, skip or backfill."),
    )
    stream_delay: float | None = attrs.field(
        default=None,
        metadata=_takes(
            values.optional(values.seconds), "How long a write may take to reach the stream."
        ),
    )
    retries: int | str = attrs.field(
        default=0,
        metadata=_takes(values.retries, "More tries for a handler that raises, or 'forever'."),
    )
    on_failure: str | None = attrs.field(
        default=None,
        metadata=_takes(
            values.optional(values.on_failure), "After a handler's last try: skip, stop or park."
        ),
    )
    workers: int = attrs.field(
        default=1, metadata=_takes(values.workers, "Threads that handle a table's events.")
    )
    stuck_after: float = attrs.field(
        default=300.0,
        metadata=_takes(values.positive_seconds, "How long one event may take before it is stuck."),
    )
    stop_on_permanent_error: bool = attrs.field(
        default=False, metadata=_takes(values.flag, "Stop on an error that needs fixing.")
    )

    def __attrs_post_init__(self) -> None:
        for name in SETTINGS:
            object.__setattr__(self, name, parse(name, getattr(self, name), "the arguments"))
        if self.max_interval is not None and self.max_interval < self.interval:
            raise ConfigError(
                f"max_interval ({self.max_interval:g} s) is below interval ({self.interval:g} s). "
                "Raise it, or leave it out."
            )
        if len({self.partition_key, self.sort_key, self.type_attribute}) < 3:
            raise ConfigError("partition_key, sort_key and type_attribute must all differ.")
        if both := set(self.complete_types) & set(self.error_types):
            raise ConfigError(
                f"{quoted(min(both))} is in both complete_types and error_types. Keep it in one."
            )


SETTINGS = attrs.fields_dict(Config)


def parse(name: str, value: object, origin: str) -> Any:
    """Returns a setting's parsed value, or raises a ``ConfigError`` that names ``origin``."""
    if name not in SETTINGS:
        raise unknown_setting(name, origin)
    try:
        return SETTINGS[name].metadata["parse"](value)
    except ValueError as error:
        problem = f"must be {error}, not {values.shown(value)}"
        raise ConfigError(f"{name} in {origin} {problem}.") from None


def unknown_setting(name: str, origin: str, meant: str | None = None) -> ConfigError:
    """Returns the error for an unknown name. It suggests ``meant``, or else a similar setting."""
    close = [meant] if meant else difflib.get_close_matches(name.lower(), SETTINGS, n=1)
    cure = f"Did you mean {close[0]!r}?" if close else f"The settings are {', '.join(SETTINGS)}."
    return ConfigError(f"Unknown setting {quoted(name)} in {origin}. {cure}")
