"""Runs a `tokenizer.json` on fastokens, which knows byte-level BPE with any pattern, and added tokens."""

import json
import sys
import unicodedata
from functools import cache
from itertools import chain
from typing import Any

import fastokens
import numpy as np
import pyarrow as pa

from raypipe.tokenize.long_words import LONGEST_WORD, has_long_word
from raypipe.tokenize.words.vocabularies import code_points, matching
from raypipe.util.arrays import Array, string_bytes

_PLANES = (0, 1, 2, 3, 14)
"""The others have no characters, or private ones."""
_RECLASSED = [0x0295, 0x180E]
"""Unicode has changed whether the first is a small letter, and whether the second is a space."""


class FastokensBackend:
    def __init__(self, text: str, normalizers: set[str]) -> None:
        """Raises a `ValueError` for a tokenizer that fastokens does not know."""
        if not normalizers <= {"NFC", "Prepend", "Replace"}:
            raise ValueError("The normalizer may depend on the version of Unicode.")
        self._tokenizer, self._is_settled = fastokens.Tokenizer.from_json_str(text), _settled("NFC" in normalizers)

    def encode(self, texts: pa.Array) -> tuple[Array, Array]:
        """fastokens itself refuses a byte that has no token, where the reference skips it."""
        data, offsets = string_bytes(texts)
        if not self._is_settled[code_points(str(data[data >= 0x80].data, "utf-8"))].all():
            raise ValueError("The backends may disagree.")
        long_texts = np.flatnonzero(np.diff(offsets) >= LONGEST_WORD)
        if any(has_long_word(data[offsets[text] : offsets[text + 1]]) for text in long_texts):
            raise ValueError("A word is too long. The reference refuses it.")
        ids, offsets = self._tokenizer.encode_batch_flat(
            texts.to_pylist(), add_special_tokens=False, split_special_tokens=True
        )
        return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8"))


@cache
def _settled(composes: bool) -> Array:
    """For each code point, whether the reference knows it. fastokens may come to have a later version of Unicode."""
    points = (np.array(_PLANES)[:, None] << 16 | np.arange(2**16)).astype("<u4")
    text = points.tobytes().decode("utf-32-le", "ignore")
    is_settled = np.zeros(sys.maxunicode + 1, bool)
    is_settled[matching(r"\P{Cn}", text)] = True
    if composes:  # The reference's NFC is older still. Since 3.2, only these have gained an order or a composition.
        later = matching(r"\p{M}\x{10000}-\x{1EFFF}", text).tolist()
        is_settled[[point for point in later if unicodedata.ucd_3_2_0.category(chr(point)) == "Cn"]] = False
    is_settled[_RECLASSED] = False
    return is_settled


def for_fastokens(spec: dict[str, Any]) -> str:
    model, plain = spec["model"], dict.fromkeys(["truncation", "padding", "post_processor"])
    merges = model.get("merges")
    if merges and not isinstance(merges[0], str) and " " not in "".join(chain.from_iterable(merges)):
        model = model | {"merges": list(map(" ".join, merges))}  # As pairs, they take half as much memory again.
    return json.dumps(spec | plain | {"model": model})
