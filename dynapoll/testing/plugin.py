"""The pytest plugin. pytest loads it into every suite, so it imports nothing until it is used."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

import dynapoll

if TYPE_CHECKING:
    from dynapoll.dynamodb.embedded import EmbeddedDynamoDB
    from dynapoll.polling.run import Run
    from dynapoll.testing.table import EmbeddedTable

# Time for a run that is already ending to make its closing sweep.
_GRACE = 1.0


@pytest.fixture(scope="session")
def _dynapoll_server() -> Iterator[EmbeddedDynamoDB]:
    from dynapoll.dynamodb.embedded import EmbeddedDynamoDB
    from dynapoll.errors import MissingExtraError

    try:
        server = EmbeddedDynamoDB()
    except MissingExtraError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    with server:
        yield server


@pytest.fixture
def dynapoll_table(_dynapoll_server: EmbeddedDynamoDB) -> Iterator[EmbeddedTable]:
    """An empty events table on embedded DynamoDB, which this process and its children will use.

    It fails the test if a poller that the test started is still running a second after it ends.
    """
    from dynapoll.config import loader
    from dynapoll.dynamodb.embedded import FAKE_CREDENTIALS, REGION
    from dynapoll.polling.run import open_runs
    from dynapoll.testing.table import EmbeddedTable

    server, earlier_runs, earlier_settings = (
        _dynapoll_server,
        open_runs.copy(),
        {**loader.configured},
    )
    with pytest.MonkeyPatch.context() as patch:
        # The environment is for child processes; configure() also outranks Django's settings.
        for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SESSION_TOKEN", "DYNAPOLL_PROFILE"):
            patch.delenv(name, raising=False)
        for name, value in FAKE_CREDENTIALS.items():
            patch.setenv(name, value)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", os.environ.get("AWS_DEFAULT_REGION", REGION))
        patch.setenv("DYNAPOLL_REGION", REGION)
        patch.setenv("DYNAPOLL_ENDPOINT_URL", server.endpoint_url)
        patch.setenv("AWS_ENDPOINT_URL_DYNAMODB_STREAMS", server.endpoint_url)
        try:
            dynapoll.reset_polling_service()
            dynapoll.reset_dynamodb_resource()
            dynapoll.configure(**server.settings)
            config = dynapoll.load_config()
            patch.setenv("DYNAPOLL_TABLE_NAME", config.table_name)
            server.reset()
            dynapoll.create_table(config)
            yield EmbeddedTable(server, config)
        finally:
            dynapoll.reset_polling_service()
            leaked = _stop_leaked(open_runs - earlier_runs)
            dynapoll.reset_dynamodb_resource()
            loader.configured.clear()
            loader.configured.update(earlier_settings)
    if leaked:
        pytest.fail(
            f"The test left a poller running: {', '.join(leaked)}. "
            "Call dispose() on it, or use it in a 'with' block.",
            pytrace=False,
        )


@pytest.fixture
def dynapoll_service(dynapoll_table: EmbeddedTable) -> Iterator[dynapoll.DynamoDbPollingService]:
    """The shared polling service, new for this test and disposed after it."""
    with dynapoll.get_polling_service() as service:
        yield service


def _stop_leaked(runs: set[Run[Any]]) -> list[str]:
    from dynapoll._monotonic import real_monotonic

    deadline = real_monotonic() + _GRACE
    leaked = [run for run in runs if not run.wait(deadline - real_monotonic())]
    for run in leaked:
        run.stop(dynapoll.StopReason.STOPPED)
    for run in leaked:
        run.wait(_GRACE)
    return sorted(run.name for run in leaked)
