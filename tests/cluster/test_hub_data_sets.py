"""Data sets of the Hugging Face hub, and tokenizer objects, on Ray."""

import itertools
import os
from urllib.parse import urlsplit

import pytest
import ray
from huggingface_hub import hf_hub_url

from tests import writers
from tests.cluster.support import same_on_both_engines
from tests.outages import with_storage
from tests.support import pipeline, plain, run

REPO = "some/data"


@ray.remote(num_cpus=0)
def assert_workers_stay_on_loopback(endpoint):
    """By itself a worker is offline for data sets. It can only ask the endpoint that comes with its work."""
    assert os.environ["HF_DATASETS_OFFLINE"] == "1"
    assert urlsplit(hf_hub_url(REPO, "a", repo_type="dataset", endpoint=endpoint)).hostname == "127.0.0.1"


@pytest.mark.parametrize("stream", [False, True])
def test_a_gated_data_set_is_listed_once_and_resumed_at_its_commit(hub, tmp_path, monkeypatch, stream):
    def push(first):
        paths = [writers.parquet(tmp_path / f"{n}.parquet", input_ids=[[first + n] * 8] * 16) for n in range(4)]
        hub.push(REPO, {path.name: path.read_bytes() for path in paths})

    def made():
        return with_storage(pipeline({"path": REPO, "stream": stream}, window_bytes=512), cache_bytes=0)

    ray.get(assert_workers_stay_on_loopback.remote(hub.url))
    push(100)
    hub.gated[REPO] = "hf_secret"
    monkeypatch.setenv("HF_TOKEN", "hf_secret")  # The workers have started without it.
    with made().loader(rank=0, world_size=2) as first, made().loader(rank=1, world_size=2) as second:
        assert len([*itertools.islice(first, 2), *itertools.islice(second, 2)]) == 4
        state, rest = first.state_dict(), list(map(plain, first))
    assert sum("/tree/" in url for url in hub.requests) == 1
    push(500)
    for engine in "ray", "local":
        assert list(map(plain, run(made(), state=state, engine=engine, rank=0, world_size=2))) == rest


@pytest.mark.model
def test_each_tokenizer_object_reaches_the_workers_as_it_is(tmp_path):
    from tests.tokenize.test_objects import CHATS, edited

    chats, tokenizer = writers.jsonl(tmp_path / "chats.jsonl", [{"messages": chat} for chat in CHATS]), edited()
    for opening in "", "Another template. ":
        tokenizer.chat_template = opening + tokenizer.chat_template
        source = pipeline(chats, tokenizer, seq_len=64)
        run(source, engine="ray", rank=0, world_size=2)  # So that the hub opens the pipeline.
        same_on_both_engines(source, rank=0, world_size=2)
        assert source.tokenizer.chat_template == tokenizer.chat_template
