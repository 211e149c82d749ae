import numba
import numpy as np
import pytest

from raypipe.util.cpu_cache import warm_runs


@numba.njit
def warm(array, starts, lengths, done, count):
    return warm_runs(array, starts, lengths, 0, done, count)


@pytest.mark.parametrize(("done", "count", "after"), [(0, 2, (0, 2)), (2, 900, (1, 899)), (1004, 1, (2, 2))])
def test_warming_is_compiled_to_a_hint_that_is_harmless_outside_the_array(done, count, after):
    array, starts, lengths = np.arange(10, dtype=np.uint16), np.array([9, -(2**40), 2**60]), np.array([3, 1000, 5])
    assert warm(array, starts, lengths, done, count) == after
    assert warm(array, starts, lengths, done, 2000)[0] == len(starts)
    assert "@llvm.prefetch" in warm.inspect_llvm(warm.signatures[0])
