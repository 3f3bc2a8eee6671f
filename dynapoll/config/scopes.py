"""Groups the settings by what they act on, so that a call can refuse a keyword it would ignore.

Only keywords are checked. A ``Config``, the environment and the file serve a whole program, so they
rightly hold settings for other calls.
"""

from collections.abc import Iterable

import attrs

from dynapoll.errors import ConfigError


@attrs.frozen
class Scope:
    """The names of some settings, and the words that complete "It is for …"."""

    names: str
    purpose: str


CONNECTION = Scope(
    "table_name region profile endpoint_url session max_pool_connections", "requests to DynamoDB"
)
KEYS = Scope("partition_key sort_key", "a table's items")
TYPES = Scope("type_attribute complete_types error_types", "a table's items")
KEY_FORMAT = Scope("sort_key_prefix sort_key_format", "the sort keys of a workflow")
PACE = Scope(
    "interval max_interval max_backoff jitter idle_timeout stop_on_permanent_error", "polling"
)
WATCHING = Scope("lease stuck_after", "a poller, a loop or a command")
LOOK_BACK = Scope("recheck_after sweep_every remembered linger", "following one workflow")
ACTIONS = Scope("actions", "following a whole table")
STREAM = Scope("on_gap stream_delay", "reading a whole table's stream")
SCANS = Scope("scan_rate", "a backfill, or a list of workflows")
HANDLERS = Scope("retries on_failure", "a poller's callbacks, or a Django command")
WORKERS = Scope("workers", "a TablePoller's callbacks, or a TableCommand")

LAYOUT = CONNECTION, KEYS, TYPES, KEY_FORMAT
ONE_WORKFLOW = *LAYOUT, PACE, LOOK_BACK
WHOLE_TABLE = CONNECTION, KEYS, TYPES, PACE, ACTIONS, STREAM, SCANS
_ALL = *ONE_WORKFLOW, WATCHING, ACTIONS, STREAM, SCANS, HANDLERS, WORKERS


def refuse_others(call: str, keywords: Iterable[str], *scopes: Scope) -> None:
    """Raises ``ConfigError`` if a keyword given to ``call`` is a setting outside ``scopes``."""
    for name in keywords:
        for scope in _ALL:
            if name in scope.names.split() and scope not in scopes:
                raise ConfigError(
                    f"{name} has no effect in {call}, so leave it out. It is for {scope.purpose}."
                )
