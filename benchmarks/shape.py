"""What is the same for every loader: the tokenizers, and the size and content of a batch."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
ROWS, SEQ_LEN = 16, 2048
IGNORE_INDEX = -100
OBJECTIVE_ROWS = 32
OBJECTIVE_SHAPES = {
    "masked": (BERT, 512),
    "classification": (BERT, 128),
    "contrastive": ("sentence-transformers/all-MiniLM-L6-v2", 256),
    "generation": (SMOLLM2, 8192),
}
"""The tokenizer and the `seq_len` of each objective."""


class Input(NamedTuple):
    """Records of one kind, such as short ones, in one Parquet file."""

    folder: Path
    millions: float
    """The bytes of their text, or their tokens where they are stored as ids."""
    num_tokens: int | None = None
    """What a pass that loses nothing delivers, if that is known."""


class Batch(NamedTuple):
    num_tokens: int
    """Without padding."""
    input_ids: "Tensor"
    labels: "Tensor"
    position_ids: "Tensor | None" = None
    """Only a `TightBatch` may lack them."""


class TightBatch(Batch):
    """One that is only as wide as its longest row."""

    @classmethod
    def of(cls, arguments: "Mapping[str, Tensor]", num_tokens: int) -> "TightBatch":
        """Where a batch has several columns of ids, they are joined, so that the fill counts them all."""
        import torch

        ids = torch.cat([its.flatten() for key, its in arguments.items() if key.endswith("input_ids")])
        return cls(num_tokens, ids, arguments.get("labels", ids))


Batches: TypeAlias = Iterator[Batch]
Loader: TypeAlias = Callable[[], Batches]
"""Calling it sets up what is timed for no one, such as a tokenizer. All other work waits for the first `next`."""
Figures: TypeAlias = dict[str, float]
