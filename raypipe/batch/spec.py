"""The settings that decide how rows become tensors."""

from dataclasses import dataclass

from raypipe.config import Alignment, Layout, Side
from raypipe.util.documents import Kept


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
    kept: tuple[Kept, ...] = ()
    has_pairs: bool = False
    first_position: int = 0
