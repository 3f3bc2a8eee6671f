import json
import uuid
from pathlib import Path
from urllib.parse import urlencode

import pytest
import urllib3

from dynapoll.changes import ChangesPoller, Grant, create_app, open_change_log
from dynapoll.changes.waitress_adapter.capacity import find_capacity
from dynapoll.changes.waitress_adapter.loop import Server, listen


def location_for(request, store):
    if store == "sqlite":
        return Path("changes.db")
    if store == "moto":
        request.getfixturevalue("dynapoll_table")
    else:
        url = request.getfixturevalue("dynalite")
        request.getfixturevalue("monkeypatch").setenv("DYNAPOLL_ENDPOINT_URL", url)
    return f"dynamodb://log-{uuid.uuid4().hex}"


@pytest.fixture(params=["sqlite", "moto", "dynalite"])
def location(request):
    return location_for(request, request.param)


@pytest.fixture
def log(stack):
    return stack.enter_context(open_change_log("changes.db"))


class Http:
    def __init__(self, url):
        self.url = url
        self._pool = urllib3.PoolManager(retries=False, timeout=30)

    def request(self, method, query="", key="admin", tag=None, body=None, **fields):
        headers = {
            name: value
            for name, value in (("X-API-Key", key), ("If-None-Match", tag))
            if value is not None
        }
        url = f"{self.url}/api/changes?{query or urlencode(fields)}"
        return self._pool.request(method, url, headers=headers, body=body)

    def get(self, query="", **options):
        return self.request("GET", query, **options)

    def post(self, kind, task_id, key="admin", **data):
        body = json.dumps({"type": kind, "taskId": task_id, "data": data})
        return self.request("POST", key=key, body=body)


@pytest.fixture
def host(stack):
    """Serve a WSGI app on waitress, as ``changes serve`` does."""

    def host(app, on_stop=None):
        server = Server(app, listen("127.0.0.1", 0), find_capacity(), on_stop)
        stack.enter_context(server.running())
        return Http(f"http://127.0.0.1:{server.effective_port}")

    return host


@pytest.fixture
def grants():
    return {
        "admin": Grant("admin", write=True),
        "reader": Grant("reader"),
        "red": Grant("red", ["red"], write=True),
    }


@pytest.fixture
def feed(host, log, grants):
    return host(create_app(log, grants.get))


@pytest.fixture
def make_poller(stack, clock):
    def make(url, api_key="admin", **options):
        return stack.enter_context(ChangesPoller(url, api_key, **{"clock": clock} | options))

    return make
