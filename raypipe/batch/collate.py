"""Examples to a batch, without a pipeline."""

from collections.abc import Iterable, Mapping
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
from raypipe.util.arrays import Array
from raypipe.util.documents import NO_TARGET, Documents

_PER_TOKEN = "labels", "attention_mask", *LOSS_MASKS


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
    check_choice("layout", layout, Layout)
    check_choice("labels", labels, Alignment)
    check_choice("padding_side", padding_side, Side)
    check_integer("ignore_index", ignore_index, least=-(2**63))
    if max_length is not None:
        check_integer("max_length", max_length, least=1)
    if pad_id is None and layout == "padded":
        raise ConfigError("pad_id is required with layout 'padded'. It is never guessed.")
    pad_id = 0 if pad_id is None else check_integer("pad_id", pad_id)

    checked = [_check(example, index, ignore_index, max_length) for index, example in enumerate(examples)]
    if not checked:
        raise DataError("There are no examples to collate.")
    ids, targets = map(np.concatenate, zip(*checked))
    lengths = np.array([len(example) for example, _ in checked])
    documents = hide_ignored(Documents.of(ids, lengths, labels=targets), ignore_index)
    spec = BatchSpec(layout, None, labels, ignore_index, pad_id, padding_side)
    return collate_rows(documents, np.arange(len(checked) + 1), spec, "cpu")


def collate_rows(documents: Documents, row_offsets: Array, spec: BatchSpec, device: str) -> Batch:
    """Makes a batch that is a whole step, of segments that come from no file. An index stands for each record."""
    zeros = np.zeros(len(documents), np.int64)
    documents = documents.with_segment_columns(shard=zeros, record=np.arange(len(documents)), offset=zeros)
    block = Block.of(documents, row_offsets)
    (batch,) = BatchBuilder(spec, device).build_each(block, [0, len(block)])
    batch.supervised_tokens = batch.step_supervised_tokens = int(block.count_targets(spec.alignment).sum())
    batch._step_segments = len(documents)
    return batch


def _check(example: Mapping[str, Any], index: int, ignore_index: int, max_length: int | None) -> tuple[Array, Array]:
    if not isinstance(example, Mapping) or example.get("input_ids") is None:
        raise DataError(f"Example {index} is not a mapping with input_ids.")
    ids = _integers(example["input_ids"], index, "input_ids")
    given = {name: _integers(example[name], index, name) for name in _PER_TOKEN if example.get(name) is not None}
    for name, values in given.items():
        if len(values) != len(ids):
            raise DataError(
                f"Example {index} has {len(ids)} input_ids but {len(values)} {name}. They must match one to one."
            )
    if example.get("seq_lengths") is not None and len(example["seq_lengths"]) > 1:
        raise DataError(f"Example {index} is packed already, as its seq_lengths show. Give each document on its own.")
    labels = given.get("labels", ids)
    for name in given.keys() & LOSS_MASKS:
        labels = np.where(given[name], labels, ignore_index)
    if "attention_mask" in given:
        ids, labels = ids[given["attention_mask"] != 0], labels[given["attention_mask"] != 0]
    if not len(ids):
        raise DataError(f"Example {index} is empty.")
    if max_length and len(ids) > max_length:
        raise DataError(
            f"Example {index} has {len(ids)} tokens, more than max_length ({max_length}). Split or cut it first."
        )
    if ids.min() < 0:
        raise DataError(f"Example {index} has the negative token id {ids.min()}.")
    ignored = labels == ignore_index
    if (lowest := labels[~ignored].min(initial=0)) < 0:
        raise DataError(
            f"Example {index} has the label {lowest}. A negative label must equal ignore_index ({ignore_index})."
        )
    return ids, np.where(ignored, NO_TARGET, labels)


def _integers(values: Any, index: int, name: str) -> Array:
    try:
        array = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
    except (ValueError, TypeError):
        array = np.asarray(None)
    kinds = "iu" if name in ("input_ids", "labels") else "iubf"
    if array.ndim != 1 or (array.size and (array.dtype.kind not in kinds or array.max().item() >= 2**63)):
        raise DataError(f"Example {index} has {name} that are not one flat list of 64-bit integers.")
    return array.astype(np.int64 if kinds == "iu" else bool)
