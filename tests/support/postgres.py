"""A throw-away PostgreSQL cluster on loopback."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.servers import free_port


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
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(folder, self._user)
        self._run(
            "initdb", "--no-sync", "--auth=trust", "-U", "postgres", "-E", "UTF8", "--no-locale"
        )

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k ''"
        self._run("pg_ctl", "start", "-o", options, "-l", f"{self._folder}/data/log")

    def stop(self):
        """As in a crash: sessions are cut off, and the next start recovers."""
        self._run("pg_ctl", "stop", "-m", "immediate")

    def query(self, sql):
        import psycopg

        with psycopg.connect(host="127.0.0.1", port=self.port, user="postgres") as connection:
            return connection.execute(sql).fetchall()

    def _run(self, program, *arguments):
        command = [find_postgres() / program, "-D", f"{self._folder}/data", *arguments]
        subprocess.run(
            command, user=self._user, cwd=self._folder, stdout=subprocess.DEVNULL, check=True
        )


@contextlib.contextmanager
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(folder)
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.stop()
