"""What a table holds, whatever its chunks, the order of its columns, and Arrow's types for its values.

States know an object by this digest, and windows are planned by this size, so neither may ever change.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.util.arrays import Array, string_bytes
from raypipe.util.digest import digest

_STRINGS = pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()
_LISTS = pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, pa.ListViewArray, pa.LargeListViewArray
_NUMBER_BYTES = 4

Leaf = tuple[tuple[str, ...], Array]
"""A leaf is a flat part of a column, such as the lengths of its lists, under the path that leads to that part."""


def digest_content(tables: Iterable[pa.Table]) -> tuple[str, int]:
    """Gives the digest and the size of these tables' rows, end to end."""
    hashes, size = defaultdict[tuple[str, ...], "hashlib._Hash"](hashlib.sha256), 0
    for table in tables:
        for path, values in _leaves_of(table):
            hashes[path].update(values.data)
            size += _size_of(values)
    return digest(sorted((path, its.hexdigest()) for path, its in hashes.items())), size


def content_size(table: pa.Table) -> int:
    return sum(_size_of(values) for _, values in _leaves_of(table))


def _size_of(values: Array) -> int:
    return 0 if values.dtype == bool else len(values) * min(values.itemsize, _NUMBER_BYTES)


def _leaves_of(table: pa.Table) -> Iterator[Leaf]:
    for name, column in zip(table.column_names, table.combine_chunks().columns):
        yield from (leaf for chunk in column.chunks for leaf in _leaves(chunk, (name,)) if len(leaf[1]))


def _leaves(array: pa.Array, path: tuple[str, ...]) -> Iterator[Leaf]:
    if isinstance(array, pa.ExtensionArray):
        array, path = array.storage, (*path, array.type.extension_name)
    if isinstance(array, pa.DictionaryArray):
        words = array.dictionary
        array = (words.cast(pa.large_binary()) if words.type in _STRINGS else words).take(array.indices)
    if array.type in _STRINGS:
        array = array.cast(pa.large_binary())
    elif isinstance(array, pa.MapArray):
        array = array.cast(pa.list_(array.type.field(0)))
    nulls = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else np.zeros(len(array), bool)
    yield (*path, "nulls"), nulls
    if array.type == pa.large_binary():
        data, offsets = string_bytes(array.drop_null())
        yield (*path, "bytes"), data
        yield (*path, "sizes"), np.diff(offsets)
    elif isinstance(array, _LISTS):
        yield (*path, "lengths"), pc.list_value_length(array).drop_null().to_numpy().astype("<i8")
        yield from _leaves(array.flatten(), (*path, "items"))
    elif isinstance(array, pa.StructArray):
        for field, values in zip(array.type, array.flatten()):
            yield from _leaves(values, (*path, "field", field.name))
    elif pa.types.is_integer(array.type):
        yield (*path, "integers"), array.drop_null().to_numpy().astype("<i8")
    elif pa.types.is_floating(array.type):
        yield (*path, "floats"), array.drop_null().to_numpy().astype("<f8")
    elif pa.types.is_temporal(array.type) and not pa.types.is_interval(array.type):
        ticks = array.drop_null().view(f"int{array.type.bit_width}")
        yield (*path, str(array.type)), ticks.to_numpy().astype("<i8")
    else:
        text = "".join(f"{value!r}\n" for value in array.to_pylist() if value is not None)
        yield (*path, "values"), np.frombuffer(text.encode(), np.uint8)
