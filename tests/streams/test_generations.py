"""Healing a gap with a new backfill, and the call that says when a copy is complete."""

import json
import queue

import pytest
from click.testing import CliRunner

import dynapoll
from dynapoll import ConfigError, StopReason
from dynapoll.cli import main
from dynapoll.testing import EventRecorder
from tests.streams.conftest import LISTED, read
from tests.support.stream import DAY, Simulator
from tests.support.stream_hosts import hook, lock

EXACT = {"actions": "all", "on_gap": "backfill"}


class Copy:
    """The generation of each item's row, by sort key. It refuses the keys in ``bad``."""

    def __init__(self):
        self.rows, self.sweeps, self.errors, self.bad = {}, [], [], set()

    def apply(self, event):
        if event.sort_key in self.bad:
            raise ValueError("bad")
        if event.action == "remove":
            self.rows.pop(event.sort_key, None)
        else:
            self.rows[event.sort_key] = event.generation

    def sweep(self, generation):
        if "sweep" in self.bad:
            raise KeyError("sweep")
        self.sweeps.append(generation)
        self.rows = {key: marked for key, marked in self.rows.items() if marked >= generation}

    def by_callbacks(self, **settings):
        with dynapoll.TablePoller(**EXACT | settings) as poller:
            poller.subscribe(self.apply, self.errors.append, on_backfilled=self.sweep)
            poller.start_polling(checkpoint="place", backfill=True)
            return poller.finish(20)

    def by_workers(self):
        return self.by_callbacks(workers=4)

    def by_loop(self):
        for event in dynapoll.follow_table(
            20, lambda: True, None, "place", True, on_backfilled=self.sweep, **EXACT
        ):
            self.apply(event)


@pytest.fixture
def simulator(monkeypatch):
    """Its time stands still until a test moves it, and no scan waits for the next second."""
    monkeypatch.setattr("dynapoll.streams.backfill._LONGEST_PAUSE", 0)
    simulator = hook(Simulator(lambda: 1_800_000_000.5))
    for key in (1, 2, 3):
        simulator.put({"workflow_id": "wf", "timestamp": key})
    simulator.skew += 60
    return simulator


@pytest.fixture
def copy(simulator):
    return Copy()


@pytest.mark.parametrize("follow", [Copy.by_callbacks, Copy.by_workers, Copy.by_loop])
def test_a_gap_is_healed_and_the_row_of_an_item_deleted_in_it_goes(simulator, copy, write, follow):
    follow(copy)
    write(1, key=4)
    follow(copy)
    first = 1_800_000_060
    assert (copy.rows, copy.sweeps) == (dict.fromkeys([1, 2, 3, 4], first), [first])
    simulator.remove({"workflow_id": "wf", "timestamp": 2}), write(1, key=5)
    simulator.skew += 2 * DAY
    write(1, key=6)
    follow(copy)
    second = first + 2 * DAY
    assert (copy.rows, copy.sweeps) == (dict.fromkeys([1, 3, 4, 5, 6], second), [first, second])
    assert [error.code for error in copy.errors] == ["Gap"] * (follow is not Copy.by_loop)


def test_a_record_about_to_expire_cannot_keep_the_row_of_a_deleted_item(simulator, copy, write):
    """The insert is read just in time, but the deletion expires unread, with no second gap."""
    copy.by_callbacks()
    simulator.skew += DAY
    write(1, key=4)
    simulator.skew += 300
    simulator.remove({"workflow_id": "wf", "timestamp": 4})
    simulator.skew += DAY - 400
    simulator.page_size, apply, actions = 1, copy.apply, []

    def apply_slowly(event):
        apply(event)
        if event.sort_key == 4:
            actions.append(event.action)
            simulator.skew += 600

    copy.apply = apply_slowly
    assert copy.by_callbacks() is StopReason.FINISHED
    assert (actions, [error.code for error in copy.errors]) == (["insert"], ["Gap"])
    assert copy.rows == dict.fromkeys([1, 2, 3], copy.sweeps[1])


@pytest.fixture
def start_retrying(copy, stack, clock, store):
    """Start a backfill with several workers, which try a failing event again every second."""

    def start():
        settings = EXACT | {"workers": 4, "retries": "forever", "max_backoff": 1}
        poller = stack.enter_context(dynapoll.TablePoller(clock=clock, **settings))
        poller.subscribe(copy.apply, copy.errors.append, on_backfilled=copy.sweep)
        poller.start_polling(checkpoint=store, backfill=True)
        clock.advance(10)

    return start


