"""The three pollers behind one face. An event is known by the number that it was written with."""

import pytest

import dynapoll
from dynapoll.changes import ChangesPoller, Grant, create_app, open_change_log
from dynapoll.changes.waitress_adapter.capacity import find_capacity
from dynapoll.changes.waitress_adapter.loop import Server, listen
from tests.support.memory import MemoryTable
from tests.support.stream import Simulator
from tests.support.stream_hosts import hook

# The seconds between polls, and a max_wait that no test sits out.
POLL, LONG = 30, 100_000
every_poller = pytest.mark.parametrize("world", ["workflow", "table", "feed"], indirect=True)


def number_of(event):
    return int(event.data.get("number", event.timestamp))


class Handler:
    """Takes events or lists. It raises for the numbers in ``bad``, and then takes none."""

    def __init__(self, *bad):
        self.bad, self.calls, self.got, self.errors = set(bad), [], [], []

    def __call__(self, given):
        numbers = list(map(number_of, given if isinstance(given, list) else [given]))
        self.calls.append(numbers)
        if self.bad.intersection(numbers):
            raise ValueError("bad")
        self.got += numbers

    def join(self, poller, name=None, **options):
        is_batch = options.keys() & {"max_size", "max_wait"}
        subscribe = poller.subscribe_batch if is_batch else poller.subscribe
        self.subscription = subscribe(self, self.errors.append, name=name, **options)
        return self


class World:
    def __init__(self, stack, clock):
        self.stack, self.clock = stack, clock

    def poller(self, **settings):
        settings = {"clock": self.clock, "jitter": 0, "interval": POLL} | settings
        return self.stack.enter_context(self.make(**settings))

    def start(self, poller, checkpoint="place", **options):
        poller.start_polling(*self.arguments, checkpoint=checkpoint, **options)
        self.clock.advance(0)


class Workflow(World):
    make, arguments = dynapoll.DynamoDbPollingService, ["wf"]

    def __init__(self, stack, clock):
        super().__init__(stack, clock)
        self.server = MemoryTable()
        self.write = self.server.put


class Table(World):
    make, arguments = dynapoll.TablePoller, ()

    def __init__(self, stack, clock):
        super().__init__(stack, clock)
        self.server = hook(Simulator(lambda: 1_800_000_000 + clock.now()))

    def write(self, *numbers, kind="note", item=None, partition="wf"):
        for n in numbers:
            key = {"workflow_id": partition, "timestamp": item or n}
            self.server.put(key | {"event_type": kind, "number": n})


class Feed(World):
    arguments = ["oldest"]  # noqa: RUF012

    def __init__(self, stack, clock):
        super().__init__(stack, clock)
        self.log = stack.enter_context(open_change_log("changes.db"))
        app = create_app(self.log, {"key": Grant("reader")}.get)
        self.server = Server(app, listen("127.0.0.1", 0), find_capacity(), None)
        stack.enter_context(self.server.running())

    def make(self, **settings):
        return ChangesPoller(f"http://127.0.0.1:{self.server.effective_port}", "key", **settings)

    def write(self, *numbers, kind="task.created"):
        for n in numbers:
            self.log.record(kind, f"task-{n - (kind == 'task.updated')}", {"number": n})


@pytest.fixture
def world(request, stack, clock):
    kinds = {"workflow": Workflow, "table": Table, "feed": Feed}
    return kinds[getattr(request, "param", "table")](stack, clock)
