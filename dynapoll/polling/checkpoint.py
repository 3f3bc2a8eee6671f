"""Keeping a source's state in a file or in the user's own store."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar, runtime_checkable

from dynapoll._files import FileLock, parse_versioned, replace_text
from dynapoll._text import printable, quoted
from dynapoll.errors import CheckpointError, CheckpointSaveError, InputError
from dynapoll.polling.source import Source

_FORMAT = "dynapoll-checkpoint"
_VERSION = 1
# What a checkpoint is of, by the name that only that kind of source has in its identity.
_KINDS = {"workflow": "one workflow", "stream of": "a whole table", "feed": "a changes feed"}

T = TypeVar("T")


@runtime_checkable
class CheckpointStore(Protocol):
    """Somewhere to keep one checkpoint. ``save`` should replace it whole or not at all."""

    def load(self) -> str | None: ...

    def save(self, text: str, /) -> object: ...


CheckpointTarget: TypeAlias = str | os.PathLike[str] | CheckpointStore


def expect(value: object, kind: type[T]) -> T:
    """For reading checkpoints and replies, whose readers turn a ``TypeError`` into their own."""
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


class _File:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.lock = FileLock(path, wait=False)

    def load(self) -> bytes | None:
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return None

    def save(self, text: str) -> None:
        replace_text(self._path, text)


class Checkpoint:
    """Ties one source to one target, from ``open`` to ``close``. With no target it does nothing."""

    def __init__(self, target: CheckpointTarget | None, source: Source[Any]) -> None:
        self._target: Path | CheckpointStore | None
        if isinstance(target, str | os.PathLike) and os.fspath(target):
            # Made absolute now, since the program may change directory while it polls.
            self._target = Path(os.path.realpath(os.path.expanduser(target)))
            self._name = printable(os.fspath(target))
        elif target is None or isinstance(target, CheckpointStore):
            self._target = target
            self._name = f"in {quoted(target)}"
        else:
            raise InputError(
                "checkpoint must be a path, or an object with load() and save(text), "
                f"not {quoted(target)}."
            )
        self._source = source
        self._store: _File | CheckpointStore | None = None
        self._saved: str | None = None
        self._owner: int | None = None

    def open(self) -> None:
        """Take the lock, and put the source where the checkpoint left off."""
        if self._target is None:
            return
        self._owner = os.getpid()
        try:
            if (text := self._load(self._target)) is not None:
                self._restore(text)
        except BaseException:
            self._release()
            raise

    def save(self) -> None:
        if self._store is None or os.getpid() != self._owner:
            return
        try:
            if (state := self._source.snapshot()) is None:
                return
            head = {"format": _FORMAT, "version": _VERSION, "of": dict(self._source.identity)}
            text = json.dumps({**head, "state": state}, separators=(",", ":"))
            if text != self._saved:
                self._store.save(text)
                self._saved = text
        except Exception as error:
            self._release()
            raise CheckpointSaveError(
                f"Can't save the checkpoint {self._name}: {printable(str(error))}. "
                "The last good one is kept; once that is fixed, start again to resume from it."
            ) from error

    def close(self) -> None:
        """Save once more, and let others use the target."""
        try:
            self.save()
        finally:
            self._release()

    def _release(self) -> None:
        store, self._store = self._store, None
        if isinstance(store, _File):
            store.lock.close()

    def _load(self, target: Path | CheckpointStore) -> str | bytes | None:
        try:
            if isinstance(target, Path):
                self._store = _File(target)
                return self._store.load()
            self._store = target
            return target.load() or None  # A fresh database column holds "".
        except BlockingIOError as error:
            raise CheckpointError(
                f"The checkpoint {self._name} is in use by another poller. "
                "Stop that one, or give this one a file of its own."
            ) from error
        except Exception as error:
            raise CheckpointError(
                f"Can't open the checkpoint {self._name}: {printable(str(error))}."
            ) from error

    def _restore(self, text: str | bytes) -> None:
        try:
            document = parse_versioned(text, _FORMAT, _VERSION)
        except (ValueError, TypeError) as error:
            raise self._refusal(str(error)) from error
        theirs, ours = document.get("of"), self._source.identity
        if not isinstance(theirs, dict):
            raise self._refusal("is damaged: it doesn't say what it belongs to")
        if _kind(theirs) != _kind(ours):
            raise self._refusal(f"is of {_kind(theirs)}, not of {_kind(ours)}")
        for name, value in ours.items():
            if theirs.get(name) != value:
                raise self._refusal(
                    f"belongs to another {name.replace('stream of', 'table')}: "
                    f"{quoted(theirs.get(name))}, not {quoted(value)}"
                )
        try:
            self._source.restore(document["state"])
        except Exception as error:
            raise self._refusal(f"is damaged: {quoted(error)}") from error

    def _refusal(self, why: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint {self._name} {why}. It is left as it is: "
            "use another one, or delete it to start over."
        )


def _kind(identity: Mapping[str, object]) -> str:
    return next((kind for name, kind in _KINDS.items() if name in identity), "something unknown")
