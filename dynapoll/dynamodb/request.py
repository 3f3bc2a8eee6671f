"""One request to DynamoDB: within its deadline, with renewed credentials, and explained."""

from typing import Any

from dynapoll import _deadline
from dynapoll.config.parts import Table
from dynapoll.dynamodb import failures, fastpath
from dynapoll.dynamodb.codec import Wire
from dynapoll.dynamodb.resource import Link, connect, renew


def call(table: Table, operation: str, **params: Any) -> Wire:
    """Make one request on the table, in wire values. Raises ``SourceError``."""
    params["TableName"] = table.name
    link = connect(table.connection)
    try:
        try:
            return _send(link, operation, params)
        except Exception as cause:
            if not failures.blames_credentials(cause):
                raise
            signed = failures.is_answer_to(cause, operation)
            if (renewed := renew(table.connection, link, signed=signed)) is link:
                raise
        return _send(renewed, operation, params)
    except Exception as cause:
        region = link.resource.meta.client.meta.region_name
        raise failures.explain(cause, table, operation, region) from cause


def _send(link: Link, operation: str, params: Wire) -> Wire:
    with _deadline.within(_deadline.SECONDS):
        return fastpath.call(link.resource.meta.client, operation, params)
