import errno
import json
import os
from pathlib import Path

import pytest

from dynapoll import CheckpointError, InputError, StopReason, follow
from dynapoll.testing import EventRecorder
from tests.support.memory import Gate, MemoryStore, stamps

FILE = Path("position.json")


def read_all(workflow="wf", checkpoint=FILE, **options):
    return stamps(follow(workflow, 10, until=lambda: True, checkpoint=checkpoint, **options))


def test_a_new_poller_repeats_nothing_and_finds_what_came_late(memory, make_service):
    memory.put(10, 20, 30)
    first = make_service()
    first.subscribe(lambda event: event.timestamp == 20 and first.stop_polling())
    first.start_polling("wf", checkpoint=FILE)
    first.wait(5)
    memory.put(5)
    recorder = EventRecorder(second := make_service())
    second.start_polling("wf", since=25, checkpoint=str(FILE))
    assert [(e.timestamp, e.late) for e in recorder.wait_for(count=2)] == [(5, True), (30, False)]


def test_it_is_saved_after_each_page_and_not_while_idle(memory, service, clock):
    memory.put(1, 2, 3)
    memory.page_size = 1
    store = MemoryStore()
    EventRecorder(service)
    service.start_polling("wf", checkpoint=store)
    clock.advance(30)
    assert len(store.saves) == 3


def test_a_held_terminal_event_survives_a_restart_and_its_own_expiry(memory, make_service, clock):
    memory.put(9, kind="workflow_error")
    EventRecorder(service := make_service(clock=clock, linger=60))
    service.start_polling("wf", checkpoint=FILE)
    clock.advance(1)
    service.stop_polling()
    memory.items.clear()
    memory.put(4)
    events = follow("wf", 10, checkpoint=FILE)
    assert (stamps(events), events.reason) == ([4, 9], StopReason.FAILED)
    events = follow("wf", 10, checkpoint=FILE)
    assert (stamps(events), events.reason) == ([], StopReason.FAILED)


def test_version_1_opens(memory):
    memory.put(1, 2, 3, 4, 5)
    FILE.write_text(
        '{"format":"dynapoll-checkpoint","version":1,"of":{"workflow":"wf",'
        '"table":"workflow-events","sort key":"timestamp","sort key prefix":null},'
        '"state":{"kind":"number","floor":1,"seen":[3,"3.5",9],"unsettled":[3,9],"held":[{"item":'
        '{"timestamp":{"N":"9"},"event_type":{"S":"workflow_complete"}},"late":false}],'
        '"outcome":null}}',
        encoding="utf-8-sig",
    )
    assert read_all() == [2, 4, 5, 9]


def state_with(**fields):
    return lambda document: json.dumps(document | {"state": document["state"] | fields})


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda document: "", "damaged"),
        (lambda document: json.dumps(document)[:-9], "damaged"),
        (lambda document: '{"name": "a package"}', "damaged"),
        (lambda document: json.dumps(document | {"format": "another"}), "isn't in the .* format"),
        (lambda document: json.dumps(document | {"version": 99}), "newer dynapoll"),
        (lambda document: json.dumps(document | {"state": None}), "damaged"),
        (state_with(seen=[2, 1]), "damaged"),
        (state_with(seen=[1, None]), "damaged"),
        (state_with(held=[{"item": {"timestamp": {"S": "text"}}, "late": False}]), "damaged"),
        (state_with(outcome="maybe"), "damaged"),
    ],
)
def test_a_bad_file_is_named_and_left_as_it_is(memory, service, spoil, why):
    memory.put(1, 2)
    read_all()
    FILE.write_text(text := spoil(json.loads(FILE.read_text())))
    with pytest.raises(CheckpointError, match=f"position.json .*{why}"):
        service.start_polling("wf", checkpoint=FILE)
    assert (FILE.read_text(), service.is_polling()) == (text, False)


def test_another_workflows_or_tables_is_refused(memory):
    memory.put(1)
    read_all()
    with pytest.raises(CheckpointError, match="another workflow: 'wf', not 'other'"):
        read_all("other")
    with pytest.raises(CheckpointError, match="another table"):
        read_all(table_name="other")
    assert read_all() == []


def test_one_in_use_is_refused_until_its_run_ends(memory, service):
    service.start_polling("wf", checkpoint=FILE)
    with pytest.raises(CheckpointError, match=r"position\.json is in use"):
        read_all()
    service.stop_polling()
    assert read_all() == []


def test_a_restart_during_a_callback_waits_for_the_file(memory, service):
    memory.put(1, 2)
    gate, recorder = Gate(), EventRecorder(service)
    service.subscribe(gate.block)
    service.start_polling("wf", checkpoint=FILE)
    gate.wait_until_reached()
    service.start_polling("other")
    service.start_polling("wf", checkpoint=FILE)
    gate.open()
    assert service.finish(5) is StopReason.FINISHED
    assert stamps(recorder.events) == [1, 2]


def test_a_full_disk_stops_the_run_and_keeps_the_last_good_one(memory, service, monkeypatch):
    memory.put(1)
    read_all()
    memory.put(2)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    recorder = EventRecorder(service)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        service.start_polling("wf", checkpoint=FILE)
        assert service.wait(5) is StopReason.SOURCE_ERROR
    assert recorder.errors == [service.error]
    assert "position.json: [Errno 28] No space" in str(service.error)
    assert sorted(os.listdir()) == ["position.json", "position.json.lock"]
    assert read_all() == [2]


def test_a_target_that_cannot_work_is_refused_at_the_start(memory):
    with pytest.raises(CheckpointError, match="No such file"):
        read_all(checkpoint="no-folder/position.json")
    with pytest.raises(InputError, match="load"):
        read_all(checkpoint=42)


def test_a_terminal_event_that_was_changed_in_hand_comes_again_whole(memory):
    memory.put(1, kind="workflow_complete")
    for event in follow("wf", checkpoint=FILE):
        event.data.clear()
        break
    assert read_all() == [1]


def test_a_save_that_fails_on_leaving_a_loop_is_raised(memory):
    memory.put(1, 2)
    store = MemoryStore()
    store.save = lambda text: 1 / 0
    with (
        pytest.raises(CheckpointError, match="Can't save"),
        follow("wf", checkpoint=store) as events,
    ):
        any(event.timestamp == 2 for event in events)


def test_a_since_that_no_key_has_confirmed_is_not_saved(memory):
    assert read_all(since="of the wrong kind") == []
    memory.put(1, 2)
    assert read_all(since=1) == [2]
