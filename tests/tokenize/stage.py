"""Runs the tokenize stage on records that a test gives by role, with a tokenizer of single bytes."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pyarrow as pa
import tokenizers

from raypipe.config import Config
from raypipe.errors import RecordError
from raypipe.plan.tasks import SampleSelection
from raypipe.stages.context import TaskContext
from raypipe.stages.opening import complete_metadata
from raypipe.stages.reading import Records
from raypipe.stages.tokenizing import tokenize
from raypipe.util.report import Report

SPECIALS = ["<bos>", "<eos>", "<end>", "<turn>", "<user>", "<assistant>", "<tool>", "<system>"]
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}" + CALLS + "<eos>{% endfor %}" + PROMPT


def user(content="Q", **keys):
    return {"role": "user", "content": content, **keys}


def reply(content="A", **keys):
    return {"role": "assistant", "content": content, **keys}


def call(arguments, name="f", **keys):
    return reply("", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}]) | keys


def result(content="R"):
    return {"role": "tool", "content": content}


def save_tokenizer(folder: Path, adds_bos=False):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    if adds_bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 256)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<bos>", "eos_token": "<eos>"}))
    return str(folder)


class Encoded(NamedTuple):
    texts: list[str]
    """With each run of trained tokens in «these marks»."""
    ids: list[int]


def metadata_of(kind, tokenizer, **source):
    sections = {"packing": {"seq_len": 8}, "batch": {"global_size": 1}}
    config = Config.of({"sources": {"path": "data", **source}, "tokenizer": tokenizer, **sections})
    shard = SimpleNamespace(
        format="jsonl",
        vocab_size=None,
        extreme_id=None,
        fault=lambda record, why: RecordError(f"data, record {record}, {why}", record),
    )
    source = SimpleNamespace(kind=kind, kept=(), name="data", config=config.sources[0], shards=[shard])
    with mock.patch("raypipe.stages.checks.try_first_records"):
        return complete_metadata(config, [source])


def encode(kind, records, tokenizer, **source):
    """Values that are not strings are stored as JSON text. A doubt is raised, as it is among the first records."""
    metadata = metadata_of(kind, tokenizer, **source)
    schema = pa.schema(dict.fromkeys(itertools.chain(["messages"] * (kind == "messages"), *records), pa.large_string()))
    stored = [{key: v if isinstance(v, str | None) else json.dumps(v) for key, v in row.items()} for row in records]
    table = pa.concat_tables(pa.Table.from_pylist([row], schema) for row in stored)
    columns = {"shard": np.zeros(len(table), int), "record": np.arange(len(table))}
    task = SimpleNamespace(slices=None, wanted=SampleSelection(*[columns["record"]] * 2), pieces=mock.Mock())
    documents = tokenize(TaskContext(metadata, task), {0: Records(table, columns, Report())})[0]
    for doubt in documents.report.faults:
        raise RecordError(doubt.message, doubt.record)
    texts = []
    for start, stop in itertools.pairwise(documents.offsets):
        pairs = zip(documents.tokens[start:stop].tolist(), documents.token_column("labels")[start:stop])
        runs = itertools.groupby(pairs, lambda pair: pair[1] >= 0)
        decoded = [(trained, metadata.tokenizer.decode_plain([token for token, _ in run])) for trained, run in runs]
        texts.append("".join(f"«{text}»" if trained else text for trained, text in decoded))
    return Encoded(texts, documents.tokens.tolist())
