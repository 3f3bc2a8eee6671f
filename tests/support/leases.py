"""A stand-in for the keeper of a lease, which is won and lost when the test says so."""

from unittest import mock

from dynapoll.checkpoints.keeper import new_lease


class HandKeeper:
    def __init__(self, store, term, on_change, on_error):
        self.lease, self._on_change = new_lease(term), on_change

    def lose(self):
        self.change_to(None)

    def gain(self):
        self.change_to(new_lease(1))

    def change_to(self, lease):
        self.lease = lease
        self._on_change()

    def valid_lease(self):
        return self.lease

    def was_refused(self, lease):
        pass

    def start(self):
        pass

    def close(self):
        pass


def kept_by_hand():
    """Gives a ``HandKeeper`` to each run that is made inside the ``with`` block."""
    return mock.patch("dynapoll.run.loop.Keeper", HandKeeper)
