"""What an evaluation finds in a pipeline's batches, gathered so that packing and ranks leave no trace in it."""

import math
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import gather_object  # type: ignore[import-untyped]
from transformers import EvalPrediction
from transformers.trainer_pt_utils import nested_numpify

from raypipe.batch.batch import Batch, Segment
from raypipe.errors import ConfigError
from raypipe.objectives.generation import Generating
from raypipe.util.arrays import objects

_PADDING = -100
"""Trainer fills up predictions and labels with it."""


class Predicted(NamedTuple):
    """One segment's arrays."""

    stored_at: tuple[int, int, int]
    segment: Segment
    prediction: Any
    label: Any
    ids: Any


class Evaluation:
    """One pass over a pipeline, on one rank."""

    def __init__(self, preprocess: Callable[[Any, Any], Any] | None) -> None:
        self._preprocess = preprocess or (lambda logits, labels: logits)
        self._losses: list[tuple[float, int]] = []
        self._predicted: list[Predicted] = []
        self._examples = 0

    def add_loss(self, batch: Batch, total: float | None, count: int) -> None:
        """`total` is a sum over `count` targets or examples."""
        self._examples += batch.num_examples
        if total is not None:
            self._losses.append((total, count))

    def add_outputs(self, batch: Batch, outputs: Any) -> None:
        """Takes the ids that a model has generated, or its logits, or else its first output that is no loss."""
        if isinstance(batch._spec.objective, Generating):
            written = getattr(outputs, "sequences", outputs)[:, batch["input_ids"].shape[1] :]
            self._add(batch, _by_segment(batch, written, False), [objects([one]) for one in batch.references])
            return
        named = outputs if isinstance(outputs, Mapping) else {}
        parts = [named.get("logits"), *(named.values() or (outputs if isinstance(outputs, tuple) else [outputs]))]
        logits = next((part for part in parts if isinstance(part, torch.Tensor) and part.dim()), torch.empty(0))
        is_per_token, shape = logits.dim() > 2, batch["input_ids"].shape
        if logits.shape[: 1 + is_per_token] != shape[: 1 + is_per_token] or (not is_per_token and "seq_idx" in batch):
            raise ConfigError(
                f"Predictions need logits for each token, or with batch.layout padded for each row. For a batch of "
                f"shape {list(shape)}, the model gave {list(logits.shape)}."
            )
        predictions, labels = _by_segment(batch, logits, is_per_token), [None] * len(batch.lengths)
        if "labels" in batch:
            labels = _by_segment(batch, batch["labels"], batch["labels"].dim() > 1)
        # The function sees each segment as a batch of one.
        self._add(batch, list(map(self._preprocess, predictions, labels)), labels)

    def gather_loss(self) -> tuple[float | None, int]:
        """Gives the mean loss if the batches had one, and the number of examples."""
        losses, examples = gather_object(self._losses), sum(gather_object([self._examples]))
        total, count = map(sum, zip((0.0, 0), *losses))
        return None if examples and not losses else total / count if count else math.nan, examples

    def gather_predictions(self, with_inputs: bool) -> tuple[EvalPrediction, list[Segment]]:
        """Gives all ranks' predictions with a row for each segment, in stored order, and those segments."""
        found = sorted(gather_object(self._predicted), key=attrgetter("stored_at"))
        predictions, labels, ids = (_stack([getattr(one, name) for one in found]) for name in Predicted._fields[2:])
        return EvalPrediction(predictions, labels, ids if with_inputs else None), [one.segment for one in found]

    def _add(self, batch: Batch, predictions: list[Any], labels: list[Any]) -> None:
        shards, segments = batch._block.segment_columns["shard"][batch._segments].tolist(), batch.segments()
        ids = _by_segment(batch, batch["input_ids"], True)
        for shard, segment, *arrays in zip(shards, segments, predictions, labels, ids, strict=True):
            arrays = [its if its is None or isinstance(its, np.ndarray) else nested_numpify(its) for its in arrays]
            self._predicted.append(Predicted((shard, segment.record, segment.offset), segment, *arrays))


def _by_segment(batch: Batch, values: torch.Tensor, is_per_token: bool) -> list[Any]:
    """Gives each segment's values as a batch of one, without padding."""
    lengths = batch.lengths.tolist()
    parts = values[batch.attention_mask].split(lengths) if is_per_token else values[: len(lengths)]
    return [part[None] for part in parts]


def _stack(rows: list[Any]) -> Any:
    """Joins batches of one, and pads them on the right."""
    if not rows or rows[0] is None:
        return None
    if isinstance(rows[0], tuple | list):
        return tuple(_stack(list(parts)) for parts in zip(*rows))
    if len(shapes := {row.shape[1:] for row in rows}) == 1:
        return np.concatenate(rows)
    stacked = np.full((len(rows), *max(shapes)), _PADDING, np.promote_types(rows[0].dtype, np.int8))
    for line, (row,) in zip(stacked, rows):
        line[: len(row)] = row
    return stacked
