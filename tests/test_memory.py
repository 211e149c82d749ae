"""What the kernel is asked for when arrays are allocated."""

import re
from pathlib import Path

import numpy as np
import pytest

from raypipe.memory import pooled


def flags_at(address):
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    return next(flags.split() for start, stop, flags in mappings if int(start, 16) <= address < int(stop, 16))


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="The system has no huge pages.")
def test_a_large_array_is_kept_in_small_pages():
    array = pooled(2**25, np.uint16)
    assert (array.shape, array.dtype) == ((2**25,), np.uint16)
    assert "nh" in flags_at(array.ctypes.data)
    assert "nh" in flags_at(array.ctypes.data + array.nbytes // 2)
