"""The ``dynapoll changes`` commands, which serve, write to, trim and watch a changes feed."""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import click
from wcwidth import ljust, wcswidth

from dynapoll._util.text import printable, quoted
from dynapoll._util.times import format_time, now_micros
from dynapoll.changes import Change, ChangeLog, Grant
from dynapoll.changes.board import Filter
from dynapoll.changes.client.poller import DIALECTS, Feed, feed_config
from dynapoll.changes.client.transport import UNREACHABLE
from dynapoll.changes.history.log import cutoff, open_store
from dynapoll.changes.model import DEFAULT_PATH, DEFAULT_RATE, exact_float
from dynapoll.changes.wsgi import keys
from dynapoll.changes.wsgi.factory import make_app
from dynapoll.checkpoints.targets import store_for
from dynapoll.cli.arguments import one_name, parse_fields, takes
from dynapoll.cli.foreground import serve_until_signalled
from dynapoll.commands import exits, flags
from dynapoll.commands.following import drain
from dynapoll.config.extras import require
from dynapoll.config.values import unquoted
from dynapoll.errors import InputError
from dynapoll.run.loop import Run
from dynapoll.sinks.foreground import Foreground
from dynapoll.sinks.iteration import Iteration
from dynapoll.terminal.console import Console
from dynapoll.terminal.lines import change_line

# How many seconds "watch" asks the server to hold each request. Many proxies give up on a silent
# request after 30 to 60.
_WAIT = 25

_store = click.option(
    "--store", default="changes.db", show_default=True, help="A SQLite file, or dynamodb://TABLE."
)
_keys = click.option(
    "--keys",
    "keys_file",
    type=click.Path(path_type=Path, dir_okay=False),
    default="keys.json",
    show_default=True,
    help="The file of API keys.",
)


@click.group()
def changes() -> None:
    """Serve, write to and watch a changes feed."""


@changes.command()
@_store
@_keys
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=3001, show_default=True, help="0 picks one."
)
@click.option(
    "--limiter",
    metavar="URI",
    default="memory://",
    show_default=True,
    help="Where quotas are counted: redis://HOST:PORT for replicas.",
)
@click.option(
    "--rate",
    type=click.IntRange(min=1),
    metavar="N",
    default=DEFAULT_RATE,
    show_default=True,
    help="Each key's answers of 200 a minute.",
)
@takes(*flags.CONNECTION)
def serve(
    store: str, keys_file: Path, host: str, port: int, limiter: str, rate: int, **options: Any
) -> int:
    """Serve GET /api/changes. With no keys file, make one, and a first key."""
    require("server", "Serving the changes feed")
    from dynapoll.changes.waitress_adapter.capacity import find_capacity
    from dynapoll.changes.waitress_adapter.loop import Server, listen

    with listen(host, port) as listener, _open(store, options) as log:
        log._store.head()  # A store that can't be read should stop us here, not each request.
        if not os.path.exists(os.path.expanduser(keys_file)):
            on_terminal = sys.stdout.isatty()
            click.echo(keys.add_first_key(keys_file, may_show=on_terminal), err=not on_terminal)
        _say_if_new(log)
        capacity = find_capacity()
        app = make_app(log, keys_file, DEFAULT_PATH, limiter, rate, capacity.parked)
        server = Server(app, listener, capacity, on_stop=app.waiters.close)
        address = f"[{host}]" if ":" in host else host

        def run() -> None:
            click.echo(f"Serving http://{address}:{server.effective_port}{DEFAULT_PATH}", err=True)
            server.run()

        return serve_until_signalled(run)


@changes.command("add-key")
@click.argument("name")
@_keys
@click.option(
    "--project", multiple=True, help="A project it may see. Repeat it; the default is all."
)
@click.option("--write", is_flag=True, help="Let it POST changes too.")
def add_key(name: str, keys_file: Path, project: tuple[str, ...], write: bool) -> None:
    """Make a key and print it, once. A running server takes it up at once."""
    projects = [one_name("--project", [each]) or "" for each in project]
    click.echo(keys.add_key(keys_file, Grant(name, projects or None, write)))


@changes.command("list-keys")
@_keys
def list_keys(keys_file: Path) -> None:
    """List each key's name and what it may do. The keys themselves are kept nowhere."""
    grants = keys.list_keys(keys_file)
    width = max((wcswidth(printable(grant.name)) for grant in grants), default=0)
    for grant in grants:
        projects = "all projects"
        if grant.projects is not None:
            projects = ", ".join(map(quoted, sorted(grant.projects))) or "no project"
        rights = "read, write" if grant.write else "read"
        click.echo(f"{ljust(printable(grant.name), width)}  {rights:11}  {projects}")


