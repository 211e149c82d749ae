"""Putting batches on a device."""

from typing import Any

import numpy as np
import torch

from raypipe.arrays import Array
from raypipe.errors import ConfigError
from raypipe.pack.rows import Rows
from raypipe.place.batch import Batch, convert_once
from raypipe.place.layout import Style, lay_out


class Placer:
    batches_ahead = 0

    def __init__(self, style: Style, device: torch.device) -> None:
        self.style, self.device = style, device

    @staticmethod
    def of(style: Style, name: torch.device | str | int) -> "Placer":
        try:
            device = torch.empty(0, device=name).device
        except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
            raise ConfigError(f"device is {name!r}, which torch cannot use here: {error}") from None
        return (CudaPlacer if device.type == "cuda" else Placer)(style, device)

    def place(self, rows: Rows, supervised_tokens: int) -> Batch:
        arguments = convert_once(lay_out(rows, self.style), np.ndarray, torch.from_numpy)
        batch = Batch(arguments, rows, self.style, supervised_tokens)
        return batch if self.device.type == "cpu" else batch.to(self.device)

    def hand_over(self, batch: Batch) -> None:
        """Make a placed batch safe to use. Batches are handed over in the order in which they were placed."""


class CudaPlacer(Placer):
    """Copies narrow arrays from pinned memory on a side stream, and widens them there. The host never waits."""

    batches_ahead = 1

    def __init__(self, style: Style, device: torch.device) -> None:
        super().__init__(style, device)
        self._stream = torch.cuda.Stream(device)

    def place(self, rows: Rows, supervised_tokens: int) -> Batch:
        with torch.cuda.stream(self._stream):
            # Torch's pinned allocator reuses a buffer only after the copy from it has finished.
            arguments = widen(
                lay_out_narrow(rows, self.style), lambda x: x.pin_memory().to(self.device, non_blocking=True)
            )
            batch = Batch(arguments, rows, self.style, supervised_tokens)
            vars(batch)["_copied"] = self._stream.record_event()
        return batch

    def hand_over(self, batch: Batch) -> None:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(vars(batch).pop("_copied"))
        for value in batch.values():
            if isinstance(value, torch.Tensor):
                value.record_stream(stream)  # Or the side stream could reuse its memory while a kernel reads it.


def lay_out_narrow(rows: Rows, style: Style) -> dict[str, Any]:
    """In 32 bits, unless some value needs more."""
    segments = rows.segments
    others = [style.pad_id, abs(style.ignore_index), int(segments.following.max(initial=0))]
    fits = max(others) < 2**31 and max(segments.tokens.itemsize, segments.labels_or_tokens.itemsize) < 8
    return lay_out(rows, style, np.int32 if fits else np.int64)


def widen(arguments: dict[str, Any], move: Any) -> dict[str, Any]:
    """Tensors of the types that models need, made after `move` has taken each narrow one to its device."""

    def convert(array: Array) -> torch.Tensor:
        tensor = move(torch.from_numpy(array))
        return tensor if array.dtype == bool or array is arguments.get("cu_seq_lens_q") else tensor.long()

    return convert_once(arguments, np.ndarray, convert)
