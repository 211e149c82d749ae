"""`collate`, which makes a batch of tokenized examples without a pipeline."""

import struct
from collections.abc import Iterable, Mapping
from functools import lru_cache
from operator import is_not
from typing import Any

import numpy as np
import torch

from raypipe.batch.batch import Batch
from raypipe.batch.builder import BatchBuilder
from raypipe.batch.spec import BatchSpec
from raypipe.config import Alignment, Layout, Side
from raypipe.errors import ConfigError, DataError
from raypipe.formats.tables.roles import LOSS_MASKS
from raypipe.pack.block import Block
from raypipe.pack.fitting import hide_ignored
from raypipe.util.arguments import check_choice, check_integer
from raypipe.util.arrays import Array, run_of
from raypipe.util.documents import NO_TARGET, Documents

_PER_TOKEN = "labels", "attention_mask", *LOSS_MASKS
_MAPPINGS = dict, Mapping
"""`isinstance` tries these in order, and is several times as quick for `dict` as for `Mapping`."""
_INT64 = np.dtype(np.int64)


def collate(
    examples: Iterable[Mapping[str, Any]],
    *,
    layout: Layout = "packed",
    labels: Alignment = "next_token",
    ignore_index: int = -100,
    pad_id: int | None = None,
    padding_side: Side = "right",
    max_length: int | None = None,
) -> Batch:
    """Makes a `Batch` on the CPU from tokenized examples, with no pipeline. It can be a `DataLoader`'s `collate_fn`.

    Each example is a mapping with `input_ids`, and perhaps as many unshifted `labels`. An `attention_mask` removes an
    example's padding, and a loss mask tells which tokens are targets. Nothing else is added or cut, so an example
    longer than `max_length` is refused. The other arguments are as in a config's `batch` section.
    """
    try:
        builder = _builder(layout, labels, ignore_index, pad_id, padding_side, max_length)
    except TypeError:  # An argument cannot be hashed. The uncached call names that argument in its error.
        builder = _builder.__wrapped__(layout, labels, ignore_index, pad_id, padding_side, max_length)
    parts = [_take_apart(example, index, ignore_index, max_length) for index, example in enumerate(examples)]
    if not parts:
        raise DataError("There are no examples to collate.")
    all_ids, all_labels = zip(*parts)
    documents = Documents.of(np.concatenate(all_ids), np.array(list(map(len, all_ids))))
    if np.count_nonzero(is_negative := documents.tokens < 0):
        index = run_of(documents.offsets, is_negative.argmax())
        raise DataError(f"Example {index} has the negative token id {min(all_ids[index])}.")
    if any(map(is_not, all_ids, all_labels)):
        given = np.concatenate(all_labels)
        if np.count_nonzero(is_wrong := (given < 0) & (is_target := given != ignore_index)):
            index = run_of(documents.offsets, is_wrong.argmax())
            lowest = min(label for label in all_labels[index] if label != ignore_index)
            raise DataError(
                f"Example {index} has the label {lowest}. A negative label must equal ignore_index ({ignore_index})."
            )
        documents = documents.with_token_columns(labels=np.where(is_target, given, NO_TARGET))
    return _build(builder, hide_ignored(documents, ignore_index), np.arange(len(parts) + 1))


def collate_rows(documents: Documents, row_offsets: Array, spec: BatchSpec, device: str) -> Batch:
    """Makes a batch that is a whole step, from segments that have no file. A segment's `record` is its index."""
    return _build(BatchBuilder(spec, device), documents, row_offsets)


