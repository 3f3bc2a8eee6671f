"""A throw-away PostgreSQL cluster on loopback, and a pooler to put in front of it."""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.servers import ROOT, eventually, free_port, process

# PostgreSQL and PgBouncer refuse to run as root.
_USER = "nobody" if os.geteuid() == 0 else None


def find_postgres():
    """The folder of the server's programs, if the driver is there too."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    return importlib.util.find_spec("psycopg") and found and Path(found).resolve().parent


class Cluster:
    def __init__(self, folder):
        self.port = free_port()
        self._folder = folder
        if _USER:
            shutil.chown(folder, _USER)
        self._run(
            "initdb", "--no-sync", "--auth=trust", "-U", "postgres", "-E", "UTF8", "--no-locale"
        )

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off"
        self._run("pg_ctl", "start", "-o", options, "-l", f"{self._folder}/data/log")

    def stop(self):
        """As in a crash: sessions are cut off, and the next start recovers."""
        self._run("pg_ctl", "stop", "-m", "immediate")

    def become_replica(self):
        Path(self._folder, "data/standby.signal").touch()
        self._run("pg_ctl", "restart", "-l", f"{self._folder}/data/log")

    def query(self, sql):
        import psycopg

        with psycopg.connect(host="127.0.0.1", port=self.port, user="postgres") as connection:
            return connection.execute(sql).fetchall()

    def _run(self, program, *arguments):
        command = [find_postgres() / program, "-D", f"{self._folder}/data", *arguments]
        subprocess.run(command, user=_USER, cwd=self._folder, stdout=subprocess.DEVNULL, check=True)


@contextlib.contextmanager
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(folder)
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.stop()


def find_pgbouncer():
    folders = [ROOT / ".ci/pgbouncer/usr/sbin", "/usr/sbin", os.environ["PATH"]]
    return shutil.which("pgbouncer", path=os.pathsep.join(map(str, folders)))


@contextlib.contextmanager
def pgbouncer(copy, **settings):
    """Gives the address of the copy's database through a PgBouncer with these settings."""
    port = free_port()
    settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": ""}
    lines = [
        "[databases]",
        f"* = host=127.0.0.1 port={copy.cluster.port} user=postgres",
        "[pgbouncer]",
        "auth_type = any",
        *(f"{name} = {value}" for name, value in settings.items()),
    ]

    def is_listening():
        assert child.poll() is None, "PgBouncer didn't start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "pgbouncer.ini")).write_text("\n".join(lines) + "\n")
        user = ["--user", _USER] if _USER else []
        with process([find_pgbouncer(), *user, file], stderr=subprocess.DEVNULL) as child:
            eventually(is_listening)
            yield copy.target.replace(f":{copy.cluster.port}/", f":{port}/")
