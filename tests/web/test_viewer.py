"""The viewer's server, without a browser."""

import contextlib
import json
import signal
import socket

import pytest

import dynapoll
from dynapoll.web import directory
from dynapoll.web.viewer import MOST_STREAMS
from tests.support.servers import DYNAPOLL, eventually, process, run
from tests.support.sse import get, messages, pollers

ROUTES = ["", "main.js", "workflows", "events?workflow=wf"]


def status_of(url, **headers):
    with get(url, **headers) as response:
        return response.status


def listed(url, query=""):
    """The list, once no scan is under way."""

    def look(query=""):
        with get(f"{url}workflows?{query}") as response:
            return json.load(response)

    look(query)
    return eventually(lambda: not (found := look())["scanning"] and found)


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
        assert {message["event"] for message in stream} <= {"status"}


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
            first = next(message for message in messages(response) if "id" in message)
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
