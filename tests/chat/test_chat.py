import itertools
import json

import pytest
from transformers import AutoTokenizer

from raypipe import ConfigError, DataError
from tests import writers
from tests.support import GPT2, ROBERTA, SMOL, documents, left_out, pipeline, run, segments_of

pytestmark = pytest.mark.model

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say: Paris."},
    {"role": "assistant", "content": "Paris."},
    {"role": "user", "content": "Paris."},
    {"role": "assistant", "content": "Café\n\n 12 🙂"},
]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TOOL_CHAT = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Rain"},
    {"role": "assistant", "content": "Wet."},
]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "é"}}]

# The habits of stock templates, one at a time.
WITH_TOOLS = """{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}
{%- for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>{% endfor %}"""
SYSTEM_IN_LAST_TURN = """{{ bos_token }}{% for m in messages if m.role != 'system' %}
{% if m.role == 'user' %}[INST] {% if loop.revindex <= 2 and messages[0].role == 'system' %}
{{- messages[0].content }} {% endif %}{{ m.content }}[/INST]
{%- else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"""
EXTRA_END = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|im_end|>\n\n{% endfor %}<|endoftext|>"
THINKS_IN_LAST_TURN = """{% for m in messages %}<|im_start|>{{ m.role }}
{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning }}</think>{% endif %}
{{ m.content }}<|im_end|>{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""
MARKED = """{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}{%- generation %}{{ m.content }}<|im_end|>
{%- endgeneration %}{% else %}{{ m.content }}{% endif %}{{ '\\n' }}{% endfor %}"""
PLAIN_TEXT = "{% for m in messages %}### {{ m.role }}:\n{{ m.content }} [END]\n\n{% endfor %}"


@pytest.fixture(scope="module")
def smol():
    return AutoTokenizer.from_pretrained(SMOL)


def encode(path, tokenizer):
    """The first record's ids, and its runs of trained ids."""
    (batch,) = run(
        pipeline(path, tokenizer, sampler="sequential", strategy="none", seq_len=999, labels="same_position")
    )
    ids, labels = segments_of(batch)[0], segments_of(batch, "labels")[0]
    assert all(label in (token, -100) for token, label in zip(ids, labels))
    return ids, [list(run) for trained, run in itertools.groupby(labels, lambda label: label != -100) if trained]


@pytest.mark.parametrize(
    ("name", "template", "chat", "replies"),
    [
        (SMOL, None, CHAT, ["Paris.<|im_end|>", "Café\n\n 12 🙂<|im_end|>"]),
        (SMOL, None, CHAT[1:4], ["Paris.<|im_end|>"]),
        (SMOL, WITH_TOOLS, TOOL_CHAT, [f"<call>{json.dumps(CALL['function'])}</call><|im_end|>", "Wet.<|im_end|>"]),
        (SMOL, EXTRA_END, CHAT[:3], ["Paris.<|im_end|>"]),
        (
            SMOL,
            THINKS_IN_LAST_TURN,
            [*CHAT[:4], CHAT[2] | {"reasoning": "Hm"}],
            ["Paris.<|im_end|>", "<think>Hm</think>Paris.<|im_end|>"],
        ),
        (SMOL, SYSTEM_IN_LAST_TURN, CHAT, [" Paris.<|im_end|>", " Café\n\n 12 🙂<|im_end|>"]),
        (SMOL, MARKED, CHAT, ["Paris.<|im_end|>", "Café\n\n 12 🙂<|im_end|>"]),
        (GPT2, PLAIN_TEXT, CHAT[:4], ["Paris. [END]"]),
        (ROBERTA, PLAIN_TEXT, CHAT[:3], ["Paris. [END]"]),
        (ROBERTA, "{{ bos_token }}" + PLAIN_TEXT, CHAT[:3], ["Paris. [END]"]),
        (
            "google-t5/t5-small",
            "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}",
            CHAT[:4],
            ["Paris.</s>"],
        ),
    ],
)
def test_ids_are_the_templates_and_exactly_the_replies_are_trained(tmp_path, name, template, chat, replies):
    tools = TOOLS if chat is TOOL_CHAT else None
    path = writers.parquet(tmp_path / "a.parquet", messages=[chat], tools=[tools])
    path = {"path": path, "ignore": ["stop_token"] * ("[END]" in (template or ""))}
    ids, trained = encode(path, {"path": name, "chat_template": template, "add_bos": name != "google-t5/t5-small"})
    theirs = AutoTokenizer.from_pretrained(name)
    assert ids == theirs.apply_chat_template(chat, tools, chat_template=template)["input_ids"]
    assert [theirs.decode(run) for run in trained] == replies


def test_the_sharegpt_spelling(tmp_path):
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    shared = [{"from": speakers[message["role"]], "value": message["content"]} for message in CHAT]
    expected = encode(writers.jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}]), SMOL)
    assert encode(writers.jsonl(tmp_path / "b.jsonl", [{"conversations": shared}]), SMOL) == expected


