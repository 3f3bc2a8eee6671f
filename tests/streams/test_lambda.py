import subprocess
import sys
from datetime import UTC, datetime

import pytest

from dynapoll import ConfigError, InputError, ToolCallEvent, lambda_handler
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
    assert stamps(heard(*batch)) == [1]
    assert [e.action for e in heard(*batch, actions="all")] == ["insert", "remove", "expire"]
    removal = heard(*batch, actions="remove")[0]
    assert (removal.data == removal.previous, removal.data is removal.previous) == (True, False)
    assert stamps(heard(record(1), record(2, kind="done"), event_types="done")) == [2]


@pytest.mark.parametrize("partial", [False, True])
def test_a_callback_that_raises_stops_the_batch_there(partial, caplog):
    seen = []
    handler = lambda_handler(lambda e: seen.append(1 // (2 - e.timestamp)), partial=partial)
    batch = {"Records": [record(1), record(2), record(3)]}
    if partial:
        assert handler(batch, None) == {"batchItemFailures": [{"itemIdentifier": "200"}]}
        assert "ZeroDivisionError" in caplog.text
        assert handler({"Records": []}, None) == {"batchItemFailures": []}
    else:
        with pytest.raises(ZeroDivisionError):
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


def test_it_imports_no_boto3():
    script = (
        f"import sys, dynapoll; dynapoll.lambda_handler(print)({{'Records': [{record(1)}]}}); "
        "sys.exit('botocore' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (result.returncode, b"insert" in result.stdout) == (0, True)