@changes.command("remove-key")
@click.argument("name")
@_keys
def remove_key(name: str, keys_file: Path) -> None:
    """Revoke a key. A running server refuses it at once."""
    keys.remove_key(keys_file, name)
    click.echo(f"Removed the key {printable(name)}.", err=True)


@changes.command()
@click.argument("change_type", metavar="TYPE")
@click.argument("task")
@click.argument("fields", metavar="[NAME=VALUE]...", nargs=-1)
@_store
@takes(*flags.CONNECTION)
def record(
    change_type: str, task: str, fields: tuple[str, ...], store: str, **options: Any
) -> None:
    """Write one change straight to the store, and print it.

    A VALUE is read as JSON if it can be, and otherwise as text, as for 'dynapoll emit'.
    """
    data = parse_fields(fields, exact_float)
    with _open(store, options) as log:
        try:
            change = log.record(change_type, task, data)
        except InputError as error:
            raise InputError(f"{error} {_new_log_note(log)}".rstrip()) from error
        _say_if_new(log)
        click.echo(change.to_json())


@changes.command()
@_store
@click.option("--keep", required=True, metavar="AGE", help="How much to keep, such as 30d, or 0.")
@takes(*flags.CONNECTION)
def trim(store: str, keep: str, **options: Any) -> None:
    """Drop older changes. Every task stays."""
    until = cutoff(keep, now := now_micros(), "--keep")
    with _open(store, options, create=False) as log:
        dropped = log._store.trim(until)
    when = f"before {format_time(until, 'seconds')}" if until < now else "up to now"
    click.echo(f"Dropped {dropped:,} change{'s' * (dropped != 1)} from {when}. Every task is kept.")


@changes.command()
@click.argument("url")
@click.option(
    "--since",
    metavar="TIME",
    help="Skip the board, and start from 'now', 'oldest', an age such as 5m, or an ISO 8601 time.",
)
@click.option("--status", multiple=True, help="Only tasks with this status.")
@click.option("--project", multiple=True, help="Only tasks in this project.")
@click.option("--dialect", type=click.Choice(DIALECTS, case_sensitive=False), default="dynapoll")
@takes(flags.JSON, *flags.ENDING, *flags.PACE, *flags.LEASE)
def watch(url: str, since: str | None, dialect: str, **options: Any) -> int:
    """Follow a feed, with the key in DYNAPOLL_API_KEY.

    The server is asked to hold each request until something changes. With --interval, or if it
    doesn't, it is polled every 30 s, slowing to 300 s while nothing changes.
    """
    console = Console(sys.stdout, sys.stderr, json=options["json"])
    if not (key := unquoted(os.environ.get("DYNAPOLL_API_KEY", "")).strip()):
        raise click.UsageError("Set DYNAPOLL_API_KEY to a key of this feed.")
    wait = _WAIT if options["interval"] is None else None
    wanted = Filter(*(one_name(f"--{name}", options[name]) for name in ("status", "project")))
    feed = Feed(url, key, wanted, dialect, wait)
    config = feed_config(flags.settings_from(options) | {"stop_on_permanent_error": True})
    foreground = Foreground(
        timeout=flags.timeout_from(options),
        until=(lambda: True) if options["no_follow"] else None,
        on_error=console.backing_off,
        on_note=console.note,
        fatal_at_first={UNREACHABLE, "404"},
    )

    def show(change: Change) -> None:
        if console.for_people:
            console.line(change_line(change, console.width))
        else:
            console.text(change.to_json())

    if console.for_people and not options["no_follow"]:
        how = "" if wait else f", every {config.interval:g} s or slower"
        console.note(f"Watching {printable(feed.url)}{how}…")
    run = Run(feed.source(since, config), config, store_for(options["checkpoint"], None))
    caught = drain(Iteration(run, foreground), show)
    return exits.INTERRUPTED if caught == signal.SIGINT else exits.OK


def _open(store: str, options: dict[str, Any], *, create: bool = True) -> ChangeLog:
    return ChangeLog(open_store(store, flags.settings_from(options), create=create))


def _new_log_note(log: ChangeLog) -> str:
    """Returns a note if the log had to be made, which may mean the wrong folder or region."""
    made = log._store.made
    return "" if made is None else f"Made a new change log: {printable(made, 1000)}"


def _say_if_new(log: ChangeLog) -> None:
    if note := _new_log_note(log):
        click.echo(note, err=True)
