"""Memory for large arrays. Fresh pages cost more than filling them does, so they are reused."""

import ctypes
import mmap
import sys
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_HUGE_PAGE_BYTES = 2**21
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def pooled(count: int, dtype: Any) -> NDArray[Any]:
    """Like `np.empty`, from Arrow's pool."""
    buffer = pa.allocate_buffer(int(count) * np.dtype(dtype).itemsize)
    if sys.platform == "linux" and buffer.size >= _HUGE_PAGE_BYTES:
        # The pool asks for huge pages. A virtual machine hands its free ones to its host, and is slow to get them back.
        _madvise(buffer.address - buffer.address % mmap.PAGESIZE, buffer.size, mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(buffer, dtype)


def keep_pages(size: int) -> None:
    """Have NumPy's arrays up to this size reuse memory. glibc gives back all above the largest block it has freed."""
    np.empty(size, np.uint8)
