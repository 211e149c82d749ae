"""transformers' `apply_chat_template`. It finds no replies to train on, which raypipe has to."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from transformers import AutoTokenizer

from benchmarks.loaders.common import packed_batch
from benchmarks.loaders.joining import join_and_cut
from benchmarks.shape import ROWS, Batches


def chats(folder: Path, name: str) -> Batches:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.apply_chat_template([{"role": "user", "content": ""}])  # Compiles the template.
    return _one_pass(folder, tokenizer)


def _one_pass(folder: Path, tokenizer: Any) -> Batches:
    for file in sorted(folder.iterdir()):
        encoded = tokenizer.apply_chat_template(pq.read_table(file)["messages"].to_pylist(), return_dict=False)
        order = np.random.default_rng(0).permutation(len(encoded))
        rows, positions = join_and_cut([np.array(encoded[number]) for number in order]).values()
        for start in range(0, len(rows), ROWS):
            yield packed_batch(rows[start : start + ROWS], positions[start : start + ROWS])
