"""Whole texts and pairs of texts as a model's input, with the ids and token types that transformers gives them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raypipe.config import SourceConfig, TokenizerConfig
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.encoder import Encoder
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.util.arrays import Array, gather
from raypipe.util.documents import Documents

_TEXT = -1


class InputTemplate(NamedTuple):
    """The tokens around one text or two, such as [CLS] A [SEP] B [SEP]."""

    ids: list[int]
    """`_TEXT` stands for each text."""
    types: list[int]

    @property
    def places(self) -> list[int]:
        """For each text, how many of the template's own tokens come before it."""
        return [place - number for number, place in enumerate(np.flatnonzero(np.equal(self.ids, _TEXT)).tolist())]

    @property
    def size(self) -> int:
        """How many tokens it adds."""
        return len(self.ids) - len(self.places)

    def fill(self, texts: Sequence[Documents], is_kept: Array | bool = False) -> Documents:
        """Takes the ids of each of its texts, for any number of inputs. One with none stays empty, unless `is_kept`."""
        joined, count, is_text = Documents.join(texts), len(texts[0]), np.equal(self.ids, _TEXT)
        pool = np.concatenate([joined.tokens, np.maximum(self.ids, 0).astype(joined.tokens.dtype)])
        starts = np.tile(len(joined.tokens) + np.arange(len(self.ids)), (count, 1))
        lengths = np.ones_like(starts)
        starts[:, is_text] = joined.offsets[:-1].reshape(len(texts), count).T
        lengths[:, is_text] = joined.lengths.reshape(len(texts), count).T
        lengths *= lengths[:, is_text].any(axis=1, keepdims=True) | np.reshape(is_kept, (-1, 1))
        types = np.tile(np.array(self.types, np.uint8), count).repeat(lengths.ravel())
        return Documents.of(gather(pool, starts.ravel(), lengths.ravel()), lengths.sum(axis=1), token_type_ids=types)


class InputEncoder:
    def __init__(self, tokenizer: Tokenizer, config: TokenizerConfig, source: SourceConfig) -> None:
        self._tokenizer, self._config, self.cuts_left = tokenizer, config, False
        if isinstance(tokenizer, HuggingFaceTokenizer):
            self._tokenizer = tokenizer.for_source(source.special_tokens, in_examples=True)
            self.cuts_left = tokenizer.files.settings.get("truncation_side") == "left"

    def template(self, texts: int) -> InputTemplate:
        """Gives the tokenizer's template for one text or two, with BOS and EOS where the config adds them."""
        tokenizer, config = self._tokenizer, self._config
        if isinstance(tokenizer, HuggingFaceTokenizer):
            ids, types = find_template(tokenizer.inference.encoder, texts)
        else:  # It has no template, so EOS parts the texts.
            ids = [_TEXT, *([] if tokenizer.eos_id is None else [tokenizer.eos_id]), _TEXT] if texts > 1 else [_TEXT]
            types = [0] * len(ids)
        if config.add_bos and tokenizer.bos_id is not None and tokenizer.bos_id != ids[0]:
            ids, types = [tokenizer.bos_id, *ids], [types[0], *types]
        if config.add_eos and tokenizer.eos_id is not None and tokenizer.eos_id != ids[-1]:
            ids, types = [*ids, tokenizer.eos_id], [*types, types[-1]]
        return InputTemplate(ids, types)

    def encode_plain(self, texts: pa.Array) -> Documents:
        return self._tokenizer.encode_plain(texts)


@lru_cache(8)
def find_template(encoder: Encoder, texts: int) -> InputTemplate:
    """Finds it from its effect on stand-in texts, so that any kind of post-processor is understood."""
    stand_ins = [encoder.reference.encode("", add_special_tokens=False) for _ in range(texts)]
    for number, text in enumerate(stand_ins):
        text.pad(1, pad_id=encoder.size, pad_type_id=number)
    found = encoder.reference.post_process(*stand_ins)
    return InputTemplate([_TEXT if token == encoder.size else token for token in found.ids], found.type_ids)
