"""Plain text, and prompts with their completions, to ids."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.config import SourceConfig, TokenizerConfig
from raypipe.errors import SampleError
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.util.arrays import Array, ranges, take_rows
from raypipe.util.documents import NO_TARGET, Documents, gather_columns


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer, config: TokenizerConfig, source: SourceConfig) -> None:
        self._tokenizer, self._source = tokenizer, source
        self._add_bos, self._add_eos = tokenizer.adds_bos(config.add_bos), config.add_eos

    def encode_texts(self, texts: pa.Array) -> Documents:
        plain = self._variant(in_examples=False).encode_plain(texts)
        framed = self._tokenizer.frame(plain, self._add_bos, self._add_eos, self._closed(texts))
        return _emptied(framed, plain.lengths == 0)

    def encode_completions(
        self, prompt_texts: pa.Array, completion_texts: pa.Array, needs_completion: bool = True
    ) -> Documents:
        tokenizer = self._tokenizer
        # Encoded apart, as at inference, so that no token is part prompt and part completion.
        prompts = self._variant(in_examples=True).encode_plain(prompt_texts)
        completions = self._encode_after(prompt_texts, completion_texts)
        pairs = Documents.join([prompts, completions]).take(np.arange(2 * len(prompts)).reshape(2, -1).T.ravel())
        plain = Documents.of(pairs.tokens, prompts.lengths + completions.lengths)
        closed = self._closed(completion_texts)
        examples = tokenizer.frame(plain, self._add_bos, self._add_eos, closed)
        labels = examples.tokens.astype(np.promote_types(examples.tokens.dtype, np.int32))
        if self._source.train_on != "all":
            unclosed = None if closed is None else np.zeros_like(closed)
            opened = tokenizer.frame(plain, self._add_bos, False, unclosed).lengths - len(tokenizer.closing)
            labels[ranges(examples.offsets[:-1], opened - completions.lengths)] = NO_TARGET
        return _emptied(
            examples.with_token_columns(labels=labels), (completions if needs_completion else plain).lengths == 0
        )

    def encode_prompts(self, texts: pa.Array) -> Documents:
        """Gives each prompt as `encode_completions` has it before its completion."""
        plain, setting = self._variant(in_examples=True).encode_plain(texts), self._source.special_tokens
        unclosed = None if setting in (None, "text") else np.zeros(len(plain), bool)
        framed = self._tokenizer.frame(plain, self._add_bos, False, unclosed)
        lengths = np.where(plain.lengths > 0, framed.lengths - len(self._tokenizer.closing), 0)
        return Documents(lengths, gather_columns(framed.token_columns, framed.offsets[:-1], lengths))

    def _variant(self, in_examples: bool) -> Tokenizer:
        if not isinstance(tokenizer := self._tokenizer, HuggingFaceTokenizer):
            return tokenizer
        return tokenizer.for_source(self._source.special_tokens, in_examples)

    def _encode_after(self, prompts: pa.Array, completions: pa.Array) -> Documents:
        """Some tokenizers put a space before every text. A completion gets that space only where it starts the text."""
        starting = self._variant(in_examples=True)
        if not isinstance(starting, HuggingFaceTokenizer):
            return starting.encode_plain(completions)
        continuing = starting.continuing()
        # A tokenizer that drops the space at the end of a prompt gives it back at the start of the completion.
        is_start = _matches(prompts, r"(^|\s)$" if starting.encoder.drops_last_space else "^$")
        firsts, others = np.flatnonzero(is_start), np.flatnonzero(~is_start)
        parts = [_encode_some(starting, completions, firsts), _encode_some(continuing, completions, others)]
        return Documents.join(parts).take(np.concatenate([firsts, others]).argsort())

    def _closed(self, texts: pa.Array) -> Array | None:
        """Tells which texts spell their own EOS, where that is parsed. Templates often put a line break after it."""
        if (setting := self._source.special_tokens) is None or setting == "text":
            return None
        assert isinstance(self._tokenizer, HuggingFaceTokenizer)
        for token in map(self._tokenizer.spell, self._tokenizer.affixes(False, self._add_eos)[1][-1:]):
            if setting == "parse" or token in setting or token not in self._tokenizer.encoder.specials:
                return _matches(texts, rf"{re.escape(token)}\s*$")
        return np.zeros(len(texts), bool)


def _encode_some(tokenizer: Tokenizer, texts: pa.Array, indices: Array) -> Documents:
    try:
        return tokenizer.encode_plain(take_rows(texts, indices))
    except SampleError as error:
        raise SampleError(int(indices[error.index]), error.reason) from None


def _matches(texts: pa.Array, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(texts.fill_null(""), pattern))


def _emptied(documents: Documents, is_empty: Array) -> Documents:
    """A record with no text of its own is empty, whatever special tokens were put around it."""
    if not is_empty.any():
        return documents
    lengths = np.where(is_empty, 0, documents.lengths)
    return Documents(lengths, gather_columns(documents.token_columns, documents.offsets[:-1], lengths))
