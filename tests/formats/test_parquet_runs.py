import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe.formats.parquet.runs import find_low, look_up
from raypipe.formats.tables import thrift

TABLE = np.arange(100, 106, dtype=np.int32)


def repeated(number, length, width):
    return thrift.varint(2 * length) + number.to_bytes((width + 7) // 8, "little")


def packed(numbers, width):
    groups, bits = -(-len(numbers) // 8), sum(number << width * place for place, number in enumerate(numbers))
    return thrift.varint(2 * groups + 1) + bits.to_bytes(groups * width, "little")


def decoded(runs, width, count, table=TABLE):
    guarded = np.full(count + 8, -1, np.int32)
    look_up(runs, width, table, guarded[:count])
    assert (guarded[count:] == -1).all()
    return guarded[:count].tolist()


def test_the_example_of_the_specification():
    assert decoded(bytes([3, 0b10001000, 0b11000110, 0b11111010]), 3, 8, np.arange(8, dtype=np.int32)) == [*range(8)]


@pytest.mark.parametrize("width", [0, 1, 7, 8, 9, 16, 17, 21])
@given(data=st.data())
def test_runs_of_both_kinds_give_their_entries(width, data):
    number = st.integers(0, 2**width - 1) | st.just(2**width - 1)
    runs, numbers = b"", []
    for length in data.draw(st.lists(st.integers(1, 200), max_size=4)):
        group, one = data.draw(st.lists(number, min_size=8, max_size=8)) * (length % 3 + 1), data.draw(number)
        runs, numbers = runs + packed(group, width) + repeated(one, length, width), numbers + group + [one] * length
    last = data.draw(st.lists(number, min_size=1, max_size=20))
    table = np.arange(2**width, dtype=np.int32) + 5
    assert decoded(runs + packed(last, width), width, len(numbers + last), table) == [n + 5 for n in numbers + last]


@pytest.mark.parametrize(
    ("runs", "width"),
    [
        pytest.param(b"", 3, id="no run"),
        pytest.param(repeated(1, 7, 3), 3, id="too few"),
        pytest.param(repeated(1, 8, 3) * 2, 3, id="a run too many"),
        pytest.param(repeated(1, 0, 3) + repeated(1, 8, 3), 3, id="an empty run"),
        pytest.param(repeated(1, 8, 3)[:-1], 3, id="no number"),
        pytest.param(packed([1] * 8, 3)[:-1], 3, id="cut short"),
        pytest.param(repeated(6, 8, 3), 3, id="repeated beyond the table"),
        pytest.param(packed([0] * 7 + [6], 3), 3, id="packed beyond the table"),
        pytest.param(repeated(4, 8, 2), 2, id="beyond the width"),
        pytest.param(b"\x90\x80\x80\x80\x00\x01", 3, id="a long header"),
        pytest.param(repeated(1, 8, 25), 25, id="too wide"),
    ],
)
def test_anything_unusual_is_left_to_arrow(runs, width):
    with pytest.raises(ValueError, match="own reader"):
        decoded(runs, width, 8)


def test_a_number_beyond_the_table_is_seen_in_a_last_group_that_is_not_full():
    assert decoded(packed([0, 1, 5], 3), 3, 3) == [100, 101, 105]
    with pytest.raises(ValueError, match="own reader"):
        decoded(packed([0, 1, 6], 3), 3, 3)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 2), (1, 2), (1, 3)])
@given(data=st.data())
def test_low_levels_are_found_in_runs_of_both_kinds(low, high, data):
    level, width = st.sampled_from([*range(low + 1), high]), high.bit_length()
    runs, levels = b"", []
    for length in data.draw(st.lists(st.integers(1, 200), max_size=4)):
        group, one = data.draw(st.lists(level, min_size=8, max_size=8)), data.draw(level)
        runs, levels = runs + packed(group, width) + repeated(one, length, width), levels + group + [one] * length
    last = data.draw(st.lists(level, min_size=1, max_size=20))
    expected = [place for place, one in enumerate(levels + last) if one <= low]
    places = np.empty(len(expected), np.int64)
    assert find_low(runs + packed(last, width), len(levels + last), low, high, places).tolist() == expected


@pytest.mark.parametrize(
    "runs",
    [
        pytest.param(repeated(3, 7, 2), id="too few"),
        pytest.param(repeated(3, 8, 2) * 2, id="a run too many"),
        pytest.param(repeated(3, 0, 2) + repeated(3, 8, 2), id="an empty run"),
        pytest.param(packed([3] * 8, 2)[:-1], id="cut short"),
        pytest.param(packed([3] * 7 + [2], 2), id="packed between low and high"),
        pytest.param(repeated(3, 7, 2) + repeated(2, 1, 2), id="repeated between low and high"),
        pytest.param(packed([0, 1, 0] + [3] * 5, 2), id="more packed than places"),
        pytest.param(repeated(0, 8, 2), id="more repeated than places"),
    ],
)
def test_unusual_levels_are_left_to_arrow(runs):
    guarded = np.full(10, -1, np.int64)
    with pytest.raises(ValueError, match="own reader"):
        find_low(runs, 8, 1, 3, guarded[:2])
    assert (guarded[2:] == -1).all()
