import pickle

import pytest
import tokenizers

from raypipe import ConfigError, DataError, Pipeline, StateError, load_tokenizer
from tests import writers
from tests.support import pipeline, run
from tests.tokenize.tiny import TEMPLATE, encode, reply, save_tokenizer, user

BOS, EOS = 256, 257
WITH_MOOD = "{{ mood }}" + TEMPLATE


@pytest.mark.parametrize("adds_bos", [False, True])
def test_parsed_special_tokens_are_not_doubled(tmp_path, adds_bos):
    tokenizer = {"path": save_tokenizer(tmp_path, adds_bos), "add_bos": True}
    texts = [{"text": text} for text in ("<bos>a<eos>\n", "a<eos>", "a")]
    found = encode(texts, tokenizer, special_tokens="parse")
    assert found.texts == ["«<bos>a<eos>\n»", "«<bos>a<eos>»", "«<bos>a<eos>»"]
    assert (found.ids.count(BOS), found.ids.count(EOS)) == (3, 3)
    pairs = [{"prompt": "<bos>q<eos>", "completion": "a<eos>\n"}, {"prompt": "q", "completion": "a"}]
    found = encode(pairs, tokenizer, special_tokens="parse")
    assert found.texts == ["<bos>q<eos>«a<eos>\n»", "<bos>q«a<eos>»"]


@pytest.mark.model
def test_special_tokens_in_a_message_may_be_parsed(chat):
    assert [chat([user("<eos>"), reply()], special_tokens=way).ids.count(EOS) for way in ("text", "parse")] == [2, 3]


def test_train_on_all_includes_the_prompt(tiny):
    assert encode([{"prompt": "Q", "completion": "A"}], tiny, train_on="all").texts == ["«QA<eos>»"]


@pytest.mark.model
def test_a_records_variables_override_the_tokenizers(chat):
    record, variables = {"messages": [user(), reply()]}, {"mood": "calm"}
    assert chat(record, WITH_MOOD, variables=variables).texts[0].startswith("calm<user>")
    own = record | {"chat_template_kwargs": {"mood": "glad"}}
    assert chat(own, WITH_MOOD, variables=variables).texts[0].startswith("glad<user>")
    with pytest.raises(DataError, match="set messages"):
        chat(record | {"chat_template_kwargs": {"messages": []}})


@pytest.mark.model
def test_a_template_file_is_beside_the_config_and_travels_with_the_tokenizer(tmp_path, tiny):
    file = writers.write(tmp_path / "chat.jinja", TEMPLATE.encode())
    settings = f"sources: a.jsonl\ntokenizer: {{path: {tiny}, chat_template_file: chat.jinja}}\n"
    (tmp_path / "c.yaml").write_text(settings + "packing: {seq_len: 8}\nbatch: {global_size: 1}")
    tokenizer = Pipeline.from_yaml(tmp_path / "c.yaml").config.tokenizer
    sent = pickle.dumps(load_tokenizer(tokenizer))
    (tmp_path / file).unlink()
    assert pickle.loads(sent).chat_template == TEMPLATE
    with pytest.raises(ConfigError, match="chat.jinja cannot be read"):
        load_tokenizer(tokenizer)


@pytest.mark.parametrize(
    ("record", "tokenizer", "source", "message"),
    [
        ({"text": "a"}, {}, {"train_on": "last"}, "sets train_on"),
        ({"input_ids": [1]}, {}, {"special_tokens": "parse"}, "holds token ids"),
        ({"text": "a"}, {"type": "byte"}, {"special_tokens": "parse"}, "type huggingface"),
        ({"instruction": "Q", "output": "A"}, {"chat_template_kwargs": {"a": 1}}, {}, "no chat template"),
        ({"messages": [user(), reply()]}, {"chat_template_kwargs": {"messages": 1}}, {}, "sets messages"),
        ({"messages": [user(), reply()]}, {"chat_template": "a", "chat_template_file": "b"}, {}, "both set"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(tiny, record, tokenizer, source, message):
    with pytest.raises(ConfigError, match=message):
        encode([record], {"path": tiny} | tokenizer, **source)


@pytest.mark.model
@pytest.mark.parametrize(
    ("source", "tokenizer"),
    [({"train_on": "last"}, {}), ({}, {"chat_template_kwargs": {"mood": "calm"}})],
)
def test_a_state_refuses_a_setting_that_changes_the_stream(tmp_path, tiny, source, tokenizer):
    plain = {"path": writers.jsonl(tmp_path / "a.jsonl", [{"messages": [user(), reply()]}])}
    usual = {"path": tiny, "chat_template": WITH_MOOD}
    with pipeline(plain, usual, seq_len=32).loader(engine="local") as loader:
        state = loader.state_dict()
    assert run(pipeline(plain | {"special_tokens": "text"}, usual, seq_len=32), state=state)
    with pytest.raises(StateError, match=next(iter(source | tokenizer))):
        run(pipeline(plain | source, usual | tokenizer, seq_len=32), state=state)


@pytest.mark.model
def test_a_unigram_model_does_not_find_special_tokens_in_text(tmp_path):
    pieces = [("<unk>", 0.0), ("</s>", 0.0), ("</", -2.0), *((letter, -3.0) for letter in "▁</s>a")]
    theirs = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    theirs.add_special_tokens(["<unk>", "</s>"])
    theirs.save(str(tmp_path / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    tokenizer = {"path": tmp_path, "eos_token": "</s>", "chat_template": template}
    spelt = [theirs.token_to_id(piece) for piece in ("▁", "a", "</", "s", ">", "a", "</s>")]
    for record in {"text": "a</s>a"}, {"messages": [reply("a</s>a")]}:
        assert encode([record], tokenizer).ids == spelt
    assert encode([{"text": "a s"}], tokenizer).ids == [*theirs.encode("a s").ids, 1]
