"""Stores a copy in PostgreSQL, which can't hold the character NUL, so U+FFFD takes its place."""

import contextlib
import hashlib
import re
import select
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from dynapoll._util.text import quoted
from dynapoll.errors import InputError
from dynapoll.mirror.database import MARKER, Changes, Database, Row, identifier, normalised, to_json
from dynapoll.mirror.original import Item, Key

_COLUMN_TYPES = {"S": "text", "N": "numeric", "B": "bytea"}
# For each type of key, the SQL that converts its text in JSON to the column's type.
_FROM_JSON = {"S": "{}", "N": "({})::numeric", "B": "decode({}, 'base64')"}
# Connection parameters, which the address can override. With these we notice within about a minute
# that the server has vanished.
_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
    "tcp_user_timeout": 60_000,
    "fallback_application_name": "dynapoll mirror",
}
# These make the server notice as quickly that we have vanished, and free our lock for a standby.
_SESSION = {"tcp_keepalives_idle": 30, "tcp_keepalives_interval": 10, "tcp_keepalives_count": 3}
# An advisory lock's key is two numbers, and this is the first for all of ours. It spells "dyna".
_LOCK_CLASS = 0x64796E61
_WHICH_SESSION = "SELECT pg_backend_pid()"
# The seconds to wait for a pooler to serve a second client. A full pool in session mode never does.
_POOL_WAIT = 2


