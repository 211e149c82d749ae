"""transformers' `apply_chat_template`. It finds no replies to train on, which raypipe has to."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from transformers import AutoTokenizer

from benchmarks.loaders.common import packed_batch
from benchmarks.loaders.joining import join_and_cut
from benchmarks.records import as_chats
from benchmarks.shape import ROWS, Batches


def chats(folder: Path, name: str) -> Batches:
    tokenizer = _load(name)
    tokenizer.apply_chat_template([{"role": "user", "content": ""}])  # Compiles the template.
    return _one_pass(folder, tokenizer)


def in_layout(name: str, folder: Path) -> Iterator[Any]:
    """Each record may have other tools, so the chats are rendered one by one. They are encoded together."""
    render = (tokenizer := _load(name)).apply_chat_template
    records = pq.read_table(folder).to_pylist()
    texts = [render(chat, tools=record.get("tools"), tokenize=False) for record in records for chat in as_chats(record)]
    yield tokenizer(texts, add_special_tokens=False, return_attention_mask=False)


@cache
def _load(name: str) -> Any:
    return AutoTokenizer.from_pretrained(name)


def _one_pass(folder: Path, tokenizer: Any) -> Batches:
    for file in sorted(folder.iterdir()):
        encoded = tokenizer.apply_chat_template(pq.read_table(file)["messages"].to_pylist(), return_dict=False)
        order = np.random.default_rng(0).permutation(len(encoded))
        rows, positions = join_and_cut([np.array(encoded[number]) for number in order]).values()
        for start in range(0, len(rows), ROWS):
            yield packed_batch(rows[start : start + ROWS], positions[start : start + ROWS])
