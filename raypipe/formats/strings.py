"""Arrow columns as checked strings or as Python values, whatever type their writer gave them."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from raypipe.errors import SampleError
from raypipe.formats.records import check_record_sizes
from raypipe.util.arrays import single_chunk, string_bytes

_STRINGS = pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()


def is_string(datatype: pa.DataType) -> bool:
    return (datatype.value_type if pa.types.is_dictionary(datatype) else datatype) in _STRINGS


def is_list(datatype: pa.DataType) -> bool:
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType
    return isinstance(datatype, lists)


def to_strings(column: pa.ChunkedArray) -> pa.Array:
    """Checks a column of any type of string, and gives it as large strings."""
    binary = single_chunk(column.cast(pa.large_binary()))
    check_record_sizes(np.diff(string_bytes(binary)[1]))
    try:
        return binary.cast(pa.large_string())
    except pa.ArrowInvalid:
        for index, data in enumerate(binary.to_pylist()):
            try:
                (data or b"").decode()
            except UnicodeDecodeError as error:
                raise SampleError(index, explain_not_utf8(error)) from None
        raise


def to_values(column: pa.ChunkedArray) -> list[Any]:
    """Gives a column as Python values, with whatever is of Arrow's JSON type parsed."""
    if is_string(column.type):
        return to_strings(column).to_pylist()
    if pa.types.is_primitive(column.type.value_type if is_list(column.type) else column.type):
        return column.to_pylist()
    values = []
    for index, value in enumerate(column.to_pylist()):
        try:
            values.append(_plain(value, column.type))
        except ValueError as error:
            raise SampleError(index, f"is not valid JSON in a column of JSON type: {error}.") from None
    return values


def to_python(column: pa.ChunkedArray) -> list[Any]:
    """Bytes stay bytes, as a column that is not trained on may hold an image."""
    is_bytes = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
    try:
        return column.to_pylist() if is_bytes else to_values(column)
    except (OverflowError, ValueError):
        for index in range(len(column)):
            try:
                column[index].as_py()
            except (OverflowError, ValueError) as error:
                raise SampleError(index, f"has a {column.type} that Python cannot hold: {error}.") from None
        raise


def _plain(value: Any, datatype: pa.DataType) -> Any:
    if value is None:
        return None
    if isinstance(datatype, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(datatype):
        # A struct column gives every object the keys of all the others, and a chat template would print them.
        return {key: _plain(item, datatype[key].type) for key, item in value.items() if item is not None}
    if pa.types.is_map(datatype):
        return {key: _plain(item, datatype.item_type) for key, item in value}
    return [_plain(item, datatype.value_type) for item in value] if is_list(datatype) else value


def explain_not_utf8(error: UnicodeDecodeError) -> str:
    if b"\xed\xa0" <= error.object[error.start : error.start + 2] <= b"\xed\xbf":
        return f"is not UTF-8 at byte {error.start}: it has a lone surrogate. Replace that, as with U+FFFD."
    return f"is not UTF-8 at byte {error.start}. Save it as UTF-8."


def copy_alone(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Makes a copy that holds nothing of the larger batch that it was cut from, as dictionaries and views would."""
    batch = pa.concat_batches([batch])
    for keeps_dictionaries in True, False:  # Arrow cannot decode a dictionary of views, such as Polars makes.
        types = [_unshared(datatype, keeps_dictionaries) for datatype in batch.schema.types]
        plain = pa.schema(zip(batch.schema.names, types))  # With nulls allowed.
        batch = batch if batch.schema == plain else batch.cast(plain)
    return batch


def _unshared(datatype: pa.DataType, keeps_dictionaries: bool) -> pa.DataType:
    if pa.types.is_dictionary(datatype):
        values = _unshared(datatype.value_type, keeps_dictionaries)
        return pa.dictionary(datatype.index_type, values, datatype.ordered) if keeps_dictionaries else values
    if pa.types.is_struct(datatype):
        return pa.struct([field.with_type(_unshared(field.type, keeps_dictionaries)) for field in datatype])
    if (
        isinstance(datatype, pa.ListType | pa.LargeListType)
        and (item := _unshared(datatype.value_type, keeps_dictionaries)) != datatype.value_type
    ):
        return pa.large_list(item)
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(datatype, datatype)
