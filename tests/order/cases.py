"""Pipelines over the corpora, at default settings, for each format and each way to read it."""

import numpy as np

import raypipe

BYTES = {"type": "byte"}
WEIGHTS = [0.67, 0.15, 0.045, 0.045, 0.045, 0.025, 0.02]
LENGTHS = {0: 2048, 20: 8192, 25: 5000}


class EverySeventh(raypipe.Sampler):
    def __len__(self):
        return 54_000

    def indices(self, epoch):
        return np.arange(30_000) * 7 % len(self)


def source(corpus, **settings):
    return {"corpus": corpus} | settings


def cut_by_seed(record, seed):
    return {"input_ids": record["input_ids"][: 1 + seed % 99]}


def mixture(weights):
    kinds = [source("llmc"), source("datatrove"), source("jsonl"), source("llmq"), source("matrix")]
    kinds += [source("llmc", tail="drop"), source("raw", dtype="uint16")]
    return [kind | {"weight": weight, "name": str(n)} for n, (kind, weight) in enumerate(zip(kinds, weights))]


CASES = {
    "megatron": {"sources": [source("megatron")]},
    "megatron, several tasks": {"sources": [source("megatron")], "order": {"window_bytes": 2**28}},
    "megatron, concat": {"sources": [source("megatron")], "order": {"splits": 2}, "packing": {"strategy": "concat"}},
    "megatron, sequential": {"sources": [source("megatron")], "order": {"sampler": "sequential"}},
    "megatron, sampler": {"sources": [source("megatron")], "order": {"sampler": EverySeventh()}},
    "datatrove": {"sources": [source("datatrove")]},
    "llmq": {"sources": [source("llmq")]},
    "llmc": {"sources": [source("llmc")]},
    "raw": {"sources": [source("raw", dtype="uint16")]},
    "raw, several tasks": {"sources": [source("raw", dtype="uint16")], "order": {"window_bytes": 2**28}},
    "matrix": {"sources": [source("matrix")]},
    "parquet ids": {"sources": [source("parquet_ids")]},
    "parquet, cut": {"sources": [source("parquet_text")], "packing": {"overlong": "truncate", "seq_len": 50_000}},
    "arrow": {"sources": [source("arrow")]},
    "lance": {"sources": [source("lance")]},
    "mds": {"sources": [source("mds")]},
    "jsonl": {"sources": [source("jsonl")]},
    "jsonl, cut": {"sources": [source("jsonl_gzip")]},
    "jsonl, sequential": {"sources": [source("jsonl")], "order": {"sampler": "sequential", "window_bytes": 2**15}},
    "text": {"sources": [source("text")]},
    "documents and chunks": {"sources": [source("datatrove"), source("llmc")]},
    "mixture": {"sources": mixture(WEIGHTS), "order": {"epoch_steps": 400}},
    "mixture, scheduled": {"sources": mixture([{0: 1, 150: 0.1}, 0.3]), "order": {"epoch_steps": 300}},
    "mixture of chunks": {"sources": mixture([0.1, 0, 0, 0.7, 0, 0.2]), "order": {"epoch_steps": 100}},
    "megatron, lengths": {"sources": [source("megatron")], "packing": {"seq_len": LENGTHS}},
    "llmc, lengths": {"sources": [source("llmc")], "packing": {"seq_len": LENGTHS}},
    "mixture, limited": {
        "sources": [one | {"max_passes": 0.01} for one in mixture([2, 1])],
        "order": {"epoch_steps": 999},
    },
    "selected": {"sources": [source("datatrove", holdout=1000, fraction=0.5)]},
    "selected, streamed": {"sources": [source("jsonl_stored", stream=True, holdout=100, fraction=0.5)]},
    "transformed": {"sources": [source("datatrove", transform=cut_by_seed)]},
    "pairs": {"sources": [source("pairs", overlong="drop")]},
    "pairs, truncated": {"sources": [source("pairs", overlong="truncate")], "packing": {"seq_len": LENGTHS}},
    "streamed jsonl": {"sources": [source("jsonl_stored", stream=True)]},
    "streamed jsonl, split": {"sources": [source("jsonl_stored", stream=True)], "order": {"splits": 2}},
    "streamed parquet": {"sources": [source("parquet_ids", stream=True)]},
    "streamed arrow": {"sources": [source("arrow", stream=True)]},
    "streamed text": {"sources": [source("text", stream=True)]},
    "streamed mixture": {
        "sources": [source("jsonl_stored", stream=True, weight=1, name="a"), source("llmc", weight=2, name="b")],
        "order": {"epoch_steps": 20},
    },
}

_MIXED = "megatron", "llmc", "parquet ids", "arrow", "jsonl", "documents and chunks", "mixture", "streamed jsonl"
MIXED_CASES = {name: CASES[name] for name in _MIXED} | {
    "lance": CASES["lance"],
    "llmq, small windows": {"sources": [source("llmq")], "order": {"window_bytes": 2**23}},
    "jsonl, several cohorts": {"sources": [source("jsonl")], "order": {"window_bytes": 2**22, "splits": 2}},
    "jsonl and megatron": {"sources": [source("jsonl"), source("megatron")]},
    "streamed twins": {
        "sources": [source("jsonl_stored", stream=True, weight=1, name=name) for name in "ab"],
        "order": {"epoch_steps": 8, "shuffle_bytes": 2**27},
    },
}
"""These show what `shuffle_bytes` does, with each way in which it mixes more pieces."""


def sources_of(sections, corpus):
    """`corpus` gives the folder of a corpus from its name."""
    return [
        {"path": corpus(one["corpus"])} | {key: value for key, value in one.items() if key != "corpus"}
        for one in sections["sources"]
    ]
