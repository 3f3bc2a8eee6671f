"""What the ``dynapoll_table`` fixture gives a test."""

from collections.abc import Mapping
from typing import Any

from dynapoll.config import Config
from dynapoll.config.parts import events_table
from dynapoll.dynamodb.codec import encode_item
from dynapoll.dynamodb.embedded import EmbeddedDynamoDB
from dynapoll.dynamodb.retry import call_with_retries


class EmbeddedTable:
    """An empty events table on embedded DynamoDB, which dynapoll is set to use."""

    def __init__(self, server: EmbeddedDynamoDB, config: Config) -> None:
        self.name = config.table_name
        self.endpoint_url = server.endpoint_url
        self._server = server
        self._table = events_table(config)

    def put(self, *items: Mapping[str, Any]) -> None:
        """Store items exactly as given, as your producers would: with any key, in any order."""
        for item in items:
            call_with_retries(self._table, "put_item", Item=encode_item(item))

    def fail_next(self, count: int = 1, code: str = "InternalServerError") -> None:
        """Answer the next ``count`` queries, scans or reads of the stream with this DynamoDB error.

        Writes go on working.
        """
        if not isinstance(count, int) or count < 0:
            raise ValueError(f"count must be a whole number, 0 or more, not {count!r}.")
        self._server.fail_next(count, code)
