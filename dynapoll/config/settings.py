"""Defines ``Config``, which lists every setting with its default, its parser and a line of help.

To add a setting, add a field here and a row in ``docs/settings.md``. The environment variable and
the key in the config file follow from the field's name.
"""

import difflib
from typing import Any

import attrs

from dynapoll._util.text import quoted, without_password
from dynapoll.config import values
from dynapoll.errors import ConfigError

_UNITS = "seconds", "milliseconds", "microseconds", "nanoseconds"
_key_format = values.one_of(*_UNITS, "iso", "ulid", "uuid7", "opaque")
_on_gap = values.one_of("stop", "skip", "backfill")
_on_failure = values.one_of("skip", "stop", "park")
_wait_or_off = values.or_off(values.positive_seconds)


def _setting(default: object, parse: values.Parser, about: str, **options: Any) -> Any:
    """Returns a field of ``Config``. One whose default is ``None`` may also be set to that."""
    return attrs.field(default=default, metadata={"parse": parse, "about": about}, **options)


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

    table_name: str = _setting("workflow-events", values.table, "Table of workflow events.")
    region: str | None = _setting(None, values.region, "AWS region.")
    profile: str | None = _setting(None, values.text, "AWS profile.")
    endpoint_url: str | None = _setting(
        None, values.url, "DynamoDB endpoint.", repr=lambda url: without_password(repr(url))
    )
    session: Any = _setting(None, values.session, "A boto3 Session.")  # noqa: RUF009
    max_pool_connections: int = _setting(128, values.count, "Connections kept open.")
    partition_key: str = _setting("workflow_id", values.text, "Name of the partition key.")
    sort_key: str = _setting("timestamp", values.text, "Name of the sort key.")
    sort_key_prefix: str | None = _setting(
        None, values.exact_text, "Start of every event's sort key."
    )
    sort_key_format: str | None = _setting(None, _key_format, "How sort keys tell the time.")
    type_attribute: str = _setting("event_type", values.text, "Attribute with the event's type.")
    complete_types: tuple[str, ...] = _setting(
        ("workflow_complete",), values.names, "Types that end a workflow well."
    )
    error_types: tuple[str, ...] = _setting(
        ("workflow_error",), values.names, "Types that end it in failure."
    )
    interval: float = _setting(0.5, values.positive_seconds, "Wait between polls.")
    max_interval: float | None = _setting(None, _wait_or_off, "Longest wait while quiet.")
    max_backoff: float = _setting(30.0, values.positive_seconds, "Longest wait after a failure.")
    jitter: float = _setting(0.0, values.share, "Share by which a wait may be shortened.")
    recheck_after: tuple[float, ...] = _setting(
        (2.0, 60.0), values.delays, "When to look again for late events."
    )
    sweep_every: float | None = _setting(300.0, _wait_or_off, "How often to compare all keys.")
    remembered: int = _setting(100_000, values.count, "How many keys to remember.")
    linger: float = _setting(0.0, values.seconds, "Wait before the closing sweep.")
    idle_timeout: float | None = _setting(None, _wait_or_off, "End after this long with no event.")
    lease: float = _setting(
        10.0, values.lease, "How long a shared checkpoint's silent holder keeps it."
    )
    # None delivers every kind, as "all" does, but doesn't count as asking for removals.
    actions: tuple[str, ...] | None = _setting(
        None, values.actions, "Writes to deliver: insert, modify, remove, expire or all."
    )
    on_gap: str = _setting("stop", _on_gap, "If writes are gone unread: stop, skip or backfill.")
    stream_delay: float | None = _setting(
        None, values.seconds, "How long a write may take to reach the stream."
    )
    scan_rate: float | None = _setting(
        None, values.rate, "Most read units a second for a scan. Default: half the table's."
    )
    retries: int | str = _setting(
        0, values.retries, "More tries for a handler that raises, or 'forever'."
    )
    on_failure: str | None = _setting(
        None, _on_failure, "After a handler's last try: skip, stop or park."
    )
    workers: int = _setting(1, values.workers, "Threads that handle a table's events.")
    stuck_after: float = _setting(
        300.0, values.positive_seconds, "How long one event may take before it is stuck."
    )
    stop_on_permanent_error: bool = _setting(
        False, values.flag, "Stop on an error that needs fixing."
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
    if value is None and SETTINGS[name].default is None:
        return None
    try:
        return SETTINGS[name].metadata["parse"](value)
    except ValueError as error:
        problem = f"must be {error}, not {values.shown(value)}"
        raise ConfigError(f"{name} in {origin} {problem}.") from None


def unknown_setting(name: str, origin: str, meant: str | None = None) -> ConfigError:
    close = [meant] if meant else difflib.get_close_matches(name.lower(), SETTINGS, n=1)
    cure = f"Did you mean {close[0]!r}?" if close else f"The settings are {', '.join(SETTINGS)}."
    return ConfigError(f"Unknown setting {quoted(name)} in {origin}. {cure}")
