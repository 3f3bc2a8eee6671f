"""Lists a table's workflows and their states, without reading all their events.

A ``Scan`` of one item finds the next workflow, and a short ``Query`` from its highest key down
finds its state. The scan then skips the workflow's other items, however many it has.
"""

from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any

import attrs

from dynapoll._util.text import quoted
from dynapoll.config import Config, scopes
from dynapoll.config.loader import resolve
from dynapoll.dynamodb import codec, failures
from dynapoll.dynamodb.codec import Wire
from dynapoll.dynamodb.paced import PacedReads
from dynapoll.dynamodb.query import Item, page_of
from dynapoll.dynamodb.retry import call_with_retries
from dynapoll.errors import InputError
from dynapoll.events import DynamoDbEvent, Key, kind_of, type_of
from dynapoll.workflows.outcome import COMPLETED, FAILED, outcome_of
from dynapoll.workflows.queries import Query
from dynapoll.workflows.reader import read
from dynapoll.workflows.schema import Schema, retry_with_table_keys

RUNNING, UNKNOWN = "running", "unknown"
STATES = (RUNNING, COMPLETED, FAILED, UNKNOWN)

# A terminal event isn't always the last: clean-up may follow it, or the events of a writer whose
# clock is ahead. So it is looked for among the last 5 events, then the last 25, and then the last
# 100. Looking further could mean reading the whole table.
_SEARCH_DEPTHS = (5, 25, 100)
_FIRST_KEY = Query(keys_only=True, limit=1)
# The highest sort key that DynamoDB allows, for each type of key.
_HIGHEST_KEYS = {"N": Decimal("9" * 38 + "E88"), "S": "\U0010ffff" * 256, "B": b"\xff" * 1024}


@attrs.frozen
class WorkflowInfo:
    """A summary of one workflow, as ``list_workflows`` yields it.

    - ``workflow_id`` is the value of its partition key.
    - ``state`` is ``"completed"`` or ``"failed"``, according to ``ending``. With no ending it is
      ``"running"``, or ``"unknown"`` if the workflow has over 100 events and so may have one.
    - ``first`` and ``last`` are its lowest and highest sort keys.
    - ``last_event`` is the event with the highest sort key.
    - ``ending`` is the latest terminal event, such as ``workflow_complete``, among its last 100
      events. It is ``None`` if there is none.
    """

    workflow_id: Any
    state: str
    first: Any
    last: Any
    last_event: DynamoDbEvent
    ending: DynamoDbEvent | None = None


def list_workflows(
    state: str | None = None, *, config: Config | None = None, **settings: Any
) -> Iterator[WorkflowInfo]:
    """Returns an iterator of a ``WorkflowInfo`` for each workflow, in no particular order.

    With ``state``, which is ``"running"``, ``"completed"``, ``"failed"`` or ``"unknown"``, it gives
    only the workflows in that state. ``config`` replaces the settings in force, and ``settings``
    override single ones.

    The table is read as you iterate, at a few small reads for each workflow, and you need the
    ``Scan`` and ``Query`` permissions. A read that keeps failing raises ``SourceError``.
    """
    if state is not None and state not in STATES:
        raise InputError(f"state must be one of {', '.join(STATES)}, not {quoted(state)}.")
    scopes.refuse_others("list_workflows()", settings, *scopes.LAYOUT, scopes.SCANS)
    found = WorkflowScan(resolve(config, settings))
    return (workflow for _, workflow in found if state in {None, workflow.state})


@attrs.frozen
class Searched:
    """An earlier search that found no ending: the highest key then, and the state that it gave."""

    last: Any
    state: str


class WorkflowScan:
    """One pass over a table. It yields each workflow with the ``Schema`` that ``look_up`` needs.

    The scan moves on only once a workflow has been read. So after an error, iterating again carries
    on with the workflow that failed. Use it from one thread at a time.

    ``searched`` is given a workflow's id, and returns the ``searched`` to pass to ``look_up``.
    Passes that are given the same ``reads`` share one pace, and so get the free units only once.
    """

    def __init__(
        self,
        config: Config,
        searched: Callable[[Key], Searched | None] = lambda workflow_id: None,
        reads: PacedReads | None = None,
    ) -> None:
        self._schema = Schema.assumed(config, "")
        self._searched, self._send = searched, (reads or PacedReads(config.scan_rate)).call
        # The parameters that say where the next Scan starts, or None at the end of the table.
        self._start: Wire | None = {}

    def __iter__(self) -> Iterator[tuple[Schema, WorkflowInfo]]:
        while self._start is not None:
            table, workflow = self._schema.table, None
            reply = self._send(table, "scan", Limit=1, ConsistentRead=True, **self._start)
            items, last = page_of(table, reply)
            after = last and codec.decode_item(last)
            if items:
                attempt = partial(self._workflow_of, items[0], after)
                schema, workflow = retry_with_table_keys(self._schema, attempt)
                partition_key, sort_key = schema.config.partition_key, schema.config.sort_key
                self._schema = attrs.evolve(schema, partition_type=type_of(items[0][partition_key]))
                if after:
                    # Going on from the highest possible key skips the rest of the workflow.
                    after[sort_key] = _HIGHEST_KEYS[type_of(after[sort_key])]
            self._start = {"ExclusiveStartKey": codec.encode_item(after)} if after else None
            if workflow is not None:
                yield self._schema, workflow

    def _workflow_of(self, item: Item, key: Item | None, schema: Schema) -> WorkflowInfo | None:
        """``item`` is a workflow's first. Its ``key``, from the scan, has the real key names."""
        config = schema.config
        for name in (config.partition_key, config.sort_key):
            if kind_of((key or item).get(name)) is None:
                raise failures.wrong_keys(schema.table, f"it has no key {quoted(name)}")
        workflow_id = item[config.partition_key]
        first = item[config.sort_key] if config.sort_key_prefix is None else None
        return look_up(schema, workflow_id, first, self._searched(workflow_id), self._send)


def look_up(
    schema: Schema,
    workflow_id: Key,
    first: Key | None = None,
    searched: Searched | None = None,
    send: Callable[..., Wire] = call_with_retries,
) -> WorkflowInfo | None:
    """Reads the summary of one workflow, or returns ``None`` if it has no events.

    Two optional arguments save reads. ``first`` is the workflow's lowest sort key. With
    ``searched``, the search for a terminal event stops where that earlier one began.
    """
    schema = attrs.evolve(schema, partition_type=type_of(workflow_id))
    ask = partial(read, schema, workflow_id, send=send)
    last = ending = lowest = more = None
    count, state = 0, UNKNOWN
    while depth := next((depth for depth in _SEARCH_DEPTHS if depth > count), None):
        reply = ask(Query(through=more, descending=True, limit=depth - count))
        count, more = count + len(reply.events), reply.more
        if reply.events:
            last, lowest = last or reply.events[0], reply.keys[-1]
            ending = next((event for event in reply.events if event.is_terminal), None)
        if ending or more in (None, first):
            break
        if searched is not None and more <= searched.last:
            state = searched.state
            break
    if last is None:
        return None
    if first is None:
        first = lowest if more is None else min([*ask(_FIRST_KEY).keys, more])
    if ending is not None:
        state = outcome_of(ending, schema.config) or state
    elif more in (None, first):
        state = RUNNING
    return WorkflowInfo(workflow_id, state, first, last.timestamp, last, ending)
