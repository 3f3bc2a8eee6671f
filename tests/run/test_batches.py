"""What ``subscribe_batch`` promises, on all three pollers."""

import gc
import math
import threading
import weakref

import pytest

import dynapoll
from dynapoll import ConfigError, InputError, StopReason
from dynapoll.testing import EventRecorder
from tests.run.conftest import LONG, POLL, Handler, every_poller, number_of
from tests.support.memory import Gate
from tests.support.servers import eventually

a_workflow = pytest.mark.parametrize("world", ["workflow"], indirect=True)


@every_poller
def test_a_batch_goes_when_full_or_when_its_oldest_event_has_waited(world, clock):
    world.write(1, 2, 3, 4, 5, 6, 7)
    eager = Handler().join(poller := world.poller(), max_size=3)
    patient, plain = Handler().join(poller, max_size=3, max_wait="45s"), Handler().join(poller)
    world.start(poller)
    assert eager.calls == [[1, 2, 3], [4, 5, 6], [7]]
    world.write(8)
    clock.advance(44.9)
    assert (plain.got, patient.calls) == ([*range(1, 9)], [[1, 2, 3], [4, 5, 6]])
    clock.advance(0.1)
    assert (patient.calls[2:], poller.stats.events, poller.stats.unfinished) == ([[7, 8]], 8, 0)


def test_a_batch_spans_pages_and_shards(world, clock):
    world.server.turn_on(shards=3)
    world.server.page_size = 2
    world.write(*range(1, 21))
    assert all(shard.records for shard in world.server.open_shards)
    batches, plain = Handler().join(poller := world.poller(), max_wait=5), Handler().join(poller)
    world.start(poller)
    clock.advance(5)
    assert (batches.calls, sorted(plain.got)) == ([plain.got], [*range(1, 21)])


@every_poller
def test_a_finish_does_not_wait_for_a_batch_to_fill(world):
    world.write(1, 2)
    handler = Handler().join(poller := world.poller(), max_wait=LONG)
    world.start(poller)
    world.write(3)
    assert (poller.finish(5), handler.got) == (StopReason.FINISHED, [1, 2, 3])


@a_workflow
def test_nor_does_a_terminal_event(world):
    world.write(1, 3), world.write(2, kind="workflow_complete")
    handler = Handler().join(poller := world.poller(), max_wait=LONG)
    world.start(poller)
    assert (poller.wait(5), handler.got) == (StopReason.COMPLETED, [1, 3, 2])


def test_nor_do_a_shards_children(world, clock):
    world.write(1, item=1), world.server.roll_over(), world.write(2, item=1)
    handler = Handler().join(poller := world.poller(), max_wait=LONG)
    plain = Handler().join(poller)
    world.start(poller)
    clock.advance(3 * POLL)
    assert (handler.calls, plain.got) == ([[1]], [1, 2])


@pytest.mark.parametrize("workers", [1, 3])
def test_nor_does_a_backfill(world, clock, workers):
    world.server.scan_size, told = 2, []
    world.write(1, 2, 3, 4, 5)
    clock.advance(3600)
    handler, poller = Handler(), world.poller(workers=workers)
    handler.join(poller, max_wait=LONG, on_backfilled=lambda _: told.append(sorted(handler.got)))
    world.start(poller, backfill=True)
    clock.advance(10 * POLL)
    assert told == [[1, 2, 3, 4, 5]]


def test_nor_does_reading_when_the_memory_for_events_is_full(world, monkeypatch):
    monkeypatch.setattr("dynapoll.run.ledger.MOST_EVENTS", 4)
    world.server.page_size = 2
    world.write(*range(1, 10))
    handler = Handler().join(poller := world.poller(), max_wait=LONG)
    world.start(poller)
    world.clock.advance(POLL)
    assert handler.calls == [[1, 2, 3, 4], [5, 6, 7, 8]]


