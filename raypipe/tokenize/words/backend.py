"""Runs a recipe, on as many threads as `tokenizers` would be allowed. Importing this loads Numba."""

import os
from itertools import pairwise

import numpy as np
import pyarrow as pa

from raypipe.tokenize.words.cache import WordCache
from raypipe.tokenize.words.models import load_model
from raypipe.tokenize.words.recipe import Recipe
from raypipe.tokenize.words.splitting import Splitter
from raypipe.util.arrays import Array, string_bytes
from raypipe.util.machine import spare_cores
from raypipe.util.threads import in_parallel

_MOST_THREADS = 4
"""Each has a cache of its own, and so encodes the common words again."""
_THREAD_BYTES = 2**17
"""Less text is not worth a thread."""
_MOST_BYTES = 2**26
"""Places are held in 32 bits, and normalizing can make a text many times as long."""


class WordBackend:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._splitter, self._model = recipe, Splitter(recipe), load_model(recipe.vocabulary)
        self._idle: list[WordCache] = []

    def encode(self, texts: pa.Array) -> tuple[Array, Array]:
        texts.validate(full=True)  # The loops trust UTF-8.
        data, offsets = string_bytes(texts)
        if len(data) > _MOST_BYTES:
            raise ValueError("The text is too long.")
        threads = max(min(_allowed_threads(), len(data) // _THREAD_BYTES), 1)
        firsts = {0, *offsets.searchsorted(np.arange(threads) * len(data) // threads).tolist()} - {len(texts)}
        parts = [texts[start:stop] for start, stop in pairwise([*sorted(firsts), len(texts)])]
        if len(parts) <= 1:
            return self._encode_part(texts)
        ids, lengths = zip(*in_parallel(self._encode_part, parts))
        return np.concatenate(ids), np.concatenate(lengths)

    def _encode_part(self, texts: pa.Array) -> tuple[Array, Array]:
        try:
            cache = self._idle.pop()
        except IndexError:
            cache = WordCache(self._recipe, self._encode_words)
        encoded = cache.encode(*string_bytes(texts))
        if len(self._idle) < _MOST_THREADS:
            self._idle.append(cache)
        return encoded

    def _encode_words(self, words: Array) -> tuple[Array, Array]:
        points, pretoken_offsets, word_offsets = self._splitter.split(words)
        ids, id_offsets = self._model(points, pretoken_offsets)
        return ids, id_offsets[word_offsets]


def _allowed_threads() -> int:
    if os.environ.get("TOKENIZERS_PARALLELISM", "true").lower() in ("", "off", "false", "f", "no", "n", "0"):
        return 1
    limit = os.environ.get("RAYON_NUM_THREADS", "")
    return min(int(limit) if limit.isdecimal() and int(limit) else spare_cores(), _MOST_THREADS)
