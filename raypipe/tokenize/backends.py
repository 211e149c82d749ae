"""Chooses among the backends that are faster than the reference, and uses none that gets a probe wrong."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.errors import DataError
from raypipe.tokenize.long_words import LONGEST_WORD
from raypipe.tokenize.words.recipe import Recipe
from raypipe.util.arrays import Array, gather, offsets_of, string_array, take_rows

if TYPE_CHECKING:
    from raypipe.tokenize.words.backend import WordBackend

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
"""The most characters of added tokens that are sought in texts, as Arrow cannot compile a very long pattern."""
_SPARE_BYTES, _CALL_BYTES = 2**18, 64
"""How much text goes to the reference at first, and how many bytes each call counts for beyond its text.

The reference encodes this much in less time than a backend takes to load.
"""
_FIRST_BYTES = 2**26
"""How much text goes to fastokens while the loops are not yet compiled, so that the first batches do not wait."""
_LOADING = threading.Lock()


class Backend(Protocol):
    def encode(self, texts: pa.Array) -> Encoded:
        """Gives the reference's ids for a `large_string` array without nulls. Raises a `ValueError` if it is unsure."""


class Backends:
    """The fast backends of one tokenizer, each of which is loaded when a text first needs it.

    The reference's ids for the probes are pickled with this object, so a worker can check a backend without the
    reference.
    """

    def __init__(
        self,
        load_fastokens: Callable[[], Backend],
        recipe: Recipe | None,
        added: list[str],
        sought: list[str],
        reference: Reference,
    ) -> None:
        """`sought` are the added tokens that are read from text. A recipe knows nothing of them."""
        self._load_fastokens, self._loaded = load_fastokens, dict[str, Any]()
        self._num_bytes, self._spare_bytes = 0, _SPARE_BYTES
        self._recipe = recipe if sum(map(len, sought)) <= _MOST_SOUGHT_CHARACTERS else None
        self._sought = "|".join("".join(rf"\x{{{ord(letter):x}}}" for letter in token) for token in sought)
        self._sought_in_one = re.compile("|".join(map(re.escape, sought))) if sought and self._recipe else None
        probes = _PROBES + [form.format(token) for token in added[:50] + added[-50:] for form in ("{0}", "a {0} b{0}c")]
        self._probes = string_array(probes)
        try:
            self._answers = reference(probes)
        except DataError:
            self._loaded = {"fastokens": None, "words": None}

    def __getstate__(self) -> dict[str, Any]:
        failed = {name: None for name, backend in list(self._loaded.items()) if not backend}
        return vars(self) | {"_loaded": failed, "_num_bytes": 0, "_spare_bytes": 0}

    def fastokens(self) -> Backend | None:
        return self._once("fastokens", lambda: self._if_right(self._load_fastokens, np.arange(len(self._probes))))

    def words(self) -> "WordBackend | None":
        return self._once("words", self._load_words)

    def _once(self, name: str, load: Callable[[], Backend | None]) -> Any:
        if name not in self._loaded:
            with _LOADING:
                if name not in self._loaded:
                    self._loaded[name] = load()
        return self._loaded[name]

    def _load_words(self) -> Backend | None:
        if not self._recipe:
            return None
        from raypipe.tokenize.words.backend import WordBackend

        return self._if_right(partial(WordBackend, self._recipe), np.flatnonzero(~self._spell_sought(self._probes)))

    def _puts_off_words(self, texts: pa.Array) -> bool:
        """Tells whether these texts should go to fastokens, because the loops for words are not compiled yet.

        Only the loops can encode an enormous word. Texts that may hold one are never put off, or whether they are
        refused would depend on what is compiled.
        """
        if "words" in self._loaded or not self._recipe or self._num_bytes > _FIRST_BYTES or texts.nbytes > LONGEST_WORD:
            return False
        from raypipe.tokenize.words.backend import WordBackend

        return not WordBackend.has_compiled_bpe() and bool(self.fastokens())

    def _if_right(self, load: Callable[[], Backend], probes: Array) -> Backend | None:
        with suppress(ValueError):
            found = (backend := load()).encode(take_rows(self._probes, probes))
            if all(map(np.array_equal, found, taken(self._answers, probes))):
                return backend
        return None

    def _spell_sought(self, texts: pa.Array) -> Array:
        if not (self._sought and len(texts)):
            return np.zeros(len(texts), bool)
        return np.asarray(pc.match_substring_regex(texts, self._sought).fill_null(False))

    def encode(self, texts: pa.Array, reference: Reference) -> Encoded:
        self._num_bytes += texts.nbytes + _CALL_BYTES
        if self._num_bytes < self._spare_bytes:  # A small job neither loads Numba nor waits for it to compile.
            return reference(texts.to_pylist())

        def encode_otherwise(texts: pa.Array) -> Encoded:
            return _encode(self.fastokens(), texts, lambda refused: reference(refused.to_pylist()))

        words = None if self._puts_off_words(texts) else self.words()
        if not words or not (spell_sought := self._spell_sought(texts)).any():
            return _encode(words, texts, encode_otherwise)
        plain, others = np.flatnonzero(~spell_sought), np.flatnonzero(spell_sought)
        first = _encode(words, take_rows(texts, plain), encode_otherwise)
        second = encode_otherwise(take_rows(texts, others))
        return taken(_joined(first, second), np.concatenate([plain, others]).argsort())

    def encode_one(self, text: str) -> list[int] | None:
        """Encodes one text without the cost of Arrow's arrays. Gives None for a text that needs `encode`."""
        if (words := self._loaded.get("words")) and not (self._sought_in_one and self._sought_in_one.search(text)):
            try:
                data = np.frombuffer(text.encode(), np.uint8)
                return words.encode_bytes(data, np.array([0, len(data)]))[0].tolist()
            except ValueError:
                pass
        return None


def _encode(backend: Backend | None, texts: pa.Array, otherwise: Callable[[pa.Array], Encoded]) -> Encoded:
    if backend:
        with suppress(ValueError):
            return backend.encode(texts)
        if half := len(texts) // 2:  # Narrow down which text it refuses.
            return _joined(_encode(backend, texts[:half], otherwise), _encode(backend, texts[half:], otherwise))
    return otherwise(texts)


def _joined(left: Encoded, right: Encoded) -> Encoded:
    return np.concatenate([left[0], right[0]]), np.concatenate([left[1], right[1]])


def taken(encoded: Encoded, texts: Array) -> Encoded:
    ids, lengths = encoded
    return gather(ids, offsets_of(lengths)[texts], lengths[texts]), lengths[texts]