@every_poller
@pytest.mark.parametrize("taken", [[], [1, 2, 3]])
@pytest.mark.parametrize("checkpoint", ["place", None])
def test_a_stop_leaves_a_half_gathered_batch_for_the_next_run(world, checkpoint, taken):
    world.write(*taken, 4, 5)
    handler = Handler().join(poller := world.poller(), max_size=3, max_wait=LONG)
    world.start(poller, checkpoint, **({"since": "oldest"} if not world.arguments else {}))
    assert (poller.stop_polling(), handler.got, poller.stats.unfinished) == (True, taken, 2)
    if checkpoint:
        handler.join(poller := world.poller(), max_size=3, max_wait=LONG)
    world.write(6)
    world.start(poller, checkpoint)
    assert handler.got == [*taken, 4, 5, 6]


@a_workflow
@pytest.mark.parametrize("remembered", [2, 1000])
def test_a_stop_loses_no_late_event_and_the_floor_passes_no_waiting_one(world, clock, remembered):
    handler = Handler().join(
        poller := world.poller(remembered=remembered), max_size=2, max_wait=LONG
    )
    world.start(poller)
    for keys in (10, 30), (20,), (40, 50), (45,), (60,):
        world.write(*keys)
        clock.advance(4 * POLL)
    assert (poller.stop_polling(), poller.stats.unfinished > 0) == (True, True)
    handler.join(poller := world.poller(remembered=remembered), max_size=2)
    world.start(poller)
    clock.advance(4 * POLL)
    assert (sorted(handler.got), handler.errors) == ([10, 20, 30, 40, 45, 50, 60], [])


@every_poller
def test_retries_are_of_the_whole_batch_and_a_stop_halves_nothing(world, clock):
    world.write(1, 2, 3)
    handler = Handler(2).join(poller := world.poller(retries=2), max_size=500)
    world.start(poller)
    world.write(4)
    clock.advance(5 * POLL)
    assert (poller.wait(5), handler.calls) == (StopReason.RECEIVER_ERROR, [[1, 2, 3]] * 3)
    assert [(e.attempt, e.retry_in is None) for e in handler.errors] == [
        (1, False),
        (2, False),
        (3, True),
    ]
    assert list(map(number_of, poller.error.events)) == [1, 2, 3]
    assert "a batch of 3 events" in str(poller.error)
    fixed = Handler().join(poller := world.poller(), max_size=500)
    world.start(poller)
    assert fixed.got == [1, 2, 3, 4]


def test_a_retry_gets_the_events_as_they_were_read(world, clock):
    def spoil(events):
        handler(events)
        events[0].data.clear(), events.clear()
        raise ValueError

    world.write(7, 8, item=1)
    handler, poller = Handler(), world.poller(retries=1)
    poller.subscribe_batch(spoil, handler.errors.append)
    world.start(poller)
    clock.advance(POLL)
    assert handler.calls == [[7, 8], [7, 8]]


@every_poller
def test_halving_skips_only_what_fails_alone_with_no_further_waits(world, clock):
    world.write(1, 2, 3, 4, 5)
    handler = Handler(2, 5).join(poller := world.poller(retries=1, on_failure="skip"), max_size=5)
    world.start(poller)
    clock.advance(handler.errors[0].retry_in)
    halves = [[1, 2, 3], [1, 2], [1], [2], [3], [4, 5], [4], [5]]
    assert handler.calls == [[1, 2, 3, 4, 5]] * 2 + halves
    assert [len(error.events) for error in handler.errors] == [5, 5, 1, 1]
    assert (poller.finish(5), handler.got) == (StopReason.FINISHED, [1, 3, 4])


