"""Following, listing and writing workflows.

A *workflow* is the series of items that share one partition key, ordered by their sort key. Each
item is an *event*. To see how one is followed, start with ``cursor.py``.
"""
