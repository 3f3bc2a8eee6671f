"""Writes a command's results to standard output, and its notes to standard error.

Everything is flushed at once, so that a pipe gets each event as it comes. Colour is used only on a
terminal, and not if ``NO_COLOR`` is set or ``TERM`` is ``dumb``.
"""

import os
import shutil
import stat
import sys
from collections.abc import Iterable
from typing import Protocol, TypeAlias

import click

from dynapoll.errors import DynapollError
from dynapoll.run.stats import BackfillProgress

# Printable text, and its colour if it has one. "dim" counts as a colour.
Cell: TypeAlias = tuple[str, str | None]
_BAR_WIDTH = 10


class Output(Protocol):
    """What a console needs of a stream. ``sys.stdout`` and Django's wrapper of it both fit."""

    def write(self, text: str, /) -> object: ...
    def flush(self) -> object: ...
    def isatty(self) -> bool: ...


class Console:
    """A command's two output streams.

    ``for_people`` says whether to print aligned text. It is False, meaning that JSON is wanted, if
    ``out`` isn't a terminal or ``json`` was asked for. Nothing is escaped here, so callers must
    pass text that is safe to print.
    """

    def __init__(
        self, out: Output, err: Output, *, json: bool = False, colour: bool = True
    ) -> None:
        self.for_people = out.isatty() and not json
        self._out, self._err = out, err
        self._shares_terminal = out.isatty()
        self._shows_progress = False
        self._colour = (
            colour and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        )

    @property
    def width(self) -> int:
        return shutil.get_terminal_size((100, 24)).columns

    def text(self, line: str) -> None:
        self._make_way()
        self._out.write(f"{line}\n")
        self._out.flush()

    def line(self, cells: Iterable[Cell]) -> None:
        self._make_way()
        self._write(self._out, cells)

    def note(self, text: str, colour: str = "dim") -> None:
        self.progress("")
        self._write(self._err, [(text, colour)])

    def progress(self, text: str) -> None:
        """Replaces the line of progress on a terminal's standard error. Empty text removes it."""
        if (text or self._shows_progress) and self._err.isatty():
            self._shows_progress = bool(text)
            self._err.write(f"\r{text[: self.width - 1]}\x1b[K")
            self._err.flush()

    def backfill_bar(self, progress: BackfillProgress | None) -> None:
        """Shows a backfill as the line of progress. ``None`` removes it."""
        self.progress(_bar(progress, self.width) if progress else "")

    def backfill_line(self, progress: BackfillProgress | None) -> None:
        """Shows a backfill on a terminal in a line that stays, which other output can't garble."""
        if progress and self._err.isatty():
            self.note(_bar(progress, self.width))

    def backing_off(self, error: DynapollError) -> None:
        wait = getattr(error, "retry_in", None)
        self.note(
            str(error) if wait is None else f"{error} Trying again in {wait:.4g} s.", "yellow"
        )

    def _make_way(self) -> None:
        if self._shows_progress and self._shares_terminal:
            self.progress("")

    def _write(self, stream: Output, cells: Iterable[Cell]) -> None:
        parts = (
            _styled(text, colour) if colour and self._colour and stream.isatty() else text
            for text, colour in cells
        )
        stream.write("".join(parts) + "\n")
        stream.flush()


def is_stdout_piped() -> bool:
    """Returns whether another program gets the output, and so may be writing to the terminal."""
    mode = os.fstat(1).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def _bar(progress: BackfillProgress, width: int) -> str:
    text = f"Backfilling: {progress}"
    if progress.share is not None:
        text = f"Backfilling [{'#' * int(progress.share * _BAR_WIDTH):-<{_BAR_WIDTH}}] {progress}"
    while len(text) >= width and ", " in text:  # Cutting a number short would mislead.
        text = text.rpartition(", ")[0]
    return text


def silence_stdout() -> None:
    """Keeps Python from printing an error as it flushes a closed pipe at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _styled(text: str, colour: str) -> str:
    return click.style(text, dim=True) if colour == "dim" else click.style(text, fg=colour)
