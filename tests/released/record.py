"""Writes what a release stores and accepts into a folder named for its version.

Run it once for each release, with that release's own code, and never edit what it wrote:

    git worktree add ../release COMMIT
    python3 -m venv ../release/.venv
    ../release/.venv/bin/pip install '../release[dev]'
    ../release/.venv/bin/python tests/released/record.py

It reaches only servers that it starts on loopback. The tests share its data and helpers.
"""

import contextlib
import importlib
import importlib.metadata
import inspect
import json
import os
import shutil
import tempfile
import threading
from decimal import Decimal
from pathlib import Path
from unittest import mock
from wsgiref.simple_server import make_server

import boto3
import click
from freezegun import freeze_time

import dynapoll
from dynapoll import cli
from dynapoll.changes import ChangesPoller, create_app, open_change_log
from dynapoll.dynamodb.embedded import EmbeddedDynamoDB
from dynapoll.testing import ManualClock

# For each kind of sort key: DynamoDB's name for it, and five keys in order.
KEYS = {
    "number": ("N", [-1, Decimal("0.5"), 2, Decimal("2.00000000000000000001"), 10**30]),
    "text": ("S", ["0", "007", "a", "é", "日"]),
    "binary": ("B", [b"\x00", b"\x00\xff", b"a", b"\xfb\xff", b"\xff"]),
}
TERMINAL = {"event_type": "workflow_error", "cost": Decimal("0.10"), "raw": b"\xff", "tags": {"x"}}
STORY = [
    ("task.created", "roof", {"title": "Mend the roof", "status": "todo", "project": "house"}),
    ("task.created", "pond", {"title": "Dig a pond", "status": "todo", "project": "garden"}),
    ("agent.assigned", "roof", {"agent": "Zoë"}),
    ("task.created", "gate", {"status": "todo", "project": "garden"}),
    ("task.archived", "gate", {}),
    ("task.completed", "roof", {}),
]
# Their callers are dynapoll's own.
_NOT_CONSTRUCTED = {"ChangeLog", "EmbeddedTable", "StopReason", "Subscription", "CheckpointStore"}


@contextlib.contextmanager
def serving(app):
    with make_server("127.0.0.1", 0, app) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def veritas(*comments):
    """A Veritas server with one task, and a comment on it at each of these seconds."""
    stamp = "2026-01-01T00:00:{:02}.000Z".format
    task = {"id": "roof", "status": "todo", "updated": stamp(0)}
    activity = [
        {"id": f"a{second}", "type": "comment_added", "taskId": "roof", "timestamp": stamp(second)}
        | {"details": {"author": "Zoë", "preview": f"Note {second}"}}
        for second in reversed(comments)
    ]
    changes = {"tasks": {"created": [], "updated": [task]}, "activity": activity}
    body = {"success": True, "data": {"until": stamp(comments[-1]), "changes": changes}}

    def app(environ, start_response):
        start_response("200 OK", [("Content-Type", "application/json")])
        return [json.dumps(body).encode()]

    return app


def events_table(kind):
    return dynapoll.get_dynamodb_resource().create_table(
        TableName=f"{kind}-keys",
        KeySchema=[
            {"AttributeName": "workflow_id", "KeyType": "HASH"},
            {"AttributeName": "timestamp", "KeyType": "RANGE"},
        ],
        AttributeDefinitions=[
            {"AttributeName": "workflow_id", "AttributeType": "S"},
            {"AttributeName": "timestamp", "AttributeType": KEYS[kind][0]},
        ],
        BillingMode="PAY_PER_REQUEST",
    )


def plain_client(endpoint_url):
    """One that takes and gives items as DynamoDB spells them."""
    session = boto3.Session("fake", "fake", region_name="us-east-1")
    return session.client("dynamodb", endpoint_url=endpoint_url)


def calls():
    """Each public name and member, with its parameters if it is to be called."""
    found = {}
    for package in ("dynapoll", "dynapoll.changes", "dynapoll.testing", "dynapoll.django"):
        module = importlib.import_module(package)
        for name in module.__all__:
            value, path = getattr(module, name), f"{package}:{name}"
            found[path] = None if name in _NOT_CONSTRUCTED else _parameters(value)
            for base in getattr(value, "__mro__", ()):
                if base.__module__.startswith("dynapoll"):
                    for member in (member for member in vars(base) if member[0] != "_"):
                        found[f"{path}.{member}"] = _parameters(getattr(value, member))
    return found


