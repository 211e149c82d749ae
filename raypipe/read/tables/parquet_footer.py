"""A Parquet file's footer: reading it, checking what would crash Arrow, and one field that pyarrow does not show."""

import io
from functools import lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.read.storage.files import File
from raypipe.read.tables import thrift

MAGIC, _ENCRYPTED_MAGIC = b"PAR1", b"PARE"
_SIZE_STATISTICS = 16  # In ColumnMetaData. Its first field is the size.
_TOTAL_COMPRESSED_SIZE = 7
_NEXT_IS_I64 = b"\x16"


@lru_cache(64)
def read_footer(file: File) -> tuple[pq.FileMetaData, bytes]:
    """Parsed, and as it is stored. Having Arrow write it out again crashes on one that mentions encryption."""
    with file.open() as opened:
        end = opened.array(file.size - 8, 8, "u1").tobytes()
        if end.endswith(_ENCRYPTED_MAGIC):
            raise file.fault("has an encrypted footer, and raypipe takes no keys. Read a decrypted copy.")
        if not end.endswith(MAGIC):
            raise file.fault("is truncated, still being written, or not Parquet: it has no Parquet footer.")
        size = int.from_bytes(end[:4], "little")
        encoded = opened.array(file.size - 8 - size, size, "u1").tobytes() + end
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


class DecodedSizes:
    """Of column chunks of strings. A dictionary can hide gigabytes, so writers since 2024 record the true size."""

    def __init__(self, footer: bytes) -> None:
        self._data, self._at = footer, 0

    def of(self, chunk: pq.ColumnChunkMetaData) -> int:
        """Ask in the footer's order. Parsing all of it would be slow, so a chunk is found by its two stored sizes."""
        stored = chunk.total_uncompressed_size
        mark = b"".join(_NEXT_IS_I64 + thrift.encode(abs(size)) for size in (stored, chunk.total_compressed_size))
        if chunk.physical_type != "BYTE_ARRAY" or (found := self._data.find(mark, self._at)) < 0:
            return stored
        reader = thrift.Reader(self._data, found + len(mark))
        try:
            size = max(reader.struct(_TOTAL_COMPRESSED_SIZE)[_SIZE_STATISTICS][1], stored)
        except thrift.ERRORS:  # The field is missing, or the mark was part of something else.
            size = stored
        self._at = found + len(mark)
        return size
