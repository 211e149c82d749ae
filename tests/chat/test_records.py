"""Whatever a record holds for the model is in its tokens, or the source is refused with a setting that works."""

import csv
import json
import random
import re

import pytest
import yaml
from jinja2 import Environment

from raypipe import ConfigError
from tests import command, writers
from tests.support import documents, left_out, pipeline, refusal, run
from tests.tokenize.tiny import CALLS, PROMPT, TEMPLATE, call, encode_source, reply, result, save_tokenizer, user

pytestmark = pytest.mark.model

CHAT = [user("Why?"), reply("So.")]
SYSTEM = {"role": "system", "content": "Be brief."}
TOOL = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + TEMPLATE
PLAIN = "<user>Why?<eos><assistant>«So.<eos>»"


def thinking(condition="true", key="reasoning_content"):
    """A template that prints a reply's reasoning where the condition holds. `asked` is the last question's place."""
    return (
        "{% set ns = namespace(asked=0) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set ns.asked = loop.index %}{% endif %}{% endfor %}{% for m in messages %}<{{ m.role }}>"
        f"{{% if m.{key} and {condition} %}}({{{{ m.{key} }}}}){{% endif %}}"
        f"{{{{ m.content }}}}{CALLS}<eos>{{% endfor %}}"
    ) + PROMPT


@pytest.fixture
def source(tmp_path, tiny):
    """Writes records, and gives a source for them and a tokenizer with a template."""

    def make(records, template=TEMPLATE, name="a.jsonl", **settings):
        path = writers.table(tmp_path / name, records if isinstance(records, list) else [records])
        return {"path": path, **settings}, {"path": tiny, "chat_template": template}

    return make


def shown(source, tokenizer):
    """Each segment as text, with its trained tokens in «these marks»."""
    return encode_source(source, tokenizer).texts


def pasted(message):
    lines = re.findall("`(.*?)`", message.partition("To go on")[2])
    return {name: value for line in lines for name, value in yaml.safe_load(line).items()}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("record", "template", "remedy"),
    [
        ({"messages": [user(), reply(thinking="Hm.")]}, TEMPLATE, {"ignore": ["reasoning"]}),
        (
            {"messages": [user(), reply("<think>Hm.</think>A")]},
            TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"),
            {"ignore": ["reasoning"]},
        ),
        (
            {"messages": [user(), reply("Yes. ## Because.")]},
            TEMPLATE.replace("m.content", "m.content.split('##')[0]"),
            {"ignore": ["content"]},
        ),
        (
            {"messages": [user(), call({"a": 1}), result(), reply()]},
            TEMPLATE.replace(CALLS, ""),
            {"ignore": ["tool_calls"]},
        ),
        (
            {"messages": [user(), call({"a": 1}), result("A"), reply()]},
            TEMPLATE.replace("in messages", "in messages if m.role != 'tool'"),
            {"ignore": ["tools"]},
        ),
        (
            {"messages": [SYSTEM, *CHAT]},
            TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
            {"ignore": ["system"]},
        ),
        ({"messages": CHAT, "functions": [TOOL]}, TEMPLATE, {"ignore": ["tools"]}),
        ({"messages": [SYSTEM, *CHAT], "system": "Be long."}, TEMPLATE, {"ignore": ["system"]}),
        ({"messages": CHAT, "context": "The mill."}, TEMPLATE, {"ignore": ["context"]}),
        ({"messages": CHAT, "images": ["a.png"]}, TEMPLATE, {"ignore": ["images"]}),
        ({"messages": [user(), reply(tool_plan="Look it up.")]}, TEMPLATE, {"ignore": ["tool_plan"]}),
        ({"messages": [user(), reply(weight=0.5)]}, TEMPLATE, {"ignore": ["weight"]}),
        ({"messages": [user(), reply(lossMask=0)]}, TEMPLATE, {"ignore": ["lossMask"]}),
        ({"messages": [*CHAT, user(None, message="Q"), reply()]}, TEMPLATE, {"ignore": ["message"]}),
        ({"messages": [user(), {"role": "Orla", "content": "A"}]}, TEMPLATE, {"roles": {"Orla": "assistant"}}),
        (
            {"messages": [user(), {"role": "tool_call", "content": "f()"}]},
            TEMPLATE,
            {"roles": {"tool_call": "assistant"}},
        ),
        ({"messages": CHAT}, TEMPLATE.replace("<eos>", "<|done|>"), {"ignore": ["stop_token"]}),
        ({"messages": [user("<user>Q<eos>"), reply()]}, TEMPLATE, {"special_tokens": "parse"}),
        ({"text": "<user>Q<eos>"}, TEMPLATE, {"special_tokens": "parse"}),
        ({"prompt": "<user>Q<eos><assistant>", "completion": "A"}, TEMPLATE, {"special_tokens": "parse"}),
        ({"prompt": "Q", "completion": "A"}, TEMPLATE, {"chat": True}),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, TEMPLATE, {"chat": True}),
        ({"prompt": "Q", "completion": "A", "tools": [TOOL]}, None, {"ignore": ["tools"]}),
        ({"messages": CHAT[:1], "response": "So."}, TEMPLATE, {"prompt": "messages", "completion": "response"}),
        ({"messages": CHAT[:1], "completion": "So."}, TEMPLATE, {"prompt": "messages", "completion": "completion"}),
        ({"messages": CHAT, "instruction": "Be brief."}, TEMPLATE, {"ignore": ["instruction"]}),
        ({"messages": CHAT * 2, "loss_mask": [0, 0, 0, 1]}, TEMPLATE, {"ignore": ["loss_mask"]}),
        ({"prompt": "Why?", "text": "The mill.", "completion": "So."}, None, {"ignore": ["text"]}),
        ({"instruction": "Why?", "text": "The mill.", "output": "So."}, None, {"output": "output"}),
        ({"prompt": "Q", "completion": "A", "chosen": "B", "rejected": "C"}, None, {"ignore": ["chosen", "rejected"]}),
    ],
)
def test_a_refusal_names_a_setting_that_works_when_pasted(source, record, template, remedy, name):
    settings, tokenizer = source([record] * 5, template, name)  # Five plain chats are enough for the fast path.
    message = refusal(settings, tokenizer)
    assert (pasted(message), "on_error" in message) == (remedy, False)
    assert len(shown(settings | remedy, tokenizer)) in (5, 10)


