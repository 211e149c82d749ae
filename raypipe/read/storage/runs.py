"""Runs of numbers from many files, read straight into one array."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from raypipe.read.storage.files import File, OpenFile
from raypipe.util.arrays import Array, allocate
from raypipe.util.threads import in_parallel

ReadRuns = Callable[[list[int], list[int], Any], Array]
"""From each run's byte offset and count, and their type, to the runs end to end."""
Targets = list[tuple[int, memoryview]]
"""Buffers, each with the byte offset that it is filled from."""

_GAP_BYTES, _REQUEST_BYTES = 2**16, 2**22
"""Fetching a smaller gap costs less than another request. A larger request would leave other threads idle."""


@contextmanager
def open_each(files: Sequence[File]) -> Iterator[ReadRuns]:
    """For runs that each have their own file. If that is always the same local one, it is opened once for all reads."""
    if not files[0].scheme and files.count(files[0]) == len(files):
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
    by_file: dict[File, Targets] = {}
    for file, offset, count in zip(files, byte_offsets, counts):
        by_file.setdefault(file, []).append((offset, unread[: count * width]))
        unread = unread[count * width :]
    requests = []
    for file, targets in by_file.items():  # One file is open at a time, as there may be thousands.
        if file.scheme:
            requests += [(file, near) for near in _group_near(targets)]
        else:
            with nullcontext(only) if only else file.open() as opened:
                opened.fill(targets)
    in_parallel(lambda request: _fetch(*request), requests)
    return numbers


def _group_near(targets: Targets) -> list[Targets]:
    groups, stop = list[Targets](), 0
    for offset, target in sorted((each for each in targets if len(each[1])), key=itemgetter(0)):
        if not groups or offset > stop + _GAP_BYTES or offset + len(target) > groups[-1][0][0] + _REQUEST_BYTES:
            groups.append([])
        groups[-1].append((offset, target))
        stop = max(stop, offset + len(target))
    return groups


def _fetch(file: File, targets: Targets) -> None:
    start, stop = targets[0][0], max(offset + len(target) for offset, target in targets)
    with file.open() as opened:
        data = opened.view(start, stop - start)
    for offset, target in targets:
        target[:] = data[offset - start :][: len(target)]
