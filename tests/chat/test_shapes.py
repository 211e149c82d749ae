"""Chats of every layout give the same ids and labels through stencils as when each is rendered."""

import json
import random
import re
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from raypipe.chat.encoder import ChatEncoder
from raypipe.chat.holes import hole
from raypipe.config import SourceConfig
from raypipe.errors import SampleError
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.tokenize.model_files import ModelFiles
from tests.chat import awkward
from tests.tokenize.tiny import reply, user

pytestmark = pytest.mark.model

PUBLISHED = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = ["qwen2_5", "qwen3", "qwen3_training", "qwen3_5_think", "llama3_1", "gptoss", "glm4moe"]


def tokenizer(template):
    """It has a token for each byte, and the template's tags as special tokens."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tags = re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", template)
    made.add_special_tokens(["<s>", "</s>", *sorted(set(tags))])
    files = {
        "tokenizer.json": made.to_str().encode(),
        "tokenizer_config.json": b'{"bos_token":"<s>","eos_token":"</s>"}',
    }
    return HuggingFaceTokenizer(ModelFiles("bytes", files), chat_template=template)


class Records:
    """Makes records of a few shapes. Their texts now and then have pieces of the template's own."""

    def __init__(self, rng, odd):
        self.rng, self.odd = rng, odd

    def text(self):
        rng = self.rng
        first, last = (rng.choice(self.odd if rng.random() < 0.05 else awkward.WORDS) for _ in range(2))
        return first + rng.choice(["word", 'a "b"\n\\']) * (rng.random() < 0.98) + last

    def core(self):
        return self.text().strip()

    def alpaca(self):
        return {"instruction": self.text(), "input": self.rng.choice(["", self.text()]), "output": self.text()}

    def system(self):
        return {"system": self.text(), "messages": [user(self.text()), reply(self.text())]}

    def reasoning(self):
        return {"messages": [user(self.text()), reply(self.text(), reasoning_content=f"{self.core()}\n")]}

    def inline(self):
        return {"messages": [user(self.text()), reply(f"<think>\n{self.core()}\n</think>\n\n{self.core()}")]}

    def rounds(self):
        first, second = ([user(self.text()), reply(self.text(), reasoning_content=self.core())] for _ in range(2))
        return {"messages": first + second}

    def tools(self, store=dict, said=""):
        rng = self.rng
        name, ids = f"f{rng.randrange(99)}", [f"id{number:07}" for number in rng.sample(range(99), 2)]
        properties = {key: {"type": "string", "description": self.text()} for key in ("q", "n")}
        schema = {"type": "object", "properties": properties, "required": ["q"]}
        tool = {"type": "function", "function": {"name": name, "description": self.text(), "parameters": schema}}
        arguments = store(
            {"q": self.text(), "n": rng.choice([rng.randrange(3), rng.randrange(99), [self.text(), 1.5]])}
        )
        call = {"id": ids[0], "type": "function", "function": {"name": name, "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": ids[rng.random() < 0.1], "content": self.text()}
        return {
            "tools": [tool],
            "messages": [user(self.text()), reply(said, tool_calls=[call]), result, reply(self.text())],
        }

    def text_arguments(self):
        return self.tools(json.dumps, self.text())

    def last_call(self):
        return {"messages": self.tools()["messages"][:2]}

    def data_result(self):
        record = self.tools()
        record["messages"][2]["content"] = {"found": [self.text()]}
        return {"messages": record["messages"]}


LAYOUTS = ["alpaca", "system", "reasoning", "inline", "rounds", "tools", "text_arguments", "last_call", "data_result"]


def outcomes(encoder, records, source, form):
    """Gives each record's segments, or the reason for which it is refused."""
    found, left = [None] * len(records), list(range(len(records)))
    stored = [
        {key: value if isinstance(value, str) else json.dumps(value) for key, value in record.items()}
        for record in records
    ]
    while left:
        batch = pa.RecordBatch.from_pylist([stored[place] for place in left])
        try:
            documents = encoder.encode(batch, source, form)
        except SampleError as error:
            found[left.pop(error.index)] = error.reason
            if len(left) < len(records) - 3:
                return found
            continue
        columns = {name: column.tolist() for name, column in documents.segment_columns.items()}
        return [*found, columns, *awkward.as_lists(documents)]
    return found


def compare(template, layouts, seed, count):
    """Gives the layouts of which the fast encoder made a stencil."""
    rng, stencilled = random.Random(seed), []
    fast, slow = (ChatEncoder(tokenizer(template), {}) for _ in range(2))
    slow._vocabulary.passages = None
    tags = re.findall(r"<[^<>\s{]+>", template.replace("\\n", "\n"))
    maker = Records(rng, [*tags, *(tag[:4] for tag in tags), "<", "<b", "\n\n", "}", "analysis", hole(0), "\ufdd2"])
    for layout in layouts:
        train_on, form = rng.choice(
            [("replies", "replies")] * 4 + [("last", "replies"), ("all", "replies"), ("replies", "prompt")]
        )
        source = SourceConfig(path="data", train_on=train_on, ignore=["stop_token"])
        records = [getattr(maker, layout)() for _ in range(count)]
        fast._stencils.known.clear()
        assert outcomes(fast, records, source, form) == outcomes(slow, records, source, form), (layout, train_on, form)
        stencilled += [layout] * any(fast._stencils.known.values())
    return stencilled


@pytest.mark.parametrize("name", NAMES)
def test_stencils_give_what_rendering_gives_with_published_templates(name):
    stencilled = compare((PUBLISHED / f"{name}.jinja").read_text(), LAYOUTS, name, 24)
    assert {"alpaca", "last_call"} <= set(stencilled)
    assert "qwen3" not in name or stencilled == LAYOUTS


@pytest.mark.parametrize(
    ("name", "layout"),
    [("qwen3", "reasoning"), ("qwen3", "inline"), *((name, "tools") for name in NAMES if name != "gptoss")],
)
def test_the_ids_are_those_of_transformers(name, layout):
    ours = tokenizer(template := (PUBLISHED / f"{name}.jinja").read_text())
    theirs = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(ours.encoder.json), bos_token="<s>")
    maker = Records(random.Random(0), awkward.WORDS)
    records = [
        record for record in (getattr(maker, layout)() for _ in range(30)) if record["messages"][-1]["content"].strip()
    ]
    found = outcomes(ChatEncoder(ours, {}), records, SourceConfig(path="data", ignore=["stop_token"]), "replies")[
        len(records) + 1 :
    ]
    settings = {"chat_template": template, "return_dict": False}
    expected = [theirs.apply_chat_template(one["messages"], one.get("tools"), **settings) for one in records]
    assert [ids for ids, _ in found] == expected


