"""A table's saved state is checked when it is loaded."""

import itertools
import json

import pytest

from dynapoll import CheckpointError
from dynapoll.streams import snapshot
from tests.streams.conftest import read

SHARD = {"parent": None, "through": 1_800_000_000, "after": "7", "flags": ["begun"]}


@pytest.mark.parametrize(
    "damage",
    [
        {"stream": 7},
        {"since": -1},
        {"listed_at": 1e12},
        {"handled_through": True},
        {"generation": "1"},
        {"owes_on_backfilled": 1},
        {"shards": {"a": SHARD | {"after": "7a"}}},
        {"shards": {"a": SHARD | {"flags": ["unheard of"]}}},
        {"backfill": {"after": [{"S": "one key of two"}], "early": []}},
        {"backfill": {"segments": {"1": {"after": None, "done": False}}, "early": []}},
        {"backfill": {"segments": {"0": {"after": None}}, "early": []}},
        {"ahead": {"no such shard": {"finished_to": "9", "except": {}}}},
        {"shards": {"a": SHARD}, "ahead": {"a": {"finished_to": "9", "except": {"": True}}}},
    ],
)
def test_a_damaged_state_is_refused_and_left(simulator, store, damage):
    read(checkpoint=store)
    document = json.loads(store.load())
    store.save(text := json.dumps(document | {"state": document["state"] | damage}))
    with pytest.raises(CheckpointError, match="is damaged"):
        read(checkpoint=store)
    assert store.load() == text


def test_every_mix_of_a_shards_flags_is_saved_as_it_was_loaded():
    names = ["begun", "done", "has_children", "rumoured"]
    mixes = (list(mix) for size in range(5) for mix in itertools.combinations(names, size))
    shards = {str(flags): SHARD | {"flags": flags} for flags in mixes}
    state = {"stream": "s", "since": None, "listed_at": 0, "shards": shards, "backfill": None}
    assert snapshot.dump(snapshot.load(state))["shards"] == shards
