"""A stream's shards: which may be read, and how far each has been. Pure.

Invariants:

- A shard is read only once its parent is done, so an item's writes stay in order.
- No single listing is believed when it leaves a shard out. A parent that is named but not listed
  is asked for directly, and a shard that is done is forgotten only after several such listings.
- The ancestors of a shard that has begun are done, even if forgotten and then listed again.
"""

from collections.abc import Iterable, Sequence

import attrs

from dynapoll.streams.requests import ListedShard

# How many listings in a row must leave a shard out.
_MISSES = 3


@attrs.define
class Shard:
    parent: str | None
    # The server's time before which it has nothing more to deliver.
    through: float
    # The sequence number that it has been read to.
    after: str | None = None
    begun: bool = False
    done: bool = False
    has_children: bool = False
    # Known only as another's parent, so its own is unknown.
    rumoured: bool = False
    # The rest is learnt again from each listing.
    closed: bool = False
    misses: int = 0

    @property
    def awaits_listing(self) -> bool:
        return self.rumoured and self.misses < _MISSES

    @property
    def is_growing(self) -> bool:
        """Whether new writes go to it. A listing can show a parent as open beside its children."""
        return not (self.closed or self.has_children)


@attrs.define
class Lineage:
    # The server's time of the last listing. What is first listed after it was written after it.
    listed_at: float
    shards: dict[str, Shard] = attrs.Factory(dict)

    def readable(self) -> list[str]:
        return [
            name
            for name, shard in self.shards.items()
            if not shard.done and ((parent := self._parent(shard)) is None or parent.done)
        ]

    def unfinished(self) -> list[str]:
        return [name for name, shard in self.shards.items() if not shard.done]

    def is_incomplete(self) -> bool:
        """Whether a later listing is bound to say more: children can be listed late."""
        return not self.unfinished() or any(
            (not shard.has_children and shard.misses < _MISSES) if shard.done else shard.rumoured
            for shard in self.shards.values()
        )

    def take_listing(self, listed: Sequence[ListedShard], date: float) -> None:
        passed = self._ancestors_of_begun(listed)
        known = self.shards.copy()
        for earlier in known.values():
            earlier.misses += 1
        for entry in listed:
            if (shard := self.shards.get(entry.id)) is None:
                parent = known.get(entry.parent or "")
                shard = Shard(entry.parent, parent.through if parent else self.listed_at)
                shard.begun = shard.done = shard.has_children = entry.id in passed
                self.shards[entry.id] = shard
            shard.parent, shard.closed = entry.parent, shard.closed or entry.closed
            shard.rumoured, shard.misses = False, 0
        for entry in listed:
            if entry.parent is not None and (
                entry.parent in self.shards or entry.parent not in passed
            ):
                unlisted = Shard(None, self.listed_at, rumoured=True, misses=1)
                self.shards.setdefault(entry.parent, unlisted).has_children = True
        self.listed_at = date
        self._forget()

    def end(self, name: str) -> None:
        ended = self.shards[name]
        ended.begun = ended.done = True
        for shard in self.shards.values():
            if shard.parent == name:
                shard.through = max(shard.through, ended.through)

    def give_up_before(self, time: float) -> None:
        """After a gap, so that it is reported once."""
        self.listed_at = max(self.listed_at, time)
        for shard in self.shards.values():
            shard.through = max(shard.through, time)

    def _parent(self, shard: Shard) -> Shard | None:
        return self.shards.get(shard.parent or "")

    def _ancestors_of_begun(self, listed: Iterable[ListedShard]) -> set[str]:
        parents = {entry.id: entry.parent for entry in listed}
        found: set[str] = set()
        for shard in self.shards.values():
            name = shard.parent if shard.begun else None
            while name is not None and name not in found:
                found.add(name)
                name = parents.get(name)
        return found

    def _forget(self) -> None:
        needed = {shard.parent for shard in self.shards.values() if not shard.begun}
        self.shards = {
            name: shard
            for name, shard in self.shards.items()
            if not shard.done or shard.misses < _MISSES or name in needed
        }
