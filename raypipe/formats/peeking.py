"""A table's first records with all of their columns, for deciding what a file is before it is opened as a shard."""

from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.formats.arrow import reader as arrow
from raypipe.formats.detect import format_by_magic, format_by_name, open_finder
from raypipe.formats.tables.strings import to_values
from raypipe.storage.compression import open_stream
from raypipe.storage.files import File


def peek_records(file: File, count: int, format_name: str = "auto") -> list[dict[str, Any]]:
    """Gives the sound ones among a file's first `count` records, and none if the file is no table.

    A file that cannot be opened raises a `DataError`.
    """
    head = file.head(8)
    if format_name == "auto":
        format_name = format_by_magic(head) or format_by_name(file.name) or ""
    records = []
    if finder := open_finder(file, format_name):
        with open_stream(file, finder.codec, buffer_size=2**16) as stream:
            for _, raw, *_ in islice(finder.find(stream, 1, True), count):
                with suppress(ValueError):
                    records.append(finder.parse(raw))
    elif format_name in ("parquet", "arrow"):
        with file.open() as opened, suppress(ValueError, OverflowError, RecursionError):
            if format_name == "parquet":
                batches = pq.ParquetFile(opened.handle, buffer_size=2**20, pre_buffer=False).iter_batches(count)
            elif head.startswith(arrow.FILE_MAGIC):
                reader = pa.ipc.open_file(opened.handle)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(opened.handle)
            for batch in islice(filter(len, batches), 1):
                (first := pa.table(batch[:count])).validate(full=True)
                records = [dict(zip(first.column_names, values)) for values in zip(*map(to_values, first.columns))]
    return records
