"""Runs a recipe, on as many threads as `tokenizers` would be allowed. Importing this loads Numba."""

import os
from itertools import pairwise

import numpy as np
import pyarrow as pa

from raypipe.tokenize.words.cache import WordCache
from raypipe.tokenize.words.characters import Characters
from raypipe.tokenize.words.models import has_compiled_bpe, load_model
from raypipe.tokenize.words.recipe import Recipe
from raypipe.tokenize.words.splitting import load_splitter
from raypipe.util.arrays import Array, string_bytes
from raypipe.util.machine import spare_cores
from raypipe.util.threads import in_parallel

_MOST_THREADS = 4
"""The most threads of one call. Each has a cache of its own, and so encodes the common words again."""
_THREAD_BYTES = 2**17
"""The least text that is worth a thread."""
_MOST_BYTES = 2**26
"""The most text in one call. Offsets are held in 32 bits, and normalizing can make a text many times as long."""


class WordBackend:
    """raypipe's own backend, which encodes each distinct word once and without the GIL."""

    has_compiled_bpe = staticmethod(has_compiled_bpe)

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._characters, self._model = recipe, Characters(recipe), load_model(recipe.vocabulary)
        self._split = load_splitter(recipe, self._characters.kinds)
        self._idle: list[WordCache] = []

    def encode(self, texts: pa.Array) -> tuple[Array, Array]:
        data, offsets = string_bytes(texts)
        if len(data) < 2 * _THREAD_BYTES or (threads := min(_allowed_threads(), len(data) // _THREAD_BYTES)) == 1:
            return self.encode_bytes(data, offsets)
        firsts = {0, *offsets.searchsorted(np.arange(threads) * len(data) // threads).tolist()} - {len(texts)}
        parts = [texts[start:stop] for start, stop in pairwise([*sorted(firsts), len(texts)])]
        ids, lengths = zip(*in_parallel(lambda part: self.encode_bytes(*string_bytes(part)), parts))
        return np.concatenate(ids), np.concatenate(lengths)

    def encode_bytes(self, data: Array, offsets: Array) -> tuple[Array, Array]:
        """Encodes on the calling thread. The texts lie end to end in `data`."""
        if len(data) > _MOST_BYTES:
            raise ValueError("The text is too long.")
        data.flags.writeable = False  # Otherwise Numba would compile the loops twice, for writable arrays too.
        try:
            cache = self._idle.pop()
        except IndexError:
            cache = WordCache(self._recipe, self._encode_words)
        encoded = cache.encode(data, offsets)
        self._idle.append(cache)
        return encoded

    def _encode_words(self, data: Array, offsets: Array) -> tuple[Array, Array]:
        points = self._characters.normalize(data, offsets)
        spans, words = np.empty((len(points), 2), np.int32), np.empty(len(offsets), np.int64)
        self._split(points, spans, words)
        ids, id_offsets = np.empty(4 * len(points), np.int32), np.empty(len(points), np.int64)
        self._model(points, spans[: words[-1]], ids, id_offsets)
        id_offsets = id_offsets[words]
        return ids[: id_offsets[-1]], id_offsets


def _allowed_threads() -> int:
    if os.environ.get("TOKENIZERS_PARALLELISM", "true").lower() in ("", "off", "false", "f", "no", "n", "0"):
        return 1
    limit = os.environ.get("RAYON_NUM_THREADS", "")
    return min(int(limit) if limit.isdecimal() and int(limit) else spare_cores(), _MOST_THREADS)
