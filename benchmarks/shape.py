"""What is the same for every loader: the tokenizers, and the size and content of a batch."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, SEQ_LEN = 16, 2048
IGNORE_INDEX = -100


class Batch(NamedTuple):
    num_tokens: int
    """Without padding."""
    input_ids: "Tensor"
    labels: "Tensor"
    position_ids: "Tensor | None" = None
    """Only a `TightBatch` may lack them."""


class TightBatch(Batch):
    """One that is only as wide as its longest row."""


Batches: TypeAlias = Iterator[Batch]
Loader: TypeAlias = Callable[[], Batches]
"""Calling it sets up what is timed for no one, such as a tokenizer. All other work waits for the first `next`."""
Figures: TypeAlias = dict[str, float]
