"""Makes text from outside dynapoll safe to put in a log line, an error message or a terminal.

Ids, attribute values and servers' messages can contain anything, including escape sequences that
control a terminal, and line breaks that would forge a log line. A URL can contain a password.
"""

import re

# Control characters, line separators, direction overrides and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Each pattern matches a password, with what comes before it as the first group. People leave "@",
# "/" and spaces in a password unescaped, so one in a URL runs to the last "@" before the next URL.
_PASSWORDS = [
    # scheme://user:PASSWORD@host, even if "://" is mistyped, but not scheme://host:port and words.
    re.compile(r"((?::/|//)[^\s:/\[]*:)(?!\d+(?:[/'\",.:][^\s@]*)?\s)(?:(?!\s\S*://).)+(?=@)"),
    # user:PASSWORD@host:port. Without the port it could be a key, such as user:ann@example.com.
    re.compile(r"((?<!\S)[^\s:/]*:)(?!/)\S+(?=@[\w.-]+:\d)"),
    # password=PASSWORD, in a URL's query or among PostgreSQL's connection parameters.
    re.compile(r"(password\s*=\s*)(?:'(?:\\.|[^'\\])*'|[^\s&]*[^\s&'\"])", re.IGNORECASE),
]


def without_password(text: str) -> str:
    """Returns ``text`` with ``***`` in place of the password of each URL in it."""
    for pattern in _PASSWORDS:
        text = pattern.sub(r"\1***", text)
    return text


def printable(text: str, limit: int | None = None) -> str:
    """Returns ``text`` with its control characters and other unsafe characters escaped.

    Text that is longer than ``limit`` is first cut to that length, and ends in an ellipsis.
    """
    if limit is not None and len(text) > limit:
        text = text[: limit - 1] + "…"
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def quoted(value: object) -> str:
    """Returns a value's ``repr`` for an error message, cut to 100 characters and made safe."""
    return printable(repr(value), 100)
