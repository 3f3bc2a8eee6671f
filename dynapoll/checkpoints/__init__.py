"""Keeps a *checkpoint*: a saved position, from which the next run delivers only what is new.

``checkpoint.py`` loads and saves a state, in the text that ``journal.py`` defines. ``store.py`` is
the interface of the places that keep that text, and ``targets.py`` chooses one. ``lease.py`` says
which process may use a store that several share, and ``keeper.py`` makes its requests.
"""
