"""Works out how many connections the server can take, from the system's limit on open files."""

import contextlib
import sys

import attrs

from dynapoll.errors import ConfigError

# The threads for requests that aren't parked. There are enough that a few writers who are waiting
# for the log's store don't hold up every reader.
THREADS = 16
# Each turn of the server's loop visits every connection that isn't parked, so more would slow it.
MAX_CONNECTIONS = 900
MAX_PARKED = 200

_FILES_PER_CONNECTION = 2  # Its socket, and a temporary file for a large response.
_FILES_PER_THREAD = 2  # A SQLite file and its write-ahead log. Parking adds a thread.
_FILES_SET_ASIDE = 32 + THREADS * _FILES_PER_THREAD  # 32 for the rest of the process.


@attrs.frozen
class Capacity:
    """How many ``connections`` the server accepts, and how many of those may be ``parked``."""

    connections: int
    parked: int


def find_capacity(parked: int = MAX_PARKED) -> Capacity:
    """Returns the capacity that the open files allow, with up to ``parked`` held requests."""
    wanted = _FILES_SET_ASIDE + MAX_CONNECTIONS * _FILES_PER_CONNECTION + parked * _FILES_PER_THREAD
    allowed = _allow_files(wanted)
    spare = allowed - _FILES_SET_ASIDE
    if spare < _FILES_PER_CONNECTION:
        raise ConfigError(
            f"A limit of {allowed} open files is too low to serve. Raise it: ulimit -n {wanted}"
        )
    # Held requests get at most a third of the connections.
    parked = min(parked, spare // (3 * _FILES_PER_CONNECTION + _FILES_PER_THREAD))
    connections = (spare - parked * _FILES_PER_THREAD) // _FILES_PER_CONNECTION
    return Capacity(connections, parked)


def _allow_files(wanted: int) -> int:
    """Raises the soft limit towards ``wanted``, and returns how many of those files may be open."""
    if sys.platform == "win32":
        return min(wanted, 1024)  # No such limit there, but select() takes only 512 sockets.
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        return raised
    return soft
