"""The entry point of the ``dynapoll`` command, and of ``python -m dynapoll``.

The commands themselves are in ``cli/``. Importing them takes long enough for someone to press
Ctrl-C, so this module installs a signal handler first, and imports almost nothing before that.
"""

import io
import os
import signal
import sys
from types import FrameType

_INTERRUPTED = 128 + signal.SIGINT


def main() -> None:
    """Runs the command line. Ctrl-C exits with 130, since click's 1 means a failed workflow."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    import click

    from dynapoll import cli
    from dynapoll._util.text import without_password

    try:
        sys.exit(cli.main(standalone_mode=False))
    except click.ClickException as error:
        error.show(said := io.StringIO())  # It may quote a stray argument, such as an address.
        click.echo(without_password(said.getvalue()), err=True, nl=False)
        sys.exit(error.exit_code)
    except (KeyboardInterrupt, click.Abort):
        sys.exit(_INTERRUPTED)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Handles Ctrl-C by raising ``KeyboardInterrupt``, or by exiting at once during an import.

    A module that is being imported may swallow the exception, or turn it into another kind.
    """
    while frame is not None:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            os._exit(_INTERRUPTED)
        frame = frame.f_back
    raise KeyboardInterrupt


if __name__ == "__main__":
    main()
