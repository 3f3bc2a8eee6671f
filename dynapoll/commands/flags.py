"""Describes the commands' flags once, for both click and argparse, and reads their values.

The ``dynapoll`` command uses click, and the Django commands use argparse. Both build their options
from the lists here, and pass the parsed values back as ``options``, a mapping by flag name. A flag
that is a setting takes its help from that setting.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from dynapoll._util.text import quoted
from dynapoll.commands.following import FollowRequest
from dynapoll.commands.where import Condition, Partition
from dynapoll.config import load_config, values
from dynapoll.config.settings import SETTINGS, parse
from dynapoll.errors import ConfigError, InputError

_SHORT = {"table_name": "--table", "last": "-n"}


@attrs.frozen
class Flag:
    """One option of a command.

    ``name`` is its key in ``options``. ``metavar`` names its value in the help, and a flag without
    one is a switch. ``repeats`` lets it be given more than once.
    """

    name: str
    help: str
    metavar: str | None = None
    repeats: bool = False

    @property
    def spellings(self) -> list[str]:
        """Returns the ways to type the flag, such as ``["-n", "--last"]``, with the usual first."""
        own = "--" + self.name.replace("_", "-")
        return [_SHORT[self.name], own] if self.name in _SHORT else [own]


def _settings(names: Iterable[str]) -> list[Flag]:
    return [
        Flag(name, SETTINGS[name].metadata["about"], "VALUE", name == "table_name")
        for name in names
    ]


CONNECTION = _settings(["region", "profile", "endpoint_url"])
_TABLE_AND_KEYS = [
    *_settings(["table_name"]),
    *CONNECTION,
    *_settings(["partition_key", "sort_key", "sort_key_prefix", "type_attribute"]),
]
_KEY_FORMAT = _settings(["sort_key_format"])
TABLE = [*_TABLE_AND_KEYS, *_KEY_FORMAT]
SCAN_RATE = _settings(["scan_rate"])
TYPES = _settings(["complete_types", "error_types"])
PACE = _settings(["interval", "max_interval", "max_backoff", "jitter"])
ENDING = [
    Flag("timeout", "Give up after this long, with status 124.", "SECONDS"),
    Flag("idle_timeout", "End after this long with nothing new.", "SECONDS"),
    Flag("no_follow", "End once what has been written so far has been read."),
    Flag("checkpoint", "Keep the position in a file, or in dynamodb://TABLE/NAME.", "TARGET"),
]
_LOOK_BACK = _settings(["recheck_after", "sweep_every", "remembered", "linger"])
_FOLLOWING = [
    *ENDING,
    *_TABLE_AND_KEYS,
    *PACE,
    *TYPES,
    *_settings(["max_pool_connections"]),
]
_WORKFLOW_ONLY = [*_settings(["sort_key_prefix"]), *_LOOK_BACK]
_TABLE_ONLY = [
    Flag("backfill", "Start with every stored item of the table."),
    *_settings(["actions", "on_gap", "stream_delay", "scan_rate"]),
]
LEASE = _settings(["lease"])
_METRICS = Flag(
    "metrics",
    "Serve /metrics and /healthz on this port. The default host is loopback.",
    "[HOST:]PORT",
)
_WATCHING = [*LEASE, *_settings(["stuck_after"]), _METRICS]
_FOR_HANDLERS = _settings(["retries", "on_failure"])
_SINCE_TIME = "'now', 'oldest', an age such as 5m, or an ISO 8601 time."
_SINCE_KEY = f"Start after this sort key or, where keys tell the time, from {_SINCE_TIME}"
_ENVELOPE = Flag(
    "envelope", "Print JSON that wraps each item with its action, and the item before."
)
_LAST = Flag("last", "Start with the workflow's last N events.", "N")
JSON = Flag("json", "Print one JSON object a line, even on a terminal.")

FOR_A_WORKFLOW = [
    Flag("since", _SINCE_KEY, "KEY"),
    *_FOLLOWING,
    *_KEY_FORMAT,
    *_LOOK_BACK,
    *_WATCHING,
    *_FOR_HANDLERS,
]
FOR_A_TABLE = [
    Flag("since", f"Start from {_SINCE_TIME}", "TIME"),
    *_TABLE_ONLY,
    *(flag for flag in _FOLLOWING if flag not in _WORKFLOW_ONLY),
    *_WATCHING,
    *_FOR_HANDLERS,
    *_settings(["workers"]),
]
FOR_TAIL = [
    JSON,
    Flag("type", "Print only events of this type. May be repeated.", "TYPE", True),
    Flag(
        "where",
        "Print only events with this value, such as input.sku=A1 or, with --all, "
        "previous.role=admin. May be repeated: all must hold.",
        "NAME=VALUE",
        True,
    ),
    Flag("require_events", "End with status 3 if there was no event to print."),
    Flag("since", f"{_SINCE_KEY} With --all, only a time.", "KEY|TIME"),
    _LAST,
    Flag(
        "all",
        "Follow the table's stream, or one partition key in it. The next six flags need this.",
    ),
    *_TABLE_ONLY,
    _ENVELOPE,
    *_FOLLOWING,
    *_KEY_FORMAT,
    *_LOOK_BACK,
    *_WATCHING,
]
FOR_MIRROR = [
    Flag(
        "into",
        "The SQL table's name, once for each --table. The default is made from the table's.",
        "[SCHEMA.]NAME",
        True,
    ),
    Flag(
        "exclude",
        "Keep this attribute or dotted path out of the copy. May be repeated.",
        "ATTRIBUTE",
        True,
    ),
    Flag("no_follow", "End once the copy has caught up."),
    Flag("resync", "Copy every item afresh, remove any other rows, and end."),
    Flag("verify", "Only compare the copy with the table, and list what differs."),
    Flag(
        "timeout",
        "Give up after this long. With --verify, the wait for a mirror to catch up (default 60).",
        "SECONDS",
    ),
    _METRICS,
    *_settings(["table_name"]),
    *CONNECTION,
    *_settings(["interval", "max_backoff", "stream_delay", "scan_rate"]),
]


def settings_from(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that were given as flags, parsed. A bad value is a ``ConfigError``."""
    if isinstance(tables := options.get("table_name"), list | tuple):
        if len(tables) > 1:
            raise ConfigError("--table is given more than once, which only 'mirror' allows.")
        options = {**options, "table_name": tables[0] if tables else None}
    return {
        name: parse(
            name,
            values.unquoted(value) if isinstance(value, str) else value,
            f"the flag {Flag(name, '').spellings[0]}",
        )
        for name, value in options.items()
        if name in SETTINGS and value is not None
    }


