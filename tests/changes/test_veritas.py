"""The veritas dialect, against a model of that server."""

import json
from pathlib import Path

import pytest

from dynapoll.testing import EventRecorder
from tests.support.veritas import Veritas

CREATED, UPDATED, COMPLETED = "task.created", "task.updated", "task.completed"
ARCHIVED, RESTORED, DELETED = "task.archived", "task.restored", "task.deleted"
ASSIGNED, COMMENTED = "agent.assigned", "comment.added"


@pytest.fixture
def veritas(serve):
    veritas = Veritas()
    veritas.url = serve(veritas.answer).url
    return veritas


class Watcher:
    def __init__(self, poller, clock):
        self.poller, self._clock = poller, clock
        self._recorder, self._heard = EventRecorder(poller), 0

    def poll(self):
        """The changes not yet returned, after two polls: the second overlaps the first."""
        self._clock.advance(1)
        self._clock.advance(1)
        assert self._recorder.errors == []
        changes = self._recorder.events[self._heard :]
        self._heard += len(changes)
        return changes

    def hear(self):
        return [("hidden" if c.hidden else c.type, c.task_id) for c in self.poll()]


@pytest.fixture
def watch(veritas, make_poller, clock):
    def watch(since=None, checkpoint=None, **options):
        poller = make_poller(veritas.url, dialect="veritas", interval=1, max_interval=1, **options)
        watcher = Watcher(poller, clock)
        poller.start_polling(since, checkpoint)
        clock.advance(0)
        return watcher

    return watch


@pytest.fixture
def watcher(veritas, watch):
    """One that has been told of a board with the task "t"."""
    veritas.create("t", agent="TARS", sprint="s1", title="Old")
    watcher = watch()
    assert watcher.hear() == [(CREATED, "t")]
    return watcher


def on_t(*types):
    return [(kind, "t") for kind in types]


DONE = {"status": "done", "completedBy": "bot"}
STORIES = {
    "a comment": (lambda v: v.comment("t"), [(COMMENTED, {"author": "TARS", "text": "Hi"})]),
    "a status edit": (lambda v: v.move("t", "doing"), [(UPDATED, {"status": "doing"})]),
    "an agent's run": (
        lambda v: v.finish_by_agent("t"),
        [(COMPLETED, DONE), ("agent_completed", {})],
    ),
    "GitHub closes it": (lambda v: v.write("t", status="done"), [(COMPLETED, {"status": "done"})]),
    "an edit with an agent": (lambda v: v.edit("t", title="New"), [(UPDATED, {"title": "New"})]),
    "another agent": (
        lambda v: v.edit("t", agent="CASE"),
        [(ASSIGNED, {"agent": "CASE", "assignedBy": "bot"})],
    ),
    "no agent": (lambda v: v.edit("t", agent=None), [(UPDATED, {"agent": None})]),
    "a bulk update": (lambda v: v.move("t", "done", logged_from="done"), [(COMPLETED, DONE)]),
    "a delegated approval": (lambda v: v.move("t", "done", records=2), [(COMPLETED, DONE)]),
    "its file is read again": (lambda v: v.write("t", reviewComments=[], createdBy="x"), []),
    "a backlog item": (lambda v: v.log("task_created", "idea", location="backlog"), []),
    "one deleted": (lambda v: v.log("task_deleted", "idea", location="backlog"), []),
}


@pytest.mark.parametrize("story", STORIES)
def test_what_happens_is_told_once_as_what_it_is(veritas, watcher, story):
    happen, expected = STORIES[story]
    happen(veritas)
    assert [(change.type, change.data) for change in watcher.poll()] == expected
    assert (watcher.poller.tasks, veritas.whole_reads) == (veritas.board, 1)


def test_an_edited_comment_is_an_update(veritas, watcher):
    veritas.comment("t")
    watcher.poll()
    veritas.write("t", comments=[{"text": "Bye"}])
    assert [change.data for change in watcher.poll()] == [{"comments": [{"text": "Bye"}]}]


