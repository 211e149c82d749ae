"""Six tokenizers beside the fastest engines that are known for each, and the loading of a large vocabulary."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks import writers
from benchmarks.contest import Contender, Contest, Role
from benchmarks.data import Data
from benchmarks.probes.encoding import APART, call_apart, send
from benchmarks.process import named
from benchmarks.shape import BERT, GPT2, SMOLLM2

TOKENIZERS = {
    "GPT-2": (GPT2, ["gigatoken", "fastokens"]),
    "SmolLM2": (SMOLLM2, ["tokenizers 1.0", "splintr-rs"]),
    "BERT": (BERT, ["splintr-rs", "tokenizers 1.0"]),
    "T5": ("google-t5/t5-small", ["splintr-rs"]),
    "XLM-R": ("FacebookAI/xlm-roberta-base", ["splintr-rs"]),
    "Mistral": (None, ["gigatoken"]),
}
"""The name of each on the hub, and its peers. Mistral's is built from a package."""
_LARGE = "HuggingFaceTB/SmolLM3-3B"
"""It has Llama 3's vocabulary, and needs no login."""


def tokenizers(data: Data) -> Iterator[Contest]:
    texts = writers.build_once(data.root / "records", partial(_write_records, data)) / "records.json"

    def enter(engine: str, role: Role, file: Path) -> Contender:
        return Contender(engine, role, named("probes.encoding.encode", engine, file, texts))

    for title, (name, peers) in TOKENIZERS.items():
        if name or APART.exists():
            folder = writers.build_once(data.root / title, partial(_copy, name) if name else _write_mistral)
            file = folder / "tokenizer.json"
            contenders = [enter("tokenizers", "reference", file), enter("raypipe", "raypipe", file)]
            contenders += [enter(peer, "peer", file) for peer in peers if APART.exists()]
            yield Contest(f"tokenizer-{title}", f"Encoding, {title}, in MB a CPU second", contenders, "short")


def vocabulary(data: Data) -> Iterator[Contest]:
    data.root.mkdir(parents=True, exist_ok=True)
    send(_LARGE, sent := data.root / "tokenizer.pickle")
    contenders = [
        Contender("in a worker", "raypipe", named("probes.encoding.load_sent", sent), process="spawned"),
        Contender("from its files", "reference", named("probes.encoding.load_by_name", _LARGE), process="spawned"),
    ]
    yield Contest("vocabulary", "Loading a vocabulary of 128,256", contenders, "seconds")


def _write_records(data: Data, folder: Path) -> None:
    (folder / "records.json").write_text(json.dumps(data.records()))


def _copy(name: str, folder: Path) -> None:
    """The copy has no template, because some engines would add its tokens whatever they are told."""
    stored = json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_bytes())
    (folder / "tokenizer.json").write_text(json.dumps(stored | {"post_processor": None}))


def _write_mistral(folder: Path) -> None:
    """Mistral's vocabulary, with the steps that its `tokenizer.json` has."""
    scores = dict(call_apart("mistral"))
    ids = {token: number for number, token in enumerate(scores)}
    halves = (
        (token[:at], token[at:]) for token in sorted(ids, key=lambda t: -scores[t]) for at in range(1, len(token))
    )
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    model = models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