class Postgres(Database):
    """The primary key is a hash of the item's keys, which together can be too long for an index.

    The copy's lock is an advisory lock on the connection that writes, so a mirror that has lost its
    lock has also lost the means to write.
    """

    _errors = (psycopg.Error,)

    def __init__(self, address: str, table: str, key_types: Iterable[str]) -> None:
        self._params = _parse(address)
        place = ":".join(str(self._params[p]) for p in ("host", "port") if p in self._params)
        super().__init__(f"postgresql://{place}/{self._params.get('dbname', '')}", table, key_types)

    def connect(self, *, read_only: bool) -> None:
        self._db = self._closing.enter_context(contextlib.closing(self._open()))
        # A reader may share its session with a pooler's other clients, so it changes nothing in it.
        # It prepares no statement, and runs each one after BEGIN READ ONLY.
        if read_only:
            self._db.read_only, self._db.prepare_threshold = True, None
        if (encoding := self._db.info.parameter_status("server_encoding")) != "UTF8":
            raise InputError(
                f"The database {self.name} has the encoding {quoted(encoding)}, which can't hold "
                "every item. Use one that was created with ENCODING 'UTF8'."
            )
        if not read_only:
            if self._is_session_shared():
                raise InputError(
                    f"{self.name} is a pooler that passes one connection between clients, so the "
                    "mirror can't hold its lock. Connect directly, or through a pooler in session "
                    "mode."
                )
            for setting, value in _SESSION.items():
                self.execute("SELECT set_config($1, $2, false)", setting, str(value))
        # The lock is named after the table and the schema that has it, or will have. The user's
        # first schema won't do, because two users can reach one table by different search paths.
        [(schema,)] = self.execute(
            "SELECT coalesce(min(nspname::text), current_schema()) FROM pg_class "
            "JOIN pg_namespace ON pg_namespace.oid = relnamespace "
            "WHERE pg_class.oid = to_regclass($1)",
            self._quoted,
        )
        digest = hashlib.sha256(to_json([schema, self.table])).digest()
        self._lock = _LOCK_CLASS, int.from_bytes(digest[:4]) >> 1 or 1

    def _open(self) -> psycopg.Connection[Any]:
        params: dict[str, Any] = _DEFAULTS | self._params | {"client_encoding": "UTF8"}
        # A raw cursor leaves alone any % in a table's name.
        return psycopg.connect(**params, autocommit=True, cursor_factory=psycopg.RawCursor)

    def _is_session_shared(self) -> bool:
        """Returns whether a pooler moves us between sessions, or lends ours to another client."""

        def our_session() -> int:
            return int(self._db.execute(_WHICH_SESSION, prepare=False).fetchall()[0][0])

        # A pooler greets its clients with a made-up process id.
        if (ours := our_session()) == self._db.info.backend_pid:
            return False
        # A busy pool, or one that takes turns, soon gives us another session.
        if any(our_session() != ours for _ in range(10)):
            return True
        # A quiet one gives the session that was freed last to the next client.
        with (
            contextlib.suppress(psycopg.OperationalError),
            contextlib.closing(self._open()) as other,
        ):
            other.pgconn.send_query(_WHICH_SESSION.encode())
            if select.select([other], [], [], _POOL_WAIT)[0] and (got := other.pgconn.get_result()):
                return bool(got.ntuples) and got.get_value(0, 0) == b"%d" % ours
        return False

    def execute(self, statement: str, *params: object) -> Sequence[Any]:
        with self._db.transaction() if self._db.read_only else contextlib.nullcontext():
            cursor = self._db.execute(statement, params)
            return cursor.fetchall() if cursor.description else ()

    def transaction(self) -> contextlib.AbstractContextManager[object]:
        return self._db.transaction()

    def now(self) -> float:
        return float(self.execute("SELECT extract(epoch FROM clock_timestamp())")[0][0])

    def try_lock(self) -> bool:
        return bool(self.execute("SELECT pg_try_advisory_lock($1, $2)", *self._lock)[0][0])

    def is_locked(self) -> bool:
        held = self.execute(
            "SELECT 1 FROM pg_locks JOIN pg_database ON pg_database.oid = database "
            "WHERE locktype = 'advisory' AND datname = current_database() "
            "AND classid = $1 AND objid = $2 AND objsubid = 2",
            *self._lock,
        )
        return bool(held)

    def lock_schema(self) -> None:
        self.execute("SELECT pg_advisory_xact_lock($1, 0)", _LOCK_CLASS)

    def has_marker(self, table: str) -> bool | None:
        found = self.execute(
            "SELECT EXISTS (SELECT FROM pg_constraint WHERE conrelid = oid_ AND conname = $2) "
            "FROM to_regclass($1) AS oid_ WHERE oid_ IS NOT NULL",
            identifier(table),
            MARKER,
        )
        return bool(found[0][0]) if found else None

    def create_table(self) -> None:
        partition_type, sort_type, *_ = (*map(_COLUMN_TYPES.get, self._key_types), "text")
        self.execute(
            f"CREATE TABLE {self._quoted} (partition_key {partition_type} NOT NULL, "
            f"sort_key {sort_type}, item jsonb NOT NULL, generation bigint NOT NULL, "
            f"key_hash bytea PRIMARY KEY, CONSTRAINT {MARKER} CHECK (generation >= 0))"
        )
        # A B-tree entry is limited to 2,704 bytes. Two keys together can exceed that, so each has
        # its own index. So can one text key whose NULs were replaced, so text uses SP-GiST, which
        # has no such limit.
        for column, kind in zip(("partition_key", "sort_key"), self._key_types, strict=False):
            method = "spgist" if kind == "S" else "btree"
            self.execute(f"CREATE INDEX ON {self._quoted} USING {method} ({column})")

    def write(self, changes: Changes) -> None:
        if gone := [_hash(key) for key, change in changes.items() if change is None]:
            self.execute(f"DELETE FROM {self._quoted} WHERE key_hash = ANY($1)", gone)
        # The rows go as one JSON document, which takes far less time than a parameter for each.
        if rows := [(*key, *change, _hash(key)) for key, change in changes.items() if change]:
            partition_key, sort_key, *_ = (*map(_FROM_JSON.__getitem__, self._key_types), "{}")
            self.execute(
                f"INSERT INTO {self._quoted} (partition_key, sort_key, item, generation, key_hash) "
                f"SELECT {partition_key.format('r ->> 0')}, {sort_key.format('r ->> 1')}, r -> 2, "
                "(r ->> 3)::bigint, decode(r ->> 4, 'base64') "
                "FROM jsonb_array_elements($1::jsonb) AS r ON CONFLICT (key_hash) "
                "DO UPDATE SET item = excluded.item, generation = excluded.generation",
                _json_without_nul(rows),
            )

    def rows(self, limit: int | None = None) -> Iterator[Row]:
        if limit:
            # The index passes over deleted rows more quickly than a scan of the table would.
            yield from map(_row, self.execute(f"{self._select} ORDER BY key_hash LIMIT $1", limit))
            return
        with (
            self._db.transaction(),
            self._db.cursor() as cursor,
            contextlib.closing(cursor.stream(self._select)) as found,  # type: ignore[type-var]
        ):
            yield from map(_row, found)

    def find(self, row_id: bytes) -> Row | None:
        return next(map(_row, self.execute(f"{self._select} WHERE key_hash = $1", row_id)), None)

    def row_for(self, key: Key, item: Item) -> Row:
        columns = (part.replace("\0", "\ufffd") if isinstance(part, str) else part for part in key)
        return _row((_hash(key), *columns, _json_without_nul(item)))

    @property
    def _select(self) -> str:
        return f"SELECT key_hash, partition_key, sort_key, item::text FROM {self._quoted}"


