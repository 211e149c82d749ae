"""Writes the folder of a new format version: `python -m tests.stored.write`."""

import json
import os
import random
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import raypipe
from raypipe.export.index import index_sources
from raypipe.loader.state_format import VERSION
from raypipe.sources.manifest import Manifest
from tests import writers
from tests.indexing import InProcess
from tests.stored import TEXT, following
from tests.support import GPT2, SMOL, numbered, random_lengths

BPE = {"type": "bpe", "path": "bpe", "mergeable_vocab_size": 290, "eos_id": 290}
CHAR = {"type": "char", "path": "char"}
SAVED = {"path": "huggingface", "eos_token": "a"}
CHUNKS = {"path": "data/chunks.bin", "eos_id": 7}
SHUFFLE = {"window_bytes": 256, "splits": 2}
STREAMED = {"path": "data/shards", "stream": True, "open_files": 2}
BYTES = {"type": "byte"}
LONG = {"packing": {"seq_len": 4, "strategy": "none", "overlong": "truncate"}, "batch": {"global_size": 8}}
"""Pieces only overlap if they have several kilobytes. Of such long documents, the first tokens are enough to store."""
LABELLED = {"path": "data/labelled.jsonl"}
MIXED = {"tokenizer": BPE, "order": {"window_bytes": 256, "epoch_steps": 10}}
CASES = {
    "text": {"sources": "data/text.parquet", "tokenizer": BPE, "order": SHUFFLE},
    "hub": {"sources": "data/text.parquet", "tokenizer": GPT2, "order": SHUFFLE},
    "lines": {"sources": "data/text.jsonl", "tokenizer": CHAR, "packing": {"strategy": "concat"}},
    "chats": {"sources": "data/chats.jsonl", "tokenizer": SMOL, "packing": {"seq_len": 48}},
    "chunks": {"sources": [CHUNKS], "order": SHUFFLE, "batch": {"labels": "shifted", "last": "drop"}},
    "megatron": {"sources": "megatron", "order": SHUFFLE},
    "llmq": {"sources": "llmq", "order": {"sampler": "sequential"}},
    "parquet": {"sources": "parquet", "packing": {"strategy": "none", "overlong": "truncate"}},
    "mixture": {
        "sources": [{"path": "data/text.parquet", "weight": {0: 1, 9: 3}}, CHUNKS | {"weight": 2}],
        "tokenizer": BPE,
        "order": {"window_bytes": 256, "epoch_steps": 10},
        "batch": {"global_size": {0: 2, 8: 3}},
    },
    "streamed": {"sources": [STREAMED], "tokenizer": BPE, "order": SHUFFLE},
    "manifest": {"sources": [{"path": "data/grown", "manifest": "data/grown.manifest"}], "tokenizer": BPE},
    "selection": {
        "sources": [{"path": "data/scored.csv", "holdout": 4, "fraction": 0.8, "where": "score > 0"}],
        "tokenizer": BPE,
        "order": SHUFFLE,
    },
    "pairs": {"sources": "data/pairs.jsonl", "tokenizer": BPE, "order": SHUFFLE, "packing": {"seq_len": 96}},
    "schedules": {
        "sources": [
            STREAMED | {"weight": {0: 1, 4: 2}},
            CHUNKS | {"weight": 2},
            {"path": "megatron", "weight": 1, "max_passes": 0.1},
        ],
        "tokenizer": BPE,
        "order": {"window_bytes": 256, "epoch_steps": 10},
        "packing": {"seq_len": {0: 12, 5: 20, 9: 8}},
        "batch": {"global_size": {0: 2, 8: 3}},
    },
    "shuffled-tokens": {"sources": "data/long.bin", "order": {"window_bytes": 48 * 2**10}, **LONG},
    "shuffled-table": {"sources": "data/long.parquet", "tokenizer": BYTES, "order": {"window_bytes": 2**16}, **LONG},
    "shuffled-stream": {
        "sources": [{"path": "data/many", "stream": True}],
        "tokenizer": BYTES,
        "order": {"window_bytes": 80 * 2**10},
        **LONG,
    },
    "same-files": {"sources": [CHUNKS | {"name": name, "weight": 1} for name in "ab"], **MIXED},
    "blocklist": {
        "sources": [{"path": "data/shards", "blocklist": "data/blocked.jsonl"}],
        "tokenizer": BPE,
        "order": SHUFFLE,
    },
    "weights": {"sources": [{"path": "data/text.parquet", "weight": 1}, CHUNKS | {"weight": {0: 2, 14: 1}}], **MIXED},
    "object": {
        "sources": [{"data": [{"text": f"{n} {TEXT[n:]}"} for n in range(24)], "name": "rows", "holdout": 2}],
        "tokenizer": BPE,
        "order": SHUFFLE,
    },
    "separated": {"sources": [{"path": "data/joined.txt", "separator": "\n\n"}], "tokenizer": BPE, "order": SHUFFLE},
    "mds": {"sources": "data/mds", "tokenizer": BPE, "order": SHUFFLE},
    "masked": {
        "sources": "data/text.parquet",
        "tokenizer": BPE,
        "order": SHUFFLE,
        "objective": {"type": "masked", "mask_id": 0, "rate": 0.3},
    },
    "classification": {
        "sources": [LABELLED | {"text": "text", "text_pair": "query"}],
        "tokenizer": BYTES,
        "order": SHUFFLE,
        "objective": {"type": "classification", "classes": ["even", "odd"]},
    },
    "contrastive": {
        "sources": [
            LABELLED | {"name": "a", "texts": ["query", "text"], "ignore": ["label"], "weight": 1},
            {"path": "data/pairs.jsonl", "texts": ["prompt", "chosen", "rejected"], "weight": 2},
        ],
        **MIXED | {"tokenizer": BYTES},
        "objective": "contrastive",
    },
    "generation": {
        "sources": [LABELLED | {"prompt": "query", "completion": "text"}],
        "tokenizer": BYTES,
        "order": SHUFFLE,
        "objective": "generation",
    },
}