def calling(arguments, **others):
    return [user(), reply("", tool_calls=[{"function": {"name": "f", "arguments": arguments, **others}}])]


def simple(body):
    turns = "{% for m in messages %}<|turn|>{{ m.role }}\n" + body + "</s>{% endfor %}"
    return turns + "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"


JOINS_ARGUMENTS = simple(
    "{{ m.content[:99] if m.role == 'tool' else m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name + ' ' + call.function.arguments }}{% endfor %}"
)


@pytest.mark.parametrize(
    "messages",
    [calling({"a": 'say "b"\n'}), calling(r"{'a': 'caf\xe9'}"), calling({"a": 1}, function="sum")],
    ids=["escapes in arguments that become text", "escapes of Python", "a key that is named function"],
)
def test_a_call_gives_the_same_alone_as_among_others_of_its_shape(messages):
    fast, slow = (ChatEncoder(tokenizer(JOINS_ARGUMENTS), {}) for _ in range(2))
    slow._vocabulary.passages = None
    records, source = [{"messages": messages}] * 3, SourceConfig(path="data")
    assert outcomes(fast, records, source, "replies") == outcomes(slow, records, source, "replies")


def test_a_chat_is_rendered_alone_if_the_template_compares_a_hole_with_a_long_text():
    """Noting what a value must lack would take a time that grows with the square of that text's length."""
    encoder = ChatEncoder(tokenizer(simple("{{ m.content }}{{ '!' if m == messages[0] }}")), {})
    parts = [{"type": "text", "text": "word " * 500}] * 2
    records = [{"messages": [user(parts), reply(), user(), reply()]}] * 3
    assert outcomes(encoder, records, SourceConfig(path="data"), "replies")[:3] == [None] * 3
    assert list(encoder._stencils.known.values()) == [None]
