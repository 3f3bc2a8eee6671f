"""The difference between two states, as JSON values. Pure.

A delta is one of:

- ``{"is": value}``: the new value, whole.
- ``{"keys": {name: delta}, "gone": [name]}``: for an object.
- ``{"parts": [part]}``: for an array. ``[start, stop]`` is a stretch of the old one, and
  ``{"is": [...]}`` is new elements.
"""

from bisect import bisect_left
from typing import Any

Delta = dict[str, Any]


def diff(old: Any, new: Any) -> Delta:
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
    """May change ``old``. Raises on a delta that doesn't fit it."""
    if "is" in delta:
        return delta["is"]
    if "parts" in delta:
        return _join(old, delta["parts"])
    for name in delta.get("gone", ()):
        del old[name]
    for name, inner in delta["keys"].items():
        old[name] = apply(old.get(name), inner)
    return old


def _join(old: list[Any], parts: list[Any]) -> list[Any]:
    if len(parts) == 2 and parts[0] == [0, len(old)] and isinstance(parts[1], dict):
        old += parts[1]["is"]  # The usual case, without copying all that came before.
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
    """Always right, and small where the oldest elements left and others came in anywhere."""
    parts: list[Any] = []
    start = 0
    if old[0] not in new:
        start = bisect_left(range(len(old)), True, key=lambda index: old[index] in new)
    taken = 0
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
    """By slices that grow and then shrink, since comparing those is quick."""
    length, step, most = 1, 1, min(len(old) - start, len(new) - found)
    while step := min(step, most - length):
        here, there = start + length, found + length
        if old[here : here + step] == new[there : there + step]:
            length, step = length + step, step * 2
        else:
            most, step = length + step - 1, step // 2
    return length
