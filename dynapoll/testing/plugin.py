"""The pytest plugin, which provides the fixtures ``dynapoll_table`` and ``dynapoll_service``.

Once dynapoll is installed, pytest loads this module for every test suite. So it imports the rest of
dynapoll only inside the fixtures, and suites that don't use them aren't slowed down.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from dynapoll.dynamodb.embedded import EmbeddedDynamoDB
    from dynapoll.run.loop import Run
    from dynapoll.testing.table import EmbeddedTable
    from dynapoll.workflows.service import DynamoDbPollingService

# The seconds that a poller gets to end by itself after a test. One that has just read its
# workflow's last event still has to look for late events once more.
_GRACE = 1.0
# The marker's options that aren't settings.
_TYPE_OPTIONS = ("partition_key_type", "sort_key_type")
_FAILED_ASSERTS = pytest.StashKey[list[BaseException]]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "dynapoll_table(**options): set the key names, types and format of the dynapoll_table "
        "fixture, as in sort_key='SK', sort_key_format='iso'.",
    )


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Fails a test that has just returned, if an ``assert`` failed in one of its callbacks."""
    __tracebackhide__ = True
    _raise_failed_assert(item)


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
def dynapoll_table(
    _dynapoll_server: EmbeddedDynamoDB, request: pytest.FixtureRequest
) -> Iterator[EmbeddedTable]:
    """Gives the test an empty events table on embedded DynamoDB, as an ``EmbeddedTable``.

    During the test, dynapoll and plain boto3 use that table with fake credentials, in this process
    and in child processes. To choose the table's keys, use the ``dynapoll_table`` marker.

    An ``assert`` that fails in a callback fails the test. So does a poller that the test started
    and that is still running a second after the test, which the fixture then stops.
    """
    from dynapoll.config import loader
    from dynapoll.dynamodb.resource import reset_dynamodb_resource
    from dynapoll.run.loop import open_runs
    from dynapoll.testing.guards import catch_failed_asserts, refuse_aws
    from dynapoll.testing.table import EmbeddedTable, as_variables, make_table, variables_for
    from dynapoll.workflows.service import reset_polling_service

    layout = _marked_options(request)
    key_types = {name: layout.pop(name) for name in _TYPE_OPTIONS if name in layout}
    has_sort_key = layout.get("sort_key", "") is not None
    server = _dynapoll_server
    earlier_runs, earlier_settings = open_runs.copy(), {**loader.configured}
    with pytest.MonkeyPatch.context() as patch:
        # The environment redirects child processes. This process uses configure() as well, because
        # Django's settings would override the environment.
        for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SESSION_TOKEN", "DYNAPOLL_PROFILE"):
            patch.delenv(name, raising=False)
        for name, value in variables_for(server).items():
            patch.setenv(name, value)
        # boto3.client() shares one session, which keeps the profile and credentials that it found.
        patch.setattr("boto3.DEFAULT_SESSION", None)
        refuse_aws(patch)
        request.node.stash[_FAILED_ASSERTS] = catch_failed_asserts(patch)
        try:
            reset_polling_service()
            reset_dynamodb_resource()
            loader.configure(**server.settings, **layout)
            config = loader.load_config()
            for name, value in as_variables(config, ["table_name", *layout]).items():
                patch.setenv(name, value)
            server.reset()
            make_table(config, has_sort_key, **key_types)
            yield EmbeddedTable(server, config)
        finally:
            reset_polling_service()
            leaked = _stop_leaked(open_runs - earlier_runs)
            reset_dynamodb_resource()
            loader.configured.clear()
            loader.configured.update(earlier_settings)
    _raise_failed_assert(request.node)
    if leaked:
        pytest.fail(
            f"The test left a poller running: {', '.join(leaked)}. "
            "Call dispose() on it, or use it in a 'with' block.",
            pytrace=False,
        )


@pytest.fixture
def dynapoll_service(dynapoll_table: EmbeddedTable) -> Iterator[DynamoDbPollingService]:
    """Gives the test a new shared polling service, which reads the ``dynapoll_table`` table.

    It is the service that ``get_polling_service`` returns, and it is disposed of after the test.
    """
    from dynapoll.workflows.service import get_polling_service

    with get_polling_service() as service:
        yield service


def _raise_failed_assert(item: pytest.Item) -> None:
    __tracebackhide__ = True
    if failed := item.stash.get(_FAILED_ASSERTS, []):
        del item.stash[_FAILED_ASSERTS]  # So that the teardown doesn't report it again.
        raise failed[0]


def _marked_options(request: pytest.FixtureRequest) -> dict[str, Any]:
    """Returns the options of the test's ``dynapoll_table`` markers. The closest marker wins."""
    from dynapoll.testing.table import LAYOUT

    known = (*LAYOUT, *_TYPE_OPTIONS)
    options: dict[str, Any] = {}
    for marker in request.node.iter_markers("dynapoll_table"):
        if wrong := [*marker.args, *(name for name in marker.kwargs if name not in known)]:
            pytest.fail(
                f"The dynapoll_table marker doesn't take {wrong[0]!r}. "
                f"Its options go by name: {', '.join(known)}.",
                pytrace=False,
            )
        options = {**marker.kwargs, **options}
    return options


def _stop_leaked(runs: set[Run[Any]]) -> list[str]:
    """Stops those of the runs that don't end by themselves in time, and returns their names."""
    from dynapoll._util.monotonic import real_monotonic
    from dynapoll.run.source import StopReason

    deadline = real_monotonic() + _GRACE
    leaked = [run for run in runs if not run.closed.wait(deadline - real_monotonic())]
    for run in leaked:
        run.stop(StopReason.STOPPED)
    for run in leaked:
        run.closed.wait(_GRACE)
    return sorted(run.name for run in leaked)
