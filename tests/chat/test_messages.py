import json

import pytest

from raypipe import DataError
from tests.tokenize.tiny import CALLS, TEMPLATE, call, encode, reply, result, user

pytestmark = pytest.mark.model

PLAIN = "<user>Q<eos><assistant>«A<eos>»"
CALLED = '<user>Q<eos><assistant>«f{"a": 1}<eos>»'
SYSTEM = {"role": "system", "content": "S"}
FUNCTION = {"name": "f", "arguments": {"a": 1}}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    "messages",
    [
        [user(), reply()],
        [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A", "markdown": None}],
        [user(tool_calls=None), reply(tool_calls=[], weight=1, masked=False, loss_mask=[], language="en")],
        [json.dumps(user()), json.dumps(reply())],
        [{"role": "User", "value": "Q"}, {"role": "ASSISTANT", "content": None, "text": "A"}],
        [{"from": "Prompter", "content": "Q"}, {"from": "Bard", "text": "A"}],
        [user(parts("", "Q")), reply([{"type": "output_text", "text": "A", "image": None}])],
    ],
)
def test_spellings_give_one_chat(chat, messages):
    assert chat(messages).texts == [PLAIN]


@pytest.mark.parametrize(
    ("message", "name"),
    [
        (user([*parts("Q"), {"type": "image_url", "image_url": {"url": "a.png"}}]), "a picture"),
        (user([{"audio": "a.wav"}]), "a sound"),
        (result([{"type": "video"}]), "a video"),
        (user(images=["a.png"]), "a picture"),
        (user([{"type": "file"}]), "type 'file'"),
        (reply(tool_calls="f()"), "tool call"),
    ],
)
def test_what_is_not_text_is_refused_by_name(chat, message, name):
    with pytest.raises(DataError, match=f"record 0 .line 1., has .*{name}"):
        chat([message, reply()])


def test_a_template_that_reads_only_parts_gets_parts(chat):
    template = TEMPLATE.replace("{{ m.content }}", "{% for p in m.content %}{{ p.text }};{% endfor %}")
    assert chat([user(), reply(parts("A", "B"))], template).texts == ["<user>Q;<eos><assistant>«A;B;<eos>»"]


def test_a_thinking_part_is_the_reasoning(chat):
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    content = [{"type": "thinking", "thinking": "Hm. "}, *parts("A")]
    assert chat([user(), reply(content)], template).texts == [PLAIN.replace("«", "«Hm. ")]


@pytest.mark.parametrize(
    "message",
    [
        call({"a": 1}),
        call('{"a":1}'),
        call(json.dumps('{"a":1}')),
        reply(None, tool_calls=json.dumps([{"function": FUNCTION}])),
        reply(None, tool_calls=[FUNCTION]),
        reply(None, function_call={"name": "f", "arguments": '{"a": 1}'}),
        {"from": "function_call", "value": json.dumps(FUNCTION)},
    ],
)
def test_a_call_is_encoded_once_however_it_is_stored(chat, message):
    assert chat([user(), message]).texts == [CALLED]


def test_several_sharegpt_calls_and_their_observation(chat):
    calls = {"from": "function_call", "value": json.dumps([FUNCTION, {"name": "g"}])}
    found = chat([user(), calls, {"from": "observation", "value": "R"}, reply()])
    assert found.texts == ['<user>Q<eos><assistant>«f{"a": 1}g{}<eos>»<tool>R<eos><assistant>«A<eos>»']


@pytest.mark.parametrize(
    ("old", "new", "arguments"),
    [
        ("arguments | tojson", "arguments", '{"a": 1}'),
        ("arguments | tojson", "arguments + ''", {"a": 1}),
        (
            "{{ m.content }}" + CALLS,
            "{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}",
            {"a": 1},
        ),
    ],
)
def test_a_call_has_the_shape_that_the_template_prints(chat, old, new, arguments):
    assert chat([user(), call(arguments)], TEMPLATE.replace(old, new)).texts == [CALLED]


@pytest.mark.parametrize("store", [lambda tool: [tool], lambda tool: json.dumps(json.dumps([json.dumps(tool)]))])
def test_tools_may_be_json_text_and_lack_their_wrapper(chat, store):
    template = "{% for t in tools or [] %}{{ t.function.name }}{{ t.function.parameters | tojson }}{% endfor %}"
    record = {"messages": [user(), reply()], "tools": store({"name": "f", "parameters": '{"a":1}'})}
    assert chat(record, template + TEMPLATE).texts == ['f{"a": 1}' + PLAIN]


def test_control_tokens_inside_json_text_stay_text(chat):
    assert chat([user(), call('{"a": "\\u003ceos>"}')]).ids.count(257) == 2


def test_a_system_column_is_never_doubled(chat):
    for messages in [user(), reply()], [SYSTEM, user(), reply()]:
        assert chat({"messages": messages, "system": "S"}).texts == ["<system>S<eos>" + PLAIN]


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"weight": 0.0},
        {"train": False},
        {"loss": False},
        {"loss_weight": 0},
        {"trainable": False},
        {"loss_mask": 0},
        {"masked": True},
    ],
)
def test_a_flagged_reply_carries_no_loss(chat, flag):
    messages = [user(), {"from": "gpt", "value": "B", **flag}, user(), reply()]
    assert chat(messages).texts == ["<user>Q<eos><assistant>B<eos>" + PLAIN]
    assert chat(messages, train_on="all").texts == ["«<user>Q<eos><assistant>»B<eos>«<user>Q<eos><assistant>A<eos>»"]


def test_prompts_and_completions_as_messages(chat):
    for prompt, completion in ([user()], [reply()]), (user(), "A"), ("Q", reply()):
        assert chat({"prompt": prompt, "completion": completion}).texts == [PLAIN]
    found = chat({"prompt": [user(), reply("B"), user()], "completion": [reply()], "system": "S"})
    assert found.texts == ["<system>S<eos><user>Q<eos><assistant>B<eos>" + PLAIN]
    with pytest.raises(DataError, match="no rows.*empty_records"):
        chat({"prompt": [user(), reply()], "completion": None})


def test_alpaca_with_a_template_and_without(chat):
    record = {"instruction": "I", "input": "N", "output": "O", "system": "S", "history": [["Q", "A"]]}
    assert chat(record).texts == [f"<system>S<eos>{PLAIN}<user>I\n\nN<eos><assistant>«O<eos>»"]
    assert chat({"instruction": "Q", "input": "", "output": "A"}).texts == [PLAIN]
    assert chat(record, None).texts == ["S\n\nQ\n\nA\n\nI\n\nN\n\n«O<eos>»"]
    assert encode([{"instruction": "I", "output": "O"}], {"type": "byte"}).ids == [*b"I\n\nO", 257]
    with pytest.raises(DataError, match="record 0 .line 1., has a history"):
        chat(record | {"history": ["QA"]}, None)
