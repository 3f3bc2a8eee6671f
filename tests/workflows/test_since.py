"""``since`` has the same spellings everywhere, and is never taken for something else."""

import time
from datetime import timedelta

import pytest
from freezegun import freeze_time

from dynapoll import InputError, SourceError, emit, follow, follow_table
from tests.workflows.test_keys import NINE, S, stored, with_text_keys

ISO = ["2026-12-25T07:00:00.000Z", "2026-12-25T08:00:00.000Z", "2026-12-25T08:58:00.000Z"]
EIGHT = NINE.replace(hour=8, tzinfo=None)


@pytest.fixture
def zone():
    """Sets this machine's time zone, from a POSIX rule."""
    with pytest.MonkeyPatch.context() as patch:
        yield lambda rule: (patch.setenv("TZ", rule), time.tzset())
    time.tzset()


@pytest.mark.parametrize(
    ("since", "first"),
    [("5 minutes", 2), ("5 min ago", 2), ("1h30m", 1), (" Oldest", 0), ("NOW", 3)],
)
def test_words_and_ages_on_text_keys(moto_table, since, first):
    with_text_keys(moto_table, *ISO, "2026-12-25T09:00:01.000Z")
    with freeze_time(NINE):
        assert stored(since=since) == [*ISO[first:], "2026-12-25T09:00:01.000Z"]


def test_now_includes_an_event_whose_key_is_rounded_down_to_this_second(memory):
    memory.put(S - 1, S)
    with freeze_time(NINE + timedelta(seconds=0.5)):
        assert stored(since="now") == [S]


@pytest.mark.parametrize(
    ("key", "since"),
    [
        *((ISO[0], text) for text in ("yesterday", "6M", "1:30", "-5m", "25/12/2026", str(S))),
        (f"{S}000:a", str(S)),
        ("EVT#" + ISO[0], "EVT#2026-12-25 06:00:00"),
        ("01MAP6GRVTABCDEFGHJKMNPQRS", "01map6grvtabcdefghjkmnpqrs"),
    ],
)
def test_text_that_is_neither_a_time_nor_like_the_keys_is_refused(moto_table, key, since):
    with_text_keys(moto_table, key)
    with pytest.raises(SourceError, match="5 minutes"):
        stored(since=since)


@pytest.mark.parametrize(("key", "since"), [(S * 1000, S), (S, f"{S}000"), (S, 300), (S, "300")])
def test_a_number_in_another_unit_is_refused_and_not_saved(memory, key, since):
    memory.put(key)
    with pytest.raises(SourceError, match="seconds"):
        stored(since=since, checkpoint="position")
    assert stored(since=0, checkpoint="position") == [key]


@pytest.mark.parametrize("since", ["now", "5 minutes", "5m", "2026-12-25T09:00Z"])
def test_a_time_is_not_compared_with_keys_that_do_not_tell_it(moto_table, since):
    with_text_keys(moto_table, "1a", "9b")
    with pytest.raises(SourceError, match="don't tell the time"):
        stored(since=since)


def test_a_key_may_look_like_a_time(moto_table):
    with_text_keys(moto_table, "1a", "9b")
    assert stored(since="5d", sort_key_format="opaque") == ["9b"]
    with_text_keys(moto_table, "2026-12-24", "2026-12-25")
    assert stored(since="2026-12-24") == ["2026-12-25"]


@pytest.mark.parametrize("rule", ["EST5", "GMT0BST,M3.5.0/1,M10.5.0"])
@pytest.mark.parametrize("since", [EIGHT, "2026-12-25 08:00", "2026-12-25"])
def test_a_time_with_no_zone_is_refused_unless_the_machine_is_on_utc(moto_table, zone, rule, since):
    with_text_keys(moto_table, *ISO)
    zone(rule)
    with pytest.raises((InputError, SourceError), match="no time zone"):
        stored(since=since)
    with pytest.raises(InputError, match="no time zone"):
        follow_table(since=since)
    zone("UTC0")
    assert stored(since=since) == (ISO if since == "2026-12-25" else ISO[2:])


def test_a_key_with_no_zone_is_still_a_key(moto_table, zone):
    with_text_keys(moto_table, *(keys := [key.rstrip("Z") for key in ISO]))
    zone("EST5")
    assert stored(since=keys[1]) == keys[2:]


def test_a_date_includes_the_key_at_its_midnight(moto_table):
    with_text_keys(moto_table, "2026-12-24T23:59:59Z", "2026-12-25T00:00:00Z")
    assert stored(since="2026-12-25Z") == ["2026-12-25T00:00:00Z"]


def test_a_date_may_have_a_zone(memory, zone):
    memory.put(S - 12 * 3600, S - 10 * 3600, S - 8 * 3600)
    zone("EST5")
    assert stored(since="2026-12-25Z") == [S - 8 * 3600]
    assert stored(since="2026-12-25+02:00") == [S - 10 * 3600, S - 8 * 3600]


@pytest.mark.parametrize("since", ["now", "0 seconds"])
def test_a_table_takes_the_same_words(moto_table, since):
    with follow_table(30, since=since) as events:
        written = emit("wf", "note")
        assert next(iter(events)).data == written.data


def test_a_negative_age_is_refused_at_once():
    with pytest.raises(InputError, match="since"):
        follow("wf", since=timedelta(minutes=-5))
