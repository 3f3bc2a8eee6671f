"""The viewer's server, without a browser."""

import contextlib
import json
import signal
import socket

import pytest

import dynapoll
from dynapoll.web import directory
from dynapoll.web.viewer import MOST_STREAMS
from tests.support.memory import Gate
from tests.support.servers import DYNAPOLL, eventually, process, run
from tests.support.sse import get, messages, pollers

ROUTES = ["", "main.js", "workflows", "events?workflow=wf"]


def status_of(url, **headers):
    with get(url, **headers) as response:
        return response.status


def look(url, query=""):
    with get(f"{url}workflows?{query}") as response:
        return json.load(response)


def listed(url, query=""):
    """The list, once no scan is under way."""
    look(url, query)
    return eventually(lambda: not (found := look(url))["scanning"] and found)


def states(found):
    return {workflow["id"]: workflow["state"] for workflow in found["workflows"]}


@pytest.mark.parametrize("route", ROUTES)
def test_no_token_or_another_host_gets_nothing(memory, make_viewer, route):
    viewer = make_viewer()
    url, token = viewer.url() + route, viewer.token
    for wrong in ["", token[:-1], token + "x", "%C3%A9"]:
        assert status_of(url.replace(token, wrong)) == 403
    for host in ["example.test", "localhost.example.test", "127.0.0.1.example.test:80", ""]:
        assert status_of(url, Host=host) == 403
    assert memory.queries == []


def test_it_serves_its_own_files_and_no_others_to_this_machine_alone(make_viewer):
    viewer = make_viewer()
    assert viewer.server_address[0] == "127.0.0.1"
    assert viewer.token != make_viewer().token
    for name in viewer.files:
        with get(viewer.url() + name, Host="LocalHost:9") as response:
            assert response.status == 200
            assert "default-src 'self'" in response.headers["Content-Security-Policy"]
    assert status_of(viewer.url() + "../viewer.py") == 404
    assert status_of(viewer.url().rstrip("/")) == 307
    assert status_of(viewer.url() + "events?workflow=") == 400


def test_past_its_streams_it_refuses_more_and_still_serves_pages(memory, make_viewer):
    url = make_viewer().url()
    with contextlib.ExitStack() as tabs:
        for _ in range(MOST_STREAMS):
            assert tabs.enter_context(get(f"{url}events?workflow=wf")).status == 200
        with get(f"{url}events?workflow=wf") as refusal:
            assert (refusal.status, b"Close another tab" in refusal.read()) == (503, True)
        assert status_of(url) == 200
    eventually(lambda: status_of(f"{url}events?workflow=wf") == 200)
    eventually(lambda: not pollers())


def test_closing_the_viewer_ends_its_streams(memory, make_viewer):
    viewer = make_viewer()
    with get(f"{viewer.url()}events?workflow=wf") as response:
        stream = messages(response)
        next(stream)
        viewer.shutdown()
        viewer.server_close()
        assert "end" not in {message["event"] for message in stream}


def test_running_workflows_stay_fresh_between_scans(dynapoll_table, make_viewer, monkeypatch):
    monkeypatch.setattr(directory, "_LEAST_REST", 0.01)
    monkeypatch.setattr(directory, "_REST_FOR_EACH_WORKFLOW", 1000)
    gone = dynapoll.emit("gone", "workflow_complete")
    dynapoll.emit("first", "note")
    url = make_viewer().url()
    before = listed(url)
    assert states(before) == {"gone": "completed", "first": "running"}
    with get(f"{url}workflows?version={before['version']}") as response:
        assert json.load(response)["workflows"] is None

    dynapoll.emit("second", "note")
    dynapoll.emit("first", "workflow_error")
    key = {"workflow_id": "gone", "timestamp": gone.timestamp}
    dynapoll.get_dynamodb_resource().Table(dynapoll_table.name).delete_item(Key=key)
    eventually(lambda: states(listed(url)) == {"gone": "completed", "first": "failed"})
    assert states(listed(url, "rescan=1")) == {"first": "failed", "second": "running"}


def test_a_list_past_its_limit_says_so(dynapoll_table, make_viewer, monkeypatch):
    monkeypatch.setattr(directory, "MOST_WORKFLOWS", 2)
    for name in "abc":
        dynapoll.emit(name, "note")
    found = listed(make_viewer().url())
    assert (len(found["workflows"]), found["partial"]) == (2, True)


def test_ui_prints_its_address_and_stops_with_a_page_open(dynapoll_table):
    dynapoll.emit("a/b #1", "note")
    with process([*DYNAPOLL, "ui", "a/b #1"]) as child:
        url, _, place = child.stdout.readline().strip().partition("#")
        assert place == "workflow=a%2Fb%20%231"
        with get(f"{url}events?{place}") as response:
            first = next(message for message in messages(response) if "event" not in message)
            assert first["data"]["type"] == "note"
            child.send_signal(signal.SIGTERM)
            assert child.wait(20) == 0
        assert "Traceback" not in child.stderr.read()


