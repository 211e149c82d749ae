"""The settings that decide how rows become tensors."""

from dataclasses import dataclass

from raypipe.config import Alignment, Layout, Side


@dataclass(frozen=True)
class BatchSpec:
    layout: Layout
    width: int | None
    """None for tight batches."""
    alignment: Alignment
    ignore_index: int
    pad_id: int
    padding_side: Side = "right"
    is_bert: bool = False
