"""Chooses the columns of a copy's view, from the attributes that have been seen. It does no I/O.

A column shows one top-level attribute's values of one *kind*. Columns are only ever added, at the
end, so that users' own views on them keep working.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

from dynapoll.mirror.names import RESERVED, safe_name, with_suffix
from dynapoll.mirror.original import Item

MOST_COLUMNS = 500
# A table whose attributes' names are data could fill the memory with them.
_MOST_COUNTED = 20_000
# NULL has no kind, and binary values are stored as Base64 text.
_KINDS: dict[type, str] = {
    **dict.fromkeys([int, float, Decimal], "number"),
    **dict.fromkeys([str, bytes], "text"),
    **dict.fromkeys([dict, list, set], "json"),
    bool: "boolean",
}


class Column(NamedTuple):
    """This is stored as a JSON array."""

    name: str
    attribute: str
    kind: str


class Census:
    """Counts each attribute's values by their types."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[str, type]]()

    def count(self, items: Iterable[Item]) -> None:
        # Most items are alike, so it is quicker to count their shapes first.
        shapes = Counter((tuple(item), tuple(map(type, item.values()))) for item in items)
        for shape, count in shapes.items():
            for pair in zip(*shape, strict=True):
                self._counts[pair] += count
        if len(self._counts) > _MOST_COUNTED:
            self._counts = Counter(dict(self._counts.most_common(_MOST_COUNTED // 2)))

    def new_columns(
        self, old: Sequence[Column], keys: Sequence[str]
    ) -> tuple[list[Column], list[str]]:
        """Returns the columns to add and the attributes that lack room, and begins a new count.

        The keys come first, and then the commonest attributes.
        """
        counts, self._counts = self._counts, Counter()
        by_kind = Counter[tuple[str, str]]()
        for (attribute, value_type), count in counts.items():
            if value_type in _KINDS:
                by_kind[attribute, _KINDS[value_type]] += count
        rank = {key: number for number, key in enumerate(keys)}
        wanted = sorted(
            by_kind.keys() - {(column.attribute, column.kind) for column in old},
            key=lambda pair: (rank.get(pair[0], len(keys)), -by_kind[pair], pair),
        )
        room = MOST_COLUMNS - len(old)
        names = _name_all(fitting := wanted[:room], old)
        return [Column(names[pair], *pair) for pair in fitting], [a for a, _ in wanted[room:]]


def _plain_name(attribute: str) -> str:
    name = safe_name(attribute)
    return f"{name}_" if name in RESERVED else name


def _name_all(wanted: list[tuple[str, str]], old: Sequence[Column]) -> dict[tuple[str, str], str]:
    """Gives each attribute's first kind a plain name, and its others that name with the kind."""
    plain = {column.attribute: column.name for column in reversed(old)}
    taken, names = {column.name for column in old}, {}

    def claim(base: str, suffix: str = "") -> str:
        suffixes = itertools.chain([suffix], (f"{suffix}_{n}" for n in itertools.count(2)))
        name = next(name for s in suffixes if (name := with_suffix(base, s)) not in taken)
        taken.add(name)
        return name

    # An attribute whose name is safe already keeps it, so "price" isn't displaced by "Price".
    for attribute, kind in sorted(wanted, key=lambda pair: _plain_name(pair[0]) != pair[0]):
        if attribute not in plain:
            plain[attribute] = names[attribute, kind] = claim(_plain_name(attribute))
    for attribute, kind in wanted:
        if (attribute, kind) not in names:
            names[attribute, kind] = claim(plain[attribute], f"__{kind}")
    return names
