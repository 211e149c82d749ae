"""Gathering runs of numbers from many files straight into one array."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from raypipe.storage.files import File, OpenFile
from raypipe.util.arrays import Array, allocate, offsets_of
from raypipe.util.threads import in_parallel

ReadRuns = Callable[[Array, Array, Any], Array]
"""This takes each run's byte offset and count, and the numbers' type. It gives the runs end to end."""
Targets = list[tuple[int, memoryview]]
"""Buffers, each with the byte offset that it is filled from."""

_GAP_BYTES, _REQUEST_BYTES = 2**16, 2**22
"""Fetching a smaller gap costs less than another request. A larger request would leave other threads idle."""
_OPEN_SHARE = 64
"""One call holds at most one in so many of the files that the process may open. More are opened one at a time."""


@contextmanager
def open_each(files: Sequence[File]) -> Iterator[ReadRuns]:
    """Takes one file for each run. If the files are few and local, they are opened once for all reads."""
    by_file: dict[File, list[int]] = {}
    for _, numbers in groupby(range(len(files)), list(map(id, files)).__getitem__):  # Hashing a file is slow.
        neighbours = list(numbers)
        by_file.setdefault(files[neighbours[0]], []).extend(neighbours)
    with ExitStack() as stack:
        few = by_file if len(by_file) <= os.sysconf("SC_OPEN_MAX") // _OPEN_SHARE else ()
        held = {file: stack.enter_context(file.open()) for file in few if not file.scheme}
        yield partial(_read_runs, files, by_file, held)


def _read_runs(
    files: Sequence[File],
    by_file: dict[File, list[int]],
    held: dict[File, OpenFile],
    byte_offsets: Array,
    counts: Array,
    dtype: Any,
) -> Array:
    width = np.dtype(dtype).itemsize
    # This check comes first, so that no damaged index allocates beyond the file. No product here can overflow.
    room = (np.array([file.size for file in files]) - byte_offsets) // width
    for run in np.flatnonzero((byte_offsets < 0) | (counts < 0) | (counts > room)).tolist():
        files[run].check_holds(int(byte_offsets[run]), int(counts[run]) * width)
    places = offsets_of(counts)
    numbers = allocate(places[-1], dtype)
    memory, edges = numbers.view(np.uint8).data, (places * width).tolist()
    targets = [(offset, memory[start:stop]) for offset, start, stop in zip(byte_offsets.tolist(), edges, edges[1:])]
    requests = []
    for file, own in by_file.items():
        # The runs are read in stored order, because on a mounted object store each step back costs a request.
        its = sorted((targets[run] for run in own), key=itemgetter(0))
        if file.scheme:
            requests += [(file, near) for near in _group_near(its)]
        elif opened := held.get(file):
            with file.naming_errors():
                opened.fill(its)
        else:
            with file.open() as opened:
                opened.fill(its)
    in_parallel(lambda request: _fetch(*request), requests)
    return numbers


def _group_near(targets: Targets) -> list[Targets]:
    groups, stop = list[Targets](), 0
    for offset, target in (each for each in targets if len(each[1])):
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
