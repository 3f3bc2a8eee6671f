"""The quick way to a save's delta must give what a whole dump gives."""

import copy
import json
import random
from bisect import insort
from decimal import Decimal

import pytest

import dynapoll
from dynapoll.checkpoints.delta import apply
from dynapoll.workflows import snapshot
from dynapoll.workflows.position import WorkflowPosition
from dynapoll.workflows.schema import Schema

KEYS = {
    "whole": int,
    "fraction": lambda number: Decimal(number) + Decimal("0.5"),
    "text": "{:06}".format,
    "binary": lambda number: number.to_bytes(3),
}


@pytest.mark.parametrize("kind", KEYS)
def test_a_quick_delta_is_right_through_late_keys_and_a_rising_floor(kind):
    chance, key, quick = random.Random(1), KEYS[kind], 0
    schema, position = Schema.assumed(dynapoll.Config(), "wf"), WorkflowPosition(seen=[key(0)])
    for top in range(10, 3000, 10):
        saved = json.loads(json.dumps(snapshot.dump(position)))
        if chance.random() < 0.3 and len(position.seen) > 3:
            position.raise_floor(position.seen[0])
        if chance.random() < 0.3 and not position.knows(late := key(max(top - 15, 1))):
            insort(position.seen, late)
        if chance.random() < 0.7:
            position.seen.append(key(top))
        if (change := snapshot.appended(position, schema, saved)) is not None:
            quick += 1
            assert apply(copy.deepcopy(saved), change) == snapshot.dump(position)
    assert quick > 100
