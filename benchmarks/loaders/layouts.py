"""raypipe on chats, on the other layouts of records, and with each objective."""

from pathlib import Path
from typing import Any

import raypipe
from benchmarks.loaders.ours import finish_loading, one_pass
from benchmarks.shape import OBJECTIVE_ROWS, OBJECTIVE_SHAPES, ROWS, SEQ_LEN, Batches, TightBatch

_LONG_SEQ_LEN = 8192
"""Every long record fits a row of this length."""


def chats(folder: Path, tokenizer: str) -> Batches:
    """A chat that is longer than a row is split, as the peer's are."""
    pipeline = _pipeline(folder, tokenizer, ROWS, {"seq_len": SEQ_LEN, "overlong": "split"})
    pipeline.loader().close()  # This opens the files, and loads the tokenizer and its template.
    finish_loading(pipeline)
    return one_pass(pipeline)


def in_layout(tokenizer: str, folder: Path) -> Batches:
    pipeline = _pipeline(folder, tokenizer, ROWS * SEQ_LEN // _LONG_SEQ_LEN, {"seq_len": _LONG_SEQ_LEN})
    yield from one_pass(pipeline, read_ahead=0)


def for_objective(objective: str, folder: Path) -> Batches:
    tokenizer, seq_len = OBJECTIVE_SHAPES[objective]
    source = {"path": folder, "texts": ["query", "positive"] if objective == "contrastive" else None}
    pipeline = _pipeline(source, tokenizer, OBJECTIVE_ROWS, {"seq_len": seq_len}, objective=objective)
    with pipeline.loader(read_ahead=0) as loader:
        for batch in loader:
            yield TightBatch.of(batch, batch.num_tokens)


def _pipeline(source: Any, tokenizer: str, rows: int, packing: dict[str, Any], **more: Any) -> raypipe.Pipeline:
    return raypipe.Pipeline(source, tokenizer, packing=packing, batch={"global_size": rows}, **more)
