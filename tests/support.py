"""Small pipelines, and ways to look at what they deliver."""

import argparse
import inspect
import itertools
import json
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml

import raypipe
from raypipe import BatchConfig, OrderConfig, PackingConfig

ROOT = Path(__file__).parent.parent
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
ROBERTA = "FacebookAI/roberta-base"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def pipeline(sources, tokenizer=None, **settings):
    """A pipeline from flat settings: each goes to the section that has it."""
    settings = {"seq_len": 8, "global_size": 4} | settings
    sections = {
        name: {key: settings.pop(key) for key in section.model_fields if key in settings}
        for name, section in [("order", OrderConfig), ("packing", PackingConfig), ("batch", BatchConfig)]
    }
    objective = settings.pop("objective", None)
    assert not settings
    return raypipe.Pipeline(sources=sources, tokenizer=tokenizer, objective=objective, **sections)


def numbered(lengths, first=1):
    """Documents whose tokens count upwards, so that each token identifies itself."""
    tokens = itertools.count(first)
    return [list(itertools.islice(tokens, length)) for length in lengths]


def random_lengths(count, longest, seed=0):
    generator = random.Random(seed)
    return [generator.randint(1, longest) for _ in range(count)]


def real_texts(count=200):
    """Paragraphs of real code and prose."""
    paragraphs = [part for module in (argparse, inspect) for part in inspect.getsource(module).split("\n\n")]
    return [paragraph for paragraph in paragraphs if paragraph.strip()][:count]


def segments_of(batch, key="input_ids"):
    values = iter(batch[key][batch.attention_mask].tolist())
    return [list(itertools.islice(values, length)) for length in batch.lengths.tolist()]


def rows_of(batch):
    """The real tokens of each row."""
    return (
        [] if batch.is_filler else [row[real].tolist() for row, real in zip(batch["input_ids"], batch.attention_mask)]
    )


def plain(batch):
    """All of a batch, in a form that can be compared."""
    values = {key: value.tolist() if isinstance(value, torch.Tensor) else value for key, value in batch.items()}
    marks = batch.step, batch.epoch, batch.ends_step, batch.ends_epoch, batch.step_supervised_tokens
    return values | {"marks": marks, "origins": [segment[2:] for segment in batch.segments()]}


def run(source, epochs=1, state=None, engine="local", **options):
    """The batches of one rank, up to the end of an epoch."""
    with source.loader(engine=engine, **options) as loader:
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        batches = []
        while loader.epoch < epochs:
            batches += loader
    return batches


def steps(source, world_size=1, view=segments_of, **options):
    """For each step, what `view` sees in the batches of all ranks, in rank order."""
    found = {}
    for rank in range(world_size):
        for batch in run(source, rank=rank, world_size=world_size, **options):
            found.setdefault(batch.step, []).extend(view(batch))
    return found


def documents(source, tokenizer=None, key="input_ids", **settings):
    """Every sample of a source, whole and in stored order."""
    settings = {"sampler": "sequential", "strategy": "none", "seq_len": 2**20, "global_size": 64} | settings
    return [part for batch in run(pipeline(source, tokenizer, **settings)) for part in segments_of(batch, key)]


def texts(source, **settings):
    """Every sample of a source as text, in stored order."""
    return [bytes(ids).decode() for ids in documents(source, {"type": "byte", "add_eos": False}, **settings)]


def refusal(source, tokenizer=None):
    """The message with which a source is refused before the first batch."""
    with pytest.raises(raypipe.RaypipeError) as caught:
        pipeline(source, tokenizer or {"type": "byte"}).loader(engine="local").stats()  # It reads no batch.
    return str(caught.value)


def remedy(message, setting):
    """The first value that a message suggests for a setting, as if it were pasted into a config."""
    return yaml.safe_load(re.search(rf"`({setting}: .*?)`", message)[1])


def as_version_2(state):
    """Gives the state in version 2, for a config with none of the settings that say what is meant."""
    sources = [source | {"data": re.sub(r" \S+=\S+", "", source["data"])} for source in state["sources"]]
    tokenizer = state["settings"]["tokenizer"]
    settings = state["settings"] | {"tokenizer": tokenizer and tokenizer.split(".")[0]}
    return state | {"version": 2, "sources": sources, "settings": settings}


def as_version_1(state):
    """Gives the state in version 1."""
    sources = [source | {"data": source["data"].split()[0]} for source in state["sources"]]
    return as_version_2(state) | {"version": 1, "sources": sources, "dealing": state["dealing"].split()[0]}


def files_read(folder, action):
    """The name of each file that an action opens in a folder, which its pipeline must read under `spy://`."""
    log = folder / "_reads"
    log.write_text("")
    action()
    return [json.loads(line)["file"] for line in log.read_text().splitlines()]


def stats_after(source, epochs=1):
    with source.loader(engine="local") as loader:
        while loader.epoch < epochs:
            list(loader)
        return loader.stats()


def left_out(source, epochs=1):
    return {reason: count for reason, count in stats_after(source, epochs)["left_out"].items() if count}


def tiny_llama(vocab_size=64, **settings):
    """Weights large enough that attention across documents shows."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    size = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, initializer_range=0.2, **size | settings))


def gradients(model):
    found = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    model.zero_grad()
    return found


def python(*arguments, **options):
    """Run another interpreter, and give what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **{"cwd": ROOT} | options
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def torchrun(script, *arguments, ranks=2, cwd=ROOT):
    """Runs a script on ranks that talk over loopback, and gives what they printed."""
    launcher = ["torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    addresses = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return python("-m", *launcher, *addresses, "-m", "tests.rank", script, *arguments, cwd=cwd, env=env)


def eventually(condition, seconds=90):
    """Wait for something that another process does. The limit only stops a hang."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result
