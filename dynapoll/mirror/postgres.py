"""Stores a copy in PostgreSQL, which can't hold the character NUL, so U+FFFD takes its place."""

import contextlib
import hashlib
import re
import secrets
import select
import threading
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

import psycopg
from psycopg import errors, sql
from psycopg.conninfo import conninfo_to_dict

from dynapoll._util.text import printable, quoted
from dynapoll.errors import InputError
from dynapoll.mirror.columns import Column
from dynapoll.mirror.database import (
    KEY_COLUMNS,
    MARKER,
    Changes,
    Database,
    Row,
    identifier,
    normalised,
    to_json,
)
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
# Keepalives alone don't start while the server has sent something that isn't acknowledged.
_SESSION = {
    "tcp_keepalives_idle": 30,
    "tcp_keepalives_interval": 10,
    "tcp_keepalives_count": 3,
    "tcp_user_timeout": 60_000,
}
# An advisory lock's key is two numbers, and this is the first for all of ours. It spells "dyna".
_LOCK_CLASS = 0x64796E61
_WHICH_SESSION = "SELECT pg_backend_pid()"
# The seconds to wait for a pooler to serve a second client. A full pool in session mode never does.
_POOL_WAIT = 2
# The seconds after which a commit counts as blocked.
_BLOCKED_AFTER = 5
# One statement of a sweep covers this many of the table's pages, of 8 KB each.
_SWEEP_PAGES = 256
# A B-tree entry is limited to 2,704 bytes, and two keys can have 3,072. This leaves room for the
# entry's headers, and for a number.
_LONGEST_INDEXED = 2600
_KEYS_INDEX = "dynapoll_keys_"
_COLUMNS = "(partition_key, sort_key, item, generation, key_hash)"
# For each kind of column, what jsonb_typeof answers, and the SQL for a value of that kind.
_FROM_ITEM = {
    "number": ("'number'", "(item -> {})::numeric"),
    "text": ("'string'", "item ->> {}"),
    "boolean": ("'boolean'", "(item -> {})::boolean"),
    "json": ("'object', 'array'", "item -> {}"),
}


