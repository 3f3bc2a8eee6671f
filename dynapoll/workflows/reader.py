"""Carrying out one of the cursor's queries on DynamoDB."""

from dynapoll._text import quoted
from dynapoll.config import Config
from dynapoll.config.parts import Table
from dynapoll.dynamodb import codec, failures
from dynapoll.dynamodb.codec import Wire
from dynapoll.dynamodb.query import query_page
from dynapoll.events import make_event
from dynapoll.workflows.keys import KINDS
from dynapoll.workflows.queries import Query, Reply


def read(table: Table, config: Config, workflow_id: str, query: Query) -> Reply:
    items, last = query_page(table, **_parameters(config, workflow_id, query))
    sort_key = config.sort_key
    try:
        keys = [item[sort_key] for item in items]
        more = last and codec.decode(last[sort_key])
    except KeyError:
        raise failures.wrong_keys(table, f"an item has no {quoted(sort_key)}") from None
    if not keys:
        return Reply(keys, (), more)
    bounds = [bound for bound in (query.after, query.through) if bound is not None]
    kinds = set(map(KINDS.get, map(type, [*keys, *bounds])))
    if len(kinds) > 1 or None in kinds:
        raise failures.wrong_keys(table, f"the values of {quoted(sort_key)} aren't of one key type")
    if query.keys_only:
        return Reply(keys, (), more)
    return Reply(keys, [make_event(config, workflow_id, item, query.late) for item in items], more)


def _parameters(config: Config, workflow_id: str, query: Query) -> Wire:
    names = {"#wf": config.partition_key}
    values = {":wfId": {"S": workflow_id}}
    params: Wire = {"ExpressionAttributeNames": names, "ExpressionAttributeValues": values}
    after = None if query.after is None else codec.encode(query.after)
    prefix = None if config.sort_key_prefix is None else {"S": config.sort_key_prefix}

    condition = ""
    if query.through is not None:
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
    if limit := 1 if query.highest else query.limit:
        params["Limit"] = limit
    params["ScanIndexForward"] = not query.highest
    return params
