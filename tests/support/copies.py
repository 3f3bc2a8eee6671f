"""The databases that a mirror writes to, as a user's own queries see them."""

import contextlib
import json
import sqlite3
import uuid
from decimal import Decimal


def parse(text):
    return json.loads(text, parse_float=Decimal)


class _Copy:
    def items(self, table="workflow_events"):
        """Every item, in an order that depends only on their content. None before it is made."""
        try:
            rows = self.query(f'SELECT CAST(item AS TEXT) FROM "{table}"')
        except self.errors:
            return None
        return in_order(parse(text) for (text,) in rows)


def in_order(items):
    return sorted(items, key=lambda item: json.dumps(item, sort_keys=True, default=float))


class SqliteCopy(_Copy):
    errors = sqlite3.OperationalError
    is_postgres = False

    def __init__(self, path):
        self.target = str(path)

    def query(self, sql, *params):
        with contextlib.closing(sqlite3.connect(self.target, 30)) as db, db:
            return db.execute(sql, params).fetchall()

    def script(self, sql):
        with contextlib.closing(sqlite3.connect(self.target, 30)) as db:
            db.executescript(sql)


class PostgresCopy(_Copy):
    """A new database in the cluster."""

    is_postgres = True

    def __init__(self, cluster, options=""):
        import psycopg

        self.cluster, self.errors = cluster, (psycopg.ProgrammingError, psycopg.OperationalError)
        server, name = f"postgresql://postgres:s3cret@127.0.0.1:{cluster.port}", uuid.uuid4().hex
        self.target = server
        self.query(f'CREATE DATABASE "{name}" {options}')
        self.target = f"{server}/{name}"

    def query(self, sql, *params):
        import psycopg

        with psycopg.connect(self.target, autocommit=True) as db:
            cursor = db.execute(sql.replace("?", "%s"), params or None)
            return cursor.fetchall() if cursor.description else []

    script = query
