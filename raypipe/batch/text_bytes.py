"""The bytes of text that a batch's targets stand for, which turn a loss into bits per byte."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raypipe.errors import ConfigError, DataError
from raypipe.tokenize.base import Tokenizer, to_strings
from raypipe.util.arrays import Array


class _ByteCounts(NamedTuple):
    token_bytes: Array
    added_space: int
    """The bytes that the tokenizer puts before a text's first word, as SentencePiece does. No text had them."""
    opening: list[int]
    """The id that stands just before a text, if there is one."""


class TextBytes:
    """It looks at the vocabulary only when it is first needed. It is pickled without the tokenizer, as batches are."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __getstate__(self) -> dict[str, Any]:
        return {"table": self.table}

    @cached_property
    def table(self) -> _ByteCounts:
        counts = self._tokenizer.count_token_bytes()
        try:
            added = max(int(counts[self._tokenizer.encode_plain(to_strings(["a"])).tokens].sum()) - 1, 0)
        except DataError:
            added = 0
        narrow = counts.astype(np.min_scalar_type(counts.max()))
        return _ByteCounts(narrow, added, self._tokenizer.affixes(add_bos=True, add_eos=False)[0][-1:])


def count_bytes(batch: Any, text_bytes: TextBytes | None, labels: Array, segment_ids: Array, count: int) -> Array:
    """Gives the sum for each of a `Batch`'s `count` segments."""
    if text_bytes is None:
        raise ConfigError("batch.num_bytes needs to know the text of each id. Give the pipeline its tokenizer.")
    if batch.alignment == "none":
        return np.zeros(count, np.int64)
    table, is_target = text_bytes.table, (labels != batch.ignore_index) & (segment_ids >= 0)
    sizes = table.token_bytes[labels[is_target]].astype(np.int64)
    if table.added_space and table.opening:
        ids = batch["input_ids"].cpu().numpy()
        before = ids if batch.alignment == "shifted" else np.roll(ids, 1, axis=1)
        sizes = np.maximum(sizes - table.added_space * np.isin(before[is_target], table.opening), 0)
    return np.bincount(segment_ids[is_target], sizes, count).astype(np.int64)
