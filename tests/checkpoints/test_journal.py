"""A checkpoint as a snapshot and deltas: exact, small, and proof against a crash at any byte."""

import copy
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynapoll import CheckpointError, follow
from dynapoll.checkpoints import delta
from tests.support.memory import MemoryStore, stamps

VERSION = 4
FILE = Path("position")

values = st.recursive(
    st.none() | st.integers(0, 5) | st.sampled_from(["a", "is"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "is", "keys"]), inner),
)


def read_all(checkpoint=FILE, **options):
    return stamps(follow("wf", 10, until=lambda: True, checkpoint=checkpoint, **options))


@given(st.tuples(values, values) | st.tuples(*[st.lists(st.integers(0, 9))] * 2))
def test_a_delta_turns_any_value_into_any_other(pair):
    old, new = pair
    assert delta.apply(copy.deepcopy(old), json.loads(json.dumps(delta.diff(old, new)))) == new


@given(st.integers(0, 4000), st.sets(st.integers(0, 6000), max_size=5))
def test_a_delta_of_keys_costs_what_changed(dropped, added):
    old = list(range(0, 10_000, 2))
    new = sorted({*old[dropped:], *(key * 2 + 1 for key in added)})
    assert len(json.dumps(delta.diff(old, new))) < 30 + 40 * len(added)


def test_a_save_appends_until_the_deltas_outgrow_the_snapshot(memory):
    memory.put(*range(10_000))
    memory.page_size, sizes = 10_000, []
    read_all()
    snapshot = FILE.read_text().partition("\n")[0]
    memory.put(10_000)
    assert read_all() == [10_000]
    assert FILE.read_text().startswith(snapshot)
    assert FILE.stat().st_size < len(snapshot) + 400
    memory.page_size = 1000
    memory.put(*range(10_001, 40_000))
    for event in follow("wf", 30, until=lambda: True, checkpoint=FILE):
        if event.timestamp % 1000 == 0:
            sizes.append(len((text := FILE.read_text()).partition("\n")[0]) / len(text))
    assert 0.33 < min(sizes) < 0.4 < max(sizes) == pytest.approx(1, abs=0.001)
    assert read_all() == []


def test_a_crash_at_any_byte_of_an_append_leaves_a_checkpoint_that_opens(memory):
    memory.put(1)
    read_all()
    before = FILE.read_bytes()
    memory.put(2, 3)
    read_all()
    after = FILE.read_bytes()
    line_end = after.index(b"\n", len(before))
    assert after.startswith(before)
    for size in range(len(before), line_end + 2):
        FILE.write_bytes(after[:size])
        assert read_all() == ([2, 3] if size < line_end else [])
        assert read_all() == []


@pytest.mark.parametrize("written", [0, 0.5, 1])
def test_a_crash_in_a_compaction_leaves_only_a_draft_behind(memory, written):
    memory.put(1)
    read_all()
    text = FILE.read_text()
    Path("position.tmp").write_text(text[: int(len(text) * written)])
    memory.put(*range(2, 2000))
    assert (read_all(), read_all()) == (list(range(2, 2000)), [])


@pytest.mark.parametrize("line", ["{", "[]", '{"keys":{"seen":{"parts":[[0,9]]}}}', '{"is":1}'])
def test_a_whole_line_that_is_wrong_is_damage_and_not_a_crash(memory, line):
    memory.put(1)
    read_all()
    FILE.write_text(text := f"{FILE.read_text()}{line}\n")
    with pytest.raises(CheckpointError, match="is damaged"):
        read_all()
    assert FILE.read_text() == text


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: f"\n{text}\n\n".encode(),
        lambda text: text.rstrip().encode(),
    ],
    ids=["crlf", "bom", "blank lines", "no last newline"],
)
def test_a_file_that_an_editor_saved_again_opens_whole_and_takes_more(memory, save):
    for stamp in (1, 2):
        memory.put(stamp)
        read_all()
    FILE.write_bytes(save(FILE.read_text()))
    memory.put(3)
    assert (read_all(), read_all()) == ([3], [])


def test_a_file_deleted_during_a_run_is_written_again_whole(memory):
    memory.put(1, 2)
    memory.page_size = 1
    for event in follow("wf", 10, until=lambda: True, checkpoint=FILE):
        if event.timestamp == 2:
            FILE.unlink()
    assert read_all() == []


def test_a_users_own_store_gets_whole_documents(memory):
    memory.put(1, 2)
    memory.page_size = 1
    read_all(store := MemoryStore())
    documents = list(map(json.loads, store.saves))
    assert [(d["version"], d["state"]["seen"]) for d in documents] == [
        (VERSION, [1]),
        (VERSION, [1, 2]),
    ]
