"""Makes names for tables and columns that SQL takes without quotes."""

import re

# PostgreSQL would silently cut a longer name.
MOST_BYTES = 63
# The words that PostgreSQL or SQLite reserves. One list serves both, so that a query that was
# written for a copy in one works in the other.
RESERVED = frozenset(
    """add all alter analyse analyze and any array as asc asymmetric authorization autoincrement
    between binary both case cast check collate collation column commit concurrently constraint
    create cross current_catalog current_date current_role current_schema current_time
    current_timestamp current_user default deferrable delete desc distinct do drop else end escape
    except exists false fetch for foreign freeze from full grant group having if ilike in index
    initially inner insert intersect into is isnull join lateral leading left like limit localtime
    localtimestamp natural not nothing notnull null offset on only or order outer overlaps placing
    primary raise references returning right select session_user set similar some symmetric
    system_user table tablesample then to trailing transaction true union unique update user using
    values variadic verbose when where window with""".split()  # noqa: SIM905
)


def safe_name(text: str) -> str:
    name = re.sub("[^a-z0-9]", "_", text.lower())
    return re.sub("^(?=[0-9]|sqlite_|pg_)", "_", name)[:MOST_BYTES]


def view_name(table: str) -> str:
    return with_suffix(table, "_view")


def with_suffix(name: str, suffix: str) -> str:
    """Cuts the name if need be, so that it fits with its suffix."""
    return name.encode()[: MOST_BYTES - len(suffix)].decode(errors="ignore") + suffix
