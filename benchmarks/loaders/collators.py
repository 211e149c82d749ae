"""`datasets` with the usual collator of each objective: load, map in batches, shuffle, and a `DataLoader`."""

from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import datasets
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, DataCollatorWithPadding

from benchmarks.shape import OBJECTIVE_ROWS, OBJECTIVE_SHAPES, Batches, TightBatch


@cache
def load_tokenizer(objective: str) -> Any:
    side = "left" if objective == "generation" else "right"
    return AutoTokenizer.from_pretrained(OBJECTIVE_SHAPES[objective][0], padding_side=side)


def encode(objective: str, tokenizer: Any, columns: Mapping[str, list[Any]], **options: Any) -> dict[str, Any]:
    cutting = partial(tokenizer, truncation=True, max_length=OBJECTIVE_SHAPES[objective][1], **options)
    match objective:
        case "masked":
            parts = cutting(columns["text"], return_overflowing_tokens=True, return_special_tokens_mask=True)
            return {key: parts[key] for key in ("input_ids", "attention_mask", "special_tokens_mask")}
        case "classification":
            return {**cutting(columns["text"], columns["text_pair"]), "label": columns["label"]}
        case "contrastive":
            return {f"{name}_{key}": its for name, texts in columns.items() for key, its in cutting(texts).items()}
    prompts = [chat[:-1] for chat in columns["messages"]]
    return dict(tokenizer.apply_chat_template(prompts, add_generation_prompt=True))


def batches(objective: str, folder: Path) -> Batches:
    return _one_pass(folder, objective, load_tokenizer(objective))


def _one_pass(folder: Path, objective: str, tokenizer: Any) -> Batches:
    stored = datasets.Dataset.from_parquet([str(file) for file in sorted(folder.iterdir())])
    collate: Any
    if objective == "contrastive":  # The collator of sentence-transformers tokenizes each column of a batch.
        collate = partial(_tokenize_batch, tokenizer)
    else:
        encoding = partial(encode, objective, tokenizer)
        stored = stored.map(encoding, batched=True, remove_columns=stored.column_names, new_fingerprint="encoded")
        collate = (DataCollatorForLanguageModeling if objective == "masked" else DataCollatorWithPadding)(tokenizer)
    for batch in DataLoader(stored, OBJECTIVE_ROWS, shuffle=True, collate_fn=collate):
        yield TightBatch.of(batch, sum(int(mask.sum()) for key, mask in batch.items() if "attention_mask" in key))


def _tokenize_batch(tokenizer: Any, records: list[dict[str, str]]) -> dict[str, Any]:
    columns = {name: [record[name] for record in records] for name in records[0]}
    return encode("contrastive", tokenizer, columns, padding=True, return_tensors="pt")
