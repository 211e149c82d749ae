import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe.util import arrays
from tests import writers


@given(
    st.sampled_from(["u1", "u2", "i4", "i8"]),
    st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)).map(sorted), max_size=8),
    st.sampled_from([0, 2**30, 2**31]),
)
def test_gather_is_slicing_also_across_buffers(dtype, runs, middle_byte):
    """The runs lie around a byte at which another buffer starts. The zeros before them take no memory."""
    first = max(middle_byte // np.dtype(dtype).itemsize - 50, 0)
    values = np.zeros(first + 100, dtype)
    values[first:] = np.arange(100, 200)
    for copies in 1, 100:  # Few runs are sliced, and many go through Arrow.
        starts, stops = first + np.array(runs * copies, np.int64).reshape(-1, 2).T
        found = arrays.gather(values, starts, stops - starts)
        expected = writers.flat(range(100 + start, 100 + stop) for start, stop in runs) * copies
        assert (found.dtype, found.tolist()) == (dtype, expected)


@given(st.lists(st.integers(-2, 1)))
def test_offsets_of_equal_are_those_of_groupby(numbers):
    lengths = [len(list(group)) for _, group in itertools.groupby(numbers)]
    assert arrays.offsets_of_equal(np.array(numbers, np.int64)).tolist() == [0, *itertools.accumulate(lengths)]


@pytest.mark.parametrize(("start", "length"), [(-1, 20), (90, 20), (100, 1), (5, -1), (2**40, 20), (2**62, 2**62)])
def test_gather_never_reads_outside_its_array(start, length):
    with pytest.raises(IndexError, match="outside its array of 100"):
        arrays.gather(np.arange(1000)[:100], np.array([0, start]), np.array([20, length]))


@given(st.lists(st.lists(st.integers(0, 255), min_size=1, max_size=6), max_size=8))
def test_run_sums_are_the_same_when_summed_in_parts(runs):
    offsets = arrays.offsets_of(np.array(list(map(len, runs)), np.int64))
    for copies in 1, 40_000:  # With so many copies, four values are too many to sum at once.
        values = np.array(writers.flat(runs), np.uint8).repeat(copies)
        assert arrays.run_sums(values, offsets * copies).tolist() == [sum(run) * copies for run in runs]
