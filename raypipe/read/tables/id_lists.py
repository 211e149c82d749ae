"""Columns of token ids, with their labels and masks, as documents."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.errors import SampleError
from raypipe.read.shard import check_record_sizes
from raypipe.read.tables.roles import EXTRA_COLUMNS, LOSS_MASKS
from raypipe.read.tables.strings import is_list
from raypipe.util.arrays import Array, allocate, objects, offsets_of, run_of, single_chunk, to_numpy
from raypipe.util.documents import NO_TARGET, Documents

USUAL_IGNORE_INDEX = -100
UNPADDED = "unpadded"
"""A segment column: for each record, a mask of the stored places that were no padding."""


def holds_integers(role: str, datatype: pa.DataType) -> bool:
    """Whether a column of this type can serve. A mask may hold bools, and one that is found by its name floats."""
    item = datatype.value_type if is_list(datatype) else datatype if pa.types.is_null(datatype) else pa.string()
    if role in EXTRA_COLUMNS["tokens"] and pa.types.is_floating(item):
        return True
    return pa.types.is_integer(item) or pa.types.is_null(item) or ("mask" in role and pa.types.is_boolean(item))


def to_documents(columns: Mapping[str, pa.ChunkedArray], ignore_index: int, notes_padding: bool) -> Documents:
    tokens, lengths = _flatten(columns["tokens"], "token ids")
    check_record_sizes(lengths)
    documents = Documents.of(tokens, lengths)

    def values_of(role: str) -> Array:
        values, counts = _flatten(columns[role], role)
        if role == "attention_mask" and (is_absent := (counts == 0) & (lengths > 0)).any():
            stored, values = values, np.ones(len(values) + lengths[is_absent].sum(), values.dtype)
            counts = np.where(is_absent, lengths, counts)
            values[np.repeat(~is_absent, counts)] = stored
        if len(unequal := np.flatnonzero(counts != lengths)):
            index = unequal[0]
            raise SampleError(index, f"has {lengths[index]} token ids but {counts[index]} entries in its {role}.")
        return values

    def refuse(is_wrong: Array, values: Array, role: str, rule: str) -> None:
        if is_wrong.any():
            first = is_wrong.argmax()
            raise SampleError(run_of(documents.offsets, first), f"has {values[first]} in its {role}. {rule}")

    labels = None
    if "labels" in columns:
        labels = _as_labels(values := values_of("labels"))
        is_ignored = labels == USUAL_IGNORE_INDEX
        if ignore_index != USUAL_IGNORE_INDEX:
            is_ignored |= labels == ignore_index
        rule = f"A negative label must equal batch.ignore_index ({ignore_index})."
        refuse((labels < 0) & ~is_ignored, values, "labels", rule)
        np.copyto(labels, NO_TARGET, where=is_ignored)
    for role in filter(columns.__contains__, ("mask", *LOSS_MASKS)):
        mask, labels = values_of(role), _as_labels(tokens) if labels is None else labels
        refuse((mask != 0) & (mask != 1), mask, role, "A mask holds 0 and 1 only.")
        np.copyto(labels, NO_TARGET, where=mask == 0)
    documents = documents if labels is None else documents.with_token_columns(labels=labels)
    # Some writers number the documents of a packed row 1, 2, 3 here, so only 0 is padding.
    if "attention_mask" in columns and not (is_real := values_of("attention_mask") != 0).all():
        kept = {name: column[is_real] for name, column in documents.token_columns.items()}
        masks = {UNPADDED: objects(np.split(is_real, documents.offsets[1:-1]))} if notes_padding else {}
        documents = Documents(np.diff(offsets_of(is_real)[documents.offsets]), kept, masks)
    return documents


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
        index = run_of(offsets_of(lengths), to_numpy(values.is_null()).argmax())
        raise SampleError(index, f"has a null in its {what}.")
    return values.to_numpy() if pa.types.is_floating(values.type) else to_numpy(values), lengths
