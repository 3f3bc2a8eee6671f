"""Lets a package import its public names on first use, so that importing the package is quick."""

import sys
from collections.abc import Callable
from importlib import import_module


def exports(
    package: str, homes: dict[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Returns a package's ``__getattr__`` and ``__dir__``.

    ``homes`` maps the name of each submodule to the names that it provides, separated by spaces.
    """
    home_of = {name: home for home, names in homes.items() for name in names.split()}
    namespace = vars(sys.modules[package])

    def find(name: str) -> object:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = namespace[name] = getattr(import_module(f"{package}.{home_of[name]}"), name)
        return value

    return find, lambda: sorted({*namespace, *home_of})