def test_a_refusal_lists_all_that_the_first_records_need(source):
    records = [
        {"messages": [user(), reply(thinking="Hm.", weight=2)], "images": ["a.png"]},
        {"messages": [{"role": "Q", "content": "Why?"}, {"role": "A", "content": "So."}], "context": "The mill."},
    ]
    settings, tokenizer = source(records, ignore=["audio"])
    remedy = pasted(refusal(settings, tokenizer))
    assert sorted(remedy["ignore"]) == ["audio", "context", "images", "reasoning", "weight"]
    assert shown(settings | remedy, tokenizer) == ["<user>Q<eos><assistant>«A<eos>»", PLAIN]


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [("label", True, False), ("kto_tag", True, False), ("label", 1, 0), ("label", "ok", "bad")],
)
def test_completions_that_are_marked_as_bad_are_left_out_by_the_remedy(source, column, good, bad):
    records = [{"instruction": "Why?", "output": "So.", column: good}, {"instruction": "Q", "output": "B", column: bad}]
    settings, tokenizer = source(records)
    assert shown(settings | pasted(refusal(settings, tokenizer)), tokenizer) == [PLAIN]
    assert len(shown(settings | {"ignore": [column]}, tokenizer)) == 2


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
@pytest.mark.parametrize("labels", [[1, None, 0, -1], [True, None, False], ["ok", None, "Bad", "wrong"]])
def test_one_remedy_leaves_out_every_bad_label_and_keeps_records_with_none(source, labels, name):
    settings, tokenizer = source([{"instruction": "Why?", "output": "So.", "label": one} for one in labels], name=name)
    assert shown(settings | pasted(refusal(settings, tokenizer)), tokenizer) == [PLAIN] * 2


