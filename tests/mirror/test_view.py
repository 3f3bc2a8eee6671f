"""The view beside a copy, which has a typed column for each attribute."""

import contextlib
import sqlite3
from decimal import Decimal
from pathlib import Path

import pytest

from dynapoll.mirror.columns import Census
from dynapoll.mirror.names import RESERVED
from tests.mirror.conftest import await_line, catch_up, item, mirror
from tests.released import copies
from tests.support.copies import PostgresCopy, parse
from tests.support.servers import eventually

VIEW = "workflow_events_view"
KEYS = ["workflow_id", "timestamp"]
DIGITS = Decimal("1234567890123456789.0123456789012345678")


def columns(copy):
    """The names of the view's columns, in order. There are none if there is no view."""
    query = "SELECT name FROM pragma_table_info(?)"
    if copy.is_postgres:
        query = "SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(?) ORDER BY attnum"
    return [name for (name,) in copy.query(query, VIEW)]


def select(copy, what):
    return copy.query(f"SELECT {what} FROM {VIEW} ORDER BY timestamp")


def chosen(*items, old=(), keys=()):
    (census := Census()).count(items)
    return census.new_columns(old, keys)[0]


@pytest.mark.parametrize(
    ("items", "names"),
    [
        ([{"a": "x"}, {"a": 1}, {"a": Decimal("0.5")}], {"a": "number", "a__text": "text"}),
        ([{"a": None}, {"a": None}, {"a": True}, {"b": None}], {"a": "boolean"}),
        ([{"a": {1}}, {"a": [1]}, {"a": {}}, {"b": b"x"}, {"b": "x"}], {"a": "json", "b": "text"}),
        ([{"Price": 1}, {"Price": 1, "price": "x"}], {"price": "text", "price_2": "number"}),
        ([{"user": 1}, {"user": 1, "user_": "x"}], {"user_": "text", "user__2": "number"}),
        (
            [{"a": 1}, {"a": 1}, {"a": "x", "a__text": True}],
            {"a": "number", "a__text": "boolean", "a__text_2": "text"},
        ),
        ([{"a" * 70: 1, "a" * 71: "x"}], {"a" * 63: "number", "a" * 61 + "_2": "text"}),
        ([{"2nd-try": 1}], {"_2nd_try": "number"}),
    ],
)
def test_columns_get_safe_and_distinct_names(items, names):
    assert {column.name: column.kind for column in chosen(*items)} == names


def test_the_keys_come_first_and_then_the_commonest_attributes():
    found = chosen({"z": 1, "y": 1, "a": 1, "b": 1}, {"b": 1}, keys=["z", "y"])
    assert [column.name for column in found] == ["z", "y", "b", "a"]


def test_an_existing_column_keeps_its_name_however_rare_it_becomes():
    new = chosen({"Price": 1, "price": 1}, {"Price": 1}, old=chosen({"Price": "x"}))
    assert new == [("price__number", "Price", "number"), ("price_2", "price", "number")]


def test_names_that_are_data_fill_neither_the_view_nor_the_memory():
    (census := Census()).count({chr(0x4E00 + n): 1, "usual": 1} for n in range(30_000))
    new, left_out = census.new_columns([], [])
    assert (len(new), new[0].name) == (500, "usual")
    assert 0 < len(left_out) < 20_000


def test_every_word_that_a_database_reserves_is_listed(cluster):
    words = PostgresCopy(cluster).query("SELECT word, catcode IN ('R', 'T') FROM pg_get_keywords()")
    assert {word for word, is_reserved in words if is_reserved} <= RESERVED
    # SQLite can't list its keywords in SQL. These are the ones that PostgreSQL lacks.
    others = "autoincrement exclusive fail glob ignore indexed plan pragma query raise regexp"
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        for word in {*dict(words), *others.split(), "virtual", "rowid"} - RESERVED:
            db.execute(f'CREATE TABLE "{word}" AS SELECT 7 AS "{word}"')
            query = f"SELECT {word} FROM {word} WHERE {word} = 7 GROUP BY {word} ORDER BY {word}"
            assert db.execute(query).fetchall() == [(7,)], word


