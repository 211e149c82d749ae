"""A batch: the model's arguments as a mapping, and what a training loop needs to know as attributes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from raypipe.batch.arguments import ModelArguments
from raypipe.batch.layout import number_sequences, real_tokens, with_empty_sequences
from raypipe.batch.spec import BatchSpec
from raypipe.batch.text_bytes import count_bytes
from raypipe.chat.encoder import REFERENCE
from raypipe.config import Alignment
from raypipe.errors import ConfigError
from raypipe.objectives.contrastive import TEXT_ID
from raypipe.pack.block import Block
from raypipe.util.arguments import check_choice, check_integer
from raypipe.util.arrays import Array, offsets_of
from raypipe.util.documents import Kept

if TYPE_CHECKING:  # `raypipe show` needs no tensors, and importing torch would double its time.
    import torch

Reduction = Literal["mean", "sum"]
Per = Literal["token", "example"]
Gradients = Literal["mean", "sum"]


class Segment(NamedTuple):
    """Where some tokens of a batch came from. Outside a loader, `record` is the example's index."""

    source: str | None
    file: str | None
    record: int
    offset: int
    """How many tokens into the record the segment starts."""
    length: int


class Batch(ModelArguments):
    """One rank's micro-batch. As a mapping it holds the model's arguments, so `model(**batch)` runs it.

    Its attributes tell a training loop the rest. They speak of segments: a segment is one document in a row, or the
    part of a document that lies in that row. The loader never reuses a batch's memory.
    """

    step: int
    """The optimizer step that this batch belongs to, counted from 0 across epochs."""
    epoch: int
    """The epoch that this batch belongs to, counted from 0."""
    ends_step: bool
    """Whether this is the rank's last batch of its step, after which the optimizer should step."""
    ends_epoch: bool
    """Whether this is the rank's last batch of its epoch."""
    supervised_tokens: int
    """The number of targets in this batch, which are the tokens that the model is trained to predict."""
    step_supervised_tokens: int
    """The number of targets in the whole step, over all ranks and micro-batches."""
    _spec: BatchSpec
    _block: Block
    _segments: slice
    _line_tokens: list[int]
    _labels: Array
    _num_tokens: int
    _num_padding: int
    _step_segments = 0
    _world_size = 1
    _files: Sequence[tuple[str | None, str | None]] = ((None, None),)
    """The source and file of each shard."""
    _source_numbers: Array = np.zeros(1, np.int64)
    """The number of each shard's source."""
    _per_token: Mapping[str, torch.Tensor] = {}
    _resume_at: Any = None

    @classmethod
    def of(
        cls,
        arguments: dict[str, Any],
        spec: BatchSpec,
        block: Block,
        segments: slice,
        line_tokens: list[int],
        labels: Array,
    ) -> Self:
        """Makes a batch of tensors that are laid out already. Programs get batches from a loader or from `collate`.

        `segments` tells which of the block's segments the batch has. The argument `labels` is a NumPy array of the
        labels, which is kept beside the tensors so that counting targets never waits for a GPU.
        """
        batch = cls.__new__(cls)
        batch._arguments = arguments
        batch._spec, batch._block, batch._segments = spec, block, segments
        batch._line_tokens, batch._num_tokens = line_tokens, sum(line_tokens)
        batch._labels, batch._num_padding = labels, labels.size - batch._num_tokens
        if "input_ids" not in arguments:  # Each column of a contrastive batch has a width of its own.
            places = (ids.numel() for key, ids in arguments.items() if key.endswith("input_ids"))
            batch._num_padding = sum(places) - batch._num_tokens
        batch.step = batch.epoch = batch.supervised_tokens = batch.step_supervised_tokens = 0
        batch.ends_step, batch.ends_epoch = True, False
        return batch

    def __repr__(self) -> str:
        if not hasattr(self, "step"):
            return f"Batch(keys={list(self)})"
        return f"Batch(step={self.step}, epoch={self.epoch}, shape={list(self._labels.shape)}, keys={list(self)})"

    @property
    def attention_mask(self) -> torch.Tensor:
        """A bool tensor shaped like `input_ids`, which is true at real tokens and false at padding."""
        return self._on_device(real_tokens(np.array(self._line_tokens), self._labels.shape[1], self._spec.padding_side))

    @property
    def lengths(self) -> torch.Tensor:
        """An int32 tensor with the number of tokens in each segment, in order. Padding is not a segment."""
        return self._on_device(self._block.lengths[self._segments].astype(np.int32))

    @property
    def boundaries(self) -> torch.Tensor:
        """An int32 tensor with the running sum of `lengths`. It starts at 0, and so has one more entry."""
        return self._on_device(offsets_of(self._block.lengths[self._segments]).astype(np.int32))

    @property
    def segment_ids(self) -> torch.Tensor:
        """An int64 tensor shaped like `input_ids`, with the number of each token's segment, and -1 at padding."""
        return self._on_device(self._segment_ids())

    @property
    def source_ids(self) -> torch.Tensor:
        """An int64 tensor that gives for each segment the index of its source in the config's `sources`."""
        return self._on_device(self._source_numbers[self._block.segment_columns["shard"][self._segments]])

    @property
    def columns(self) -> dict[str, Any]:
        """The columns that the sources keep, by name.

        A column of `keep` has a value for each segment, in a tensor or a list. A column of `keep_per_token` is a tensor
        shaped like `input_ids`.
        """
        return {kept.name: self._kept(kept) for kept in self._spec.kept}

    @property
    def pairs(self) -> torch.Tensor:
        """An int64 tensor of shape `[pairs, 2]`, with the numbers of each pair's chosen and rejected segment.

        It is empty unless the batch holds preference pairs.
        """
        count = self.num_examples if self._spec.objective.sides == 2 else 0
        places = np.arange(2 * count, dtype=np.int64)
        return self._on_device(places.reshape(count, 2, order="F" if self._spec.layout == "padded" else "C").copy())

    @property
    def text_ids(self) -> torch.Tensor:
        """An int64 tensor with a number for each segment's text, under the objective `contrastive`.

        Equal texts have equal numbers on every rank, so a loss can leave out negatives that are right answers.
        """
        return self._on_device(self._objective_column(TEXT_ID).astype(np.int64))

    @property
    def references(self) -> list[Any]:
        """Under the objective `generation`, the reply that was taken off each prompt, or None where it had none."""
        return copy.deepcopy(self._objective_column(REFERENCE).tolist())

    @property
    def num_examples(self) -> int:
        """The number of examples in this batch. Each segment is one, unless an example has several, as a pair does."""
        return self._spec.objective.count_examples(self._block.segment_columns, self._segments)

    @property
    def step_examples(self) -> int:
        """The number of examples in the whole step, over all ranks and micro-batches."""
        return self._step_segments // self._spec.objective.sides

    @property
    def num_tokens(self) -> int:
        """The number of tokens in this batch, without padding."""
        return self._num_tokens

    @property
    def num_bytes(self) -> torch.Tensor:
        """An int64 tensor with the UTF-8 bytes of text that each segment's targets stand for, for bits per byte.

        Special tokens count as no bytes.
        """
        count = len(self._block.lengths[self._segments])
        return self._on_device(count_bytes(self, self._spec.text_bytes, self._labels, self._segment_ids(), count))

    @property
    def is_filler(self) -> bool:
        """Whether the batch is padding alone. A rank gets such a batch when the step has no row left for it."""
        return not any(self._line_tokens)

    @property
    def ignore_index(self) -> int:
        """The value that `labels` has wherever there is no target. It is the setting `batch.ignore_index`."""
        return self._spec.ignore_index

    @property
    def alignment(self) -> Alignment:
        """How `labels` line up with `input_ids`. It is the setting `batch.labels`, such as `next_token`."""
        return self._spec.alignment

    def scale(
        self, loss: torch.Tensor, reduction: Reduction = "mean", per: Per | None = None, gradients: Gradients = "mean"
    ) -> torch.Tensor:
        """Weighs this batch's loss, so that accumulating over batches and ranks gives the mean over the whole step.

        `reduction` tells whether `loss` is a mean or a sum. `per` tells whether it is taken over target tokens or over
        examples, and is `token` by default if the batch has labels. `gradients` tells how the trainer combines the
        gradients of the ranks: DDP takes their mean, and torchtitan their sum.
        """
        check_choice("reduction", reduction, Reduction)
        ranks = self._world_size
        if gradients != "mean":
            check_choice("gradients", gradients, Gradients)
            ranks = 1
        if per is None:
            per = "example" if self._spec.alignment == "none" else "token"
        elif per == "token" and self._spec.alignment == "none":
            raise ConfigError(
                "With batch.labels none there are no targets to take a mean over. Leave out per, for a mean over "
                "examples."
            )
        count, in_step = self.supervised_tokens, self.step_supervised_tokens
        if per != "token":
            check_choice("per", per, Per)
            count, in_step = self.num_examples, self.step_examples
        if not count:
            # The mean over nothing is NaN, and this rank must still join the all-reduce in the backward pass.
            return loss.nan_to_num() * 0
        return loss * ((count if reduction == "mean" else 1) * ranks / in_step)

    def split_sequence(self, rank: int, size: int, zigzag: bool = False) -> SequenceSlice:
        """Returns the part of each row that belongs to one of `size` context-parallel ranks.

        The part has shifted labels, and keeps the `position_ids` of the whole rows. Its `scale` is right when gradients
        are averaged over `world_size * size` ranks. With `zigzag`, rows are cut into `2 * size` parts and a rank gets
        one from each end, which evens out the work of causal attention.
        """
        part = SequenceSlice.__new__(SequenceSlice)
        part._take(self, rank, size, zigzag)
        return part

    def segments(self) -> list[Segment]:
        """Returns the source, file, record, offset and length of each segment, in order."""
        columns = *(self._block.segment_columns[name] for name in ("shard", "record", "offset")), self._block.lengths
        found = zip(*(column[self._segments].tolist() for column in columns))
        return [Segment(*self._files[shard], *rest) for shard, *rest in found]

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Batch:
        """Returns a copy of the batch with its tensors on a device. The copy keeps all attributes."""
        return self._moved(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Batch:
        """Returns a copy of the batch in pinned memory. A `DataLoader` calls this if it is told to pin batches."""
        return self._moved(lambda tensor: tensor.pin_memory())

    def _moved(self, move: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        import torch

        moved = copy.copy(self)
        # A tensor that stands under two keys is moved once, and stays one.
        tensors = {id(value): value for value in self.values() if isinstance(value, torch.Tensor)}
        tensors = {key: move(tensor) for key, tensor in tensors.items()}
        moved._arguments = {key: tensors.get(id(value), value) for key, value in self.items()}
        moved._per_token = {name: move(its) for name, its in self._per_token.items()}
        if isinstance(masks := self.get("attention_mask"), dict):
            moved["attention_mask"] = {kind: move(mask) for kind, mask in masks.items()}
        return moved

    def _objective_column(self, name: str) -> Array:
        """Gives this batch's values of a segment column, or an empty array if the objective has no such column."""
        return self._block.segment_columns.get(name, np.zeros(0))[self._segments]

    def _kept(self, kept: Kept) -> torch.Tensor | list[Any]:
        if kept.shape is not None:
            return self._per_token[kept.name].to(self._first.device)
        values = self._block.segment_columns.get(kept.column, kept.blank(0))[self._segments]
        is_list = kept.dtype == "object" or (values.dtype == object and any(value is None for value in values))
        # Copied, so that changing a list or a dict in one batch cannot change it in another.
        return copy.deepcopy(values.tolist()) if is_list else self._on_device(values.astype(kept.dtype))

    def _segment_ids(self) -> Array:
        return self._number_segments(self._labels.shape[1])

    def _number_segments(self, width: int) -> Array:
        lengths, is_real = (
            self._block.lengths[self._segments],
            real_tokens(np.array(self._line_tokens), width, self._spec.padding_side),
        )
        ids = np.full(is_real.shape, -1, np.int64)
        ids[is_real] = np.arange(len(lengths)).repeat(lengths)
        return ids

    def _on_device(self, array: Array) -> Any:
        return array if isinstance(self._first, np.ndarray) else to_device(array, self._first.device)


class SequenceSlice(Batch):
    """One context-parallel rank's columns of a batch. Its segments and `cu_seq_lens` are still those of whole rows."""

    def _take(self, batch: Batch, rank: int, size: int, zigzag: bool) -> None:
        size = check_integer("size", size, least=1)
        if check_integer("rank", rank) >= size:
            raise ConfigError(f"rank is {rank}, but ranks count from 0 and size is {size}.")
        if batch._spec.masks or batch._spec.objective.model in ("classifier", "embedder"):
            raise ConfigError("This batch has keys that are not shaped like `input_ids`, so it cannot be split.")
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
        """An int64 tensor that gives, for each column of this slice, the index of that column in the whole rows."""
        return self._on_device(self._indices)

    @property
    def whole_segment_ids(self) -> torch.Tensor:
        """The `segment_ids` of the whole rows, including any padding that was added to split them evenly."""
        return self._on_device(self._whole_segment_ids())

    @property
    def attention_mask(self) -> torch.Tensor:
        return self._on_device(self._segment_ids() >= 0)

    def _segment_ids(self) -> Array:
        return self._whole_segment_ids().take(self._indices, axis=1)

    def _whole_segment_ids(self) -> Array:
        return self._widened(self._number_segments(self._batch_width), -1)

    def _widened(self, lines: Array, fill: int) -> Array:
        """Pads lines on the right to a width that divides evenly among the ranks."""
        return np.pad(lines, ((0, 0), (0, self._whole_width - lines.shape[1])), constant_values=fill)

    def _slice(self, key: str, value: Any, width: int) -> Any:
        import torch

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
        """Updates the keys that describe sequences, so that the added padding is one more sequence in each line."""
        ids = self._whole_segment_ids()
        starts = np.ones(ids.shape, bool)
        starts[:, 1:] = ids[:, 1:] != ids[:, :-1]
        starts[:, self._batch_width] = True
        offsets = np.append(np.flatnonzero(starts), ids.size).astype(np.int32)
        longest = int(np.diff(offsets).max())
        if self._spec.is_static:
            offsets, longest = with_empty_sequences(offsets, len(self["cu_seq_lens_q"]) - 1 + len(ids)), ids.shape[1]
        self._arguments["cu_seq_lens_q"] = self._arguments["cu_seq_lens_k"] = self._on_device(offsets)
        self._arguments["max_length_q"] = self._arguments["max_length_k"] = longest
        self._arguments["seq_idx"] = self._on_device(number_sequences(offsets, *ids.shape).take(self._indices, axis=1))


def to_device(array: Array, device: torch.device) -> torch.Tensor:
    """Makes a tensor on a device. A copy to a GPU goes through pinned memory, so the host does not wait for it."""
    import torch

    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
