"""Declares and parses the arguments that several subcommands have in common."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any, NoReturn, TypeVar

import click

from dynapoll._util.text import printable, quoted
from dynapoll.commands.flags import Flag
from dynapoll.config.values import unquoted
from dynapoll.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])

_JSON_NUMBER = re.compile(r"\s*-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*").fullmatch
_PRINTS_BACK = re.compile(r"(?!-0$)-?(0|[1-9][0-9]*)(\.[0-9]*[1-9])?").fullmatch


def takes(*flags: Flag) -> Callable[[F], F]:
    """Returns a decorator that adds these flags to a click command, in this order."""

    def decorate(command: F) -> F:
        for flag in reversed(flags):
            shape = {"metavar": flag.metavar, "multiple": flag.repeats, "help": flag.help}
            switch = {} if flag.metavar else {"is_flag": True}
            command = click.option(*flag.spellings, flag.name, **shape, **switch)(command)  # type: ignore[arg-type]
        return command

    return decorate


def parse_fields(pairs: Iterable[str], fraction: Callable[[str], object]) -> dict[str, Any]:
    """Returns the fields that ``NAME=VALUE`` arguments give.

    A value is read as JSON if it can be, and otherwise as text. ``fraction`` converts a number that
    has a point or an exponent, as ``Decimal`` or ``float`` does. Raises ``InputError`` for a
    malformed pair, a repeated name, or a number that wouldn't print back as it was typed.
    """
    fields = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not name or not equals:
            raise InputError(f"{quoted(pair)} isn't NAME=VALUE. Write it like status=started.")
        if name in fields:
            raise InputError(f"{quoted(name)} is given twice. Give it once.")
        if _JSON_NUMBER(text) and not _PRINTS_BACK(text):
            raise _number_or_text(printable(name, 100), text)
        try:
            fields[name] = json.loads(text, parse_float=fraction, parse_constant=_not_json)
        except InputError:
            raise
        except (ValueError, ArithmeticError, RecursionError):
            fields[name] = text
    return fields


def one_name(flag: str, given: Sequence[str]) -> str | None:
    """Returns the name that a flag was given, if any. Raises ``InputError`` for a list of them."""
    if not given:
        return None
    name = unquoted(given[0])
    is_quoted = name != given[0].rstrip("\r\n")
    if len(given) > 1 or (re.search("[,;]", name) and not is_quoted):
        raise InputError(
            f"{flag} takes one name, not {quoted(','.join(given))}. Where several are allowed, "
            f"repeat the flag. If the name has a comma, write {flag} '\"a,b\"'."
        )
    return name


def _number_or_text(name: str, text: str) -> InputError:
    number = "it in plain digits"
    with contextlib.suppress(ArithmeticError):
        if abs((exact := Decimal(text)).adjusted()) < 100:
            digits = f"{exact:f}" if exact else "0"
            number = f"{name}={digits.rstrip('0').rstrip('.') if '.' in digits else digits}"
    return InputError(
        f"{name} is {quoted(text)}, which as a number wouldn't be stored as you typed it. Write "
        f"{number} for the number, or {name}='\"{printable(text, 100)}\"' for the text."
    )


def _not_json(word: str) -> NoReturn:
    """Refuses ``NaN`` and ``Infinity``, which Python's parser allows, so that they stay text."""
    raise ValueError(word)
