"""Provides ``ChangesPoller``, the public client of a changes feed.

This module checks the user's arguments, and makes the source that decides what each run requests.
The command ``dynapoll changes watch`` has no poller, and uses ``Feed`` and ``feed_config``
directly.
"""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from dynapoll._util.text import quoted
from dynapoll.changes.board import Filter
from dynapoll.changes.client.long_poll import LongPoll
from dynapoll.changes.client.native import NativeSource
from dynapoll.changes.client.source import FeedSource, Tasks
from dynapoll.changes.client.transport import Transport, check_key, feed_url
from dynapoll.changes.client.veritas import VeritasSource
from dynapoll.changes.model import Change
from dynapoll.changes.wsgi.params import parse_wait
from dynapoll.checkpoints.targets import CheckpointTarget, store_for
from dynapoll.config import Config, scopes
from dynapoll.config.settings import parse
from dynapoll.errors import ConfigError, InputError
from dynapoll.events.since import When
from dynapoll.run.clock import Clock
from dynapoll.run.source import StopReason
from dynapoll.sinks.poller import Parts, Poller

DIALECTS = (NativeSource.dialect, VeritasSource.dialect)

_INTERVAL, _MAX_INTERVAL = 30.0, 300.0


class Feed:
    """A feed's address, API key, filter and dialect, from which each run's source is made.

    The constructor raises ``ConfigError`` for a bad argument, and nothing changes after that.
    """

    def __init__(
        self,
        url: str,
        api_key: str | None,
        filter: Filter,
        dialect: str,
        wait: object,
        path: str | None = None,
    ) -> None:
        self.url = feed_url(url, path)
        self._key = check_key(api_key)
        if not all(isinstance(value, str | None) for value in (filter.status, filter.project)):
            raise ConfigError("The status and project filters must each be one piece of text.")
        # The server treats a blank filter as no filter, so the client must too.
        self._filter = Filter(
            *(v if v and v.strip() else None for v in (filter.status, filter.project))
        )
        self._dialect = str(dialect).lower()
        if self._dialect not in DIALECTS:
            raise ConfigError(f"dialect must be 'dynapoll' or 'veritas', not {quoted(dialect)}.")
        try:
            self._wait = 0 if wait is None else parse_wait(wait)
        except InputError as error:
            raise ConfigError(str(error)) from None

    def source(self, since: str | datetime | timedelta | None, config: Config) -> FeedSource:
        """Returns a new source, with a connection of its own, that starts after ``since``.

        Raises ``InputError`` if ``since`` isn't a time.
        """
        start = None if since is None else When.parse(since).micros()
        transport = Transport(self.url, self._key)
        if self._dialect == VeritasSource.dialect:  # Veritas can't hold a request open.
            return VeritasSource(transport, self._filter, start)
        long_poll = LongPoll(self._wait, config.idle_timeout) if self._wait else None
        return NativeSource(transport, self._filter, start, long_poll)


def feed_config(settings: Mapping[str, Any]) -> Config:
    """Returns a feed poller's configuration, made from ``settings`` and the feed's defaults.

    The environment and settings files are not read, because their values are meant for workflows.
    Raises ``ConfigError`` for a setting that is wrong or doesn't apply to a feed.
    """
    given = {name: parse(name, value, "the arguments") for name, value in settings.items()}
    scopes.refuse_others("a feed's poller", given, scopes.PACE, scopes.WATCHING, scopes.HANDLERS)
    longest = given.get("max_interval") or _INTERVAL
    interval = given.setdefault("interval", min(_INTERVAL, longest))
    given.setdefault("max_interval", max(interval, _MAX_INTERVAL))
    return Config(**given)


class ChangesPoller(Poller[Change]):
    """Watches a changes feed, delivers each ``Change``, and keeps the board in ``tasks``.

    Call ``subscribe`` and then ``start_polling``. No request is sent before that.

    - ``url`` is the server's address, such as ``http://localhost:3001``. The feed is at ``path``
      under that address, which is ``/api/changes`` by default.
    - ``api_key`` is sent in the header ``X-API-Key``.
    - ``status`` and ``project`` limit the poller to the tasks that have those values.
    - ``dialect`` is ``"dynapoll"``, or ``"veritas"`` for a Veritas Kanban server.
    - ``wait`` asks the server to hold each request open until something changes, for up to that
      many seconds (60 at most). Without it the poller asks every 30 s, slowing to every 300 s while
      nothing changes. It has no effect on Veritas.
    - ``clock`` replaces the real clock, for tests.
    - ``settings`` are such as ``interval``, ``max_interval`` and ``retries``. None is read from the
      environment or a file.

    Raises ``ConfigError`` if an argument is wrong.
    """

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        *,
        status: str | None = None,
        project: str | None = None,
        dialect: str = "dynapoll",
        path: str | None = None,
        wait: float | str | timedelta | None = None,
        clock: Clock | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(clock)
        self._feed = Feed(url, api_key, Filter(status, project), dialect, wait, path)
        self._config = feed_config(settings)

    def start_polling(
        self,
        since: str | datetime | timedelta | None = None,
        checkpoint: CheckpointTarget | None = None,
    ) -> None:
        """Starts polling on a background thread. It does nothing if polling is under way.

        Without ``since``, the poller first delivers the board, as one ``task.created`` for each
        task, and then each new change. With ``since``, a time, an age, ``"now"`` or ``"oldest"``,
        it delivers only the changes after that. After a stop, it carries on without repeats.

        ``checkpoint`` says where to save the poller's position, such as a file's path. If a
        position has been saved there, it is used instead of ``since``.

        Raises ``InputError`` if ``since`` isn't a time, and ``CheckpointError`` if the checkpoint
        can't be used, as when it was saved for another URL, dialect or filter.
        """
        self._start(lambda: self._parts(since, checkpoint))

    def run(
        self,
        since: str | datetime | None = None,
        checkpoint: CheckpointTarget | None = None,
    ) -> StopReason:
        """Polls as ``start_polling`` does, but blocks until the run ends, and returns the reason.

        Raises the error that ended the run, if one did. On the main thread, SIGTERM and Ctrl-C stop
        the run cleanly, and Ctrl-C then raises ``KeyboardInterrupt``.
        """
        return self._run_here(lambda: self._parts(since, checkpoint))

    @property
    def tasks(self) -> Mapping[str, dict[str, Any]]:
        """A read-only snapshot of the board as of the last response: each task's fields, by id.

        In a callback, the snapshot may already include changes that are still to be delivered. For
        the task as it was just after the change in hand, use ``change.task``.
        """
        source = None if (run := self._run) is None else run.source
        return source.tasks if isinstance(source, FeedSource) else Tasks({})

    def _parts(
        self, since: str | datetime | timedelta | None, checkpoint: CheckpointTarget | None
    ) -> Parts[Change]:
        return self._feed.source(since, self._config), self._config, store_for(checkpoint, None)
