"""Wraps ``dynapoll.web.stream`` in a Django response that works under both WSGI and ASGI.

A stream can stay open for hours, so the request's database connections are closed when it starts.
"""

import asyncio
from collections.abc import AsyncIterator, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from math import inf
from typing import Any

import django
from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse

from dynapoll._util.monotonic import real_monotonic
from dynapoll.config import Config
from dynapoll.django.connections import release_connections
from dynapoll.events import Key
from dynapoll.web.receipts import read_receipt
from dynapoll.web.stream import Stream, without_blanks

_HEADERS = {
    # Whatever buffers or compresses a response holds its messages back, and each heeds a different
    # header: no-transform is for proxies that compress, the next for nginx, and the last for
    # Django's GZipMiddleware.
    "Cache-Control": "no-store, no-transform",
    "X-Accel-Buffering": "no",
    "Content-Encoding": "identity",
}
# The seconds after which a stream is ended. Under ASGI, Django 4.2 never learns that a browser has
# gone, and would poll for it for ever. A browser that is still there simply reconnects.
_LONGEST_ON_ASGI = 300 if django.VERSION < (5,) else inf


def event_stream(
    request: HttpRequest,
    workflow_id: Key,
    *,
    heartbeat: float = 15,
    config: Config | None = None,
    **settings: Any,
) -> HttpResponseBase:
    """Returns a response that streams a workflow's events to a browser's ``EventSource``.

    This checks no permissions, so check first that the user may see the workflow. A browser that
    reconnects resumes where it was. Once it has been sent the workflow's end, it gets a 204.

    After ``heartbeat`` seconds of quiet a comment is sent, which is how a server notices that the
    browser has gone. ``config`` and ``settings`` are as for ``dynapoll.follow``. Each open stream
    occupies one thread.
    """
    stream = Stream.of(workflow_id, heartbeat, config, settings)
    last_event_id = request.headers.get("Last-Event-ID")
    if (receipt := read_receipt(last_event_id)) and receipt.stage == "ended":
        # A 204 tells an EventSource to stop reconnecting.
        return HttpResponse(status=204, headers={"Cache-Control": "no-store"})
    chunks = stream.chunks(last_event_id)
    body = _on_a_thread(chunks) if isinstance(request, ASGIRequest) else _in_this_thread(chunks)
    return StreamingHttpResponse(body, content_type="text/event-stream", headers=_HEADERS)


def _in_this_thread(chunks: Generator[bytes, None, None]) -> Iterator[bytes]:
    release_connections()
    yield from without_blanks(chunks)


async def _on_a_thread(chunks: Generator[bytes, None, None]) -> AsyncIterator[bytes]:
    """Each read blocks, so a stream has its own thread. A few tabs would use up a shared pool."""
    await sync_to_async(release_connections)()
    loop, deadline = asyncio.get_running_loop(), real_monotonic() + _LONGEST_ON_ASGI
    thread = ThreadPoolExecutor(1, "dynapoll-stream")
    try:
        while (chunk := await loop.run_in_executor(thread, next, chunks, None)) is not None:
            if chunk:
                yield chunk
            elif real_monotonic() > deadline:
                return
    finally:
        thread.submit(chunks.close)  # It runs after any ``next`` in progress, which is brief.
        thread.shutdown(wait=False)
