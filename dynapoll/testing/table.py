"""``EmbeddedTable``, the value of the ``dynapoll_table`` fixture, and the making of its table."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from dynapoll._util.text import quoted
from dynapoll.config import Config
from dynapoll.dynamodb.codec import encode_item
from dynapoll.dynamodb.embedded import REGION, EmbeddedDynamoDB
from dynapoll.dynamodb.retry import call_with_retries
from dynapoll.dynamodb.table import STREAM, ensure_table
from dynapoll.dynamodb.target import events_table
from dynapoll.errors import ConfigError

# The settings that describe a table's name, its keys and the attribute with an event's type.
LAYOUT = (
    *("table_name", "partition_key", "sort_key"),
    *("sort_key_prefix", "sort_key_format", "type_attribute"),
)
_KEY_TYPES = {"text": "S", "number": "N", "binary": "B"}
_TEXT_FORMATS = {"iso", "ulid", "uuid7"}


class EmbeddedTable:
    """A test's table on embedded DynamoDB, with ways to store items and to cause failures.

    Get one from the pytest fixture ``dynapoll_table``, which also sets dynapoll to use it. The
    table starts empty, and has a stream. ``name`` is the table's name and ``endpoint_url`` is the
    server's address.
    """

    def __init__(self, server: EmbeddedDynamoDB, config: Config) -> None:
        self.name = config.table_name
        self.endpoint_url = server.endpoint_url
        self._server = server
        self._table = events_table(config)
        self._config = config

    @property
    def env(self) -> dict[str, str]:
        """Returns the environment variables that point a child process at this table.

        They work for plain boto3 as well as for dynapoll. The fixture sets them all, so you need
        them only for a child that doesn't inherit the test's environment.
        """
        return variables_for(self._server) | as_variables(self._config, LAYOUT)

    def put(self, *items: Mapping[str, Any]) -> None:
        """Stores items exactly as given, so you choose their keys and the order of the writes.

        Unlike ``emit``, this overwrites an item that has the same keys.
        """
        for item in items:
            call_with_retries(self._table, "put_item", Item=encode_item(item))

    def fail_next(self, count: int = 1, code: str = "InternalServerError") -> None:
        """Makes the next ``count`` reads fail with the DynamoDB error ``code``.

        Queries, scans and reads of the stream all draw on the one count. Writes go on working.
        """
        if not isinstance(count, int) or count < 0:
            raise ValueError(f"count must be a whole number, 0 or more, not {count!r}.")
        self._server.fail_next(count, code)

    def cause_gap(self) -> None:
        """Replaces the table's stream with an empty one, as if its records had expired unread.

        Every table poller that has already started gets a ``SourceError`` with the code ``Gap``,
        whether it is still running or resumes from a checkpoint. The items stay, and later writes
        reach the new stream as usual.
        """
        self._server.replace_stream(self.name)


def variables_for(server: EmbeddedDynamoDB) -> dict[str, str]:
    """Returns the server's variables, and some that keep a machine's own from undoing them."""
    return server.variables | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_REGION": REGION,  # The server keeps each region's tables apart.
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
    }


def as_variables(config: Config, names: Iterable[str]) -> dict[str, str]:
    """Returns a ``DYNAPOLL_`` environment variable for each named setting that has a value."""
    return {f"DYNAPOLL_{name.upper()}": value for name in names if (value := getattr(config, name))}


def make_table(
    config: Config,
    has_sort_key: bool,
    partition_key_type: str = "text",
    sort_key_type: str | None = None,
) -> None:
    """Makes the events table. Unless told, the sort key is text only if the settings need it."""
    needs_text = config.sort_key_prefix is not None or config.sort_key_format in _TEXT_FORMATS
    if sort_key_type is None:
        sort_key_type = "text" if needs_text or config.sort_key_format == "opaque" else "number"
    types = {}
    for key, kind in (config.partition_key, partition_key_type), (config.sort_key, sort_key_type):
        if str(kind) not in _KEY_TYPES:
            raise ConfigError(
                f"A key's type is one of {', '.join(_KEY_TYPES)}, not {quoted(kind)}."
            )
        types[key] = _KEY_TYPES[kind]
    if needs_text and sort_key_type != "text":
        raise ConfigError("This sort_key_prefix or sort_key_format needs sort_key_type='text'.")
    table = events_table(config)
    if not has_sort_key:
        table = attrs.evolve(table, sort_key=None)
        del types[config.sort_key]
    ensure_table(table, types, expire_by="ttl", StreamSpecification=STREAM)
