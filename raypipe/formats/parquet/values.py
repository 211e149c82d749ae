"""Decode Parquet pages by showing them to Arrow as a file in memory, with one flat column that has no levels."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.formats.parquet.footer import MAGIC
from raypipe.formats.parquet.pages import DATA_PAGE, DETAILS, DICTIONARY_PAGE, RLE, Page, require
from raypipe.formats.tables import thrift
from raypipe.formats.tables.thrift import I64
from raypipe.util.arrays import Array, join

_TYPES = {"BOOLEAN": 0, "INT32": 1, "INT64": 2}
_PLAIN = 0
_BATCH_VALUES = 2**19


def decode(dictionary: Page | None, pages: list[Page], physical_type: str) -> Iterator[Array]:
    """The pages' values, in batches that reuse each other's memory."""
    require(all(page.count for page in pages))  # Arrow takes an empty page for the end.
    reader, left = pq.ParquetReader(), sum(page.count for page in pages)
    reader.open(pa.BufferReader(_flat_file(dictionary, pages, _TYPES[physical_type])))
    for batch in reader.iter_batches(_BATCH_VALUES, [0], use_threads=False):
        left -= len(batch)
        yield np.asarray(batch.column(0))
    require(not left)


def _flat_file(dictionary: Page | None, pages: list[Page], type_code: int) -> pa.Buffer:
    """An uncompressed Parquet file with these pages as its one required column."""
    parts: list[bytes | memoryview] = []
    for page in [dictionary, *pages] if dictionary else pages:
        kind, details = DICTIONARY_PAGE, {1: page.count, 2: page.encoding}
        if page is not dictionary:
            kind, details = DATA_PAGE, details | {3: RLE, 4: RLE}
        size = len(page.values)
        parts += [thrift.encode({1: kind, 2: size, 3: size, DETAILS[kind]: details}), page.values]
    count, size = I64(sum(page.count for page in pages)), I64(sum(map(len, parts)))
    schema = [{4: b"root", 5: 1}, {1: type_code, 3: 0, 4: b"v"}]  # One child; required.
    chunk = {1: type_code, 2: [_PLAIN], 3: [b"v"], 4: 0, 5: count, 6: size, 7: size, 9: I64(len(MAGIC))}
    row_group = {1: [{2: I64(0), 3: chunk}], 2: size, 3: count}
    footer = thrift.encode({1: 1, 2: schema, 3: count, 4: [row_group]})
    parts = [MAGIC, *parts, footer, len(footer).to_bytes(4, "little"), MAGIC]
    return pa.py_buffer(join([np.frombuffer(part, np.uint8) for part in parts]))
