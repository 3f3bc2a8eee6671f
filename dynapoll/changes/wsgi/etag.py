"""Makes the feed's ETags, and decides whether a request can be answered with 304.

A tag is not a hash of a body. It records what the caller has been sent, in the form
``"KIND.VIEW.START.END"``. Kind ``r`` is the range of changes after START and up to END, and kind
``b`` is the whole board as of END. VIEW is the id of the caller's view. So a tag works on any
replica, and a 304 never hides a change that the caller lacks.
"""

import re

# A tag may be anywhere in the header, since proxies add W/ or -gzip, and scripts lose the quotes.
_TAG = re.compile(r"([rb])\.([0-9a-f]{16})\.([0-9]{1,19})\.([0-9]{1,19})(?![0-9])")
_RANGE, _BOARD = "r", "b"


def for_range(view: str, since: int, through: int) -> str:
    # Nothing lies between the head and a later ``since``, so the range may start at the head.
    return _format(_RANGE, view, min(since, through), through)


def for_board(view: str, head: int) -> str:
    return _format(_BOARD, view, head, head)


def for_nothing_sent(view: str, since: int | None, head: int) -> str:
    """Returns the tag of the answer to a HEAD, which sends the caller no changes.

    That is the empty range at ``since`` or, if the board was asked for, a tag that never matches.
    """
    return f'"none.{view}"' if since is None else for_range(view, since, min(since, head))


def current(header: str, view: str, since: int | None, head: int) -> str | None:
    """Returns a tag in the ``If-None-Match`` header that allows a 304, or ``None`` if none does."""
    for kind, tag_view, start, end in _TAG.findall(header):
        covers_request = kind == _BOARD if since is None else int(start) <= since
        if tag_view == view and int(end) == head and covers_request:
            return _format(kind, view, start, end)
    return None


def _format(kind: str, view: str, start: int | str, end: int | str) -> str:
    return f'"{kind}.{view}.{start}.{end}"'