def test_ui_names_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("ui", "--port", taken.getsockname()[1])
    assert (result.returncode, "Choose another --port" in result.stderr) == (2, True)


def test_the_demo_refuses_flags_that_the_viewer_has_no_use_for():
    result = run("demo", "--ui", "--json")
    assert (result.returncode, "--ui" in result.stderr) == (2, True)


def test_a_running_workflow_is_searched_for_an_ending_only_once(
    dynalite_table, network, make_viewer, monkeypatch
):
    monkeypatch.setattr(directory, "_LEAST_REST", 0.01)
    dynalite_table.fill(120)
    url = make_viewer().url()
    eventually(lambda: listed(url) and network.count("Scan") > 4)
    queries = [json.loads(sent.body) for sent in network.requests if sent.operation == "Query"]
    limits = [query["Limit"] for query in queries]
    assert (limits[:3], set(limits[3:])) == ([5, 20, 75], {5})

    dynalite_table.put(121, kind="workflow_error")
    dynalite_table.put(*range(122, 130))
    eventually(lambda: states(listed(url)) == {"wf": "failed"})


def test_a_running_workflow_stays_so_as_it_grows_and_an_unknown_one_stays_unknown(
    dynalite_table, network, make_viewer, monkeypatch
):
    monkeypatch.setattr(directory, "_LEAST_REST", 0.01)
    dynalite_table.fill(99)
    dynalite_table.fill(101, workflow_id="long")
    url = make_viewer().url()
    assert states(listed(url)) == {"wf": "running", "long": "unknown"}
    dynalite_table.put(100, 101, 102)
    scans = network.count("Scan")
    eventually(lambda: listed(url) and network.count("Scan") > scans + 6)
    assert states(listed(url)) == {"wf": "running", "long": "unknown"}


def test_the_list_finds_a_late_ending_by_itself(dynalite_table, make_viewer, monkeypatch):
    monkeypatch.setattr(directory, "_LEAST_REST", 0.05)
    monkeypatch.setattr(directory, "_SEARCH_AFRESH_EVERY", 0.01, raising=False)
    dynalite_table.put(1, *range(10, 20))
    url = make_viewer().url()
    assert states(listed(url)) == {"wf": "running"}
    dynalite_table.put(2, kind="workflow_error")
    eventually(lambda: states(look(url)) == {"wf": "failed"}, 10)


def test_scan_now_finds_an_ending_that_came_very_late(dynalite_table, make_viewer):
    dynalite_table.put(1, *range(10, 20))
    url = make_viewer().url()
    assert states(listed(url)) == {"wf": "running"}
    dynalite_table.put(2, kind="workflow_error")
    assert states(listed(url, "rescan=1")) == {"wf": "failed"}


def test_an_outages_error_clears_before_the_scan_has_finished(
    dynalite_table, network, make_viewer, monkeypatch
):
    monkeypatch.setattr(directory, "_LEAST_REST", 0.01)
    dynalite_table.put(1)
    url, gate = make_viewer().url(), Gate()
    network.is_down = lambda exchange: True
    eventually(lambda: look(url)["error"])
    # Only a scan that has found the workflow has a key to start from.
    network.is_down = lambda exchange: b"ExclusiveStartKey" in exchange.body and gate.block()
    found = eventually(lambda: (found := look(url))["workflows"] and found)
    gate.open()
    assert (found["scanning"], found["error"]) == (True, None)


def test_a_changed_workflow_is_read_without_waiting_for_the_scan(
    dynalite_table, network, make_viewer
):
    for name in "ab":
        dynalite_table.put(1, workflow_id=name)
    viewer, gate = make_viewer(), Gate()
    network.is_down = lambda exchange: network.count("Scan") > 1 and gate.block()
    for name in "ab":
        viewer.directory.note_change(name, afresh=True)
    look(viewer.url())
    gate.wait_until_reached()
    found = look(viewer.url())
    gate.open()
    assert states(found).keys() == {"a", "b"}


