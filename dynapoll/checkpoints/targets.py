"""Turns the ``checkpoint=`` argument, called the *target*, into the object that a run saves to.

A checkpoint is a run's saved position. The target can be:

- ``None``, to save nothing.
- ``"dynamodb://TABLE/NAME"``, for a checkpoint in DynamoDB that several processes can share. The
  table is made on first use, and can't be the one that is being followed.
- A ``SharedTarget``, such as Django's ``DatabaseCheckpoint``, which makes its own saver.
- Any other string or path, for a file. A string that looks like some other URL is refused.
- An object with ``load()`` and ``save(text)``.

Django commands and ``dynapoll checkpoint`` read ``"db:NAME"`` as a ``DatabaseCheckpoint`` before it
gets here. Here it is refused.
"""

import os
import re
from typing import TypeAlias

from dynapoll._util.text import is_address, quoted
from dynapoll.checkpoints.run_state import RunState
from dynapoll.checkpoints.shared import SharedSaver, SharedTarget
from dynapoll.checkpoints.stores.custom import CheckpointStore, InUsersStore
from dynapoll.checkpoints.stores.dynamodb import DynamoDbCheckpointStore
from dynapoll.checkpoints.stores.file import InFile
from dynapoll.config import Config, values
from dynapoll.config.loader import load_connection
from dynapoll.config.parts import Connection
from dynapoll.errors import CheckpointError, InputError
from dynapoll.run.checkpoint import RunCheckpoint

CheckpointTarget: TypeAlias = str | os.PathLike[str] | CheckpointStore | SharedTarget

_LONGEST_NAME = 255


def checkpoint_for(
    target: CheckpointTarget | None, source: RunState, config: Config, *, of_table: bool = True
) -> RunCheckpoint:
    """Returns the checkpoint for one run. ``source`` is the run's state, which is to be saved.

    Nothing is read, locked or created until the run opens the checkpoint.

    ``of_table`` says whether the run reads from DynamoDB. If it does, a checkpoint in DynamoDB uses
    the connection settings in ``config``. A run that reads a changes feed over HTTP has no such
    settings, so they are loaded afresh, from ``configure()``, the environment and the other usual
    places.

    Raises ``InputError`` if ``target`` is none of the accepted forms, and ``CheckpointError`` if it
    names the table that is being followed.
    """
    if target is None:
        return RunCheckpoint()
    if isinstance(target, SharedTarget):
        return target._checkpoint(source, config.lease)
    if isinstance(target, str) and (place := dynamodb_place(target)):
        if of_table and place[0] == config.table_name.rpartition("/")[2]:
            raise CheckpointError(
                f"The checkpoint {quoted(target)} is in the table that is being followed, where "
                "each save would be one more write. Name a new table, and it is made."
            )
        connection = Connection.of(config) if of_table else load_connection()
        return SharedSaver(
            DynamoDbCheckpointStore(connection, *place, may_create=True), source, config.lease
        )
    if isinstance(target, str | os.PathLike) and os.fspath(target):
        return InFile(target, source)
    if isinstance(target, CheckpointStore):
        return InUsersStore(target, source)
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