def test_a_gap_begins_no_generation_until_every_event_is_finished(
    simulator, copy, clock, store, start_retrying
):
    """Otherwise a crash would have the unfinished event read again, with the new generation."""
    start_retrying()
    [first], copy.bad = copy.sweeps, {4}
    simulator.put({"workflow_id": "other", "timestamp": 4})
    clock.advance(10)
    simulator.skew += 2 * DAY
    clock.advance(LISTED)
    assert "Gap" in [getattr(error, "code", None) for error in copy.errors]
    assert json.loads(store.load())["state"]["generation"] == first
    copy.bad = set()
    clock.advance(LISTED)
    second = first + 2 * DAY
    assert (copy.rows, copy.sweeps) == (dict.fromkeys([1, 2, 3, 4], second), [first, second])


def test_the_call_waits_for_an_item_that_the_scan_left_to_the_stream(
    simulator, copy, clock, start_retrying
):
    """The scan is over, but a sweep would remove the row that the failing event is to mark."""
    simulator.put({"workflow_id": "other", "timestamp": 4})
    copy.rows, copy.bad, generation = {4: 0}, {4}, 1_800_000_060
    start_retrying()
    assert (copy.rows, copy.sweeps) == (dict.fromkeys([1, 2, 3], generation) | {4: 0}, [])
    copy.bad = set()
    clock.advance(10)
    assert (copy.rows, copy.sweeps) == (dict.fromkeys([1, 2, 3, 4], generation), [generation])


def test_a_generation_is_above_the_last_even_within_one_second(simulator, copy):
    copy.by_callbacks()
    simulator.turn_on()
    copy.by_callbacks()
    assert copy.sweeps == [1_800_000_060, 1_800_000_061]


def test_a_scan_waits_out_its_generations_second_so_a_new_checkpoint_gets_a_higher_one():
    hook(Simulator()).put({"workflow_id": "wf", "timestamp": 1})
    generations = [read(backfill=True)[-1].generation for _ in range(2)]
    assert generations[0] < generations[1]


def test_the_generation_is_0_without_a_backfill_and_none_for_one_workflow(moto_table):
    moto_table.put(1, kind="workflow_complete")
    [of_table], [of_workflow] = read(since="oldest"), dynapoll.follow("wf")
    assert (of_table.generation, of_workflow.generation) == (0, None)
    assert (of_table.partition_key, of_table.sort_key, of_table.keys_only) == ("wf", 1, False)


@pytest.mark.parametrize(
    ("view", "keys_only"),
    [("KEYS_ONLY", [True, True]), ("OLD_IMAGE", [True, True]), ("NEW_IMAGE", [False, True])],
)
def test_an_event_says_if_it_has_only_keys(simulator, write, view, keys_only):
    simulator.turn_on(view)
    write(1, key=9), simulator.remove({"workflow_id": "wf", "timestamp": 9})
    assert [event.keys_only for event in read(since="oldest", actions="all")] == keys_only


def test_a_stream_without_new_images_cannot_heal(simulator):
    simulator.turn_on("KEYS_ONLY")
    with pytest.raises(dynapoll.SourceError, match=r"no new images.*init --stream"):
        read(on_gap="backfill")


def test_a_call_that_raises_stops_the_run_and_is_still_owed(simulator, copy):
    copy.bad = {"sweep"}
    assert copy.by_callbacks(retries=3, on_failure="park") is StopReason.RECEIVER_ERROR
    assert "on_backfilled raised KeyError('sweep')" in str(copy.errors.pop())
    with pytest.raises(KeyError, match="sweep"):
        copy.by_loop()
    copy.bad, scans = set(), simulator.calls["Scan"]
    copy.by_callbacks(), copy.by_callbacks()
    assert (copy.sweeps, copy.errors, simulator.calls["Scan"]) == ([1_800_000_060], [], scans)


