from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import pytest
from freezegun import freeze_time

import dynapoll
from dynapoll import InputError, SourceError, create_table, emit, follow
from tests.support.memory import stamps

NEW_YEAR = 1_893_456_000
frozen = freeze_time("2030-01-01")


def stored(**settings):
    return list(follow("wf", 30, until=lambda: True, **settings))


def test_emit_returns_what_a_reader_gets(table):
    event = emit("wf", "tool_call", {"config": "a name of ours"}, operation="search", score=0.1)
    assert stored() == [event]
    assert (event.operation, event.data["score"]) == ("search", Decimal("0.1"))


@frozen
def test_a_taken_millisecond_moves_the_event_to_the_next(table):
    table.put(NEW_YEAR * 1000 + 1, kind="theirs")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: emit("wf", "ours"), range(20)))
    events = stored()
    assert stamps(events) == [NEW_YEAR * 1000 + n for n in range(21)]
    assert events[1].event_type == "theirs"


@frozen
def test_a_burst_does_not_walk_the_same_taken_keys_again(moto_table, serve):
    proxy = serve(lambda exchange: exchange.forward(moto_table.endpoint_url))
    for _ in range(20):
        emit("wf", "note", config=dynapoll.load_config(endpoint_url=proxy.url))
    assert [request.operation for request in proxy.requests].count("PutItem") < 2 * 20


@frozen
def test_the_key_is_in_the_format_of_the_workflows_last(table):
    table.put(NEW_YEAR - 5)
    assert emit("wf", "note").timestamp == NEW_YEAR


def test_a_keyword_named_like_another_setting_is_an_ordinary_field(moto_table, caplog):
    event = emit("wf", "note", {"region": "north"}, retries=3)
    assert (event.data["region"], event.data["retries"], caplog.text) == ("north", 3, "")


@frozen
def test_with_a_prefix_the_key_is_iso_time(table):
    table.remake(sort_key_prefix="EVENT#")
    dynapoll.configure(sort_key_prefix="EVENT#")
    keys = [emit("wf", "note").timestamp for _ in range(2)]
    assert keys == ["EVENT#2030-01-01T00:00:00.000Z", "EVENT#2030-01-01T00:00:00.001Z"]


@frozen
@pytest.mark.parametrize("ttl", [3600, "60 minutes", timedelta(hours=1), NEW_YEAR + 3600])
def test_the_time_to_live_is_stored_in_epoch_seconds(moto_table, ttl):
    assert emit("wf", "note", ttl=ttl).data["ttl"] == NEW_YEAR + 3600


def test_a_retry_after_a_lost_reply_stores_no_second_copy(table, serve):
    def lose_first_reply(exchange):
        reply = exchange.fetch(table.endpoint_url)
        exchange.reset() if len(proxy.requests) == 2 else exchange.reply(*reply)

    proxy = serve(lose_first_reply)
    event = emit("wf", "note", config=dynapoll.load_config(endpoint_url=proxy.url))
    assert [request.operation for request in proxy.requests] == ["Query", "PutItem", "PutItem"]
    assert stored() == [event]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bulk": "x" * 400 * 1024}, "400 KB"),
        ({"timestamp": 5}, "sets 'timestamp' itself"),
        ({"ttl": -1}, "ttl"),
        ({"ttl": NEW_YEAR * 1000}, "ttl"),
        ({"config": {}}, "attributes"),
        ({"ttl": "6m"}, "90min"),
        ({"ttl": 14 * 86_400_000}, "in the past"),
        ({"table_name": "other"}, r"config=.*attributes="),
        ({"sort_key_prefix": "EVT#"}, r"config=.*attributes="),
    ],
    ids=range(9),
)
def test_a_bad_event_is_refused_before_any_request(fields, message):
    with pytest.raises(InputError, match=message):
        emit("wf", "note", **fields)


def test_an_event_just_under_the_limit_is_stored(table):
    emit("wf", "note", bulk="x" * 390_000)
    assert len(stored()[0].data["bulk"]) == 390_000


def test_creating_the_table_is_harmless_to_repeat_but_checks_its_keys(table):
    table.put(1)
    assert (create_table(), stamps(stored())) == (False, [1])
    with pytest.raises(SourceError, match="keyed by 'workflow_id' and 'timestamp'"):
        create_table(sort_key="other")