def test_where_describing_is_denied_a_page_uses_the_lists_keys(dynapoll_table, make_viewer, serve):
    def answer(exchange):
        if exchange.operation == "DescribeTable":
            return exchange.refuse("AccessDeniedException")
        return exchange.forward(dynapoll_table.endpoint_url)

    dynapoll.get_dynamodb_resource().create_table(
        TableName="numbered",
        KeySchema=[
            {"AttributeName": "workflow_id", "KeyType": "HASH"},
            {"AttributeName": "timestamp", "KeyType": "RANGE"},
        ],
        AttributeDefinitions=[
            {"AttributeName": name, "AttributeType": "N"} for name in ("workflow_id", "timestamp")
        ],
        BillingMode="PAY_PER_REQUEST",
    ).put_item(Item={"workflow_id": 7, "timestamp": 1})
    url = make_viewer(table_name="numbered", endpoint_url=serve(answer).url).url()
    assert states(listed(url)) == {"7": "running"}
    with get(f"{url}events?workflow=7") as response:
        assert next(m for m in messages(response) if "event" not in m)["data"]["key"] == "1"
    assert status_of(f"{url}events?workflow=seven") == 400


@pytest.fixture
def streaming(dynapoll_table, make_viewer, serve):
    """A viewer with the stream. The operations in ``denied`` fail, and scans wait at ``gate``."""

    def answer(exchange):
        if exchange.operation == "Scan" and proxy.gate:
            proxy.gate.block()
        if exchange.operation in proxy.denied:
            return exchange.refuse("AccessDeniedException")
        return exchange.forward(dynapoll_table.endpoint_url)

    proxy = serve(answer)
    proxy.denied, proxy.gate = set(), None
    viewer = make_viewer(stream=True, endpoint_url=proxy.url, max_backoff=0.1)
    proxy.viewer, proxy.directory = viewer.url(), viewer.directory
    assert listed(proxy.viewer)["due_in"] is None
    return proxy


def test_when_the_stream_fails_it_says_so_and_scans_until_it_works(streaming, monkeypatch):
    monkeypatch.setattr(directory, "_LEAST_REST", 0.05)
    url, streaming.denied = streaming.viewer, {"GetRecords"}
    eventually(lambda: "GetRecords" in (listed(url)["error"] or ""))
    dynapoll.emit("wf", "note")
    eventually(lambda: states(listed(url)) == {"wf": "running"})
    streaming.denied = set()
    eventually(lambda: (found := listed(url))["due_in"] is None and not found["error"])


def test_a_scan_during_which_the_stream_failed_is_not_the_last(streaming, monkeypatch):
    monkeypatch.setattr(directory, "_LEAST_REST", 1000)
    url, streaming.gate = streaming.viewer, Gate()
    look(url, "rescan=1")
    streaming.gate.wait_until_reached()
    streaming.denied = {"GetRecords"}
    eventually(lambda: look(url)["error"])
    streaming.gate.open()
    assert listed(url)["due_in"] is not None


def test_a_scan_during_which_writes_were_dropped_is_not_the_last(streaming, monkeypatch):
    monkeypatch.setattr(directory, "_LEAST_REST", 1000)
    monkeypatch.setattr(directory, "MOST_WORKFLOWS", 2)
    url, streaming.gate = streaming.viewer, Gate()
    look(url, "rescan=1")
    streaming.gate.wait_until_reached()
    for name in "abc":
        streaming.directory.note_change(name, afresh=True)
    streaming.gate.open()
    assert listed(url)["due_in"] is not None


def test_a_write_that_could_not_be_read_is_listed_after_the_outage(streaming):
    url, streaming.denied = streaming.viewer, {"Query"}
    dynapoll.emit("wf", "note")
    eventually(lambda: listed(url)["error"])
    streaming.denied = set()
    eventually(lambda: (found := listed(url))["workflows"] and not found["error"])


def test_the_stream_moves_a_workflows_start_both_ways(dynapoll_table, streaming):
    def starts_at(key):
        eventually(lambda: [w["first"] for w in listed(streaming.viewer)["workflows"]] == [key])

    for stamp in 20, 10:
        dynapoll_table.put(key := {"workflow_id": "wf", "timestamp": stamp})
        starts_at(str(stamp))
    dynapoll.get_dynamodb_resource().Table(dynapoll_table.name).delete_item(Key=key)
    starts_at("20")


def test_with_the_stream_a_deleted_workflow_is_forgotten(dynapoll_table, streaming):
    dynapoll_table.put(key := {"workflow_id": "wf", "timestamp": 1})
    eventually(lambda: listed(streaming.viewer)["workflows"])
    dynapoll.get_dynamodb_resource().Table(dynapoll_table.name).delete_item(Key=key)
    found = eventually(lambda: not (found := listed(streaming.viewer))["workflows"] and found)
    assert found["found"] == 0


def test_ui_with_the_stream_of_a_table_that_has_none_still_lists_it(dynalite_table):
    dynalite_table.put(1)
    with process([*DYNAPOLL, "ui", "--stream"]) as child:
        url = child.stdout.readline().strip()
        eventually(lambda: "stream" in (listed(url)["error"] or ""))
        assert states(listed(url)) == {"wf": "running"}
        child.send_signal(signal.SIGTERM)
        assert child.wait(20) == 0
