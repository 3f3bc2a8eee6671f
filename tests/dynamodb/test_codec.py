import json
from base64 import b64encode
from datetime import date
from decimal import Decimal, DecimalException
from fractions import Fraction

import pytest
from boto3.dynamodb.types import TypeDeserializer
from hypothesis import given
from hypothesis import strategies as st

from dynapoll import InputError
from dynapoll.dynamodb import codec


@st.composite
def numbers(draw):
    """Anything DynamoDB can store, with an exponent or written out as it replies."""
    digits = str(draw(st.integers(0, 10**38 - 1)))
    exponent = draw(st.integers(-130, 125) | st.integers(-3, 40)) - len(digits) + 1
    number = Decimal(f"{draw(st.sampled_from(['', '-']))}{digits}E{exponent}")
    return draw(st.sampled_from([str(number), f"{number:f}"]))


def tagged(kind, strategy):
    return strategy.map(lambda value: {kind: value})


wire_values = st.recursive(
    st.one_of(
        tagged("S", st.text()),
        tagged("N", numbers()),
        tagged("B", st.binary()),
        tagged("BOOL", st.booleans()),
        st.just({"NULL": True}),
        tagged("SS", st.lists(st.text(), min_size=1)),
        tagged("NS", st.lists(numbers(), min_size=1)),
        tagged("BS", st.lists(st.binary(), min_size=1)),
    ),
    lambda inner: (
        tagged("L", st.lists(inner))
        | tagged("M", st.dictionaries(st.sampled_from(["S", "N", "M", "a", "é"]), inner))
    ),
    max_leaves=8,
)


def as_sent(wire):
    return json.loads(json.dumps(wire, default=lambda raw: b64encode(raw).decode()))


@given(wire_values, st.sampled_from([None, 1]))
def test_values_equal_boto3s_wherever_it_succeeds_and_always_round_trip(wire, indent):
    body = json.dumps({"Count": 2, "Items": [{"Items": as_sent(wire)}] * 2}, indent=indent)
    first, second = codec.decode_page(body.encode())[codec.DECODED]
    value = first["Items"]
    assert first == second
    assert codec.decode(as_sent(codec.encode(value))) == value
    try:
        theirs = TypeDeserializer().deserialize(wire)
    except DecimalException:
        return
    assert value == theirs


@given(numbers())
def test_numbers_are_exact_and_whole_ones_are_int(text):
    value = codec.decode_item({"a": {"N": text}})["a"]
    assert Fraction(value) == Fraction(text)
    assert type(value) is (int if Fraction(text).denominator == 1 else Decimal)


@pytest.mark.parametrize(
    "text",
    ["007", "+1", "-0", "1E3", "1.0", ".5", "1E-3", "1.00000000000000000001", str(2**64 + 1)],
)
def test_a_number_is_exact_however_it_is_spelt(text):
    value = codec.decode({"L": [{"N": text}]})[0]
    assert Fraction(value) == Fraction(text)
    assert type(value) is (int if Fraction(text).denominator == 1 else Decimal)


@pytest.mark.parametrize("beside", ["text", [None], {1}])
def test_a_page_with_a_value_of_no_type_is_refused(beside):
    body = json.dumps({"Items": [{"a": codec.encode(beside), "b": {}}]}).encode()
    with pytest.raises(ValueError, match="no DynamoDB type"):
        codec.decode_page(body)


@pytest.mark.parametrize("last", ["", {"a": [False, None, {}]}, [{"a": {b"x"}}]])
def test_a_page_is_whole_when_only_its_last_item_has_a_rarer_type(last):
    items = [{"a": 1}, {"a": "b"}, {"a": last}]
    body = json.dumps({"Items": [as_sent(codec.encode_item(item)) for item in items]}).encode()
    assert codec.decode_page(body)[codec.DECODED] == items
    assert codec.decode_items(codec.split_page(body)[codec.UNDECODED]) == items


def test_a_page_that_is_cut_anywhere_is_refused():
    body = b'{"LastEvaluatedKey":{"k":{"N":"1"}},"Items":[{"k":{"S":"a"}},{"k":{"N":"1"}}]}'
    assert codec.decode_page(body)[codec.DECODED] == [{"k": "a"}, {"k": 1}]
    for length in range(len(body)):
        with pytest.raises(ValueError, match="truncated"):
            codec.decode_page(body[:length])


@pytest.mark.parametrize("wire", [{}, {"X": "1"}, {"S": 1}, {"L": [{}]}, {"B": "?"}, "text"])
def test_a_value_of_no_known_type_is_refused(wire):
    with pytest.raises(ValueError, match=r"no DynamoDB type|unknown|Expected|base64"):
        codec.decode_item({"a": wire})


def test_a_long_page_of_simple_and_nested_items_comes_whole_and_in_order():
    items = [
        {"n": n - 5, "text": "x" * (n % 2)} | ({"l": [n]} if n % 330 > 328 else {})
        for n in range(901)
    ]
    body = json.dumps({"Items": list(map(codec.encode_item, items)), "Count": 1}).encode()
    page = codec.decode_page(body)
    assert (page[codec.DECODED], page["Count"]) == (items, 1)


def test_a_float_is_stored_as_it_prints():
    assert codec.encode_item({"a": 0.1, "b": 1e100}) == {"a": {"N": "0.1"}, "b": {"N": "1E+100"}}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    "value",
    [
        float("nan"),
        float("inf"),
        1e126,
        1e-131,
        10**38 + 1,
        set(),
        {1, "a"},
        {1: 2},
        "\ud800",
        date.min,
        nested(33),
    ],
    ids=range(11),
)
def test_what_dynamodb_cannot_store_is_refused_by_name(value):
    with pytest.raises(InputError, match="'field'"):
        codec.encode_item({"field": value})
