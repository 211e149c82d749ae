"""Calls that need no pipeline, each beside its usual counterpart. Both get the same arguments."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import tokenizers
from huggingface_hub import hf_hub_download
from transformers import DataCollatorWithFlattening

import raypipe
from benchmarks.shape import BERT, GPT2

_BATCH_TEXTS, _BATCH_EXAMPLES, _MAX_LENGTH, _VOCAB_SIZE = 32, 8, 512, 8000


def encode_batch(is_ours: bool, folder: Path) -> Iterator[Any]:
    return map(_bert_encoder(is_ours), _groups(_texts(folder), _BATCH_TEXTS))


def encode(is_ours: bool, folder: Path) -> Iterator[Any]:
    reference = _reference(GPT2)
    return map(_ours().encode if is_ours else lambda text: reference.encode(text).ids, _texts(folder))


def decode(is_ours: bool, folder: Path) -> Iterator[Any]:
    return map(_ours().decode if is_ours else _reference(GPT2).decode, _ids(folder))


def collate(is_ours: bool, folder: Path) -> Iterator[Any]:
    """Each batch is made a dict, so that tensors that are built when they are first used count too."""
    collator: Any = raypipe.collate if is_ours else DataCollatorWithFlattening()
    examples = [{"input_ids": ids} for ids in _ids(folder)]
    return (dict(collator(group)) for group in _groups(examples, _BATCH_EXAMPLES))


def fit_tokenizer(is_ours: bool, folder: Path) -> Iterator[Any]:
    def fit(texts: list[str]) -> object:
        if is_ours:
            return raypipe.fit_tokenizer({"type": "bpe", "mergeable_vocab_size": _VOCAB_SIZE}, texts)
        return tokenizers.ByteLevelBPETokenizer().train_from_iterator(texts, _VOCAB_SIZE, show_progress=False)

    return map(fit, [_texts(folder)])


@cache
def _bert_encoder(is_ours: bool) -> Callable[[list[str]], object]:
    if is_ours:
        return raypipe.BertTokenizer.from_dir(BERT, _MAX_LENGTH).encode_batch
    reference = _reference(BERT)
    reference.enable_truncation(_MAX_LENGTH)
    reference.enable_padding()

    def into_numpy(texts: list[str]) -> list[np.ndarray]:
        encodings = reference.encode_batch_fast(texts)
        columns = ((getattr(one, name) for one in encodings) for name in ("ids", "attention_mask", "type_ids"))
        return [np.fromiter(chain.from_iterable(rows), np.int64).reshape(len(texts), -1) for rows in columns]

    return into_numpy


@cache
def _ours() -> raypipe.Tokenizer:
    return raypipe.load_tokenizer(GPT2)


@cache
def _reference(name: str) -> Any:
    return tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def _texts(folder: Path) -> list[str]:
    return pq.read_table(folder)["text"].to_pylist()


def _ids(folder: Path) -> list[list[int]]:
    return [encoding.ids for encoding in _reference(GPT2).encode_batch_fast(_texts(folder))]


def _groups(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
