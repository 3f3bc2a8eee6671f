"""A table's stream on two servers that share no code, and under a real event source mapping."""

import io
import json
import uuid
import zipfile
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import attrs
import boto3
import pytest

import dynapoll
from dynapoll.streams.reader import Reader
from dynapoll.streams.requests import Decode, Scan
from dynapoll.testing import EventRecorder
from tests.conftest import Table
from tests.support.servers import eventually


@pytest.fixture
def ministack_table(ministack, monkeypatch):
    return Table(ministack, monkeypatch)


@pytest.fixture(params=["moto_table", "ministack_table"])
def table(request):
    return request.getfixturevalue(request.param)


def read(**options):
    return list(dynapoll.follow_table(timeout=30, until=lambda: True, interval=0.01, **options))


def make(view="NEW_AND_OLD_IMAGES", **types):
    """Another table, whose keys have these names and types."""
    return dynapoll.get_dynamodb_resource().create_table(
        TableName=f"other-{uuid.uuid4().hex}",
        KeySchema=[
            {"AttributeName": name, "KeyType": role}
            for name, role in zip(types, ["HASH", "RANGE"], strict=False)
        ],
        AttributeDefinitions=[{"AttributeName": n, "AttributeType": t} for n, t in types.items()],
        BillingMode="PAY_PER_REQUEST",
        **(
            {"StreamSpecification": {"StreamEnabled": True, "StreamViewType": view}} if view else {}
        ),
    )


def write_thrice(items, key):
    items.put_item(Item=key | {"n": 1, "blob": b"\xff\x00"})
    items.put_item(Item=key | {"n": Decimal("0.10000000000000000001")})
    items.delete_item(Key=key)


@pytest.mark.parametrize(
    ("types", "key"),
    [
        ({"workflow_id": "S", "timestamp": "N"}, {"workflow_id": "wf", "timestamp": 7}),
        ({"session": "S"}, {"session": "日本"}),
        ({"id": "N", "part": "B"}, {"id": 10**30, "part": b"\x00\xfe"}),
        ({"id": "B", "part": "N"}, {"id": b"\x00\xfe", "part": Decimal("1.5")}),
    ],
    ids=["usual", "no sort key", "number and binary", "binary and number"],
)
def test_each_write_comes_with_the_item_before(table, types, key):
    write_thrice(items := make(**types), key)
    events = read(table_name=items.name, since="oldest", actions="all")
    first = key | {"n": 1, "blob": b"\xff\x00"}
    second = key | {"n": Decimal("0.10000000000000000001")}
    assert [(e.action, e.data, e.previous) for e in events] == [
        ("insert", first, None),
        ("modify", second, first),
        ("remove", key, second),
    ]
    assert {(e.workflow_id, e.timestamp) for e in events} == {(*key.values(), None)[:2]}
    assert len({e.record_id for e in events}) == 3
    assert all(abs(datetime.now(UTC) - e.written_at) < timedelta(minutes=5) for e in events)


def test_a_checkpoint_repeats_nothing_and_loses_nothing(table):
    table.put(1, 2)
    assert [e.timestamp for e in read(since="oldest", checkpoint="place")] == [1, 2]
    table.put(3)
    assert [e.timestamp for e in read(since="oldest", checkpoint="place")] == [3]
    assert read(checkpoint="place") == []


def test_a_backfill_gives_what_is_older_than_the_stream_and_then_each_write(table):
    items = make(view=None, id="N")
    for number in (1, 2):
        items.put_item(Item={"id": number})
    with pytest.raises(dynapoll.SourceError, match="init --stream"):
        read(table_name=items.name)
    assert dynapoll.create_table(table_name=items.name, stream=True) is False
    with dynapoll.TablePoller(table_name=items.name, interval=0.01) as poller:
        recorder = EventRecorder(poller)
        poller.start_polling(backfill=True)
        recorder.wait_for(count=2, timeout=30)
        items.put_item(Item={"id": 0})
        recorder.wait_for(count=3, timeout=30)
    assert [(e.workflow_id, e.action) for e in recorder.in_key_order()] == [
        (0, "insert"),
        (1, "backfill"),
        (2, "backfill"),
    ]