def timeout_from(options: Mapping[str, Any]) -> float | None:
    """Returns ``--timeout`` in seconds, or ``None``. A bad value is a ``ConfigError``."""
    try:
        return None if options["timeout"] is None else values.seconds(options["timeout"])
    except ValueError as error:
        raise ConfigError(f"--timeout must be {error}, not {quoted(options['timeout'])}.") from None


def tail_request_from(workflow_id: str | None, options: Mapping[str, Any]) -> FollowRequest:
    """Returns what ``tail`` was asked to follow: a workflow or, with ``--all``, the table.

    With ``--all``, ``workflow_id`` is a partition key to filter by. Raises ``InputError`` if there
    is nothing to follow, or if a flag belongs to the other kind of following.
    """
    if workflow_id is None and not options["all"]:
        raise InputError("Name a workflow to follow, or give --all for the whole table.")
    partition = None
    if options["all"]:
        if workflow_id is not None:
            partition, workflow_id = Partition.parse(workflow_id), None
        unfit, cure = [*_WORKFLOW_ONLY, _LAST], "is for one workflow. Leave it out with --all."
    else:
        unfit = [*_TABLE_ONLY, _ENVELOPE]
        cure = "is for the whole table. Leave it out, or add --all."
    for flag in unfit:
        if options[flag.name] is not None and options[flag.name] is not False:
            raise InputError(f"{flag.spellings[0]} {cure}")
    where = options["where"] or ()
    return attrs.evolve(
        request_from(workflow_id, options),
        last=_last_from(options["last"]),
        partition=partition,
        where=tuple(map(Condition.parse, [where] if isinstance(where, str) else where)),
        require_events=bool(options["require_events"]),
    )


def _last_from(given: object) -> int | None:
    if given is not None and not re.fullmatch(r"[0-9]{1,18}", str(given)):
        raise InputError(f"-n must be a whole number, 0 or more, not {quoted(given)}.")
    return None if given is None else int(str(given))


def request_from(workflow_id: str | None, options: Mapping[str, Any]) -> FollowRequest:
    """Returns the request for a workflow or, if ``workflow_id`` is ``None``, the whole table.

    It reads the flags that every following command has, and loads the other settings from their
    usual sources.
    """
    return FollowRequest(
        workflow_id=workflow_id,
        config=load_config(**settings_from(options)),
        since=None if options["since"] == "" else options["since"],
        backfill=bool(options.get("backfill")),
        timeout=timeout_from(options),
        until=(lambda: True) if options["no_follow"] else None,
        checkpoint=options["checkpoint"],
        metrics=options.get("metrics"),
    )
