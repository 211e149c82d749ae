"""Finding and parsing many rows of CSV at once, with NumPy and Arrow.

A function gives None if the rows are unusual or faulty. The caller then takes them one at a time.
"""

import codecs

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raypipe.formats.tables.found import (
    CARRIAGE_RETURN,
    LINE_FEED,
    QUOTE,
    RawRecords,
    content_ends,
    cut_text,
    has_lone_return,
    is_among,
)
from raypipe.util.arrays import Array, offsets_of, single_chunk, string_bytes


def split_rows(text: bytes, start: int, delimiter: str, is_quoted: bool) -> tuple[RawRecords, Array] | None:
    """Gives the whole rows from `start` on, and a mask that is true for all blank rows and perhaps for some others."""
    data = np.frombuffer(text, np.uint8, max(text.rfind(b"\n") + 1 - start, 0), start)
    syntax = f"{delimiter}\r\n".encode("latin-1") + b'"' * is_quoted
    places = np.flatnonzero(is_among(data, syntax))
    marks = data[places]
    is_quote = marks == QUOTE
    is_inside = np.logical_xor.accumulate(is_quote)
    # A quote that opens a field follows other syntax, and one that closes it is followed by some. A doubled quote
    # closes the field and opens it again. Index -1 is the last line feed, so the first byte follows syntax too.
    opening, closing = np.flatnonzero(is_quote & is_inside), places[is_quote & ~is_inside]
    before, breaks = data[places[opening] - 1], places[marks == LINE_FEED]
    if not (is_among(before, syntax).all() and is_among(data[closing + 1], syntax).all()):
        return None
    if has_lone_return(data, places[marks == CARRIAGE_RETURN]):
        return None
    line_starts = np.concatenate([[0], breaks + 1])[:-1]
    suspects = line_starts[data[line_starts] == codecs.BOM_UTF8[0]].tolist()
    if any(text.startswith(codecs.BOM_UTF8, start + at) for at in suspects):
        return None
    is_content = is_inside & ~is_quote & (marks != CARRIAGE_RETURN)
    is_content[opening[before == QUOTE]] = True
    row_ends = np.flatnonzero((marks == LINE_FEED) & ~is_inside)
    offsets = np.concatenate([[0], places[row_ends] + 1])
    sizes = np.diff(offsets - offsets_of(~is_content)[np.concatenate([[0], row_ends + 1])])
    lines, firsts, ends = breaks.searchsorted(offsets), offsets[:-1], content_ends(data, offsets[1:])
    probes = data[np.stack([firsts, np.minimum(firsts + 1, offsets[1:] - 1), np.maximum((firsts + ends) // 2, firsts)])]
    rows = RawRecords(lines[:-1], cut_text(data, offsets), sizes, start + offsets[1:], lines[1:])
    return rows, np.logical_and.reduce(is_among(probes, syntax + b" \t"))


def read_fields(
    texts: pa.Array, width: int, wanted: dict[str, int | None], delimiter: str, is_quoted: bool
) -> dict[str, pa.ChunkedArray] | None:
    """Parses rows of `width` fields. `wanted` maps each column's name to its index in a row, or to None for nulls."""
    data = string_bytes(texts)[0]
    read = {str(place): pa.large_string() for place in wanted.values() if place is not None}
    size, names = min(len(data) + 1, 2**31 - 1), list(map(str, range(width)))
    try:
        texts.cast(pa.large_string())  # This checks that all fields are UTF-8.
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(data)),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=size, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, quote_char=is_quoted and '"', newlines_in_values=True),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=read, include_columns=list(read)),
        )
    except pa.ArrowException:
        return None
    nulls = pa.chunked_array([pa.nulls(len(texts))])
    columns = {name: nulls if place is None else _with_line_feeds(table[str(place)]) for name, place in wanted.items()}
    return columns if len(table) == len(texts) else None


def _with_line_feeds(column: pa.ChunkedArray) -> pa.ChunkedArray:
    has_returns = (string_bytes(single_chunk(column))[0] == CARRIAGE_RETURN).any()
    return pc.replace_substring(column, "\r\n", "\n") if has_returns else column
