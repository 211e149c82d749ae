import json
import pickle
import random

import pyarrow as pa
import pytest
from transformers import PreTrainedTokenizerFast

from raypipe.chat.encoder import ChatEncoder
from raypipe.chat.holes import hole
from raypipe.chat.template import ChatTemplate, turn
from raypipe.config import SourceConfig
from raypipe.errors import SampleError
from raypipe.formats.tables.outlines import outline_values
from tests.chat import awkward
from tests.tokenize.tiny import PROMPT, reply, user

pytestmark = pytest.mark.model

TYPED = ["<eos>", "<user>", "<e", "os>", "\\ufdd2", hole(0)]


def each(body, header="<turn>{{ m.role }}\n", closing="<eos>\n"):
    return "{% for m in messages %}{% set c = m.content %}" + header + body + closing + "{% endfor %}" + PROMPT


def for_users(body):
    """What it does to replies would keep them from being found."""
    return each("{% if m.role == 'user' %}" + body + "{% else %}{{ c }}{% endif %}")


TRACED = {
    "plain": each("{{ c }}"),
    "joined": each("{{ ' ' + c ~ 1 }}", header="{{ m.role }}:", closing="<eos>"),
    "trimmed": each("{{ c | trim }}"),
    "trimmed with its header": each("{{ ('\n' + m.role + ': ' + c + ' ') | trim }}", header="<turn>"),
    "thinking": each(
        "{% if c is string and '</think>' in c %}{% set c = c.split('</think>')[-1] %}{% endif %}"
        "{% if loop.last and m.role == 'assistant' %}<think>\n</think>\n{{ c.lstrip('\n') }}"
        "{% else %}{{ c }}{% endif %}"
    ),
    "marked": each(
        "{% if m.role == 'assistant' %}{% generation %}{{ c }}{% endgeneration %}{% else %}{{ c }}{% endif %}"
    ),
    "macro": "{% macro say(x) %}{% set y %}{{ x }}{% endset %}{{ [y, ''] | join }}{% endmacro %}"
    + each("{% if c and c | length > 0 and c != 'ab' %}{{ say(c) | trim }}{% else %}.{% endif %}"),
    "no closing": each("{{ c }}", header="<{{ m.role }}>", closing=""),
    "parts": each("{% for part in c %}{{ part.text }}{% endfor %}"),
    "asking": for_users("{{ c.startswith('你') }}{{ c.endswith(':') }}{{ c.replace('é', 'e').rstrip() }}"),
    "JSON": for_users("{{ c | tojson }}{{ m | tojson(indent=2) }}{{ c | trim | tojson }}"),
    "seeking": for_users("{{ '12' in c }}{{ ('.' + c).split('.') | length }}{{ c }}"),
    "tools": "{{ tools | tojson }}{{ mood }}" + each("{{ c }}"),
}
LOOKING = [
    *("c | length", "c | length > 4", "c | upper", "c[1:]", "c[0] if c", "m", "c | e"),
    *("c | int", "c | float", "c | list | length", "c | reverse", "c | wordcount", "c | indent", "c.split() | length"),
    *("c.strip('a')", "c.count('a')", "c < 'b'", "c in 'a ab 12'", "c in {'a': 1}", "c == messages[-1].content"),
    *("'%.3s' % c", "'{:.3}'.format(c)", "('a' | safe) + c", "c + ('a' | safe)", "'a:' in c ~ ':'"),
    *("c is lower", "c | replace('a', 'b')", "messages | map(attribute='content') | unique | list | length"),
]
UNTRACED = [
    *(for_users("{{ " + expression + " }}") for expression in LOOKING),
    for_users("{% autoescape true %}{{ c }}{% endautoescape %}"),
    for_users("<e{{ c }}"),
    for_users("{{ c }}os>"),
    for_users("{{ c }}o{{ c }}"),
    each("{{ c }}", header="", closing=""),
    each("{{ c | trim }}", header="", closing="\n"),
]


def random_chats(rng, count, rare=awkward.RARE + TYPED, speakers=("system", "user", "assistant")):
    shapes = [[1, 2], [0, 1, 2, 1, 2], [1, 2, 2, 1]]

    def content():
        return awkward.text(rng, 2, rare) + ("a" if rng.random() < 0.95 else "") + awkward.text(rng, 2, rare)

    return [[turn(speakers[number], content()) for number in rng.choice(shapes)] for _ in range(count)]


def outcome(encoder, columns, **source):
    """These templates lose much, which must not hide a difference between the two paths."""
    source = SourceConfig(path="data", **{"ignore": ["content", "reasoning", "stop_token", "tools", "system"]} | source)
    try:
        return awkward.as_lists(encoder.encode(pa.record_batch(columns), source)), True
    except SampleError as error:
        return str(error), None


