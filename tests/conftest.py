import contextlib
import gc
import os
import shutil
import sys
import tempfile
import threading
import uuid

import hypothesis
import pytest

import dynapoll
from dynapoll.dynamodb.codec import encode_item
from dynapoll.dynamodb.retry import call_with_retries
from dynapoll.dynamodb.target import events_table
from dynapoll.testing import ManualClock
from tests.support import forked, http, in_memory, servers, sizes, thrift
from tests.support.memory import MemoryTable
from tests.support.postgres import find_postgres, postgres

hypothesis.settings.register_profile(
    "seeded",
    max_examples=sizes.cases(100),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

thrift.apply()


def pytest_configure(config):
    # macOS's system libraries can crash in a fork.
    if sys.platform == "linux" and not (sizes.IS_FULL or forked.is_available()):
        config.add_cleanup((stack := contextlib.ExitStack()).close)
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(forked.warm_process(servers.ROOT, f"{folder}/socket"))


def pytest_collection_finish():
    # What has been imported stays until the end, so the collector need not walk it again and again.
    gc.collect()
    gc.freeze()


def pytest_unconfigure(config):
    """Ends the output with one line on what this run left out, and how to run it."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None or hasattr(config, "workerinput"):
        return
    skips = [report.longrepr[2] for report in reporter.stats.get("skipped", [])]
    left_out = []
    if skips:
        reasons = {skip.removeprefix("Skipped: ").removeprefix("needs ") for skip in skips}
        # After a colon comes the way to install the thing, which -rs shows.
        lacking = sorted({reason.partition(":")[0] for reason in reasons}, key=str.lower)
        left_out.append(f"{len(skips)} tests for want of {', '.join(lacking)}")
    if not sizes.IS_FULL and "passed" in reporter.stats:
        left_out.append("4 in 5 random cases")
    if left_out:
        reporter.write_line(f"Skipped {'; and '.join(left_out)}. To run everything: .ci/run")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """An empty folder, fake credentials, and no way to a real account. No thread may be left."""
    for name in list(os.environ):
        if name.startswith(
            ("AWS_", "DYNAPOLL_", "PYTHONUNBUFFERED", "NO_COLOR")
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    # Or every child process would compile the package afresh.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    if not sizes.IS_FULL:
        folder = servers.ROOT / "tests/support/quick_children"
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "fake",
        "AWS_SECRET_ACCESS_KEY": "fake",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    before = set(threading.enumerate())
    yield
    dynapoll.reset_polling_service()
    dynapoll.reset_dynamodb_resource()
    dynapoll.configure()
    in_memory.answers.clear()
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive(), f"{thread.name} was leaked"


@pytest.fixture
def stack(isolated):
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    return lambda answer: stack.enter_context(http.serving(answer))


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def memory():
    return MemoryTable()


@pytest.fixture
def make_service(stack):
    return lambda **settings: stack.enter_context(dynapoll.DynamoDbPollingService(**settings))


@pytest.fixture
def service(memory, make_service, clock):
    return make_service(clock=clock)


def need(found, what):
    """Skips the test unless the program was found, or fails it if REQUIRE_SERVERS is set.

    SKIP_SERVERS makes every such program count as missing, as on a machine that has only Python.
    """
    if not found or os.environ.get("SKIP_SERVERS"):
        (pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def dynalite():
    need(servers.find_dynalite(), "dynalite: npm install --prefix .ci --no-package-lock")
    with servers.dynalite() as url:
        yield url


@pytest.fixture(scope="session")
def ministack(tmp_path_factory):
    need(
        servers.find_ministack(),
        "ministack: python3 -m venv .ci/.venv && .ci/.venv/bin/pip install -r .ci/requirements.txt",
    )
    with servers.ministack(tmp_path_factory.mktemp("ministack")) as url:
        yield url


@pytest.fixture(scope="session")
def cluster():
    need(find_postgres(), "PostgreSQL: its server, and psycopg")
    with postgres() as cluster:
        yield cluster


@pytest.fixture
def redis():
    need(shutil.which("redis-server"), "redis-server")
    with servers.on_a_port("redis-server", "--bind", "127.0.0.1", "--save", "") as (port, child):
        child.url = f"redis://127.0.0.1:{port}"
        yield child


class Table:
    """An events table on a real server, which this process and its children are set to use."""

    def __init__(self, endpoint_url, monkeypatch):
        self.endpoint_url = endpoint_url
        self._monkeypatch = monkeypatch
        monkeypatch.setenv("DYNAPOLL_ENDPOINT_URL", endpoint_url)
        self.remake()

    def remake(self, **settings):
        self.name = f"events-{uuid.uuid4().hex[:12]}"
        self._monkeypatch.setenv("DYNAPOLL_TABLE_NAME", self.name)
        dynapoll.create_table(**settings)
        self._table = events_table(dynapoll.load_config())

    def put(self, *stamps, kind="note", **fields):
        self.put_items({"timestamp": stamp, "event_type": kind, **fields} for stamp in stamps)

    def put_items(self, items):
        for item in items:
            call_with_retries(
                self._table, "put_item", Item=encode_item({"workflow_id": "wf"} | item)
            )

    def fill(self, count, **fields):
        with dynapoll.get_dynamodb_resource().Table(self.name).batch_writer() as batch:
            for stamp in range(1, count + 1):
                batch.put_item({"workflow_id": "wf", "timestamp": stamp, **fields})


@pytest.fixture(params=["moto", "dynalite"])
def table(request, monkeypatch):
    if request.param == "moto":
        return Table(request.getfixturevalue("dynapoll_table").endpoint_url, monkeypatch)
    return Table(request.getfixturevalue("dynalite"), monkeypatch)


@pytest.fixture
def moto_table(dynapoll_table, monkeypatch):
    return Table(dynapoll_table.endpoint_url, monkeypatch)


@pytest.fixture
def dynalite_table(dynalite, monkeypatch):
    return Table(dynalite, monkeypatch)
