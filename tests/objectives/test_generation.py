import pytest
import torch

import raypipe
from tests import writers
from tests.objectives.cases import BYTES, lines_of, tiny
from tests.support import GPT2, SMOL, pipeline, real_texts, run
from tests.tokenize.tiny import TEMPLATE, call, reply, result, save_tokenizer, user


def prompts(source, tokenizer, **settings):
    settings = {"sampler": "sequential", "seq_len": 2048, "global_size": 1000} | settings
    return pipeline(source, tokenizer, objective="generation", **settings)


@pytest.fixture
def chatting(tmp_path):
    return {"path": save_tokenizer(tmp_path), "chat_template": TEMPLATE}


def shown(source):
    (batch,) = run(source)
    return list(zip(map(source.tokenizer.decode_plain, lines_of(batch)), batch.references, strict=True))


@pytest.mark.model
@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_prompts_are_those_of_apply_chat_template(tmp_path, form):
    from transformers import AutoTokenizer

    texts, reference = iter(real_texts(300)), AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    chats = [[turn(next(texts)) for turn in (user, reply, user, reply)[: 1 + number % 4]] for number in range(40)]
    chats.append([{"role": "system", "content": "Be brief."}, user(), reply()])
    path = writers.table(tmp_path / f"a.{form}", [{"messages": chat, "id": n} for n, chat in enumerate(chats)])
    (batch,) = run(prompts({"path": path, "keep": "id"}, SMOL, sampler="shuffle", seq_len=2**14))
    own = [chats[number] for number in batch.columns["id"].tolist()]
    replies = [chat[-1]["content"] if chat[-1]["role"] == "assistant" else None for chat in own]
    asked = [chat if answer is None else chat[:-1] for chat, answer in zip(own, replies)]
    wanted = reference.apply_chat_template(asked, add_generation_prompt=True, padding=True)
    assert {key: value.tolist() for key, value in batch.items()} == dict(wanted)
    assert batch.references == replies


@pytest.mark.model
def test_a_model_generates_from_a_batch_as_from_each_prompt_alone(tmp_path):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"prompt": text} for text in ("One", "One, two, three and", "It is")])
    model = tiny("llama", "ForCausalLM", 50257)
    (batch,) = run(prompts(path, GPT2), model=model)
    assert lines_of(batch)[0] == [3198]
    alone = [model.generate(torch.tensor([line]), max_new_tokens=3)[0, -3:].tolist() for line in lines_of(batch)]
    assert model.generate(**batch, max_new_tokens=3)[:, -3:].tolist() == alone


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("record", "settings", "wanted"),
    [
        ({"prompt": "Q", "answer": "4", "label": 0}, {"chat": False}, ("Q", None)),
        ({"prompt": "Q", "completion": "A"}, {"chat": False}, ("Q", "A")),
        ({"prompt": "Q", "completion": None}, {"chat": True}, ("<user>Q<eos><assistant>", None)),
        (
            {"question": "Q", "reasoning": "So it is."},
            {"prompt": "question", "chat": True},
            ("<user>Q<eos><assistant>", None),
        ),
        (
            {"prompt": "Q", "system": "S", "a": "A"},
            {"completion": "a", "chat": True},
            ("<system>S<eos><user>Q<eos><assistant>", "A"),
        ),
        ({"prompt": "Q", "context": "C"}, {"chat": True}, ("<user>Q\n\nC<eos><assistant>", None)),
        ({"prompt": [user()], "chosen": [reply()], "rejected": [reply("B")]}, {}, ("<user>Q<eos><assistant>", None)),
        ({"prompt": [user()], "completion": [reply()]}, {}, ("<user>Q<eos><assistant>", "A")),
        ({"instruction": "I", "input": "X", "output": "O"}, {}, ("<user>I\n\nX<eos><assistant>", "O")),
        ({"prompt": [user()], "completion": []}, {}, ("<user>Q<eos><assistant>", None)),
        ({"instruction": "I"}, {"chat": False}, ("I\n\n", None)),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            {},
            ("<user>Q<eos><assistant>", "A"),
        ),
    ],
)
def test_each_form_of_record_gives_its_prompt_and_its_reference(tmp_path, chatting, form, record, settings, wanted):
    path = writers.table(tmp_path / f"a.{form}", [record] * 5)
    assert shown(prompts({"path": path} | settings, chatting)) == [wanted] * 5


def test_a_call_of_a_tool_is_a_reference_as_a_whole(tmp_path, chatting):
    chats = [[user(), call({"x": 1})], [user(), call({"x": 1}), result()], [reply()]]
    found = shown(prompts(writers.jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats]), chatting))
    assert found == [
        ("<user>Q<eos><assistant>", call({"x": 1})),
        ('<user>Q<eos><assistant>f{"x": 1}<eos><tool>R<eos><assistant>', None),
    ]


def test_what_would_vanish_from_a_prompt_is_refused_and_so_is_an_unstated_chat(tmp_path, chatting):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"messages": [{"role": "system", "content": "S"}, user()]}] * 5)
    forgetful = chatting | {"chat_template": TEMPLATE.replace("in messages", "in messages if m.role != 'system'")}
    with pytest.raises(raypipe.ConfigError, match=r"ignore: \[system\]"):
        run(prompts(path, forgetful))
    with pytest.raises(raypipe.ConfigError, match="`chat: true`"):
        run(prompts(writers.jsonl(tmp_path / "b.jsonl", [{"prompt": "Q"}]), chatting))
    with pytest.raises(raypipe.DataError, match="`prompt: question`"):
        run(prompts(writers.jsonl(tmp_path / "c.jsonl", [{"question": "Q"}]), chatting))


def test_a_truncated_prompt_keeps_its_end_and_its_bos(tmp_path):
    path, tokenizer = writers.jsonl(tmp_path / "a.jsonl", [{"prompt": "abcdef"}]), BYTES | {"add_bos": True}
    (batch,) = run(source := prompts(path, tokenizer, seq_len=4, overlong="truncate"))
    assert lines_of(batch) == [[source.tokenizer.bos_id, *b"def"]]
    with pytest.raises(raypipe.DataError, match="set overlong to truncate or drop"):
        run(prompts(path, tokenizer, seq_len=4))


def test_the_holdout_of_a_training_pipeline_gives_prompts(tmp_path, chatting):
    records = [{"messages": [user(f"Q{number}"), reply(f"A{number}")]} for number in range(40)]
    held = pipeline(
        {"path": writers.jsonl(tmp_path / "a.jsonl", records), "holdout": 5}, chatting, seq_len=64
    ).validation()
    numbers = sorted(one.record for batch in run(held) for one in batch.segments())
    asked = raypipe.Pipeline(**dict(held.config) | {"objective": "generation"})
    assert [text for batch in run(asked) for text in batch.references] == [f"A{number}" for number in numbers]
