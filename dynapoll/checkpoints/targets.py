"""Turns the ``checkpoint=`` argument, called the *target*, into a store."""

import os
import re
from typing import TypeAlias

from dynapoll._util.text import is_address, quoted
from dynapoll.checkpoints.store import Store, StoreMaker
from dynapoll.checkpoints.stores.custom import CheckpointStore, UsersStore
from dynapoll.checkpoints.stores.dynamodb import DynamoDbCheckpointStore
from dynapoll.checkpoints.stores.file import FileStore
from dynapoll.config import Config, values
from dynapoll.config.loader import load_connection
from dynapoll.config.parts import Connection
from dynapoll.errors import CheckpointError, InputError

CheckpointTarget: TypeAlias = str | os.PathLike[str] | CheckpointStore | StoreMaker

_LONGEST_NAME = 255


def store_for(target: CheckpointTarget | None, config: Config | None) -> Store | None:
    """Returns the target's store, without reading, locking or creating anything.

    ``config`` has the table that is followed, and how to reach DynamoDB. A feed has neither, and
    gives ``None``, so a checkpoint in DynamoDB then loads the settings afresh.
    """
    if target is None:
        return None
    if isinstance(target, StoreMaker):
        return target._store()
    if isinstance(target, str) and (place := dynamodb_place(target)):
        if config and place[0] == config.table_name.rpartition("/")[2]:
            raise CheckpointError(
                f"The checkpoint {quoted(target)} is in the table that is being followed, where "
                "each save would be one more write. Name a new table, and it is made."
            )
        connection = Connection.of(config) if config else load_connection()
        return DynamoDbCheckpointStore(connection, *place, may_create=True)
    if isinstance(target, str | os.PathLike) and os.fspath(target):
        return FileStore(target)
    if isinstance(target, CheckpointStore):
        return UsersStore(target)
    raise InputError(
        "checkpoint must be a path, 'dynamodb://TABLE/NAME', or an object with load() and "
        f"save(text), not {quoted(target)}."
    )


def dynamodb_place(target: str) -> tuple[str, str] | None:
    """Returns the table and the name in ``dynamodb://TABLE/NAME``, or ``None`` for a file's path.

    Raises ``InputError`` for anything else that looks like a URL, such as ``s3://…`` or a mistyped
    ``dynamodb:/…``, so that it doesn't quietly become a file.
    """
    if not is_address(target):
        return None
    if match := re.fullmatch(r"db:([^/@]*)", target.strip(), re.IGNORECASE):
        raise InputError(
            f"The checkpoint {quoted(target)} is refused: only Django commands take db:NAME. "
            f"Use dynapoll.django.DatabaseCheckpoint({quoted(match[1])}) or dynamodb://TABLE/NAME, "
            f"or write {quoted(f'./{target}')} for a file of that name."
        )
    if match := re.fullmatch(r"dynamodb://([^/]*)/(.*?)/?", target.strip(), re.IGNORECASE):
        try:
            return values.table(match[1]), check_name(match[2])
        except ValueError:
            pass
    raise InputError(
        f"The checkpoint {quoted(target)} isn't a path or dynamodb://TABLE/NAME. TABLE is 3 to 255 "
        f"letters, digits, '_', '-' and '.', and NAME is 1 to {_LONGEST_NAME} characters."
    )


def check_name(name: object) -> str:
    """Returns ``name`` if a shared checkpoint may be called that, or raises ``InputError``."""
    if (
        not (isinstance(name, str) and name.strip() and name.isprintable())
        or len(name) > _LONGEST_NAME
    ):
        raise InputError(
            f"A checkpoint's name must be 1 to {_LONGEST_NAME} printable characters, "
            f"not {quoted(name)}."
        )
    return name