def write_data():
    generator, words = random.Random(0), TEXT.split(" ")
    texts = [" ".join(generator.choices(words, k=length)) for length in random_lengths(60, 7)]
    writers.parquet(Path("data/text.parquet"), group_rows=2, text=texts)
    writers.jsonl(Path("data/text.jsonl"), [{"text": text} for text in texts])
    turns = [[{"role": "user", "content": word}, {"role": "assistant", "content": word.upper()}] for word in words]
    writers.jsonl(Path("data/chats.jsonl"), [{"messages": messages} for messages in turns])
    writers.llmc(Path("data/chunks.bin"), [token % 23 for token in numbered([900])[0]])
    for number, suffix in enumerate(["jsonl.gz", "jsonl.zst", "jsonl", "jsonl.zst"]):
        writers.table(Path(f"data/shards/{number}.{suffix}"), [{"text": text} for text in texts[number::4]])
    writers.parquet(Path("data/grown/old.parquet"), text=texts[:16])
    writers.table(Path("data/scored.csv"), [{"text": text, "score": n % 3} for n, text in enumerate(texts)])
    pairs = [{"prompt": text[:12], "chosen": text[:9], "rejected": f"No {len(text)}"} for text in texts]
    writers.jsonl(Path("data/pairs.jsonl"), pairs)
    labelled = [{"text": text, "query": f"q{n // 2}", "label": ["even", "odd"][n % 2]} for n, text in enumerate(texts)]
    writers.jsonl(Path("data/labelled.jsonl"), labelled)
    blocked = [{"file": "1.jsonl.zst"}, *({"file": "2.jsonl", "record": record} for record in range(0, 15, 2))]
    writers.jsonl(Path("data/blocked.jsonl"), blocked)
    writers.write(Path("data/joined.txt"), "\n\n".join(texts))
    writers.mds(Path("data/mds"), [[{"text": text} for text in texts[n::2]] for n in range(2)], {"text": "str"})
    for number in range(22):  # Even compressed, they must be larger than a window.
        long = [f"{number:02}{n} {generator.randbytes(400).hex()}".ljust(3000) for n in range(8)]
        writers.table(Path(f"data/many/{number}.jsonl.gz"), [{"text": text} for text in long])
    writers.megatron(Path("data/long.bin"), [[number] * 256 for number in range(192)])
    table = pa.table({"text": [f"{number:03} " * 512 for number in range(256)]})
    pq.write_table(table, "data/long.parquet", row_group_size=8, compression="zstd", write_statistics=False)
    return texts


def write_tokenizers(texts):
    raypipe.fit_tokenizer(BPE, texts)
    raypipe.fit_tokenizer(CHAR, texts)
    raypipe.load_tokenizer(SAVED | {"path": "bpe"}).save("huggingface")
    configs = [BPE, CHAR, {"path": "huggingface"}]
    encoded = [[config, raypipe.load_tokenizer(config).encode(TEXT, add_eos=True)] for config in configs]
    writers.write(Path("tokenizers.json"), json.dumps(encoded) + "\n")


def write_manifest(config):
    """As if the data had been moved since, so that it names nothing of the machine that wrote it."""
    index_sources(raypipe.Pipeline.from_yaml(config).config, InProcess)
    manifest = Manifest.decode((path := Path("data/grown.manifest")).read_bytes(), path.name)
    path.write_bytes(replace(manifest, folders=["/data/grown"], host="").encode())


def write_case(name, sections):
    sections["packing"] = {"seq_len": 12} | sections.get("packing", {})
    sections["batch"] = {"global_size": 2} | sections.get("batch", {})
    config = writers.write(Path(f"{name}.yaml"), yaml.safe_dump(sections, sort_keys=False))
    if name == "manifest":
        write_manifest(config)
    with raypipe.Pipeline.from_yaml(config).loader(engine="local") as loader:
        if name == "weights":
            loader.seek(3)
            loader.set_weights({"text": 5})
        loader.seek(6)
        state = loader.state_dict()
    if name == "manifest":  # A file arrives within the state's pass, and waits for the next.
        writers.parquet(Path("data/grown/new.parquet"), text=TEXT.split(" "))
        write_manifest(config)
    with raypipe.Pipeline.from_yaml(config).loader(engine="local") as loader:
        loader.load_state_dict(state)
        stored = {"state": loader.state_dict(), "batches": following(loader)}
    writers.write(config.with_suffix(".json"), json.dumps(stored) + "\n")


if __name__ == "__main__":
    folder = Path(__file__).parent / f"version-{VERSION}"
    folder.mkdir()  # Fails where the version has its folder.
    os.chdir(folder)
    write_tokenizers(write_data())
    for format in "megatron", "llmq", "parquet":
        raypipe.Pipeline("data/text.parquet", BPE, packing={"seq_len": 12}, batch={"global_size": 2}).prepare(
            format, format
        )
    for name, sections in CASES.items():
        write_case(name, sections)
