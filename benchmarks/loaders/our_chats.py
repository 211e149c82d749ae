"""raypipe on chats. One that is longer than a row is split, as the peer's are."""

from pathlib import Path

import raypipe
from benchmarks.loaders.ours import import_everything, take
from benchmarks.shape import ROWS, SEQ_LEN, Batches


def chats(folder: Path, tokenizer: str) -> Batches:
    import_everything()
    packing = {"seq_len": SEQ_LEN, "overlong": "split"}
    source = raypipe.Pipeline(folder, tokenizer, packing=packing, batch={"global_size": ROWS})
    source.loader().close()  # This opens the files, and loads the tokenizer as transformers builds it.
    return _one_pass(source)


def _one_pass(source: raypipe.Pipeline) -> Batches:
    with source.loader() as loader:
        yield from map(take, loader)
