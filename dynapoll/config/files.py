"""Finds and reads the JSON file of settings.

The file is the one that the variable ``DYNAPOLL_CONFIG`` names, or else ``dynapoll.json`` in the
working directory. If there is neither, a few settings are taken from the folder ``.agentify``,
where the tool Agentify keeps its own configuration.
"""

import json
import os
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from dynapoll._util.text import printable
from dynapoll.config.values import shown, unquoted
from dynapoll.errors import ConfigError

# Where Agentify's config.json keeps two settings, as dotted paths. Our own file may do the same.
_NESTED = {
    "table_name": "infrastructure.dynamodb.tableName",
    "region": "infrastructure.dynamodb.region",
}
# Agentify's files, and the path to each setting in them. Where both have a value, the second wins.
# The files belong to that tool, so any other keys in them are ignored.
_AGENTIFY = {
    "config.json": {**_NESTED, "profile": "aws.profile"},
    "infrastructure.json": {"table_name": "workflow_events_table", "region": "region"},
}


def file_layers() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the files' layers of settings, lowest priority first."""
    named = unquoted(os.environ.get("DYNAPOLL_CONFIG", "")).strip()
    if "://" in named:
        raise ConfigError(f"DYNAPOLL_CONFIG must be a file's path, not {shown(named)}.")
    path = Path(os.path.expanduser(named or "dynapoll.json"))
    if named or os.path.exists(path):
        origin = printable(f"{path} (named by DYNAPOLL_CONFIG)" if named else str(path))
        document = _read(path, origin)
        yield origin, _pick(document, _NESTED, origin)
        yield origin, {name: document[name] for name in document if name != "infrastructure"}
        return
    for name, paths in _AGENTIFY.items():
        if os.path.exists(path := Path(".agentify", name)):
            yield str(path), _pick(_read(path, str(path)), paths, str(path))


def _read(path: Path, origin: str) -> dict[str, Any]:
    try:
        # A Decimal keeps its zeros, so that 100.000 can be told from 100.
        document = json.loads(path.read_bytes(), parse_float=Decimal)
    except OSError as error:
        raise ConfigError(
            f"Can't read the config file {origin}: {error.strerror}. Check its path and mode."
        ) from error
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise ConfigError(
            f"The config file {origin} isn't valid JSON: {error}. Correct it, or remove it."
        ) from error
    if not isinstance(document, dict):
        raise ConfigError(
            f'The config file {origin} must hold a JSON object, such as {{"table_name": "events"}}.'
        )
    return document


def _pick(document: dict[str, Any], paths: dict[str, str], origin: str) -> dict[str, Any]:
    """Returns the value at each setting's dotted path in the document, or ``None`` if absent."""
    found = {}
    for name, dotted_path in paths.items():
        value: Any = document
        for key in dotted_path.split("."):
            if not isinstance(value, dict | None):
                raise ConfigError(
                    f"In {origin}, what holds {key!r} in {dotted_path} must be an object."
                )
            value = (value or {}).get(key)
        found[name] = value
    return found
