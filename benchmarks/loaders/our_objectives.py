"""raypipe with each objective, at its defaults."""

from pathlib import Path

import raypipe
from benchmarks.loaders.ours import import_everything
from benchmarks.shape import OBJECTIVE_ROWS, OBJECTIVE_SHAPES, Batches, TightBatch


def batches(folder: Path, objective: str) -> Batches:
    import_everything()
    tokenizer, seq_len = OBJECTIVE_SHAPES[objective]
    source = {"path": folder, "texts": ["query", "positive"] if objective == "contrastive" else None}
    packing, batch = {"seq_len": seq_len}, {"global_size": OBJECTIVE_ROWS}
    pipeline = raypipe.Pipeline(source, tokenizer, packing=packing, batch=batch, objective=objective)
    pipeline.loader().close()  # This opens the files, and loads the tokenizer.
    assert pipeline.tokenizer
    pipeline.tokenizer.encode("")  # It finishes loading at its first use.
    return _one_pass(pipeline)


def _one_pass(pipeline: raypipe.Pipeline) -> Batches:
    with pipeline.loader() as loader:
        for batch in loader:
            yield TightBatch.of(batch, batch.num_tokens)
