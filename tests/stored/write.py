"""Writes the folder of a new format version: `python -m tests.stored.write`."""

import json
import os
import random
from dataclasses import replace
from pathlib import Path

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
