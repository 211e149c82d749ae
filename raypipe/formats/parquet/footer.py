"""A Parquet file's footer: reading it, checking what would crash Arrow, and one field that pyarrow does not show."""

import io
import re
from functools import lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.formats.tables import thrift
from raypipe.storage.files import File

MAGIC, _ENCRYPTED_MAGIC = b"PAR1", b"PARE"
_TAIL_BYTES = 2**15
"""Most footers fit, and then take one read."""
_SIZE_STATISTICS = 16  # In ColumnMetaData. Its first field is the size.
_TOTAL_COMPRESSED_SIZE = 7
_NEXT_IS_I64 = b"\x16"
_STATISTICS, _BOUNDS = 12, (1, 2, 5, 6)
_CODEC_AND_SIZES = re.compile(rb"\x15[\0-\x7f]\x16[\x80-\xff]{0,9}[\0-\x7f]((?:\x16[\x80-\xff]{0,9}[\0-\x7f]){2})")
WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12}


@lru_cache(64)
def read_footer(file: File) -> tuple[pq.FileMetaData, bytes]:
    """Gives the footer parsed and as stored.

    Having Arrow write it out again crashes on one that mentions encryption.
    """
    with file.open() as opened:
        held = max(min(_TAIL_BYTES, file.size), 8)
        tail = opened.array(file.size - held, held, "u1").tobytes()
        end = tail[-8:]
        if end.endswith(_ENCRYPTED_MAGIC):
            raise file.fault("has an encrypted footer, and raypipe takes no keys. Read a decrypted copy.")
        if not end.endswith(MAGIC):
            raise file.fault("is truncated, still being written, or not Parquet: it has no Parquet footer.")
        size = int.from_bytes(end[:4], "little")
        rest = max(size + 8 - held, 0)
        encoded = (opened.array(file.size - held - rest, rest, "u1").tobytes() + tail)[-8 - size :]
        return pq.read_metadata(pa.BufferReader(encoded)), encoded


def without_arrow_types(encoded: bytes) -> pq.FileMetaData:
    """A footer that does not tell which Arrow types the writer had, so that no column is read as a dictionary."""
    return pq.read_metadata(pa.BufferReader(encoded.replace(b"\x0cARROW:schema", b"\x0cARROW:hidden")))


class _Unreadable(io.BytesIO):
    def read(self, size: int | None = None) -> bytes:
        raise EOFError

    def tell(self) -> int:
        return 2**62


def check_chunks(footer: pq.FileMetaData, columns: list[str]) -> None:
    """Have Arrow plan a read of these columns, and stop it at the first byte.

    Asking for the metadata of a damaged column chunk aborts the process, whereas planning to read it raises.
    """
    if footer.num_rows:
        try:
            reader = pq.ParquetFile(_Unreadable(), metadata=footer, pre_buffer=True)
            next(reader.iter_batches(columns=columns, use_threads=False), None)
        except EOFError as error:
            error.__traceback__ = None  # Arrow never frees the error, and this would keep every caller's variables.


def has_known_codecs(footer: pq.FileMetaData, part: int, leaves: list[int]) -> bool:
    """Asking for a damaged codec's name aborts, too. A buffered read looks the codecs up before its first byte."""
    reader = pq.ParquetReader()
    reader.open(_Unreadable(), metadata=footer, buffer_size=1, pre_buffer=False)
    try:
        reader.read_row_group(part, leaves, use_threads=False)
    except (EOFError, OSError, pa.ArrowException) as error:
        return isinstance(error.with_traceback(None), EOFError)
    return False


def _mark(chunk: pq.ColumnChunkMetaData) -> bytes:
    """Gives a chunk's two sizes, as the footer has them."""
    sizes = chunk.total_uncompressed_size, chunk.total_compressed_size
    return b"".join(_NEXT_IS_I64 + thrift.encode(abs(size)) for size in sizes)


def read_statistics(footer: bytes, chunks: list[pq.ColumnChunkMetaData]) -> list[pq.Statistics | None]:
    """Gives None for missing or damaged statistics. Asking Arrow for ones whose bounds are cut short aborts."""
    marks = list(map(_mark, chunks))
    wanted, shortest = set(marks), dict[bytes, int]()
    for found in _CODEC_AND_SIZES.finditer(footer):
        if (mark := found[1]) in wanted:
            try:
                fields = thrift.Parser(footer, found.end()).struct(_TOTAL_COMPRESSED_SIZE, _STATISTICS)
                sizes = [len(fields[_STATISTICS][bound]) for bound in _BOUNDS if bound in fields.get(_STATISTICS, ())]
            except thrift.ERRORS:
                sizes = [0]
            shortest[mark] = min([shortest.get(mark, len(footer)), *sizes])
    return [
        chunk.statistics if shortest.get(mark, 0) >= WIDTHS.get(chunk.physical_type, 1) else None
        for chunk, mark in zip(chunks, marks)
    ]


class DecodedSizes:
    """Finds the true sizes of string columns, which writers record since 2024. A dictionary can hide gigabytes."""

    def __init__(self, footer: bytes) -> None:
        self._data, self._at = footer, 0

    def of(self, chunk: pq.ColumnChunkMetaData) -> int:
        """Ask in the footer's order. Parsing all of it would be slow, so a chunk is found by its two stored sizes."""
        stored, mark = chunk.total_uncompressed_size, _mark(chunk)
        if chunk.physical_type != "BYTE_ARRAY" or (found := self._data.find(mark, self._at)) < 0:
            return stored
        reader = thrift.Parser(self._data, found + len(mark))
        try:
            size = max(reader.struct(_TOTAL_COMPRESSED_SIZE)[_SIZE_STATISTICS][1], stored)
        except thrift.ERRORS:  # The field is missing, or the mark was part of something else.
            size = stored
        self._at = found + len(mark)
        return size
