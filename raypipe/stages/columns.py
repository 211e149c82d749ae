"""The values of any column of parsed records, as `where` and `keep` read them."""

from typing import Any

import numpy as np
import pyarrow as pa

from raypipe.formats.partitions import partition_value
from raypipe.formats.records import Parsed, Slice
from raypipe.formats.strings import to_python
from raypipe.formats.tables.columnar import TypedReader
from raypipe.formats.tables.id_lists import USUAL_IGNORE_INDEX
from raypipe.formats.tables.kept import Values
from raypipe.formats.tables.values import look_up
from raypipe.sources.source import Source
from raypipe.util.documents import NO_TARGET, Documents


def column_values(source: Source, slice_: Slice, parsed: Parsed, name: str, as_text: bool = False) -> Values:
    """A column that the records lack has the value of the file's partition of that name, or is null."""
    table, shared = slice_.contents, None
    if name in source.partitions:
        shared = partition_value(table.file, name, "text" if as_text else source.partitions[name])
    if isinstance(parsed, pa.Table) and isinstance(table, TypedReader):
        if name in table.other_fields:
            return table.values_at(parsed, name)
        return pa.chunked_array([pa.repeat(shared, len(parsed))])
    if isinstance(parsed, pa.Table) and name in parsed.column_names:  # It is from `parse_columns`.
        # A null of JSON has no type. In a column it would get that of its neighbours, which can change a verdict.
        if shared is None and not table.is_untyped and not parsed[name].null_count:
            return parsed[name]
        values = parsed[name].to_pylist()
    else:
        values = [look_up(record, name) for record in as_dicts(parsed)]
    return values if shared is None else [shared if value is None else value for value in values]


def as_dicts(parsed: Parsed) -> list[dict[str, Any]]:
    if isinstance(parsed, pa.Table):
        return [dict(zip(parsed.column_names, values)) for values in zip(*map(to_python, parsed.columns))]
    if isinstance(parsed, Documents):
        columns = {"input_ids": parsed.tokens.astype(np.int64)}
        if (labels := parsed.token_columns.get("labels")) is not None:
            columns["labels"] = np.where(labels == NO_TARGET, USUAL_IGNORE_INDEX, labels.astype(np.int64))
        bounds = zip(parsed.offsets[:-1].tolist(), parsed.offsets[1:].tolist())
        return [{name: column[start:stop] for name, column in columns.items()} for start, stop in bounds]
    return parsed
