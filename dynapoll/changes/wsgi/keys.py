"""Defines what an API key may do, and reads and edits the file of keys.

The keys file is JSON. For each key it has a name, a SHA-256 hash and the key's rights, but never
the key itself. An edit takes a lock and replaces the whole file, so a running server never reads
half of one.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import attrs

from dynapoll._util.files import FileLock, parse_versioned, replace_text
from dynapoll._util.text import printable, quoted, without_password
from dynapoll.errors import ConfigError, InputError

logger = logging.getLogger("dynapoll")

_FORMAT = "dynapoll-keys"
_VERSION = 1
_FILE_FIELDS = {"format", "version", "keys"}
_KEY_FIELDS = {"name", "sha256", "projects", "write"}
_SHA256 = re.compile("[0-9a-f]{64}")
# File times are coarse, so a file this young may change again and still look the same.
_SETTLING_SECONDS = 2


def _projects(projects: str | Iterable[str] | None) -> frozenset[str] | None:
    if projects is None:
        return None
    names = frozenset([projects] if isinstance(projects, str) else projects)
    if not all(isinstance(name, str) and name for name in names):
        raise InputError("Each project must be text that isn't empty.")
    return names


@attrs.frozen
class Grant:
    """What an API key may do.

    - ``name`` is a label for the key, and isn't secret.
    - ``projects`` is the project, or the projects, whose tasks the key may see. ``None`` means
      every task, including those that have no project.
    - ``write`` lets the key post changes, to tasks that it can see both before and after the
      change.
    """

    name: str = attrs.field(validator=attrs.validators.instance_of(str))
    projects: frozenset[str] | None = attrs.field(default=None, converter=_projects)
    write: bool = attrs.field(default=False, validator=attrs.validators.instance_of(bool))


KeyLookup = Callable[[str], Grant | None]


def digest(key: str) -> str:
    # Keys are 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


class KeysFileUnusable(ConfigError):
    """The keys file has gone or turned bad since it was opened. The reason has been logged."""


class KeysFile:
    """Looks up API keys in a file, and reads the file again whenever it changes.

    The constructor raises ``ConfigError`` if the file can't be read. If that happens later, the
    problem is logged once, and every look-up raises ``KeysFileUnusable`` until the file is mended.
    Threads may share it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(os.path.abspath(os.path.expanduser(path)))
        # The grants by hash, and the signature of the file that they came from, or None to force
        # another read. The pair is replaced whole, so it needs no lock.
        self._loaded: tuple[dict[str, Grant], object] = (_read(self._path), None)
        self._reported: str | None = None

    def __call__(self, key: str) -> Grant | None:
        grants, loaded_signature = self._loaded
        try:
            status = os.stat(self._path)
            signature = (status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size)
            if signature != loaded_signature:
                grants = _read(self._path)
                settled = abs(time.time() - status.st_ctime) > _SETTLING_SECONDS
                self._loaded = (grants, signature if settled else None)
        except (OSError, ConfigError) as error:
            problem = str(
                error if isinstance(error, ConfigError) else _unreadable(self._path, error)
            )
            if problem != self._reported:
                self._reported = problem
                logger.error("%s Until then, no key works.", problem)
            raise KeysFileUnusable(problem) from None
        self._reported = None
        return grants.get(digest(key))


def add_key(path: Path, grant: Grant, *, copy_to: Path | None = None) -> str:
    """Makes a key, stores its hash, and returns the key, which is kept only in ``copy_to``."""
    if not grant.name.strip() or not grant.name.isprintable() or len(grant.name) > 100:
        raise InputError(
            f"A key's name is 1 to 100 printable characters, not {quoted(grant.name)}."
        )
    key = "dpk_" + secrets.token_urlsafe(32)
    with _editing(path, create=True) as grants:
        if any(other.name == grant.name for other in grants.values()):
            raise InputError(
                f"{_named(path)} already has a key named {quoted(grant.name)}. "
                "Choose another name, or remove that key first."
            )
        grants[digest(key)] = grant
        if copy_to is not None:  # This comes first, so that no key is in force that nobody has.
            copy_to.unlink(missing_ok=True)  # An old file's mode mustn't carry over.
            replace_text(copy_to, key + "\n")
    return key


