"""Whatever happens on a Veritas board, a watcher comes to agree with it. No threads, no sockets."""

import json
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from dynapoll._util.times import parse_time
from dynapoll.changes.board import Filter, Place
from dynapoll.changes.client.veritas import VeritasSource
from dynapoll.run.source import Page, Read
from tests.support.sizes import cases
from tests.support.veritas import Veritas

ON_THE_BOARD = [
    lambda v, t: v.move(t, "todo"),
    lambda v, t: v.move(t, "done", records=2),
    lambda v, t: v.move(t, "doing", logged_from="doing"),
    lambda v, t: v.finish_by_agent(t),
    lambda v, t: v.edit(t, agent=f"agent {v.logged}"),
    lambda v, t: v.edit(t, project="blue" if v.board[t]["project"] == "red" else "red"),
    lambda v, t: v.write(t, title=f"title {v.now}"),
    lambda v, t: v.comment(t, f"note {v.logged}"),
    lambda v, t: v.remove(t),
    lambda v, t: v.remove(t, "task_deleted"),
    lambda v, t: v.remove(t, "task_demoted"),
    lambda v, t: v.archive_sprint("s"),
]
# After each step: nothing, a poll, a poll before the step's record can be read, and so on.
THEN = st.sampled_from(["", "", "poll", "early poll", "restart", "wait"])
STEPS = st.lists(
    st.tuples(st.sampled_from("ab"), st.integers(0, len(ON_THE_BOARD) - 1), THEN),
    min_size=8,
    max_size=30,
)
FILTERS = st.sampled_from([Filter(), Filter(project="red"), Filter("todo", "red")])


def act(veritas, task_id, choice):
    if task_id in veritas.board:
        ON_THE_BOARD[choice](veritas, task_id)
    elif task_id in veritas.away:
        (veritas.restore, veritas.promote)[choice % 2](task_id)
    else:
        (veritas.create, veritas.write)[choice % 2](task_id, project="red", sprint="s")


def new_source(veritas, filter, since):
    def get(query):
        return SimpleNamespace(body=json.loads(json.dumps(veritas.body(query["since"]))))

    return VeritasSource(SimpleNamespace(url="veritas", get=get), filter, since)


def poll(source):
    changes = []
    while isinstance(step := source.next_step("feed", 0), Read | Page):
        if isinstance(step, Read):
            step.accept(step.request())
        else:
            for change in step.events:
                changes.append(change)
                step.done(change)
    return changes


@settings(max_examples=cases(200))
@given(STEPS, FILTERS, st.integers(0, 6), st.booleans())
def test_a_watcher_comes_to_agree_with_the_board(steps, filter, start, with_since):
    veritas = Veritas()
    since = parse_time(veritas.tick()) if with_since else None
    for task_id, choice, _ in steps[:start]:
        act(veritas, task_id, choice)
    unheard = 0 if with_since else len(veritas.activity)
    source = new_source(veritas, filter, since)
    changes = poll(source)
    for task_id, choice, then in steps[start:]:
        logged = len(veritas.activity)
        act(veritas, task_id, choice)
        if then == "early poll":
            everything, veritas.activity = veritas.activity, veritas.activity[:logged]
            changes += poll(source)
            veritas.activity = everything
        elif then == "poll":
            changes += poll(source)
        elif then == "restart":
            state, source = json.dumps(source.snapshot()), new_source(veritas, filter, since)
            source.restore(json.loads(state))
        elif then == "wait":
            veritas.tick(5)
    changes += poll(source)
    assert poll(source) == []

    board = {key: task for key, task in veritas.board.items() if filter.matches(Place.of(task))}
    assert source.tasks == board
    created = [change.task_id for change in changes if change.type == "task.created"]
    assert len(created) == len(set(created))
    if filter == Filter():
        comments = [r for r in veritas.activity[unheard:] if r["type"] == "comment_added"]
        texts = [change.data["text"] for change in changes if change.type == "comment.added"]
        assert texts == [record["details"]["preview"] for record in comments]
    assert essentials(replayed(changes, filter)) == essentials(board)


def test_what_is_remembered_does_not_grow_with_the_tasks_that_have_left():
    veritas, sizes = Veritas(), []
    source = new_source(veritas, Filter(), None)
    poll(source)
    for batch in range(2):
        for number in range(1000):
            veritas.log("task_archived", f"{batch}-{number:04}")
        veritas.tick(10)
        assert len(poll(source)) == 1000
        sizes.append(len(json.dumps(source.snapshot())))
    assert sizes[0] == sizes[1]


def replayed(changes, filter):
    """The board of a receiver that reads only each change's type and data."""
    tasks = {}
    for change in changes:
        if change.hidden or change.type in ("task.archived", "task.deleted"):
            tasks.pop(change.task_id, None)
        elif change.type.startswith(("task.", "agent.")):
            tasks[change.task_id] = tasks.get(change.task_id, {}) | change.data
    return {key: task for key, task in tasks.items() if filter.matches(Place.of(task))}


def essentials(tasks):
    names = ("status", "project", "agent", "title")
    return {key: [task.get(name) for name in names] for key, task in tasks.items()}
