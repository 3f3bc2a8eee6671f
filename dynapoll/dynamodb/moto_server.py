"""The child process of embedded DynamoDB. It takes one JSON order a line, and answers each."""

import io
import json
import logging
import socket
import sys
import threading
from collections import deque
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from moto.core.model_instances import reset_model_data
from moto.dynamodb.models import dynamodb_backends
from moto.dynamodbstreams.models import dynamodbstreams_backends
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

_SERVER_FAULTS = {"InternalServerError": 500, "ServiceUnavailable": 503}
# Only these fail, so a test can go on writing through an outage.
_READS = {"Query", "Scan", "GetRecords"}
# moto would keep every shard iterator, and each poll makes one. A retry needs only a recent one.
_USED_ITERATORS_KEPT = 100


class _App:
    def __init__(self) -> None:
        self._tables = create_backend_app("dynamodb")
        self._streams = create_backend_app("dynamodbstreams")
        # Guards moto's tables, whose conditional writes aren't atomic, and all that is below.
        self._lock = threading.Lock()
        self._failures = 0
        self._code = ""
        self._used_iterators: deque[str] = deque()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        service, _, operation = environ.get("HTTP_X_AMZ_TARGET", "").partition(".")
        body = Request(environ).get_data()
        environ["wsgi.input"] = io.BytesIO(body)
        with self._lock:
            reset_model_data()  # moto's list, for its dashboard, of every object that it has made.
            app: WSGIApplication = self._streams if "Streams" in service else self._tables
            if self._failures and operation in _READS:
                self._failures -= 1
                app = _refusal(self._code, "Injected by fail_next()")
            elif operation == "GetRecords" and not self._use(json.loads(body)["ShardIterator"]):
                app = _refusal("ExpiredIteratorException", "The iterator has expired")
            return app(environ, start_response)

    def obey(self, fail: int = 0, code: str = "", reset: bool = False) -> None:
        with self._lock:
            self._failures, self._code = fail, code
            if reset:
                for tables in dynamodb_backends.values():
                    tables.reset()
                for streams in dynamodbstreams_backends.values():
                    streams.reset()

    def _use(self, iterator: str) -> bool:
        """Whether moto still has this iterator. The one that was used longest ago makes way."""
        stores = [
            region.shard_iterators
            for account in dynamodbstreams_backends.values()
            for region in account.values()
        ]
        self._used_iterators.append(iterator)
        if len(self._used_iterators) > _USED_ITERATORS_KEPT:
            oldest = self._used_iterators.popleft()
            for store in stores:
                store.pop(oldest, None)
        return any(iterator in store for store in stores)


def _refusal(code: str, message: str) -> Response:
    return Response(json.dumps({"__type": code, "message": message}), _SERVER_FAULTS.get(code, 400))


def _main() -> None:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    try:
        listener = socket.create_server(("127.0.0.1", json.loads(input())["port"]), backlog=256)
    except OSError as error:
        print(json.dumps({"error": error.strerror}), flush=True)
        return
    app = _App()
    server = make_server("127.0.0.1", 0, app, threaded=True, fd=listener.fileno())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(json.dumps({"port": listener.getsockname()[1]}), flush=True)
    for line in sys.stdin:
        app.obey(**json.loads(line))
        print("{}", flush=True)


if __name__ == "__main__":
    _main()
