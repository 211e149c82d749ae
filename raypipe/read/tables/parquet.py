"""Parquet. A piece is a row group."""

import io
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.read.shard import ReadSettings
from raypipe.read.storage.files import File, OpenFile
from raypipe.read.tables.columnar import ColumnarShard
from raypipe.read.tables.parquet_pages import is_worthwhile, read_lists
from raypipe.read.tables.parquet_pages.pages import MAGIC
from raypipe.read.tables.parquet_sizes import DecodedSizes
from raypipe.util import order_constants

_BATCH_BYTES = 2**24
_ENCRYPTED_MAGIC = b"PARE"


class ParquetShard(ColumnarShard):
    def __init__(self, file: File, settings: ReadSettings) -> None:
        super().__init__(file, "parquet", settings)
        footer, encoded = _read_footer(file)
        self.num_samples = footer.num_rows
        self.use_schema(footer.schema.to_arrow_schema())
        _check_chunks(footer, list(self.columns.values()))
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
        self._is_quick = np.zeros(len(parts), bool)
        """For each row group, whether to try `read_lists` before Arrow's reader."""
        if self.kind == "tokens":
            if not self.is_cut and len(leaves) == len(self._leaves) == len(set(self.columns.values())) > 0:
                self._is_quick[:] = [is_worthwhile(count, size // (id_bytes * len(leaves))) for count, size in parts]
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
        with self.file.open() as opened:
            if self._is_quick[part] and (table := self._load_lists(opened, part)) is not None:
                return table.slice(skip, count)
            reader = pq.ParquetFile(
                opened.handle,
                metadata=_read_footer(self.file).parsed,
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

    def _load_lists(self, opened: OpenFile, part: int) -> pa.Table | None:
        footer, columns = _read_footer(self.file).parsed, {}
        if not _has_known_codecs(footer, part, list(self._leaves.values())):
            return None
        schema = footer.schema.to_arrow_schema()
        for name, leaf in self._leaves.items():
            columns[name] = read_lists(opened, footer, part, leaf, schema.field(name))
            if columns[name] is None:
                return None
        return pa.table(columns)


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


class _Unreadable(io.BytesIO):
    def read(self, size: int | None = None) -> bytes:
        raise EOFError

    def tell(self) -> int:
        return 2**62


def _check_chunks(footer: pq.FileMetaData, columns: list[str]) -> None:
    """Have Arrow plan a read of these columns, and stop it at the first byte.

    Asking for the metadata of a damaged column chunk aborts the process, whereas planning to read it raises.
    """
    if footer.num_rows:
        with suppress(EOFError):
            reader = pq.ParquetFile(_Unreadable(), metadata=footer, pre_buffer=True)
            next(reader.iter_batches(columns=columns, use_threads=False), None)


def _has_known_codecs(footer: pq.FileMetaData, part: int, leaves: list[int]) -> bool:
    """Asking for a damaged codec's name aborts, too. A buffered read looks the codecs up before its first byte."""
    reader = pq.ParquetReader()
    reader.open(_Unreadable(), metadata=footer, buffer_size=1, pre_buffer=False)
    try:
        reader.read_row_group(part, leaves, use_threads=False)
    except (EOFError, OSError, pa.ArrowException) as error:
        return isinstance(error, EOFError)
    return False


class _Footer(NamedTuple):
    parsed: pq.FileMetaData
    encoded: bytes
    """As stored. Having Arrow write it out again crashes on one that mentions encryption."""


@lru_cache(64)
def _read_footer(file: File) -> _Footer:
    with file.open() as opened:
        end = opened.array(file.size - 8, 8, "u1").tobytes()
        if end.endswith(_ENCRYPTED_MAGIC):
            raise file.fault("has an encrypted footer, and raypipe takes no keys. Read a decrypted copy.")
        if not end.endswith(MAGIC):
            raise file.fault("is truncated, still being written, or not Parquet: it has no Parquet footer.")
        size = int.from_bytes(end[:4], "little")
        encoded = opened.array(file.size - 8 - size, size, "u1").tobytes() + end
        return _Footer(pq.read_metadata(pa.BufferReader(encoded)), encoded)
