"""Works out the names and types of a table's keys.

dynapoll first assumes that the settings ``partition_key`` and ``sort_key`` are right, so a user
whose settings fit needs no permission to describe the table. Only if a request fails because the
keys are wrong does it call ``DescribeTable``, and try again with the table's own keys. A name that
the user has changed from its default is never overridden.
"""

from collections.abc import Callable
from typing import Self, TypeVar

import attrs

from dynapoll._util.text import quoted
from dynapoll.config import Config
from dynapoll.config.settings import SETTINGS
from dynapoll.dynamodb import failures
from dynapoll.dynamodb.table import describe, key_names
from dynapoll.dynamodb.target import Table, events_table
from dynapoll.errors import SourceError
from dynapoll.events import KEY_TYPES, Key, as_key_type, type_of

T = TypeVar("T")


@attrs.frozen
class Schema:
    """What is assumed or known about a table's keys, together with the settings to reach it."""

    # The settings as the user gave them.
    settings: Config
    # The same settings with the key names in use. While those are assumed, it is the same object.
    config: Config
    # DynamoDB's type for the partition key: S, N or B.
    partition_type: str
    # The same for the sort key. It is known only once the table has been described.
    sort_type: str | None = None

    @classmethod
    def assumed(cls, settings: Config, workflow_id: Key) -> Self:
        """Returns the schema that the settings and the type of the id imply."""
        return cls(settings, settings, type_of(workflow_id))

    @property
    def table(self) -> Table:
        return events_table(self.config)

    def with_keys(self, partition_key: str, sort_key: str, partition_type: str) -> Self:
        config = attrs.evolve(self.settings, partition_key=partition_key, sort_key=sort_key)
        return attrs.evolve(self, config=config, partition_type=partition_type)

    def partition(self, workflow_id: Key) -> Key:
        """Returns the id in the partition key's type. Text can stand for a number, or Base64."""
        if (key := as_key_type(workflow_id, self.partition_type)) is not None:
            return key
        kind = KEY_TYPES[self.partition_type]
        raise _wrong_keys(
            self,
            f"has a partition key, {quoted(self.config.partition_key)}, that can't be "
            f"{quoted(workflow_id)}. Give the workflow id as {kind}.",
        )


def retry_with_table_keys(
    schema: Schema, attempt: Callable[[Schema], T], *, keep_sort_key: bool = False
) -> tuple[Schema, T]:
    """Calls ``attempt(schema)``, and again with the table's own keys if the first were wrong.

    Returns the schema that worked, and what ``attempt`` returned. If the table's keys can't be
    found or used, the first error is raised. With ``keep_sort_key``, finding that the sort key has
    another name is an error too. That is for a caller whose position is in terms of the old name.
    """
    try:
        return schema, attempt(schema)
    except SourceError as error:
        if error.code != failures.WRONG_KEYS or (found := ask_table(schema)) is None:
            raise
    if keep_sort_key and found.config.sort_key != schema.config.sort_key:
        raise _wrong_keys(
            schema,
            f"has the sort key {quoted(found.config.sort_key)}, but this run has gone by "
            f"{quoted(schema.config.sort_key)}. Set sort_key (--sort-key), and start afresh.",
        )
    return found, attempt(found)


def ask_table(schema: Schema) -> Schema | None:
    """Describes the table, and returns a schema with its real keys.

    Returns ``None`` if the table is missing or can't be described, or if its keys contradict the
    user's settings. Raises ``SourceError`` for a temporary failure, or if there is no sort key.
    """
    try:
        description = describe(schema.table)
    except SourceError as error:
        if not error.permanent:
            raise
        return None
    if description is None:
        return None
    partition_key, sort_key = key_names(description)
    if sort_key is None:
        raise _wrong_keys(
            schema,
            "has no sort key, so it holds one item for each id and no series of events. "
            "To follow its writes, use follow_table() or 'dynapoll tail --all'.",
        )
    for setting, name in {"partition_key": partition_key, "sort_key": sort_key}.items():
        chosen = getattr(schema.settings, setting)
        if chosen not in {name, SETTINGS[setting].default}:
            return None
    if schema.settings.type_attribute in {partition_key, sort_key}:
        return None
    types = {a["AttributeName"]: a["AttributeType"] for a in description["AttributeDefinitions"]}
    found = schema.with_keys(partition_key, sort_key, types[partition_key])
    return attrs.evolve(found, sort_type=types[sort_key])


def _wrong_keys(schema: Schema, problem: str) -> SourceError:
    message = f"The table {quoted(schema.config.table_name)} {problem}"
    return SourceError(message, code=failures.WRONG_KEYS, permanent=True)
