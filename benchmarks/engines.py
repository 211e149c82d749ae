"""Tokenizer engines, from strings to flat ids on one core. It imports an engine only when that one is asked for.

Most engines run in a second environment, where raypipe is not installed, because `tokenizers` 1.0 cannot share one with
transformers. There this module is a command that prints JSON.
"""

import gc
import json
import os
import sys
import time
import zlib
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import distribution
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

Encode = Callable[[list[str]], Any]

_BATCH_TEXTS, _CHECKED_SHARE = 1000, 8


def measure(engine: str, file: str, texts_file: str) -> dict[str, Any]:
    """Gives MB for each CPU second on each kind of record, and checksums of the ids of a sample of each.

    The reference is slow, so it is timed on that sample alone.
    """
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.environ.update(RAYON_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    kinds, encode = json.loads(Path(texts_file).read_bytes()), _ENGINES[engine](file)
    encode(kinds.pop("warm-up"))
    gc.collect()
    gc.freeze()
    figures: dict[str, Any] = {}
    checksums = []
    for kind, whole in kinds.items():
        sample = whole if kind == "small" else whole[::_CHECKED_SHARE]
        texts = sample if engine == "tokenizers" else whole
        started = time.process_time()
        ids = list(map(encode, _batches(texts)))
        seconds = time.process_time() - started
        figures[kind] = 1000 * seconds if kind == "small" else len("".join(texts).encode()) / seconds / 1e6
        if kind == "long":
            figures["cpu_rate"] = sum(map(len, ids)) / seconds / 1e6
        checked = ids if texts is sample else map(encode, _batches(sample))
        checksums += [zlib.crc32(np.asarray(batch).astype("<u4").tobytes()) for batch in checked]
    return figures | {"checksums": checksums}


def mistral() -> list[tuple[str, float]]:
    """Each token of Mistral 7B with its score, from Mistral's own package. The hub gives it only after a login."""
    file = distribution("mistral-common").locate_file("mistral_common/data/tokenizer.model.v1")
    model = import_module("sentencepiece").SentencePieceProcessor(model_file=str(file))
    return [(model.id_to_piece(token), model.get_score(token)) for token in range(len(model))]


def _batches(texts: list[str]) -> list[list[str]]:
    return [texts[start : start + _BATCH_TEXTS] for start in range(0, len(texts), _BATCH_TEXTS)]


def _raypipe(file: str) -> Encode:
    tokenizer, pa = import_module("raypipe").load_tokenizer(file), import_module("pyarrow")
    return lambda texts: tokenizer.encode_plain(pa.array(texts, pa.large_string())).tokens


def _reference(file: str) -> Encode:
    tokenizer = import_module("tokenizers").Tokenizer.from_file(file)
    tokenizer.no_truncation()
    tokenizer.no_padding()

    def encode(texts: list[str]) -> Any:
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.uint32)

    return encode


def _newest(file: str) -> Encode:
    tokenizer = import_module("tokenizers").Tokenizer.from_file(file).compile()
    plain = {"add_special_tokens": False, "padding": None, "truncation": None}
    return lambda texts: np.concatenate(
        [np.from_dlpack(one.ids_dlpack) for one in tokenizer.encode_batch(texts, **plain)]
    )


def _splintr(file: str) -> Encode:
    tokenizer = import_module("splintr").from_json(file)
    return lambda texts: np.frombuffer(tokenizer.encode_batch_flat(texts)[0], "<u4")


def _gigatoken(file: str) -> Encode:
    tokenizer = import_module("gigatoken").Tokenizer.from_json(Path(file).read_bytes())
    awkward = import_module("awkward")
    return lambda texts: awkward.to_numpy(awkward.flatten(tokenizer.encode_batch(texts, parallel=False)))


def _fastokens(file: str) -> Encode:
    tokenizer = import_module("fastokens").Tokenizer.from_json_str(Path(file).read_text("utf-8"))
    return lambda texts: np.frombuffer(tokenizer.encode_batch_flat(texts, add_special_tokens=False)[0], "<u4")


_ENGINES: dict[str, Callable[[str], Encode]] = {
    "raypipe": _raypipe,
    "tokenizers": _reference,
    "tokenizers 1.0": _newest,
    "splintr-rs": _splintr,
    "gigatoken": _gigatoken,
    "fastokens": _fastokens,
}

if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
