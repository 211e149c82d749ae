"""Choosing the sizes of a starter config, so that an epoch has a useful number of steps.

A step grows with the square root of the data, and so does the number of steps. Data of whole examples, such as chats,
is measured in examples. Data for pretraining is measured in tokens.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raypipe.config import Config
from raypipe.util.arrays import Array

_FEWEST_STEP_EXAMPLES, _MOST_STEP_EXAMPLES = 4, 128
_MOST_STEP_TOKENS = 2**22
_BATCH_TOKENS = 8192
_SHORTEST_ROW, _WANTED_ROWS = 256, 8


class Amount(NamedTuple):
    """What one pass over a source holds."""

    tokens: float
    samples: int | None
    """The number of samples, or None for a token file with no document index."""
    lengths: Array | None = None
    """The tokens in each of the samples that were measured, if any were."""


@dataclass(frozen=True)
class StepSize:
    """What the chosen sizes give, as estimates."""

    examples: int | None
    """The examples or documents in a step. This is None in a token file with no document index."""
    tokens: int
    epoch_steps: int


def choose_sizes(config: Config, amount: Amount, has_examples: bool, drops: bool) -> tuple[dict[str, Any], StepSize]:
    """Gives the sections `packing` and `batch`. With `drops`, a sample that is longer than a row is left out."""
    seq_len, is_padded = config.packing.first_len, config.batch.layout == "padded"
    has_negatives = config.objective.type == "contrastive"
    amount = _what_fits(amount, seq_len, drops, truncates=is_padded and not has_negatives)
    if has_examples and amount.samples:
        examples = min(max(math.sqrt(amount.samples) / 2, _FEWEST_STEP_EXAMPLES), _MOST_STEP_EXAMPLES)
        # A query's negatives come from its batch, so a contrastive step is larger and has no micro-batches.
        steps = amount.samples / (2 * examples if has_negatives else examples)
    else:
        steps = max(math.sqrt(amount.tokens) / 8, amount.tokens / _MOST_STEP_TOKENS, 1)

    # A step of one or two rows cannot be shared among ranks, and holds samples of like length. So rows get shorter, but
    # keep room for twice the longest sample. That length is known only where every sample was measured.
    if not is_padded and amount.lengths is not None and amount.lengths.sum() == amount.tokens:
        shortest = max(_SHORTEST_ROW, 2 * amount.lengths.max(), amount.tokens / steps / _WANTED_ROWS)
        while seq_len // 2 >= shortest:
            seq_len //= 2

    rows = (amount.samples if is_padded else _count_packed_rows(amount, seq_len, has_examples)) or 1
    batch = {"global_size": 2 ** max(round(math.log2(rows / steps)), 0)}
    if batch["global_size"] * seq_len > _BATCH_TOKENS and not has_negatives:
        batch["micro_size"] = _BATCH_TOKENS // seq_len
    share = min(batch["global_size"] / rows, 1)
    examples_a_step = amount.samples and max(round(amount.samples * share), 1)
    step = StepSize(examples_a_step, round(amount.tokens * share), math.ceil(rows / batch["global_size"]))
    return {"packing": {"seq_len": seq_len}, "batch": batch}, step


def _what_fits(amount: Amount, seq_len: int, drops: bool, truncates: bool) -> Amount:
    """Gives what remains once long samples are dropped or truncated. It has no `lengths` if no measured one remains."""
    tokens, samples, lengths = amount
    if lengths is not None and samples:
        kept = lengths[lengths <= seq_len] if drops else np.minimum(lengths, seq_len) if truncates else lengths
        if kept.any():
            scale = tokens / int(lengths.sum())
            return Amount(int(kept.sum()) * scale, round(len(kept) * scale), kept)
    return Amount(min(tokens, samples * seq_len) if samples and (drops or truncates) else tokens, samples)


def _count_packed_rows(amount: Amount, seq_len: int, has_examples: bool) -> int:
    """Estimates the rows without packing any. Rows are full, unless the samples are too long to fill the gaps."""
    tokens, samples, lengths = amount
    if lengths is None:
        rows = math.ceil(tokens / seq_len)
        return min(rows, samples or rows) if has_examples else rows
    whole_rows, rests = np.divmod(lengths, seq_len)
    # A row holds at most n of the parts that are longer than 1 / (n + 1) of it.
    crowded = max(np.count_nonzero(rests > seq_len / (n + 1)) / n for n in range(1, 17))
    return math.ceil((whole_rows.sum() + max(rests.sum() / seq_len, crowded)) * (tokens / lengths.sum()))