def test_a_short_input_is_not_taken_for_a_word_of_its_prompt(source):
    record = {"prompt": "A noun or a verb?", "input": "verb", "completion": "So."}
    assert shown(*source(record, None)) == ["verb\n\nA noun or a verb?«So.<eos>»"]
    record = {"instruction": "Add 1.", "context": "1", "output": "2"}
    assert shown(*source(record)) == ["<user>Add 1.\n\n1<eos><assistant>«2<eos>»"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_pair_after_an_instruction_has_alpacas_layout(source, name):
    record = {"system": "S", "instruction": "I", "input": "N", "chosen": "A", "rejected": "B"}
    assert shown(*source(record, None, name)) == [f"S\n\nI\n\nN\n\n«{side}<eos>»" for side in "AB"]


def test_the_fast_path_keeps_the_checks_after_the_first_records(source):
    template = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    odd = [[user(), reply("<think>Hm.</think>A")], [user(), reply(" ")], [user(), {"role": "Orla", "content": "A"}]]
    records = [{"messages": messages} for messages in [CHAT] * 2000 + odd]
    counts = left_out(pipeline(*source(records, template), seq_len=64, global_size=1))
    assert (counts["doubtful_records"], counts["no_target_records"]) == (2, 1)


def test_a_template_variable_that_is_never_read_is_refused(source):
    settings, tokenizer = source({"messages": CHAT})
    assert "never reads 'mood'" in refusal(settings, tokenizer | {"chat_template_kwargs": {"mood": "calm"}})


@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
@pytest.mark.parametrize(
    "stored",
    [
        reply(reasoning_content="Hm."),
        reply(reasoning="Hm.", reasoning_content="Hm."),
        reply(thinking="Hm."),
        reply("<think>\nHm.\n</think>\n\nA"),
        reply([{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "A"}]),
        reply([{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": "A"}]),
        {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "A"}]},
    ],
)
def test_reasoning_reaches_the_template_in_any_spelling(source, stored, key):
    found = shown(*source([{"messages": [user(), stored]}] * 4, thinking(key=key)))
    assert found == ["<user>Q<eos><assistant>«(Hm.)A<eos>»"] * 4


def test_a_template_that_knows_only_tags_gets_reasoning_in_the_content(source):
    found = shown(*source({"messages": [user(), reply(thinking="Hm.")]}, "{# <think> #}" + TEMPLATE))
    assert found == ["<user>Q<eos><assistant>«<think>\nHm.\n</think>\n\nA<eos>»"]


def test_reasoning_outside_the_generation_block_is_refused(source):
    template = TEMPLATE.replace(
        "{{ m.content }}" + CALLS + "<eos>",
        "{{ m.thinking }}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<eos>{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}",
    )
    assert "outside its {% generation %}" in refusal(*source({"messages": [user(), reply(thinking="Hm.")]}, template))


def test_a_chat_is_divided_only_where_reasoning_would_be_lost(source):
    record = {"messages": [user(), reply("A", thinking="S"), user(), reply("B", thinking="T")], "id": 7}
    first, second = "<user>Q<eos><assistant>«(S)A<eos>»", "<user>Q<eos><assistant>«(T)B<eos>»"
    history = "<user>Q<eos><assistant>A<eos>"
    assert shown(*source(record, thinking())) == [first + second]
    stripping = thinking("loop.last")
    assert shown(*source(record, stripping)) == [first, history + second]
    assert shown(*source(record, stripping, train_on="last")) == [history + second]
    assert shown(*source(record, stripping, ignore=["reasoning"])) == [first.replace("(S)", "") + second]
    everything = ["«<user>Q<eos><assistant>(S)A<eos>»", history + "«<user>Q<eos><assistant>(T)B<eos>»"]
    assert shown(*source(record, stripping, train_on="all")) == everything
    (batch,) = run(pipeline(*source([{"messages": CHAT, "id": 6}, record], stripping, keep=["id"]), seq_len=99))
    assert sorted(batch.columns["id"].tolist()) == [6, 7, 7]


@pytest.mark.parametrize(
    "condition",
    [
        "loop.last",
        "loop.index > ns.asked",
        # The reasoning of calls is there at inference, and is gone once the chat has its final reply.
        "loop.index > ns.asked and (loop.last or add_generation_prompt or messages[-1].tool_calls)",
    ],
)
def test_each_reply_is_trained_once_after_the_prompt_that_it_has_at_inference(source, condition):
    rng, template = random.Random(condition), thinking(condition)
    chats, expected = [], []
    for _ in range(25):
        messages = []
        for _ in range(rng.randint(1, 3)):
            messages += [user()]
            for is_call in [True] * rng.randint(0, 2) + [False]:
                name = f"r{len(expected)}"
                stored = call({}, name) if is_call else reply(name)
                stored |= {"reasoning_content": "Hm."} if rng.random() < 0.7 else {}
                prompt = Environment().from_string(template).render(messages=messages, add_generation_prompt=True)
                expected.append((prompt, f"{'(Hm.)' * ('reasoning_content' in stored)}{name}{'{}' * is_call}<eos>"))
                messages += [stored, result()] if is_call else [stored]
        chats.append({"messages": messages})
    found = [
        (re.sub("[«»]", "", text[: trained.start()]), trained[1])
        for text in shown(*source(chats, template))
        for trained in re.finditer("«(.*?)»", text)
    ]
    assert sorted(text for _, text in found) == sorted(text for _, text in expected)
    # A chat that loses no reasoning stays whole, so only a reply with reasoning is sure to have this very prompt.
    assert {one for one in expected if "Hm." in one[1]} <= set(found)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    "record",
    [
        {
            "system": [{"type": "text", "text": "Be brief."}],
            "tools": [{"name": "tide", "input_schema": TOOL["parameters"]}],
            "messages": [
                user([{"type": "text", "text": "Why?"}]),
                reply([{"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Hull"}}]),
                user([{"type": "tool_result", "tool_use_id": "1", "content": '{"at": 6}'}]),
                reply([{"type": "text", "text": "So."}]),
            ],
        },
        {
            "system": [{"text": "Be brief."}],
            "toolConfig": {"tools": [{"toolSpec": {"name": "tide", "inputSchema": {"json": TOOL["parameters"]}}}]},
            "messages": [
                user([{"text": "Why?"}]),
                reply([{"toolUse": {"toolUseId": "1", "name": "tide", "input": {"port": "Hull"}}}]),
                user([{"toolResult": {"toolUseId": "1", "content": [{"json": {"at": 6}}]}}]),
                reply([{"text": "So."}]),
            ],
        },
        {
            "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
            "tools": [{"functionDeclarations": [TOOL]}],
            "contents": [
                {"role": "user", "parts": [{"text": "Why?"}]},
                {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": {"port": "Hull"}}}]},
                {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"at": 6}}}]},
                {"role": "model", "parts": [{"text": "So."}]},
            ],
        },
        {
            "system_prompt": "Be brief.",
            "functions": [TOOL],
            "messages": [
                user([{"type": "text", "value": "Why?"}]),
                reply([{"type": "tool_call", "value": '{"name": "tide", "arguments": {"port": "Hull"}}'}]),
                result([{"type": "text", "value": '{"at": 6}'}]),
                reply([{"type": "text", "value": "So."}]),
            ],
        },
    ],
)
def test_the_layouts_of_providers_give_one_chat(source, record, name):
    template = (
        "{% for t in tools or [] %}{{ t.function.name }}{{ t.function.parameters.properties | list }}{% endfor %}"
    )
    assert shown(*source(record, template + TEMPLATE, name)) == [
        "tide['port']<system>Be brief.<eos><user>Why?<eos>"
        '<assistant>«tide{"port": "Hull"}<eos>»<tool>{"at": 6}<eos><assistant>«So.<eos>»'
    ]


