"""A run stops rather than forget keys among which new events may land."""

import random
import uuid

import pytest

from dynapoll import SourceError, StopReason, follow
from dynapoll.cli import main
from dynapoll.dynamodb import codec
from dynapoll.testing import EventRecorder
from tests.support.memory import MemoryStore, MemoryTable, stamps

T = 1_767_261_600_000
RANDOM = {
    "uuid": lambda bits: f"STEP#{uuid.UUID(int=bits(128), version=4)}",
    "hex": lambda bits: f"{bits(128):032x}",
    "short text": lambda bits: f"{bits(48):x}",
    "a number like seconds": lambda bits: bits(31),
    "a number like nanoseconds": lambda bits: bits(63),
}


class AnyKeys(MemoryTable):
    """Takes sort keys of any type, and answers each query in one page."""

    def put(self, *keys):
        for key in keys:
            self.items[key] = codec.encode_item({"workflow_id": "wf", "timestamp": key})

    def _page(self, query):
        values = query["ExpressionAttributeValues"]
        start = query.get("ExclusiveStartKey", {}).get("timestamp") or values.get(":lastTimestamp")
        keys = sorted(self.items, reverse=not query["ScanIndexForward"])
        if start:
            start = codec.decode(start)
            keys = [key for key in keys if key > start]
        if through := values.get(":through"):
            through = codec.decode(through)
            keys = [key for key in keys if key <= through]
        return {"Items": [self.items[key] for key in keys[: query.get("Limit")]]}


@pytest.fixture
def memory():
    return AnyKeys()


def random_keys(kind, count):
    bits = random.Random(1).getrandbits
    return [RANDOM[kind](bits) for _ in range(count)]


def write_live(memory, clock, keys, at_once=20):
    for start in range(0, len(keys), at_once):
        memory.put(*keys[start : start + at_once])
        clock.advance(3)


@pytest.fixture
def start(memory, make_service, clock):
    def start(checkpoint=None, remembered=100):
        service = make_service(clock=clock, remembered=remembered, sweep_every=2)
        recorder = EventRecorder(service)
        service.start_polling("wf", checkpoint=checkpoint)
        clock.advance(0)
        return service, recorder

    return start


@pytest.mark.parametrize(
    "keys",
    [
        *(pytest.param(random_keys(kind, 400), id=kind) for kind in RANDOM),
        pytest.param([str(n) for n in range(950, 1350)], id="a counter with no padding"),
        pytest.param([f"{'ABBBBBBB'[n % 8]}#{T + n}" for n in range(400)], id="two labels"),
    ],
)
def test_the_run_stops_and_the_way_out_loses_nothing(memory, clock, start, keys):
    store = MemoryStore()
    service, first = start(store)
    write_live(memory, clock, keys)
    assert service.wait(0) is StopReason.SOURCE_ERROR
    assert [error.code for error in first.errors] == ["UnorderedKeys"]
    assert all(way in str(service.error) for way in ("--remembered", "follow_table"))
    service, second = start(store, remembered=1000)
    assert service.finish(5) is StopReason.FINISHED
    assert sorted(stamps(first.events + second.events)) == sorted(keys)


def test_what_was_seen_of_the_keys_outlasts_a_restart(memory, clock, start):
    store, keys = MemoryStore(), random_keys("short text", 95)
    service, _ = start(store)
    write_live(memory, clock, keys)
    assert service.finish(5) is StopReason.FINISHED
    memory.put(*(f"g{n}" for n in range(10)))  # None of these is late.
    for _ in range(2):
        service, _ = start(store)
        assert (service.wait(0), service.error.code) == (StopReason.SOURCE_ERROR, "UnorderedKeys")


@pytest.mark.parametrize("kind", ["uuid", "hex"])
def test_a_loop_raises_on_stored_keys_that_are_plainly_random(memory, kind):
    memory.put(*random_keys(kind, 400))
    with pytest.raises(SourceError, match="don't grow with time"):
        list(follow("wf", 5, until=lambda: True, remembered=100))


def test_it_stops_under_the_default_settings(memory):
    memory.put(*random_keys("uuid", 101_001))
    with pytest.raises(SourceError, match="100,000"):
        list(follow("wf", 60, until=lambda: True))


def test_it_stops_as_soon_as_a_backlogs_keys_turn_out_to_be_random(memory, clock, start):
    keys = sorted(random_keys("short text", 1200))
    strays = keys[300:303]
    memory.put(*{*keys} - {*strays})
    service, _ = start(remembered=1000)
    assert service.wait(0) is None
    write_live(memory, clock, strays)
    assert service.wait(0) is StopReason.SOURCE_ERROR
    assert "may have been missed" in str(service.error)


def test_a_checkpoint_whose_floor_is_among_random_keys_goes_no_further(memory, start):
    store, keys = MemoryStore(), sorted(random_keys("uuid", 400))
    memory.put(*keys)
    list(follow("wf", 5, until=lambda: True, since=keys[299], checkpoint=store))
    service, _ = start(store)
    assert service.wait(0) is StopReason.SOURCE_ERROR
    assert "may have been missed" in str(service.error)


def test_tail_exits_3_and_names_the_flag(memory, capsys):
    memory.put(*random_keys("uuid", 400))
    assert main(["tail", "wf", "--no-follow", "--remembered", "100"], standalone_mode=False) == 3
    assert "--remembered" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "delay"),
    [
        (lambda n: T + n, 60),
        (lambda n: f"{T + n}:{uuid.uuid4()}", 60),
        (lambda n: f"EVT#2026-01-01T10:{n // 60:02}:{n % 60:02}Z", 60),
        (lambda n: n, 10),
        (lambda n: f"{n:06}#{uuid.uuid4()}", 10),
        (lambda n: f"{T + n:012x}{uuid.uuid4().hex[12:]}", 10),
    ],
    ids=["milliseconds", "with an id", "iso", "a version", "a counter and an id", "time in hex"],
)
def test_late_events_among_keys_that_grow_stop_nothing(memory, clock, start, key, delay):
    keys = [key(n) for n in sorted(range(400), key=lambda n: n + delay * (n % 3 == 0))]
    service, recorder = start()
    write_live(memory, clock, keys, at_once=10)
    assert service.finish(5) is StopReason.FINISHED
    assert sorted(stamps(recorder.events)) == sorted(keys)
    assert sum(event.late for event in recorder.events) > 50
