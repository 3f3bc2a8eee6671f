"""Checks that an extra is installed, and says how to install it if it isn't."""

from importlib.util import find_spec

from dynapoll.errors import MissingExtraError

# The modules that each extra in setup.cfg installs.
_MODULES = {
    "django": ("django",),
    "local": ("moto", "flask", "flask_cors"),
    "metrics": ("prometheus_client",),
    "postgres": ("psycopg",),
    "server": ("werkzeug", "waitress", "limits"),
}


def require(extra: str, purpose: str) -> None:
    """Raises ``MissingExtraError``, whose message starts with ``purpose``. Imports nothing."""
    if not all(map(find_spec, _MODULES[extra])):
        raise MissingExtraError(
            f"{purpose} needs the '{extra}' extra, dynapoll[{extra}]: "
            f"run pip install '.[{extra}]' in dynapoll's source folder."
        )
