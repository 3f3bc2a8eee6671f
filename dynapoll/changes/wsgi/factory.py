"""Builds the feed's WSGI app. What needs the ``server`` extra is imported only then."""

import os
from typing import TYPE_CHECKING
from wsgiref.types import WSGIApplication

from dynapoll._util.text import quoted
from dynapoll.changes.history.log import ChangeLog
from dynapoll.changes.model import DEFAULT_PATH, DEFAULT_RATE
from dynapoll.changes.wsgi.keys import KeyLookup, KeysFile
from dynapoll.config.extras import require
from dynapoll.errors import ConfigError

if TYPE_CHECKING:
    from dynapoll.changes.wsgi.app import ChangesApp

Keys = str | os.PathLike[str] | KeyLookup


def create_app(
    log: ChangeLog,
    keys: Keys = "keys.json",
    *,
    path: str = DEFAULT_PATH,
    limiter_uri: str = "memory://",
    rate: int = DEFAULT_RATE,
    max_waiters: int = 0,
) -> WSGIApplication:
    """Returns a WSGI app that serves ``log`` as a changes feed.

    - ``keys`` is the path of a keys file, or a function that takes an API key and returns its
      ``Grant``, or ``None`` to refuse it.
    - ``path`` is where the feed is served. Its health check is at ``/health`` under that path.
    - ``rate`` is each key's quota: how many GETs a minute may be answered with 200.
    - ``limiter_uri`` is where quotas are counted. Give ``redis://HOST:PORT`` to share the counts
      between processes.
    - ``max_waiters`` is how many long polls may be held open at once. Each occupies one of your
      server's workers, so by default none is held, and they are answered at once.

    Needs the ``server`` extra. Raises ``ConfigError`` if ``rate``, ``max_waiters`` or
    ``limiter_uri`` is wrong, or if the keys file can't be read.
    """
    return make_app(log, keys, path, limiter_uri, rate, max_waiters)


def make_app(
    log: ChangeLog, keys: Keys, path: str, limiter_uri: str, rate: int, max_waiters: int
) -> "ChangesApp":
    """Does the work of ``create_app``, for callers that need the ``ChangesApp``'s own members."""
    require("server", "Serving the changes feed")
    from dynapoll.changes.wsgi.app import ChangesApp
    from dynapoll.changes.wsgi.quota import Quota

    for name, value, least in (("rate", rate, 1), ("max_waiters", max_waiters, 0)):
        if type(value) is not int or value < least:
            raise ConfigError(
                f"{name} must be a whole number, {least} or more, not {quoted(value)}."
            )
    lookup = keys if callable(keys) else KeysFile(keys)
    return ChangesApp(log._store, lookup, path, Quota(limiter_uri, rate), max_waiters)
