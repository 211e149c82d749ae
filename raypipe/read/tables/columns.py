"""Which columns of a table a source reads, and how any writer's types become ours."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.errors import SampleError
from raypipe.read.shard import Kind, ReadSettings, Shard, check_record_sizes
from raypipe.read.storage.files import File
from raypipe.util.arrays import Array, allocate, offsets_of, run_of, single_chunk, string_bytes
from raypipe.util.documents import NO_TARGET, Documents

_ROLES = ("text", "tokens", "labels", "mask", "messages", "prompt", "completion")
USUAL_COLUMNS = [
    {"tokens": "input_ids"},
    {"messages": "messages"},
    {"messages": "conversations"},
    {"prompt": "prompt", "completion": "completion"},
    {"text": "text"},
]
_KINDS: dict[str, Kind] = {"tokens": "tokens", "messages": "messages", "prompt": "completions", "text": "text"}
USUAL_IGNORE_INDEX = -100


class TableShard(Shard):
    """A shard whose records have named columns."""

    def __init__(self, file: File, format_name: str, settings: ReadSettings) -> None:
        super().__init__(file, format_name)
        self._settings = settings

    def choose_columns(self, present: Sequence[str], has_label_lists: bool) -> None:
        named = {role: name for role in _ROLES if (name := getattr(self._settings.source, role)) is not None}
        if named.keys() & {"labels", "mask"}:
            named = {"tokens": "input_ids"} | named
        if named.keys() & {"prompt", "completion"}:
            named = {"prompt": "prompt", "completion": "completion"} | named
        choices = [named] if named else USUAL_COLUMNS
        found = next((dict(choice) for choice in choices if set(choice.values()) <= set(present)), None)
        if found is None and self.num_samples:
            missing = [repr(name) for name in named.values() if name not in present]
            raise self.file.fault(
                f"has no column {' or '.join(missing) or 'input_ids, messages, prompt and completion, or text'}. "
                f"Its columns are {list(present)}. Name the right one in the source, as in `text: content`."
            )
        self.columns = found or dict(choices[-1])
        self._is_guess = not named
        if self.columns.keys() == {"tokens"} and has_label_lists:  # One label for each record is something else.
            self.columns["labels"] = "labels"
        if "messages" in self.columns and "tools" in present:
            self.columns["tools"] = "tools"
        if repeated := [name for name in self.columns.values() if present.count(name) > 1]:
            raise self.file.fault(f"has several columns called {repeated[0]!r}. Rename all but one.")
        self.kind = next(kind for role, kind in _KINDS.items() if role in self.columns)
        self.has_labels = self.kind != "text" and self.columns.keys() != {"tokens"}

    def use_schema(self, schema: pa.Schema) -> None:
        self.choose_columns(schema.names, any(field.name == "labels" and _is_list(field.type) for field in schema))
        for role, name in self.columns.items():
            if self.num_samples and (wanted := type_fault(role, schema.field(name).type)):
                raise self.file.fault(
                    f"has column {name!r} of type {str(schema.field(name).type)!r}, but `{role}` needs {wanted}."
                )

    def from_table(self, table: pa.Table) -> pa.Table | Documents:
        return self.from_columns({role: table[name] for role, name in self.columns.items()})

    def from_columns(self, columns: Mapping[str, pa.ChunkedArray]) -> pa.Table | Documents:
        if self.kind == "tokens":
            return _to_documents(columns, self._settings.ignore_index)
        strings = {role: _to_strings(column) for role, column in columns.items()}
        if self.kind == "messages":
            strings.setdefault("tools", pa.nulls(len(strings["messages"]), pa.large_string()))
        return pa.table(strings)


def type_fault(role: str, datatype: pa.DataType) -> str | None:
    """What the role needs, if this type cannot serve it."""
    if pa.types.is_null(datatype):
        return None
    if role in ("messages", "tools"):
        return None if _is_list(datatype) or _is_string(datatype) else "lists of objects, or JSON text"
    if role in ("text", "prompt", "completion"):
        return None if _is_string(datatype) else "strings"
    item = datatype.value_type if _is_list(datatype) else pa.string()
    fits = pa.types.is_integer(item) or pa.types.is_null(item) or (role == "mask" and pa.types.is_boolean(item))
    return None if fits else "lists of integers"


def _is_list(datatype: pa.DataType) -> bool:
    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(datatype, lists)


def _is_string(datatype: pa.DataType) -> bool:
    if pa.types.is_dictionary(datatype):
        datatype = datatype.value_type
    return datatype in (
        pa.string(),
        pa.large_string(),
        pa.string_view(),
        pa.binary(),
        pa.large_binary(),
        pa.binary_view(),
    )


def _to_strings(column: pa.ChunkedArray) -> pa.Array:
    if _is_list(column.type):
        values = [
            None if value is None else json.dumps(_drop_nulls(value), default=str) for value in column.to_pylist()
        ]
        return pa.array(values, pa.large_string())
    binary = single_chunk(column.cast(pa.large_binary()))
    check_record_sizes(np.diff(string_bytes(binary)[1]))
    try:
        return binary.cast(pa.large_string())
    except pa.ArrowInvalid:
        for index, data in enumerate(binary.to_pylist()):
            try:
                (data or b"").decode()
            except UnicodeDecodeError as error:
                raise SampleError(index, f"is not UTF-8 at byte {error.start}. Save the text as UTF-8.") from None
        raise


def _drop_nulls(value: object) -> object:
    """A struct column gives every object the keys of all the others, and a chat template would print them."""
    if isinstance(value, dict):
        return {key: _drop_nulls(item) for key, item in value.items() if item is not None}
    return [_drop_nulls(item) for item in value] if isinstance(value, list) else value


def _to_documents(columns: Mapping[str, pa.ChunkedArray], ignore_index: int) -> Documents:
    tokens, lengths = _flatten(columns["tokens"], "token ids")
    check_record_sizes(lengths)
    role = next((role for role in ("labels", "mask") if role in columns), None)
    if role is None:
        return Documents.of(tokens, lengths)
    values, counts = _flatten(columns[role], role)
    if len(unequal := np.flatnonzero(counts != lengths)):
        index = unequal[0]
        raise SampleError(index, f"has {lengths[index]} token ids but {counts[index]} entries in its {role}.")
    if role == "mask":
        wrong, rule = (values != 0) & (values != 1), "A mask holds 0 and 1 only."
        labels, ignored = _as_labels(tokens), values == 0
    else:
        labels = _as_labels(values)
        ignored = labels == USUAL_IGNORE_INDEX
        if ignore_index != USUAL_IGNORE_INDEX:
            ignored |= labels == ignore_index
        wrong, rule = (labels < 0) & ~ignored, f"A negative label must equal batch.ignore_index ({ignore_index})."
    if wrong.any():
        first = wrong.argmax()
        raise SampleError(run_of(offsets_of(lengths), first), f"has {values[first]} in its {role}. {rule}")
    np.copyto(labels, NO_TARGET, where=ignored)
    return Documents.of(tokens, lengths, labels=labels)


def _as_labels(values: Array) -> Array:
    """A copy with room for negative numbers."""
    labels = allocate(len(values), np.int32 if np.can_cast(values.dtype, np.int32) else np.int64)
    labels[:] = values
    return labels


def _flatten(column: pa.ChunkedArray, what: str) -> tuple[Array, Array]:
    """A list column's values and lengths. A null list is an empty one."""
    if pa.types.is_null(column.type):
        return np.zeros(0, np.uint16), np.zeros(len(column), np.int64)
    lists = single_chunk(column)
    sizes = pc.list_value_length(lists)
    lengths = to_numpy(sizes) * to_numpy(sizes.is_valid()).astype(np.int64)
    values = lists.flatten()
    if values.null_count:
        raise SampleError(
            run_of(offsets_of(lengths), to_numpy(values.is_null()).argmax()), f"has a null in its {what}."
        )
    return to_numpy(values), lengths


def to_numpy(numbers: pa.Array) -> Array:
    """The stored numbers, whatever lies under nulls. Arrow's own `to_numpy` would first import pandas."""
    if not pa.types.is_integer(numbers.type):
        numbers = numbers.cast(pa.uint8())
    dtype = np.dtype(str(numbers.type))
    return np.frombuffer(numbers.buffers()[1] or b"", dtype, len(numbers), numbers.offset * dtype.itemsize)