@pytest.mark.parametrize("create", [Veritas.create, Veritas.write, Veritas.promote])
def test_a_task_is_created_by_hand_by_github_or_from_the_backlog(veritas, watcher, create):
    create(veritas, "new")
    (change,) = watcher.poll()
    assert (change.type, change.data, change.task) == (CREATED, *[veritas.board["new"]] * 2)


@pytest.mark.parametrize("poll_between", [True, False])
def test_a_task_that_comes_and_goes_between_polls_is_told_too(veritas, watch, poll_between):
    watcher, heard = watch(), []
    story = [
        (CREATED, lambda: veritas.create("t")),
        (UPDATED, lambda: veritas.move("t", "doing")),
        (COMMENTED, lambda: veritas.comment("t")),
        (COMPLETED, lambda: veritas.move("t", "done", records=2)),
        (ARCHIVED, lambda: veritas.remove("t")),
        (RESTORED, lambda: veritas.restore("t")),
        (DELETED, lambda: veritas.remove("t", "task_deleted")),
    ]
    for _, happen in story:
        happen()
        if poll_between:
            heard += watcher.hear()
            assert watcher.poller.tasks == veritas.board
    assert heard + watcher.hear() == [(kind, "t") for kind, _ in story]
    assert watcher.poller.tasks == {}


def test_a_new_task_is_told_first_and_its_agent_and_completion_are_not_lost(veritas, watch):
    watcher = watch()
    veritas.write("t")
    veritas.comment("t")
    veritas.edit("t", agent="TARS")
    veritas.move("t", "done")
    assert watcher.hear() == on_t(CREATED, ASSIGNED, COMPLETED, COMMENTED)


def test_an_archived_sprint_takes_its_tasks_along(veritas, watcher):
    veritas.create("stays", sprint="s2")
    veritas.create("vanishes", sprint="s2")
    watcher.poll()
    del veritas.board["vanishes"]
    veritas.move("t", "done")
    veritas.archive_sprint("s1")
    assert watcher.hear() == [*on_t(COMPLETED, ARCHIVED), ("hidden", "vanishes")]
    assert (list(watcher.poller.tasks), veritas.whole_reads) == (["stays"], 2)


def test_a_demoted_task_is_hidden_and_returns_with_all_its_fields(veritas, watcher):
    veritas.remove("t", "task_demoted")
    (change,) = watcher.poll()
    assert (change.type, change.hidden, change.data, change.task) == (UPDATED, True, {}, {})
    assert watcher.poller.tasks == {}
    veritas.promote("t")
    assert [(c.type, c.data) for c in watcher.poll()] == [(UPDATED, veritas.board["t"])]


def test_a_task_that_left_without_a_record_is_missed_within_the_hour(veritas, watcher):
    del veritas.board["t"]
    veritas.tick(3600)
    assert (watcher.hear(), watcher.poller.tasks) == (on_t("hidden"), {})


def test_a_task_hidden_before_its_demotion_can_be_read_is_hidden_once(veritas, watcher):
    veritas.tick(3600)
    veritas.remove("t", "task_demoted")
    record = veritas.activity.pop()
    assert watcher.hear() == on_t("hidden")
    veritas.activity.append(record)
    assert watcher.hear() == []


@pytest.mark.parametrize("late", ["activity", "board"])
def test_a_snapshot_and_its_record_may_become_readable_in_either_order(veritas, watch, late):
    watcher = watch()
    for kind, happen in [
        (CREATED, lambda: veritas.create("t")),
        (COMPLETED, lambda: veritas.move("t", "done")),
        (COMMENTED, lambda: veritas.comment("t")),
        (ARCHIVED, lambda: veritas.remove("t")),
        (RESTORED, lambda: veritas.restore("t")),
    ]:
        before = getattr(veritas, late).copy()
        happen()
        after = getattr(veritas, late)
        setattr(veritas, late, before)
        veritas.tick(1.5)
        heard = watcher.hear()
        setattr(veritas, late, after)
        assert (heard + watcher.hear(), watcher.poller.tasks) == (on_t(kind), veritas.board)


