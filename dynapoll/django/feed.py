"""Serves the changes feed's app from a Django view, under both WSGI and ASGI."""

from collections.abc import AsyncIterator, Callable
from typing import IO, Any

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.db import connections, transaction
from django.http import FileResponse, HttpRequest, HttpResponse, HttpResponseBase
from django.views.decorators.csrf import csrf_exempt

from dynapoll.changes.history.log import ChangeLog
from dynapoll.changes.model import DEFAULT_RATE, HEALTH
from dynapoll.changes.wsgi.answers import BLOCK_BYTES
from dynapoll.changes.wsgi.factory import Keys, make_app


def changes_view(
    log: ChangeLog,
    keys: Keys = "keys.json",
    *,
    limiter_uri: str = "memory://",
    rate: int = DEFAULT_RATE,
    max_waiters: int = 0,
) -> Callable[..., HttpResponseBase]:
    """Returns a view that serves the change log ``log`` at whatever URL you route to it.

    At a URL that ends in ``/health``, the view answers the feed's health check instead. Callers
    identify themselves with an API key, so it asks for no CSRF token and no login.

    ``keys`` is a keys file, or a function from a key to its ``Grant`` or ``None``. Each key gets
    ``rate`` answers of 200 a minute, and replicas share that quota if ``limiter_uri`` is
    ``redis://HOST:PORT``. Up to ``max_waiters`` long polls are held open, and each occupies a
    worker.
    """
    app = make_app(log, keys, "/", limiter_uri, rate, max_waiters)

    @csrf_exempt
    def view(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        path = HEALTH if request.path.rstrip("/").endswith(HEALTH) else "/"
        environ = request.META | {"PATH_INFO": path, "wsgi.input": request}
        environ["wsgi.input_terminated"] = True
        if isinstance(request, ASGIRequest):
            # WSGI gives the query's bytes as Latin-1, while Django's ASGI request decodes UTF-8.
            environ["QUERY_STRING"] = request.META["QUERY_STRING"].encode().decode("latin-1")
        answer = app.answer(environ)
        if isinstance(body := answer.body, bytes):
            return HttpResponse(body, status=answer.status, headers=dict(answer.headers))
        response = FileResponse(body)
        for name, value in answer.headers:
            response[name] = value
        if isinstance(request, ASGIRequest):
            # Given a synchronous iterator, Django would read the whole file into memory.
            response.streaming_content = _blocks(body)
        return response

    view.login_required = False  # type: ignore[attr-defined]
    for alias in connections:  # Under ATOMIC_REQUESTS, a long poll would hold a transaction open.
        transaction.non_atomic_requests(alias)(view)
    return view


async def _blocks(file: IO[bytes]) -> AsyncIterator[bytes]:
    while block := await sync_to_async(file.read)(BLOCK_BYTES):
        yield block
