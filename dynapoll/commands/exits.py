"""Names the exit statuses of every command, and chooses the one for an error.

Scripts depend on these numbers. 124 is what ``timeout`` uses, and 130 and 143 are what a shell
reports for SIGINT and SIGTERM.
"""

from dynapoll.dynamodb.failures import BAD_SETTINGS
from dynapoll.errors import CheckpointSaveError, DynapollError, FollowTimeoutError, SourceError
from dynapoll.events.since import WRONG_SINCE

OK = 0
WORKFLOW_FAILED = 1
USAGE = 2
CANT_READ = 3
TIMED_OUT = 124
INTERRUPTED = 130
TERMINATED = 143


def status_for(error: DynapollError) -> int:
    """A failed read or save is ``CANT_READ``, unless the user's settings caused it."""
    if isinstance(error, FollowTimeoutError):
        return TIMED_OUT
    if isinstance(error, SourceError):
        return USAGE if error.code in {*BAD_SETTINGS, WRONG_SINCE} else CANT_READ
    return CANT_READ if isinstance(error, CheckpointSaveError) else USAGE
