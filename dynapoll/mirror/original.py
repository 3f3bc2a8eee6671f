"""Describes the DynamoDB table that a mirror copies, and reads its items for ``--verify``."""

from collections.abc import Iterator
from typing import Any, Self, TypeAlias
from urllib.parse import urlsplit

import attrs

from dynapoll.config import Config
from dynapoll.dynamodb import failures
from dynapoll.dynamodb.codec import decode_item, encode_item
from dynapoll.dynamodb.paced import PacedReads
from dynapoll.dynamodb.query import page_of
from dynapoll.dynamodb.resource import connect, is_aws
from dynapoll.dynamodb.retry import call_with_retries
from dynapoll.dynamodb.scan_pace import default_rate
from dynapoll.dynamodb.table import key_names
from dynapoll.dynamodb.target import Table, events_table
from dynapoll.errors import InputError, SourceError
from dynapoll.events import type_of

Item: TypeAlias = dict[str, Any]
# An item's partition key and sort key. The second is None if the table has no sort key.
Key: TypeAlias = tuple[Any, Any]
_THIS_MACHINE = {"127.0.0.1", "::1", "0.0.0.0"}


@attrs.frozen
class Original:
    """The table that is copied, as DynamoDB described it when the command began."""

    _table: Table
    arn: str
    # The name and the type (S, N or B) of the partition key, and of the sort key if there is one.
    key_types: dict[str, str]
    # DynamoDB updates this count only about every six hours.
    estimated_items: int
    _reads: PacedReads

    @classmethod
    def describe(cls, config: Config) -> Self:
        table = events_table(config)
        if (found := call_with_retries(table, "describe_table").get("Table")) is None:
            raise failures.bad_reply(table, "it describes no table")
        types = {a["AttributeName"]: a["AttributeType"] for a in found["AttributeDefinitions"]}
        key_types = {name: types[name] for name in key_names(found) if name is not None}
        reads = PacedReads(config.scan_rate or default_rate(found), is_patient=True)
        return cls(table, found["TableArn"], key_types, found.get("ItemCount", 0), reads)

    @property
    def name(self) -> str:
        return self.arn.rpartition("/")[2]

    @property
    def identity(self) -> str:
        """Names the table, as text. A copy stores this, and refuses any other table."""
        keys = " and ".join(f"{name} ({kind})" for name, kind in self.key_types.items())
        endpoint = connect(self._table.connection).resource.meta.client.meta.endpoint_url
        return f"{self.arn}, keyed by {keys}{_server(endpoint)}"

    def key_of(self, item: Item) -> Key:
        partition_key, *sort_key = (item[name] for name in self.key_types)
        return partition_key, sort_key[0] if sort_key else None

    def is_keyed_like(self, key: Key, item: Item) -> bool:
        """Returns whether an event's key and item have this table's key names and key types."""
        return [(item.get(name), kind) for name, kind in self.key_types.items()] == [
            (part, type_of(part)) for part in key if part is not None
        ]

    def pages(self) -> Iterator[list[Item]]:
        params: dict[str, Any] = {"ConsistentRead": True}
        while True:
            items, last = page_of(self._table, self._reads.call(self._table, "scan", **params))
            yield items
            if last is None:
                return
            params["ExclusiveStartKey"] = last

    def get(self, key: Key) -> Item | None:
        try:
            wire = encode_item(dict(zip(self.key_types, key, strict=False)))
            reply = self._reads.call(self._table, "get_item", Key=wire, ConsistentRead=True)
        except (InputError, SourceError) as error:
            # A row that someone added by hand may have a key that no item could have.
            if isinstance(error, SourceError) and error.code != failures.INVALID:
                raise
            return None
        return decode_item(reply["Item"]) if "Item" in reply else None


def _server(endpoint: str) -> str:
    """Names any server but AWS's, since local servers give tables of one name the same ARN."""
    if is_aws(endpoint):
        return ""
    url = urlsplit(endpoint)
    host = "localhost" if url.hostname in _THIS_MACHINE else url.hostname
    return f", at {host}:{url.port or (443 if url.scheme == 'https' else 80)}"
