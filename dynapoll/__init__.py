"""``tail -f`` for DynamoDB: each new event of a workflow or a table, none lost and none twice.

An *event* is an item in a table, and a *workflow* is the series of events that share one partition
key. This follows one workflow until it ends::

    for event in dynapoll.follow("job-1"):
        print(event.event_type, event.data)

- ``follow`` gives one workflow's events to a loop, and ``DynamoDbPollingService`` to callbacks.
- ``follow_table`` and ``TablePoller`` do the same for every write to a table.
- ``create_table`` makes a table for events, and ``emit`` writes one.
- ``configure`` sets the table's name, the region and the other settings.

Importing this package does no I/O and starts no thread. ``docs/api.md`` lists every public name.
"""

from typing import TYPE_CHECKING

from dynapoll._util import lazy

if TYPE_CHECKING:
    from dynapoll.checkpoints.stores.custom import CheckpointStore
    from dynapoll.config import Config, configure, load_config
    from dynapoll.dynamodb.resource import get_dynamodb_resource, reset_dynamodb_resource
    from dynapoll.errors import (
        CheckpointError,
        ConfigError,
        DynapollError,
        InputError,
        ReceiverError,
        SourceError,
    )
    from dynapoll.events import AgentSpanEvent, DynamoDbEvent, ToolCallEvent
    from dynapoll.metrics import collector, serve_metrics
    from dynapoll.run.source import StopReason
    from dynapoll.run.stats import BackfillProgress, Stats
    from dynapoll.sinks.audience import Subscription
    from dynapoll.streams.aws_lambda import lambda_handler
    from dynapoll.streams.poller import TablePoller, follow_table
    from dynapoll.web.stream import event_stream
    from dynapoll.workflows.following import follow
    from dynapoll.workflows.listing import WorkflowInfo, list_workflows
    from dynapoll.workflows.service import (
        DynamoDbPollingService,
        get_polling_service,
        reset_polling_service,
    )
    from dynapoll.workflows.writer import create_table, emit
else:
    # The names are imported on first use, because pytest imports this package for its plugin in
    # every test suite, even one that never uses dynapoll.
    __getattr__, __dir__ = lazy.exports(
        __name__,
        {
            "config": "Config configure load_config",
            "dynamodb.resource": "get_dynamodb_resource reset_dynamodb_resource",
            "errors": "CheckpointError ConfigError DynapollError InputError ReceiverError "
            "SourceError",
            "checkpoints.stores.custom": "CheckpointStore",
            "sinks.audience": "Subscription",
            "run.stats": "BackfillProgress Stats",
            "run.source": "StopReason",
            "events": "AgentSpanEvent DynamoDbEvent ToolCallEvent",
            "metrics": "collector serve_metrics",
            "streams.aws_lambda": "lambda_handler",
            "streams.poller": "TablePoller follow_table",
            "web.stream": "event_stream",
            "workflows.following": "follow",
            "workflows.listing": "WorkflowInfo list_workflows",
            "workflows.service": "DynamoDbPollingService get_polling_service reset_polling_service",
            "workflows.writer": "create_table emit",
        },
    )

__all__ = [
    "AgentSpanEvent",
    "BackfillProgress",
    "CheckpointError",
    "CheckpointStore",
    "Config",
    "ConfigError",
    "DynamoDbEvent",
    "DynamoDbPollingService",
    "DynapollError",
    "InputError",
    "ReceiverError",
    "SourceError",
    "Stats",
    "StopReason",
    "Subscription",
    "TablePoller",
    "ToolCallEvent",
    "WorkflowInfo",
    "collector",
    "configure",
    "create_table",
    "emit",
    "event_stream",
    "follow",
    "follow_table",
    "get_dynamodb_resource",
    "get_polling_service",
    "lambda_handler",
    "list_workflows",
    "load_config",
    "reset_dynamodb_resource",
    "reset_polling_service",
    "serve_metrics",
]
