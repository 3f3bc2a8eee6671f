"""The sinks that every source shares, and the objects through which users hold a run.

A ``Poller`` gives events to callbacks on a thread of its own, and a ``Follower`` gives them to a
``for`` loop. ``workers.py`` spreads a sink's calls over threads, and ``policy.py`` says what
follows when one raises.
"""
