"""Turns the arguments of ``dynapoll mirror`` into a database, and the name of a SQL table in it.

An address can hold a password, so no error here quotes anything that looks like one.
"""

import re
from collections.abc import Iterable

from dynapoll._util.text import printable, quoted
from dynapoll.config.extras import require
from dynapoll.errors import InputError
from dynapoll.mirror.database import Database
from dynapoll.mirror.names import MOST_BYTES, safe_name
from dynapoll.mirror.sqlite import Sqlite

POSTGRES = re.compile("postgres(ql)?://", re.IGNORECASE)
# Matches text that looks like a database's address of any kind, and so may hold a password.
_ADDRESS = re.compile(r"://|:.*@|\b(password|dbname|host)\s*=", re.IGNORECASE | re.DOTALL)


def database_at(
    target: str, into: str | None, table_name: str, key_types: Iterable[str]
) -> Database:
    """Returns the database at a PostgreSQL address or a SQLite path, without connecting to it."""
    schema, table = _sql_name(into, table_name)
    target = target.strip()
    if POSTGRES.match(target):
        require("postgres", "A copy in PostgreSQL")
        from dynapoll.mirror.postgres import Postgres

        return Postgres(target, schema, table, key_types)
    if _ADDRESS.search(target) or target in {"", ":memory:"}:
        raise InputError(
            "TARGET must be the path of a SQLite file, such as copy.db, or an address that starts "
            "with postgresql://."
        )
    if schema is not None:
        raise InputError(f"SQLite has no schemas, so --into can't be {quoted(into)}.")
    return Sqlite(target, table, key_types)


def _sql_name(into: str | None, table_name: str) -> tuple[str | None, str]:
    """Returns the schema, if one is given, and the name of the SQL table."""
    if into is None:
        return None, safe_name(table_name.rpartition("/")[2])
    if _ADDRESS.search(into):
        raise InputError("--into names a SQL table. Give the database's address as TARGET.")
    parts = into.split(".")
    if len(parts) > 2 or not all(
        part.strip() and printable(part) == part and len(part.encode()) <= MOST_BYTES
        for part in parts
    ):
        raise InputError(
            f"--into must be NAME or SCHEMA.NAME, each of 1 to {MOST_BYTES} bytes with no control "
            f"characters, not {quoted(into)}."
        )
    return parts[0] if len(parts) == 2 else None, parts[-1]
