"""A feed of changes to a board of tasks: the log, the ``GET /api/changes`` app, and its client.

A *task* is an id with some JSON fields, and a *change* is one thing that happened to one task. The
*log* keeps the changes in order. The *board* is what they add up to: the current fields of every
task that hasn't been archived or deleted. A program that reads the feed is a *watcher*. In this
package, a time that is an ``int`` is in microseconds since 1970.

- To write changes, call ``open_change_log`` (in ``history/``).
- To serve them, call ``create_app`` (in ``wsgi/``). The command ``dynapoll changes serve`` runs
  that app on waitress (in ``waitress_adapter/``).
- To watch a feed, make a ``ChangesPoller`` (in ``client/``).
"""

from dynapoll.changes.client.poller import ChangesPoller
from dynapoll.changes.history.log import ChangeLog, open_change_log
from dynapoll.changes.model import Change
from dynapoll.changes.wsgi.factory import create_app
from dynapoll.changes.wsgi.keys import Grant
from dynapoll.errors import ConflictError

__all__ = [
    "Change",
    "ChangeLog",
    "ChangesPoller",
    "ConflictError",
    "Grant",
    "create_app",
    "open_change_log",
]