def test_a_record_that_was_overtaken_undoes_nothing(veritas, watcher):
    veritas.remove("t")
    slow = veritas.activity.pop()
    veritas.restore("t")
    veritas.remove("t", "task_deleted")
    assert watcher.hear()[-1] == (DELETED, "t")
    veritas.activity.append(slow)
    assert watcher.hear() == []


def test_a_snapshot_from_before_a_task_left_does_not_bring_it_back(veritas, watcher):
    veritas.log("task_archived", "t")
    assert (watcher.hear(), watcher.poller.tasks) == (on_t(ARCHIVED), {})


def test_a_late_record_does_not_set_a_status_back(veritas, watcher):
    veritas.move("t", "doing")
    slow = veritas.activity.pop()
    veritas.write("t", status="done")
    assert watcher.hear() == on_t(COMPLETED)
    veritas.activity.append(slow)
    veritas.remove("t")
    assert watcher.hear() == on_t(ARCHIVED)


def test_a_late_record_does_not_create_a_task_again(veritas, watcher):
    del veritas.board["t"]
    veritas.archive_sprint("another")
    assert watcher.hear() == on_t("hidden")
    veritas.log("task_created", "t")
    veritas.log("task_deleted", "t")
    assert watcher.hear() == on_t(DELETED)


def test_a_server_clock_that_is_set_back_repeats_nothing(veritas, watcher):
    veritas.comment("t")
    veritas.tick(5)
    assert watcher.hear() == on_t(COMMENTED)
    veritas.tick(-5)
    assert watcher.hear() == []


def test_edits_between_two_polls_add_up(veritas, watcher):
    veritas.move("t", "doing")
    veritas.edit("t", title="New")
    assert [change.data for change in watcher.poll()] == [{"status": "doing", "title": "New"}]


def test_a_task_that_left_long_ago_is_restored_by_its_record(veritas, watcher):
    veritas.away["old"] = {"id": "old"}
    veritas.restore("old")
    assert watcher.hear() == [(RESTORED, "old")]


def test_a_task_taken_out_of_a_sprint_is_not_archived_with_it(veritas, watcher):
    veritas.edit("t", sprint="s2")
    veritas.archive_sprint("s1")
    veritas.edit("t", title="New")
    assert watcher.hear() == on_t(UPDATED)


def test_the_board_has_the_last_word_over_records(veritas, watch):
    veritas.create("t")
    since = veritas.tick()
    veritas.log("task_archived", "t")
    assert watch(since).poller.tasks == veritas.board


def test_a_task_with_an_unreadable_time_stops_nothing(veritas, watch):
    veritas.create("t")
    veritas.board["t"]["updated"] = "yesterday"
    assert watch().hear() == on_t(CREATED)


def test_since_gives_what_can_be_told_of_the_past(veritas, watch):
    for task_id in ("quiet", "edited", "finished", "bulk", "archived", "restored"):
        veritas.create(task_id, agent="TARS")
    veritas.create("other", project="blue")
    veritas.remove("restored")
    since = veritas.tick()
    veritas.write("new", project="red")
    veritas.edit("edited", title="New")
    veritas.finish_by_agent("finished")
    veritas.move("bulk", "done", logged_from="done")
    veritas.remove("archived")
    veritas.remove("other")
    veritas.restore("restored")
    watcher = watch(since, project="red")
    changes = watcher.poll()
    assert [(change.type, change.task_id) for change in changes] == [
        (CREATED, "new"),
        (UPDATED, "edited"),
        (COMPLETED, "finished"),
        ("agent_completed", "finished"),
        (COMPLETED, "bulk"),
        (ARCHIVED, "archived"),
        (RESTORED, "restored"),
    ]
    assert (changes[1].data, watcher.poller.tasks) == (veritas.board["edited"], veritas.board)


