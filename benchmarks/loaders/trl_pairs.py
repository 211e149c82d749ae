"""`DPOTrainer`'s own preprocessing, which is timed, and then its collator. It pads pairs, and cannot pack them."""

import tempfile
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.parquet as pq
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import DPOConfig, DPOTrainer

from benchmarks.shape import ROWS, SEQ_LEN, Batches, TightBatch


def preferences(folder: Path, name: str) -> Batches:
    datasets.disable_progress_bars()
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    size: Any = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model, reference = (LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **size)) for _ in range(2))
    one = datasets.Dataset.from_list([{"prompt": "A", "chosen": " b", "rejected": " c"}])
    with tempfile.TemporaryDirectory() as out:
        args = DPOConfig(out, max_length=SEQ_LEN, use_cpu=True, bf16=False, report_to=[])
        return _one_pass(folder, DPOTrainer(model, reference, args, train_dataset=one, processing_class=tokenizer))


def _one_pass(folder: Path, trainer: Any) -> Batches:
    stored = datasets.Dataset(pq.read_table(folder), fingerprint="stored")
    pairs = trainer._prepare_dataset(stored, trainer.processing_class, trainer.args, "train")
    pairs = pairs.select_columns(["prompt_ids", "chosen_ids", "rejected_ids"])
    order = np.random.default_rng(0).permutation(len(pairs)).tolist()
    for start in range(0, len(order), ROWS):
        batch = trainer.data_collator(pairs.__getitems__(order[start : start + ROWS]))
        yield TightBatch(int(batch["attention_mask"].sum()), batch["input_ids"], batch["completion_mask"])
