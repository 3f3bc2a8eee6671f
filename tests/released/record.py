"""Writes what a release stores into a folder named for its version.

Run it once for each release, while ``dynapoll/`` is that release's, and never edit what it wrote:

    git diff --exit-code COMMIT -- dynapoll && python -m tests.released.record

It reaches only servers that it starts on loopback. The tests share its data and helpers.
"""

import contextlib
import importlib.metadata
import itertools
import json
import os
import shutil
import sqlite3
import tempfile
import threading
from decimal import Decimal
from pathlib import Path
from unittest import mock
from wsgiref.simple_server import make_server

import boto3
from freezegun import freeze_time

import dynapoll
from dynapoll import cli
from dynapoll.changes import ChangesPoller, create_app, open_change_log
from dynapoll.dynamodb.embedded import EmbeddedDynamoDB
from dynapoll.testing import ManualClock
from tests.released import copies, failures, positions

RELEASES = ["0.1.0", "0.2.0", "0.3.0"]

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
# A trimmed log was told this, then trimmed, and then told the rest of the story.
BEFORE_THE_TRIM = [
    *STORY[:5],
    ("task.created", "shed", {"status": "todo", "project": "garden"}),
    ("task.deleted", "shed", {}),
]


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
    _write_table(endpoint_url, "changes", "changes-dynamodb.json")
    for location in ("trimmed.db", "dynamodb://trimmed"):
        with open_change_log(location) as log:
            _tell(log, BEFORE_THE_TRIM)
            log.trim(0)
            _tell(log, STORY[5:])
    _write_table(endpoint_url, "trimmed", "trimmed-dynamodb.json")
    _write_positions(endpoint_url)
    copies.record(Path.cwd())


def _write_positions(endpoint_url):
    delivered = {}
    for module in (positions, failures):
        for scene, store in itertools.product(module.SCENES, positions.STORES):
            _empty_the_long_workflow()
            run = module.stop_part_way, scene, store, endpoint_url
            delivered[f"{scene} {store}"] = positions.call_for(store, *run)
    _write_json("delivered.json", delivered)
    _write_table(endpoint_url, "checkpoints", "checkpoints-dynamodb.json")
    with contextlib.closing(sqlite3.connect("django.db")) as database:
        Path("checkpoints-django.sql").write_text("\n".join(database.iterdump()) + "\n")
    os.remove("django.db")


def _empty_the_long_workflow():
    table = dynapoll.get_dynamodb_resource().Table(positions.WORKFLOWS)
    with table.batch_writer() as batch:
        for item in table.scan()["Items"]:
            batch.delete_item({name: item[name] for name in ("workflow_id", "timestamp")})


def _write_table(endpoint_url, table_name, file_name):
    client = plain_client(endpoint_url)
    table = client.describe_table(TableName=table_name)["Table"]
    definition = {name: table[name] for name in ("TableName", "KeySchema", "AttributeDefinitions")}
    if indexes := table.get("LocalSecondaryIndexes"):
        definition["LocalSecondaryIndexes"] = [
            {name: index[name] for name in ("IndexName", "KeySchema", "Projection")}
            for index in indexes
        ]
    items = client.scan(TableName=table_name)["Items"]
    _write_json(file_name, {"table": definition, "items": items})


def main():
    folder = Path(__file__).resolve().with_name(importlib.metadata.version("dynapoll"))
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="fake",
        AWS_SECRET_ACCESS_KEY="fake",
        AWS_DEFAULT_REGION="us-east-1",
    )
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