def test_a_new_table_expires_items_by_ttl(moto_table):
    client = dynapoll.get_dynamodb_resource().meta.client
    expiry = client.describe_time_to_live(TableName=moto_table.name)["TimeToLiveDescription"]
    assert expiry == {"TimeToLiveStatus": "ENABLED", "AttributeName": "ttl"}


def expiry_of(name):
    client = dynapoll.get_dynamodb_resource().meta.client
    return client.describe_time_to_live(TableName=name)["TimeToLiveDescription"]["TimeToLiveStatus"]


@pytest.mark.parametrize("operation", ["CreateTable", "UpdateTimeToLive"])
@pytest.mark.parametrize("lost", ["request", "reply"])
def test_expiry_gets_turned_on_despite_one_loss(moto_table, serve, operation, lost):
    def answer(exchange):
        tries = [request.operation for request in proxy.requests].count(exchange.operation)
        if exchange.operation == operation and tries == 1:
            if lost == "reply":
                exchange.fetch(moto_table.endpoint_url)
            exchange.reset()
        elif exchange.operation == "UpdateTimeToLive" and expiry_of("new") == "ENABLED":
            # As DynamoDB does, though moto doesn't.
            exchange.refuse("ValidationException", message="TimeToLive is already enabled")
        else:
            exchange.forward(moto_table.endpoint_url)

    proxy = serve(answer)
    assert create_table(table_name="new", endpoint_url=proxy.url)
    assert expiry_of("new") == "ENABLED"


@pytest.mark.parametrize("denied", ["UpdateTimeToLive", "DescribeTable"])
def test_an_error_that_leaves_expiry_off_gives_the_command_for_it(moto_table, serve, denied):
    def answer(exchange):
        if exchange.operation == denied and len(proxy.requests) > 1:
            exchange.refuse("AccessDeniedException")
        else:
            exchange.forward(moto_table.endpoint_url)

    proxy = serve(answer)
    with pytest.raises(SourceError, match=f"dynamodb:{denied}") as caught:
        create_table(table_name="new", endpoint_url=proxy.url)
    assert str(caught.value).endswith(
        "aws dynamodb update-time-to-live --table-name new --time-to-live-specification "
        f"Enabled=true,AttributeName=ttl --region us-east-1 --endpoint-url {proxy.url}"
    )


def test_a_table_that_someone_else_makes_first_is_left_as_it_is(moto_table, serve):
    def answer(exchange):
        if exchange.operation == "CreateTable":
            exchange.fetch(moto_table.endpoint_url)
        exchange.forward(moto_table.endpoint_url)

    assert not create_table(table_name="new", endpoint_url=serve(answer).url)
    assert expiry_of("new") == "DISABLED"


def test_a_stream_needs_no_request_of_its_own_on_a_new_table(moto_table, serve):
    proxy = serve(lambda exchange: exchange.forward(moto_table.endpoint_url))
    assert create_table(table_name="new", endpoint_url=proxy.url, stream=True)
    operations = {request.operation for request in proxy.requests}
    assert operations == {"DescribeTable", "CreateTable", "UpdateTimeToLive"}
    stream = dynapoll.get_dynamodb_resource().Table("new").stream_specification
    assert stream == {"StreamEnabled": True, "StreamViewType": "NEW_AND_OLD_IMAGES"}


@pytest.mark.parametrize("rival", [False, True])
def test_turning_on_a_stream_waits_for_it(serve, rival):
    on = {"StreamSpecification": {"StreamEnabled": True}}
    states = [{"TableStatus": "ACTIVE"}, {"TableStatus": "UPDATING"} | on]
    states.append({"TableStatus": "ACTIVE"} | on)

    def answer(exchange):
        if exchange.operation == "DescribeTable":
            exchange.reply(200, {"Table": states.pop(0)})
        elif rival:
            exchange.refuse("ValidationException", message="Table already has an enabled stream")
        else:
            exchange.reply(200, {})

    assert create_table(table_name="old", endpoint_url=serve(answer).url, stream=True) is False
    assert states == []


def test_a_stream_that_cannot_be_had_is_an_error(dynalite_table):
    with pytest.raises(SourceError, match="have no streams"):
        create_table(stream=True)
    with pytest.raises(InputError, match="True or False"):
        create_table(stream="no")
