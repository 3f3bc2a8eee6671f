"""A loopback HTTP server that does as a test tells it: a proxy with faults, or a script."""

import contextlib
import http.client
import json
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class Exchange(BaseHTTPRequestHandler):
    """One request, with ways to answer it."""

    def do_GET(self):
        self.body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if len(self.body) < length:  # The client was killed in the middle of its request.
            return
        self.query = dict(parse_qsl(urlsplit(self.path).query))
        self.operation = self.headers.get("X-Amz-Target", "").rpartition(".")[2]
        self.server.requests.append(self)
        with contextlib.suppress(ConnectionError):
            self.server.answer(self)

    do_POST = do_GET

    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", headers=(), *, cut=False):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)

    def refuse(self, code, status=400, message="Refused"):
        self.reply(status, {"__type": f"com.amazon.coral.service#{code}", "message": message})

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def fetch(self, url):
        with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as upstream:
            upstream.request(self.command, self.path, self.body, dict(self.headers))
            response = upstream.getresponse()
            kept = {k: v for k, v in response.getheaders() if k.lower() in {"etag", "retry-after"}}
            return response.status, response.read(), kept

    def forward(self, url, **options):
        self.reply(*self.fetch(url), **options)


@contextlib.contextmanager
def serving(answer):
    """``answer(exchange)`` may be replaced on the server, which also has url and requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Exchange) as server:
        server.socket.listen(128)
        server.answer, server.requests = answer, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
