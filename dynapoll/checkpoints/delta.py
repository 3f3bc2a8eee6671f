"""Computes the difference between two JSON values, called a *delta*, and applies it.

A checkpoint can be megabytes long, while one save changes little of it. So
most saves append a delta instead of writing the whole state. For any JSON values,
``apply(old, diff(old, new))`` equals ``new``.

A delta is itself JSON. It is stored in checkpoints, so these three forms must stay readable:

- ``{"is": value}`` replaces the old value with ``value``.
- ``{"keys": {name: delta}, "gone": [name]}`` changes an object. ``keys`` has a delta for each
  member that is new or changed. ``gone`` lists the members that were removed, and is left out if
  there are none.
- ``{"parts": [part]}`` builds a new array by joining the parts in order. A part is either
  ``[start, stop]``, a slice of the old array, or ``{"is": [...]}``, a run of new elements.

For example, the delta from ``[1, 2, 3]`` to ``[2, 3, 4]`` is ``{"parts": [[1, 3], {"is": [4]}]}``.
"""

from bisect import bisect_left
from typing import Any

Delta = dict[str, Any]


def diff(old: Any, new: Any) -> Delta:
    """Changes neither value, but the delta may share objects with ``new``."""
    if isinstance(old, dict) and isinstance(new, dict):
        keys = {
            name: diff(old[name], value) if name in old else {"is": value}
            for name, value in new.items()
            if name not in old or old[name] != value
        }
        gone = list(old.keys() - new.keys())
        return {"keys": keys, "gone": gone} if gone else {"keys": keys}
    if isinstance(old, list) and isinstance(new, list) and old:
        return {"parts": _parts(old, new)}
    return {"is": new}


def apply(old: Any, delta: Delta) -> Any:
    """Returns the value that results from applying ``delta`` to ``old``.

    For speed this may change ``old`` in place, so use only the result afterwards. The result may
    share objects with ``delta``. A malformed delta, or one that doesn't fit ``old``, raises a
    ``ValueError``, ``LookupError``, ``TypeError`` or ``AttributeError``, and may leave ``old`` half
    changed.
    """
    if "is" in delta:
        return delta["is"]
    if "parts" in delta:
        return _join(old, delta["parts"])
    for name in delta.get("gone", ()):
        del old[name]
    for name, inner in delta["keys"].items():
        old[name] = apply(old.get(name), inner)
    return old


def copy_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a state and of each dict or list directly in it.

    That is deep enough, because a source may go on changing those containers, but never changes the
    values inside them.
    """
    return {name: v.copy() if isinstance(v, dict | list) else v for name, v in state.items()}


def _join(old: list[Any], parts: list[Any]) -> list[Any]:
    """Returns the array that ``parts`` describe. It may be ``old`` itself, extended."""
    if len(parts) == 2 and parts[0] == [0, len(old)] and isinstance(parts[1], dict):
        old += parts[1]["is"]  # A plain append is the usual case, and needs no copy of the array.
        return old
    joined = []
    for part in parts:
        if isinstance(part, dict):
            joined += part["is"]
        elif 0 <= part[0] < part[1] <= len(old):
            joined += old[part[0] : part[1]]
        else:
            raise ValueError("a change doesn't fit what came before it")
    return joined


def _parts(old: list[Any], new: list[Any]) -> list[Any]:
    """Returns parts that build ``new`` from slices of ``old``, which must not be empty.

    The result is correct for any two arrays. It is small in the usual case, where elements have
    left only from the front, and new ones have been added anywhere. The bisection assumes that
    case. In any other it may pick a poor ``start``, which only makes the result larger.
    """
    parts: list[Any] = []
    start = 0
    if old[0] not in new:  # Find by bisection the first old element that is still there.
        start = bisect_left(range(len(old)), True, key=lambda index: old[index] in new)
    taken = 0  # How many elements of ``new`` the parts so far cover.
    while start < len(old):
        try:
            found = new.index(old[start], taken)
        except ValueError:
            break
        if found > taken:
            parts.append({"is": new[taken:found]})
        length = _common_length(old, start, new, found)
        parts.append([start, start + length])
        start, taken = start + length, found + length
    return [*parts, {"is": new[taken:]}] if taken < len(new) else parts


def _common_length(old: list[Any], start: int, new: list[Any], found: int) -> int:
    """Returns how many elements match, from ``old[start]`` and ``new[found]`` on.

    The first pair is known to match. The rest are compared a slice at a time, which is much faster
    in Python than a loop over the elements. The slice doubles in length after each match, and
    halves after each mismatch.
    """
    length, step, most = 1, 1, min(len(old) - start, len(new) - found)
    while step := min(step, most - length):
        here, there = start + length, found + length
        if old[here : here + step] == new[there : there + step]:
            length, step = length + step, step * 2
        else:
            most, step = length + step - 1, step // 2
    return length
