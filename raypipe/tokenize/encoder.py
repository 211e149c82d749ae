"""Runs a `tokenizer.json`. `tokenizers` is the reference; fastokens serves wherever it gives the same ids."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import chain, filterfalse
from typing import Any

import fastokens
import numpy as np
import tokenizers

from raypipe.errors import DataError, SampleError
from raypipe.util.arrays import Array
from raypipe.util.digest import digest

GPT4_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
_GPT4_AS_FASTOKENS_KNOWS_IT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2_WITH_SINGLE_DIGITS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"

_DISPUTED = "".join(map(chr, [0x180E, *range(0x11DE0, 0x11DEA), *range(0x16FF4, 0x16FF7)]))
"""The two libraries' regex engines disagree on whether the first is a space, and the others (Unicode 17) digits."""

_IDENTITY_TEXT = "It's  2024:\tThe ﬁrst Café\r\n\n  naïve Привет 你好 ½ 🙂 x_1=[0.50];"
"""Its ids stand for the normalizer and pre-tokenizer in a fingerprint, so it must never change."""
_PROBES = [
    _IDENTITY_TEXT,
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
]


class Encoder:
    """Ids of plain text, with no template, truncation or padding. Special tokens are read from it only if `parse`."""

    def __init__(self, content: bytes | str, name: str, parse: bool = False) -> None:
        self._parse = parse
        # fastokens takes as long to load as all the rest, and does not hold the GIL.
        with ThreadPoolExecutor(1) as pool:
            try:
                spec = json.loads(content)
                self.saved_padding = spec.get("padding") or {}
                loading = pool.submit(_load_fast, _for_fastokens(spec))
                self.json = json.dumps(spec | {"truncation": None, "padding": None})
                vocabulary = self.reference.get_vocab()
            except Exception as error:  # `tokenizers` raises nothing narrower.
                raise DataError(f"{name} is not a tokenizer.json that `tokenizers` can load: {error}") from None
            if spec["model"].get("dropout"):
                raise DataError(f"{name} has BPE dropout, so its ids differ from run to run. Set dropout to null.")
            self.fingerprint = self._take_fingerprint(spec, vocabulary)
        self.size = max(vocabulary.values(), default=0) + 1
        self.unk_token = spec["model"].get("unk_token")
        self.processor = (spec.get("post_processor") or {}).get("type")
        self.specials = {token["content"]: token["id"] for token in spec.get("added_tokens", []) if token["special"]}
        self._added = [token["content"] for token in spec.get("added_tokens", [])]
        pieces = spec["model"]["vocab"] if isinstance(self.reference.model, tokenizers.models.Unigram) else []
        self.special_pieces = [piece for piece, _ in pieces if piece in self.specials]
        """Special tokens that the model itself would find in text, as a Unigram model does."""
        self._fast = self._if_right(loading.result())

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("reference", "_for_text", "_fast")}

    def _take_fingerprint(self, spec: dict[str, Any], vocabulary: dict[str, int]) -> str:
        model = spec["model"]
        # Older files spell a merge as one string, newer ones as a pair.
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges", [])]
        # A word-level model without its unknown token raises on text that it does not know.
        covers_all = model.get("unk_token") in (None, *model["vocab"]) and model.get("unk_id", 0) is not None
        sample = self.reference.encode(_IDENTITY_TEXT, add_special_tokens=False).ids if covers_all else []
        return digest(sorted(f"{number} {token}" for token, number in vocabulary.items()), merges, sample)

    @cached_property
    def reference(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self.json)
        tokenizer.encode_special_tokens = True
        return tokenizer

    @property
    def text_only_json(self) -> str:
        """The same ids, with the special pieces renamed so that no text spells them."""
        if not self.special_pieces:
            return self.json
        spec, names = json.loads(self.json), {piece: f" \ufdef{piece}" for piece in self.special_pieces}
        spec["model"]["vocab"] = [[names.get(piece, piece), score] for piece, score in spec["model"]["vocab"]]
        for token in spec["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        return json.dumps(spec)

    @cached_property
    def _for_text(self) -> tokenizers.Tokenizer:
        if not (self._parse or self.special_pieces):
            return self.reference
        tokenizer = tokenizers.Tokenizer.from_str(self.json if self._parse else self.text_only_json)
        tokenizer.encode_special_tokens = not self._parse
        return tokenizer

    @property
    def fast(self) -> fastokens.Tokenizer | None:
        """None where fastokens cannot load the file or gets a probe wrong."""
        with _LOADING:
            if "_fast" not in vars(self):  # It came from another process.
                self._fast = self._if_right(_load_fast(_for_fastokens(json.loads(self.json))))
            return self._fast

    def _if_right(self, fast: fastokens.Tokenizer | None) -> fastokens.Tokenizer | None:
        added = self._added[:50] + self._added[-50:]
        probes = _PROBES + [form.format(token) for token in added for form in ("{0}", "a {0} b{0}c")]
        try:
            same = fast and all(
                map(np.array_equal, _encode_fast(fast, probes, self._parse), self.encode_by_reference(probes))
            )
        except (ValueError, DataError):
            return None
        return fast if same else None

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        """All ids end to end, and how many each text has."""
        if (fast := self.fast) is None:
            return self.encode_by_reference(texts)
        if not any(character in text for text in filterfalse(str.isascii, texts) for character in _DISPUTED):
            with suppress(ValueError):  # It refuses a byte that has no token, where the reference skips it.
                return _encode_fast(fast, texts, self._parse)
        # Narrow down which text needs the reference.
        if len(texts) == 1:
            return self.encode_by_reference(texts)
        left, right = self.encode(texts[: len(texts) // 2]), self.encode(texts[len(texts) // 2 :])
        return np.concatenate([left[0], right[0]]), np.concatenate([left[1], right[1]])

    def encode_by_reference(self, texts: list[str]) -> tuple[Array, Array]:
        try:
            ids = [encoding.ids for encoding in self._for_text.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception:  # `tokenizers` raises nothing narrower.
            for index, text in enumerate(texts):
                try:
                    self._for_text.encode(text, add_special_tokens=False)
                except Exception as error:
                    raise SampleError(index, f"cannot be tokenized: {error}") from None
            raise
        return np.fromiter(chain.from_iterable(ids), np.uint32), np.fromiter(map(len, ids), np.int64)


_LOADING = threading.Lock()


@lru_cache(4)
def load_encoder(content: bytes | str, name: str, parse: bool = False) -> Encoder:
    """Pipelines with one tokenizer, as for training and validation, share the cost of loading it."""
    return Encoder(content, name, parse)


def split_bytes_by(pattern: str) -> dict[str, Any]:
    """The pre-tokenizer of a byte-level BPE with its own pattern."""
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [split, to_bytes]}


def _for_fastokens(spec: dict[str, Any]) -> str:
    plain = dict.fromkeys(["truncation", "padding", "post_processor"])
    return json.dumps(spec | plain | {"pre_tokenizer": _faster_equivalent(spec.get("pre_tokenizer"))})


def _load_fast(text: str) -> fastokens.Tokenizer | None:
    try:
        return fastokens.Tokenizer.from_json_str(text)
    except ValueError:
        return None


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


def _encode_fast(tokenizer: fastokens.Tokenizer, texts: list[str], parse: bool) -> tuple[Array, Array]:
    ids, offsets = tokenizer.encode_batch_flat(texts, add_special_tokens=False, split_special_tokens=not parse)
    return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8"))
