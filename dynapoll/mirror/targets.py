"""Turns the arguments of ``dynapoll mirror`` into a database, and the name of a SQL table in it.

An address can hold a password, so no error here quotes anything that looks like one.
"""

import re
from collections.abc import Iterable

from dynapoll._util.text import printable, quoted
from dynapoll.config.extras import require
from dynapoll.errors import InputError
from dynapoll.mirror.database import Database
from dynapoll.mirror.sqlite import Sqlite

POSTGRES = re.compile("postgres(ql)?://", re.IGNORECASE)
# PostgreSQL would silently truncate a longer name.
_MOST_NAME_BYTES = 63
# Matches text that looks like a database's address of any kind, and so may hold a password.
_ADDRESS = re.compile(r"://|:.*@|\b(password|dbname|host)\s*=", re.IGNORECASE | re.DOTALL)


def database_at(target: str, table: str, key_types: Iterable[str]) -> Database:
    """Returns the database at a PostgreSQL address or a SQLite path, without connecting to it."""
    target = target.strip()
    if POSTGRES.match(target):
        require("postgres", "A copy in PostgreSQL")
        from dynapoll.mirror.postgres import Postgres

        return Postgres(target, table, key_types)
    if _ADDRESS.search(target) or target in {"", ":memory:"}:
        raise InputError(
            "TARGET must be the path of a SQLite file, such as copy.db, or an address that starts "
            "with postgresql://."
        )
    return Sqlite(target, table, key_types)


def sql_name(into: str | None, table_name: str) -> str:
    """Returns ``into``, or else the table's name in a form that SQL takes without quotes."""
    if into is None:
        name = re.sub("[^a-z0-9]", "_", table_name.rpartition("/")[2].lower())
        return re.sub("^(?=[0-9]|sqlite_|pg_)", "_", name)[:_MOST_NAME_BYTES]
    if _ADDRESS.search(into):
        raise InputError("--into names a SQL table. Give the database's address as TARGET.")
    if not into.strip() or printable(into) != into or len(into.encode()) > _MOST_NAME_BYTES:
        raise InputError(
            f"--into must be a name of 1 to {_MOST_NAME_BYTES} bytes with no control characters, "
            f"not {quoted(into)}."
        )
    if "." in into:
        raise InputError(
            f"--into must be a table's name without a schema, not {quoted(into)}. To choose a "
            "schema on PostgreSQL, end the address with ?options=-csearch_path%3DSCHEMA."
        )
    return into
