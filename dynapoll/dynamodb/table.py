"""Creates a table or turns on its stream, and waits until either is ready to use."""

from typing import Any

from dynapoll._util.text import quoted
from dynapoll.dynamodb import failures
from dynapoll.dynamodb.codec import Wire
from dynapoll.dynamodb.request import call
from dynapoll.dynamodb.retry import call_with_retries, pause
from dynapoll.dynamodb.target import Table, command_for
from dynapoll.errors import SourceError

# How often to check on a table, up to half a second apart. AWS takes some ten seconds to make one.
_LOOKS = 400
# How DynamoDB refuses to turn expiry on twice, as a retry does when the first reply was lost.
_EXPIRY_IS_ON = ("already enabled", "modified multiple times")

STREAM = {"StreamEnabled": True, "StreamViewType": "NEW_AND_OLD_IMAGES"}


def key_schema(partition_key: str, sort_key: str | None) -> list[Wire]:
    keys = {"HASH": partition_key, "RANGE": sort_key}
    return [{"AttributeName": name, "KeyType": role} for role, name in keys.items() if name]


def key_names(description: Wire) -> tuple[str, str | None]:
    """Return the names of a table's partition key, and of its sort key if it has one."""
    names = {key["KeyType"]: key["AttributeName"] for key in description["KeySchema"]}
    return names["HASH"], names.get("RANGE")


def ensure_table(
    table: Table, types: dict[str, str], *, expire_by: str | None = None, **options: Any
) -> bool:
    """Create the table unless it exists, and wait until it is usable. Returns true if it is new.

    ``types`` gives the type of each key attribute. A table with other keys is an error. A new
    table's items expire by the attribute ``expire_by``; an old table is left as it is.
    """
    if _wait_until_usable(table, on_its_way=False):
        return False
    definition = options | {
        "KeySchema": key_schema(table.partition_key, table.sort_key),
        "AttributeDefinitions": [
            {"AttributeName": name, "AttributeType": kind} for name, kind in types.items()
        ],
        "BillingMode": "PAY_PER_REQUEST",
    }
    in_doubt = False
    try:
        call(table, "create_table", **definition)
    except SourceError as error:
        if error.permanent:
            raise
        # Only a first try can tell a rival's table from our own, whose reply was lost.
        if error.code == failures.TABLE_EXISTS:
            _wait_until_usable(table, on_its_way=True)
            return False
        in_doubt = True
    try:
        if in_doubt:
            with failures.ignoring(failures.TABLE_EXISTS):
                call_with_retries(table, "create_table", **definition)
        _wait_until_usable(table, on_its_way=True)
        if expire_by:
            _turn_on_expiry(table, expire_by)
    except SourceError as error:
        if expire_by is None:
            raise
        # Creating the table again would not help, since an existing table is left as it is.
        expiry = "--time-to-live-specification", f"Enabled=true,AttributeName={expire_by}"
        raise SourceError(
            f"{error} The table may have been made with expiry off. "
            f"To turn it on, run: {aws_command(table, 'update-time-to-live', *expiry)}",
            code=error.code,
            permanent=error.permanent,
        ) from error
    return True


def ensure_stream(table: Table) -> bool:
    """Turn on the table's stream if it is off, and wait. Returns false if there is no table."""
    has_asked = False
    for _ in range(_LOOKS):
        if (found := describe(table)) is None:
            return False
        status = found["TableStatus"]
        if _has_stream(found):
            # The table is UPDATING until a new stream is ready, and for much else besides.
            if status == "ACTIVE" or (status == "UPDATING" and not has_asked):
                return True
        elif status == "ACTIVE" and not has_asked:
            _turn_on_stream(table)
            has_asked = True
            continue
        pause(0.5)
    raise _not_ready(f"The stream of {quoted(table.name)} still isn't on")


def _not_ready(problem: str) -> SourceError:
    return SourceError(f"{problem}. Try again in a minute.", code="TableNotActive")


def _has_stream(description: Wire) -> bool:
    return bool((description.get("StreamSpecification") or {}).get("StreamEnabled"))


def _turn_on_stream(table: Table) -> None:
    try:
        call_with_retries(table, "update_table", StreamSpecification=STREAM)
    except SourceError as error:
        # A second request is refused: a rival's may have come first, or ours whose reply was lost.
        if _has_stream(describe(table) or {}):
            return
        if error.code not in {failures.INVALID, failures.UNSUPPORTED}:
            raise
        message = f"Can't turn on a stream. {error} Some local servers have no streams."
        raise SourceError(message, code=error.code, permanent=True) from error


def _wait_until_usable(table: Table, *, on_its_way: bool) -> bool:
    """Wait for the table, and check its keys. Returns false if there is no such table.

    With ``on_its_way``, a missing table is waited for too, since a new one may not be listed yet.
    """
    keys = key_schema(table.partition_key, table.sort_key)
    for _ in range(_LOOKS):
        found = describe(table)
        if found is None and not on_its_way:
            return False
        if found is None or found["TableStatus"] not in {"ACTIVE", "UPDATING"}:
            pause(0.5)
        elif sorted(found["KeySchema"], key=lambda key: key["KeyType"]) == keys:
            return True
        else:
            names = " and ".join(quoted(key["AttributeName"]) for key in found["KeySchema"])
            raise failures.wrong_keys(table, f"it exists already, keyed by {names}")
    raise _not_ready(f"The table {quoted(table.name)} still isn't active")


def describe(table: Table) -> Wire | None:
    """Return what DescribeTable says of the table, or ``None`` if there is no such table."""
    with failures.ignoring(failures.NO_TABLE):
        found: Wire | None = call_with_retries(table, "describe_table").get("Table")
        if found is None:
            raise failures.bad_reply(table, "it describes no table")
        return found
    return None


def _turn_on_expiry(table: Table, attribute: str) -> None:
    expiry = {"Enabled": True, "AttributeName": attribute}
    try:
        call_with_retries(table, "update_time_to_live", TimeToLiveSpecification=expiry)
    except SourceError as error:
        is_on = any(words in str(error) for words in _EXPIRY_IS_ON)
        if not is_on and error.code != failures.UNSUPPORTED:  # Some local servers have no expiry.
            raise


def aws_command(table: Table, operation: str, *arguments: str) -> str:
    """Return an AWS CLI command for this table, which a user can paste into a shell."""
    words = "aws", "dynamodb", operation, "--table-name", table.name, *arguments
    return command_for(table.connection, *words)


def init_command(table: Table) -> str:
    """Return the command that turns on this table's stream."""
    return command_for(table.connection, "dynapoll", "init", "--stream", "--table", table.name)
