"""Which host a table's stream is asked at. A hook answers every request, so none is sent."""

import io
import socket
from pathlib import Path

import boto3
import botocore.config
import pytest
from botocore.awsrequest import AWSResponse
from urllib3 import HTTPResponse

import dynapoll
from dynapoll import SourceError, follow_table
from tests.support import in_memory, stream_hosts
from tests.support.memory import stamps
from tests.support.stream import Simulator


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Some of these tests name AWS's hosts, so nothing here may look a name up or connect."""
    monkeypatch.setattr(socket, "getaddrinfo", lambda *where, **_: pytest.fail(str(where)))
    monkeypatch.setattr(socket.socket, "connect", lambda _, where: pytest.fail(str(where)))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # Otherwise some versions of botocore put the account's number into the host.
    monkeypatch.setenv("AWS_ACCOUNT_ID_ENDPOINT_MODE", "disabled")
    return stream_hosts.hook(Simulator(lambda: 1_800_000_000))


def hosts_asked(**settings):
    """Reads the table. Returns its events, and the URLs used for DynamoDB and for the stream."""
    session, hosts = boto3.Session(), {}

    def answer(request, event_name, **_):
        _, service, operation = event_name.split(".")
        hosts[service] = request.url
        status, headers, body = in_memory.answers[in_memory.ANY](operation, request.body)
        raw = HTTPResponse(io.BytesIO(body), preload_content=False)
        return AWSResponse(request.url, status, headers, raw)

    session.events.register("before-send", answer)
    dynapoll.configure()
    events = list(follow_table(20, lambda: True, session=session, stream_delay=0, **settings))
    return events, [hosts[name].rstrip("/") for name in ("dynamodb", "dynamodb-streams")]


def boto3s_stream_host(region, **options):
    """Where plain boto3 would send a request for a stream. This differs between its versions."""

    def stop(request, **_):
        raise InterruptedError(request.url.rstrip("/"))

    config = botocore.config.Config(
        ignore_configured_endpoint_urls=True, retries={"total_max_attempts": 1}, **options
    )
    client = boto3.Session().client("dynamodbstreams", region, config=config)
    client.meta.events.register("before-send", stop)
    with pytest.raises(InterruptedError) as caught:
        client.list_streams()
    return str(caught.value)


ONE, TWO = "http://127.0.0.1:2", "http://127.0.0.1:3"
PROFILE = f"[default]\nservices = s\n[services s]\ndynamodb =\n  endpoint_url = {ONE}\n"


@pytest.mark.parametrize(
    ("variables", "profile", "expected"),
    [
        ({"DYNAPOLL_ENDPOINT_URL": ONE}, "", ONE),
        ({"AWS_ENDPOINT_URL_DYNAMODB": ONE}, "", ONE),
        ({"AWS_ENDPOINT_URL": ONE}, "", ONE),
        ({"DYNAPOLL_ENDPOINT_URL": ONE, "AWS_ENDPOINT_URL": TWO}, "", ONE),
        ({}, PROFILE, ONE),
        ({"DYNAPOLL_ENDPOINT_URL": ONE, "AWS_ENDPOINT_URL_DYNAMODB_STREAMS": TWO}, "", TWO),
        ({}, f"{PROFILE}dynamodb_streams =\n  endpoint_url = {TWO}\n", TWO),
    ],
    ids=range(7),
)
def test_dynamodbs_endpoint_serves_its_stream_unless_that_has_its_own(
    monkeypatch, variables, profile, expected
):
    Path("aws").write_text(profile)
    for name, value in (variables | {"AWS_CONFIG_FILE": "aws"}).items():
        monkeypatch.setenv(name, value)
    assert hosts_asked()[1] == [ONE, expected]


@pytest.mark.parametrize("variable", ["DYNAPOLL_ENDPOINT_URL", "AWS_ENDPOINT_URL"])
@pytest.mark.parametrize(
    ("host", "fips"),
    [
        ("dynamodb.us-east-1.amazonaws.com", False),
        ("123456789012.ddb.us-east-1.amazonaws.com", False),
        ("dynamodb-fips.us-east-1.amazonaws.com", True),
        ("dynamodb-fips.us-east-1.api.aws", True),
    ],
)
def test_at_aws_the_stream_has_its_own_host_and_keeps_fips(monkeypatch, variable, host, fips):
    monkeypatch.setenv(variable, f"https://{host}")
    stream = hosts_asked()[1][1]
    assert stream == boto3s_stream_host("us-east-1", use_fips_endpoint=fips)
    assert ("-fips." in stream) == fips


def test_boto3s_own_fips_setting_covers_the_stream(monkeypatch):
    monkeypatch.setenv("AWS_USE_FIPS_ENDPOINT", "true")
    assert ["-fips." in host for host in hosts_asked()[1]] == [True, True]


@pytest.mark.parametrize("region", ["cn-north-1", "us-iso-east-1", "eu-isoe-west-1"])
def test_every_domain_that_botocore_knows_counts_as_aws(region):
    assert hosts_asked(region=region)[1][1] == boto3s_stream_host(region)


def test_a_server_of_ones_own_that_runs_at_aws_serves_its_stream_too():
    url = "http://dynamodb-1234.us-east-1.elb.amazonaws.com"
    assert hosts_asked(endpoint_url=url)[1] == [url, url]


PRIVATE = "https://vpce-0a1b-2c3d.dynamodb.us-east-1.vpce.amazonaws.com"


@pytest.mark.parametrize("variable", ["DYNAPOLL_ENDPOINT_URL", "AWS_ENDPOINT_URL"])
def test_a_private_endpoint_is_never_swapped_for_the_public_one(server, monkeypatch, variable):
    monkeypatch.setenv(variable, PRIVATE)
    with pytest.raises(SourceError, match="Set AWS_ENDPOINT_URL_DYNAMODB_STREAMS to") as caught:
        hosts_asked()
    assert caught.value.permanent
    assert set(server.calls) == {"DescribeTable"}


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL_DYNAMODB_STREAMS", "AWS_ENDPOINT_URL"])
def test_a_private_endpoint_works_once_the_stream_has_its_own(monkeypatch, variable):
    monkeypatch.setenv(variable, own := PRIVATE.replace(".dynamodb", ".streams.dynamodb"))
    assert hosts_asked(endpoint_url=PRIVATE)[1] == [PRIVATE, own]


@pytest.mark.parametrize("at_timestamp", [True, False])
def test_at_aws_a_start_skips_old_records_if_the_service_can(server, at_timestamp):
    can = at_timestamp and stream_hosts.botocore_has_at_timestamp()
    server.at_timestamp, server.page_size = at_timestamp, 1
    for stamp in range(100):
        server.put({"workflow_id": "wf", "timestamp": stamp})
    server.skew = 60
    server.put({"workflow_id": "wf", "timestamp": 100})
    assert stamps(hosts_asked()[0]) == [100]
    assert (server.calls["GetRecords"] < 100) == can
