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
    # user:PASSWORD@host with a port or a path. Without, it could be a key: user:ann@example.com.
    re.compile(r"((?<!\S)[^\s:/]*:)(?!/)\S+(?=@[\w.-]+(?::\d|/))"),
    # password=PASSWORD, in a URL's query or among PostgreSQL's connection parameters.
    re.compile(r"(password\s*=\s*)(?:'(?:\\.|[^'\\])*'|[^\s&]*[^\s&'\"])", re.IGNORECASE),
]
# The start of a URL, even a mistyped one, or of PostgreSQL's connection parameters.
_ADDRESS = re.compile(
    r".*://|\s*([a-z][a-z0-9+.-]+:/|(db|dynamodb|file|postgres|postgresql|redis|s3|sqlite):"
    r"|(host|dbname)\s*=)",
    re.IGNORECASE,
)


def is_address(text: str) -> bool:
    """Returns whether ``text`` seems to name a database or a server, and so isn't a file's path."""
    return bool(_ADDRESS.match(text)) or without_password(text) != text


def without_password(text: str) -> str:
    """Returns ``text`` with ``***`` in place of the password of each URL in it."""
    for pattern in _PASSWORDS:
        text = pattern.sub(r"\1***", text)
    return text


def printable(text: str, limit: int | None = None) -> str:
    """Escapes unsafe characters, after cutting ``text`` to ``limit`` with an ellipsis."""
    if limit is not None and len(text) > limit:
        text = text[: limit - 1] + "…"
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def quoted(value: object) -> str:
    """Returns a value's ``repr`` for a message: safe, with no password, in 100 characters."""
    # A password is found by the "@" after it, so the first cut only bounds the search.
    return printable(without_password(repr(value)[:5000]), 100)