@pytest.mark.parametrize("workers", [1, 3])
def test_halving_parks_an_items_later_writes_untried(world, workers):
    world.write(1, 2), world.write(3, item=1), world.write(4)
    poller = world.poller(on_failure="park", workers=workers)
    handler = Handler(1).join(poller, max_size=4)
    world.start(poller)
    assert (handler.calls, poller.stats.parked) == ([[1, 2, 3, 4], [1, 2], [1], [2], [4]], 2)
    handler.bad.clear(), poller.retry_parked(), world.clock.advance(0)
    assert (handler.calls[5:], poller.stats.parked) == ([[1, 3]], 0)


def test_with_workers_a_partition_key_waits_for_its_running_batch_and_others_go_on(world):
    def handle(events):
        handler(events)
        if number_of(events[0]) == 1:
            gate.block()

    world.write(1, 2, 3, partition="a"), world.write(4, 5, 6, partition="b")
    handler, gate, poller = Handler(), Gate(), world.poller(workers=3)
    poller.subscribe_batch(handle, max_size=2)
    poller.start_polling("oldest")
    gate.wait_until_reached()
    eventually(lambda: 6 in handler.got)
    assert sorted(handler.calls) == [[1, 2], [4, 5], [6]]
    gate.open()
    assert (poller.finish(5), handler.calls[3:]) == (StopReason.FINISHED, [[3]])


def test_a_worker_that_cannot_start_names_the_setting_and_loses_nothing(world, monkeypatch):
    def refuse_workers(thread, start=threading.Thread.start):
        if thread.name.endswith("-worker"):
            raise RuntimeError("can't start new thread")
        start(thread)

    world.write(1, 2)
    handler = Handler().join(poller := world.poller(workers=4), max_size=2)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse_workers)
        world.start(poller)
        assert poller.wait(5)
    assert isinstance(poller.error, ConfigError)
    assert "'workers'" in str(poller.error)
    world.start(poller)
    assert handler.calls == [[1, 2]]


@every_poller
def test_only_wanted_events_fill_a_batch_and_no_batch_is_empty(world):
    for number in 1, 3, 5:
        world.write(number, kind="task.created"), world.write(number + 1, kind="task.updated")
    poller = world.poller()
    odd = Handler().join(poller, max_size=2, max_wait=LONG, event_types="task.created")
    none = Handler().join(poller, max_size=2, event_types="task.deleted")
    world.start(poller)
    assert odd.calls == [[1, 3]]
    assert (poller.finish(5), odd.calls[1:], none.calls) == (StopReason.FINISHED, [[5]], [])


@every_poller
@pytest.mark.parametrize("new", [{}, {"max_size": 9}])
def test_a_replacement_gets_the_half_gathered_batch(world, clock, new):
    world.write(1, 2, 3)
    old = Handler().join(poller := world.poller(), max_size=2, max_wait=LONG)
    world.start(poller)
    handler = Handler().join(poller, **new)
    old.subscription.dispose()
    world.write(4)
    clock.advance(POLL)
    assert (old.got, handler.got, poller.stats.unfinished) == ([1, 2], [3, 4], 0)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("new", [{}, {"max_size": 9}])
@pytest.mark.parametrize("old", [{}, {"max_size": 1}])
def test_a_swap_inside_a_call_loses_nothing(world, workers, old, new):
    def swap(given):
        handler.join(poller, **new)
        subscription.dispose()

    world.write(1, 2, 3)
    handler, poller = Handler(), world.poller(workers=workers)
    subscription = (poller.subscribe_batch if old else poller.subscribe)(swap, **old)
    world.start(poller)
    assert poller.finish(5) is StopReason.FINISHED
    assert handler.got in ([2, 3], [1, 2, 3])


def test_a_subscription_that_leaves_holds_nothing_up_and_the_last_to_leave_loses_nothing(world):
    world.write(1)
    first = Handler().join(poller := world.poller(), max_wait=LONG)
    last = Handler().join(poller, max_size=2, max_wait=LONG)
    world.write(2, 3), world.start(poller)
    first.subscription.dispose()
    world.clock.advance(0)
    assert (first.calls, poller.stats.unfinished) == ([], 1)
    last.subscription.dispose()
    assert poller.wait(5) is StopReason.NO_SUBSCRIBERS
    last.join(poller, max_size=2), world.start(poller)
    assert last.calls == [[1, 2], [3]]


