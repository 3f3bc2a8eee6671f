"""The command that checks AWS, aimed at loopback servers only."""

import collections
import json
import re
import signal
import sys
from types import SimpleNamespace

import boto3
import pytest
from botocore.validate import validate_parameters

from tests.aws_check.bulk import bulk_import
from tests.aws_check.table import Table, mark_of
from tests.support.servers import ROOT, complete, process

COMMAND = [sys.executable, "-m", "tests.aws_check"]


def command(url, *more):
    return [*COMMAND, "--run", "--quick", "--region", "us-east-1", "--endpoint-url", url, *more]


def run(arguments):
    return complete(arguments, 100, cwd=ROOT)


def findings(result):
    """What it printed under each numbered heading."""
    assert (result.returncode, result.stderr) == (0, "")
    found = re.findall(r"^(\d+)\. .*\n((?:   .*\n)+)", result.stdout, re.MULTILINE)
    assert [int(number) for number, _ in found] == list(range(1, 12))
    return {int(number): text for number, text in found}


def leftovers(url):
    names = boto3.client("dynamodb", endpoint_url=url).list_tables()["TableNames"]
    return [name for name in names if name.startswith("dynapoll-check-")]


@pytest.fixture
def moto(dynapoll_table):
    return dynapoll_table.endpoint_url


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ([], 0, "less than one US cent"),
        (["--region", "us-east-1", "--quick"], 0, "Nothing happens without --run"),
        (["--run"], 2, "--run needs --region"),
    ],
)
def test_it_makes_no_request_unless_told_to_run_and_where(
    serve, monkeypatch, arguments, status, said
):
    server = serve(lambda exchange: exchange.refuse("AccessDeniedException"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    result = run([*COMMAND, *arguments])
    assert (result.returncode, server.requests) == (status, [])
    assert said in " ".join((result.stdout + result.stderr).split())


def test_it_reports_every_point_and_deletes_its_table(moto):
    found = findings(result := run(command(moto)))
    assert "This server isn't AWS" in result.stdout
    assert "Not in 6 requests" in found[1]
    assert "Open shards: 1." in found[2]
    assert "AFTER_SEQUENCE_NUMBER: the longest run was 0." in found[3]
    assert "Of 5 writes: median" in found[5]
    assert "within a shard: 0 of 4." in found[6]
    assert ("Yes:" in found[7], "Yes:" in found[8]) == (True, True)
    assert ("Not settled" in found[9], "Not settled" in found[11]) == (True, True)
    assert "it needs --bucket" in found[10]
    assert leftovers(moto) == []


def test_it_tells_which_tier_of_bulk_import_writes_no_record(moto, serve):
    objects = {}

    def answer(exchange):
        status, body, _ = exchange.fetch(moto)
        if exchange.operation == "GetRecords":
            reply = json.loads(body)
            reply["Records"] = [r for r in reply["Records"] if mark_of(r) != "ACCELERATED"]
            return exchange.reply(200, reply)
        return exchange.reply(status, body)

    def start(**request):
        shape = table.db.meta.service_model.operation_model("StartBulkPutItems").input_shape
        validate_parameters(request, shape)
        item = json.loads(objects[request["InputS3Configuration"]["S3KeyPrefix"]])["Item"]
        table.db.put_item(TableName=request["TableName"], Item=item)
        return {"BulkOperationDescription": {"BulkOperationArn": "arn"}}

    with Table("us-east-1", None, serve(answer).url) as table:
        table.db.start_bulk_put_items = start
        table.db.describe_bulk_operation = lambda **_: {
            "BulkOperationDescription": {"BulkOperationStatus": "COMPLETED"}
        }
        table.s3 = SimpleNamespace(
            put_object=lambda Bucket, Key, Body: objects.update({Key: Body}),
            list_objects_v2=lambda **_: {"Contents": [{"Key": key} for key in objects]},
            delete_object=lambda Bucket, Key: objects.pop(Key),
        )
        standard, accelerated = bulk_import(table, "bucket", idle=0)
    assert standard.startswith("STANDARD: Yes")
    assert accelerated.startswith("ACCELERATED: NO")
    assert objects == {}


class Unkind:
    """A proxy that misbehaves once in each of the ways that the command looks for."""

    def __init__(self, url):
        self.url, self.calls = url, collections.Counter()
        self.empty_pages, self.enabling = 0, 2

    def __call__(self, exchange):
        operation, request = exchange.operation, json.loads(exchange.body)
        self.calls[operation] += 1
        if operation == "GetItem" and self.calls[operation] == 1:
            return exchange.refuse("ResourceNotFoundException")
        if operation == "Query":
            return exchange.refuse("ValidationException")
        if operation == "GetRecords" and self.calls["Scan"] and not self.calls["UpdateTable"]:
            return exchange.refuse("LimitExceededException")
        if operation == "GetRecords" and self.empty_pages:
            self.empty_pages -= 1
            return exchange.reply(
                200, {"Records": [], "NextShardIterator": request["ShardIterator"]}
            )
        if b'"early-0"' in exchange.body:
            return exchange.reply(200, {})
        if request.get("ShardIteratorType") == "AFTER_SEQUENCE_NUMBER":
            self.empty_pages = 7
        if request.pop("Timestamp", None):
            request["ShardIteratorType"] = "TRIM_HORIZON"
        request.pop("ExclusiveStartKey", None)
        exchange.body = json.dumps(request).encode()
        exchange.headers.replace_header("Content-Length", str(len(exchange.body)))
        status, body, _ = exchange.fetch(self.url)
        return exchange.reply(status, self.spoil(json.loads(body)))

    def spoil(self, reply):
        for record in reply.get("Records", ()):
            if record["dynamodb"]["NewImage"]["mark"] == {"S": "3"}:
                record["dynamodb"]["ApproximateCreationDateTime"] -= 600
        if "StreamDescription" in reply and self.calls["UpdateTable"] and self.enabling:
            self.enabling -= 1
            reply["StreamDescription"]["StreamStatus"] = "ENABLING"
        return reply


def test_it_notices_a_server_that_breaks_the_assumptions(ministack, serve):
    found = findings(run(command(serve(Unkind(ministack)).url)))
    assert "answered 1 of 6 requests" in found[1]
    assert "AFTER_SEQUENCE_NUMBER: the longest run was 7." in found[3]
    if "this botocore has no AT_TIMESTAMP" not in found[4]:
        assert re.findall("WHICH IS WRONG|as it should", found[4]) == [
            "WHICH IS WRONG",
            "as it should",
        ]
    assert "within a shard: 1 of 4" in found[6]
    assert "Date header: 1 of 5" in found[6]
    assert ("NO, it is refused" in found[7], "NO:" in found[8]) == (True, True)
    assert "2 of 2 refused (LimitExceededException 2)" in found[9]
    assert "ENABLING: 1 of 2." in found[11]
    assert leftovers(ministack) == []


@pytest.mark.parametrize(
    ("stop", "during"),
    [
        (signal.SIGINT, "CreateTable"),
        (signal.SIGTERM, "DescribeStream"),
        (signal.SIGINT, "GetItem"),
    ],
)
def test_a_stop_deletes_the_table_and_a_second_stop_cannot_prevent_that(moto, serve, stop, during):
    busy = ["ResourceInUseException"]

    def answer(exchange):
        if exchange.operation in {during, "DeleteTable"}:
            child.send_signal(stop)
        if exchange.operation == "DeleteTable" and busy:
            return exchange.refuse(busy.pop())
        return exchange.forward(moto)

    with process(command(serve(answer).url), cwd=ROOT) as child:
        out, errors = child.communicate(timeout=60)
    assert (child.returncode, errors, "is deleted" in out) == (130, "", True)
    assert leftovers(moto) == []


def test_a_table_that_was_made_despite_an_error_is_deleted(moto, serve):
    def answer(exchange):
        status, body, _ = exchange.fetch(moto)
        lost = exchange.operation == "CreateTable" and status == 200
        exchange.refuse("InternalServerError", 500) if lost else exchange.reply(status, body)

    result = run(command(serve(answer).url))
    assert (result.returncode, "CreateTable" in result.stderr) == (1, True)
    assert leftovers(moto) == []


def test_a_refusal_to_make_the_table_is_all_that_it_reports(serve):
    server = serve(lambda exchange: exchange.refuse("AccessDeniedException"))
    result = run(command(server.url))
    assert (result.returncode, "AccessDeniedException" in result.stderr) == (1, True)
    assert [request.operation for request in server.requests] == ["CreateTable"]


def test_a_table_that_cannot_be_deleted_is_named_with_the_cure(moto, serve):
    def answer(exchange):
        allowed = exchange.operation == "CreateTable"
        exchange.forward(moto) if allowed else exchange.refuse("AccessDeniedException")

    result = run(command(serve(answer).url))
    [name] = leftovers(moto)
    assert (result.returncode, result.stdout.count("Not settled")) == (1, 11)
    assert f"aws dynamodb delete-table --table-name {name} --region us-east-1" in result.stderr
