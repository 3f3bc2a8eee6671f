import json
from datetime import timedelta
from pathlib import Path

import pytest

from dynapoll import Config, ConfigError, DynamoDbPollingService, configure, load_config


def write(name, document, encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(document, indent=2), encoding=encoding, newline="\r\n")


def test_defaults():
    config = load_config()
    assert (config.table_name, config.interval, config.max_backoff) == ("workflow-events", 0.5, 30)
    assert (config.recheck_after, config.sweep_every, config.remembered) == ((2, 60), 300, 100_000)
    assert config == Config()


def test_each_source_outranks_the_next(monkeypatch):
    write(".agentify/config.json", {"infrastructure": {"dynamodb": {"tableName": "agentify"}}})
    assert load_config().table_name == "agentify"
    write("dynapoll.json", {"table_name": "local-file"})
    assert load_config().table_name == "local-file"
    write("other.json", {"table_name": "named-file"})
    monkeypatch.setenv("DYNAPOLL_CONFIG", "other.json")
    assert load_config().table_name == "named-file"
    monkeypatch.setenv("DYNAPOLL_TABLE_NAME", "variable")
    assert load_config().table_name == "variable"
    configure(table_name="configured")
    assert load_config().table_name == "configured"
    assert load_config(table_name="argument").table_name == "argument"


def test_configure_adds_up_and_forgets():
    configure(interval=2)
    configure(linger=3)
    assert (load_config().interval, load_config().linger) == (2, 3)
    configure()
    assert load_config() == Config()


def test_the_file_takes_table_and_region_nested():
    write("dynapoll.json", {"infrastructure": {"dynamodb": {"tableName": "abc", "region": "eu-1"}}})
    assert (load_config().table_name, load_config().region) == ("abc", "eu-1")


def test_agentify_settings_resolve_one_by_one_and_skip_blanks():
    write(".agentify/infrastructure.json", {"workflow_events_table": "deployed", "region": " "})
    dynamodb = {"tableName": "planned", "region": "eu-west-1"}
    write(
        ".agentify/config.json",
        {"infrastructure": {"dynamodb": dynamodb}, "aws": {"profile": "dev"}, "x": 1},
    )
    config = load_config()
    assert (config.table_name, config.region, config.profile) == ("deployed", "eu-west-1", "dev")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_works(encoding):
    write("dynapoll.json", {"Table-Name": "events", "sort_key_prefix": "É#"}, encoding)
    assert (load_config().table_name, load_config().sort_key_prefix) == ("events", "É#")


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("interval", " 250ms ", 0.25),
        ("interval", "2 MIN", 120),
        ("interval", "", 0.5),
        ("recheck_after", "60; 2", (2, 60)),
        ("recheck_after", "2s 1m", (2, 60)),
        ("recheck_after", "[1.5]", (1.5,)),
        ("recheck_after", "off", ()),
        ("sweep_every", "None", None),
        ("remembered", "50_000", 50_000),
        ("stop_on_permanent_error", "YES", True),
        ("stop_on_permanent_error", "False", False),
        ("complete_types", "done, all done", ("done", "all done")),
        ("region", "EU-WEST-1\r", "eu-west-1"),
    ],
)
def test_variables_work_as_people_type_them(monkeypatch, name, typed, value):
    monkeypatch.setenv(f"DYNAPOLL_{name.upper()}", typed)
    assert getattr(load_config(), name) == value


def test_none_turns_off_what_can_be_off_and_otherwise_means_unset(monkeypatch):
    monkeypatch.setenv("DYNAPOLL_ENDPOINT_URL", "http://127.0.0.1:2")
    config = load_config(endpoint_url=None, sweep_every=None, linger=timedelta(minutes=1))
    assert (config.endpoint_url, config.sweep_every, config.linger) == (
        "http://127.0.0.1:2",
        None,
        60,
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("interval", 0),
        ("interval", "0,5"),
        ("interval", True),
        ("interval", float("nan")),
        ("linger", -1),
        ("max_interval", 0.1),
        ("jitter", 2),
        ("remembered", 1.5),
        ("remembered", "100,000"),
        ("table_name", "a b"),
        ("endpoint_url", "localhost:8000"),
        ("recheck_after", [2, "soon"]),
        ("error_types", "workflow_complete"),
        ("sort_key", "workflow_id"),
        ("session", "default"),
        ("stop_on_permanent_error", "maybe"),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(ConfigError, match=name):
        DynamoDbPollingService(**{name: value})


def test_errors_say_where_the_setting_came_from(monkeypatch):
    with pytest.raises(ConfigError, match=r"'intervall' in configure\(\). Did you mean 'interval'"):
        configure(intervall=1)
    monkeypatch.setenv("DYNAPOLL_TABLE", "x")
    with pytest.raises(ConfigError, match=r"variable DYNAPOLL_TABLE\. Did you mean 'table_name'"):
        load_config()
    write("dynapoll.json", {"interval": "soon"})
    with pytest.raises(ConfigError, match=r"interval in dynapoll\.json must be a number"):
        load_config()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"{,}",
        b"[]",
        b"\xff",
        b"[" * 9999,
        b'{"infrastructure": 1}',
        b'{"linger":1,"LINGER":2}',
    ],
    ids=range(7),
)
def test_a_malformed_file_is_named(content):
    Path("dynapoll.json").write_bytes(content)
    with pytest.raises(ConfigError, match=r"dynapoll\.json"):
        load_config()


def test_a_named_file_must_exist(monkeypatch):
    monkeypatch.setenv("DYNAPOLL_CONFIG", "gone.json")
    with pytest.raises(ConfigError, match=r"gone\.json \(named by DYNAPOLL_CONFIG\)"):
        load_config()


@pytest.mark.parametrize("service", ["", "API_", "TABLE_", "REGION_", "MAX_POOL_CONNECTIONS_"])
def test_the_variables_of_a_kubernetes_service_are_ignored(monkeypatch, service):
    ports = ["PORT", "PORT_80_TCP", "PORT_80_TCP_PROTO", "PORT_53_UDP_PORT", "PORT_9_SCTP_ADDR"]
    for name in ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP_ALT", *ports):
        monkeypatch.setenv(f"DYNAPOLL_{service}{name}", "tcp://127.0.0.1:1")
    assert load_config() == Config()


def test_variables_unlike_any_setting_are_ignored(monkeypatch):
    for name in ("VERSION", "IMAGE", "NAME", "LOG_LEVEL", ""):
        monkeypatch.setenv(f"DYNAPOLL_{name}", "1")
    assert load_config() == Config()


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("REGOIN", "region"),
        ("POLL_INTERVAL", "interval"),
        ("REGION_NAME", "region"),
        ("APIKEY", "DYNAPOLL_API_KEY"),
        ("CONFIG_FILE", "DYNAPOLL_CONFIG"),
    ],
)
def test_a_variable_that_is_a_near_miss_is_refused(monkeypatch, written, meant):
    monkeypatch.setenv(f"DYNAPOLL_{written}", "1")
    with pytest.raises(ConfigError, match=rf"DYNAPOLL_{written}\. Did you mean '{meant}'"):
        load_config()
