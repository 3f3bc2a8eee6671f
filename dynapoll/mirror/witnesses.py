"""Notices that someone has emptied a copy while its mirror runs.

Asking whether the copy has any rows wouldn't do, because the mirror may add some during a slow
``DELETE``. So the mirror remembers a few rows that it hasn't written to since, its *witnesses*.
"""

import attrs

from dynapoll.mirror.database import Changes, Database
from dynapoll.mirror.original import Key

# With this many, deleting a few rows by hand is unlikely to cost a backfill.
_COUNT = 16


@attrs.frozen
class Witnesses:
    """The key of each witness, by its row's id."""

    _keys: dict[bytes, Key] = attrs.Factory(dict)

    @classmethod
    def choose(cls, database: Database) -> "Witnesses":
        # A row whose key had to be altered won't do, since its changes come under another key.
        rows = database.page(None, _COUNT)[0]
        return cls({row.id: row.key for row in rows if database.row_for(row.key, {}).id == row.id})

    def are_gone(self, database: Database) -> bool:
        return bool(self._keys) and not any(map(database.find, self._keys))

    def after(self, changes: Changes, database: Database) -> "Witnesses":
        """Returns those that the changes left alone, or new ones if there are none."""
        left = {row_id: key for row_id, key in self._keys.items() if key not in changes}
        return Witnesses(left) if left or not changes else self.choose(database)
