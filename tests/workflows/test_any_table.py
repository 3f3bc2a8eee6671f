"""Reading, writing and listing on tables that dynapoll didn't make."""

import json

import pytest
from click.testing import CliRunner
from freezegun import freeze_time

import dynapoll
from dynapoll import InputError, SourceError, emit, follow, list_workflows
from dynapoll.cli import main
from tests.support.memory import stamps


@pytest.fixture
def make(table, monkeypatch):
    """Make a table with these keys and types, and use it. Gives a function that stores items."""

    def make(**types):
        monkeypatch.setenv("DYNAPOLL_TABLE_NAME", name := f"{table.name}-other")
        other = dynapoll.get_dynamodb_resource().create_table(
            TableName=name,
            KeySchema=[
                {"AttributeName": key, "KeyType": role}
                for key, role in zip(types, ["HASH", "RANGE"], strict=False)
            ],
            AttributeDefinitions=[
                {"AttributeName": k, "AttributeType": t} for k, t in types.items()
            ],
            BillingMode="PAY_PER_REQUEST",
        )
        other.wait_until_exists(WaiterConfig={"Delay": 0.05})
        return lambda *key, **fields: other.put_item(
            Item=dict(zip(types, key, strict=True)) | fields
        )

    return make


@pytest.fixture
def proxy(table, serve):
    """Lists the operations that pass through it, and denies those in ``denied``."""

    def answer(exchange):
        proxy.operations.append(exchange.operation)
        if exchange.operation in proxy.denied:
            exchange.refuse("AccessDeniedException")
        else:
            exchange.forward(table.endpoint_url)

    proxy = serve(answer)
    proxy.operations, proxy.denied = [], set()
    dynapoll.configure(endpoint_url=proxy.url)
    return proxy


def stored(workflow_id="wf", **options):
    return list(follow(workflow_id, 30, until=lambda: True, **options))


