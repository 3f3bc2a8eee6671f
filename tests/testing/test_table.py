"""The testing kit, with a table's poller."""

import os
import queue
import subprocess
import sys
from datetime import datetime, timedelta

import boto3
import pytest
from botocore.config import Config

import dynapoll
from dynapoll.testing import EventRecorder
from tests.support.servers import free_port, process


@pytest.mark.parametrize("backfill", [False, True])
def test_an_outage_is_waited_out_on_a_manual_clock(dynapoll_table, clock, backfill):
    with dynapoll.TablePoller(clock=clock, scan_rate=375) as poller:  # That is one segment.
        recorder = EventRecorder(poller)
        dynapoll_table.fail_next(6)
        poller.start_polling(backfill=backfill)
        dynapoll_table.put({"workflow_id": "wf", "timestamp": 1})
        clock.advance(62)
        assert len(recorder.events) == 1
    # A backfill's scan and the stream share the failures, and each backs off alone.
    waits = [1, 1, 2, 2, 4, 4] if backfill else [1, 2, 4, 8, 16, 30]
    assert sorted(error.retry_in for error in recorder.errors) == waits


def test_key_order_goes_workflow_by_workflow(dynapoll_table, clock):
    keys = [("b", 1), ("a", 3), ("a", 2)]
    dynapoll_table.put(*({"workflow_id": name, "timestamp": stamp} for name, stamp in keys))
    with dynapoll.TablePoller(clock=clock) as poller:
        recorder = EventRecorder(poller)
        poller.start_polling(since="oldest")
        clock.advance(0)
    assert [event.key for event in recorder.in_key_order()] == ["a:2", "a:3", "b:1"]


def test_a_child_process_reads_the_fixtures_stream(monkeypatch, request):
    monkeypatch.setenv("AWS_ENDPOINT_URL_DYNAMODB_STREAMS", "http://127.0.0.1:1")
    request.getfixturevalue("dynapoll_table").put({"workflow_id": "wf", "timestamp": 1})
    script = "import dynapoll; print(next(dynapoll.follow_table(10, since='oldest')).key)"
    with process([sys.executable, "-c", script]) as child:
        assert child.stdout.readline() == "wf:1\n"


def test_idle_polls_do_not_pile_up_in_the_server(dynapoll_table):
    streams = boto3.client("dynamodbstreams", endpoint_url=dynapoll_table.endpoint_url)
    arn = dynapoll.get_dynamodb_resource().Table(dynapoll_table.name).latest_stream_arn
    [shard] = streams.describe_stream(StreamArn=arn)["StreamDescription"]["Shards"]
    first = latest = streams.get_shard_iterator(
        StreamArn=arn, ShardId=shard["ShardId"], ShardIteratorType="TRIM_HORIZON"
    )["ShardIterator"]
    for _ in range(101):
        latest = streams.get_records(ShardIterator=latest)["NextShardIterator"]
    with pytest.raises(streams.exceptions.ExpiredIteratorException):
        streams.get_records(ShardIterator=first)


