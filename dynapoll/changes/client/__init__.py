"""The client of a changes feed, which polls a server and delivers each change.

There is a source for each *dialect*, or kind of server: ``native.py`` for dynapoll's own, and
``veritas.py`` for Veritas Kanban. ``source.py`` has what they share.
"""
