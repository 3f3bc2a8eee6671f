"""What goes over the wire."""

import json
import re

import pytest

LAST = b"GET /hello HTTP/1.1\r\nConnection: close\r\n\r\n"


@pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/1.0\r\nConnection: keep-alive"])
@pytest.mark.parametrize("path", ["/hello", "/unsized", "/written", "/unchanged", "/broken"])
def test_head_has_no_body_and_keeps_the_connection(site, path, version):
    client = site.connect().send(f"HEAD {path} {version}\r\n\r\n".encode() + LAST)
    head, following, body = client.rest().split(b"\r\n\r\n")
    assert b"Connection: close" not in head
    assert (b"Connection: Keep-Alive" in head) == ("1.0" in version)
    assert following.startswith(b"HTTP/1.1 200 OK")
    assert body == b"hello"


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize(
    ("header", "reason", "message"),
    [
        ("no colon", "Bad Request", "Malformed request"),
        ("Content-Length: 9999999", "Request Entity Too Large", "64 KB"),
        ("Name: ".ljust(262_144 - 22, "x"), "Request Header Fields Too Large", "Too Large"),
    ],
    ids=["400", "413", "431"],
)
def test_a_refusal_has_a_json_body_unless_it_is_for_a_head(site, method, header, reason, message):
    request = f"{method} /hello HTTP/1.1\r\n{header}\r\n\r\n".encode()
    head, body = site.connect().send(request).rest().split(b"\r\n\r\n")
    assert reason.encode() in head
    if method == "HEAD":
        assert body == b""
    else:
        assert message in json.loads(body)["error"]["message"]


def test_pipelined_requests_are_answered_in_order(site):
    wire = site.connect().ask("/unchanged", "/file", "/broken", "/unchanged").send(LAST).rest()
    assert re.findall(rb"HTTP/1.1 (\d+)", wire) == [b"304", b"200", b"500", b"304", b"200"]


def test_nothing_is_served_after_a_request_to_close(site, app):
    assert site.connect().send(LAST + b"GET /file HTTP/1.1\r\n\r\n").rest().endswith(b"hello")
    assert not app.files