def test_a_failing_handler_stops_the_run_by_default(copy):
    copy.bad = {2}
    assert (copy.by_callbacks(), copy.sweeps) == (StopReason.RECEIVER_ERROR, [])


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_parked_event_delays_the_call_and_dropping_it_cancels_the_call(copy, is_dropped):
    copy.bad = {2}
    assert (copy.by_callbacks(on_failure="park"), copy.sweeps) == (StopReason.FINISHED, [])
    if is_dropped:
        parked = CliRunner().invoke(main, ["checkpoint", "parked", "place"]).stdout
        drop = ["checkpoint", "drop", "place", str(json.loads(parked)["id"]), "--yes"]
        assert "cancels the call of on_backfilled" in CliRunner().invoke(main, drop).stderr
    copy.bad = set()
    copy.by_callbacks()
    generation = 1_800_000_060
    assert copy.sweeps == [generation] * (not is_dropped)
    assert copy.rows == dict.fromkeys([1, 3] if is_dropped else [1, 2, 3], generation)


def test_the_call_comes_on_a_table_that_is_never_quiet_with_no_event_in_hand(
    simulator, stack, write
):
    unfinished = queue.Queue()
    simulator.clock = lambda: 1_800_000_000 + simulator.calls["GetRecords"]
    poller = stack.enter_context(dynapoll.TablePoller(workers=4, interval=0.01, **EXACT))

    def write_it_again(event):
        with lock:
            write(event.data.get("number", 0) + 1, key=event.sort_key)

    poller.subscribe(
        write_it_again, on_backfilled=lambda _: unfinished.put(poller.stats.unfinished)
    )
    poller.start_polling(backfill=True)
    assert unfinished.get(timeout=20) == 0


@pytest.mark.parametrize(
    ("settings", "filters", "words"),
    [
        ({"actions": "insert,modify,remove"}, {}, "every action"),
        ({"on_failure": "skip"}, {}, "on_failure='skip'"),
        ({"on_gap": "skip"}, {}, "on_gap='skip'"),
        ({}, {"event_types": "note"}, "event_types"),
        ({}, {"workflow_id": "wf"}, "workflow_id"),
    ],
)
def test_whatever_could_leave_a_live_row_unmarked_is_refused(copy, settings, filters, words):
    with pytest.raises(ConfigError, match=words):
        dynapoll.TablePoller(**EXACT | settings).subscribe(print, on_backfilled=print, **filters)
    if "workflow_id" not in filters:
        config = dynapoll.load_config(**EXACT | settings)
        with pytest.raises(ConfigError, match=words):
            dynapoll.follow_table(on_backfilled=print, config=config, **filters)


def test_a_subscription_after_the_start_is_refused(copy):
    with dynapoll.TablePoller(**EXACT) as poller:
        poller.start_polling(backfill=True)
        with pytest.raises(ConfigError, match="before start_polling"):
            poller.subscribe(print, on_backfilled=print)


def test_other_subscribers_cannot_take_the_backfill_on_without_the_copy(copy):
    with dynapoll.TablePoller(**EXACT) as poller:
        recorder = EventRecorder(poller)
        subscription = poller.subscribe(lambda _: subscription.dispose(), on_backfilled=copy.sweep)
        poller.start_polling(backfill=True)
        assert poller.wait(20) is StopReason.NO_SUBSCRIBERS
    assert (len(recorder.events), copy.sweeps) == (1, [])


def test_muting_cannot_skip_an_item(copy):
    with dynapoll.TablePoller(**EXACT) as poller, poller.on_event.muted():
        poller.subscribe(copy.apply, on_backfilled=copy.sweep)
        poller.start_polling(backfill=True)
        assert (poller.finish(20), copy.sweeps) == (StopReason.RECEIVER_ERROR, [])


def take_one_item(**options):
    with dynapoll.follow_table(20, None, None, "place", True, **options) as events:
        next(events), next(events)


def test_a_backfill_that_began_without_the_call_starts_again_with_it(copy):
    take_one_item()
    copy.by_callbacks()
    assert (copy.rows, copy.sweeps) == (dict.fromkeys([1, 2, 3], 1_800_000_061), [1_800_000_061])


def test_a_run_without_the_call_takes_it_out_of_the_backfill(copy, caplog):
    take_one_item(on_backfilled=copy.sweep, **EXACT)
    read(checkpoint="place")
    assert "This run has no on_backfilled" in caplog.text
    copy.by_callbacks()
    assert copy.sweeps == []
