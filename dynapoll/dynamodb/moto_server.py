"""The child process of embedded DynamoDB, which serves moto over HTTP.

The parent controls it through standard input, with one JSON command a line. Each is answered with a
line on standard output. The process ends when its input closes.
"""

import io
import json
import logging
import socket
import sys
import threading
from collections import deque
from collections.abc import Iterable
from datetime import datetime, timedelta
from types import SimpleNamespace
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from moto.core.model_instances import reset_model_data
from moto.dynamodb.models import DynamoDBBackend, dynamodb_backends
from moto.dynamodbstreams.models import dynamodbstreams_backends
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

_SERVER_FAULTS = {"InternalServerError": 500, "ServiceUnavailable": 503}
# Only these fail, so a test can go on writing through an outage.
_READS = {"Query", "Scan", "GetRecords"}
# Marks the query that emit() makes before it writes.
_PART_OF_EMIT = b'"ReturnConsumedCapacity": "NONE"'
# moto would keep every shard iterator, and each poll makes one. A retry needs only a recent one.
_USED_ITERATORS_KEPT = 100


class _App:
    """A WSGI app that passes one request at a time to moto, and injects a test's failures."""

    def __init__(self) -> None:
        self._tables = create_backend_app("dynamodb")
        self._streams = create_backend_app("dynamodbstreams")
        # Guards moto's tables, whose conditional writes aren't atomic, and all that is below.
        self._lock = threading.Lock()
        self._failures = 0
        self._code = ""
        self._used_iterators: deque[str] = deque()
        # The ARNs of the streams that have been replaced. moto would answer for their successors.
        self._lost_streams: set[str] = set()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        service, _, operation = environ.get("HTTP_X_AMZ_TARGET", "").partition(".")
        body = Request(environ).get_data()
        environ["wsgi.input"] = io.BytesIO(body)
        with self._lock:
            reset_model_data()  # moto's list, for its dashboard, of every object that it has made.
            app: WSGIApplication = self._streams if "Streams" in service else self._tables
            if self._failures and operation in _READS and _PART_OF_EMIT not in body:
                self._failures -= 1
                app = _refusal(self._code, "Injected by fail_next()")
            elif "Streams" in service and _stream_named_in(body) in self._lost_streams:
                app = _refusal("ResourceNotFoundException", "Lost by cause_gap()")
            elif operation == "GetRecords" and not self._use(json.loads(body)["ShardIterator"]):
                app = _refusal("ExpiredIteratorException", "The iterator has expired")
            return app(environ, start_response)

    def obey(self, order: str, **arguments: Any) -> None:
        with self._lock:
            getattr(self, f"_{order}")(**arguments)

    def _fail_next(self, count: int, code: str) -> None:
        self._failures, self._code = count, code

    def _reset(self) -> None:
        self._failures = 0
        self._lost_streams.clear()
        for tables in dynamodb_backends.values():
            tables.reset()
        for streams in dynamodbstreams_backends.values():
            streams.reset()

    def _replace_stream(self, table_name: str, region: str) -> None:
        for account in dynamodb_backends.values():
            table = account[region].tables.get(table_name)
            if table is None or (label := table.latest_stream_label) is None:
                continue
            self._lost_streams.add(f"{table.table_arn}/stream/{label}")
            table.set_stream_specification(table.stream_specification)
            # A label is the time when its stream began, and limits how far back ``since`` may go.
            # With the present time, that limit would depend on how long the test had taken.
            began = datetime.fromisoformat(label) + timedelta(microseconds=1)
            table.latest_stream_label = began.isoformat()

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


def _stream_named_in(body: bytes) -> str:
    request = json.loads(body)
    return str(request.get("StreamArn") or request.get("ShardIterator")).partition("|")[0]


_update_item = DynamoDBBackend.update_item


def _update_with_one_record(self: DynamoDBBackend, name: str, *args: Any, **kwargs: Any) -> Any:
    """moto makes a missing item by putting its keys and then updating it, with a record of each."""
    table: Any = self.get_table(name)
    shard, writes = table.stream_shard, []
    table.stream_shard = SimpleNamespace(add=lambda old, new: writes.append((old, new)))
    try:
        return _update_item(self, name, *args, **kwargs)
    finally:
        table.stream_shard = shard
        if shard is not None and writes:
            shard.add(*writes[-1])


def _refusal(code: str, message: str) -> Response:
    return Response(json.dumps({"__type": code, "message": message}), _SERVER_FAULTS.get(code, 400))


def _main() -> None:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    try:
        listener = socket.create_server(("127.0.0.1", json.loads(input())["port"]), backlog=256)
    except OSError as error:
        print(json.dumps({"error": error.strerror}), flush=True)
        return
    DynamoDBBackend.update_item = _update_with_one_record  # type: ignore[assignment]
    app = _App()
    server = make_server("127.0.0.1", 0, app, threaded=True, fd=listener.fileno())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(json.dumps({"port": listener.getsockname()[1]}), flush=True)
    for line in sys.stdin:
        app.obey(**json.loads(line))
        print("{}", flush=True)


if __name__ == "__main__":
    _main()
