"""Runs a `tokenizer.json` on fastokens, which knows byte-level BPE."""

import json
from itertools import chain
from typing import Any

import fastokens
import numpy as np
import pyarrow as pa

from raypipe.tokenize.long_words import LONGEST_WORD, has_long_word
from raypipe.util.arrays import Array, string_bytes

GPT4_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
_GPT4_AS_FASTOKENS_KNOWS_IT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2_WITH_SINGLE_DIGITS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"

_DISPUTED = [chr(point).encode() for point in (0x180E, *range(0x11DE0, 0x11DEA), *range(0x16FF4, 0x16FF7))]
"""The two libraries' regex engines disagree on whether the first is a space, and the others (Unicode 17) digits."""


class FastokensBackend:
    def __init__(self, text: str) -> None:
        """Raises a `ValueError` for a tokenizer that fastokens does not know."""
        self._tokenizer = fastokens.Tokenizer.from_json_str(text)

    def encode(self, texts: pa.Array) -> tuple[Array, Array]:
        """fastokens itself refuses a byte that has no token, where the reference skips it."""
        data, offsets = string_bytes(texts)
        if _has_disputed(data):
            raise ValueError("The backends may disagree.")
        long_texts = np.flatnonzero(np.diff(offsets) >= LONGEST_WORD)
        if any(has_long_word(data[offsets[text] : offsets[text + 1]]) for text in long_texts):
            raise ValueError("A word is too long. The reference refuses it.")
        ids, offsets = self._tokenizer.encode_batch_flat(
            texts.to_pylist(), add_special_tokens=False, split_special_tokens=True
        )
        return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8"))


def _has_disputed(data: Array) -> bool:
    """Few characters start as these do, so only those are looked at."""
    starts = np.flatnonzero((data == _DISPUTED[0][0]) | (data == _DISPUTED[1][0]))
    suspects = data.take(starts[:, None] + np.arange(4), mode="clip").tobytes()
    return any(character in suspects for character in _DISPUTED)


def for_fastokens(spec: dict[str, Any]) -> str:
    model, plain = spec["model"], dict.fromkeys(["truncation", "padding", "post_processor"])
    merges = model.get("merges")
    if merges and not isinstance(merges[0], str) and " " not in "".join(chain.from_iterable(merges)):
        model = model | {"merges": list(map(" ".join, merges))}  # As pairs, they take half as much memory again.
    return json.dumps(spec | plain | {"model": model, "pre_tokenizer": _faster_equivalent(spec.get("pre_tokenizer"))})


def split_bytes_by(pattern: str) -> dict[str, Any]:
    """The pre-tokenizer of a byte-level BPE with its own pattern."""
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [split, to_bytes]}


def _faster_equivalent(pre_tokenizer: Any) -> Any:
    """The same splits, spelt in a way that fastokens runs three to four times as fast."""
    match pre_tokenizer:
        case {
            "pretokenizers": [
                {"type": "Digits", "individual_digits": True},
                {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
            ]
        }:
            return split_bytes_by(_GPT2_WITH_SINGLE_DIGITS)
    return (
        split_bytes_by(_GPT4_AS_FASTOKENS_KNOWS_IT) if pre_tokenizer == split_bytes_by(GPT4_PATTERN) else pre_tokenizer
    )