def test_each_type_has_a_column_that_fits(table, copy):
    nested = {"map": {"a": [1]}, "list": [1, "a"], "ss": {"b", "a"}, "ns": {2, 1}, "bs": {b"1"}}
    table.put(item(1, n=500, s="é'", b=b"\0\xff", yes=True, nil=None, digits=DIGITS, **nested))
    table.put(item(2, n=2000, s="", yes=False, digits=10**37 + 1, mixed="free"))
    table.put(item(3, n=None, mixed=1))
    table.put(item(4, mixed=Decimal("2.5")))
    assert catch_up(copy).stderr.count("in the column mixed__text") == 1
    assert columns(copy)[:2] == KEYS
    assert "nil" not in columns(copy)
    assert copy.query(f"SELECT max(n), count(n), sum(mixed) FROM {VIEW}") == [(2000, 2, 3.5)]
    assert copy.query(f"SELECT workflow_id, s, b FROM {VIEW} WHERE yes") == [("wf", "é'", "AP8=")]
    assert copy.query(f"SELECT s, mixed, mixed__text FROM {VIEW} WHERE NOT yes") == [
        ("", None, "free")
    ]
    digits = [value for (value,) in select(copy, "digits")[:2]]
    exact = [DIGITS, 10**37 + 1]
    assert digits == (exact if copy.is_postgres else pytest.approx(list(map(float, exact))))
    texts = select(copy, ", ".join(f"CAST({name} AS TEXT)" for name in nested))[0]
    assert list(map(parse, texts)) == [{"a": [1]}, [1, "a"], ["a", "b"], [1, 2], ["MQ=="]]
    assert select(copy, "map -> 'a' ->> 0")[0] == ("1" if copy.is_postgres else 1,)
    table.put(item(5, mixed="again"))
    assert "mixed__text" not in catch_up(copy).stderr


def test_a_name_stays_text_whatever_it_holds(table, copy):
    names = [
        *("price", "Price", "PRICE", "user", "order", "a", "a.b", "a[0]", "a\0", "a\0b", "a\n"),
        *('say "hi"', "it's", "'; DROP TABLE workflow_events; --", "*/", "back\\", "\\u0041", "A"),
        *('"\\', "$1", "$", "%", "%s", "?", "{}", "{0}", " ", "名前", "年齢", "é", "😀", "\u2028"),
        *("item", "generation", "key", "value", "type", "sort_key", "rowid", "xmin", "x" * 300),
        '"' + "\0" * 600,
    ]
    fields = {name: number for number, name in enumerate(names)}
    table.put(item(1) | fields)
    catch_up(copy)
    [row] = select(copy, ", ".join(columns(copy)[2:]))  # No column's name needs quotes.
    assert list(row) == [fields[name] for name in sorted(names)]
    assert select(copy, "price, user_, order_") == [(0, 3, 4)]


def test_it_stops_at_500_columns_and_keeps_the_commonest(table, copy):
    table.put(item(1, **{f"a{n:03}": n for n in range(600)}))
    table.put(item(2, a599=7))
    assert catch_up(copy).stderr.count("stops at 500 columns") == 1
    assert select(copy, "a000, a599") == [(0, 599), (None, 7)]
    table.put(item(3, late=1))
    assert "lacks 'late'" in catch_up(copy).stderr
    assert len(columns(copy)) == 500
    assert item(3, late=1) in copy.items()


def test_binary_keys_are_base64(serve_table, copy):
    serve_table(keys=[("ID", "B")]).put({"ID": b"\0\xff"})
    catch_up(copy)
    assert copy.query(f"SELECT id FROM {VIEW}") == [("AP8=",)]


def test_an_empty_table_has_its_keys_and_columns_are_only_added(table, copy):
    catch_up(copy)
    assert (columns(copy), select(copy, "*")) == (KEYS, [])
    table.put(item(1, price=5))
    catch_up(copy)
    copy.query(f"CREATE VIEW mine AS SELECT sum(price) AS total FROM {VIEW}")
    table.remove(item(1)), table.fill(2, 3, price="free", xmin=1), table.put(item(4, price=6))
    assert mirror(copy.target, "--resync").stderr.count("price__text") == 1
    assert columns(copy) == [*KEYS, "price", "price__text", "xmin"]
    assert copy.query("SELECT total FROM mine") == [(6,)]


