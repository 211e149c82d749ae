"""Many reads of a local file in one call. Each read from Python takes the GIL from the thread that builds batches."""

from typing import Any

from numba import types

from raypipe.util.arrays import Array
from raypipe.util.compiled import compiled

_pread: Any = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.intp, types.int64))


@compiled
def read_into(target: Array, descriptor: int, runs: Array) -> int:
    """A run is its byte offset in the file, its size, and its place among the target's bytes.

    It stops at a run that fails or comes short, and gives how many were read before that.
    """
    for number, (offset, size, place) in enumerate(runs):
        part = target[place : place + size]
        if _pread(descriptor, part.ctypes.data, len(part), offset) != size:
            return number
    return len(runs)