def test_null_keys_are_trained_only_where_they_are_meant(source):
    properties = {"port": {"type": "string"}, "zone": None, "day": {"type": ["string", "null"]}}
    record = {
        "messages": [user(), call({"port": "Hull", "zone": None, "day": None}, "tide"), result(), call('{"a": null}')],
        "tools": [{"name": "tide", "parameters": {"properties": properties}}],
    }
    (text,) = shown(*source(record, WITH_TOOLS))
    assert re.findall("«(.*?)<eos>", text) == ['tide{"port": "Hull", "day": null}', 'f{"a": null}']
    assert "zone" not in text


def test_only_chats_with_tools_get_the_tool_template(tmp_path, folder):
    save_tokenizer(saved := folder())
    writers.write(saved / "chat_template.jinja", TEMPLATE)
    writers.write(
        saved / "additional_chat_templates/tool_use.jinja", "{% for t in tools %}{{ t.name }}{% endfor %}" + TEMPLATE
    )
    path = writers.jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}, {"messages": CHAT, "tools": [TOOL]}] * 4)
    assert shown(path, str(saved)) == [PLAIN, "tide" + PLAIN] * 4


def test_a_special_token_that_no_template_prints_gets_its_id(source):
    settings, tokenizer = source([{"messages": [user(), reply("a<turn>b<eos>c")]}] * 4)
    for setting, counts in (None, (1, 2)), ("text", (0, 2)), (["<eos>"], (0, 3)):
        for ids in documents(settings | {"special_tokens": setting}, tokenizer):
            assert (ids.count(259), ids.count(257)) == counts


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_columns_beside_a_prompt_join_it_once(source, name):
    record = {"system": "S", "context": ["C", "D"], "input": "Why?", "prompt": "Why?", "completion": "So."}
    assert shown(*source(record, name=name, chat=False)) == ["S\n\nC\n\nD\n\nWhy?«So.<eos>»"]
    assert shown(*source(record, name=name, chat=True)) == ["<system>S<eos>" + PLAIN.replace("?", "?\n\nC\n\nD")]
    assert shown(*source(record, name=name, chat=True, ignore=["system", "context"])) == [PLAIN]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("side", [reply, lambda text: [reply(text)], str])
