"""Building batches on a device."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, repeat, starmap
from typing import TYPE_CHECKING, Any

import numpy as np

from raypipe.batch.batch import Batch, to_device
from raypipe.batch.layout import BatchArrays, lay_out, load_loop, real_tokens, with_empty_sequences
from raypipe.batch.spec import BatchSpec
from raypipe.errors import ConfigError
from raypipe.objectives.base import LaidOut
from raypipe.pack.block import Block
from raypipe.util.arrays import Array, gather
from raypipe.util.documents import Kept

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)


def check_device(device: "torch.device | str | int") -> "torch.device":
    """Gives the device as its tensors name it, with its index."""
    import torch

    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # A build of torch without CUDA raises an `AssertionError`.
        raise ConfigError(f"device is {device!r}, which torch cannot use here: {error}") from None


class BatchBuilder:
    """Turns the rows of a block into batches on one device."""

    def __init__(self, spec: BatchSpec, device: "torch.device | str | int | None") -> None:
        """Without a device, batches hold NumPy arrays and no masks, and need no torch. Only `Causal` allows that."""
        self.spec = replace(spec, masks=None) if device is None else spec
        self._row_segments = spec.row_segments
        self._to_tensor: Callable[[Array], Any] = np.asarray
        if device is None:
            return
        import torch

        load_loop()
        self.device = check_device(device)
        self._to_tensor = torch.from_numpy if self.device.type == "cpu" else partial(to_device, device=self.device)

    def build_each(
        self,
        block: Block,
        batch_offsets: Sequence[int],
        seq_len: int | None = None,
        batch_rows: int = 1,
        source: int = 0,
    ) -> Iterator[Batch]:
        """Gives a batch for each run of the block's rows. `seq_len` replaces a fixed width.

        A static batch is filled up to `batch_rows` rows. `source` is as in `LaidOut`.
        """
        spec = replace(self.spec, width=seq_len) if seq_len and self.spec.width not in (None, seq_len) else self.spec
        if spec.is_static and not spec.objective.takes_blank_lines and (np.diff(batch_offsets) < batch_rows).any():
            raise ConfigError(
                "batch.shape static would fill a batch with blank examples, which this objective's loss would count. "
                "Make batch.global_size a multiple of the ranks times micro_size, or set shape to fixed."
            )
        if spec.layout == "padded":
            block, line_offsets = spec.objective.as_lines(block, np.array(batch_offsets))
            batch_offsets, batch_rows = line_offsets.tolist(), batch_rows * spec.objective.sides
        # A batch keeps these rows, and must not keep the window's tokens alive.
        rows = Block({}, block.starts, block.lengths, block.segment_columns, block.row_offsets, report=block.report)
        segments = starmap(slice, pairwise(map(block.row_offsets.item, batch_offsets)))
        arrays = lay_out(block, batch_offsets, spec, batch_rows if spec.is_static else 1)
        batches = map(self._build, arrays, repeat(rows), segments, repeat(source))
        per_token = [kept for kept in spec.kept if kept.shape is not None]
        if per_token or "token_type_ids" in block.token_columns:
            return map(partial(self._add_per_token, block, per_token), batches)
        return batches

    def _add_per_token(self, block: Block, per_token: list[Kept], batch: Batch) -> Batch:
        is_real = real_tokens(np.array(batch._line_tokens), batch._labels.shape[1], self.spec.padding_side)
        starts, lengths = block.starts[batch._segments], block.lengths[batch._segments]

        def fill(lines: Array, column: str) -> "torch.Tensor":
            if column in block.token_columns:  # Or all of the block is from sources that do not keep it.
                lines[is_real] = gather(block.token_columns[column], starts, lengths)
            return self._to_tensor(lines)

        batch._per_token = {
            kept.name: fill(np.zeros((*is_real.shape, *(kept.shape or ())), kept.dtype), kept.column)
            for kept in per_token
        }
        if "token_type_ids" in block.token_columns:
            batch["token_type_ids"] = fill(np.zeros(is_real.shape, np.int64), "token_type_ids")
        return batch

    def _make_static(self, cu_seq_lens: Array, height: int, width: int) -> Array:
        """Fills up a batch's list of sequences to a fixed length. A line's padding counts as a sequence too.

        If a batch needs a longer list, the length grows for all later batches, so that the run goes on.
        """
        needed = -(-(len(cu_seq_lens) - 1) // height) - 1
        if self._row_segments and needed > self._row_segments:
            self._row_segments = max(2 * self._row_segments, needed)
            logger.warning(
                "A batch has more segments than batch.row_segments has room for, so cu_seq_lens is longer from here "
                "on, and a compiled model is compiled again. Set it to %d to avoid that.",
                self._row_segments,
            )
        return with_empty_sequences(cu_seq_lens, height * min((self._row_segments or width) + 1, width))

    def _build(self, arrays: BatchArrays, block: Block, segments: slice, source: int) -> Batch:
        ids, labels, position_ids, seq_idx, cu_seq_lens, max_length, line_tokens = arrays
        spec, to_tensor = self.spec, self._to_tensor
        inputs: dict[str, Any] = {"input_ids": to_tensor(ids)}
        if spec.first_position:
            position_ids += spec.first_position
        if spec.layout == "packed":
            inputs["position_ids"] = to_tensor(position_ids)
            if spec.is_static:
                cu_seq_lens, max_length = self._make_static(cu_seq_lens, *ids.shape), ids.shape[1]
            inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = to_tensor(cu_seq_lens)
            inputs["max_length_q"] = inputs["max_length_k"] = max_length
            inputs["seq_idx"] = to_tensor(seq_idx)
            inputs["use_cache"] = False  # With a cache, transformers lets documents see each other.
            if spec.masks:
                inputs["attention_mask"] = spec.masks.build(inputs["seq_idx"])
        else:
            # Attention kernels fail on a batch with nothing to attend to, so filler shows the model one position.
            mask = real_tokens(np.maximum(line_tokens, 1), ids.shape[1], spec.padding_side)
            if spec.is_bert and spec.alignment == "none":
                inputs["attention_mask"] = to_tensor(mask.astype(np.int64))
                inputs["token_type_ids"] = to_tensor(np.zeros_like(ids))
            else:
                inputs["position_ids"], inputs["attention_mask"] = to_tensor(position_ids), to_tensor(mask)
        targets = None if spec.alignment == "none" else to_tensor(labels)
        laid_out = LaidOut(
            inputs, targets, spec.alignment, block.segment_columns, segments, line_tokens, source, to_tensor
        )
        return Batch.of(spec.objective.arguments(laid_out), spec, block, segments, line_tokens, labels)