class Postgres(Database):
    """The primary key is a hash of the item's keys, which together can be too long for an index.

    The copy's lock is an advisory lock on the connection that writes, so a mirror that has lost its
    lock has also lost the means to write.
    """

    _errors, _refusal = (psycopg.Error,), psycopg.IntegrityError

    def __init__(
        self, address: str, schema: str | None, table: str, key_types: Iterable[str]
    ) -> None:
        self._params = _parse(address)
        place = ":".join(str(self._params[p]) for p in ("host", "port") if p in self._params)
        super().__init__(
            f"postgresql://{place}/{self._params.get('dbname', '')}", schema, table, key_types
        )

    def connect(self, *, read_only: bool) -> None:
        self._db = self._closing.enter_context(contextlib.closing(self._open()))
        # A reader may share its session with a pooler's other clients, so it changes nothing in it.
        # It prepares no statement, and runs each one after BEGIN READ ONLY.
        if read_only:
            self._db.read_only, self._db.prepare_threshold = True, None
            if self.execute("SELECT pg_is_in_recovery()")[0][0]:
                raise InputError(
                    f"{self.name} is a read replica, which may be behind, and can't show whether a "
                    "mirror is running. Verify the copy on the primary."
                )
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
            [(self._process,)] = self.execute(_WHICH_SESSION)

    def _home(self) -> str:
        """Returns the schema that has the table, or will have."""
        [(schema,)] = self.execute(
            "SELECT coalesce(min(nspname::text), $2, current_schema()) FROM pg_class "
            "JOIN pg_namespace ON pg_namespace.oid = relnamespace "
            "WHERE pg_class.oid = to_regclass($1)",
            self._quoted,
            self._schema,
        )
        return str(schema)

    @property
    def _lock(self) -> tuple[int, int]:
        # Two users can reach one table by different search paths.
        digest = hashlib.sha256(to_json([self._home(), self.table])).digest()
        return _LOCK_CLASS, int.from_bytes(digest[:4]) >> 1 or 1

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
        if not self._db.read_only:
            return self._execute(statement, params)
        try:
            with self._db.transaction():
                return self._execute(statement, params)
        except psycopg.OperationalError:
            if not self._db.closed:
                raise
        # A reader is idle while it scans DynamoDB, so the server may have hung up on it.
        self.connect(read_only=True)
        with self._db.transaction():
            return self._execute(statement, params)

    def _execute(self, statement: str, params: Sequence[object]) -> Sequence[Any]:
        cursor = self._db.execute(statement, params)
        return cursor.fetchall() if cursor.description else ()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        is_over = threading.Event()
        threading.Thread(target=self._watch, args=[is_over], daemon=True).start()
        try:
            with self._db.transaction():
                yield
        finally:
            is_over.set()

    def _watch(self, is_over: threading.Event) -> None:
        """Says who is blocking a slow transaction. Only another connection can ask that."""
        told = None
        while not is_over.wait(_BLOCKED_AFTER):
            with contextlib.suppress(psycopg.Error), self._open() as other:
                blockers = other.execute(
                    "SELECT pid, usename, application_name FROM pg_stat_activity "
                    "WHERE pid = ANY(pg_blocking_pids($1)) ORDER BY pid",
                    [self._process],
                ).fetchall()
                if blockers and blockers != told:
                    told = blockers
                    who = "; ".join(
                        ", ".join(filter(None, [str(p), *rest])) for p, *rest in blockers
                    )
                    self.on_blocked(
                        f"The copy {self.place} is blocked by a lock of PostgreSQL's process "
                        f"{printable(who, 300)}. It carries on once that commits or rolls back."
                    )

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
            self.qualified(table),
            MARKER,
        )
        return bool(found[0][0]) if found else None

    def has_column(self, table: str, column: str) -> bool:
        query = "SELECT 1 FROM pg_attribute WHERE attrelid = to_regclass($1) AND attname = $2"
        return bool(self.execute(query, self.qualified(table), column))

    def create_table(self) -> None:
        partition_type, sort_type, *_ = (*map(_COLUMN_TYPES.get, self._key_types), "text")
        self.execute(
            f"CREATE TABLE {self._quoted} (partition_key {partition_type} NOT NULL, "
            f"sort_key {sort_type}, item jsonb NOT NULL, generation bigint NOT NULL, "
            f"key_hash bytea PRIMARY KEY, CONSTRAINT {MARKER} CHECK (generation >= 0))"
        )
        self._index_keys()

    def upgrade(self) -> None:
        # If a key is too long or the table too large, it keeps only its index for each key.
        with (
            contextlib.suppress(errors.ProgramLimitExceeded, errors.QueryCanceled),
            self._db.transaction(),
        ):
            self._index_keys()

    def _index_keys(self) -> None:
        name, columns = _KEYS_INDEX + secrets.token_hex(6), KEY_COLUMNS[: len(self._key_types)]
        self.execute(f"CREATE INDEX {name} ON {self._quoted} ({', '.join(columns)})")

    def _index_keys_apart(self) -> None:
        """Gives each key an index of its own, for good, because the two are too long for one."""
        for (index,) in self.execute(
            "SELECT indexrelid::regclass::text FROM pg_index JOIN pg_class ON oid = indexrelid "
            "WHERE indrelid = to_regclass($1) AND starts_with(relname, $2)",
            self._quoted,
            _KEYS_INDEX,
        ):
            # Under a time limit, a large copy could never get past this item.
            self.execute("SET LOCAL statement_timeout = 0")
            # Even one text key can be too long, once its NULs are replaced. SP-GiST has no limit.
            for column, kind in zip(KEY_COLUMNS, self._key_types, strict=False):
                if not self._has_index(column, method := "spgist" if kind == "S" else "btree"):
                    self.execute(f"CREATE INDEX ON {self._quoted} USING {method} ({column})")
            self.execute(f"DROP INDEX {index}")  # This keeps queries out, so it comes last.

    def _has_index(self, column: str, method: str) -> bool:
        """A copy of version 1 was made with an index for each key."""
        found = self.execute(
            "SELECT 1 FROM pg_index WHERE indrelid = to_regclass($1) "
            "AND pg_get_indexdef(indexrelid) LIKE $2",
            self._quoted,
            f"% USING {method} ({column})",
        )
        return bool(found)

    def write(self, changes: Changes, new: Set[Key] = frozenset()) -> None:
        if gone := [_hash(key) for key, change in changes.items() if change is None]:
            self.execute(f"DELETE FROM {self._quoted} WHERE key_hash = ANY($1)", gone)
        rows = {key: change for key, change in changes.items() if change}
        if any(map(_is_too_long, rows)):
            self._index_keys_apart()
        if new and self._copy_in(row for row in rows.items() if row[0] in new):
            rows = {key: change for key, change in rows.items() if key not in new}
        # The rows go as one JSON document, which takes far less time than a parameter for each.
        if rows:
            partition_key, sort_key, *_ = (*map(_FROM_JSON.__getitem__, self._key_types), "{}")
            self.execute(
                f"INSERT INTO {self._quoted} {_COLUMNS} "
                f"SELECT {partition_key.format('r ->> 0')}, {sort_key.format('r ->> 1')}, r -> 2, "
                "(r ->> 3)::bigint, decode(r ->> 4, 'base64') "
                "FROM jsonb_array_elements($1::jsonb) AS r ON CONFLICT (key_hash) "
                "DO UPDATE SET item = excluded.item, generation = excluded.generation",
                _json_without_nul([(*key, *change, _hash(key)) for key, change in rows.items()]),
            )

    def _copy_in(self, rows: Iterable[tuple[Key, tuple[Item, int | None]]]) -> bool:
        """Adds the rows with COPY, which the server works on while we encode the next ones.

        Adds none, and returns False, if one is there already or row-level security forbids COPY.
        """
        with (
            contextlib.suppress(errors.UniqueViolation, errors.FeatureNotSupported),
            self._db.transaction(),
        ):
            with self._db.cursor().copy(f"COPY {self._quoted} {_COLUMNS} FROM STDIN") as copy:
                for key, (item, generation) in rows:
                    copy.write_row(
                        (*map(_without_nul, key), _json_without_nul(item), generation, _hash(key))
                    )
            return True
        return False

    def sweep(self, generation: int) -> None:
        [(pages,)] = self.execute(
            "SELECT pg_relation_size(to_regclass($1)) / current_setting('block_size')::int",
            self._quoted,
        )
        for first in range(0, pages, _SWEEP_PAGES):
            self.execute(
                f"DELETE FROM {self._quoted} WHERE ctid >= $1::tid AND ctid < $2::tid "
                "AND generation <> $3",
                *(f"({first},0)", f"({first + _SWEEP_PAGES},0)", generation),
            )

    def scrub(self) -> str:
        return (
            f"Old versions of the rows of {self.place} stay on disk until you run VACUUM FULL on "
            "it, and in its WAL and backups until those expire."
        )

    def is_view_ours(self) -> bool | None:
        found = self.execute(
            "SELECT obj_description(oid_, 'pg_class') FROM to_regclass($1) AS oid_ "
            "WHERE oid_ IS NOT NULL",
            self._view,
        )
        return found[0][0] == f"{MARKER} {self.table}" if found else None

    def make_view(self, columns: Sequence[Column], keys: Sequence[str]) -> bool:
        values = ", ".join(f"{self._value(c, keys)} AS {identifier(c.name)}" for c in columns)
        with contextlib.suppress(errors.LockNotAvailable), self._db.transaction():
            # New queries of the view would queue behind us for as long as we waited.
            self.execute("SET LOCAL lock_timeout = '200ms'")
            self.check_view()
            self.execute(
                f"CREATE OR REPLACE VIEW {self._view} AS SELECT {values} FROM {self._quoted}"
            )
            self.execute(
                f"COMMENT ON VIEW {self._view} IS {self._literal(f'{MARKER} {self.table}')}"
            )
            return True
        return False

    @property
    def _view(self) -> str:
        """It is in the table's schema, which may not be the first on the search path."""
        return f"{identifier(self._home())}.{identifier(self.view)}"

    def _value(self, column: Column, keys: Sequence[str]) -> str:
        (types, value), name = _FROM_ITEM[column.kind], self._literal(column.attribute)
        typed = f"CASE WHEN jsonb_typeof(item -> {name}) IN ({types}) THEN {value.format(name)} END"
        return self._key_column(column, keys) or typed

    def _literal(self, text: str) -> str:
        return sql.Literal(text.replace("\0", "\ufffd")).as_string(self._db)

    def page(self, after: Any, limit: int) -> tuple[list[Row], Any]:
        # The index also passes over deleted rows more quickly than a scan of the table would.
        statement = f"{self._select} WHERE key_hash > $1 ORDER BY key_hash LIMIT $2"
        rows = list(map(_row, self.execute(statement, after or b"", limit)))
        return rows, rows and rows[-1].id

    def find(self, row_id: bytes) -> Row | None:
        return next(map(_row, self.execute(f"{self._select} WHERE key_hash = $1", row_id)), None)

    def row_for(self, key: Key, item: Item) -> Row:
        return _row((_hash(key), *map(_without_nul, key), _json_without_nul(item)))

    @property
    def _select(self) -> str:
        return f"SELECT key_hash, partition_key, sort_key, item::text FROM {self._quoted}"


def _row(columns: Sequence[Any]) -> Row:
    key_hash, partition_key, sort_key, item = columns
    return Row(key_hash, (normalised(partition_key), normalised(sort_key)), item)


def _is_too_long(key: Key) -> bool:
    size = 0
    for part in key:
        if isinstance(part, str):
            size += len(part.encode()) + 2 * part.count("\0")
        elif isinstance(part, bytes):
            size += len(part)
    return size > _LONGEST_INDEXED


def _hash(key: Key) -> bytes:
    """Returns a row's primary key. This is part of the stored format, and must not change.

    The keys are hashed before any NUL is replaced, so two different keys never share a row.
    """
    return hashlib.sha256(to_json((normalised(key[0]), normalised(key[1])))).digest()


def _without_nul(part: object) -> object:
    return part.replace("\0", "\ufffd") if isinstance(part, str) else part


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
