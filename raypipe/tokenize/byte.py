"""The `byte` tokenizer: ids 0 to 255 are UTF-8 bytes, and BOS, EOS and PAD follow."""

import numpy as np
import pyarrow as pa

from raypipe.tokenize.base import Tokenizer
from raypipe.util.arrays import Array, string_bytes


class ByteTokenizer(Tokenizer):
    def __init__(self, add_special_tokens: bool) -> None:
        if add_special_tokens:
            self.bos_id, self.eos_id, self.pad_id = 256, 257, 258

    def __len__(self) -> int:
        return 256 if self.pad_id is None else 259

    def decode_plain(self, ids: list[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")

    def count_token_bytes(self) -> Array:
        return (np.arange(len(self)) < 256).astype(np.int32)

    def _encode(self, texts: pa.Array) -> tuple[Array, Array]:
        data, offsets = string_bytes(texts)
        return data, np.diff(offsets)

    def _identity(self) -> str:
        return "byte"
