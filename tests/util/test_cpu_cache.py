import numba
import numpy as np

from raypipe.util.cpu_cache import warm


def test_warming_is_compiled_to_a_hint_that_is_harmless_outside_the_array():
    @numba.njit
    def total(array, start):
        warm(array, start, 1000)
        return array.sum()

    array = np.arange(10, dtype=np.uint16)
    assert [total(array, start) for start in (0, 9, -(2**40), 2**60)] == [45] * 4
    assert "@llvm.prefetch" in total.inspect_llvm(total.signatures[0])
