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


@pytest.fixture
def stop_in_an_outage(simulator, start, clock):
    """Runs and stops a poller that gets no answer. It seems to have been ``ago`` seconds ago."""

    def stop(ago, **settings):
        simulator.failures["DescribeTable"] = ["InternalServerError"]
        then = datetime.fromtimestamp(datetime.now(UTC).timestamp() - ago, UTC)
        with freeze_time(then, ignore=["threading"]):
            poller, recorder = start(**settings)
        assert (codes(recorder), poller.stop_polling(10)) == (["InternalServerError"], True)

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


def test_the_start_is_saved_at_once_so_a_crash_keeps_it(simulator, stack, clock):
    simulator.failures["DescribeTable"] = ["InternalServerError"]
    poller = stack.enter_context(dynapoll.TablePoller(clock=clock))
    poller.subscribe(id, id)
    poller.start_polling(checkpoint="position")
    clock.advance(0)
    assert list(json.loads(Path("position").read_text())["state"]) == ["began"]
    shown = CliRunner().invoke(main, ["checkpoint", "show", "position"])
    assert (shown.exit_code, "none saved yet" in shown.output) == (0, True)


def test_it_is_as_far_behind_as_the_first_run_would_be(simulator, stop_in_an_outage, start):
    stop_in_an_outage(ago=600)
    simulator.failures["DescribeTable"] = ["InternalServerError"]
    assert 600 <= start()[0].stats.behind < 660


def test_after_a_day_there_is_a_gap(simulator, stop_in_an_outage, start):
    stop_in_an_outage(ago=2 * DAY)
    simulator.skew += 2 * DAY
    assert codes(start()[1]) == ["Gap"]


def test_a_stream_that_was_turned_on_meanwhile_is_read_from_its_start(
    simulator, write, stop_in_an_outage, start
):
    stop_in_an_outage(ago=2 * DAY)
    simulator.created_at = simulator.now()
    simulator.skew += 2 * DAY - 60
    simulator.turn_on()
    write(1)
    simulator.skew += 60
    recorder = start()[1]
    assert (numbers(recorder.events), recorder.errors) == ([1], [])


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


@pytest.mark.parametrize("began", ['"soon"', "-1", "1e300", "null"])
def test_a_damaged_start_is_refused(stop_in_an_outage, store, began):
    stop_in_an_outage(ago=0)
    store.save(f'{store.load().partition("began")[0]}began":{began}}}}}')
    with pytest.raises(dynapoll.CheckpointError, match=r"is damaged: .*Expected"):
        read(checkpoint=store)
