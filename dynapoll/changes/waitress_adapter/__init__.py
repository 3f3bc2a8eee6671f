"""Runs the feed's app on the waitress HTTP server, for ``dynapoll changes serve``.

waitress has one *loop* thread that reads and writes every socket, and a fixed pool of threads that
run the app, which a few long polls would use up. Here the app can *park* a request that it is
holding: the pool gains a thread to replace that one, and the loop stops visiting the connection.
The server also drops slow clients, accepts only the connections that it has open files for, and
stops within a second.

This package subclasses waitress's internals, so check it against each new version of waitress.
"""
