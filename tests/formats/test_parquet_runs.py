import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe.formats.parquet.runs import find_low
from raypipe.formats.tables import thrift


def repeated(number, length, width):
    return thrift.varint(2 * length) + number.to_bytes((width + 7) // 8, "little")


def packed(numbers, width):
    groups, bits = -(-len(numbers) // 8), sum(number << width * place for place, number in enumerate(numbers))
    return thrift.varint(2 * groups + 1) + bits.to_bytes(groups * width, "little")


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
        pytest.param(b"", id="no run"),
        pytest.param(repeated(3, 8, 2)[:-1], id="no level"),
        pytest.param(repeated(7, 8, 2), id="beyond the width"),
        pytest.param(b"\x90\x80\x80\x80\x00\x03", id="a long header"),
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
