"""changes_view, in a project. ``test_databases.py`` runs this file."""

import json

import pytest
from asgiref.sync import async_to_sync
from django.test import AsyncClient, Client
from django.urls import re_path

from dynapoll.changes import Grant, open_change_log
from dynapoll.django import changes_view

URL, KEY = "/board/feed", {"X-API-Key": "admin"}
urlpatterns = []


@pytest.fixture(autouse=True)
def log(settings, tmp_path):
    settings.ROOT_URLCONF = __name__
    settings.MIDDLEWARE = ["django.middleware.csrf.CsrfViewMiddleware"]
    with open_change_log(tmp_path / "changes.db") as log:
        view = changes_view(log, {"admin": Grant("admin", write=True)}.get)
        urlpatterns[:] = [re_path(r"^board/feed(/health)?$", view)]
        yield log


def test_it_writes_reads_and_answers_304_with_a_key_and_no_csrf_token(log):
    client = Client(enforce_csrf_checks=True, headers=KEY)
    body = json.dumps({"type": "task.created", "taskId": "a"})
    posted = client.post(URL, body, "application/x-www-form-urlencoded")
    board = client.get(URL)
    assert (posted.status_code, board.json()["changes"]) == (201, [posted.json()])
    assert (
        client.get(URL, {"wait": 60}, headers={"If-None-Match": board["ETag"]}).status_code == 304
    )
    assert [Client().get(URL + end).status_code for end in ("", "/health")] == [401, 200]


@pytest.mark.filterwarnings("error")
def test_a_large_board_is_streamed_under_wsgi_and_asgi(log):
    for number in range(20):
        log.record("task.created", str(number), {"project": "日本", "bulk": "x" * 60_000})

    async def fetch():
        response = await AsyncClient().get(URL, {"project": "日本"}, headers=KEY)
        return b"".join([block async for block in response.streaming_content])

    body = b"".join(Client().get(URL, headers=KEY).streaming_content)
    assert json.loads(body)["changes"] == json.loads(async_to_sync(fetch)())["changes"]
    assert len(json.loads(body)["changes"]) == 20
