"""Chooses among the backends that are faster than the reference, and uses none that gets a probe wrong."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.errors import DataError
from raypipe.tokenize.words.recipe import Recipe
from raypipe.util.arrays import Array, gather, offsets_of, take_rows, to_numpy

Encoded = tuple[Array, Array]
"""All ids end to end, and how many each text has."""
Reference = Callable[[list[str]], Encoded]

IDENTITY_TEXT = "It's  2024:\tThe ﬁrst Café\r\n\n  naïve Привет 你好 ½ 🙂 x_1=[0.50];"
"""Its ids stand for the normalizer and pre-tokenizer in a fingerprint, so it must never change."""
_PROBES = [
    IDENTITY_TEXT,
    *[
        "",
        " ",
        "\n",
        "  leading",
        "trailing  ",
        "a  1  22\n\n333 4444",
        "\t'refs I'LL we'Ve 'ſ",
        "e\u0301 A\u030a \u212b",
    ],
    *["a\u00a0b\u2003c\u3000\u200b\ufeffd\x85e\x0b\x0c", "👩‍👩‍👧 🇫🇷", "日本語のテキスト、한국어 العربية हिन्दी ١٢٣ Ⅳ²"],
    *["def f(x):\n    return x**2  # ok\n\n\n", "=" * 70 + " " * 70 + "a" * 70, "https://example.org/a_b?c=1&d=%20"],
    *["\n<0xAB>", "\n<unk>"],  # fastokens can take these for the tokens, though no merge makes them.
]
_MOST_SOUGHT_CHARACTERS = 2**15
"""Arrow cannot compile a pattern of any length."""
_LOADING = threading.Lock()


class Backend(Protocol):
    def encode(self, texts: pa.Array) -> Encoded:
        """The reference's ids of a `large_string` array without nulls, or a `ValueError` if it cannot be sure."""


class Backends:
    """Each is loaded when a text first needs it. The probes' answers travel along, so a worker needs no reference."""

    def __init__(
        self,
        load_fastokens: Callable[[], Backend],
        recipe: Recipe | None,
        added: list[str],
        sought: list[str],
        reference: Reference,
    ) -> None:
        """`sought` are the added tokens that are read from text. A recipe knows nothing of them."""
        self._load_fastokens, self._loaded = load_fastokens, dict[str, Backend | None]()
        self._recipe = recipe if sum(map(len, sought)) <= _MOST_SOUGHT_CHARACTERS else None
        self._sought = "|".join("".join(rf"\x{{{ord(letter):x}}}" for letter in token) for token in sought)
        probes = _PROBES + [form.format(token) for token in added[:50] + added[-50:] for form in ("{0}", "a {0} b{0}c")]
        self._probes = to_array(probes)
        try:
            self._answers = reference(probes)
        except DataError:
            self._loaded = {"fastokens": None, "words": None}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": {name: None for name, backend in list(self._loaded.items()) if not backend}}

    def fastokens(self, loading: Callable[[], Backend] | None = None) -> Backend | None:
        """`loading` waits for one that was started ahead."""
        with _LOADING:
            if "fastokens" not in self._loaded:
                everything = np.arange(len(self._probes))
                self._loaded["fastokens"] = self._if_right(loading or self._load_fastokens, everything)
            return self._loaded["fastokens"]

    def words(self) -> Backend | None:
        if not (recipe := self._recipe):
            return None
        with _LOADING:
            if "words" not in self._loaded:
                from raypipe.tokenize.words.backend import WordBackend

                plain = np.flatnonzero(~self._spell_sought(self._probes))
                self._loaded["words"] = self._if_right(lambda: WordBackend(recipe), plain)
            return self._loaded["words"]

    def _if_right(self, load: Callable[[], Backend], probes: Array) -> Backend | None:
        with suppress(ValueError):
            found = (backend := load()).encode(take_rows(self._probes, probes))
            if all(map(np.array_equal, found, taken(self._answers, probes))):
                return backend
        return None

    def _spell_sought(self, texts: pa.Array) -> Array:
        if not (self._sought and len(texts)):
            return np.zeros(len(texts), bool)
        return to_numpy(pc.match_substring_regex(texts, self._sought)).astype(bool)

    def encode(self, texts: pa.Array, reference: Reference) -> Encoded:
        if not (words := self.words()):
            return _encode(self.fastokens(), texts, reference)
        if not (spell_sought := self._spell_sought(texts)).any():
            return _encode(words, texts, reference)
        plain, others = np.flatnonzero(~spell_sought), np.flatnonzero(spell_sought)
        first = _encode(words, take_rows(texts, plain), reference)
        second = _encode(self.fastokens(), take_rows(texts, others), reference)
        return taken(_joined(first, second), np.concatenate([plain, others]).argsort())


def to_array(texts: list[str]) -> pa.Array:
    """`pa.array` would first import pandas."""
    encoded = list(map(str.encode, texts))
    offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers)


def _encode(backend: Backend | None, texts: pa.Array, reference: Reference) -> Encoded:
    if backend:
        with suppress(ValueError):
            return backend.encode(texts)
        if half := len(texts) // 2:  # Narrow down which text needs the reference.
            return _joined(_encode(backend, texts[:half], reference), _encode(backend, texts[half:], reference))
    return reference(texts.to_pylist())


def _joined(left: Encoded, right: Encoded) -> Encoded:
    return np.concatenate([left[0], right[0]]), np.concatenate([left[1], right[1]])


def taken(encoded: Encoded, texts: Array) -> Encoded:
    ids, lengths = encoded
    return gather(ids, offsets_of(lengths)[texts], lengths[texts]), lengths[texts]
