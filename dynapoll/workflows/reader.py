"""Sends one of the cursor's queries to DynamoDB, on a reader thread, and makes its reply."""

from collections.abc import Callable

from dynapoll._util.text import quoted
from dynapoll.config import Config
from dynapoll.dynamodb import codec, failures
from dynapoll.dynamodb.codec import Wire
from dynapoll.dynamodb.query import page_of
from dynapoll.dynamodb.request import call, date_of
from dynapoll.events import KINDS, Key, make_event
from dynapoll.workflows.queries import Query, QueryReply
from dynapoll.workflows.schema import Schema


def read(
    schema: Schema, workflow_id: Key, query: Query, send: Callable[..., Wire] = call
) -> QueryReply:
    """Read one page. Raises ``SourceError``, also if the items' keys don't fit the settings."""
    table, config, workflow_id = schema.table, schema.config, schema.partition(workflow_id)
    reply = send(table, "query", **_parameters(config, workflow_id, query))
    items, last = page_of(table, reply)
    sort_key = config.sort_key
    try:
        keys = [item[sort_key] for item in items]
        more = last and codec.decode(last[sort_key])
    except KeyError:
        raise failures.wrong_keys(table, f"an item has no {quoted(sort_key)}") from None
    if not keys:
        return QueryReply(keys, (), more)
    bounds = [bound for bound in (query.after, query.through) if bound is not None]
    kinds = set(map(KINDS.get, set(map(type, keys + bounds))))
    if len(kinds) > 1 or None in kinds:
        raise failures.wrong_keys(table, f"the values of {quoted(sort_key)} aren't of one key type")
    if query.keys_only:
        units = reply.get("ConsumedCapacity", {}).get("CapacityUnits", 0)
        return QueryReply(keys, (), more, date_of(reply), units)
    events = [make_event(config, workflow_id, item, query.late) for item in items]
    size = reply.get(codec.MEMORY, 0) // len(events)
    return QueryReply(keys, events, more, date_of(reply), event_size=size)


def _parameters(config: Config, workflow_id: Key, query: Query) -> Wire:
    names = {"#wf": config.partition_key}
    values = {":wfId": codec.encode(workflow_id)}
    params: Wire = {"ExpressionAttributeNames": names, "ExpressionAttributeValues": values}
    after = None if query.after is None else codec.encode(query.after)
    prefix = None if config.sort_key_prefix is None else {"S": config.sort_key_prefix}

    condition = ""
    if query.through is not None and not query.descending:
        values[":through"] = codec.encode(query.through)
        condition = "#ts <= :through"
        if lowest := after or prefix:
            values[":lowest"] = lowest
            condition = "#ts BETWEEN :lowest AND :through"
    elif prefix:
        values[":prefix"] = prefix
        condition = "begins_with(#ts, :prefix)"
    elif after:
        values[":lastTimestamp"] = after
        condition = "#ts > :lastTimestamp"
    if query.descending:
        after = None if query.through is None else codec.encode(query.through)
    if after and ":lastTimestamp" not in values:
        # A key condition has room for one test of the sort key, so this is the strict bound.
        params["ExclusiveStartKey"] = {
            config.partition_key: values[":wfId"],
            config.sort_key: after,
        }

    params["KeyConditionExpression"] = "#wf = :wfId" + (condition and f" AND {condition}")
    if condition or query.keys_only:
        names["#ts"] = config.sort_key
    if query.keys_only:
        params["ProjectionExpression"] = "#ts"
    if query.limit:
        params["Limit"] = query.limit
    if query.keys_only and not query.descending:
        params["ReturnConsumedCapacity"] = "TOTAL"
    params["ConsistentRead"] = not query.may_be_stale
    params["ScanIndexForward"] = not query.descending
    return params
