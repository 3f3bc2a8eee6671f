"""Follows every write to a table by reading the table's DynamoDB stream.

A *stream* is DynamoDB's log of the last 24 hours of writes. It holds one *record* for each write,
and is divided into *shards*. DynamoDB closes each shard every few hours and opens one or more
*children* in its place, in which its items' writes continue. *Opening* a shard gives an *iterator*,
a token that fetches one page of records and the next iterator. A record may have its item's *old
image* (before the write) and *new image* (after it). Times are seconds since 1970 on DynamoDB's
clock, so a wrong clock on this machine doesn't matter.

- ``poller`` and ``aws_lambda`` hold the public API.
- ``source`` connects a table to a run. ``cursor`` decides what to read, and does no I/O. It yields
  ``requests``, which ``reader`` carries out, and ``records`` turns their replies into events.
- ``cursor`` lists the shards, and starts the lanes in ``shards`` and ``backfill``. All three share
  a ``context``, and ``pacing`` keeps them within the stream's rate limits.
- ``position`` and ``lineage`` record how far delivery has got, and ``snapshot`` stores that.
- ``kind`` and ``rewind`` serve the ``dynapoll checkpoint`` commands.
"""
