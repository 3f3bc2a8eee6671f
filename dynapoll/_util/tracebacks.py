"""Keeps an item's control characters from reaching a terminal or a log through a traceback.

A handler's exception often quotes the item that it failed on, and Python prints that text as it is.
"""

import traceback

from dynapoll._util.text import printable


class EscapedError(Exception):
    """Stands in for an exception that is unsafe to print. Its text is that one's traceback."""


def safe_to_print(error: BaseException) -> BaseException:
    """Returns ``error``, or an ``EscapedError`` if its traceback has control characters."""
    lines = "".join(traceback.format_exception(error)).expandtabs().rstrip("\n").split("\n")
    escaped = list(map(printable, lines))
    return error if escaped == lines else EscapedError("\n".join(["", *escaped]))
