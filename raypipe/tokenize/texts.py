"""Plain text, and prompts with their completions, to ids."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.config import SourceConfig, TokenizerConfig
from raypipe.errors import SampleError
from raypipe.tokenize.base import Tokenizer, to_strings
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.tokenize.messages import alpaca_turns
from raypipe.tokenize.notices import Notices, UnusableError
from raypipe.util.arrays import Array, ranges
from raypipe.util.documents import NO_TARGET, Documents, gather_columns

_RENDERED = "rendered text"


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer, config: TokenizerConfig, source: SourceConfig, notices: Notices) -> None:
        self._tokenizer, self._config, self._source, self._notices = tokenizer, config, source, notices
        if source.special_tokens == "parse":
            assert isinstance(tokenizer, HuggingFaceTokenizer)
            self._tokenizer = tokenizer.parsing

    def encode_texts(self, texts: pa.Array) -> Documents:
        plain = self._encode(texts)
        framed = self._tokenizer.frame(plain, self._config.add_bos, self._config.add_eos, self._closed(texts))
        return _emptied(framed, plain.lengths == 0)

    def encode_completions(self, prompt_texts: pa.Array, completion_texts: pa.Array) -> Documents:
        tokenizer, config = self._tokenizer, self._config
        # Encoded apart, as at inference, so that no token is part prompt and part completion.
        prompts, completions = self._encode(prompt_texts), self._encode(completion_texts)
        pairs = Documents.join([prompts, completions]).take(np.arange(2 * len(prompts)).reshape(2, -1).T.ravel())
        plain, closed = (
            Documents.of(pairs.tokens, prompts.lengths + completions.lengths),
            self._closed(completion_texts),
        )
        examples = tokenizer.frame(plain, config.add_bos, config.add_eos, closed)
        labels = examples.tokens.astype(np.promote_types(examples.tokens.dtype, np.int32))
        if self._source.train_on != "all":
            unclosed = None if closed is None else np.zeros_like(closed)
            opened = tokenizer.frame(plain, config.add_bos, False, unclosed).lengths - len(tokenizer.closing)
            labels[ranges(examples.offsets[:-1], opened - completions.lengths)] = NO_TARGET
        return _emptied(examples.with_token_columns(labels=labels), completions.lengths == 0)

    def encode_alpaca(self, batch: pa.RecordBatch) -> Documents:
        """For a tokenizer without a chat template. All but the output is the prompt, with a blank line after each."""
        prompts = []
        for index, record in enumerate(batch.to_pylist()):
            try:
                texts = [record.get("system"), *(message["content"] for message in alpaca_turns(record)[:-1])]
            except UnusableError as error:
                raise SampleError(index, str(error)) from None
            prompts.append("".join(f"{text}\n\n" for text in texts if text))
        return self.encode_completions(to_strings(prompts), batch["output"])

    def _encode(self, texts: pa.Array) -> Documents:
        tokenizer = self._tokenizer
        is_unstated = self._source.special_tokens is None
        if isinstance(tokenizer, HuggingFaceTokenizer) and is_unstated and (tokens := tokenizer.control_tokens):
            # Arrow rules out nearly every text by its first and last character, without reading the rest.
            firsts, lasts = (re.escape("".join({token[at] for token in tokens})) for at in (0, -1))
            suspects = sorted({*_matching(texts, rf"^\s*[{firsts}]"), *_matching(texts, rf"[{lasts}]\s*$")})
            note_rendered(((index, texts[index].as_py()) for index in suspects), tokens, self._notices)
        return tokenizer.encode_plain(texts)

    def _closed(self, texts: pa.Array) -> Array | None:
        """With parsed special tokens, the texts that spell their own EOS. Templates often put a line break after it."""
        if self._source.special_tokens != "parse":
            return None
        assert isinstance(self._tokenizer, HuggingFaceTokenizer)
        closed = np.zeros(len(texts), bool)
        for token in self._tokenizer.affixes(False, self._config.add_eos)[1][-1:]:
            closed[_matching(texts, rf"{re.escape(self._tokenizer.spell(token))}\s*$")] = True
        return closed


def note_rendered(texts: Iterable[tuple[int, str]], control_tokens: tuple[str, ...], notices: Notices) -> None:
    """A template leaves a control token at one end of its text. Prose that mentions one has it in the middle."""
    for index, text in texts:
        if _RENDERED in notices.found:
            return
        text = text.strip()
        if text.startswith(control_tokens) or text.endswith(control_tokens):
            token = next(token for token in control_tokens if text.startswith(token) or text.endswith(token))
            message = (
                f"spells the special token {token}, as text does that a chat template has already rendered. It is "
                "encoded as ordinary text. Set the source's special_tokens to parse to get the token, or to text to "
                "keep it so."
            )
            notices.add(_RENDERED, message, index)


def _matching(texts: pa.Array, pattern: str) -> list[int]:
    return pc.indices_nonzero(pc.match_substring_regex(texts, pattern)).to_pylist()


def _emptied(documents: Documents, is_empty: Array) -> Documents:
    """A record with no text of its own is empty, whatever special tokens were put around it."""
    if not is_empty.any():
        return documents
    lengths = np.where(is_empty, 0, documents.lengths)
    return Documents(lengths, gather_columns(documents.token_columns, documents.offsets[:-1], lengths))
