"""The `char` tokenizer: one id for each character of a corpus, in the order first seen."""

import json
import sys
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, NonNegativeInt, ValidationError

from raypipe.errors import DataError, SampleError
from raypipe.tokenize.base import Tokenizer, batches_of, read_vocabulary
from raypipe.util.arrays import Array, offsets_of, run_of, string_bytes


class _Vocabulary(BaseModel):
    """The layout of `vocab.json`. A character's position is its id."""

    chars: list[str]
    bos: NonNegativeInt
    eos: NonNegativeInt
    pad: NonNegativeInt
    unk: NonNegativeInt | None = None


class CharTokenizer(Tokenizer):
    file_name = "vocab.json"

    def __init__(self, vocabulary: _Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.bos_id, self.eos_id, self.pad_id, self.unk_id = (
            vocabulary.bos,
            vocabulary.eos,
            vocabulary.pad,
            vocabulary.unk,
        )

    @classmethod
    def fit(cls, texts: Iterable[str], include_unknown: bool) -> "CharTokenizer":
        # PAD, BOS, EOS and UNK are the characters U+0000 to U+0003.
        found = list(range(4 if include_unknown else 3))
        seen = np.zeros(sys.maxunicode + 1, bool)
        seen[found] = True
        for _, batch in batches_of(texts):
            points = _code_points(batch)[0]
            new, firsts = np.unique(points[~seen[points]], return_index=True)
            found += new[np.argsort(firsts)].tolist()
            seen[new] = True
        return cls(_Vocabulary(chars=list(map(chr, found)), pad=0, bos=1, eos=2, unk=3 if include_unknown else None))

    @classmethod
    def load(cls, path: str | None) -> "CharTokenizer":
        file, content = read_vocabulary(path, cls.file_name)
        try:
            vocabulary = _Vocabulary.model_validate(json.loads(content))
        except (ValueError, ValidationError):
            raise DataError(f"{file} is no char vocabulary: a JSON object with chars, bos, eos, pad and unk.") from None
        chars = vocabulary.chars
        if any(len(char) != 1 for char in chars) or len(set(chars)) < len(chars):
            raise DataError(f"{file} is damaged: its chars should be single characters, each listed once.")
        if max(vocabulary.bos, vocabulary.eos, vocabulary.pad, vocabulary.unk or 0) >= len(chars):
            raise DataError(f"{file} is damaged: a special id lies beyond its {len(chars)} chars.")
        return cls(vocabulary)

    def __len__(self) -> int:
        return len(self._vocabulary.chars)

    def decode_plain(self, ids: list[int]) -> str:
        return "".join("?" if token == self.unk_id else self._vocabulary.chars[token] for token in ids)

    @cached_property
    def _ids(self) -> Array:
        """The id of each code point. The last entry stands for every higher one."""
        points = list(map(ord, self._vocabulary.chars))
        ids = np.full(max(points) + 2, -1 if self.unk_id is None else self.unk_id, np.int32)
        ids[points] = np.arange(len(points))
        return ids

    def _encode(self, texts: pa.Array) -> tuple[Array, Array]:
        points, lengths = _code_points(texts)
        ids = self._ids.take(points, mode="clip")
        if ids.min(initial=0) < 0:
            offsets, first = offsets_of(lengths), ids.argmin()
            text = run_of(offsets, first)
            raise SampleError(
                text,
                f"has {chr(points[first])!r} (U+{points[first]:04X}) at character {first - offsets[text]}, which is "
                "not in the vocabulary. Fit the tokenizer on this text too, or with include_unknown.",
            )
        return ids, lengths

    def _identity(self) -> list[str]:
        return self._vocabulary.chars

    def _files(self, name: str) -> dict[str, str]:
        return {name: self._vocabulary.model_dump_json()}


def _code_points(texts: pa.Array) -> tuple[Array, Array]:
    """Gives all characters end to end, and how many each text has."""
    data, offsets = string_bytes(texts)
    points = np.frombuffer(data.tobytes().decode().encode("utf-32-le"), "<u4")
    continuations = np.flatnonzero(data >> 6 == 0b10)
    return points, np.diff(offsets - np.searchsorted(continuations, offsets))