def add_first_key(path: Path, *, may_show: bool) -> str:
    """Makes the keys file with one key that may do everything, and returns what to tell the user.

    Unless ``may_show``, those words may end up in a log, so the key goes to a private file instead.
    """
    copy = None if may_show else Path(f"{os.path.expanduser(path)}.admin")
    key = add_key(path, Grant("admin", write=True), copy_to=copy)
    made = f"Made {printable(str(path))}. Its first key, 'admin', sees and writes everything"
    if copy is None:
        return f"{made}, and is shown only now:\n{key}"
    return f"{made}, and is in {printable(str(copy))}. Store it safely, and delete that file."


def list_keys(path: Path) -> list[Grant]:
    return list(_read(Path(os.path.expanduser(path))).values())


def remove_key(path: Path, name: str) -> None:
    with _editing(path, create=False) as grants:
        if not (matching := [hashed for hashed, grant in grants.items() if grant.name == name]):
            # The message leaves out the given name, which may be a key that was pasted by mistake.
            names = ", ".join(quoted(grant.name) for grant in grants.values()) or "none"
            raise InputError(f"{_named(path)} has no key of that name. Its names: {names}.")
        for hashed in matching:
            del grants[hashed]


@contextlib.contextmanager
def _editing(path: Path, *, create: bool) -> Iterator[dict[str, Grant]]:
    """Locks the file and yields its grants by hash, then saves them unless the block raised."""
    real = Path(os.path.realpath(os.path.expanduser(path)))
    try:
        with contextlib.closing(FileLock(real, wait=True)):
            grants = {} if create and not real.exists() else _read(real)
            yield grants
            keys = [
                {
                    "name": grant.name,
                    "sha256": hashed,
                    "projects": None if grant.projects is None else sorted(grant.projects),
                    "write": grant.write,
                }
                for hashed, grant in grants.items()
            ]
            document = {"format": _FORMAT, "version": _VERSION, "keys": keys}
            replace_text(real, json.dumps(document, indent=2) + "\n")
    except OSError as error:
        raise ConfigError(f"{_named(path)} can't be written: {error.strerror}.") from error


def _read(path: Path) -> dict[str, Grant]:
    """Returns the file's grants by the hashes of their keys, or raises ``ConfigError``."""
    try:
        document = parse_versioned(path.read_bytes(), _FORMAT, _VERSION)
    except OSError as error:
        raise _unreadable(path, error) from error
    except ValueError as error:
        raise ConfigError(f"{_named(path)} {error}. Repair or restore it.") from error
    try:
        if not isinstance(document["keys"], list):
            raise TypeError
        # A field that is ignored, such as "disabled", would leave a key working by mistake.
        unknown = document.keys() - _FILE_FIELDS
        for entry in document["keys"]:
            unknown |= entry.keys() - _KEY_FIELDS
            if isinstance(entry["projects"], dict):
                raise TypeError
        # Every field is required: a misspelt "projects" must not come to mean all of them.
        grants = {
            entry["sha256"].lower(): Grant(entry["name"], entry["projects"], entry["write"])
            for entry in document["keys"]
        }
        if len(grants) < len(document["keys"]) or not all(map(_SHA256.fullmatch, grants)):
            raise ValueError
    except (KeyError, TypeError, ValueError, AttributeError):
        raise ConfigError(
            f"{_named(path)} is damaged: each of its keys needs a name, a sha256 of its own, "
            "projects (a list, or null for all) and write (true or false). Repair or restore it."
        ) from None
    if unknown:
        raise ConfigError(
            f"{_named(path)} has the unknown field {quoted(min(unknown))}. Take that out, and to "
            "revoke a key, use 'dynapoll changes remove-key NAME'."
        )
    return grants


def _unreadable(path: Path, error: OSError) -> ConfigError:
    if isinstance(error, FileNotFoundError):
        return ConfigError(
            f"{_named(path)} doesn't exist. Make it with 'dynapoll changes add-key NAME'."
        )
    return ConfigError(f"{_named(path)} can't be read: {error.strerror}. Fix that.")


def _named(path: Path) -> str:
    return f"The keys file {printable(without_password(str(path)))}"
