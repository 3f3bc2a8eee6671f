"""Tells what a checkpoint belongs to, and checks that it belongs to what is being polled.

A checkpoint is the saved position of a *source*, and there are three *kinds* of source: one
workflow, a whole table and a changes feed. Each checkpoint stores its source's *identity*, a small
mapping such as the table's name and the workflow's id. Each kind has one key, its ``marker``, that
only its identities contain.

Each kind is described by a ``Kind`` object (see ``run/source.py``), which lives beside its
source. That has the marker, the words that messages use for the kind, and the functions with which
``dynapoll checkpoint`` shows a saved state. To add a kind, give its module a ``KIND`` and list it
in ``_MODULES``.
"""

import importlib
from collections.abc import Mapping

from dynapoll._util.text import quoted
from dynapoll.run.source import Kind

# The modules that define a ``KIND``. They are imported one at a time and only when needed, because
# their packages import this one, and so that following a workflow doesn't load the other sources.
_MODULES = ("workflows.snapshot", "streams.kind", "changes.client.description")


def kind_of(identity: Mapping[str, object]) -> Kind | None:
    """Returns the kind of source that has this identity, or ``None`` if no known kind does."""
    kinds = (importlib.import_module(f"dynapoll.{module}").KIND for module in _MODULES)
    return next((kind for kind in kinds if kind.marker in identity), None)


def check_identity(theirs: Mapping[str, object], ours: Mapping[str, object]) -> None:
    """Raises ``ValueError`` unless a checkpoint's identity, ``theirs``, matches the source's.

    Only the keys of ``ours`` are compared, and a key that ``theirs`` lacks counts as ``None``. The
    error's message completes the sentence "The checkpoint NAME …". If the kinds differ it names
    both, as in "is of one workflow, not of a whole table". Otherwise it gives the first value that
    differs.
    """
    if not (differing := [name for name, value in ours.items() if theirs.get(name) != value]):
        return
    their_kind, our_kind = kind_of(theirs), kind_of(ours)
    assert our_kind is not None
    if their_kind is not our_kind:
        what = their_kind.name if their_kind else "something unknown"
        raise ValueError(f"is of {what}, not of {our_kind.name}")
    name = differing[0]
    what = our_kind.noun if name == our_kind.marker else name
    raise ValueError(
        f"belongs to another {what}: {quoted(theirs.get(name))}, not {quoted(ours[name])}"
    )
