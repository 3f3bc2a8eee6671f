"""Events that are set aside, so that the rest of a table can go on."""

import gc
from decimal import Decimal
from pathlib import Path

import pytest

import dynapoll
from dynapoll import CheckpointError, DynamoDbEvent, StopReason
from dynapoll.checkpoints import journal
from tests.streams.conftest import LISTED, numbers, read
from tests.support.servers import eventually


class Handler:
    """It raises for the numbers in ``bad``, after spoiling the event."""

    def __init__(self, *bad):
        self.bad, self.calls, self.handled, self.errors = set(bad), [], [], []

    def __call__(self, event):
        self.calls.append(number := event.data["number"])
        if number in self.bad:
            event.data.clear()
            raise ValueError("bad")
        self.handled.append(event)


@pytest.fixture(params=[1, 4], ids=["one worker", "four workers"])
def start(request, simulator, stack, clock):
    def start(handler, event_types=None, checkpoint="place", backfill=False, **settings):
        settings = {"on_failure": "park", "workers": request.param} | settings
        poller = stack.enter_context(dynapoll.TablePoller(clock=clock, **settings))
        poller.subscribe(handler, handler.errors.append, event_types=event_types)
        poller.start_polling(None, checkpoint, backfill)
        clock.advance(0)
        return poller

    return start


def test_an_items_later_events_are_parked_untried_and_other_items_go_on(start, write, caplog):
    write(1, 2, 3), write(4, key=2)
    poller = start(handler := Handler(2))
    assert (handler.calls, poller.stats.parked) == ([1, 2, 4], 2)
    [error] = handler.errors
    assert f"'wf:1' (record_id {error.event.record_id}). It is parked." in str(error)
    assert poller.finish(10) is StopReason.FINISHED
    assert "with 2 events parked" in caplog.text


@pytest.mark.parametrize("are_parked", [False, True])
def test_events_that_are_unfinished_at_a_stop_are_freed(simulator, write, clock, are_parked):
    def run(handle, **settings):
        with dynapoll.TablePoller(clock=clock, **settings) as poller:
            poller.subscribe(lambda event: handle(poller), lambda error: None)
            poller.start_polling("oldest", "place")
            clock.advance(0)
            return poller.stats

    def are_freed():
        gc.collect()
        events = [each for each in gc.get_objects() if issubclass(type(each), DynamoDbEvent)]
        return not any(event.data.get("number") == 987_654 for event in events)

    write(1, 987_654)
    if are_parked:
        assert run(lambda poller: 1 / 0, on_failure="park").parked == 2
    assert run(lambda poller: poller.stop_polling()).events == 1
    eventually(are_freed)


def test_deploying_a_fix_delivers_them_first_and_in_order(start, write):
    write(1), write(2, key=2), write(3)
    start(Handler(1, 2)).stop_polling()
    write(4)
    poller = start(fixed := Handler(), on_failure="stop")
    assert (fixed.calls, poller.stats.parked) == ([1, 2, 3, 4], 0)
    poller.stop_polling()
    assert read(checkpoint="place") == []


@pytest.mark.parametrize("on_failure", ["park", "skip", "stop"])
def test_an_items_retry_is_one_try_and_ends_at_its_first_failure(start, write, clock, on_failure):
    write(1, 2, 3)
    start(Handler(1)).stop_polling()
    write(4)
    poller = start(handler := Handler(2), on_failure=on_failure, retries=3)
    clock.advance(10)
    assert (handler.calls, poller.stats.parked, poller.is_polling()) == ([1, 2], 3, True)
    handler.bad.clear()
    poller.retry_parked()
    clock.advance(0)
    assert (handler.calls[2:], poller.stats.parked) == ([2, 3, 4], 0)


@pytest.mark.parametrize("backfill", [False, True])
def test_a_retried_event_is_equal_to_the_original(simulator, start, write, backfill):
    odd = {"raw": b"\xff", "text": "\0日", "digits": Decimal("0.10000000000000000001"), "no": None}
    item = {"workflow_id": "wf", "timestamp": 1, "event_type": "tool_call", "sets": [{1, 2}, {"a"}]}
    simulator.put(item | {"number": 1}), simulator.put(item | odd | {"number": 2})
    simulator.skew += 60 * backfill
    originals = read(backfill=backfill)
    start(Handler(1, 2), backfill=backfill).stop_polling()
    start(fixed := Handler())
    assert fixed.handled == originals != []
    assert {type(event) for event in fixed.handled} == {dynapoll.ToolCallEvent}


