"""Parquet. A piece is a row group."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.read.shard import ReadSettings
from raypipe.read.storage.files import File
from raypipe.read.tables.columnar import ColumnarShard
from raypipe.read.tables.parquet_footer import DecodedSizes, check_chunks, read_footer
from raypipe.read.tables.parquet_pages import read_lists
from raypipe.util import order_constants

_BATCH_BYTES = 2**24


class ParquetShard(ColumnarShard):
    def __init__(self, file: File, settings: ReadSettings) -> None:
        super().__init__(file, "parquet", settings)
        footer, encoded = read_footer(file)
        self.num_samples = footer.num_rows
        self.use_schema(footer.schema.to_arrow_schema())
        check_chunks(footer, list(self.columns.values()))
        leaves = {
            number: role
            for number in range(footer.num_columns)
            for role, name in self.columns.items()
            if f"{footer.schema.column(number).path}.".startswith(f"{name}.")
        }
        self._leaves = {self.columns[role]: number for number, role in leaves.items()}
        decoded, parts, id_chunks = DecodedSizes(encoded), [], []
        id_bytes = order_constants.PARQUET_ID_BYTES
        for number in range(footer.num_row_groups):
            row_group = footer.row_group(number)
            chunks = [(row_group.column(leaf), role) for leaf, role in leaves.items()]
            if any(
                chunk.physical_type != footer.schema.column(leaf).physical_type
                for leaf, (chunk, _) in zip(leaves, chunks)
            ):
                raise file.fault(f"is damaged: row group {number} and the schema disagree on a column's type.")
            id_chunks += [chunk for chunk, role in chunks if role == "tokens" and row_group.num_rows]
            size = sum(
                id_bytes * chunk.num_values if self.kind == "tokens" else decoded.of(chunk) for chunk, _ in chunks
            )
            parts.append((row_group.num_rows, size))
        counts = [count for count, _ in parts]
        if sum(counts) != footer.num_rows or min(counts, default=0) < 0:
            raise file.fault(
                f"is damaged: its footer gives {footer.num_rows} rows, but its row groups hold {sum(counts)}."
            )
        self.set_parts(parts)
        self._batch_rows = np.array([min(max(_BATCH_BYTES * count // max(size, 1), 1), count) for count, size in parts])
        """For each row group, how many rows to decode at a time."""
        self._may_read_pages = (
            self.kind == "tokens" and not self.is_cut and len(leaves) == len(self._leaves) == len(self.columns)
        )
        if self.kind == "tokens":
            self._use_statistics([chunk.statistics for chunk in id_chunks])

    def _use_statistics(self, statistics: list[pq.Statistics | None]) -> None:
        known = [entry for entry in statistics if entry is not None and entry.has_null_count]
        if len(known) == len(statistics):
            self.num_tokens = sum(entry.num_values for entry in known)
        bounds = [bound for entry in known if entry.has_min_max for bound in (entry.min, entry.max)]
        if min(bounds, default=0) < 0:
            raise self.file.fault(f"holds the negative token id {min(bounds)} in column {self.columns['tokens']!r}.")
        self.largest_id = max(bounds, default=None)

    def _load(self, part: int, skip: int, count: int) -> pa.Table:
        footer, _ = read_footer(self.file)
        with self.file.open() as opened:
            if self._may_read_pages and (table := read_lists(opened, footer, part, self._leaves)) is not None:
                return table.slice(skip, count)
            reader = pq.ParquetFile(
                opened.handle,
                metadata=footer,
                pre_buffer=bool(self.file.scheme) and not self.is_cut,
                buffer_size=_BATCH_BYTES if self.is_cut else 0,
                page_checksum_verification=True,
            )
            columns = list(set(self.columns.values()))
            batches = reader.iter_batches(int(self._batch_rows[part]), [part], columns, use_threads=False)
            kept = _slice_batches(batches, skip, count)
            if sum(map(len, kept)) != count:
                raise self.file.fault(f"is damaged: row group {part} holds fewer rows than its footer says.")
            return pa.Table.from_batches(kept)


def _slice_batches(batches: Iterable[pa.RecordBatch], skip: int, count: int) -> list[pa.RecordBatch]:
    kept = []
    for batch in batches:
        if skip < len(batch):
            kept.append(batch.slice(skip, count))
            count -= len(kept[-1])
        skip = max(skip - len(batch), 0)
        if not count:
            break
    return kept
