"""``follow``, which gives one workflow's events to a ``for`` loop."""

from collections.abc import Callable, Iterable
from typing import Any

from dynapoll.checkpoints.targets import CheckpointTarget, store_for
from dynapoll.config import Config, scopes
from dynapoll.config.loader import resolve
from dynapoll.events import DynamoDbEvent, Key
from dynapoll.events.filtering import type_filter
from dynapoll.run.clock import Clock
from dynapoll.run.loop import Run
from dynapoll.sinks.follower import Follower
from dynapoll.sinks.foreground import Foreground
from dynapoll.sinks.iteration import Iteration
from dynapoll.workflows.source import WorkflowSource
from dynapoll.workflows.start import Since


def follow(
    workflow_id: Key,
    timeout: float | None = None,
    *,
    until: Callable[[], object] | None = None,
    since: Since = None,
    last: int | None = None,
    event_types: str | Iterable[str] | None = None,
    checkpoint: CheckpointTarget | None = None,
    config: Config | None = None,
    clock: Clock | None = None,
    **settings: Any,
) -> Follower[DynamoDbEvent]:
    """Returns an iterator over one workflow's events, past and future, until the workflow ends.

    Polling starts at the first ``next``, and the events arrive on your own thread. The loop ends
    after a terminal event, by default ``workflow_complete`` or ``workflow_error``.

    - ``workflow_id`` is the value of the partition key.
    - ``timeout`` limits the whole loop, in seconds. When it runs out, ``TimeoutError`` is raised.
    - ``until`` is called between polls. Once it returns true, the events stored by then are
      delivered, and the loop ends.
    - ``since`` starts after a sort key, a time, or an age such as ``"5m"``. ``last`` starts with
      that many of the latest events. Give at most one of the two.
    - ``event_types`` yields only events of those types. A terminal event still ends the loop.
    - ``checkpoint`` is a path or a store in which to save the position, and from which to resume.
      An event counts as done when you ask for the next, so the one that you are handling at a
      ``break`` or an exception is delivered again.
    - ``config`` replaces the settings in force, and ``settings`` override single ones.
    - ``clock`` is for tests: see ``dynapoll.testing.ManualClock``.

    An error that someone must fix, such as a missing table, raises ``SourceError`` from the loop.
    Other failed reads are logged and tried again. Leaving the loop closes the iterator, so to read
    it in parts, use it in a ``with`` block.
    """
    scopes.refuse_others("follow()", settings, *scopes.ONE_WORKFLOW, scopes.WATCHING)
    foreground, wanted = Foreground(timeout=timeout, until=until), type_filter(event_types)
    config = resolve(config, {"stop_on_permanent_error": True} | settings)
    source = WorkflowSource(config, workflow_id, since, last)
    run = Run(source, config, store_for(checkpoint, config), clock)
    return Follower(Iteration(run, foreground, wanted))
