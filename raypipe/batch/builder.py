"""Building batches on a device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, repeat, starmap
from typing import Any

import numpy as np
import torch

from raypipe.batch.batch import Batch
from raypipe.batch.layout import BatchArrays, lay_out, real_tokens
from raypipe.batch.spec import BatchSpec
from raypipe.errors import ConfigError
from raypipe.pack.block import Block
from raypipe.util.arrays import Array


class BatchBuilder:
    is_ahead = False
    """Whether a batch should be built while the one before it is in use."""

    def __init__(self, spec: BatchSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self._to_tensor = torch.from_numpy if device.type == "cpu" else self._to_device

    @staticmethod
    def of(spec: BatchSpec, name: torch.device | str | int) -> "BatchBuilder":
        try:
            device = torch.empty(0, device=name).device
        except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
            raise ConfigError(f"device is {name!r}, which torch cannot use here: {error}") from None
        return (CudaBatchBuilder if device.type == "cuda" else BatchBuilder)(spec, device)

    def build_each(self, block: Block, batch_offsets: Sequence[int]) -> Iterator[Batch]:
        """A batch for each run of the block's rows."""
        rows = replace(block, token_columns={})  # A batch keeps this, and must not keep the window's tokens alive.
        segments = starmap(slice, pairwise(block.row_offsets[list(batch_offsets)].tolist()))
        return map(self._build, lay_out(block, batch_offsets, self.spec), repeat(rows), segments)

    def hand_over(self, batch: Batch) -> None:
        """Make a batch safe to use. Batches are handed over in the order in which they were built."""

    def _build(self, arrays: BatchArrays, block: Block, segments: slice) -> Batch:
        ids, labels, position_ids, cu_seq_lens, max_length, line_tokens = arrays
        spec, to_tensor = self.spec, self._to_tensor
        arguments: dict[str, Any] = {"input_ids": to_tensor(ids)}
        if spec.alignment != "none":
            arguments["labels"] = to_tensor(labels)
        if spec.alignment == "shifted":
            arguments["shift_labels"] = arguments["labels"]
        if spec.layout == "packed":
            arguments["position_ids"] = to_tensor(position_ids)
            arguments["cu_seq_lens_q"] = arguments["cu_seq_lens_k"] = to_tensor(cu_seq_lens)
            arguments["max_length_q"] = arguments["max_length_k"] = max_length
            arguments["use_cache"] = False  # With a cache, transformers lets documents see each other.
        else:
            # Attention kernels fail on a batch with nothing to attend to, so filler shows the model one position.
            mask = real_tokens(np.maximum(line_tokens, 1), ids.shape[1], spec.padding_side)
            if spec.is_bert and spec.alignment == "none":
                arguments["attention_mask"] = to_tensor(mask.astype(np.int64))
                arguments["token_type_ids"] = to_tensor(np.zeros_like(ids))
            else:
                arguments["position_ids"], arguments["attention_mask"] = to_tensor(position_ids), to_tensor(mask)
        return Batch(arguments, spec, block, segments, line_tokens, ids.size)

    def _to_device(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)


class CudaBatchBuilder(BatchBuilder):
    """Copies from pinned memory on a side stream, so the host never waits."""

    is_ahead = True

    def __init__(self, spec: BatchSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._stream = torch.cuda.Stream(device)

    def hand_over(self, batch: Batch) -> None:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(vars(batch).pop("_copied"))
        for value in batch.values():
            if isinstance(value, torch.Tensor):
                value.record_stream(stream)  # Or the side stream could reuse its memory while a kernel reads it.

    def _build(self, arrays: BatchArrays, block: Block, segments: slice) -> Batch:
        with torch.cuda.stream(self._stream):
            batch = super()._build(arrays, block, segments)
            vars(batch)["_copied"] = self._stream.record_event()
        return batch

    def _to_device(self, array: Array) -> torch.Tensor:
        # Torch's pinned allocator reuses a buffer only after the copy from it has finished.
        return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)
