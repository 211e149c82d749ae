"""Digests of the stream without `shuffle_bytes` and at its default.

A change that breaks one sends saved states to other rows.
"""

import functools
import hashlib
import json

import pytest

import raypipe
from raypipe.util import order_constants
from tests.order import corpora
from tests.order.cases import BYTES, CASES, MIXED_CASES, sources_of
from tests.order.rows import dealt_steps

pytestmark = pytest.mark.slow

DIGESTS = {
    "megatron": "d493a60ad219b5c0",
    "megatron, several tasks": "7e6c7aea88b94f4c",
    "megatron, concat": "27d7e07f51eeac21",
    "megatron, sequential": "a8b81db76eaccf95",
    "megatron, sampler": "ebaa558523f92921",
    "datatrove": "9b669a2dedc28206",
    "llmq": "354f92d042abac3d",
    "llmc": "b3ed1a7632826295",
    "raw": "59125d60e665e2fa",
    "raw, several tasks": "d3635891e7af80cf",
    "matrix": "16fc4617fe11db82",
    "parquet ids": "6202da9ece54a462",
    "parquet, cut": "384d27418436912f",
    "arrow": "89d231a42d437c25",
    "lance": "59550a84c25483cd",
    "mds": "4cbe1b45062db2c4",
    "jsonl": "45ecf7a23b78ab4a",
    "jsonl, cut": "49fc3b56f3e43349",
    "jsonl, sequential": "c27e1069e8324fbe",
    "text": "c718cc9604a5cf7e",
    "documents and chunks": "20fcde702a6729b7",
    "mixture": "609fd9b7f6f17483",
    "mixture, scheduled": "fd28fe37bf9bd79d",
    "mixture of chunks": "a52caa2249f0a329",
    "megatron, lengths": "ee59ab6eca0e39c9",
    "llmc, lengths": "b4020620a4b64427",
    "mixture, limited": "bda74f40893ac9a1",
    "selected": "0f103bde28fb28ac",
    "selected, streamed": "15fd5342ae28db44",
    "transformed": "c61cbcf71cd090d7",
    "pairs": "ea50e75eb69aa9bb",
    "pairs, truncated": "091f0b511e3e1535",
    "streamed jsonl": "57a7182cd6352f76",
    "streamed jsonl, split": "1585fed5fbe1a446",
    "streamed parquet": "7bb79a8db614f6d7",
    "streamed arrow": "303063aebf935306",
    "streamed text": "03bcf2c58ea23eff",
    "streamed mixture": "12b8c9fecdbc6914",
}
MIXED_DIGESTS = {
    "lance": "c12b36557bba8103",
    "megatron": "0ba11497bc8e485d",
    "llmc": "040806f8dc4ba738",
    "parquet ids": "cfdfbfa0e5a5e959",
    "arrow": "ee707ba2b77f68ae",
    "jsonl": "ba263a79866356ed",
    "documents and chunks": "7c2d4d704eac974b",
    "mixture": "39429d8c90c47302",
    "streamed jsonl": "82fbbb40faf97daa",
    "llmq, small windows": "aee1676aed30eb72",
    "jsonl, several cohorts": "d731f603a57573c0",
    "jsonl and megatron": "84c5bb2d4820b48d",
    "streamed twins": "394b03e13a09c699",
}


@pytest.fixture(scope="module")
def corpus(folder):
    @functools.cache
    def write(name):
        getattr(corpora, name)(path := folder())
        return path

    return write


def digest_of(sections, corpus, shuffle_bytes=0):
    # The corpora are full of equal samples, and these digests are about the order alone.
    sources = [one | {"holdout_copies": "keep"} if "holdout" in one else one for one in sources_of(sections, corpus)]
    packing = {"seq_len": 2048} | sections.get("packing", {})
    # The config reads its defaults once, when it is imported.
    order = {"seed": order_constants.DEFAULT_SEED, "window_bytes": order_constants.DEFAULT_WINDOW_BYTES}
    order["shuffle_bytes"] = shuffle_bytes
    pipeline = raypipe.Pipeline(sources, BYTES, order | sections.get("order", {}), packing, {"global_size": 64})
    steps = list(dealt_steps(pipeline))
    return hashlib.sha256(json.dumps(steps).encode()).hexdigest()[:16]


