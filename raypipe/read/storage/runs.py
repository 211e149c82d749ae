"""Runs of numbers from many files, read straight into one array."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from raypipe.read.storage.files import File, OpenFile
from raypipe.util.arrays import Array, allocate

ReadRuns = Callable[[list[int], list[int], Any], Array]
"""From each run's byte offset and count, and their type, to the runs end to end."""


@contextmanager
def open_each(files: Sequence[File]) -> Iterator[ReadRuns]:
    """For runs that each have their own file. If that is always the same one, it is opened once for all reads."""
    if files.count(files[0]) == len(files):
        with files[0].open() as opened:
            yield partial(_read_runs, files, opened)
    else:
        yield partial(_read_runs, files, None)


def _read_runs(
    files: Sequence[File], only: OpenFile | None, byte_offsets: list[int], counts: list[int], dtype: Any
) -> Array:
    width = np.dtype(dtype).itemsize
    for file, offset, count in zip(files, byte_offsets, counts):
        file.check_holds(offset, count * width)  # First, so that no damaged index can make us allocate beyond the file.
    numbers = allocate(sum(counts), dtype)
    unread = numbers.view(np.uint8).data
    by_file: dict[File, list[tuple[int, memoryview]]] = {}
    for file, offset, count in zip(files, byte_offsets, counts):
        by_file.setdefault(file, []).append((offset, unread[: count * width]))
        unread = unread[count * width :]
    for file, targets in by_file.items():  # One file is open at a time, as there may be thousands.
        with nullcontext(only) if only else file.open() as opened:
            opened.fill(targets)
    return numbers
