"""Thousands of runs of local files, read straight to their places in an array.

`os.preadv` wants a Python object for each run, and making so many holds up the rank's thread. So the system's own
function is called, with a table of addresses from NumPy.
"""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from raypipe.arrays import Array, edges_of
from raypipe.memory import pooled
from raypipe.read.files import MOST_TARGETS, File

_preadv = ctypes.CDLL(None).preadv
_preadv.argtypes, _preadv.restype = (ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64), ctypes.c_ssize_t


@contextmanager
def open_each(files: Sequence[File]) -> Iterator[Callable[[list[int], list[int], Any], Array]]:
    """Gives `OpenFile.runs` for runs that each have their own file. Unless it is always the same, all must be local."""
    if files.count(files[0]) == len(files):
        with files[0].open() as opened:
            yield opened.runs
    else:
        yield partial(_read_runs, files)


def _read_runs(files: Sequence[File], offsets: list[int], counts: list[int], dtype: Any) -> Array:
    width = np.dtype(dtype).itemsize
    for file, offset, count in zip(files, offsets, counts):
        file.check_holds(offset, count * width)
    numbers, sizes = pooled(sum(counts), dtype), np.array(counts) * width
    read_scattered(files, numbers, np.arange(len(files)), np.array(offsets), edges_of(sizes)[:-1], sizes)
    return numbers


def read_scattered(
    files: Sequence[File], target: Array, owners: Array, offsets: Array, places: Array, sizes: Array
) -> None:
    """`owners` pick each run's file. Offsets in that file, places in `target` and sizes all count bytes.

    Runs of one owner that lie end to end are one read. Only one file is open at a time, as there may be thousands.
    """
    if min(places.min(), sizes.min()) < 0 or (places + sizes).max() > target.nbytes or not target.flags.carray:
        raise ValueError("The runs do not fit their array.")
    table = np.empty((len(sizes), 2), np.uintp)  # Of `struct iovec`.
    table[:, 0], table[:, 1] = places + target.ctypes.data, sizes
    is_edge = np.ones(len(sizes) + 1, bool)
    is_edge[1:-1] = (offsets[1:] != (offsets + sizes)[:-1]) | (owners[1:] != owners[:-1])
    is_edge[::MOST_TARGETS] = True
    edges = is_edge.nonzero()[0]
    firsts, unread = edges[:-1], int(sizes.sum())
    reads = np.column_stack(
        [owners[firsts], table.ctypes.data + table.strides[0] * firsts, edges[1:] - firsts, offsets[firsts]]
    )
    for file, its_reads in groupby(reads.tolist(), lambda read: files[read[0]]):
        with suppress(OSError):
            descriptor = os.open(file.path, os.O_RDONLY)  # `File.open` makes twice the system calls.
            try:
                for _, address, count, offset in its_reads:
                    unread -= _preadv(descriptor, address, count, offset)
            finally:
                os.close(descriptor)
    if unread:  # Something failed or was short. The usual way either gets the bytes, or says why not.
        for owner, offset, place, size in zip(owners, offsets, places, sizes):
            with files[owner].open() as opened:
                target.view(np.uint8)[place : place + size] = opened.array(offset, size, np.uint8)
