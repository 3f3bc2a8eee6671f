"""One subscription's failure, or a stop, makes no other repeat its work."""

import itertools

import pytest

from dynapoll import StopReason
from dynapoll.errors import ParkingError
from tests.run.conftest import LONG, POLL, Handler, every_poller

either_kind = pytest.mark.parametrize("kind", [{}, {"max_size": 9}], ids=["plain", "batch"])


@every_poller
@either_kind
@pytest.mark.parametrize("is_restarted", [False, True])
def test_what_was_taken_before_a_failure_stopped_the_run_is_not_repeated(world, kind, is_restarted):
    world.write(1, 2, 3)
    mailer = Handler().join(poller := world.poller(), "mailer")
    index = Handler(2).join(poller, "index", **kind)
    for _ in range(2):
        world.start(poller)
        assert poller.wait(5) is StopReason.RECEIVER_ERROR
        if is_restarted:
            mailer.join(poller := world.poller(), "mailer"), index.join(poller, "index", **kind)
    index.bad.clear(), world.start(poller)
    assert (poller.finish(5), mailer.got, index.got) == (StopReason.FINISHED, [1, 2, 3], [1, 2, 3])


@every_poller
@pytest.mark.parametrize("checkpoint", ["place", None])
def test_in_one_process_a_subscription_needs_no_name(world, checkpoint):
    world.write(1, 2)
    plain, batches = Handler().join(poller := world.poller()), Handler().join(poller, max_wait=LONG)
    for _ in range(2):
        world.start(poller, checkpoint, **({"since": "oldest"} if not world.arguments else {}))
        assert (poller.stop_polling(), plain.got, batches.got) == (True, [1, 2], [])
    world.start(poller, checkpoint)
    assert (poller.finish(5), plain.got, batches.got) == (StopReason.FINISHED, [1, 2], [1, 2])


@every_poller
def test_after_a_restart_only_a_name_of_its_own_saves_a_repeat(world):
    def function(event):
        by_function(event)

    world.write(1, 2)
    named, by_function, by_lambda, twin, other_twin = (Handler() for _ in range(5))
    for _ in range(2):
        Handler().join(poller := world.poller(), max_wait=LONG)
        named.join(poller, "named"), twin.join(poller, "twin"), other_twin.join(poller, "twin")
        poller.subscribe(function), poller.subscribe(lambda event: by_lambda(event))
        world.start(poller), poller.stop_polling()
    assert named.got == by_function.got == [1, 2]
    assert by_lambda.got == twin.got == other_twin.got == [1, 2, 1, 2]


@either_kind
def test_a_shared_name_is_not_recorded_for_whichever_has_it_later(world, kind):
    world.write(1)
    Handler().join(poller := world.poller(), "twin"), Handler(1).join(poller, "twin", **kind)
    world.start(poller)
    assert poller.wait(5) is StopReason.RECEIVER_ERROR
    fixed = Handler().join(poller := world.poller(), "twin", **kind)
    world.start(poller)
    assert fixed.got == [1]


@either_kind
def test_an_event_that_was_only_unwanted_comes_once_the_filter_is_gone(world, kind):
    world.write(1)
    Handler().join(poller := world.poller(), max_wait=LONG)
    mailer = Handler().join(poller, "mailer", event_types="other", **kind)
    world.start(poller), poller.stop_polling()
    assert mailer.got == []
    mailer.join(poller := world.poller(), "mailer", **kind), world.start(poller)
    assert mailer.got == [1]


def test_a_call_counts_though_its_subscription_ends_during_it_but_no_call_does_not(world):
    def leave(event):
        first(event)
        subscription.dispose(), second.subscription.dispose()

    world.write(1, 2)
    first, second = Handler(), Handler()
    Handler().join(poller := world.poller(), max_wait=LONG)
    subscription = poller.subscribe(leave, name="first")
    second.join(poller, "second"), world.start(poller), poller.stop_polling()
    first.join(poller := world.poller(), "first"), second.join(poller, "second")
    world.start(poller)
    assert (first.got, second.got) == ([1, 2], [1, 2])