def test_a_chat_that_ends_in_a_question_is_the_prompt_of_the_pair_beside_it(source, side, name):
    settings, tokenizer = source({"conversations": CHAT[:1], "chosen": side("So."), "rejected": side("No.")}, name=name)
    if name == "a.parquet" and side is not reply:  # A schema does not show how the chats end.
        settings |= pasted(refusal(settings, tokenizer))
    assert shown(settings, tokenizer) == [PLAIN, PLAIN.replace("So.", "No.")]


def test_messages_that_python_printed_to_csv_are_read(tmp_path, tiny):
    tokenizer = {"path": tiny, "chat_template": TEMPLATE}
    for record, settings in ({"messages": CHAT}, {}), ({"prompt": CHAT[:1], "completion": CHAT[1:]}, {"chat": True}):
        with (path := tmp_path / f"{len(record)}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([record, map(repr, record.values())])
        assert shown({"path": path, **settings}, tokenizer) == [PLAIN]
    assert "`chat: true`" in refusal(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    "record",
    [
        {"id": "a", "messages": CHAT, "source": "b"},
        {"instruction": "Why?", "response": "So.", "conversations": CHAT, "text": "User: Why? Bot: So."},
        {
            "conversation": [one | {"language": "English", "toxic": False, "header": {"a": "b"}} for one in CHAT],
            "turn": 1,
        },
        {
            "conversations": [
                {"from": "human", "value": "Why?", "weight": None},
                {"from": "gpt", "value": "So.", "weight": 1.0},
            ],
            "system_prompt": "Why?",
            "category": "a",
        },
        {"prompt": "Why?", "chosen": CHAT, "rejected": [CHAT[0], reply("No.")], "messages": CHAT, "score_chosen": 8.0},
        {"messages": CHAT, "images": [], "context": "", "system": None, "input": "Why?", "reasoning": "off"},
    ],
)
def test_metadata_and_empty_values_need_no_setting(source, record, name):
    assert shown(*source(record, name=name)) == [PLAIN]


@pytest.mark.parametrize(
    ("record", "setting"),
    [
        ({"text": "a"}, {"ignore": ["images"]}),
        ({"text": "a"}, {"chat": True}),
        ({"messages": CHAT}, {"chat": False}),
        ({"instruction": "Q", "output": "A"}, {"roles": {"Orla": "user"}}),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(source, record, setting):
    with pytest.raises(ConfigError, match=f"sets {next(iter(setting))}"):
        shown(*source(record, **setting))


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_inspect_writes_the_settings_that_the_loader_needs(tmp_path, folder, has_tokenizer):
    save_tokenizer(saved := folder())
    writers.write(saved / "chat_template.jinja", TEMPLATE)
    chat = [user("Why?"), {"role": "Orla", "content": "So."}]
    records = [{"messages": chat, "images": ["a.png"], "label": label} for label in (True, False)]
    path = writers.jsonl(tmp_path / "a.jsonl", records)
    (settings,) = command.data("inspect", path, *["--tokenizer", saved] * has_tokenizer)["config"]["sources"]
    assert {
        "where": "label is not false",
        "ignore": ["images"],
        "roles": {"Orla": "assistant"},
    }.items() <= settings.items()
    assert shown(settings, str(saved)) == [PLAIN]


def test_inspect_never_guesses_rejected_answers_as_the_chat(tmp_path):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"best": CHAT, "rejected_chat": [CHAT[0], reply("No." * 9)]}])
    assert command.data("inspect", path)["config"]["sources"][0]["messages"] == "best"


def test_check_reports_a_later_doubt(source, tmp_path):
    settings, tokenizer = source([{"messages": CHAT}] * 1500 + [{"messages": CHAT, "images": ["a.png"]}])
    config = {"sources": [{"path": str(settings["path"])}], "tokenizer": tokenizer, "packing": {"seq_len": 64}}
    path = writers.write(tmp_path / "c.yaml", json.dumps(config | {"batch": {"global_size": 1}}))
    (fault,) = command.data("check", path, status=1)["faults"]
    assert (fault["record"], pasted(fault["message"])) == (1500, {"ignore": ["images"]})
