import errno
import os
from unittest import mock

import numpy as np
import pytest
from pyarrow import fs

from raypipe import DataError
from raypipe.storage.files import File
from raypipe.storage.gathering import open_each


def stored(path, first):
    np.arange(first, first + 1000, dtype="<u2").tofile(path)
    return File(fs.LocalFileSystem(), "", str(path), path.name, 2000, None)


def read(files, starts, counts):
    with open_each(files) as read_runs:
        return read_runs(2 * np.array(starts), np.array(counts), "<u2").tolist()


@pytest.mark.parametrize("runs", [1, 5, 30, 200])
@pytest.mark.parametrize("num_files", [1, 3])
def test_runs_come_end_to_end_in_the_order_asked_for(tmp_path, runs, num_files):
    random, files = np.random.default_rng(runs), [stored(tmp_path / str(n), 1000 * n) for n in range(num_files)]
    owners, starts, counts = (random.integers(0, high, runs) for high in (num_files, 980, 21))
    expected = [1000 * owner + start + n for owner, start, count in zip(owners, starts, counts) for n in range(count)]
    assert read([files[owner] for owner in owners], starts, counts) == expected


@pytest.mark.parametrize("runs", [2, 50])
def test_a_file_that_shrank_is_named(tmp_path, runs):
    file = stored(tmp_path / "a", 0)
    os.truncate(file.path, 1999)
    with pytest.raises(DataError, match="/a changed during the run"):
        read([file] * runs, [990] + [0] * (runs - 1), [10] * runs)


def test_a_failing_read_names_its_own_file_among_several(tmp_path):
    files = [stored(tmp_path / name, 0) for name in "ab"]
    failing = mock.patch("os.preadv", side_effect=OSError(errno.EIO, "Input/output error"))
    with failing, pytest.raises(DataError, match="/a cannot be read"):
        read(files, [0, 0], [1, 1])


@pytest.mark.parametrize(("start", "count"), [(-1, 1), (0, -1), (999, 2), (1001, 0), (2**61, 2**62)])
def test_a_run_outside_its_file_is_refused_before_memory_is_taken(tmp_path, start, count):
    with pytest.raises(DataError, match="/a is truncated or damaged"):
        read([stored(tmp_path / "a", 0)] * 2, [0, start], [1, count])