def test_a_since_still_to_come_holds_back_only_what_is_before_it(veritas, watch):
    watcher = watch("2026-03-01T00:01:00Z")
    veritas.create("early")
    veritas.create("t")
    veritas.tick(60)
    veritas.edit("t", title="New")
    assert (watcher.hear(), watcher.poller.tasks) == (on_t(CREATED), veritas.board)


def test_a_filter_sees_tasks_come_and_go(veritas, watch):
    veritas.create("t", project="blue")
    watcher = watch(status="todo", project="red")
    veritas.comment("t")
    assert watcher.hear() == []
    veritas.edit("t", project="red")
    assert [(c.type, c.data) for c in watcher.poll()] == [(UPDATED, veritas.board["t"])]
    assert watcher.poller.tasks == veritas.board
    veritas.move("t", "doing")
    assert [(c.type, c.data) for c in watcher.poll()] == [(UPDATED, {"status": "doing"})]
    veritas.remove("t")
    assert (watcher.hear(), watcher.poller.tasks) == ([], {})


def test_a_filter_drops_what_is_known_not_to_match_and_nothing_else(veritas, watch):
    veritas.create("t")
    veritas.create("restored")
    watcher = watch(status="todo", project="red")
    veritas.remove("restored")
    watcher.poll()
    veritas.restore("restored")
    veritas.activity.pop()
    for project in ("red", "blue"):
        veritas.create(project, project)
        veritas.remove(project)
    assert watcher.hear() == [(CREATED, "red"), (ARCHIVED, "red")]


def test_a_checkpoint_moves_on_while_all_changes_are_outside_the_filter(veritas, watch):
    watcher = watch(None, "position", project="red")
    veritas.create("elsewhere", project="blue")
    assert (watcher.hear(), "elsewhere" in Path("position").read_text()) == ([], True)


def test_a_checkpoint_keeps_what_is_outside_the_filter_and_what_has_left(veritas, watch):
    veritas.create("t")
    veritas.create("other", project="blue")
    veritas.create("demoted")
    veritas.comment("t")
    veritas.remove("demoted", "task_demoted")
    watch(None, "position", project="red").poller.stop_polling()
    veritas.edit("other", project="red")
    veritas.promote("demoted")
    heard = watch(None, "position", project="red").hear()
    assert heard == [(UPDATED, "other"), (UPDATED, "demoted")]


def test_a_checkpoint_of_the_first_release_is_put_right(veritas, watch):
    for task_id in ("t", "archived", "other"):
        veritas.create(task_id, "blue" if task_id == "other" else "red")
    known = {task_id: json.dumps(task) for task_id, task in veritas.board.items()}
    veritas.remove("archived")
    veritas.tick(10)
    watch(None, "position", project="red").poller.stop_polling()
    saved = json.loads(Path("position").read_text())
    del saved["state"]["others"], saved["state"]["absent"]
    saved["state"] |= {"known": known | {"idea": '{"location": "backlog"}'}, "left": {}}
    Path("position").write_text(json.dumps(saved))
    del veritas.board["t"]
    veritas.edit("other", project="red")
    veritas.restore("archived")
    veritas.activity.pop()
    veritas.write("idea", project="red")
    assert watch(None, "position", project="red").hear() == [
        (UPDATED, "other"),
        (RESTORED, "archived"),
        (CREATED, "idea"),
        ("hidden", "t"),
    ]


def test_an_answer_that_was_cut_is_warned_of_and_the_board_reloaded(veritas, watcher, caplog):
    veritas.create("gone")
    watcher.poll()
    veritas.remove("gone")
    veritas.move("t", "done")
    for _ in range(5000):
        veritas.log("comment_added", "t")
    assert watcher.hear() == [*on_t(COMPLETED, *[COMMENTED] * 5000), ("hidden", "gone")]
    assert (caplog.text.count("cut its answer"), list(watcher.poller.tasks)) == (1, ["t"])
