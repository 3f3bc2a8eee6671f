"""Checks that a checkpoint belongs to what is being polled.

Each checkpoint stores an *identity*, a small mapping such as a table's name and a workflow's id.
Each *kind* of thing that can be polled has one key, its *marker*, that only its identities have.
"""

from collections.abc import Mapping

from dynapoll._util.text import quoted

WORKFLOW, TABLE, FEED = "workflow", "stream of", "feed"
# For each marker, the words that complete "The checkpoint is of …".
NAMES = {WORKFLOW: "one workflow", TABLE: "a whole table", FEED: "a changes feed"}


def marker_of(identity: Mapping[str, object]) -> str | None:
    return next((marker for marker in NAMES if marker in identity), None)


def check_identity(theirs: Mapping[str, object], ours: Mapping[str, object]) -> None:
    """Raises ``ValueError`` unless the checkpoint's identity, ``theirs``, has the values of ours.

    The message completes the sentence "The checkpoint NAME …".
    """
    if (their_kind := marker_of(theirs)) != (our_kind := marker_of(ours)):
        what = NAMES[their_kind] if their_kind else "something unknown"
        raise ValueError(f"is of {what}, not of {NAMES[str(our_kind)]}")
    for name, value in ours.items():
        if theirs.get(name) != value:
            what = "table" if name == TABLE else name
            raise ValueError(
                f"belongs to another {what}: {quoted(theirs.get(name))}, not {quoted(value)}"
            )
