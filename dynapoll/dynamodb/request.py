"""Makes one request to DynamoDB or its stream, with a deadline. Any failure is a ``SourceError``.

If its credentials are refused, it is sent once more with new ones, if any can be found. Nothing
here retries for other reasons: a run backs off by itself, and other callers use ``retry.py``.
"""

from collections.abc import Callable
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

from dynapoll._util import deadline
from dynapoll._util.times import now_micros, to_micros
from dynapoll.dynamodb import botocore_internals, failures
from dynapoll.dynamodb.codec import Wire
from dynapoll.dynamodb.resource import Link, connect, is_aws, renew, streams_client
from dynapoll.dynamodb.target import Table


def call(table: Table, operation: str, **params: Any) -> Wire:
    """Make one request on the table, in wire values. Raises ``SourceError``."""
    return call_on_tables(table, operation, TableName=table.name, **params)


def call_on_tables(table: Table, operation: str, **params: Any) -> Wire:
    """Like ``call``, for an operation such as a batch that takes no ``TableName``."""
    return _call(table, lambda link: link.resource.meta.client, operation, params)


def call_stream(table: Table, operation: str, **params: Any) -> Wire:
    """Like ``call``, for an operation of DynamoDB Streams."""
    return _call(table, partial(streams_client, table.connection), operation, params)


def stream_endpoint(table: Table) -> str:
    return str(streams_client(table.connection, connect(table.connection)).meta.endpoint_url)


def can_open_at_a_time(table: Table) -> bool:
    """Whether ``AT_TIMESTAMP`` is worth a try. Local servers take it for something else."""
    meta = streams_client(table.connection, connect(table.connection)).meta
    known = "Timestamp" in meta.service_model.shape_for("GetShardIteratorInput").members
    return known and is_aws(meta.endpoint_url)


def date_of(reply: Wire) -> float:
    """Return the server's time in seconds since 1970, or this machine's if a mock gave none."""
    try:
        header = reply["ResponseMetadata"]["HTTPHeaders"]["date"]
        return to_micros(parsedate_to_datetime(header)) / 1e6
    except (KeyError, ValueError):
        return now_micros() // 10**6


def _call(table: Table, client_of: Callable[[Link], Any], operation: str, params: Wire) -> Wire:
    link = connect(table.connection)
    try:
        try:
            return _send(client_of(link), operation, params)
        except Exception as cause:
            if not failures.blames_credentials(cause):
                raise
            signed = failures.is_answer_to(cause, operation)
            if (renewed := renew(table.connection, link, signed=signed)) is link:
                raise
        return _send(client_of(renewed), operation, params)
    except Exception as cause:
        region = link.resource.meta.client.meta.region_name
        raise failures.explain(cause, table, operation, region) from failures.safe_to_chain(cause)


def _send(client: Any, operation: str, params: Wire) -> Wire:
    with deadline.within(deadline.SECONDS):
        return botocore_internals.call(client, operation, params)