def test_a_retry_goes_only_to_the_receiver_that_failed(start, write, clock):
    poller = start(handler := Handler(1))
    poller.subscribe((other := []).append)
    write(1)
    clock.advance(1)
    handler.bad.clear()
    poller.retry_parked()
    clock.advance(0)
    assert (handler.calls, len(other), poller.stats.parked) == ([1, 1], 1, 0)


def test_it_stays_parked_until_a_callback_or_a_loop_has_had_it(start, write):
    write(1)
    start(Handler(1)).stop_polling()
    poller = start(Handler(), event_types="another")
    assert (poller.stop_polling(), poller.stats.parked) == (True, 1)
    assert read(checkpoint="place", event_types="another") == []
    write(2, key=2)
    with dynapoll.follow_table(10, checkpoint="place") as events:
        next(events)
    assert [numbers(read(checkpoint="place")) for _ in range(2)] == [[1, 2], []]


def test_a_poller_that_is_started_again_keeps_its_parked_events(start, write, clock):
    write(1)
    poller = start(handler := Handler(1))
    poller.stop_polling()
    handler.bad.clear()
    poller.start_polling(checkpoint="another")
    clock.advance(0)
    assert numbers(handler.handled) == [1]


@pytest.mark.parametrize(
    ("count", "text", "room", "why"),
    [(1001, "", 1000, "1,000 events"), (7, "x" * 390_000, 5, "4 MB")],
    ids=["events", "bytes"],
)
def test_an_event_that_does_not_fit_stops_the_run_before_it(
    simulator, start, count, text, room, why
):
    for number in range(count):
        simulator.put({"workflow_id": "wf", "timestamp": 1, "number": number, "text": text})
    poller = start(Handler(0))
    assert (poller.wait(20), poller.stats.parked) == (StopReason.RECEIVER_ERROR, room)
    assert (why in str(poller.error), poller.error.event.data["number"]) == (True, room)
    assert numbers(read(checkpoint="place")) == list(range(count))


def test_parking_one_more_event_saves_only_that(start, write, clock):
    poller = start(Handler(2))
    write(2)
    clock.advance(2)
    size = Path("place").stat().st_size
    write(3)
    clock.advance(2)
    assert poller.stats.parked == 2
    assert Path("place").read_text()[size:].count('"record_id"') == 1


def test_a_damaged_parked_event_is_refused_and_left(start, write):
    write(1)
    start(Handler(1)).stop_polling()
    Path("place").write_text(text := Path("place").read_text().replace('"record_id"', '"id"'))
    with pytest.raises(CheckpointError, match="damaged"):
        read(checkpoint="place")
    assert Path("place").read_text() == text


def test_an_unwanted_event_that_was_parked_behind_another_does_not_block_its_item(simulator, start):
    for number, kind in enumerate(["paid", "viewed", "paid"]):
        simulator.put({"workflow_id": "wf", "timestamp": 1, "number": number, "event_type": kind})
    start(Handler(0), event_types="paid").stop_polling()
    poller = start(fixed := Handler(), event_types="paid")
    assert (fixed.calls, poller.stats.parked) == ([0, 2], 0)


def test_a_checkpoint_of_another_regions_table_keeps_its_parked_events(start, write):
    write(1)
    start(Handler(1)).stop_polling()
    Path("place").write_text(Path("place").read_text().replace("us-east-1", "eu-west-1"))
    poller = start(handler := Handler())
    assert (poller.wait(5), handler.calls, poller.stats.parked) == (StopReason.SOURCE_ERROR, [], 1)


def test_parked_events_outlast_the_stream_that_they_came_from(simulator, start, write, clock):
    write(1)
    poller = start(Handler(1), on_gap="skip", interval=5)
    simulator.turn_on()
    answer = simulator.answer

    def copy_the_checkpoint(operation, body):
        if simulator.stream.arn.encode() in body and not Path("after a crash").exists():
            Path("after a crash").write_text(Path("place").read_text())
        return answer(operation, body)

    simulator.answer = copy_the_checkpoint
    clock.advance(LISTED)
    poller.stop_polling()
    assert numbers(read(checkpoint="after a crash")) == [1]


def test_a_file_that_is_deleted_during_a_run_is_written_again_with_them(start, write, clock):
    write(1)
    poller = start(handler := Handler(1))
    clock.advance(1)
    Path("place").unlink()
    handler.bad = {2}
    poller.retry_parked()
    clock.advance(1)
    write(2)
    clock.advance(2)
    assert len(journal.parse(Path("place").read_text()).state["parked"]) == 1


def test_an_event_that_is_parked_behind_another_is_saved_at_once(start, write, clock):
    write(1)
    start(Handler(1))
    clock.advance(1)
    write(2)
    clock.advance(2)
    Path("after a crash").write_text(Path("place").read_text())
    assert Path("after a crash").read_text().count('"record_id"') == 2
