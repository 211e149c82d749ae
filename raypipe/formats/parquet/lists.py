"""A quick way to read a Parquet column chunk of integer lists.

Arrow spends most of its time on the two levels that a list column has for each value. Here the rows are found from the
levels' runs, and Arrow decodes the values alone, as a flat column.
"""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.formats.parquet.footer import has_known_codecs
from raypipe.formats.parquet.pages import Page, read_pages, require
from raypipe.formats.parquet.values import decode
from raypipe.formats.tables import thrift
from raypipe.storage.files import OpenFile
from raypipe.util.arrays import Array, allocate, as_type, id_dtype

_LEAST_VALUES, _LEAST_ROW_VALUES = 2**18, 128
"""Arrow is as quick on a smaller row group, or on shorter rows."""


def read_lists(opened: OpenFile, footer: pq.FileMetaData, part: int, leaves: dict[str, int]) -> pa.Table | None:
    """Reads a row group's lists, with narrow items, and empty where null. `leaves` numbers the columns by name.

    None for whatever is small, unusual or damaged, which Arrow's own reader should then read or refuse.
    """
    with suppress(*thrift.ERRORS, OSError, pa.ArrowException):
        row_group, schema = footer.row_group(part), footer.schema.to_arrow_schema()
        least = max(_LEAST_VALUES, _LEAST_ROW_VALUES * row_group.num_rows)
        require(all(row_group.column(leaf).num_values >= least for leaf in leaves.values()))
        require(has_known_codecs(footer, part, list(leaves.values())))
        require(not footer.created_by.startswith("parquet-cpp version"))  # It called compressed pages uncompressed.
        return pa.table(
            {name: _read_column(opened, footer, part, leaf, schema.field(name)) for name, leaf in leaves.items()}
        )
    return None


def _read_column(opened: OpenFile, footer: pq.FileMetaData, part: int, leaf: int, field: pa.Field) -> pa.Array:
    from raypipe.formats.parquet.levels import find_rows  # It loads Numba.

    row_group, column = footer.row_group(part), footer.schema.column(leaf)
    chunk, empty, defined = row_group.column(leaf), int(field.nullable), column.max_definition_level
    require(isinstance(field.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType))
    require(column.max_repetition_level == 1 and defined == empty + 1 + field.type.value_field.nullable)
    dictionary, pages = read_pages(opened, chunk)
    offsets, counts = find_rows(pages, row_group.num_rows, empty, defined)
    require(not isinstance(field.type, pa.FixedSizeListType) or (np.diff(offsets) == field.type.list_size).all())
    pages = [Page(count, page.encoding, page.values) for count, page in zip(counts.tolist(), pages)]
    items = _narrowed(decode(dictionary, pages, chunk.physical_type), offsets[-1], field.type.value_type)
    return pa.LargeListArray.from_arrays(offsets, items)


def _narrowed(batches: Iterable[Array], count: int, datatype: pa.DataType) -> Array:
    """Joins the batches, as uint16 or int32 if that holds them."""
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