def test_env_sends_a_plain_boto3_child_to_the_table(dynapoll_table):
    script = """if True:
        import boto3, os, sys
        dynamodb = boto3.resource("dynamodb")
        assert dynamodb.meta.client.meta.endpoint_url == sys.argv[1]
        item = {"workflow_id": "wf", "timestamp": 1, "event_type": "workflow_complete"}
        dynamodb.Table(os.environ["DYNAPOLL_TABLE_NAME"]).put_item(Item=item)
    """
    ambient = {"AWS_DEFAULT_REGION": "eu-west-1", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"}
    command = [sys.executable, "-c", script, dynapoll_table.endpoint_url]
    subprocess.run(command, env=os.environ | ambient | dynapoll_table.env, check=True, timeout=60)
    assert [event.key for event in dynapoll.follow("wf", 10)] == ["wf:1"]


def test_plain_boto3_reaches_the_table_here_and_in_a_child(monkeypatch, request):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    monkeypatch.setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true")
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", boto3.Session("own", "own", None, "eu-west-1"))
    table = request.getfixturevalue("dynapoll_table")
    clients = [boto3.client("dynamodb"), boto3.client("dynamodbstreams")]
    # This comes before any request, so that none can go anywhere else.
    assert [client.meta.endpoint_url for client in clients] == [table.endpoint_url] * 2
    assert clients[0].list_tables()["TableNames"] == [table.name]
    script = "import boto3; m = boto3.client('dynamodb').meta; print(m.endpoint_url, m.region_name)"
    with process([sys.executable, "-c", script]) as child:
        assert child.stdout.read().split() == [table.endpoint_url, "us-east-1"]


def test_a_client_that_was_made_for_aws_sends_nothing(monkeypatch, request):
    # A closed port on loopback stands in for AWS.
    aws = f"http://127.0.0.1:{free_port()}"
    monkeypatch.setattr("dynapoll.dynamodb.resource.is_aws", lambda url: url.startswith(aws + "/"))
    client = boto3.client("dynamodb", endpoint_url=aws, config=Config(retries={"max_attempts": 0}))
    request.getfixturevalue("dynapoll_table")
    with pytest.raises(pytest.fail.Exception, match="points at AWS"):
        client.list_tables()


def item(stamp):
    return {"workflow_id": "wf", "timestamp": stamp}


def stamps_read(**options):
    events = dynapoll.follow_table(30, until=lambda: True, interval=0.01, **options)
    return [event.timestamp for event in events]


def test_a_checkpoint_meets_each_gap_and_only_the_unread_records_are_lost(dynapoll_table):
    dynapoll_table.put(item(1))
    assert stamps_read(since="oldest", checkpoint="place") == [1]
    for lost, later in (2, 3), (4, 5):
        dynapoll_table.put(item(lost))
        dynapoll_table.cause_gap()
        dynapoll_table.put(item(later))
        with pytest.raises(dynapoll.SourceError) as stopped:
            stamps_read(checkpoint="place")
        assert stopped.value.code == "Gap"
        assert stamps_read(checkpoint="place", on_gap="skip") == [later]
    assert stamps_read(since="oldest") == [5]
    assert sorted(stamps_read(backfill=True)) == [1, 2, 3, 4, 5]


def test_a_running_poller_meets_a_gap_within_moments(dynapoll_table, clock):
    with dynapoll.TablePoller(clock=clock, on_gap="skip", interval=1, max_interval=1) as poller:
        recorder = EventRecorder(poller)
        poller.start_polling()
        clock.advance(35)  # By now it lists the shards only seldom.
        dynapoll_table.put(item(1))
        dynapoll_table.cause_gap()
        dynapoll_table.put(item(2))
        clock.advance(3)
    assert [error.code for error in recorder.errors] == ["Gap"]
    assert [event.timestamp for event in recorder.events] == [2]


def test_a_running_poller_heals_a_copy_after_each_gap(dynapoll_table):
    table = dynapoll.get_dynamodb_resource().Table(dynapoll_table.name)
    rows, complete, errors = {}, queue.Queue(), []

    def store(event):
        rows[event.sort_key] = event.generation

    def sweep(generation):
        complete.put({stamp for stamp, marked in rows.items() if marked >= generation})

    dynapoll_table.put(item(1), item(2), item(3))
    with dynapoll.TablePoller(on_gap="backfill", actions="all", interval=0.01) as poller:
        poller.subscribe(store, on_error=errors.append, on_backfilled=sweep)
        poller.start_polling(backfill=True)
        assert complete.get(timeout=30) == {1, 2, 3}
        for deleted, left in (1, {2, 3}), (2, {3}):
            table.delete_item(Key=item(deleted))
            dynapoll_table.cause_gap()
            assert complete.get(timeout=30) == left
    assert [error.code for error in errors] == ["Gap", "Gap"]


def test_a_gap_leaves_the_reach_of_since_and_the_coming_failures_alone(dynapoll_table):
    table = dynapoll.get_dynamodb_resource().Table(dynapoll_table.name)
    before = datetime.fromisoformat(table.latest_stream_label)
    dynapoll_table.fail_next(1, "AccessDeniedException")
    dynapoll_table.cause_gap()
    table.reload()
    assert datetime.fromisoformat(table.latest_stream_label) - before == timedelta(microseconds=1)
    with pytest.raises(table.meta.client.exceptions.ClientError, match="AccessDenied"):
        table.scan()


def test_an_update_that_makes_an_item_is_one_insert(dynapoll_table):
    table = dynapoll.get_dynamodb_resource().Table(dynapoll_table.name)
    add = {"UpdateExpression": "ADD n :one", "ExpressionAttributeValues": {":one": 1}}
    table.update_item(Key=item(1), **add)
    table.update_item(Key=item(1), **add)
    with pytest.raises(table.meta.client.exceptions.ConditionalCheckFailedException):
        table.update_item(Key=item(2), ConditionExpression="attribute_exists(n)", **add)
    table.meta.client.transact_write_items(
        TransactItems=[{"Update": {"TableName": table.name, "Key": item(3), **add}}]
    )
    events = dynapoll.follow_table(30, lambda: True, "oldest", interval=0.01)
    assert [(event.action, event.timestamp, event.data.get("n")) for event in events] == [
        ("insert", 1, 1),
        ("modify", 1, 2),
        ("insert", 3, 1),
    ]


def marked(*values, **options):
    return pytest.param(*values, marks=pytest.mark.dynapoll_table(**options))


@pytest.mark.dynapoll_table(partition_key="PK", sort_key="SK")
class TestTheMarker:
    @pytest.mark.parametrize(
        ("partition", "sort"),
        [
            marked("wf", 1790000000, sort_key_format="seconds"),
            marked("wf", "1790000000:a", sort_key_format="seconds", sort_key_type="text"),
            marked("wf", "2026-01-01T09:00:00Z", sort_key_format="iso"),
            marked("wf", "EVENT#1", sort_key_prefix="EVENT#"),
            marked("wf", "any", sort_key_format="opaque"),
            marked(7, b"a", partition_key_type="number", sort_key_type="binary"),
        ],
    )
    def test_sets_the_types_of_the_keys(self, dynapoll_table, partition, sort):
        item = {"PK": partition, "SK": sort}
        dynapoll_table.put(item)
        assert dynapoll.get_dynamodb_resource().Table(dynapoll_table.name).scan()["Items"] == [item]

    @pytest.mark.dynapoll_table(sort_key=None)
    def test_can_leave_out_the_sort_key(self, dynapoll_table):
        dynapoll_table.put({"PK": "a"}, {"PK": "a", "stock": 1})
        events = dynapoll.follow_table(10, lambda: True)
        assert [(e.action, e.key) for e in events] == [("insert", "a"), ("modify", "a")]

    @pytest.mark.dynapoll_table(sort_key="at")
    def test_outranks_earlier_settings_and_reaches_children(self, request):
        dynapoll.configure(partition_key="other")
        table = request.getfixturevalue("dynapoll_table")
        table.put({"PK": "wf", "at": 1, "event_type": "workflow_complete"})
        assert [event.key for event in dynapoll.follow("wf", 10)] == ["wf:1"]
        assert os.environ["DYNAPOLL_SORT_KEY"] == table.env["DYNAPOLL_SORT_KEY"] == "at"
