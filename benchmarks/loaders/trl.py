"""TRL's best-fit packing, which it does ahead of training and which is not timed, and then its collator."""

from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from trl import pack_dataset
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from benchmarks.loaders.common import documents_of
from benchmarks.shape import ROWS, SEQ_LEN, Batch, Batches
from benchmarks.writers import build_once


def pack(folder: Path) -> Path:
    def write(out: Path) -> None:
        documents = documents_of(folder)
        edges = np.cumsum([0, *map(len, documents)])
        ids = pa.ListArray.from_arrays(edges, np.concatenate(documents).astype(np.int32))
        stored = datasets.Dataset(pa.table({"input_ids": ids}), fingerprint="stored")
        pack_dataset(stored.shuffle(seed=0), SEQ_LEN, "bfd_split").save_to_disk(out)

    return build_once(folder.with_name(f"{folder.name}-trl"), write)


def best_fit(folder: Path) -> Batches:
    rows = datasets.Dataset.load_from_disk(pack(folder)).with_format("numpy")
    collate = DataCollatorForLanguageModeling(pad_token_id=0, pad_to_multiple_of=SEQ_LEN)
    order = np.random.default_rng(0).permutation(len(rows)).tolist()
    for start in range(0, len(order), ROWS):
        examples = rows.__getitems__(order[start : start + ROWS])
        batch, num_tokens = collate(examples), sum(len(example["input_ids"]) for example in examples)
        yield Batch(num_tokens, batch["input_ids"], batch["labels"], batch["position_ids"])
