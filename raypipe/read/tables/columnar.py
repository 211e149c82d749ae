"""What Parquet and Arrow share: typed columns, in parts that can only be decoded from their start."""

from abc import abstractmethod

import numpy as np
import pyarrow as pa

from raypipe.read import shard
from raypipe.read.tables.columns import TableShard
from raypipe.util import order_constants
from raypipe.util.arrays import offsets_of, run_of
from raypipe.util.documents import Documents


class ColumnarShard(TableShard):
    def set_parts(self, parts: list[tuple[int, int]]) -> None:
        """From each part's records and bytes. A part is one group, unless it is too large to hold in memory."""
        self._part_offsets = offsets_of(np.array([count for count, _ in parts], np.int64))
        self.set_groups([group for part in parts for group in self._cut(*part)])

    def load(self, start: int, stop: int) -> pa.Table:
        """A group's records as they are stored, unchecked."""
        part = int(run_of(self._part_offsets, start))
        return self._load(part, start - int(self._part_offsets[part]), stop - start)

    def _read(self, start: int, stop: int) -> pa.Table | Documents:
        with self.file.naming_errors():
            return self.from_table(self.load(start, stop))

    @abstractmethod
    def _load(self, part: int, skip: int, count: int) -> pa.Table: ...

    def _cut(self, count: int, size: int) -> list[tuple[int, int]]:
        if size > max(count, 1) * 4 * shard.RECORD_LIMIT:
            raise self.file.fault(f"has {count} records in {size} bytes, {shard.OVER_LIMIT}")
        if size <= order_constants.UNCUT_BYTES:
            return [(count, size)]
        self.is_cut = True
        each = max(count * order_constants.CUT_PIECE_BYTES // size, 1)
        return [(min(each, count - first), size * min(each, count - first) // count) for first in range(0, count, each)]
