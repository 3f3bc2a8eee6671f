"""Answers a GET or a HEAD of the feed, once the caller's API key has been accepted.

The answer is a 304 if the caller's ETag shows that it is up to date, and a cached head is enough to
tell that. Otherwise it is the whole board or, if ``since`` was given, a page of changes. Only those
two count against the key's quota.
"""

import functools
from collections.abc import Callable
from contextlib import closing, nullcontext
from wsgiref.types import WSGIEnvironment

from dynapoll._util.times import now_micros
from dynapoll.changes.history.head import HeadCache
from dynapoll.changes.history.stores import Store
from dynapoll.changes.model import HELD_HEADER
from dynapoll.changes.wsgi import etag, params
from dynapoll.changes.wsgi.answers import Answer
from dynapoll.changes.wsgi.keys import Grant
from dynapoll.changes.wsgi.view import View
from dynapoll.changes.wsgi.waiters import NewEntries, Waiter, Waiters


class GetRequest:
    """One GET or HEAD, used only by the thread that handles it.

    ``spend`` counts the request against its quota, and raises if that is used up. It is called at
    most once, even if a long poll works its answer out twice.
    """

    def __init__(
        self,
        store: Store,
        head: HeadCache,
        environ: WSGIEnvironment,
        grant: Grant,
        spend: Callable[[], None],
    ) -> None:
        self._store, self._head, self._environ = store, head, environ
        self._spend: Callable[[], None] | None = spend
        self.asked, self._view = _parse_request(environ.get("QUERY_STRING", ""), grant.projects)
        # The head, if the answer had nothing for the caller. A long poll waits from there.
        self._nothing_up_to: int | None = None

    def answer_or_wait(self, waiters: Waiters, grant_now: Callable[[], Grant]) -> Answer:
        """Answers a long poll, first holding it if there is nothing new and ``waiters`` has room.

        ``grant_now`` looks the key up again after the wait, since it may have been revoked.
        """
        answer = self.answer()
        if self._nothing_up_to is None:
            return answer
        waiter = Waiter(self._view, self._nothing_up_to)
        if not waiters.admit(waiter):
            return answer
        try:
            # Under dynapoll's own server, parking frees the server for other requests during the
            # wait, and gives a way to tell whether the caller has hung up.
            parked = self._environ.get("dynapoll.parked")
            with parked() if parked else nullcontext(lambda: False) as hung_up:
                waiter.wait(self.asked.wait, hung_up)
        finally:
            waiters.dismiss(waiter)
        self._view = View(self.asked.filter, grant_now().projects)
        batch = waiter.batch
        answer = self.answer(batch if batch and batch.after == self.asked.since else None)
        answer.headers.append((HELD_HEADER, f"wait={self.asked.wait:g}"))
        return answer

    def answer(self, batch: NewEntries | None = None) -> Answer:
        """Returns the answer now. ``batch`` has the entries after ``since``, if already read."""
        asked, view, since = self.asked, self._view, self.asked.since
        head = batch.head if batch else self._head.recent()
        tag = None if head is None else self._tag_if_current(head)
        if head is None or (batch is None and (tag is None or (asked.exact and since != head))):
            head = self._head.read()
            tag = self._tag_if_current(head)
        is_head = self._environ["REQUEST_METHOD"] == "HEAD"
        if since is not None and since != head:
            # Reading changes raises GoneError if the log can't continue from since. A 304 or a HEAD
            # reads none, and a since after the head must be checked before it is refused as being
            # in the future. So start a read here, only for its check. A 304 needs that only with
            # exact.
            if asked.exact if tag else (is_head or since > head):
                with closing(self._store.between(since, head, exact=asked.exact)) as entries:
                    next(entries, None)
            if since > head:
                params.check_not_ahead(since, now_micros(), head)
        if tag is not None:
            self._nothing_up_to = None if is_head else head
            return Answer(304, [("ETag", tag)])
        if is_head:
            return Answer(200, [("ETag", etag.for_nothing_sent(view.id, since, head))])

        if self._spend is not None:
            self._spend()
            self._spend = None
        if since is None:
            with self._store.board() as (head, tasks):
                tag = etag.for_board(view.id, head)
                return Answer.of_any_size([("ETag", tag)], view.board_body(head, tasks))
        if batch:
            page = view.page(head, batch.entries, asked.limit, asked.with_tasks)
        else:
            with closing(self._store.between(since, head, exact=asked.exact)) as entries:
                page = view.page(head, entries, asked.limit, asked.with_tasks)
        self._nothing_up_to = None if page.changes or page.has_more else head
        tag = etag.for_range(view.id, since, page.through)
        return Answer(200, [("ETag", tag)], view.page_body(page))

    def _tag_if_current(self, head: int) -> str | None:
        tags = self._environ.get("HTTP_IF_NONE_MATCH", "")
        return etag.current(tags, self._view.id, self.asked.since, head)


# This is cached because a caller with nothing new sends the very same query again and again.
@functools.lru_cache(maxsize=1024)
def _parse_request(query: str, projects: frozenset[str] | None) -> tuple[params.Params, View]:
    asked = params.parse_query(query)
    return asked, View(asked.filter, projects)
