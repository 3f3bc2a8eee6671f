"""A password in a URL is never printed, wherever the URL was given."""

import os
import shlex
import traceback
from pathlib import Path

import pytest
from click.testing import CliRunner

import dynapoll
from dynapoll._util.text import without_password
from dynapoll.changes import open_change_log
from dynapoll.cli import main
from dynapoll.dynamodb.table import aws_command
from dynapoll.dynamodb.target import events_table
from tests.support.servers import free_port, run


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://ann:hunter2@db/shop", "postgresql://ann:***@db/shop"),
        ("redis://:hunter2@cache:6379/0", "redis://:***@cache:6379/0"),
        ("https://ann:h@u/n#t?e:r 2@db", "https://ann:***@db"),
        ("https://ann@corp.com:hunter2@db", "https://ann@corp.com:***@db"),
        ("https://ann:1234@db", "https://ann:***@db"),
        ("postgres:/ann:hunter2@db", "postgres:/ann:***@db"),
        ("http//ann:hunter2@db", "http//ann:***@db"),
        ("not 'ann:hunter2@db:8000'.", "not 'ann:***@db:8000'."),
        ("'redis://db?password=hunter2'", "'redis://db?password=***'"),
        ("postgres://db?PASSWORD=hunter2&user=ann", "postgres://db?PASSWORD=***&user=ann"),
        ("host=db password = 'hunter 2' user=ann", "host=db password = *** user=ann"),
        ("a://b:hunter2@c, then d://e:hunter2@f.", "a://b:***@c, then d://e:***@f."),
    ],
)
def test_a_password_is_hidden(text, shown):
    assert without_password(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://ann@db:5432/shop",
        "Denied at http://localhost:8000: arn:aws:sts::1:assumed-role/dev/ann@example.com",
        "http://[::1]:8000 refused ann@example.com",
        "dynamodb://checkpoints/user:ann@example.com",
        "user:ann@example.com",
    ],
)
def test_text_with_no_password_is_left_alone(text):
    assert without_password(text) == text


def with_password(url):
    return url.replace("://", "://ann:hunter2@")


@pytest.mark.parametrize(
    "command",
    [
        "tail wf --no-follow --checkpoint",
        "tail wf --no-follow --endpoint-url",
        "checkpoint show",
        "checkpoint delete",
        "changes record task.created a --store",
        "changes list-keys --keys",
    ],
)
@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ann:hunter2@127.0.0.1:1/shop",
        "postgresql:/ann:hunter2@127.0.0.1:1/shop",
        "redis://:hunter2@127.0.0.1:1",
        "redis://127.0.0.1:1?password=hunter2",
        "dynamodb://ann:hunter2@orders",
        "ann:hunter2@127.0.0.1:1",
        "host=127.0.0.1 password=hunter2",
        pytest.param(f"redis://:hunter2{'x' * 200}@127.0.0.1:1", id="long"),
    ],
)
def test_a_refused_address_is_not_printed_or_made_a_file(command, url):
    result = CliRunner().invoke(main, [*command.split(), url])
    assert (result.exit_code, "hunter2" in result.output, os.listdir()) == (2, False, [])


def test_a_stray_argument_is_printed_without_its_password():
    said = run("checkpoint", "show", "place", "redis://:hunter2@127.0.0.1:1").stderr
    assert "redis://:***@127.0.0.1:1" in said


def test_an_address_given_as_a_path_is_named_without_its_password(memory):
    path = Path("redis://:hunter2@127.0.0.1:1")
    for use in (
        lambda: list(dynapoll.follow("wf", checkpoint=path)),
        lambda: open_change_log(path),
    ):
        with pytest.raises(dynapoll.DynapollError) as caught:
            use()
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("variable", ["DYNAPOLL_ENDPOINT_URL", "AWS_ENDPOINT_URL"])
@pytest.mark.parametrize("host", ["127.0.0.1", "not_a_host"])
def test_an_endpoint_that_fails_has_no_password_in_its_traceback(monkeypatch, variable, host):
    monkeypatch.setenv(variable, with_password(f"http://{host}:{free_port()}"))
    with pytest.raises(dynapoll.SourceError) as caught:
        # botocore refuses a host with an underscore, so nothing is sent there.
        dynapoll.create_table() if host == "127.0.0.1" else dynapoll.get_dynamodb_resource()
    assert f"ann:***@{host}" in str(caught.value)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_an_endpoint_that_answers_is_named_without_its_password(dynapoll_table):
    url = with_password(dynapoll_table.endpoint_url)
    with pytest.raises(dynapoll.SourceError, match=r"no table .* at http://ann:\*\*\*@127"):
        dynapoll.emit(
            "wf", "note", config=dynapoll.load_config(endpoint_url=url, table_name="none")
        )


def test_settings_and_advice_show_no_password():
    config = dynapoll.load_config(endpoint_url=with_password("http://127.0.0.1:1"))
    assert "hunter2" not in repr(config)
    command = shlex.split(aws_command(events_table(config), "describe-table"))
    assert command[-1] == "http://ann:***@127.0.0.1:1"
