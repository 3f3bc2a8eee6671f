"""The loop that reads a source, gives its events to a sink, and commits the position.

A *run* is one stretch of polling, from a start to its stop. Begin with ``loop.py``, and then the
two interfaces that it joins: ``source.py`` and ``sink.py``.
"""
