"""Stores a new item exactly once, even when a reply is lost.

Each item carries a random token. A retry whose first attempt did succeed finds its own token, and
so can tell its item from another writer's with the same key.
"""

import uuid

from dynapoll._util.text import quoted
from dynapoll.dynamodb import failures
from dynapoll.dynamodb.codec import Wire
from dynapoll.dynamodb.retry import call_with_retries
from dynapoll.dynamodb.target import Table
from dynapoll.errors import SourceError

TOKEN = "dynapoll_id"


def new_token() -> Wire:
    return {"S": uuid.uuid4().hex}


def check_sort_key(table: Table, item: Wire) -> None:
    """Raise ``SourceError`` unless ``table.sort_key`` really is a key of the table.

    Without this check, events put in a table with no sort key would overwrite each other. It sends
    the item without that attribute, under a condition that is never true, and expects DynamoDB to
    refuse the key. So it needs only the permission PutItem, and stores nothing.
    """
    try:
        call_with_retries(
            table,
            "put_item",
            Item={name: value for name, value in item.items() if name != table.sort_key},
            ConditionExpression="attribute_exists(#pk) AND attribute_not_exists(#pk)",
            ExpressionAttributeNames={"#pk": table.partition_key},
        )
    except SourceError as error:
        if error.code == failures.CONDITION_FAILED:
            evidence = f"{quoted(table.sort_key)} isn't its sort key, and it may have none"
            raise failures.wrong_keys(table, evidence) from None
        if error.code not in {failures.WRONG_KEYS, failures.INVALID}:
            raise


def put_new(table: Table, item: Wire) -> bool:
    """Store an item that has a ``TOKEN``. Returns false if another item has its key."""
    with failures.ignoring(failures.CONDITION_FAILED):
        call_with_retries(
            table,
            "put_item",
            Item=item,
            ConditionExpression="attribute_not_exists(#pk) OR #token = :token",
            ExpressionAttributeNames={"#pk": table.partition_key, "#token": TOKEN},
            ExpressionAttributeValues={":token": item[TOKEN]},
        )
        return True
    return False