def test_a_batch_that_starts_as_the_last_subscription_is_leaving_is_not_lost(world, clock):
    class LateCall(dict):
        def __contains__(self, key):
            gate.block()
            return super().__contains__(key)

    class SlowLeave(dict):
        def pop(self, *arguments):
            gate.open(), clock.advance(0)
            return super().pop(*arguments)

    world.write(1)
    handler, gate = Handler().join(poller := world.poller(), max_size=1), Gate()
    signal = poller.on_event
    signal.for_batches, signal.receivers = LateCall(signal.for_batches), SlowLeave(signal.receivers)
    poller.start_polling(checkpoint="place"), gate.wait_until_reached()
    handler.subscription.dispose()
    assert poller.wait(5) is StopReason.NO_SUBSCRIBERS
    handler.join(poller := world.poller(), max_size=1), world.start(poller)
    assert handler.got == [1]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_swap_just_before_a_call_loses_nothing(world, workers):
    class Swapping(dict):
        def get(self, key):
            if not hasattr(new, "subscription"):
                new.join(poller, workflow_id="wf"), old.subscription.dispose()
            return super().get(key)

    world.write(1, 2)
    old, new = Handler().join(poller := world.poller(workers=workers), workflow_id="wf"), Handler()
    poller.on_event.takers = Swapping(poller.on_event.takers)
    world.start(poller)
    assert (old.got, new.got) == ([], [1, 2])


@pytest.mark.parametrize("options", [{}, {"max_size": 2}])
def test_a_subscription_that_failed_and_left_is_freed(world, clock, options):
    world.write(1)
    (poller := world.poller(on_failure="skip")).subscribe(Handler())
    handler = Handler(1).join(poller, **options)
    world.start(poller)
    handler.subscription.dispose()
    world.write(2), clock.advance(POLL)
    assert handler.calls == [[1]]
    handler = weakref.ref(handler)
    gc.collect()
    assert handler() is None


@pytest.mark.parametrize("options", [{}, {"max_size": 2}])
@pytest.mark.parametrize("settings", [{}, {"on_failure": "park"}, {"retries": 1}])
def test_a_poller_whose_handler_failed_is_freed(world, clock, options, settings):
    world.write(1, 2, 3)
    with dynapoll.TablePoller(clock=clock, **settings) as poller:
        handler = Handler(1).join(poller, **options)
        world.start(poller)
    assert handler.errors
    poller, handler = weakref.ref(poller), weakref.ref(handler)
    eventually(lambda: gc.collect() >= 0 and poller() is handler() is None)


@pytest.mark.parametrize(
    ("option", "values", "error"),
    [
        ("max_size", [0, -1, 1.5, True, "5", None, math.inf], ConfigError),
        ("max_wait", [-1, math.nan, math.inf, True, "soon", None, [], 10**400], ConfigError),
        ("name", ["", " ", 5, b"x", "x" * 256], InputError),
    ],
)
def test_a_value_that_makes_no_sense_is_refused(option, values, error):
    with dynapoll.TablePoller() as poller:
        for value in values:
            with pytest.raises(error, match=f"^{option} must be"):
                poller.subscribe_batch(print, print, **{option: value})
        assert poller.on_event.receivers == poller.on_error.receivers == {}


@every_poller
def test_the_recorder_keeps_batches(world, clock):
    world.write(1, 2, 3)
    recorder = EventRecorder(poller := world.poller(), max_size=2, max_wait=5)
    world.start(poller)
    assert len(recorder.wait_for(count=2)) == 2
    clock.advance(5)
    assert [list(map(number_of, batch)) for batch in recorder.batches] == [[1, 2], [3]]