def test_a_query_that_holds_the_view_delays_only_its_new_columns(table, cluster, start):
    import psycopg

    table.fill(1)
    catch_up(copy := PostgresCopy(cluster))
    with psycopg.connect(copy.target) as reader:
        reader.execute(f"SELECT * FROM {VIEW}")
        assert "A query is using" not in catch_up(copy).stderr
        table.fill(2, late=1)
        assert catch_up(copy).stderr.count("A query is using") == 1
        await_line(start(copy), "A query is using")
        table.fill(3)
        eventually(lambda: len(select(copy, "*")) == 3)
        assert columns(copy) == KEYS
    eventually(lambda: columns(copy) == [*KEYS, "late"])


@pytest.mark.parametrize("kind", ["VIEW", "TABLE"])
def test_something_else_of_that_name_is_left_alone(table, copy, kind):
    copy.query(f"CREATE {kind} {VIEW} AS SELECT 7 AS mine")
    result = mirror(copy.target, "--no-follow")
    assert (result.exit_code, "didn't make" in result.stderr) == (2, True)
    assert (copy.query(f"SELECT mine FROM {VIEW}"), copy.items()) == ([(7,)], None)


def test_a_view_that_is_replaced_under_a_running_mirror_is_left_alone(table, copy, start):
    await_line(child := start(copy), "The backfill has finished")
    copy.script(f"DROP VIEW {VIEW}; CREATE VIEW {VIEW} AS SELECT 7 AS mine")
    table.fill(1, late=1)
    assert (child.wait(20), columns(copy)) == (2, ["mine"])
    assert "didn't make" in child.stderr.read()


def test_a_dropped_view_comes_back_and_a_new_table_gets_a_new_view(table, copy):
    table.fill(1, old=1)
    catch_up(copy)
    copy.query(f"DROP VIEW {VIEW}")
    catch_up(copy)
    assert select(copy, "old") == [(1,)]
    drop = "DROP TABLE workflow_events" + " CASCADE" * copy.is_postgres
    for name, statement in ("b", drop), ("c", "ALTER TABLE workflow_events RENAME TO kept"):
        copy.query(statement)
        table.fill(1, **{name: 2})
        table.skew += 3600
        catch_up(copy)
        assert (columns(copy), select(copy, name)) == ([*KEYS, name], [(2,)])


def test_an_interrupted_backfill_counts_the_rows_of_both_runs(table, copy):
    table.scan_size = 5
    table.fill(*range(9), price=1)
    table.skew += 3600
    answer = table.answer

    def fail_after_one_page(operation, body):
        if operation == "Scan" and b"ExclusiveStartKey" in body:
            is_saved = copy.items()
            table.failures["Scan"] = [
                "AccessDeniedException" if is_saved else "InternalServerError"
            ]
        return answer(operation, body)

    table.answer = fail_after_one_page
    assert mirror(copy.target, "--no-follow").exit_code == 3
    assert (len(copy.items()), columns(copy)) == (5, [])
    table.answer = answer
    table.fill(*set(range(9)) - {row["timestamp"] for row in copy.items()}, price="free")
    catch_up(copy)
    assert copy.query(f"SELECT count(price), count(price__text) FROM {VIEW}") == [(5, 4)]


def test_a_copy_of_0_3_0_gains_its_view_without_a_backfill(copy):
    sample = Path(copies.__file__).with_name("0.3.0") / copies.sample_name("finished", copy)
    copy.script(sample.read_text("utf-8"))
    rows, world = copy.items(), copies.World()
    world.change(1)
    with world.served() as flags:
        assert mirror(copy.target, "--verify", *flags).exit_code == 0
        assert columns(copy) == []
        world.table.calls.clear()
        catch_up(copy, *flags)
        assert (world.table.calls["Scan"], copy.items()) == (0, rows)
        assert mirror(copy.target, "--verify", *flags).exit_code == 0
    query = f"SELECT count(price), sum(revision), max(note) FROM {VIEW}"
    assert copy.query(query) == [(copies.ITEMS, 3, "Zoë's")]
