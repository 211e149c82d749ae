"""Columns of token ids, with their labels and masks, as documents."""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.errors import DoubtError, SampleError
from raypipe.formats.records import check_record_sizes
from raypipe.formats.strings import is_list
from raypipe.formats.tables.roles import EXTRA_COLUMNS, LOSS_MASKS
from raypipe.util.arrays import Array, allocate, objects, offsets_of, run_of, single_chunk
from raypipe.util.documents import NO_TARGET, Documents

USUAL_IGNORE_INDEX = -100
UNPADDED = "unpadded"
"""A segment column: for each record, a mask of the stored places that were no padding."""
OPENS = "opens"
"""A token column of records that were stored packed. It is true where a further document of the record begins."""


def holds_integers(role: str, datatype: pa.DataType) -> bool:
    """Whether a column of this type can serve. A mask may hold bools, and one that is found by its name floats."""
    item = datatype.value_type if is_list(datatype) else datatype if pa.types.is_null(datatype) else pa.string()
    if role in EXTRA_COLUMNS["tokens"] and pa.types.is_floating(item):
        return True
    return pa.types.is_integer(item) or pa.types.is_null(item) or ("mask" in role and pa.types.is_boolean(item))


def to_documents(
    columns: Mapping[str, pa.ChunkedArray], ignore_index: int, notes_padding: bool, are_shifted: bool | None = None
) -> Documents:
    """`are_shifted` is the source's `shifted_labels`."""
    tokens, lengths = _flatten(columns["tokens"], "token ids")
    check_record_sizes(lengths)
    documents = Documents.of(tokens, lengths)

    def values_of(role: str, absent: Callable[[], Array] | None = None) -> Array:
        """`absent` gives the values for all tokens. They are used for a record whose list is null or empty."""
        values, counts = _flatten(columns[role], role)
        if absent and (is_absent := (counts == 0) & (lengths > 0)).any():
            stored, counts = values, np.where(is_absent, lengths, counts)
            if np.array_equal(counts, lengths):
                values = absent().astype(np.result_type(stored, np.int64))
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
    if "token_type_ids" in columns:
        types = values_of("token_type_ids", lambda: np.zeros(len(tokens)))
        narrow = types.astype(np.int16)
        refuse((narrow != types) | (types < 0), types, "token_type_ids", "A token type is a small whole number.")
        documents = documents.with_token_columns(token_type_ids=narrow)
    # Each of these numbers shows where a packed record's documents begin.
    numbers: dict[str, Array] = {}
    if "position_ids" in columns:
        numbers["position_ids"] = values_of("position_ids", lambda: np.arange(len(tokens)))
    is_real = None
    if "attention_mask" in columns:
        # Some writers number the documents of a packed row 1, 2, 3 here, so only 0 is padding.
        mask = values_of("attention_mask", lambda: np.ones(len(tokens)))
        numbers |= {"attention_mask": mask} if mask.max(initial=0) > 1 else {}
        is_real = None if mask.all() else mask != 0
    if "seq_lengths" in columns:
        numbers["seq_lengths"] = _number_documents(columns["seq_lengths"], documents, is_real)
    if is_real is not None:
        kept = {name: column[is_real] for name, column in documents.token_columns.items()}
        masks = {UNPADDED: objects(np.split(is_real, documents.offsets[1:-1]))} if notes_padding else {}
        documents = Documents(np.diff(offsets_of(is_real)[documents.offsets]), kept, masks)
        numbers = {role: values[is_real] for role, values in numbers.items()}
    documents = _with_boundaries(documents, numbers) if numbers else documents
    if "labels" in columns and are_shifted is None:
        _doubt_shifted(documents)
    return _unshifted(documents) if "labels" in columns and are_shifted else documents


def _doubt_shifted(documents: Documents) -> None:
    """A record's labels look shifted if each is the next token, and at least two are not their own token as well."""
    tokens, labels, offsets = documents.tokens, documents.token_columns["labels"], documents.offsets
    is_trained = labels != NO_TARGET
    if not (differs := is_trained & (labels != tokens)).any():
        return
    has_next = ~np.roll(documents.token_column(OPENS), -1)
    has_next[offsets[1:] - 1] = False
    is_not_next = is_trained & has_next & (labels != np.roll(tokens, -1))
    shifted, others = (np.diff(offsets_of(each)[offsets]) for each in (differs & has_next, is_not_next))
    is_shifted = (shifted >= 2) & (others == 0)
    if is_shifted.any():
        reason = (
            "has labels that are already shifted: each is the token that follows. Shifted again, they would teach the "
            "model to skip a token. If they are to stay as they are stored, set `shifted_labels: false`."
        )
        raise DoubtError(int(is_shifted.argmax()), reason, shifted_labels=True)


def _unshifted(documents: Documents) -> Documents:
    """Move each label to the token that it predicts. A record's last label predicts a token that is not stored."""
    shifted, is_filled = documents.token_columns["labels"], documents.lengths > 0
    labels, next_label = np.roll(shifted, 1), np.full(len(documents), NO_TARGET)
    labels[documents.offsets[:-1][is_filled]] = NO_TARGET
    next_label[is_filled] = shifted[documents.offsets[1:][is_filled] - 1]
    return documents.with_token_columns(labels=labels).with_segment_columns(next_label=next_label)


def _number_documents(column: pa.ChunkedArray, records: Documents, is_real: Array | None) -> Array:
    """Number each token by its document. A record's `seq_lengths` may count its padding, or leave it out."""
    sizes, counts = _flatten(column, "seq_lengths")
    ends, owners = offsets_of(sizes.astype(np.int64)), np.arange(len(records)).repeat(counts)
    bases = ends[offsets_of(counts)]
    totals, places = np.diff(bases), np.arange(len(records.tokens)) if is_real is None else np.flatnonzero(is_real)
    real_offsets = places.searchsorted(records.offsets)
    is_wrong = (counts > 0) & (totals != records.lengths) & (totals != np.diff(real_offsets))
    is_wrong[owners[sizes < 0]] = True
    for index in np.flatnonzero(is_wrong)[:1]:
        stored = column[index].as_py()
        raise SampleError(
            index, f"has {records.lengths[index]} token ids, which its seq_lengths {stored!s:.80} do not divide."
        )
    owners, within = owners[sizes > 0], (ends[:-1] - bases[owners])[sizes > 0]
    starts, is_unpadded = records.offsets[owners] + within, (totals != records.lengths)[owners]
    starts[is_unpadded] = places[(real_offsets[owners] + within)[is_unpadded]]
    return np.bincount(starts, minlength=len(records.tokens)).cumsum()


def _with_boundaries(documents: Documents, numbers: Mapping[str, Array]) -> Documents:
    """A document begins where the positions stop rising, or where one of the other numbers changes."""
    opens = np.zeros(len(documents.tokens), bool)
    for role, values in numbers.items():
        opens[1:] |= values[1:] <= values[:-1] if role == "position_ids" else values[1:] != values[:-1]
    opens[documents.offsets[:-1][documents.lengths > 0]] = False
    return documents.with_token_columns(**{OPENS: opens}) if opens.any() else documents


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
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    values = lists.flatten()
    if values.null_count:
        index = run_of(offsets_of(lengths), np.argmax(values.is_null()))
        raise SampleError(index, f"has a null in its {what}.")
    is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    return (values if is_number else values.cast(pa.uint8())).to_numpy(), lengths
