"""Several tables in one process, and the names that their copies get."""

import re
import sys
import urllib.request
from pathlib import Path

import pytest
from click.testing import CliRunner

from dynapoll.cli import main
from tests.mirror.conftest import Served, await_line, catch_up, item, mirror
from tests.support.copies import SqliteCopy
from tests.support.servers import complete, eventually, free_port
from tests.support.stream_hosts import on_loopback

BOTH = "--table", "orders", "--table", "User"


class Tables(dict):
    """Simulators by name. Each request goes to the one that it names."""

    latency = 0

    def answer(self, operation, body):
        name = re.search(rb'(?:"TableName": ?"|table/)([\w.-]+)', body)[1].decode()
        return self.get(name, self["orders"]).answer(operation, body)


@pytest.fixture
def tables(stack, monkeypatch):
    tables = Tables()
    for name in "orders", "User", "Orders", "orders-view", "user-items":
        table = tables[name] = Served(view=None)
        table.name = name
        table.turn_on()
        table.fill(1, source=name)
    monkeypatch.setenv("DYNAPOLL_ENDPOINT_URL", stack.enter_context(on_loopback(tables)))
    monkeypatch.setenv("DYNAPOLL_INTERVAL", "0.05")
    return tables


def test_each_table_has_its_own_copy_position_and_metrics(tables, copy, start):
    orders, users = tables["orders"], tables["User"]
    child = start(copy, *BOTH, "--metrics", port := free_port())
    await_line(child, "The backfill has finished"), await_line(child, "The backfill has finished")
    assert copy.query("SELECT source FROM orders_view") == [("orders",)]
    assert copy.query("SELECT source FROM user_items_view") == [("User",)]
    orders.fill(2)
    eventually(lambda: len(copy.items("orders")) == 2)
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        samples = re.findall("^dynapoll_.*", reply.read().decode(), re.MULTILINE)
    assert {re.search('table="(.*?)"', line)[1] for line in samples} == {"orders", "User"}

    users.failures["GetRecords"] = ["AccessDeniedException"]
    assert child.wait(20) == 3
    assert "User" in child.stderr.read().splitlines()[-1]

    orders.fill(3), users.fill(2)
    orders.calls.clear(), users.calls.clear()
    catch_up(copy, "--table", "User")
    assert (len(copy.items("orders")), len(copy.items("user_items"))) == (2, 2)
    assert orders.calls["Scan"] == users.calls["Scan"] == 0
    result = mirror(copy.target, "--verify", *BOTH)
    assert (result.exit_code, result.stdout) == (1, "missing\torders\twf\t3\n")


def test_into_names_each_table_and_an_existing_copy_keeps_a_reserved_name(tables, copy):
    catch_up(copy, *BOTH, "--into", "sales", "--into", "user", "--exclude", "source")
    tables["User"].fill(2)
    catch_up(copy, "--table", "User")
    assert (copy.items("sales"), copy.items("user")) == ([item(1)], [item(1), item(2)])
    assert copy.items("user_items") is None


def test_somebody_elses_table_of_the_reserved_name_is_no_obstacle(tables):
    (copy := SqliteCopy("copy.db")).query("CREATE TABLE user (name)")
    catch_up(copy, "--table", "User")
    assert copy.items("user_items") == [item(1, source="User")]


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--table", "orders"], 2, "given twice"),
        (["--table", "Orders"], 2, 'both use the name "orders"'),
        (["--table", "orders-view"], 2, 'both use the name "orders_view"'),
        (["--table", "user-items"], 2, 'both use the name "user_items"'),
        (["--into", "a", "--into", "A"], 2, 'both use the name "a"'),
        (["--into", "a"], 2, "once for each --table"),
        (["--table", "absent"], 3, "'absent'"),
    ],
)
def test_a_mistake_is_refused_before_any_table_is_copied(tables, flags, status, words):
    result = mirror("copy.db", "--no-follow", "--timeout", "5", *BOTH, *flags)
    assert (result.exit_code, words in result.stderr) == (status, True), result.stderr
    assert not Path("copy.db").exists()


@pytest.mark.parametrize("command", ["init", "emit wf done", "tail wf", "tail --all", "ls"])
def test_other_commands_refuse_a_second_table(tables, command):
    result = CliRunner().invoke(main, [*command.split(), *BOTH])
    assert (result.exit_code, "--table is given more than once" in result.stderr) == (2, True)


def test_a_django_command_refuses_a_second_table(tables):
    Path("project.py").write_text("INSTALLED_APPS = ['dynapoll.django']")
    command = [sys.executable, "-m", "django", "dynapoll_tail", "--settings=project", "--all"]
    result = complete([*command, *BOTH])
    assert (result.returncode, "--table is given more than once" in result.stderr) == (2, True)
