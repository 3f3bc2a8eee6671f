import re
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from dynapoll import Config, ConfigError, InputError, ToolCallEvent, lambda_handler
from tests.support.memory import stamps

KEYS = ("timestamp", "workflow_id")


def record(stamp, name="INSERT", kind="note", keys=KEYS, **head):
    key = {keys[0]: {"N": str(stamp)}} | {other: {"S": "wf"} for other in keys[1:]}
    image = key | {"event_type": {"S": kind}, "raw": {"B": "AP8="}}
    write = {"Keys": key, "SequenceNumber": f"{stamp}00", "ApproximateCreationDateTime": 60.0}
    write["OldImage" if name == "REMOVE" else "NewImage"] = image
    return {"eventID": f"id-{stamp}", "eventName": name, "dynamodb": write, **head}


def heard(*records, **options):
    events = []
    assert lambda_handler(events.append, **options)({"Records": list(records)}, None) is None
    return events


def test_a_batch_becomes_the_same_events():
    [event] = heard(record(7, kind="tool_call"))
    assert type(event) is ToolCallEvent
    assert (event.key, event.action, event.record_id) == ("wf:7", "insert", "id-7")
    assert event.data["raw"] == b"\0\xff"
    assert event.written_at == datetime(1970, 1, 1, 0, 1, tzinfo=UTC)


def test_actions_and_types_choose_what_is_delivered():
    service = {"type": "Service", "principalId": "dynamodb.amazonaws.com"}
    batch = record(1), record(2, "REMOVE"), record(3, "REMOVE", userIdentity=service)
    assert [e.action for e in heard(*batch)] == ["insert", "remove", "expire"]
    [removal] = heard(*batch, actions="remove")
    assert (removal.data, removal.event_type) == ({"workflow_id": "wf", "timestamp": 2}, None)
    assert removal.previous["event_type"] == "note"
    batch = *batch, record(4, kind="done"), record(5, "REMOVE", kind="done")
    assert stamps(heard(*batch, event_types="done, paid")) == [4]
    assert stamps(heard(*batch, event_types="done", actions="all")) == [4, 5]


@pytest.mark.parametrize("partial", [False, True])
def test_event_types_without_new_images_refuse_the_whole_batch(partial):
    bare, events = record(2), []
    del bare["dynamodb"]["NewImage"]
    with pytest.raises(ConfigError, match="no new image"):
        lambda_handler(events.append, "note", partial)({"Records": [record(1), bare]})
    assert events == []


@pytest.mark.parametrize("actions", [None, "all"])
def test_a_failure_on_a_removal_that_was_not_asked_for_says_so(actions, caplog):
    batch = {"Records": [record(1, "REMOVE")]}
    with pytest.raises(KeyError) as caught:
        lambda_handler(lambda event: event.data["email"], actions=actions)(batch)
    lambda_handler(lambda event: event.data["email"], partial=True, actions=actions)(batch)
    for text in (caught.value.__notes__[0], caplog.text):
        assert ("actions='insert,modify'" in text) == (actions is None)


async def coroutine(event):
    pass


def generator(event):
    yield


@pytest.mark.parametrize("function", [coroutine, generator])
def test_a_callback_whose_code_never_ran_has_failed(function):
    batch = {"Records": [record(1)]}
    with pytest.raises(TypeError, match=f"returned a {function.__name__}"):
        lambda_handler(lambda event: function(event))(batch)
    reply = lambda_handler(lambda event: function(event), "note", partial=True)(batch)
    assert reply == {"batchItemFailures": [{"itemIdentifier": "100"}]}
    with pytest.raises(TypeError, match="plain function"):
        lambda_handler(function)


@pytest.mark.parametrize(
    "setting", [{"retries": 3}, {"on_failure": "skip"}, {"workers": 4}, {"table_name": "orders"}]
)
def test_a_keyword_with_no_effect_is_refused_but_a_shared_config_is_not(setting):
    with pytest.raises(ConfigError, match="has no effect in lambda_handler"):
        lambda_handler(print, **setting)
    assert stamps(heard(record(1), config=Config(**setting))) == [1]


