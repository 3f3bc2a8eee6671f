"""Chooses the columns of a copy's view, from the attributes that have been seen. It does no I/O.

A column shows one top-level attribute's values of one *kind*. Columns are only ever added, at the
end, so that users' own views on them keep working.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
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

    def new_columns(self, old: Sequence[Column], keys: Collection[str]) -> list[Column]:
        """Returns the columns to add, however many, and begins a new count. Keys come first."""
        counts, self._counts = self._counts, Counter()
        by_kind = Counter[tuple[str, str]]()
        for (attribute, value_type), count in counts.items():
            if value_type in _KINDS:
                by_kind[attribute, _KINDS[value_type]] += count
        wanted = sorted(
            by_kind.keys() - {(column.attribute, column.kind) for column in old},
            key=lambda pair: (pair[0] not in keys, -by_kind[pair], pair),
        )
        names = _name_all(wanted, old)
        return [Column(names[pair], *pair) for pair in wanted]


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
    for attribute, kind in sorted(wanted, key=lambda pair: safe_name(pair[0]) != pair[0]):
        if attribute not in plain:
            base = safe_name(attribute)
            plain[attribute] = names[attribute, kind] = claim(base + "_" * (base in RESERVED))
    for attribute, kind in wanted:
        if (attribute, kind) not in names:
            names[attribute, kind] = claim(plain[attribute], f"__{kind}")
    return names
