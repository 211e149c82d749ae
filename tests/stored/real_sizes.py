"""A release's states at the real sizes of pieces and windows, with a digest of the batches that followed each.

`python -m tests.stored.real_sizes FOLDER` writes the record of the raypipe that Python finds, and needs an empty folder
for the corpora. Like a version's folder, its record is written once and never changed.
"""

import functools
import hashlib
import json
import sys
import zlib
from itertools import islice
from pathlib import Path

import pyarrow as pa

import raypipe
from tests.order import cases, corpora
from tests.order.cases import source

CASES = cases.CASES | {
    "csv": {"sources": [source("csv")]},
    "json array": {"sources": [source("json_array")]},
    "jsonl, zstd": {"sources": [source("jsonl_zstd")]},
    "streamed csv": {"sources": [source("csv", stream=True)]},
    "mixture with a holdout": {
        "sources": [source("datatrove", holdout=500, weight=2, name="a"), source("datatrove", weight=1, name="b")],
        "order": {"epoch_steps": 500},
    },
}
WRITERS = f"pyarrow {pa.__version__}, zlib {zlib.ZLIB_RUNTIME_VERSION}"
"""Other versions of these libraries may write the same records as other bytes."""
NEXT_EPOCH_STEPS = 3


def corpora_in(folder):
    """Gives a function from a corpus's name to its folder, which writes the corpus when it is first asked for."""

    @functools.cache
    def write(name):
        (folder / name).mkdir()
        getattr(corpora, name)(folder / name)
        return folder / name

    return write


def make_pipeline(case, corpus):
    sections = CASES[case]
    packing = {"seq_len": 2048} | sections.get("packing", {})
    sources = cases.sources_of(sections, corpus)
    return raypipe.Pipeline(sources, cases.BYTES, sections.get("order"), packing, {"global_size": 64})


def digest_following(loader):
    """Of the rest of the epoch and the first steps of the next: where each segment is from, and each row's fill."""
    found = hashlib.sha256()
    for batches in loader, islice(loader, NEXT_EPOCH_STEPS):
        for batch in batches:
            segments = [(Path(one.file).name, one.record, one.offset, one.length) for one in batch.segments()]
            rows = batch.attention_mask.sum(dim=1).tolist()
            found.update(json.dumps([batch.step, batch.epoch, segments, rows]).encode())
    return found.hexdigest()[:16]


def record(case, corpus):
    """The state lies after two fifths of the first epoch."""
    with make_pipeline(case, corpus).loader(engine="local") as loader:
        states = [loader.state_dict(), *(loader.state_dict() for _ in loader)]
    with make_pipeline(case, corpus).loader(engine="local") as loader:
        loader.load_state_dict(state := states[len(states) * 2 // 5])
        return {"state": state, "following": digest_following(loader)}


if __name__ == "__main__":
    corpus = corpora_in(Path(sys.argv[1]))
    records = {case: record(case, corpus) for case in CASES}
    with Path(__file__).with_name(f"real-sizes-{records['raw']['state']['version']}.jsonl").open("x") as file:
        file.writelines(f"{json.dumps({'case': case, 'writers': WRITERS} | its)}\n" for case, its in records.items())