@pytest.mark.parametrize("partial", [False, True])
def test_a_callback_that_raises_stops_the_batch_there(partial, caplog):
    seen = []
    handler = lambda_handler(lambda e: seen.append(1 // (2 - e.timestamp)), partial=partial)
    batch = {"Records": [record(1), record(2), record(3)]}
    if partial:
        assert handler(batch, None) == {"batchItemFailures": [{"itemIdentifier": "200"}]}
        assert "ZeroDivisionError" in caplog.text
        assert "'wf:2' (record_id id-2)" in caplog.text
        assert handler({"Records": []}, None) == {"batchItemFailures": []}
    else:
        with pytest.raises(ZeroDivisionError, match=r"'wf:2' \(record_id id-2\)"):
            handler(batch, None)
    assert seen == [1]


@pytest.mark.parametrize("setting", [{"partition_key": "pk"}, {"sort_key": "sk"}])
def test_of_two_keys_the_settings_must_name_one(setting):
    straight = record(1, keys=("sk", "pk"))
    turned = record(2, keys=("sk", "pk"))
    turned["dynamodb"]["Keys"] = dict(reversed(turned["dynamodb"]["Keys"].items()))
    assert [event.key for event in heard(straight, turned, **setting)] == ["wf:1", "wf:2"]
    with pytest.raises(ConfigError, match="Set partition_key"):
        heard(straight)
    assert [(e.workflow_id, e.timestamp) for e in heard(record(3, keys=("id",)))] == [(3, None)]


@pytest.mark.parametrize(
    "batch",
    [None, {"httpMethod": "GET"}, {"Records": [record(1), {"eventSource": "aws:sqs"}]}],
    ids=range(3),
)
def test_an_event_that_is_not_dynamodbs_is_refused_before_any_callback(batch):
    with pytest.raises(InputError, match="event source mapping"):
        lambda_handler(pytest.fail, partial=True)(batch, None)


def with_fields(stamp=2, name="INSERT", **fields):
    """A record with these members of its ``dynamodb`` part replaced, or removed by ``None``."""
    made = record(stamp, name)
    write = made["dynamodb"] | fields
    return made | {"dynamodb": {key: value for key, value in write.items() if value is not None}}


def test_an_image_that_lacks_the_keys_is_given_them():
    new, old = {"n": {"N": "2"}}, {"n": {"N": "1"}}
    batch = (
        with_fields(7, "MODIFY", NewImage=new, OldImage=old),
        with_fields(7, "REMOVE", OldImage=old),
    )
    changed, removed = heard(*batch, actions="all")
    key = {"workflow_id": "wf", "timestamp": 7}
    assert (changed.key, changed.data, changed.previous) == ("wf:7", key | {"n": 2}, key | {"n": 1})
    assert (removed.key, removed.data, removed.previous) == ("wf:7", key, key | {"n": 1})
    assert (new, old) == ({"n": {"N": "2"}}, {"n": {"N": "1"}})


@pytest.mark.parametrize("per_second", [1, 10**3, 10**6, 10**9])
def test_a_time_may_be_in_any_unit(per_second):
    moment = datetime(2026, 1, 1, 12, 0, 0, 125_000, tzinfo=UTC)
    [event] = heard(with_fields(ApproximateCreationDateTime=moment.timestamp() * per_second))
    assert event.written_at == moment


def test_a_record_need_not_have_a_time():
    assert heard(with_fields(ApproximateCreationDateTime=None))[0].written_at is None


def test_pipes_sends_a_bare_list_and_knows_a_failed_record_by_its_event_id():
    seen = []
    handler = lambda_handler(lambda e: seen.append(1 // (2 - e.timestamp)), partial=True)
    reply = handler([record(1), record(2), record(3)], None)
    assert (seen, reply) == ([1], {"batchItemFailures": [{"itemIdentifier": "id-2"}]})
    assert lambda_handler(seen.append)([], None) is None


@pytest.mark.parametrize("state", [{}, {"count": 3}])
def test_a_tumbling_window_gets_its_state_back(state):
    def reply(*records, partial):
        window = {"start": "2026-01-01T12:00:00Z", "end": "2026-01-01T12:05:00Z"}
        batch = {"Records": list(records), "window": window, "state": state}
        return lambda_handler(lambda e: 1 // (2 - e.timestamp), partial=partial)(batch, None)

    assert reply(record(1), partial=False) == reply(partial=False) == {"state": state}
    assert reply(record(1), partial=True) == {"state": state, "batchItemFailures": []}
    failures = [{"itemIdentifier": "200"}]
    assert reply(record(2), partial=True) == {"state": state, "batchItemFailures": failures}


@pytest.mark.parametrize(
    "batch",
    [
        {"Records": [{"eventSource": "aws:kinesis", "kinesis": {"data": "e30="}}]},
        [{"eventSource": "aws:kinesis", "data": "e30="}],
        [with_fields(SequenceNumber=None) | {"recordFormat": "application/json"}],
    ],
    ids=["from a mapping", "from a pipe", "already decoded"],
)
def test_kinesis_is_refused_by_name(batch):
    with pytest.raises(InputError, match="Kinesis can repeat and reorder"):
        lambda_handler(pytest.fail, partial=True)(batch, None)


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        (record(2, "UPSERT"), "eventName is 'UPSERT'"),
        ({"eventName": "INSERT", "eventSource": "aws:dynamodb"}, "`dynamodb`"),
        (7, "got `int`"),
        (with_fields(SequenceNumber=None), "`SequenceNumber`"),
        (with_fields(SequenceNumber=200), "dynamodb.SequenceNumber"),
        (with_fields(Keys={}), "dynamodb.Keys has 0"),
        (record(2, keys=("a", "b", "c")), "dynamodb.Keys has 3"),
        (with_fields(Keys={"id": {}}), "'id' in dynamodb.Keys"),
        (with_fields(NewImage=[]), "dynamodb.NewImage"),
        (with_fields(NewImage={"price": {"N": "cheap"}}), "'price' in dynamodb.NewImage"),
        (with_fields(NewImage={"price": 5}), "'price' in dynamodb.NewImage"),
        (with_fields(OldImage={"a\nb": {"\x1b": ""}}), r"'a\nb' in dynamodb.OldImage"),
        *(
            (with_fields(ApproximateCreationDateTime=time), "ApproximateCreationDateTime")
            for time in ("noon", 1e30, -1e18, float("inf"), float("nan"))
        ),
        (record(2, "REMOVE", userIdentity={"principalId": []}), "userIdentity"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_record_is_refused_with_its_place_and_field(bad, named):
    with pytest.raises(InputError, match=f"Record 2 of 2 .*{re.escape(named)}") as caught:
        lambda_handler(pytest.fail, partial=True)({"Records": [record(1), bad]}, None)
    assert "trigger" not in str(caught.value)
    assert str(caught.value).isprintable()


def test_it_imports_no_boto3():
    script = (
        f"import sys, dynapoll; dynapoll.lambda_handler(print)({{'Records': [{record(1)}]}}); "
        "sys.exit('botocore' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (result.returncode, b"insert" in result.stdout) == (0, True)
