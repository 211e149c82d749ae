"""Write the demo's data, the source of Python's standard library, with a fitted BPE and a pipeline config."""

import sysconfig
import tokenize
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import typer
import yaml

import raypipe

SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
SHARDS = 4


def read_standard_library() -> list[str]:
    root = Path(sysconfig.get_path("stdlib"))
    texts = []
    for path in sorted(root.rglob("*.py")):
        if not SKIPPED.intersection(path.relative_to(root).parts):
            with tokenize.open(path) as file:
                texts.append(file.read())
    return texts


def main(folder: Path) -> None:
    texts = read_standard_library()
    (folder / "data").mkdir(parents=True, exist_ok=True)
    for shard in range(SHARDS):
        pq.write_table(pa.table({"text": texts[shard::SHARDS]}), folder / f"data/{shard}.parquet", row_group_size=16)
    config = {
        "sources": {"path": "data/", "holdout": 0.01},
        "tokenizer": {"type": "bpe", "path": "tokenizer/", "mergeable_vocab_size": 2047, "eos_id": 2047},
        "order": {"splits": 30},
        "packing": {"seq_len": 256},
        "batch": {"global_size": 16, "micro_size": 4},
    }
    (folder / "train.yaml").write_text(yaml.safe_dump(config, sort_keys=False))

    pipeline = raypipe.Pipeline.from_yaml(folder / "train.yaml")
    assert pipeline.config.tokenizer
    tokenizer = raypipe.fit_tokenizer(pipeline.config.tokenizer, pipeline.texts())
    print(f"Wrote {len(texts)} source files to {folder}, and fitted a BPE of {len(tokenizer)} tokens.")


if __name__ == "__main__":
    typer.run(main)
