"""A scanned item's id is stored by users, so it must stay as release 0.3.0 made it."""

import hashlib
import json
from decimal import Decimal

import dynapoll
from dynapoll.streams.records import backfill_event


def id_of(item):
    return backfill_event(item, dynapoll.Config(), ("pk", None), 1).record_id


def hash_of(text):
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def test_an_id_is_the_hash_of_the_standard_librarys_sorted_json():
    texts = [*map(chr, range(300)), "", '", "a":{[', "\u2028", "\U0001f600"]
    others = [0, -1, 2**63, 2**64, -(10**125), True, False, None, [], {"b": [1, "é"], "a": {}}]
    items = [{"pk": "a", text: 1, "Z": 2} for text in texts]
    items += [{"pk": "a", "also": value} for value in texts + others]
    for item in items:
        assert id_of(item) == hash_of(json.dumps(item, sort_keys=True)), item


def test_a_value_that_json_lacks_is_tagged_with_its_type():
    for value, tagged in [
        (Decimal("1.50"), '["number", "1.5"]'),
        (b"\x01", '["bytes", "01"]'),
        ({"b", "a"}, '["set", "a", "b"]'),
    ]:
        assert id_of({"pk": "a", "v": value}) == hash_of(f'{{"pk": "a", "v": {{"": {tagged}}}}}')
