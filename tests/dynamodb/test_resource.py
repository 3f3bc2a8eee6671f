import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import boto3
import pytest
from boto3.dynamodb.conditions import Key
from botocore.exceptions import ParamValidationError
from botocore.stub import Stubber

import dynapoll
from dynapoll import SourceError, follow, get_dynamodb_resource
from dynapoll.testing import EventRecorder
from tests.support.memory import stamps
from tests.support.servers import free_port


def test_one_resource_is_shared_by_equal_connection_settings_until_reset():
    with ThreadPoolExecutor(8) as pool:
        [resource] = {
            id(r): r for r in pool.map(lambda _: get_dynamodb_resource(), range(8))
        }.values()
    assert get_dynamodb_resource(table_name="other") is resource
    assert get_dynamodb_resource(region="eu-west-1") is not resource
    config = resource.meta.client.meta.config
    assert (config.connect_timeout, config.read_timeout, config.max_pool_connections) == (
        5,
        10,
        128,
    )
    dynapoll.reset_dynamodb_resource()
    assert get_dynamodb_resource() is not resource


@pytest.mark.parametrize(
    ("host", "is_local"),
    [
        *((host, True) for host in ("LocalHost", "127.0.0.1", "127.8.9.10", "[::1]", "[0:0::1]")),
        *((host, False) for host in ("127.example", "localhost.example", "192.0.2.1", "[::2]")),
    ],
)
def test_a_proxy_is_left_out_for_every_loopback_address_and_no_other(host, is_local):
    # This only builds the client, and makes no request.
    client = get_dynamodb_resource(endpoint_url=f"http://{host}:1").meta.client
    assert client.meta.config.proxies == ({} if is_local else None)


def test_the_users_own_calls_behave_as_boto3s(table):
    theirs = get_dynamodb_resource().Table(table.name)
    theirs.put_item(Item={"workflow_id": "wf", "timestamp": 1, "event_type": "workflow_complete"})
    assert stamps(follow("wf", 10)) == [1]
    [item] = theirs.query(KeyConditionExpression=Key("workflow_id").eq("wf"))["Items"]
    assert type(item["timestamp"]) is Decimal
    with pytest.raises(ParamValidationError, match="Limitt"):
        theirs.scan(Limitt=1)


def test_polling_uses_the_shared_client_even_when_it_is_stubbed():
    item = {"workflow_id": {"S": "wf"}, "timestamp": {"N": "1"}, "raw": {"B": b"abcd"}}
    start = {name: item[name] for name in ("workflow_id", "timestamp")}
    with Stubber(get_dynamodb_resource().meta.client) as stubber, follow("wf", 10) as events:
        stubber.add_response(
            "query", {"Items": [], "LastEvaluatedKey": start | {"timestamp": {"N": "0"}}}
        )
        stubber.add_response("query", {"Items": [item]})
        assert next(events).data == {"workflow_id": "wf", "timestamp": 1, "raw": b"abcd"}


def failure(**settings):
    with pytest.raises(SourceError) as caught:
        list(follow("wf", 20, **settings))
    assert caught.value.permanent
    return str(caught.value)


def test_no_such_table_names_table_and_region(table):
    assert "no table 'absent' in region us-east-1" in failure(table_name="absent")


@pytest.mark.parametrize(
    "wrong", [{"partition_key": "id"}, {"sort_key": "absent"}, {"sort_key": "n"}]
)
def test_wrong_key_names_are_explained(table, wrong):
    table.put(1, n=1)
    assert "Set them to match the table" in failure(interval=0.01, **wrong)


def test_no_region(monkeypatch):
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert "DYNAPOLL_REGION" in failure()


def test_no_credentials(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "No AWS credentials" in failure()


def test_no_such_profile():
    assert "(absent) could not be found" in failure(profile="absent")


def test_access_denied_names_the_permission(dynapoll_table):
    dynapoll_table.fail_next(1, "AccessDeniedException")
    assert "dynamodb:Query" in failure()


def test_an_unreachable_endpoint_is_named_and_tried_again(make_service):
    url = f"http://127.0.0.1:{free_port()}"
    recorder = EventRecorder(
        service := make_service(endpoint_url=url, stop_on_permanent_error=True)
    )
    service.start_polling("wf")
    [error] = recorder.wait_for_errors(timeout=20)
    assert url in str(error)
    assert (error.permanent, error.retry_in) == (False, 1)


@pytest.mark.parametrize("code", ["ExpiredTokenException", "UnrecognizedClientException"])
def test_rotated_credentials_are_picked_up(
    moto_table, serve, make_service, clock, monkeypatch, code
):
    def accept_only(key):
        def answer(exchange):
            signed = f"Credential={key}/" in exchange.headers["Authorization"]
            exchange.forward(moto_table.endpoint_url) if signed else exchange.refuse(code)

        return answer

    def store(key):
        Path("aws").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=x\n")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(Path("aws").absolute()))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    store("old")
    proxy = serve(accept_only("old"))
    config = dynapoll.Config(table_name=moto_table.name, endpoint_url=proxy.url)
    service = make_service(config=config, clock=clock, stop_on_permanent_error=True)
    recorder = EventRecorder(service)
    service.start_polling("wf")
    clock.advance(0)
    proxy.answer = accept_only("new")
    clock.advance(0.5)
    store("new")
    moto_table.put(1)
    clock.advance(1)
    assert (stamps(recorder.events), [error.code for error in recorder.errors]) == ([1], [code])


def test_credentials_that_appear_later_are_picked_up(dynalite_table, monkeypatch):
    dynapoll.reset_dynamodb_resource()
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        assert "No AWS credentials" in failure()
    assert dynapoll.emit("wf", "note").event_type == "note"


def test_a_users_session_and_its_connections_are_not_kept_alive():
    session = boto3.Session()
    client = weakref.ref(get_dynamodb_resource(session=session).meta.client)
    assert get_dynamodb_resource(session=session).meta.client is client()
    del session
    gc.collect(), gc.collect()
    assert client() is None
