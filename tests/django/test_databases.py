"""``DatabaseCheckpoint`` on real databases. Django is global, so it runs in children."""

import os
import sys
from importlib.util import find_spec
from itertools import product

import django
import pytest

from tests.conftest import need
from tests.django.crash_scenario import BLOWS, Commands, project_environment
from tests.support.mariadb import find_mariadb, mariadb
from tests.support.servers import ROOT, complete


@pytest.fixture(scope="module")
def mariadb_port():
    need(find_mariadb(), "MariaDB: its server, and PyMySQL")
    with mariadb() as port:
        yield port


@pytest.mark.parametrize(
    ("suite", "database"),
    [
        *product(
            ["commands", "transaction", "batches", "contract"], ["sqlite", "postgres", "mariadb"]
        ),
        ("handlers", "postgres"),
        ("pool", "postgres"),
        ("feed", "sqlite"),
    ],
)
def test_inside_a_project(suite, database, request):
    cluster = request.getfixturevalue("cluster") if database == "postgres" else None
    port = request.getfixturevalue("mariadb_port") if database == "mariadb" else ""
    path = ROOT / f"tests/django/inside_{suite}.py"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-o", "addopts=", path]
    environment = os.environ | project_environment(cluster, port)
    if suite == "pool":
        need(django.VERSION >= (5, 1) and find_spec("psycopg_pool"), "Django 5.1 and psycopg-pool")
        environment["MIRROR_POOL_SIZE"] = "1"
    result = complete(command, 300, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_row_is_written_once_through_every_kind_of_crash(cluster):
    damage = Commands(cluster).run(800, BLOWS).damage()
    assert (damage.lost, damage.repeats) == (0, 0)
