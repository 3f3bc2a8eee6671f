"""A setting means what its author meant, or is refused."""

from pathlib import Path

import pytest

from dynapoll import Config, ConfigError, load_config


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("interval", "5 minutes", 300),
        ("interval", "1h30m", 5400),
        ("interval", "1 Hour, 5 secs", 3605),
        ("interval", "1.5\N{NO-BREAK SPACE}s", 1.5),
        ("recheck_after", "2 seconds, 1m30s", (2, 90)),
        ("interval", '"2s"', 2),
        ("interval", '""', 0.5),
        ("table_name", "'orders'", "orders"),
        ("sort_key", '"SK"\r', "SK"),
        ("sort_key", "“SK”", "SK"),
        ("sort_key_prefix", '"EVT# "', "EVT# "),
        ("sort_key_prefix", "EVT#\r", "EVT#"),
        ("complete_types", '"done,over"', ("done", "over")),
        ("complete_types", '"done", "over"', ("done", "over")),
        ("complete_types", "('done', 'over')", ("done", "over")),
        ("complete_types", """'["done"]'""", ("done",)),
    ],
)
def test_a_variable_is_understood(monkeypatch, name, typed, value):
    monkeypatch.setenv(f"DYNAPOLL_{name.upper()}", typed)
    assert getattr(load_config(), name) == value


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        *((name, "100.000") for name in ("remembered", "retries", "max_pool_connections")),
        ("workers", "1.000"),
        ("sweep_every", "3.600"),
        ("interval", "1.500ms"),
        *(("interval", age) for age in ("6M", "1:30", "6 months", "1y", "1,5h")),
        *(("linger", age) for age in ("1.2.3s", "-0.5s", "5 parsecs")),
        ("recheck_after", "1m 30s"),
        ("sort_key_prefix", '"EVT'),
        ("complete_types", "done # or over"),
    ],
)
def test_a_variable_that_could_mean_two_things_is_refused(monkeypatch, name, typed):
    monkeypatch.setenv(variable := f"DYNAPOLL_{name.upper()}", typed)
    with pytest.raises(ConfigError, match=variable):
        load_config()


def test_a_number_in_the_file_is_read_as_it_was_written():
    Path("dynapoll.json").write_text('{"interval": 1.125, "remembered": 1e5}')
    assert load_config() == Config(interval=1.125)
    Path("dynapoll.json").write_text('{"remembered": 100.000}')
    with pytest.raises(ConfigError, match=r"remembered .* plain digits"):
        load_config()


@pytest.mark.parametrize("name", ["endpoint_url", "region", "table_name", "interval", "session"])
@pytest.mark.parametrize(
    "url",
    [
        "postgres://ann:hunter2@localhost/db",
        "ann:hunter2@localhost",
        "http://ann:p@ss/ 'hunter2'@localhost:port",
        f"ftp://ann:hunter2{'x' * 200}@localhost",
        "localhost/?password=hunter2",
    ],
)
def test_a_refused_value_is_shown_without_its_password(name, url):
    with pytest.raises(ConfigError, match="localhost") as caught:
        load_config(**{name: url})
    assert "hunter2" not in str(caught.value)


def test_a_url_for_the_file_is_shown_without_its_password(monkeypatch):
    monkeypatch.setenv("DYNAPOLL_CONFIG", "https://ann:hunter2@localhost/a.json")
    with pytest.raises(ConfigError, match=r"'https://\*\*\*@localhost/a.json'"):
        load_config()


def test_the_files_name_may_have_kept_its_quotes(monkeypatch):
    Path("my.json").write_text('{"interval": 2}')
    monkeypatch.setenv("DYNAPOLL_CONFIG", '"my.json"')
    assert load_config().interval == 2
