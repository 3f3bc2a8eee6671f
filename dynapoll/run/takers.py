"""Records who has taken an event that isn't finished, so that they aren't given it again.

A *taker* is one subscription, or a sink that has none. In this process it is known by its identity.
A checkpoint can know it only by a name, and so a doubt about names causes a repeat, never a loss.
"""

from collections.abc import Iterable
from typing import TypeAlias


class Taker:
    def __init__(self, name: str | None) -> None:
        # None if it has no name that is its alone.
        self.name = name

    def marks(self) -> list["Taker | str"]:
        """Returns what to record when it has handled an event.

        If it only didn't want the event, record just the taker. After a deploy it might want it.
        """
        return [self] if self.name is None else [self, self.name]

    def has(self, taken: "Taken | None") -> bool:
        return taken is not None and (self in taken or self.name in taken)


Taken: TypeAlias = set[Taker | str]


def names_in(taken: Iterable[Taker | str]) -> list[str]:
    return sorted(mark for mark in taken if isinstance(mark, str))
