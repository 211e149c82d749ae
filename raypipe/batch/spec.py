"""The settings that decide how rows become tensors."""

from dataclasses import dataclass, field

from raypipe.batch.masks import DocumentMasks
from raypipe.batch.text_bytes import TextBytes
from raypipe.config import Alignment, Layout, Side
from raypipe.objectives.base import Objective
from raypipe.objectives.causal import Causal
from raypipe.util.documents import Kept


@dataclass(frozen=True)
class BatchSpec:
    layout: Layout
    width: int | None
    """The width of every batch, or None where each is as wide as its rows need."""
    alignment: Alignment
    ignore_index: int
    pad_id: int
    padding_side: Side = "right"
    is_bert: bool = False
    kept: tuple[Kept, ...] = ()
    objective: Objective = field(default_factory=Causal)
    first_position: int = 0
    is_static: bool = False
    """Whether a loader's batches all have one shape, as blank lines and empty sequences fill them up."""
    row_segments: int | None = None
    """For how many segments a line a static batch's `cu_seq_lens` has room. With None, each token may be one."""
    masks: DocumentMasks | None = None
    text_bytes: TextBytes | None = field(default=None, compare=False)
