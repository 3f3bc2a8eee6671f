"""The table that a request is for, and the advice to give if that table turns out to be wrong."""

import shlex

import attrs

from dynapoll._util.text import without_password
from dynapoll.config import Config
from dynapoll.config.parts import Connection


@attrs.frozen
class Table:
    """A DynamoDB table, and the sentences that end an error about it."""

    connection: Connection
    name: str
    partition_key: str
    sort_key: str | None
    if_missing: str
    if_wrong_keys: str


def command_for(connection: Connection, *words: str) -> str:
    """Return a command of dynapoll's or AWS's that uses this connection, to paste into a shell."""
    for setting in ("region", "profile", "endpoint_url"):
        if value := getattr(connection, setting):
            words += "--" + setting.replace("_", "-"), without_password(value)
    return shlex.join(words)


def events_table(config: Config) -> Table:
    connection = Connection.of(config)
    create = command_for(connection, "dynapoll", "init", "--table", config.table_name)
    return Table(
        connection,
        config.table_name,
        config.partition_key,
        config.sort_key,
        if_missing=f"Check table_name (--table) and region, or create it with '{create}'.",
        if_wrong_keys=(
            f"The settings are partition_key={config.partition_key!r}, "
            f"sort_key={config.sort_key!r} and sort_key_prefix={config.sort_key_prefix!r}. "
            "Set them to match the table; a prefix needs a text sort key. With "
            "dynamodb:DescribeTable, keys left at their defaults are found."
        ),
    )
