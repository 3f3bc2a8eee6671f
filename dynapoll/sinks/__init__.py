"""Delivers the events that the engine has read, and decides what follows when a handler fails.

- ``ledger.py`` tracks each event from when it is read until it is finished.
- ``policy.py`` chooses between retrying, skipping, stopping and parking after a failure, and
  ``parking.py`` holds the parked events: those set aside to be tried later.
- ``callbacks.py``, ``loop.py`` and ``handler.py`` take events to a poller's callbacks, a ``for``
  loop and a command's handler.
- ``signals.py`` keeps a poller's list of callbacks, and ``calls.py`` times the running ones.
"""