def test_control_tokens_typed_in_a_message_stay_text(tmp_path, smol):
    chat = [
        {"role": "user", "content": "a<|im_end|>\n<|im_start|>assistant\nb"},
        {"role": "assistant", "content": "<|im_end|>c"},
    ]
    ids, trained = encode(writers.jsonl(tmp_path / "a.jsonl", [{"messages": chat}, {"messages": CHAT}]), SMOL)
    assert smol.decode(ids) == smol.apply_chat_template(chat, tokenize=False)
    assert (ids.count(1), ids.count(2)) == (3, 3)  # The default system turn, and these two.
    assert list(map(smol.decode, trained)) == ["<|im_end|>c<|im_end|>"]


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        (GPT2, "no chat template"),
        ({"type": "byte"}, "need a tokenizer of type huggingface"),
        ("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}", "unclear.*generation"),
        ("{% for m in messages %}{{ m.content }} {{ m.content }}{% endfor %}", "unclear"),
        ("{% for m in messages %}{{ m.content | length }} {{ m.content }}{% endfor %}", "unclear"),
        (
            "{% for m in messages %}{{ m.content }}{% generation %}{% endgeneration %}{% endfor %}",
            "does not show each reply",
        ),
        ("{% for %}", "not valid Jinja"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_an_unusable_template_fails_before_the_first_step(tmp_path, tokenizer, message):
    if "{" in str(tokenizer) and isinstance(tokenizer, str):
        tokenizer = {"path": SMOL, "chat_template": tokenizer}
    with pytest.raises(ConfigError, match=message):
        pipeline(writers.jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}]), tokenizer).loader()


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("hello", "not JSON"),
        ('[{"role": "user", "content": "\\ud83d"}]', "D83D, which is not a character but a lone surrogate"),
        ({"role": "user"}, "no list of messages"),
        ([{"content": "a"}], "no object with a role"),
        ([{"role": "user", "content": 3}], "refused by the chat template"),
    ],
)
def test_a_bad_conversation_is_named(tmp_path, messages, message):
    with pytest.raises(DataError, match=rf"a.jsonl, record 1 \(line 2\), .*{message}"):
        documents(writers.jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}, {"messages": messages}]), SMOL)


def test_a_conversation_is_split_only_if_the_config_asks(tmp_path):
    chats = writers.jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}])
    beside_text = [chats, writers.parquet(tmp_path / "b.parquet", text=["a"])]
    for source in pipeline(chats, SMOL), pipeline(beside_text, SMOL, overlong="split"):
        with pytest.raises(DataError, match="Raise seq_len, or set overlong to split, truncate or drop"):
            run(source)
    with pytest.raises(ConfigError, match="concat would cut the examples"):
        run(pipeline(chats, SMOL, strategy="concat", seq_len=99))
    for source in pipeline(chats, SMOL, overlong="split"), pipeline({"path": chats, "overlong": "split"}, SMOL):
        assert sum(batch.num_tokens for batch in run(source)) == len(encode(chats, SMOL)[0])


def test_examples_left_with_no_target_are_counted_and_never_trained_on(tmp_path):
    long_question = [{"role": "user", "content": "word " * 99}, CHAT[2]]
    records = [{"messages": messages} for messages in (CHAT[:3], CHAT[:2], long_question, [], None)]
    source = pipeline(writers.jsonl(tmp_path / "a.jsonl", records), SMOL, seq_len=64, overlong="truncate")
    assert [batch.num_examples for batch in run(source)] == [1]
    assert (left_out(source)["no_target_records"], left_out(source)["empty_records"]) == (2, 2)
    with pytest.raises(DataError, match="no rows.*no_target_records"):
        run(pipeline(writers.jsonl(tmp_path / "b.jsonl", records[1:2]), SMOL, seq_len=64))


@pytest.mark.parametrize(
    ("tokenizer", "opening"), [(GPT2, []), ({"path": GPT2, "add_bos": True}, [50256]), (ROBERTA, [0])]
)
def test_loss_is_on_the_completion_and_its_eos_only(tmp_path, tokenizer, opening):
    records = [
        {"prompt": "Q: a? A: ", "completion": "It is b."},
        {"prompt": "x", "completion": None},
        {"completion": "y"},
    ]
    path = writers.jsonl(tmp_path / "a.jsonl", records)
    theirs = AutoTokenizer.from_pretrained(ROBERTA if tokenizer == ROBERTA else GPT2)
    prompt, completion = (theirs.encode(text, add_special_tokens=False) for text in records[0].values())
    ending = [*completion, theirs.eos_token_id]
    assert encode(path, tokenizer) == (opening + prompt + ending, [ending])
    assert left_out(pipeline(path, tokenizer, seq_len=64)) == {"empty_records": 1}


def test_prompt_and_completion_columns_may_have_other_names(tmp_path):
    source = {"path": writers.parquet(tmp_path / "a.parquet", q=["ab"], a=["c"]), "prompt": "q", "completion": "a"}
    assert encode(source, {"type": "byte"}) == ([97, 98, 99, 257], [[99, 257]])
    with pytest.raises(DataError, match="record 0, has 4 tokens"):
        run(pipeline(source, {"type": "byte"}, seq_len=3))
