"""Tokenizers for the peers that take a function: texts to one array of ids each, with an EOS."""

from pathlib import Path

import fastokens
import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download

import raypipe


class Encoder:
    """The fastest call of `tokenizers`, which the peers use through transformers."""

    def __init__(self, name: str) -> None:
        self.eos_id = raypipe.load_tokenizer(name).eos_id or 0
        self._json = Path(hf_hub_download(name, "tokenizer.json")).read_text("utf-8")
        self._tokenizer = tokenizers.Tokenizer.from_str(self._json)
        self._tokenizer.encode_special_tokens = True  # One that is typed in a document stays text, as in raypipe.

    def __call__(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array([*encoding.ids, self.eos_id], np.int32) for encoding in encodings]


class FastEncoder(Encoder):
    """fastokens is a fast engine that no peer uses. It shows how much of a lead is the tokenizer's."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._fast = fastokens.Tokenizer.from_json_str(self._json)

    def __call__(self, texts: list[str]) -> list[np.ndarray]:
        ids, edges = self._fast.encode_batch_flat(texts, add_special_tokens=False, split_special_tokens=True)
        ends = np.frombuffer(edges, "<i8")[1:]
        closed = np.insert(np.frombuffer(ids, "<i4"), ends, self.eos_id)
        return np.split(closed, (ends + np.arange(1, len(ends) + 1))[:-1])
