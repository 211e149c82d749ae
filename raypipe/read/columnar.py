"""What Parquet and Arrow share: typed columns, in parts that can only be decoded from their start."""

from abc import abstractmethod

import numpy as np
import pyarrow as pa

from raypipe.arrays import edges_of, run_of
from raypipe.read import shard
from raypipe.read.columns import TableShard
from raypipe.segments import Segments


class ColumnarShard(TableShard):
    def set_parts(self, parts: list[tuple[int, int]]) -> None:
        """From each part's records and bytes. A part is one group, unless it is too large to hold in memory."""
        self._part_edges = edges_of(np.array([count for count, _ in parts], np.int64))
        self.set_groups([group for part in parts for group in self._cut(*part)])

    def load(self, start: int, stop: int) -> pa.Table:
        """A group's records as they are stored, unchecked."""
        part = int(run_of(self._part_edges, start))
        return self._load(part, start - int(self._part_edges[part]), stop - start)

    def _read(self, start: int, stop: int) -> pa.Table | Segments:
        with self.file.blamed():
            return self.from_table(self.load(start, stop))

    @abstractmethod
    def _load(self, part: int, skip: int, count: int) -> pa.Table: ...

    def _cut(self, count: int, size: int) -> list[tuple[int, int]]:
        if size > max(count, 1) * 4 * shard.RECORD_LIMIT:
            raise self.file.fault(f"has {count} records in {size} bytes, {shard.OVER_LIMIT}")
        if size <= shard.UNCUT_BYTES:
            return [(count, size)]
        self.is_cut = True
        each = max(count * shard.UNCUT_BYTES // (2 * size), 1)
        return [(min(each, count - first), size * min(each, count - first) // count) for first in range(0, count, each)]