def _row(columns: Sequence[Any]) -> Row:
    key_hash, partition_key, sort_key, item = columns
    return Row(key_hash, (normalised(partition_key), normalised(sort_key)), item)


def _hash(key: Key) -> bytes:
    """Returns a row's primary key. This is part of the stored format, and must not change.

    The keys are hashed before any NUL is replaced, so two different keys never share a row.
    """
    return hashlib.sha256(to_json((normalised(key[0]), normalised(key[1])))).digest()


def _json_without_nul(value: object) -> str:
    text = to_json(value).decode()
    if "\\u0000" not in text:
        return text
    text = to_json(_with_distinct_names(value)).decode()
    # Escaped backslashes are put aside first, because the text \u0000 is not a NUL.
    return text.replace("\\\\", "\0").replace("\\u0000", "\ufffd").replace("\0", "\\\\")


def _with_distinct_names(value: object) -> object:
    """Replaces each NUL in an attribute's name, and adds U+FFFD until no other has that name."""
    if isinstance(value, list | tuple):
        return list(map(_with_distinct_names, value))
    if not isinstance(value, dict):
        return value
    renamed: dict[str, object] = {}
    for name in sorted(value, key=lambda name: ("\0" in name, name)):
        free = name.replace("\0", "\ufffd")
        while free in renamed:
            free += "\ufffd"
        renamed[free] = _with_distinct_names(value[name])
    return renamed


def _parse(address: str) -> dict[str, Any]:
    """Returns the address's connection parameters. Raises ``InputError`` if it is malformed.

    In a malformed address, a piece of the password can be misread as the host, the port or the
    database, which messages would then show. So such an address is refused, and is never quoted.
    """
    scheme, _, rest = address.partition("://")
    with contextlib.suppress(psycopg.Error, ValueError):
        params = conninfo_to_dict(f"{scheme.lower()}://{rest}")
        has_a_port = re.fullmatch("[0-9,]*", str(params.get("port", "")))
        # With & or ; in place of ?, a password becomes part of the database's name.
        has_a_stray = any("password=" in str(value).lower() for value in params.values())
        if has_a_port and not has_a_stray and not re.search("[@/?].*@", rest):
            return params
    raise InputError(
        "The PostgreSQL address is malformed. Write it as postgresql://USER:PASSWORD@HOST:PORT/"
        "DATABASE, with any special character of the password encoded, such as %40 for @ and %2F "
        "for /. Or leave the password out, and set PGPASSWORD."
    )