def command(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_a_table_that_fits_is_never_described(table, proxy):
    table.put(1)
    assert (stamps(stored()), set(proxy.operations)) == ([1], {"Query"})


@pytest.mark.parametrize(("kind", "value", "text"), [("N", 42, "42"), ("B", b"\0\xff", "AP8=")])
def test_keys_are_found_and_ids_may_be_numbers_or_bytes(make, kind, value, text):
    make(pk=kind, sk="N")(value, 1)
    written = emit(text, "note")
    for workflow_id in (value, text):
        first, second = stored(workflow_id)
        assert (first.workflow_id, first.timestamp, second) == (value, 1, written)
    assert [(w.workflow_id, w.last_event) for w in list_workflows()] == [(value, written)]
    with pytest.raises(SourceError, match="Give the workflow id as"):
        stored("wf!")


# moto answers a query for a key of the wrong type with no items, not an error.
@pytest.mark.parametrize("table", ["dynalite"], indirect=True)
def test_text_does_for_a_number_where_the_names_are_set(make):
    make(pk="N", sk="N")(42, 1)
    assert stamps(stored("42", partition_key="pk", sort_key="sk")) == [1]


def test_where_describing_is_denied_the_error_asks_for_the_settings(make, proxy):
    make(pk="S", sk="N")
    proxy.denied = {"DescribeTable"}
    with pytest.raises(SourceError, match="Set them to match the table"):
        stored()


def test_a_checkpoint_keeps_the_keys_for_its_held_terminal_event(make):
    put = make(pk="N", sk="N")
    put(7, 1), put(7, 2, event_type="workflow_error", timestamp="not the key")
    for event in follow("7", 30, checkpoint="position"):
        if event.is_terminal:
            break
    [again] = stored("7", checkpoint="position")
    assert (again, again.workflow_id, again.timestamp) == (event, 7, 2)


def test_a_run_never_changes_its_sort_key(make):
    put = make(workflow_id="S", sk="N")
    put("wf", 1, timestamp=100), put("wf", 2, timestamp=200)
    with pytest.raises(SourceError, match="has the sort key 'sk', but this run"):
        list(follow("wf", 5))


def test_no_sort_key_is_an_error_at_once(make, proxy):
    make(workflow_id="S")("wf", text="mine")
    for use in (stored, lambda: emit("wf", "note"), lambda: list(list_workflows())):
        with pytest.raises(SourceError, match="follow_table"):
            use()
    proxy.denied = {"DescribeTable", "Query"}
    with pytest.raises(SourceError, match="may have none"):
        emit("wf", "note")


def test_an_arn_gives_the_region(serve):
    server = serve(lambda exchange: exchange.reply(200, {"Items": []}))
    stored(table_name="arn:aws:dynamodb:eu-west-2:123456789012:table/runs", endpoint_url=server.url)
    assert "/eu-west-2/" in server.requests[0].headers["Authorization"]


@freeze_time("2030-01-01")
def test_emit_stamps_in_the_format_that_is_set(make):
    make(pk="S", sk="S")
    with pytest.raises(SourceError, match="Set sort_key_format"):
        emit("wf", "note")
    config = dynapoll.load_config(sort_key_format="seconds")
    assert [emit("wf", "a", config=config).timestamp for _ in "12"] == ["1893456000", "1893456001"]


def test_a_new_table_suits_the_format(moto_table):
    moto_table.remake(sort_key_format="ulid")
    assert len(emit("wf", "a", config=dynapoll.load_config(sort_key_format="ulid")).timestamp) == 26


@freeze_time("2030-01-01")
def test_the_command_follows_the_last_key(make, proxy, caplog):
    put = make(pk="S", sk="S")
    for last, expected in {
        "2026-01-01 10:00:00": "2030-01-01 00:00:00",
        "1893456000000:m": "1893456000001",
        "9": "2030-01-01T00:00:00.000Z",
    }.items():
        assert not caplog.records
        put(last, last)
        assert command("emit", last, "note")[0]["sk"] == expected
    assert "don't tell the time" in caplog.text


def test_the_command_needs_no_permission_to_read(proxy):
    proxy.denied = {"Query"}
    assert command("emit", "wf", "note")[0]["timestamp"] > 10**12


@pytest.mark.parametrize(
    ("kind", "key"), [("N", int), ("S", "{:02}".format), ("B", lambda n: bytes([n]))], ids="NSB"
)
def test_listing_reads_by_the_workflow(make, proxy, kind, key):
    put = make(workflow_id="S", timestamp=kind)
    for n in range(1, 9):
        put("long", key(n))
    put("good", key(1), event_type="workflow_complete"), put("good", key(2))
    put("bad", key(3), event_type="workflow_error")
    proxy.operations.clear()
    assert {w.workflow_id: (w.state, w.first, w.last) for w in list_workflows()} == {
        "long": ("running", key(1), key(8)),
        "good": ("completed", key(1), key(2)),
        "bad": ("failed", key(3), key(3)),
    }
    # Two for each workflow, one to look further back in the long one, and the scan's last.
    assert proxy.operations.count("DescribeTable") == 1  # For the table's capacity
    assert len(proxy.operations) - 1 <= 2 * 3 + 1 + 1


@pytest.mark.parametrize("prefix", [None, "E#"])
def test_the_latest_ending_among_the_last_100_events_decides(make, prefix):
    put = make(workflow_id="S", timestamp="S")
    for after in 5, 99, 100:
        put(f"{after}", "E#000", event_type="workflow_error")
        for n in range(1, after + 1):
            put(f"{after}", f"E#{n:03}", event_type="cleanup")
    put("retried", "E#000", event_type="workflow_error")
    put("retried", "E#001", event_type="workflow_complete")
    found = list(list_workflows(sort_key_prefix=prefix))
    assert {w.workflow_id: (w.state, w.ending and w.ending.timestamp, w.last) for w in found} == {
        "5": ("failed", "E#000", "E#005"),
        "99": ("failed", "E#000", "E#099"),
        "100": ("unknown", None, "E#100"),
        "retried": ("completed", "E#001", "E#001"),
    }
    assert {workflow.first for workflow in found} == {"E#000"}


def test_listing_reads_only_five_events_of_a_long_workflow_that_has_ended(table, proxy):
    table.fill(30)
    table.put(31, kind="workflow_complete")
    assert [workflow.state for workflow in list_workflows()] == ["completed"]
    queries = [json.loads(sent.body) for sent in proxy.requests if sent.operation == "Query"]
    assert [query["Limit"] for query in queries] == [5]


def test_ls_filters_by_state_and_prefix(make):
    put = make(pk="S", sk="S")
    put("a", "CONFIG"), put("a", "E#1"), put("a", "E#2", event_type="workflow_error")
    put("b", "E#1"), put("no events", "META")
    last_event = {"pk": "a", "sk": "E#2", "event_type": "workflow_error"}
    assert command("ls", "--sort-key-prefix", "E#", "--state", "failed") == [
        {
            "workflow_id": "a",
            "state": "failed",
            "first": "E#1",
            "last": "E#2",
            "last_event": last_event,
            "ending": last_event,
        }
    ]
    assert len(command("ls", "--sort-key-prefix", "E#")) == 2
    with pytest.raises(InputError, match="state must be"):
        list_workflows("done")
