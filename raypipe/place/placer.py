"""Putting batches on a device."""

from collections.abc import Callable

import numpy as np
import torch

from raypipe.arrays import Array
from raypipe.errors import ConfigError
from raypipe.pack.rows import Rows
from raypipe.place.batch import Batch
from raypipe.place.drafting import draft_alone
from raypipe.place.layout import Draft, Style, widen

_INT64 = np.dtype(np.int64)


class Placer:
    is_ahead = False
    """Whether a batch should be placed while the one before it is in use."""

    def __init__(self, style: Style, device: torch.device) -> None:
        self.style, self.device = style, device
        self._is_cpu = device.type == "cpu"

    @staticmethod
    def of(style: Style, name: torch.device | str | int) -> "Placer":
        try:
            device = torch.empty(0, device=name).device
        except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
            raise ConfigError(f"device is {name!r}, which torch cannot use here: {error}") from None
        return (CudaPlacer if device.type == "cuda" else Placer)(style, device)

    def place(self, draft: Draft) -> Batch:
        batch = Batch(widen(draft, self.style, _INT64, torch.from_numpy), draft, self.style)
        return batch if self._is_cpu else batch.to(self.device)

    def place_alone(self, rows: Rows) -> Batch:
        """These rows as one batch, which is a whole step."""
        batch = self.place(draft_alone(rows, self.style))
        batch.supervised_tokens = batch.step_supervised_tokens = int(rows.count_targets(self.style.alignment).sum())
        return batch

    def hand_over(self, batch: Batch) -> None:
        """Make a placed batch safe to use. Batches are handed over in the order in which they were placed."""


class CudaPlacer(Placer):
    """Copies narrow arrays from pinned memory on a side stream, and widens them there. The host never waits."""

    is_ahead = True

    def __init__(self, style: Style, device: torch.device) -> None:
        super().__init__(style, device)
        self._stream = torch.cuda.Stream(device)

    def place(self, draft: Draft) -> Batch:
        with torch.cuda.stream(self._stream):
            # Torch's pinned allocator reuses a buffer only after the copy from it has finished.
            batch = cross_narrow(draft, self.style, lambda x: x.pin_memory().to(self.device, non_blocking=True))
            vars(batch)["_copied"] = self._stream.record_event()
        return batch

    def hand_over(self, batch: Batch) -> None:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(vars(batch).pop("_copied"))
        for value in batch.values():
            if isinstance(value, torch.Tensor):
                value.record_stream(stream)  # Or the side stream could reuse its memory while a kernel reads it.


def cross_narrow(draft: Draft, style: Style, move: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
    """Tensors of the types that models need, made after `move` has taken each to its device in 32 bits, if it fits."""

    def cross(array: Array) -> torch.Tensor:
        tensor = move(torch.from_numpy(array))
        return tensor if array.dtype == bool or array.ndim == 1 else tensor.long()  # `cu_seq_lens` stays int32.

    return Batch(widen(draft, style, np.int32 if draft.fits_int32 else np.int64, cross), draft, style)
