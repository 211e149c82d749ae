"""The `pretokenized` tokenizer: text that lists ids, such as `[1, 2, 3]`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.config import TokenizerConfig
from raypipe.errors import ConfigError, SampleError
from raypipe.tokenize.base import Tokenizer
from raypipe.util.arrays import Array

_SEPARATORS = r"[\t-\r\x{85}\p{Z},\[\]]+"
_DECIMAL = r"^\+?0*[0-9]{1,18}$"


class PretokenizedTokenizer(Tokenizer):
    def __init__(self, config: TokenizerConfig) -> None:
        self._size = config.vocab_size or 1
        self.bos_id, self.eos_id, self.pad_id, self.unk_id = config.bos_id, config.eos_id, config.pad_id, config.unk_id
        for name in "bos_id", "eos_id", "pad_id", "unk_id":
            if (getattr(config, name) or 0) >= self._size:
                raise ConfigError(f"tokenizer.{name} is {getattr(config, name)}, but vocab_size is only {self._size}.")

    def __len__(self) -> int:
        return self._size

    def decode_plain(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))

    def _encode(self, texts: pa.Array) -> tuple[Array, Array]:
        split = pc.split_pattern_regex(texts, _SEPARATORS)
        filled = pc.not_equal(split.flatten(), "")
        words, parents = split.flatten().filter(filled), split.value_parent_indices().filter(filled).to_numpy()
        decimals = pc.if_else(pc.match_substring_regex(words, _DECIMAL), pc.utf8_ltrim(words, "+"), "-1")
        ids = decimals.cast(pa.int64()).to_numpy()
        invalid = (ids < 0) | (ids >= self._size)
        if invalid.any():
            if self.unk_id is None:
                first = int(invalid.argmax())
                raise SampleError(
                    parents[first],
                    f"lists {words[first].as_py()!r:.40}, which is no id from 0 to {self._size - 1}. "
                    "Correct it, or set tokenizer.unk_id.",
                )
            ids = np.where(invalid, self.unk_id, ids)
        return ids, np.bincount(parents, minlength=len(texts))

    def _identity(self) -> list[object]:
        return ["pretokenized", self._size]
