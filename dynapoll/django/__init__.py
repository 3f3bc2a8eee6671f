"""Runs dynapoll in a Django project. It needs the ``django`` extra.

Add ``"dynapoll.django"`` to ``INSTALLED_APPS``, and put dynapoll's settings in ``DYNAPOLL``. Then:

- Subclass ``TableCommand`` or ``PollingCommand`` for a management command that handles the events
  of a whole table or of one workflow.
- Give it a ``DatabaseCheckpoint`` to save its position in the same transaction as its rows.
- Return ``event_stream`` from a view to send a workflow's events to a browser.
- Route to ``changes_view`` to serve a changes feed.
"""

from dynapoll.config.extras import require

require("django", "dynapoll.django")

from dynapoll.django.command import PollingCommand, TableCommand  # noqa: E402
from dynapoll.django.feed import changes_view  # noqa: E402
from dynapoll.django.store import DatabaseCheckpoint  # noqa: E402
from dynapoll.django.stream import event_stream  # noqa: E402

__all__ = ["DatabaseCheckpoint", "PollingCommand", "TableCommand", "changes_view", "event_stream"]