@pytest.mark.parametrize("server", ["moto_table", "ministack_table", "dynalite_table"])
def test_the_segments_of_a_scan_give_each_item_once_between_them(request, server):
    """Dynalite has no streams, so this makes a backfill's requests without a run."""
    keys = {(f"wf-{n % 20}", n) for n in range(40)}
    request.getfixturevalue(server).put_items({"workflow_id": w, "timestamp": n} for w, n in keys)
    reader, names, found = Reader(dynapoll.load_config()), ("workflow_id", "timestamp"), []
    for segment in range(16):
        after = None
        while True:
            page = reader.read(Scan(names, after, segment, 16, 2))
            found += [
                (e.workflow_id, e.timestamp) for e in reader.read(Decode(names, page, 1)).events
            ]
            if (after := page.more) is None:
                break
    assert sorted(found) == sorted(keys)


def test_a_backfill_of_many_segments_stops_and_resumes_without_a_repeat(table):
    items = make(view=None, id="N")
    for number in range(40):
        items.put_item(Item={"id": number})
    dynapoll.create_table(table_name=items.name, stream=True)
    options, first = {"table_name": items.name, "checkpoint": "place"}, []
    for event in (loop := dynapoll.follow_table(30, backfill=True, interval=0.01, **options)):
        first.append(event)
        if len(first) == 17:
            loop.stop()
    assert sorted(event.workflow_id for event in first + read(**options)) == list(range(40))


def test_since_leaves_out_what_is_older(table):
    table.put(1)
    [first] = read(since="5m")
    later = first.written_at.replace(microsecond=0) + timedelta(seconds=1)
    eventually(lambda: datetime.now(UTC) > later)
    table.put(2)
    assert [e.timestamp for e in read(since=later)] == [2]
    with pytest.raises(dynapoll.SourceError, match="backfill"):
        read(since="25h")


def test_a_stream_of_keys_gives_keys_and_one_warning(table, caplog):
    write_thrice(items := make(view="KEYS_ONLY", id="S"), {"id": "a"})
    events = read(table_name=items.name, since="oldest", actions="all")
    assert [(e.data, e.previous) for e in events] == [({"id": "a"}, None)] * 3
    assert caplog.text.count("no new images") == 1


# It only records its input: ministack's Python may be unable to import our compiled dependencies.
FUNCTION = """
import json

def handler(batch, context):
    with open({out!r}, "a") as file:
        print(json.dumps(batch), file=file)
"""


def test_a_lambda_mapping_gives_the_events_that_a_poller_does(ministack_table):
    out, code = Path("events").absolute(), io.BytesIO()
    out.touch()
    with zipfile.ZipFile(code, "w") as archive:
        archive.writestr("function.py", FUNCTION.format(out=str(out)))
    items = dynapoll.get_dynamodb_resource().Table(ministack_table.name)
    aws_lambda = boto3.client("lambda", endpoint_url=ministack_table.endpoint_url)
    aws_lambda.create_function(
        FunctionName=items.name,
        Runtime="python3.12",
        Role="arn:aws:iam::000000000000:role/any",
        Handler="function.handler",
        Code={"ZipFile": code.getvalue()},
        Timeout=60,
    )
    mapping = aws_lambda.create_event_source_mapping(
        FunctionName=items.name,
        EventSourceArn=items.latest_stream_arn,
        StartingPosition="TRIM_HORIZON",
    )

    def batches():
        return list(map(json.loads, out.read_text().split("\n")[:-1]))

    try:
        dynapoll.emit("wf", "tool_call", operation="search")
        write_thrice(items, {"workflow_id": "other", "timestamp": 1})
        eventually(lambda: sum(len(batch["Records"]) for batch in batches()) >= 4, timeout=60)
    finally:
        aws_lambda.delete_event_source_mapping(UUID=mapping["UUID"])
        aws_lambda.delete_function(FunctionName=items.name)  # This ends its worker process.
    events = []
    handler = dynapoll.lambda_handler(events.append, actions="all")
    for batch in batches():
        handler(batch, None)
    # An event's repr has its class and every member, record_id among them.
    polled = [attrs.evolve(event, generation=None) for event in read(since="oldest", actions="all")]
    assert list(map(repr, events)) == list(map(repr, polled))