def compare(monkeypatch, layout, template, chats, columns=None, **source):
    """With rendering each chat and reading the reference's offsets. Gives the share that was not rendered."""
    fast, slow = (ChatEncoder(awkward.tokenizer(layout, template), {}) for _ in range(2))
    slow._vocabulary.passages = None
    columns = {name: pa.array(values, pa.large_string()) for name, values in (columns or {}).items()}
    stored = pa.array(map(json.dumps, chats), pa.large_string())
    expected = outcome(slow, columns | {"messages": stored}, **source)
    rendered, render = [], ChatTemplate.render_marked
    monkeypatch.setattr(ChatTemplate, "render_marked", lambda *given: rendered.append(1) or render(*given))
    assert outcome(fast, columns | outline_values(chats).columns, **source) == expected
    assert expected[1] is not None, expected
    return 1 - len(rendered) / len(chats)


@pytest.mark.parametrize("train_on", ["replies", "last", "all"])
@pytest.mark.parametrize("name", TRACED)
def test_a_stencil_gives_what_rendering_gives(monkeypatch, name, train_on):
    rng = random.Random(name + train_on)
    layout = rng.choice(["bytes", "composing", "replacing", "first"])
    assert compare(monkeypatch, layout, TRACED[name], random_chats(rng, 300), train_on=train_on) > 0.15


@pytest.mark.parametrize("template", UNTRACED)
def test_a_template_that_reads_contents_is_run_for_each_chat(monkeypatch, template):
    chats = [
        [user(question), reply("a\n"), user("<b>"), reply()] for question in ["a", "12", "os>", "<e", "s>", 'A"b <']
    ]
    assert compare(monkeypatch, "first", template, chats) <= 0


@pytest.mark.parametrize("layout", ["bytes", "composing", "stripping", "first", "always"])
@pytest.mark.parametrize("name", ["plain", "joined", "thinking"])
def test_the_ids_are_those_of_transformers(layout, name):
    ours = awkward.tokenizer(layout, TRACED[name])
    theirs = PreTrainedTokenizerFast(tokenizer_object=ours.encoder.reference.from_str(ours.encoder.json))
    chats = random_chats(random.Random(0), 200, awkward.RARE)
    found, _ = outcome(ChatEncoder(ours, {}), outline_values(chats).columns)
    assert [ids for ids, _ in found] == theirs.apply_chat_template(chats, chat_template=TRACED[name], return_dict=False)


@pytest.mark.parametrize(
    "speakers", [("System", "human", "bot"), ("developer", "alice", "gpt"), ("tool", "user", "tool_call")]
)
def test_speakers_are_as_for_any_chat(monkeypatch, speakers):
    rng = random.Random(0)
    chats = (
        random_chats(rng, 100, speakers=speakers) + [[user(), {"role": speakers[2], "content": '{"name": "f"}'}]] * 3
    )
    roles = {"alice": "user"} | ({"tool_call": "assistant"} if "tool_call" in speakers else {})
    compare(monkeypatch, "first", TRACED["plain"], chats, roles=roles)


@pytest.mark.parametrize("special_tokens", [None, "parse"])
def test_a_records_other_columns_are_part_of_its_stencil(monkeypatch, special_tokens):
    rng = random.Random(0)
    choices = {
        "system": [None, "a", "<eos>", hole(1)],
        "tools": [None, '[{"name": "<eos>"}]'],
        "chat_template_kwargs": [None, '{"mood": "a"}', json.dumps({"mood": hole(0)})],
    }
    columns = {name: rng.choices(values, [3] + [1] * len(values[1:]), k=500) for name, values in choices.items()}
    chats = random_chats(rng, 500)
    assert compare(monkeypatch, "first", TRACED["tools"], chats, columns, special_tokens=special_tokens) > 0.15


def test_a_system_turn_is_compared_with_the_column_in_each_chat(monkeypatch):
    chats = [[{"role": "system", "content": "a"}, user(), reply()]] * 4
    compare(monkeypatch, "first", TRACED["plain"], chats, {"system": ["a"] * 4})


def test_one_encoder_serves_sources_with_other_settings_and_other_processes():
    encoder, columns = (
        ChatEncoder(awkward.tokenizer("first", TRACED["plain"]), {}),
        outline_values([[user(), reply()]] * 3).columns,
    )
    replies, everything = (outcome(encoder, columns, train_on=on) for on in ("replies", "all"))
    assert replies != everything
    assert outcome(pickle.loads(pickle.dumps(encoder)), columns, train_on="all") == everything


def test_a_bad_content_names_its_record_among_plain_chats():
    chats = [[user(), reply()]] * 700 + [[user("\ufdd2"), reply()]]
    found, _ = outcome(ChatEncoder(awkward.tokenizer("first", TRACED["plain"]), {}), outline_values(chats).columns)
    assert "700" in found
    assert "U+FDD2" in found
