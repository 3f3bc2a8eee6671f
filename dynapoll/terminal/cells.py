"""Cuts, pads and wraps any text to a width on a terminal.

Widths are counted in cells, which are the terminal's columns. A character takes up to two, so
``len`` won't do. Control characters are escaped first, so that an item can't steer the terminal.
"""

from collections.abc import Iterator
from os.path import commonprefix

from wcwidth import clip, ljust, wcswidth

from dynapoll._util.text import printable

_MOST_REMEMBERED = 1000
# How many characters are kept before the first one in which two texts differ.
_CONTEXT = 3


class Column:
    """One column of lines that are printed as they come.

    Earlier lines can't be redrawn, so the column is as wide as its widest text so far. It also
    remembers how it has shortened texts, so as not to shorten two different ones alike.
    """

    def __init__(self) -> None:
        self._width = 0
        self._shortened: dict[str, str] = {}

    def cell(self, text: str, most: int) -> str:
        """Returns the text padded to the column's width, which grows to at most ``most`` cells."""
        text = self.shorten(text, most)
        self._width = min(max(self._width, wcswidth(text)), most)
        return fit(text, self._width)

    def shorten(self, text: str, most: int) -> str:
        """Keeps a long text's ends or, if an earlier text had the same, where the two differ."""
        if (size := wcswidth(text := printable(text))) <= most:
            return text
        if len(self._shortened) > _MOST_REMEMBERED:
            self._shortened.clear()
        head = _start(text, (most - 1) // 3)
        short = f"{head}…{clip(text, size - (most - 1 - wcswidth(head)), size).lstrip(' ')}"
        shared = -1
        while (other := self._shortened.setdefault(short, text)) != text:
            before, shared = shared, len(commonprefix([text, other]))  # noqa: RUF071
            if shared <= before:
                break
            start = max(shared - _CONTEXT, 0)
            short = fit("…" * (start > 0) + text[start:], most).rstrip()
        return short


def fit(text: str, width: int) -> str:
    """Returns the text escaped, and then cut or padded to exactly ``width`` cells."""
    text = printable(text[: width * 2 + 1])
    if wcswidth(text) > width:
        text = _start(text, width - 1) + "…" * (width > 0)
    return ljust(text, width)


def wrap(text: str, width: int) -> Iterator[str]:
    """Yields all of the text, escaped, in lines of ``width`` cells. Breaks at spaces if it can."""
    text = printable(text)
    while text:
        end = max(len(_start(text, width)), 1)
        if end < len(text) and (space := text.rfind(" ", 0, end + 1)) > 0:
            end = space
        yield text[:end]
        text = text[end:].lstrip(" ")


def _start(text: str, width: int) -> str:
    # Where a wide character only half fits, clip() gives a space.
    return clip(text[: width * 2], 0, max(width, 0)).rstrip(" ")
