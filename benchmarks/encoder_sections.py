"""The sections that compare raypipe's encoders with `tokenizers`, and the tokenizers that they need."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers.normalizers import Prepend, Replace

from benchmarks import writers
from benchmarks.contest import Contender, Contest, Role
from benchmarks.data import Data
from benchmarks.entrants import ENTRANTS
from benchmarks.probes.encoding import APART, call_apart, send
from benchmarks.process import named
from benchmarks.shape import GPT2, SMOLLM2
from raypipe import load_tokenizer

_PUBLISHED = {
    "BERT": "google-bert/bert-base-uncased",
    "T5": "google-t5/t5-small",
    "XLM-R": "FacebookAI/xlm-roberta-base",
}
_LARGE = "HuggingFaceTB/SmolLM3-3B"
"""It has Llama 3's vocabulary, and needs no login."""
_SAMPLE = 4
"""The reference gets every nth document."""


def encoders(data: Data) -> Iterator[Contest]:
    """raypipe is judged from the file to its batches, although the others only encode."""
    folders = {}
    if APART.exists():
        for layout in "Mistral", "Llama 2":
            folders[layout] = writers.build_once(_scratch(data) / layout, partial(_write_sentencepiece, layout))
    for title, name in _PUBLISHED.items():
        folders[title] = writers.build_once(_scratch(data) / title, load_tokenizer(name).save)
    for title, folder in folders.items():
        text, file = data.text(str(folder)), folder / "tokenizer.json"
        measure = named(
            "probes.passes.speed", named("loaders.ours.on_local", text.folder, str(folder)), text.num_tokens
        )
        contenders = [ENTRANTS["ours.on_local"].enter(measure, text.folder, "", None), *_alone(data, file, "reference")]
        yield Contest(f"encoders-{title}", f"Raw text to packed batches, {title}", contenders)

    file = Path(hf_hub_download(SMOLLM2, "tokenizer.json"))
    yield Contest("encoders-SmolLM2", "Encoding alone, SmolLM2", _alone(data, file, "raypipe"))


def vocabulary(data: Data) -> Iterator[Contest]:
    send(_LARGE, sent := _scratch(data) / "tokenizer.pickle")
    contenders = [
        Contender("in a worker", "raypipe", named("probes.encoding.load_sent", sent), "as Ray sends it"),
        Contender("from its files", "reference", named("probes.encoding.load_by_name", _LARGE), "once in a Ray job"),
    ]
    yield Contest("vocabulary", "Loading a vocabulary of 128,256", contenders, "seconds")


def _alone(data: Data, file: Path, role: Role) -> list[Contender]:
    def enter(name: str, role: Role, probe: str, every: int, setting: str) -> Contender:
        folder = data.text(GPT2, every).folder
        return Contender(name, role, named(f"probes.encoding.{probe}", folder, file), setting)

    return [
        enter("raypipe, encoding alone", role, "ours", 1, "from an Arrow array"),
        enter("tokenizers", "reference", "reference", _SAMPLE, "encode_batch_fast, encoding alone"),
        *[enter("tokenizers 1.0", "peer", "newest", 1, "compiled, encode_batch, encoding alone")] * APART.exists(),
    ]


def _scratch(data: Data) -> Path:
    return data.text(GPT2).folder.parent


def _write_sentencepiece(layout: str, folder: Path) -> None:
    """Mistral's vocabulary, with the steps that either model's `tokenizer.json` has."""
    scores = dict(call_apart("mistral"))
    ids = {token: number for number, token in enumerate(scores)}
    halves = (
        (token[:at], token[at:]) for token in sorted(ids, key=lambda t: -scores[t]) for at in range(1, len(token))
    )
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    model = tokenizers.models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    if layout == "Mistral":
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = tokenizers.normalizers.Sequence([Prepend("▁"), Replace(" ", "▁")])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
