"""What the tables share that can give any run of their rows at little cost."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import pairwise

import pyarrow as pa

from raypipe.formats.reader import Totals
from raypipe.formats.scans import Scanner
from raypipe.formats.slices import StoredBatch
from raypipe.formats.strings import copy_alone
from raypipe.formats.tables.columnar import TypedReader
from raypipe.objects.content import content_size
from raypipe.util import order_constants

_BATCH_BYTES = 2**22


class SeekableReader(TypedReader):
    @abstractmethod
    def describe(self) -> tuple[pa.Schema, int]:
        """Gives the table's schema and its number of rows."""

    @abstractmethod
    def take(self, runs: list[range], names: list[str]) -> pa.Table:
        """Gives these columns of some runs of rows, end to end."""

    def count(self, scanner: Scanner) -> Totals:
        num_rows, record_bytes = self._measure()
        return Totals(num_rows, num_rows * record_bytes)

    def read(self, start: int, stop: int) -> pa.Table:
        return self.read_runs([range(start, stop)])

    def read_runs(self, runs: list[range]) -> pa.Table:
        return copy_rows(self.take(runs, list(dict.fromkeys(field.names[0] for field in self.stored_fields))))

    def batches(self, record: int) -> Iterator[StoredBatch]:
        num_rows, record_bytes = self._measure()
        self.check_place(record, num_rows)
        for first in range(record, num_rows, count := -(-_BATCH_BYTES // record_bytes)):
            stop = min(first + count, num_rows)
            stored = self.file.size * first // num_rows, self.file.size * stop // num_rows
            yield StoredBatch(first, self.load(first, stop).loaded, record_bytes, stored)

    def _measure(self) -> tuple[int, int]:
        """Chooses the columns. Gives the number of rows, and their mean size in some runs that are spread evenly."""
        schema, num_rows = self.describe()
        self.use_schema(schema, has_records=bool(num_rows))
        names = list(dict.fromkeys(self.fields[role].names[0] for role in self.sized_roles))
        runs, length = order_constants.MEASURED_RUNS, order_constants.MEASURED_RUN_ROWS
        starts = sorted({num_rows * run // runs for run in range(runs)} - {num_rows})
        measured = [range(start, stop)[:length] for start, stop in pairwise([*starts, num_rows])]
        size = content_size(self.take(measured, names)) // sum(map(len, measured)) if measured else 0
        return num_rows, max(size, 1)


def copy_rows(table: pa.Table) -> pa.Table:
    """Gives a table of one chunk that holds nothing of the larger one that it was cut from."""
    return pa.Table.from_batches(list(map(copy_alone, table.combine_chunks().to_batches())))
