"""Other people's key designs: what each tells, and where ``since`` and ``last`` start."""

import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from freezegun import freeze_time

from dynapoll import InputError, SourceError, follow
from dynapoll.events.keys import recognise
from tests.support.memory import stamps

NINE = datetime(2026, 12, 25, 9, tzinfo=UTC)
S = 1_798_189_200
# Each is a quarter of a second past NINE, or on it where that can't be told.
DESIGNS = [
    (S, "seconds", 0),
    (Decimal(f"{S}.25"), "seconds", 250),
    (S * 10**3 + 250, "milliseconds", 250),
    (S * 10**6 + 250_000, "microseconds", 250),
    (S * 10**9 + 250_000_000, "nanoseconds", 250),
    (f"{S}250:m-1", "milliseconds", 250),
    ("2026-12-25T09:00:00Z", "iso", 0),
    ("2026-12-25 09:00:00.250000", "iso", 250),
    ("2026-12-25T03:30:00.250000000-05:30#a", "iso", 250),
    ("EVT#01MAP6GRVTABCDEFGHJKMNPQRS", "ulid", None),
    ("evt#01map6grvtabcdefghjkmnpqrs", "ulid", None),
    (str(uuid.UUID(int=(S * 1000 + 250) << 80 | 7 << 76 | 2 << 62 | 0xABC)), "uuid7", 250),
]
OPAQUE = [0, 7, -S, "9", "0000000010", "META", f"STEP#{uuid.UUID(int=2**100, version=4)}", b"\1"]


@pytest.mark.parametrize(("key", "name", "milliseconds"), DESIGNS)
def test_each_design_is_recognised_and_goes_to_a_time_and_back(key, name, milliseconds):
    format = recognise(key)
    time = format.time_of(key)
    assert format.name == name
    assert milliseconds is None or time == (S * 1000 + milliseconds) * 1000
    later = format.key_at(time + 5 * 10**6)
    assert format.bound(time - 10**6) < key < format.bound(time + 10**6) < later
    assert recognise(later) == format
    assert 0 <= time + 5 * 10**6 - format.time_of(later) < format.step


def test_a_ulids_first_ten_characters_are_milliseconds_in_base_32():
    assert recognise(key := "00000000ZZ" + "0" * 16).time_of(key) == (31 * 32 + 31) * 1000


@pytest.mark.parametrize("key", OPAQUE)
def test_other_keys_are_opaque(key):
    assert recognise(key).name == "opaque"


def stored(**options):
    return stamps(follow("wf", 30, until=lambda: True, **options))


def with_text_keys(table, *keys):
    table.remake(sort_key_prefix="any text")
    table.put(*keys)


@pytest.mark.parametrize(
    ("keys", "after"),
    [
        ([f"{S - 1}999:m", f"{S}000:m", f"{S}001:m"], 2),
        (["2026-12-25 08:59:59", "2026-12-25 09:00:00", "2026-12-25 09:00:00.000001"], 2),
        (["2026-12-25T09:00:00.5Z", "2026-12-25T09:00:00Z", "2026-12-25T09:00:01Z"], None),
        (["2026-12-25T04:00:00.000-05:00", "2026-12-25T04:00:00.001-05:00"], 1),
    ],
)
def test_a_time_gives_the_events_after_that_instant_however_keys_spell_it(moto_table, keys, after):
    with_text_keys(moto_table, *keys)
    expected = keys[::2] if after is None else keys[after:]
    for since in (NINE, "2026-12-25T11:00+02:00"):
        assert stored(since=since) == expected
    assert stored(since=datetime(2026, 1, 1, tzinfo=UTC)) == keys


@pytest.mark.parametrize("since", ["5m", timedelta(minutes=5), f" {S}000", NINE])
def test_an_age_or_digits_will_do_on_number_keys(memory, since):
    memory.put(S * 1000, S * 1000 + 1)
    with freeze_time(NINE + timedelta(minutes=5)):
        assert stored(since=since) == [S * 1000 + 1]


def test_a_time_is_refused_where_keys_do_not_tell_it_and_other_text_is_a_key(moto_table):
    with_text_keys(moto_table, "1a", "9b")
    for since in (NINE, timedelta(minutes=5)):
        with pytest.raises(SourceError, match="don't tell the time"):
            stored(since=since)
    assert stored(since="5x") == ["9b"]


def test_a_time_on_labelled_keys_needs_the_prefix(moto_table):
    keys = [recognise(DESIGNS[9][0]).key_at((S + n) * 10**6) for n in range(2)]
    with_text_keys(moto_table, *keys)
    with pytest.raises(SourceError, match=r"sort_key_prefix .* to 'EVT#'"):
        stored(since=NINE)
    assert stored(since=NINE, sort_key_prefix="EVT#") == keys[1:]


def test_last_starts_with_the_last_events(table):
    assert stored(last=2) == []
    table.fill(25, bulk="x" * 100_000)  # So that their keys come in several pages.
    assert [stored(last=count) for count in (0, 2)] == [[], [24, 25]]
    assert stored(last=22) == list(range(4, 26))
    assert stored(last=25, remembered=5) == list(range(1, 26))


@pytest.mark.parametrize("options", [{"last": -1}, {"last": "5"}, {"last": 1, "since": 1}])
def test_a_bad_last_is_refused_at_once(options):
    with pytest.raises(InputError, match="last"):
        follow("wf", **options)


def test_a_loop_passes_over_other_types_for_good(memory):
    memory.put(1, 3)
    memory.put(2, kind="wanted")
    assert stored(event_types="wanted", checkpoint="position") == [2]
    assert stored(checkpoint="position") == []
