"""Describes what a write changed in an item, in words such as ``role: member → admin``.

``tail --all`` prints this for a modification. Maps and lists are compared member by member, and a
change inside one is named by its path, such as ``address.city``. An added field is marked with
``+``, and a removed one with ``-``.
"""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from dynapoll._util.text import printable
from dynapoll.dynamodb.codec import to_base64
from dynapoll.presentation.outline import ERROR_FIELDS
from dynapoll.terminal.cells import fit
from dynapoll.terminal.console import Cell

_ABSENT = object()
# The most differences that are shown, so that one write can't fill the screen.
_MOST_SHOWN = 20
# Of a long value, this many characters are kept before the place where old and new differ.
_CONTEXT = 8
# Text that could be taken for another type, or for the punctuation around it, goes in quotes.
_NEEDS_QUOTES = re.compile(r"""^(true|false|null|-?\d+(\.\d+)?|)$|^[\s"\[{<]|[\s,]$|, |  |→|\\""")


def differences(old: dict[str, Any], new: dict[str, Any], most: int | None) -> list[Cell]:
    """If ``most`` is given, each value is cut to that many cells, unless it is an error."""
    found = list(_compare(old, new, ()))
    cells = [
        _cell(".".join(path), before, after, None if path[0] in ERROR_FIELDS else most)
        for path, before, after in found[:_MOST_SHOWN]
    ]
    if len(found) > _MOST_SHOWN:
        cells.append((f"and {len(found) - _MOST_SHOWN:,} more (see --envelope)", "dim"))
    with_commas = [(f"{text},", colour) for text, colour in cells[:-1]]
    return with_commas + cells[-1:] or [("(nothing changed)", "dim")]


def _compare(
    old: Any, new: Any, path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    """Yields the path of each innermost value that differs, with its old and new value."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in sorted(old.keys() | new.keys()):
            yield from _compare(old.get(name, _ABSENT), new.get(name, _ABSENT), (*path, name))
    elif isinstance(old, list) and isinstance(new, list):
        # The ends that the lists share are skipped, or an insertion would change all that follows.
        start = _shared(old, new)
        end = _shared(old[start:][::-1], new[start:][::-1])
        old, new = old[: len(old) - end], new[: len(new) - end]
        for index in range(start, max(len(old), len(new))):
            before, after = (side[index] if index < len(side) else _ABSENT for side in (old, new))
            yield from _compare(before, after, (*path, str(index)))
    elif not _is_same(old, new):
        yield path, old, new


def _is_same(old: object, new: object) -> bool:
    return old == new and _literal(old) == _literal(new)  # Python takes True for 1.


def _shared(old: list[Any], new: list[Any]) -> int:
    pairs = zip(old, new, strict=False)
    return sum(1 for _ in takewhile(lambda pair: _is_same(*pair), pairs))


def _cell(name: str, old: Any, new: Any, most: int | None) -> Cell:
    """Describes one difference. Long values are cut to the part where they begin to differ."""

    def cut(text: str) -> str:
        return text if most is None else fit(text, most).rstrip()

    if old is _ABSENT:
        return f"+{name}: {cut(spell(new))}", "green"
    if new is _ABSENT:
        return f"-{name}: {cut(spell(old))}", "red"
    if isinstance(old, set) and isinstance(new, set):
        members = {"+": new - old, "-": old - new}
        parts = (sign + cut(spell(some)) for sign, some in members.items() if some)
        return f"{name}: {' '.join(parts)}", None
    texts = [spell(old), spell(new)]
    if isinstance(old, str) and isinstance(new, str) and texts != [old, new]:
        texts = [_literal(old), _literal(new)]  # Both are quoted, so that they compare.
    is_cut = any(cut(text) != printable(text) for text in texts)
    if is_cut and (start := len(commonprefix(texts)) - _CONTEXT) > 1:  # noqa: RUF071
        texts = ["…" + text[start:] for text in texts]
    return f"{name}: {cut(texts[0])} → {cut(texts[1])}", None


def spell(value: object) -> str:
    """Returns a value as text that no other value shares. Ordinary text gets no quotes."""
    if isinstance(value, str) and value.isprintable() and not _NEEDS_QUOTES.search(value):
        return value
    return _literal(value)


def _literal(value: object) -> str:
    """Returns a value much as JSON has it, but with sets in braces and bytes as ``<Base64>``."""
    match value:
        case dict():
            pairs = (f"{_literal(name)}: {_literal(value[name])}" for name in sorted(value))
            return f"{{{', '.join(pairs)}}}"
        case list():
            return f"[{', '.join(map(_literal, value))}]"
        case set():
            return f"{{{', '.join(map(_literal, sorted(value)))}}}"
        case bytes():
            return f"<{to_base64(value)}>"
        case str():
            # Characters that can't be seen are escaped, or a change in one would show as none.
            text = json.dumps(value, ensure_ascii=False)
            return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
        case bool() | None:
            return json.dumps(value)
    return f"{value:f}".rstrip("0") if isinstance(value, Decimal) else str(value)
