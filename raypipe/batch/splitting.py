"""One context-parallel rank's columns of a batch."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from raypipe.batch.batch import Batch
from raypipe.batch.layout import number_sequences
from raypipe.errors import ConfigError
from raypipe.util.arguments import check_integer
from raypipe.util.arrays import Array


class SequenceSlice(Batch):
    """What `Batch.split_sequence` gives. What describes segments, and the `cu_seq_lens`, are those of whole rows."""

    def __init__(self, batch: Batch, rank: int, size: int, zigzag: bool) -> None:
        size = check_integer("size", size, least=1)
        if check_integer("rank", rank) >= size:
            raise ConfigError(f"rank is {rank}, but ranks count from 0 and size is {size}.")
        if isinstance(batch, SequenceSlice):
            raise ConfigError("This batch is one rank's slice already. Split the whole batch.")
        vars(self).update(vars(batch))
        parts = 2 * size if zigzag else size
        width = batch._labels.shape[1]
        self._whole_width = -(-width // parts) * parts
        by_part = np.arange(self._whole_width).reshape(parts, -1)
        self._indices = by_part[[rank, parts - 1 - rank] if zigzag else [rank]].ravel()

        spec, labels = batch._spec, self._widened(batch._labels, batch.ignore_index)
        if spec.alignment == "next_token":  # A segment's first label is ignored, so no target crosses into another.
            labels = np.column_stack([labels[:, 1:], np.full(len(labels), spec.ignore_index)])
            self._spec = replace(spec, alignment="shifted")
        self._labels = labels.take(self._indices, axis=1)
        self._arguments = {key: self._slice(key, value, width) for key, value in batch.items()}
        self._per_token = {name: self._slice("columns", value, width) for name, value in batch._per_token.items()}
        if "labels" in batch:
            self._arguments["labels"] = self._on_device(self._labels)
            self.supervised_tokens = int((self._labels != spec.ignore_index).sum())
        if self.alignment == "shifted":
            self._arguments["shift_labels"] = self._arguments["labels"]
        self._batch_width = width
        if "cu_seq_lens_q" in batch and self._whole_width > width:
            self._end_lines_with_padding()
        self._world_size *= size
        self._num_tokens = int((self._segment_ids() >= 0).sum())
        self._num_padding = self._labels.size - self._num_tokens

    @property
    def sequence_indices(self) -> torch.Tensor:
        """int64: the column of the whole rows that each of its columns is."""
        return self._on_device(self._indices)

    @property
    def whole_segment_ids(self) -> torch.Tensor:
        """`segment_ids` of the whole rows, as all ranks' slices make them up."""
        return self._on_device(self._whole_segment_ids())

    @property
    def attention_mask(self) -> torch.Tensor:
        return self._on_device(self._segment_ids() >= 0)

    def _segment_ids(self) -> Array:
        return self._whole_segment_ids().take(self._indices, axis=1)

    def _whole_segment_ids(self) -> Array:
        return self._widened(self._number_segments(self._batch_width), -1)

    def _widened(self, lines: Array, fill: int) -> Array:
        """Rows that do not divide evenly get padding on the right."""
        return np.pad(lines, ((0, 0), (0, self._whole_width - lines.shape[1])), constant_values=fill)

    def _slice(self, key: str, value: Any, width: int) -> Any:
        if not isinstance(value, torch.Tensor) or value.dim() < 2:
            return value
        indices = self._on_device(self._indices)
        taken = value[:, indices.clamp(max=width - 1)]
        if self._whole_width == width:
            return taken
        fill: Any = self._spec.pad_id if key == "input_ids" else 0
        if key == "position_ids" and self._spec.layout == "packed":
            fill = indices - width + self._spec.first_position
        return torch.where((indices < width).view(-1, *[1] * (value.dim() - 2)), taken, fill).to(value.dtype)

    def _end_lines_with_padding(self) -> None:
        """The added padding is one more sequence in each line."""
        ids = self._whole_segment_ids()
        starts = np.ones(ids.shape, bool)
        starts[:, 1:] = ids[:, 1:] != ids[:, :-1]
        starts[:, self._batch_width] = True
        offsets = np.append(np.flatnonzero(starts), ids.size).astype(np.int32)
        self._arguments["cu_seq_lens_q"] = self._arguments["cu_seq_lens_k"] = self._on_device(offsets)
        self._arguments["max_length_q"] = self._arguments["max_length_k"] = int(np.diff(offsets).max())
        self._arguments["seq_idx"] = self._on_device(number_sequences(offsets, *ids.shape).take(self._indices, axis=1))
