"""Parquet. A row group is the least that can be read, unless the file has a page index."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.formats.parquet.footer import (
    MAGIC,
    DecodedSizes,
    check_chunks,
    read_footer,
    read_statistics,
    without_arrow_types,
)
from raypipe.formats.parquet.index import fetch_pages, locate_pages
from raypipe.formats.parquet.lists import read_lists
from raypipe.formats.parquet.pages import require
from raypipe.formats.parquet.sizes import PageMeter
from raypipe.formats.reader import Totals
from raypipe.formats.scans import Scanner, through_cache
from raypipe.formats.slices import Place, SliceReader, StoredBatch
from raypipe.formats.tables import expansion, thrift
from raypipe.formats.tables.columnar import ColumnarReader
from raypipe.storage.files import File, OpenFile
from raypipe.util import order_constants
from raypipe.util.arrays import run_of
from raypipe.util.threads import Check

_BATCH_BYTES = 2**24
_STREAMED_BYTES = 2**20
"""So much of a streamed file is fetched, and decoded, at a time. Many files are open at once."""
_RUN_PAGES, _LEAST_RUN_BYTES = 8, 2**22
"""A run of rows shares its first and last page with its neighbours, so it should have several, and not be tiny."""


class ParquetReader(ColumnarReader):
    names = ("parquet",)
    suffixes = ".parquet", ".pq", ".parq"
    magics = (MAGIC,)
    may_lack_suffix = True  # Hive writes such files.
    has_footer = True

    @classmethod
    def open_bytes(cls, file: File) -> int:
        return 2**24

    def count(self, scanner: Scanner) -> Totals:
        file = self.file
        footer, encoded = read_footer(file)
        self.use_schema(footer.schema.to_arrow_schema(), bool(footer.num_rows))
        check_chunks(footer, self._stored_names())
        paths = [f"{footer.schema.column(leaf).path}." for leaf in range(footer.num_columns)]
        leaves = {
            role: [leaf for leaf, path in enumerate(paths) if path.startswith(f"{'.'.join(field.names)}.")]
            for role, field in self.fields.items()
        }
        counted = sorted({leaf for role in self.sized_roles for leaf in leaves[role]})
        decoded, parts, groups = DecodedSizes(encoded), [], list(map(footer.row_group, range(footer.num_row_groups)))
        for number, group in enumerate(groups):
            for leaf in chain.from_iterable(leaves.values()):
                if group.column(leaf).physical_type != footer.schema.column(leaf).physical_type:
                    raise file.fault(f"is damaged: row group {number} and the schema disagree on a column's type.")
            sizes = (
                order_constants.PARQUET_ID_BYTES * chunk.num_values
                if chunk.physical_type != "BYTE_ARRAY" and (self.kind == "tokens" or self.settings.reads_all_columns)
                else decoded.of(chunk)
                for chunk in map(group.column, counted)
            )
            parts.append((group.num_rows, sum(sizes)))
        counts = [count for count, _ in parts]
        if sum(counts) != footer.num_rows or min(counts, default=0) < 0:
            raise file.fault(
                f"is damaged: its footer gives {footer.num_rows} rows, but its row groups hold {sum(counts)}."
            )
        if min((size for _, size in parts), default=0) < 0:
            raise file.fault("is damaged: its footer gives a row group a negative size.")
        self.check_total(sum(size for _, size in parts))
        totals = self.set_parts(parts)
        self._id_leaves: dict[str, int] = {}
        """The columns that `read_lists` may try, by name."""
        if self.kind == "tokens" and not any(isinstance(field.datatype, pa.JsonType) for field in self.fields.values()):
            filled = [group for group in groups if group.num_rows]
            chunks = {
                role: [group.column(leaf) for group in filled for leaf in leaves[role]]
                for role in leaves.keys() & {"tokens", "attention_mask"}
            }
            totals = self._use_statistics(totals, {role: read_statistics(encoded, its) for role, its in chunks.items()})
            if not (self.is_cut or self.other_fields) and all(
                len(leaves[role]) == len(field.names) == 1 for role, field in self.fields.items()
            ):
                self._id_leaves = {field.names[0]: leaves[role][0] for role, field in self.fields.items()}
        prefixes = tuple(f"{name}." for name in self._stored_names())
        self._stored_leaves = [leaf for leaf, path in enumerate(paths) if path.startswith(prefixes)]
        return totals

    def stream(self, place: Place, check_cancelled: Check) -> SliceReader:
        self.count(through_cache(self.file, self.settings))  # This reads only the footer.
        return super().stream(place, check_cancelled)

    def _stored_names(self) -> list[str]:
        return list(dict.fromkeys(".".join(field.names) for field in self.stored_fields))

    def _use_statistics(self, totals: Totals, statistics: dict[str, list[pq.Statistics | None]]) -> Totals:
        masks = statistics.get("attention_mask", [])
        has_padding = not all(entry is not None and entry.has_min_max and entry.min > 0 for entry in masks)
        if not has_padding and all(entry is not None and entry.max == 1 for entry in masks):
            self.fields.pop("attention_mask", None)  # It numbers no documents either, so it need not be read.
        known = [entry for entry in statistics["tokens"] if entry is not None and entry.has_null_count]
        if len(known) == len(statistics["tokens"]) and not has_padding:
            totals = totals._replace(tokens=sum(entry.num_values for entry in known))
        bounds = [bound for entry in known if entry.has_min_max for bound in (entry.min, entry.max)]
        if not has_padding:  # Padding may be any number.
            totals = totals._replace(
                extreme_id=min(bounds) if min(bounds, default=0) < 0 else max(bounds, default=None)
            )
        return totals

    def shows_nulls(self, column: str) -> bool:
        footer, encoded = read_footer(self.file)
        leaves = [leaf for leaf in range(footer.num_columns) if footer.schema.column(leaf).path == column]
        chunks = [footer.row_group(part).column(leaf) for part in range(footer.num_row_groups) for leaf in leaves]
        return any(entry is not None and entry.null_count for entry in read_statistics(encoded, chunks))

    def read_part(self, part: int, skip: int, count: int) -> pa.Table:
        footer, _ = read_footer(self.file)
        with self.file.open() as opened:
            if count < self._parts[part, 0] and self._has_plain_columns:
                with suppress(*thrift.ERRORS, pa.ArrowException):  # Reading from the start does without the index.
                    return self._read_pages(opened, footer, part, range(skip, skip + count))
            if self._id_leaves and (table := read_lists(opened, footer, part, self._id_leaves)) is not None:
                return table.slice(skip, count)
            pre_buffer, buffer_size = bool(self.file.scheme) and not self.is_cut, _BATCH_BYTES if self.is_cut else 0
            meter, reader = self._open_reader(opened, footer, pre_buffer=pre_buffer, buffer_size=buffer_size)
            batches = self._decode(meter, reader, part, _BATCH_BYTES)
            return pa.Table.from_batches(_slice_batches(batches, skip, count))

    def run_bytes(self) -> int:
        footer, part = read_footer(self.file)[0], int(self._parts[:, 1].argmax())
        with self.file.open() as opened, suppress(*thrift.ERRORS):
            pages = max(len(locate_pages(opened, footer, part, leaf)) - 1 for leaf in self._stored_leaves)
            if self._has_plain_columns and pages >= 2 * _RUN_PAGES:
                return max(_RUN_PAGES * int(self._parts[part, 1]) // pages, _LEAST_RUN_BYTES)
        return 0

    @property
    def _has_plain_columns(self) -> bool:
        """Whether each column that is read is one leaf. The pages of two leaves do not end at the same rows."""
        names = self._stored_names()
        return len(self._stored_leaves) == len(names) == len({field.names[0] for field in self.stored_fields})

    def _read_pages(self, opened: OpenFile, footer: pq.FileMetaData, part: int, rows: range) -> pa.Table:
        """Arrow reads each column's pages as if they were all of its chunk."""
        columns = {}
        for leaf in self._stored_leaves:
            pages = fetch_pages(opened, footer, part, leaf, rows)
            meter, reader = self._open_reader(pages.file, footer, [leaf], pre_buffer=False, buffer_size=pages.size)
            self._watch(meter, part)
            batch: pa.RecordBatch = next(
                reader.reader.iter_batches(len(pages.rows) + 1, [part], [leaf], use_threads=False), ()
            )
            require(len(batch) == len(pages.rows))
            columns[batch.schema.names[0]] = batch[0].slice(rows.start - pages.rows.start, len(rows))
        return pa.table(columns)

    def batches(self, record: int) -> Iterator[StoredBatch]:
        footer, encoded = read_footer(self.file)
        self.check_place(record, footer.num_rows)
        if any("dictionary<" in str(field.datatype) for field in self.stored_fields):
            footer = without_arrow_types(encoded)  # A dictionary would grow to hold all of a row group.
        with self.file.open() as opened:
            meter, reader = self._open_reader(opened, footer, pre_buffer=False, buffer_size=_STREAMED_BYTES)
            for part in range(run_of(self._part_offsets, record), len(self._parts)):
                first, (count, size) = int(self._part_offsets[part]), self._parts[part].tolist()
                for batch in self._decode(meter, reader, part, _STREAMED_BYTES):
                    start, stop = (self.file.size * at // footer.num_rows for at in (first, first + len(batch)))
                    yield StoredBatch(first, batch, size // count, (start, stop))
                    first += len(batch)

    def measure_parts(self) -> Iterator[tuple[float, int]]:
        with self.file.open() as opened:
            meter = PageMeter(opened, read_footer(self.file)[0], self._stored_leaves)
            for part, (count, size) in enumerate(self._parts.tolist()):
                yield meter.measure(part, expansion.file_limit(self.file.size)) if count else 0, size

    def _open_reader(
        self, opened: OpenFile, footer: pq.FileMetaData, leaves: list[int] | None = None, **options: int
    ) -> tuple[PageMeter, pq.ParquetFile]:
        meter = PageMeter(opened, footer, leaves or self._stored_leaves)
        source = pa.PythonFile(meter, "r")
        return meter, pq.ParquetFile(source, metadata=footer, page_checksum_verification=True, **options)

    def _watch(self, meter: PageMeter, part: int) -> None:
        size, stored, share = int(self._parts[part, 1]), self.file.size, 1 / len(self._parts)
        most = min(expansion.part_limit(stored * share, size), expansion.file_limit(stored))
        allowed = min(expansion.file_limit(stored, size, share), most)
        meter.watch(part, allowed, most, partial(self.check_part, part))

    def _decode(
        self, meter: PageMeter, reader: pq.ParquetFile, part: int, batch_bytes: int
    ) -> Iterator[pa.RecordBatch]:
        left, size = self._parts[part].tolist()
        self._watch(meter, part)
        batch_rows = min(max(batch_bytes * left // max(size, 1), 1), left)
        for batch in reader.iter_batches(batch_rows, [part], self._stored_names(), use_threads=False) if left else ():
            yield batch.slice(0, left)
            if (left := left - len(batch)) <= 0:
                return
        if left:
            raise self.file.fault(f"is damaged: row group {part} holds fewer rows than its footer says.")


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
