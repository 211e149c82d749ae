"""The section on objects, Lance and MDS, each beside the same rows as Parquet and beside `datasets`."""

from collections.abc import Iterator

from benchmarks.contest import Contender, Contest
from benchmarks.data import Data
from benchmarks.entrants import ENTRANTS
from benchmarks.process import named
from benchmarks.shape import GPT2

_FORMS = "Dataset", "Dataset, shuffled", "list", "pandas", "Polars", "Arrow", "Ray dataset", "Lance", "MDS", "MDS, zstd"
_PEER_SAMPLE = 4


def sources(data: Data) -> Iterator[Contest]:
    ids = data.parquet_ids(1)
    works = {
        "text": ("Text, GPT-2", data.text(GPT2), data.text(GPT2, _PEER_SAMPLE), GPT2),
        "ids": ("Token ids", ids, ids, None),
    }
    for key, (work, files, sample, tokenizer) in works.items():
        contenders = []
        for form in "Parquet", *_FORMS:
            loader = named("loaders.sources.in_form", files.folder, tokenizer, form)
            measure = named("probes.passes.speed", loader, files.num_tokens)
            contenders.append(Contender(form, "raypipe", measure, "defaults, local engine", files.folder))
        loader = named("loaders.streaming.mapped", sample.folder, tokenizer)
        measure = named("probes.passes.speed", loader, sample.num_tokens)
        contenders.append(ENTRANTS["streaming.mapped"].enter(measure, sample.folder, "", None))
        yield Contest(f"sources-{key}", f"{work}, from objects, Lance and MDS", contenders)