@lru_cache(16, typed=True)
def _builder(
    layout: Layout, labels: Alignment, ignore_index: int, pad_id: int | None, padding_side: Side, max_length: int | None
) -> BatchBuilder:
    """Checks the arguments of `collate` and makes its builder. It is cached, as every batch has the same arguments."""
    check_choice("layout", layout, Layout)
    check_choice("labels", labels, Alignment)
    check_choice("padding_side", padding_side, Side)
    check_integer("ignore_index", ignore_index, least=-(2**63))
    if max_length is not None:
        check_integer("max_length", max_length, least=1)
    if pad_id is None and layout == "padded":
        raise ConfigError("pad_id is required with layout 'padded'. It is never guessed.")
    pad_id = 0 if pad_id is None else check_integer("pad_id", pad_id)
    return BatchBuilder(BatchSpec(layout, None, labels, ignore_index, pad_id, padding_side), "cpu")


def _build(builder: BatchBuilder, documents: Documents, row_offsets: Array) -> Batch:
    count = len(documents)
    zeros = np.zeros(count, np.int64)
    columns = {"next_label": zeros + NO_TARGET, **documents.segment_columns}
    columns.update(shard=zeros, record=np.arange(count), offset=zeros)
    starts = np.add.accumulate(documents.lengths) - documents.lengths
    block = Block(documents.token_columns, starts, documents.lengths, columns, row_offsets, report=documents.report)
    (batch,) = builder.build_each(block, [0, len(block)])
    if builder.spec.alignment != "none":
        targets = int(np.count_nonzero(batch._labels != builder.spec.ignore_index))
        batch.supervised_tokens = batch.step_supervised_tokens = targets
    batch._step_segments = count
    return batch


def _take_apart(
    example: Mapping[str, Any], index: int, ignore_index: int, max_length: int | None
) -> tuple[Array, Array]:
    """Gives an example's ids and labels as 64-bit integers. Without labels or masks, both are the same array."""
    if not isinstance(example, _MAPPINGS) or (stored := example.get("input_ids")) is None:
        raise DataError(f"Example {index} is not a mapping with input_ids.")
    ids = labels = _integers(stored, index, "input_ids")
    if len(example) > 1:
        given = {name: its for name in _PER_TOKEN if (its := example.get(name)) is not None}
        if type(mask := given.get("attention_mask")) is list and _is_all_ones(mask, len(ids)):
            del given["attention_mask"]  # Tokenizers give such a mask with every text that they do not pad.
        given = {name: _integers(values, index, name) for name, values in given.items()}
        for name, values in given.items():
            if len(values) != len(ids):
                raise DataError(
                    f"Example {index} has {len(ids)} input_ids but {len(values)} {name}. They must match one to one."
                )
        if example.get("seq_lengths") is not None and len(example["seq_lengths"]) > 1:
            raise DataError(
                f"Example {index} is packed already, as its seq_lengths show. Give each document on its own."
            )
        labels = given.get("labels", ids)
        for name in given.keys() & LOSS_MASKS:
            labels = np.where(given[name], labels, ignore_index)
        if "attention_mask" in given:
            ids, labels = ids[is_real := given["attention_mask"] != 0], labels[is_real]
    if not len(ids):
        raise DataError(f"Example {index} is empty.")
    if max_length and len(ids) > max_length:
        raise DataError(
            f"Example {index} has {len(ids)} tokens, more than max_length ({max_length}). Split or cut it first."
        )
    return ids, labels


def _is_all_ones(mask: list[Any], length: int) -> bool:
    return len(mask) == length > 0 and type(mask[0]) is int and mask.count(1) == length


def _integers(values: Any, index: int, name: str) -> Array:
    if type(values) is list and values and type(values[0]) is int:
        try:  # This takes a third of the time in which NumPy finds a list's type and converts it.
            return np.frombuffer(struct.Struct(f"{len(values)}q").pack(*values), _INT64)
        except (struct.error, TypeError):
            pass
    try:
        array = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
    except (ValueError, TypeError):
        array = np.asarray(None)
    kinds = "iu" if name in ("input_ids", "labels") else "iubf"
    is_too_large = array.dtype.kind in "uf" and array.size and array.max().item() >= 2**63
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds) or is_too_large:
        raise DataError(f"Example {index} has {name} that are not one flat list of 64-bit integers.")
    return array.astype(_INT64 if kinds == "iu" else bool, copy=False)