def _parameters(function):
    """Each as "KIND name" or "KIND name=default"."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in parameters
    ]


def commands():
    """For each command, what each flag takes, and its arguments by position."""
    from dynapoll.django import PollingCommand
    from dynapoll.django.management.commands.dynapoll_tail import Command

    found = dict(_click_commands("dynapoll", cli.main))
    for name, command in {"dynapoll_tail": Command, "PollingCommand": PollingCommand}.items():
        flags = found[name] = {}
        command().add_arguments(parser := mock.Mock())
        for spellings, options in parser.add_argument.call_args_list:
            flags |= dict.fromkeys(spellings, options.get("action", "required"))
    return found


def _click_commands(name, command):
    flags = {}
    for position, parameter in enumerate(command.params):
        if isinstance(parameter, click.Option):
            takes = "nothing" if parameter.is_flag else "values" if parameter.multiple else "value"
            flags |= dict.fromkeys(parameter.opts, "required" if parameter.required else takes)
        else:
            flags[f"argument {position + 1}"] = "required" if parameter.required else "optional"
    yield name, flags
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _click_commands(f"{name} {word}", subcommand)


def _write_json(name, document):
    """One line for each entry."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(document.items()))
    Path(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _workflow_checkpoint(kind):
    """The floor is the first key. The second and fourth are delivered, and the last is held."""
    table, keys, clock = events_table(kind), KEYS[kind][1], ManualClock()
    for key, fields in ((keys[1], {}), (keys[3], {}), (keys[4], TERMINAL)):
        table.put_item(Item={"workflow_id": "wf", "timestamp": key, **fields})
    with dynapoll.DynamoDbPollingService(table_name=table.name, clock=clock, linger=60) as service:
        service.subscribe(id)
        service.start_polling("wf", since=keys[0], checkpoint=f"workflow-{kind}.json")
        clock.advance(0)
        assert service.stats.events == 2


def _feed_checkpoint(app, name, since, **options):
    """Stop at the first change of a response."""
    with serving(app) as url, ChangesPoller(url, "dpk_sample-admin", **options) as poller:
        poller.subscribe(lambda change: poller.stop_polling())
        poller.start_polling(since, name)
        assert poller.wait(30) is dynapoll.StopReason.STOPPED


def _tell(log, story):
    with freeze_time("2026-01-01"):
        return [log.record(*change) for change in story]


def _write_all(endpoint_url):
    _write_json("calls.json", calls())
    _write_json("commands.json", commands())
    for kind in KEYS:
        _workflow_checkpoint(kind)
    for name, flags in {"admin": ["--write"], "gardener": ["--project", "garden"]}.items():
        with mock.patch("secrets.token_urlsafe", return_value=f"sample-{name}"):
            cli.main(["changes", "add-key", name, *flags], standalone_mode=False)
    with open_change_log("changes.db") as log:
        first, *_ = _tell(log, STORY[:4])
        _feed_checkpoint(create_app(log), "feed-native.json", first.timestamp)
        _tell(log, STORY[4:])
    _feed_checkpoint(veritas(1, 2, 3), "feed-veritas.json", "2026-01-01", dialect="veritas")
    with open_change_log("dynamodb://changes") as log:
        _tell(log, STORY)
    client = plain_client(endpoint_url)
    table = client.describe_table(TableName="changes")["Table"]
    definition = {name: table[name] for name in ("TableName", "KeySchema", "AttributeDefinitions")}
    definition["LocalSecondaryIndexes"] = [
        {name: index[name] for name in ("IndexName", "KeySchema", "Projection")}
        for index in table["LocalSecondaryIndexes"]
    ]
    items = client.scan(TableName="changes")["Items"]
    _write_json("changes-dynamodb.json", {"table": definition, "items": items})


def main():
    folder = Path(__file__).resolve().with_name(importlib.metadata.version("dynapoll"))
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        EmbeddedDynamoDB() as server,
    ):
        dynapoll.configure(**server.settings)
        _write_all(server.endpoint_url)
        shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns("*.lock"))


if __name__ == "__main__":
    main()
