"""Thousands of runs of a local file, read straight to their places in an array.

`os.preadv` wants a Python object for each run, and making so many holds up the rank's thread. So the system's own
function is called, with a table of addresses from NumPy.
"""

import ctypes
from itertools import repeat

import numpy as np

from raypipe.arrays import Array
from raypipe.read.files import MOST_TARGETS, File

_preadv = ctypes.CDLL(None).preadv
_preadv.argtypes, _preadv.restype = (ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64), ctypes.c_ssize_t


def read_scattered(file: File, target: Array, offsets: Array, places: Array, sizes: Array) -> None:
    """Offsets in the file, places in `target` and sizes all count bytes. Runs that lie end to end are one read."""
    if min(places.min(), sizes.min()) < 0 or (places + sizes).max() > target.nbytes or not target.flags.carray:
        raise ValueError("The runs do not fit their array.")
    table = np.empty((len(sizes), 2), np.uintp)  # Of `struct iovec`.
    table[:, 0], table[:, 1] = places + target.ctypes.data, sizes
    is_edge = np.ones(len(sizes) + 1, bool)
    is_edge[1:-1], is_edge[::MOST_TARGETS] = offsets[1:] != (offsets + sizes)[:-1], True
    edges = is_edge.nonzero()[0]
    reads = table.ctypes.data + table.strides[0] * edges[:-1], edges[1:] - edges[:-1], offsets[edges[:-1]]
    with file.open() as opened:
        if sum(map(_preadv, repeat(opened.handle.fileno()), *map(np.ndarray.tolist, reads))) != sizes.sum():
            # A read failed or was short. The usual way either gets the bytes, or says why not.
            for offset, place, size in zip(offsets, places, sizes):
                target.view(np.uint8)[place : place + size] = opened.array(offset, size, np.uint8)
