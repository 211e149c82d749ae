"""Runs a `tokenizer.json`. `tokenizers` is the reference; a faster backend serves wherever it gives the same ids."""

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import tokenizers

from raypipe.errors import DataError, SampleError
from raypipe.tokenize.backends import IDENTITY_TEXT, Backends, Encoded
from raypipe.tokenize.decoding import TokenDecoder
from raypipe.tokenize.fastokens_backend import FastokensBackend, for_fastokens
from raypipe.tokenize.long_words import refuse_long_words
from raypipe.tokenize.model_files import TOKENIZER
from raypipe.tokenize.specs import continuing, digest_options, steps, with_parsed
from raypipe.tokenize.words.recipe import Recipe, find_recipe
from raypipe.util.arrays import string_array
from raypipe.util.digest import digest


class Encoder:
    """Encodes plain text, with no template, truncation or padding. Text that spells a special token stays text."""

    def __init__(self, content: bytes | str, name: str) -> None:
        try:
            spec = json.loads(content)
            self.saved_padding = spec.get("padding") or {}
            # fastokens knows only BPE. Its text is kept, so that a worker need not parse the vocabulary in Python.
            text = for_fastokens(spec) if "merges" in spec["model"] else ""
            normalizers = {step.get("type", "") for step in steps(spec.get("normalizer"))}
            self.json = json.dumps(spec | {"truncation": None, "padding": None})
            vocabulary = self.reference.get_vocab()
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise DataError(f"{name} is not a tokenizer.json that `tokenizers` can load: {error}") from None
        if spec["model"].get("dropout"):
            raise DataError(f"{name} has BPE dropout, so its ids differ from run to run. Set dropout to null.")
        self.fingerprint = self._take_fingerprint(spec, vocabulary)
        self.details = digest_options(spec, type(self.reference.model).__name__)
        """A digest of what decides the ids beyond `fingerprint`, which must never change."""
        self.size = max(vocabulary.values(), default=0) + 1
        self.drops_last_space = self._drops_last_space()
        self.unk_token = spec["model"].get("unk_token")
        self.processor = (spec.get("post_processor") or {}).get("type")
        added = spec.get("added_tokens", [])
        self.specials = {token["content"]: token["id"] for token in added if token["special"]}
        entries = spec["model"]["vocab"] if isinstance(self.reference.model, tokenizers.models.Unigram) else []
        self.special_entries = [entry for entry, _ in entries if entry in self.specials]
        """Special tokens that the model itself would find in text, as a Unigram model does."""
        del spec, vocabulary, entries  # They are large, and the backends can use their memory.

        sought = [token for token in added if not token["special"]]
        all_spelt, sought_spelt = ([token["content"] for token in tokens] for tokens in (added, sought))
        load_fastokens = partial(FastokensBackend, text, normalizers)
        recipe = self._find_recipe(sought)
        self.backends = Backends(load_fastokens, recipe, all_spelt, sought_spelt, self.encode_by_reference)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("reference", "_for_text", "decoder")}

    def with_tokens(self, listed: Sequence[tokenizers.AddedToken], name: str) -> "Encoder":
        """Gives an encoder that also has the listed tokens. As in transformers, a new one takes the next free id."""
        known = {token.content for token in self.reference.get_added_tokens_decoder().values()}
        if not (missing := [token for token in listed if token.content not in known]):
            return self
        extended = tokenizers.Tokenizer.from_str(self.json)
        extended.add_tokens(missing)
        added = json.loads(extended.to_str())["added_tokens"]
        spec = json.loads(self.json) | {"added_tokens": added, "padding": self.saved_padding or None}
        return load_encoder(json.dumps(spec), name)

    def _find_recipe(self, sought: list[dict[str, Any]]) -> Recipe | None:
        if self.reference.normalizer is not None and any(token["normalized"] for token in sought):
            return None  # There is no telling from a text whether it spells one of those.
        return find_recipe(self.reference, set(self.special_entries))

    def _take_fingerprint(self, spec: dict[str, Any], vocabulary: dict[str, int]) -> str:
        model = spec["model"]
        # Older files spell a merge as one string, newer ones as a pair.
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges", [])]
        # A word-level model without its unknown token raises on text that it does not know.
        covers_all = model.get("unk_token") in (None, *model["vocab"]) and model.get("unk_id", 0) is not None
        sample = self.reference.encode(IDENTITY_TEXT, add_special_tokens=False).ids if covers_all else []
        return digest(sorted(f"{number} {token}" for token, number in vocabulary.items()), merges, sample)

    @cached_property
    def reference(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self.json)
        tokenizer.encode_special_tokens = True
        return tokenizer

    @cached_property
    def decoder(self) -> TokenDecoder:
        return TokenDecoder(self.reference)

    def _drops_last_space(self) -> bool:
        """Whether a space at the end of a text leaves no token."""
        normalizer, splitter = self.reference.normalizer, self.reference.pre_tokenizer
        texts = [normalizer.normalize_str(text) if normalizer else text for text in ("a", "a ")]
        bare, spaced = ([word for word, _ in splitter.pre_tokenize_str(text)] if splitter else text for text in texts)
        return bare == spaced

    @property
    def text_only_json(self) -> str:
        """The same ids, with the special entries renamed so that no text spells them."""
        if not self.special_entries:
            return self.json
        spec, names = json.loads(self.json), {entry: f" \ufdef{entry}" for entry in self.special_entries}
        spec["model"]["vocab"] = [[names.get(entry, entry), score] for entry, score in spec["model"]["vocab"]]
        for token in spec["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        return json.dumps(spec)

    @cached_property
    def _for_text(self) -> tokenizers.Tokenizer:
        if not self.special_entries:
            return self.reference
        tokenizer = tokenizers.Tokenizer.from_str(self.text_only_json)
        tokenizer.encode_special_tokens = True
        return tokenizer

    def encode(self, texts: pa.Array | list[str]) -> Encoded:
        """Gives all ids end to end, and how many each text has. An array is of `large_string`, with no nulls."""
        try:
            return self.backends.encode(
                string_array(texts) if isinstance(texts, list) else texts, self.encode_by_reference
            )
        except (UnicodeEncodeError, SampleError):  # Only with all the texts can the error name the right one.
            return self.encode_by_reference(texts if isinstance(texts, list) else texts.to_pylist())

    def encode_by_reference(self, texts: list[str]) -> Encoded:
        refuse_long_words(texts)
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


@lru_cache(4)
def load_encoder(content: bytes | str, name: str) -> Encoder:
    """Loads an encoder, and caches it for pipelines with the same tokenizer, as for training and validation."""
    return Encoder(content, name)


@lru_cache(8)
def parsing_encoder(encoder: Encoder, tokens: frozenset[str]) -> Encoder:
    """Gives an encoder that turns these special tokens into their ids when a text spells them."""
    return load_encoder(json.dumps(with_parsed(json.loads(encoder.json), tokens)), TOKENIZER) if tokens else encoder


@lru_cache(8)
def continuing_encoder(encoder: Encoder) -> Encoder:
    """Gives an encoder that puts no space before a text."""
    changed = continuing(spec := json.loads(encoder.json))
    return encoder if changed is spec else load_encoder(json.dumps(changed), TOKENIZER)
