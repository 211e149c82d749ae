"""A quick way to read a Parquet column chunk of integer lists.

Arrow spends most of its time on the two levels that a list column has for each value. Here the rows are found from the
levels' runs, and Arrow decodes the values alone, as a flat column.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.read.storage.files import OpenFile
from raypipe.read.tables import thrift
from raypipe.read.tables.parquet_pages.levels import find_rows
from raypipe.read.tables.parquet_pages.pages import Page, read_pages, require
from raypipe.read.tables.parquet_pages.values import decode
from raypipe.util.arrays import Array, allocate, as_type, id_dtype, to_arrow

_LEAST_VALUES, _LEAST_ROW_VALUES = 2**18, 128


def is_worthwhile(num_rows: int, num_values: int) -> bool:
    """Arrow is as quick on a small row group, or on short rows."""
    return num_values >= max(_LEAST_VALUES, _LEAST_ROW_VALUES * num_rows)


def read_lists(opened: OpenFile, footer: pq.FileMetaData, part: int, leaf: int, field: pa.Field) -> pa.Array | None:
    """A row group's lists, with narrow items, and empty where they are null.

    None for whatever is unusual or damaged, so that Arrow's reader has the last word on it.
    """
    with suppress(*thrift.ERRORS, OSError, pa.ArrowException):
        row_group, column = footer.row_group(part), footer.schema.column(leaf)
        chunk, empty, defined = row_group.column(leaf), int(field.nullable), column.max_definition_level
        require(isinstance(field.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType))
        require(column.max_repetition_level == 1 and defined == empty + 1 + field.type.value_field.nullable)
        require(not footer.created_by.startswith("parquet-cpp version"))  # It called compressed pages uncompressed.
        dictionary, pages = read_pages(opened, chunk)
        offsets, counts = find_rows(pages, row_group.num_rows, empty, defined)
        require(not isinstance(field.type, pa.FixedSizeListType) or (np.diff(offsets) == field.type.list_size).all())
        pages = [Page(count, page.encoding, page.values) for count, page in zip(counts.tolist(), pages)]
        items = _narrowed(decode(dictionary, pages, chunk.physical_type), offsets[-1], field.type.value_type)
        return pa.LargeListArray.from_arrays(to_arrow(offsets), to_arrow(items))
    return None


def _narrowed(batches: Iterator[Array], count: int, datatype: pa.DataType) -> Array:
    """The batches end to end, as uint16 or int32 if that holds them."""
    declared = np.dtype(np.uint8 if pa.types.is_boolean(datatype) else str(datatype))
    items, at, low, high = allocate(count, np.uint16), 0, 0, 0
    for stored in batches:
        batch = as_type(stored, declared)  # Unsigned numbers are stored as signed ones, and small ones as int32.
        bits = int(np.bitwise_or.reduce(batch))  # One pass tells the sign, and if there is none, the width.
        low, high = (low, max(high, bits)) if bits >= 0 else (min(low, int(batch.min())), max(high, int(batch.max())))
        dtype = declared if low < -(2**31) or high >= 2**31 else np.int32 if low < 0 else id_dtype(high)
        if dtype != items.dtype:
            earlier, items = items[:at], allocate(count, dtype)
            items[:at] = earlier
        items[at : at + len(batch)] = batch
        at += len(batch)
    return items
