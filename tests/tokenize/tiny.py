"""A tokenizer of single bytes with a chat template, and a way to see what a pipeline makes of some records."""

import itertools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import tokenizers

from tests import writers
from tests.support import pipeline, run, segments_of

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


def encode_source(source, tokenizer):
    made = pipeline(source, tokenizer, sampler="sequential", strategy="none", seq_len=2**16, labels="same_position")
    found = Encoded([], [])
    for batch in run(made):
        for ids, labels in zip(segments_of(batch), segments_of(batch, "labels")):
            runs = itertools.groupby(zip(ids, labels), lambda pair: pair[1] >= 0)
            texts = [(trained, made.tokenizer.decode_plain([token for token, _ in its])) for trained, its in runs]
            found.texts.append("".join(f"«{text}»" if trained else text for trained, text in texts))
            found.ids.extend(ids)
    return found


def encode(records, tokenizer, **source):
    with tempfile.TemporaryDirectory() as folder:
        return encode_source({"path": writers.jsonl(Path(folder, "a.jsonl"), records), **source}, tokenizer)
