"""Takes the attributes that ``--exclude`` names out of items, before anything else sees them."""

from collections.abc import Iterable


def strip(item: object, paths: Iterable[str]) -> list[str]:
    """Removes what these paths name, in place. Returns the paths that named something."""
    return [path for path in paths if _remove(item, path)]


def _remove(value: object, path: str) -> bool:
    """Any dot in a path may either lead into a map or be a part of a name, so both are tried."""
    if isinstance(value, list):
        return any([_remove(element, path) for element in value])  # noqa: C419 - Visit them all.
    if not isinstance(value, dict):
        return False
    was_found = path in value
    value.pop(path, None)
    dot = path.find(".")
    while dot >= 0:
        was_found |= _remove(value.get(path[:dot]), path[dot + 1 :])
        dot = path.find(".", dot + 1)
    return was_found