def test_the_record_outlasts_an_outage_that_holds_up_reading(world, clock, monkeypatch):
    world.write(1, 2, 3, 4)
    mailer = Handler().join(poller := world.poller(), "mailer")
    Handler().join(poller, max_wait=LONG), world.start(poller), poller.stop_polling()
    monkeypatch.setattr("dynapoll.run.ledger.MOST_EVENTS", 2)
    world.server.page_size = 2
    mailer.join(poller := world.poller(retries="forever", max_backoff=300), "mailer")
    index = Handler(1).join(poller, max_size=9)
    world.start(poller), clock.advance(3600), index.bad.clear(), clock.advance(400)
    assert (index.got, mailer.got) == ([1, 2, 3, 4], [1, 2, 3, 4])


@either_kind
@pytest.mark.parametrize("healthy", [{}, {"max_size": 9}])
@pytest.mark.parametrize("workers", [1, 3])
def test_later_writes_wait_only_for_the_one_that_failed(world, clock, kind, healthy, workers):
    def start():
        poller = world.poller(on_failure="park", workers=workers)
        index.join(poller, "index", **kind), mailer.join(poller, "mailer", **healthy)
        nameless.join(poller, **healthy), world.start(poller)
        return poller

    index, mailer, nameless = Handler(1), Handler(), Handler()
    world.write(1, 2, item=1)
    poller = start()
    world.write(3, item=1), world.write(4), clock.advance(3 * POLL)
    assert (index.got, poller.stats.parked) == ([4], 3)
    assert mailer.got == nameless.got == [1, 2, 3, 4]
    poller.stop_polling()
    poller = start()
    world.write(5, item=1), clock.advance(3 * POLL)
    assert (index.got, nameless.got[4:]) == ([4], [1, 2, 3, 5])
    index.bad.clear(), poller.retry_parked(), clock.advance(0)
    assert (index.got, poller.stats.parked) == ([4, 1, 2, 3, 5], 0)
    assert (mailer.got, nameless.got[4:]) == ([1, 2, 3, 4, 5], [1, 2, 3, 5])


@either_kind
def test_a_newcomer_gets_an_items_parked_series_before_its_next_write(world, clock, kind):
    world.write(1, 2, item=1)
    Handler(1).join(poller := world.poller(on_failure="park")), world.start(poller)
    newcomer = Handler().join(poller, **kind)
    world.write(3, item=1), clock.advance(POLL)
    assert newcomer.got == [1, 2, 3]


@either_kind
def test_parked_events_are_tried_after_a_minute_then_at_doubling_waits(world, clock, kind):
    world.write(1)
    poller, times = world.poller(on_failure="park", interval=600, max_backoff=600), []
    index = Handler(1).join(poller, **kind)
    poller.on_error.connect(lambda _, error: times.append(clock.now()), weak=False)
    world.start(poller), clock.advance(11_000)
    waits = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert waits == [60, 120, 240, 480, 960, 1920, 3600, 3600]
    index.bad.clear(), clock.advance(3600)
    assert (index.got, poller.stats.parked) == ([1], 0)


@either_kind
def test_when_parking_is_full_the_error_names_the_event_that_failed(world, kind):
    world.write(*range(1, 1102), item=77)
    mailer = Handler().join(poller := world.poller(on_failure="park"), "mailer")
    index = Handler(1).join(poller, "index", **kind)
    world.start(poller), world.clock.advance(POLL)
    assert (poller.wait(5), type(poller.error)) == (StopReason.RECEIVER_ERROR, ParkingError)
    culprit = index.errors[-2].event.record_id
    assert f"{culprit}), which failed with ValueError('bad'): it has 999 later" in str(poller.error)
    mailer.join(poller := world.poller(on_failure="park"), "mailer")
    index.bad.clear(), index.join(poller, "index", **kind), world.start(poller)
    assert poller.finish(5) is StopReason.FINISHED
    assert mailer.got == index.got == [*range(1, 1102)]
