"""Write the demo's data, the source of Python's standard library, with a fitted BPE and two pipeline configs."""

import sysconfig
import tokenize
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import typer
import yaml

import raypipe

SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
VALIDATION_EVERY = 100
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
    training = [text for number, text in enumerate(texts) if number % VALIDATION_EVERY]
    files = {f"train/part-{shard}": training[shard::SHARDS] for shard in range(SHARDS)}
    for name, part in (files | {"validation/part-0": texts[::VALIDATION_EVERY]}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"text": part}), folder / f"{name}.parquet", row_group_size=16)

    for name, order in ("train", {"splits": 30}), ("validation", {"sampler": "sequential"}):
        config = {
            "sources": f"{name}/",
            "tokenizer": {"type": "bpe", "path": "tokenizer/", "mergeable_vocab_size": 2047, "eos_id": 2047},
            "order": order,
            "packing": {"seq_len": 256},
            "batch": {"global_size": 16, "micro_size": 4},
        }
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config, sort_keys=False))

    pipeline = raypipe.Pipeline.from_yaml(folder / "train.yaml")
    assert pipeline.config.tokenizer
    tokenizer = raypipe.fit_tokenizer(pipeline.config.tokenizer, pipeline.texts())
    print(f"Wrote {len(texts)} source files to {folder}, and fitted a BPE of {len(tokenizer)} tokens.")


if __name__ == "__main__":
    typer.run(main)
