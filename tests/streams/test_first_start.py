"""A first run that ends before DynamoDB has answered still fixes what "now" means."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
from click.testing import CliRunner
from freezegun import freeze_time

import dynapoll
from dynapoll.cli import main
from tests.streams.conftest import codes, numbers, read
from tests.support.stream import DAY


def saved_state(text):
    return json.loads(text)["state"]


@pytest.fixture
def stop_in_an_outage(simulator, start, clock):
    """Runs and stops a poller that gets no answer. It seems to have been ``ago`` seconds ago."""

    def stop(ago, **settings):
        simulator.failures["DescribeTable"] = ["InternalServerError"]
        then = datetime.fromtimestamp(datetime.now(UTC).timestamp() - ago, UTC)
        with freeze_time(then, ignore=["threading"]):
            poller, recorder = start(**settings)
        assert (codes(recorder), poller.stop_polling(10)) == (["InternalServerError"], True)
        return poller

    simulator.skew += 100  # So that the stream is older than the first run.
    return stop


def test_the_next_run_delivers_what_was_written_since_the_first(
    simulator, write, stop_in_an_outage, start
):
    write(1)
    simulator.skew += 60
    stop_in_an_outage(ago=600)
    write(2)
    simulator.skew += 300
    stop_in_an_outage(ago=300)
    write(3)
    simulator.skew += 300
    assert numbers(start()[1].events) == [2, 3]


def test_the_start_is_saved_at_once_so_a_crash_keeps_it(simulator, start, store):
    simulator.failures["DescribeTable"] = ["InternalServerError"]
    start()
    assert list(saved_state(store.load())) == ["began"]
    Path("position").write_text(store.load())
    shown = CliRunner().invoke(main, ["checkpoint", "show", "position"])
    assert (shown.exit_code, "none saved yet" in shown.output) == (0, True)


def test_a_start_by_a_clock_that_was_fast_skips_nothing(write, stop_in_an_outage, start):
    stop_in_an_outage(ago=-600)
    write(1)
    assert numbers(start()[1].events) == [1]


def test_it_is_as_far_behind_as_the_first_run_would_be(simulator, stop_in_an_outage, start):
    stop_in_an_outage(ago=600)
    simulator.failures["DescribeTable"] = ["InternalServerError"]
    assert 600 <= start()[0].stats.behind < 660


def test_after_a_day_there_is_a_gap(simulator, stop_in_an_outage, start):
    stop_in_an_outage(ago=2 * DAY)
    simulator.skew += 2 * DAY
    assert codes(start()[1]) == ["Gap"]


def test_a_stream_that_was_replaced_meanwhile_is_a_gap(simulator, stop_in_an_outage, start):
    simulator.created_at = simulator.now() - 100
    stop_in_an_outage(ago=600)
    simulator.skew += 300
    simulator.turn_on()
    simulator.skew += 300
    assert codes(start()[1]) == ["Gap"]


def test_once_told_that_there_is_no_stream_a_later_run_starts_afresh(
    simulator, write, stop_in_an_outage, start, store
):
    simulator.created_at = simulator.now() - 100
    simulator.turn_off()
    stop_in_an_outage(ago=600)
    with pytest.raises(dynapoll.SourceError, match="has no stream"):
        read(checkpoint=store)
    simulator.skew += 300
    simulator.turn_on()
    simulator.skew += 300
    write(1)
    recorder = start()[1]
    assert (numbers(recorder.events), recorder.errors) == ([1], [])


def test_a_poller_that_starts_again_on_a_new_checkpoint_saves_its_first_start(
    simulator, stop_in_an_outage, store, clock
):
    poller = stop_in_an_outage(ago=600)
    simulator.failures["DescribeTable"] = ["InternalServerError"]
    poller.start_polling(checkpoint="other")
    clock.advance(0)
    assert saved_state(Path("other").read_text()) == saved_state(store.load())


def test_a_poller_that_has_a_position_keeps_its_parked_events(
    write, stop_in_an_outage, store, stack, clock
):
    stop_in_an_outage(ago=0)
    poller = stack.enter_context(dynapoll.TablePoller(clock=clock, on_failure="park"))
    poller.subscribe(lambda event: 1 / 0, id)
    write(1)
    for checkpoint in "other", store:
        poller.start_polling(checkpoint=checkpoint)
        clock.advance(0)
        assert (poller.stats.parked, poller.stop_polling(10)) == (1, True)


def test_a_start_that_is_given_later_is_obeyed(simulator, write, stop_in_an_outage, start):
    stop_in_an_outage(ago=600)
    write(1)
    simulator.skew += 600
    write(2)
    assert numbers(start(since="1min")[1].events) == [2]


def test_a_mistyped_table_can_be_corrected_on_the_same_checkpoint(write, store):
    with pytest.raises(dynapoll.SourceError, match="There is no table"):
        read(table_name="ordrs", checkpoint=store)
    assert store.saves
    write(1)
    assert numbers(read(checkpoint=store)) == [1]


@pytest.mark.parametrize("began", ['"soon"', "-1", "1e300"])
def test_a_damaged_start_is_refused(stop_in_an_outage, store, began):
    stop_in_an_outage(ago=0)
    store.save(f'{store.load().partition("began")[0]}began":{began}}}}}')
    with pytest.raises(dynapoll.CheckpointError, match=r"is damaged: .*Expected"):
        read(checkpoint=store)
