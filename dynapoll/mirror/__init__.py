"""The parts of ``dynapoll mirror``, which keeps an exact copy of a table in SQLite or PostgreSQL.

The *original* is the DynamoDB table, the *copy* is the SQL table, and a *mirror* is the process
that keeps the copy up to date.

- ``following`` writes the table's events to the copy, and ``verifying`` compares the two.
- ``original`` describes and reads the DynamoDB table.
- ``database`` says what a SQL database must do. ``sqlite`` and ``postgres`` do it, and ``targets``
  chooses between them.
- ``bookkeeping`` stores each copy's checkpoint and progress in the same database, and ``witnesses``
  tells it when the copy has been emptied.
"""
