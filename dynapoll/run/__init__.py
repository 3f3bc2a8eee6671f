"""The polling engine, which decides what to read and when. It knows nothing of AWS or HTTP.

A *run* is one stretch of polling, from a start to its stop. These modules are the place to begin:

- ``source.py`` defines what the engine needs from a thing that can be polled.
- ``scheduler.py`` chooses each step of a run, and ``run.py`` carries the steps out on a thread.
- ``assembly.py`` builds a run from its parts.
- ``poller.py`` and ``follower.py`` are what users hold: a poller with callbacks, or an iterator.
"""
