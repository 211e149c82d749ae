"""torchdata's `StatefulDataLoader`. Workers would only add a copy between processes."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.loaders.common import chunk_batch, chunks_of
from benchmarks.shape import ROWS, Batches

warnings.filterwarnings("ignore", "'set_vital' is deprecated")


class _Chunks:
    def __init__(self, folder: Path) -> None:
        self._rows = chunks_of(folder)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, which: Any) -> np.ndarray:
        return self._rows[which]

    __getitems__ = __getitem__  # A whole batch in one call.


def chunks(folder: Path) -> Batches:
    yield from StatefulDataLoader(_Chunks(folder), ROWS, shuffle=True, collate_fn=chunk_batch)