@pytest.mark.parametrize("case", CASES)
def test_the_first_epoch_is_as_it_was_released(case, corpus):
    assert digest_of(CASES[case], corpus) == DIGESTS[case]


@pytest.mark.parametrize("case", MIXED_CASES)
def test_the_first_epoch_with_shuffle_bytes_is_as_it_was_released(case, corpus):
    assert digest_of(MIXED_CASES[case], corpus, order_constants.DEFAULT_SHUFFLE_BYTES) == MIXED_DIGESTS[case]


def test_the_configs_defaults_are_those_of_the_digests():
    assert (raypipe.OrderConfig().seed, raypipe.OrderConfig().window_bytes) == (42, 2**25)
    assert raypipe.OrderConfig().shuffle_bytes == order_constants.DEFAULT_SHUFFLE_BYTES


CHANGES = {
    "DEFAULT_SEED": ("llmc", 43),
    "DEFAULT_WINDOW_BYTES": ("llmc", 2**24),
    "DEFAULT_OPEN_FILES": ("streamed jsonl", 15),
    "DECODER_INPUT_BYTES": ("streamed jsonl, split", 2**18),
    "DECODED_BLOCK_BYTES": ("streamed jsonl, split", 2**22),
    "PIECE_BYTES": ("jsonl", 2**18 + 2**12),
    "PIECE_GROWTH": ("megatron", 2),
    "UNCUT_BYTES": ("jsonl, cut", 2**29),
    "CUT_PIECE_BYTES": ("parquet, cut", 2**27 + 2**24),
    "PARQUET_ID_BYTES": ("parquet ids", 2),
    "MIN_WINDOW_PIECES": ("parquet ids", 9),
    "SEQUENTIAL_WINDOWS_A_PIECE": ("jsonl, sequential", 1),
    "TASK_BYTES": ("parquet ids", 2**27),
    "HOLDOUT_RUNS": ("selected", 33),
    "FEISTEL_ROUNDS": ("llmc", 8),
    "SORTED_UP_TO": ("jsonl", 2048),
    "HASH_MULTIPLIERS": ("llmc", (3, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)),
    "HASH_SHIFTS": ("llmc", (30, 28, 31)),
    "CREDIT_TOLERANCE": ("mixture of chunks", 0.0),
}
MIXED_CHANGES = {
    "DEFAULT_SHUFFLE_BYTES": ("arrow", 2**24),
    "MIXED_PIECES": ("llmq, small windows", 400),
    "LEAST_SLICE_BYTES": ("llmq, small windows", 2**15),
    "MOST_SLICE_BYTES": ("llmc", 2**15),
    "MEASURED_RUNS": ("lance", 2),
    "MEASURED_RUN_ROWS": ("lance", 1000),
    "OPENING_WINDOWS": ("streamed jsonl", 1),
    "LEAST_OPEN_FILES": ("streamed twins", 10),
    "MOST_OPEN_FILES": ("streamed jsonl", 17),
}


@pytest.mark.parametrize("name", [name for name in vars(order_constants) if name.isupper()])
def test_a_digest_notices_a_change_of_each_constant(name, corpus, monkeypatch, tmp_path):
    case, value = (CHANGES | MIXED_CHANGES)[name]
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path))  # The cache holds the pieces of JSON Lines.
    monkeypatch.setattr(order_constants, name, value)
    if name in CHANGES:
        assert digest_of(CASES[case], corpus) != DIGESTS[case]
    else:
        assert digest_of(MIXED_CASES[case], corpus, order_constants.DEFAULT_SHUFFLE_BYTES) != MIXED_DIGESTS[case]
