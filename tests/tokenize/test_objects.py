"""A tokenizer of transformers or `tokenizers` is taken as it is, with whatever was done to it."""

import itertools
import json
import pickle

import pytest
import tokenizers
from transformers import AutoTokenizer, ByT5Tokenizer

import raypipe
from raypipe import ConfigError, StateError
from tests import writers
from tests.support import BERT, GPT2, ROBERTA, SMOL, documents, pipeline, plain, real_texts, refusal, run

pytestmark = pytest.mark.model

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{{ stop_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CHATS = [
    [{"role": "user", "content": f"What Is {n} + 1234?"}, {"role": "assistant", "content": f"<|plan|>Add. {n} <calc>"}]
    for n in range(24)
]


def edited():
    """It has new tokens of each kind, another EOS and template, and a normalizer that its class would not build."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL, extra_special_tokens={"stop_token": "<|stop|>"})
    tokenizer.add_tokens(["<calc>"])
    specials = ["<|plan|>", "<|user|>", "<|assistant|>"]
    tokenizer.add_special_tokens({"eos_token": "<|end|>", "pad_token": "<|pad|>", "extra_special_tokens": specials})
    tokenizer.chat_template = TEMPLATE
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    return tokenizer


@pytest.fixture
def chats(tmp_path):
    return writers.jsonl(tmp_path / "chats.jsonl", [{"messages": chat} for chat in CHATS])


@pytest.fixture
def text_file(tmp_path):
    return writers.parquet(tmp_path / "text.parquet", text=[*real_texts(10), "Add 1234 With <calc>"])


def test_chats_and_texts_get_the_objects_own_ids(chats, text_file):
    tokenizer = edited()
    expected = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in CHATS]
    assert documents(chats, tokenizer) == expected
    labels = [token for token in documents(chats, tokenizer, "labels")[0] if token != -100]
    assert tokenizer.decode(labels).startswith("<|plan|>add. 0 <calc><|end|>")
    texts = [*real_texts(10), "Add 1234 With <calc>"]
    assert documents(text_file, tokenizer) == [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts).input_ids]
    loaded = raypipe.load_tokenizer(tokenizer)
    assert (len(loaded), loaded.pad_id) == (len(tokenizer), tokenizer.pad_token_id)


def test_it_is_taken_as_it_was_when_the_pipeline_was_made(chats):
    tokenizer = edited()
    source = pipeline(chats, tokenizer, seq_len=64)
    expected = list(map(plain, run(source)))
    tokenizer.chat_template = "Changed. " + TEMPLATE
    for copy in pickle.loads(pickle.dumps(source)), raypipe.Pipeline(**dict(source.config)):
        assert list(map(plain, run(copy))) == expected
    assert pipeline(chats, tokenizer).config.tokenizer.model_dump_json() != source.config.tokenizer.model_dump_json()


def test_a_resume_takes_an_equal_object_and_refuses_an_edited_one(chats, tmp_path):
    def made(tokenizer):
        return pipeline(chats, tokenizer, seq_len=64, global_size=2)

    def with_template():
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
        tokenizer.add_special_tokens({"extra_special_tokens": ["<|plan|>", "<|user|>", "<|assistant|>"]})
        tokenizer.chat_template = TEMPLATE
        return tokenizer

    with (source := made(first := with_template())).loader(engine="local") as loader:
        list(itertools.islice(loader, 2))
        state, rest = loader.state_dict(), list(map(plain, loader))
    assert rest
    first(["Truncation", "and padding stay set in the backend."], truncation=True, max_length=3, padding=True)
    first.save_pretrained(tmp_path / "theirs")
    source.tokenizer.save(tmp_path / "ours")
    for equal in first, *(AutoTokenizer.from_pretrained(tmp_path / name) for name in ("theirs", "ours")):
        assert list(map(plain, run(made(equal), state=state))) == rest
    first.chat_template = "Changed. " + TEMPLATE
    with pytest.raises(StateError, match="chat template"):
        run(made(first), state=state)
    (other := with_template()).add_tokens(["<calc>"])
    with pytest.raises(StateError, match="^The tokenizer is not the one"):
        run(made(other), state=state)


def test_a_bare_tokenizer_takes_the_other_settings_beside_it(text_file, chats):
    bare = tokenizers.Tokenizer.from_str(AutoTokenizer.from_pretrained(GPT2).backend_tokenizer.to_str())
    bare.add_tokens(["<calc>"])
    bare.enable_truncation(2)
    assert "Set tokenizer.eos_token" in refusal(text_file, bare)
    settings = {"path": bare, "eos_token": "<|endoftext|>"}
    assert documents(text_file, settings)[-1] == [4550, 1105, 2682, 2080, 220, 50257, 50256]
    first, *_ = documents(chats, settings | {"chat_template": TEMPLATE})
    assert (
        bare.decode(first, False)
        == "<|user|>What Is 0 + 1234?<|endoftext|><|assistant|><|plan|>Add. 0 <calc><|endoftext|>"
    )


@pytest.mark.parametrize("name", [GPT2, BERT, ROBERTA])
def test_an_unedited_object_gives_the_batches_of_its_name(text_file, name):
    by_name, by_object = (pipeline(text_file, one, seq_len=64) for one in (name, AutoTokenizer.from_pretrained(name)))
    assert list(map(plain, run(by_object))) == list(map(plain, run(by_name)))


@pytest.mark.parametrize("name", [BERT, ROBERTA])
def test_a_pair_of_texts_has_token_types_if_the_object_gives_them(tmp_path, name):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"text": "It rains.", "other": "It is wet.", "label": 1}])
    tokenizer = AutoTokenizer.from_pretrained(name)
    (batch,) = run(pipeline({"path": path, "text_pair": "other"}, tokenizer, objective="classification", seq_len=16))
    expected = tokenizer(["It rains."], ["It is wet."])
    assert {key: batch[key].tolist() for key in batch.keys() - {"labels", "use_cache"}} == dict(expected)


def test_the_family_of_the_model_that_it_came_from_is_still_checked(text_file, tmp_path):
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    writers.write(tmp_path / "model/config.json", json.dumps({"model_type": "bloom"}))
    assert "a model of type bloom" in refusal(text_file, tokenizer)


def test_objects_that_cannot_be_taken_are_refused_with_the_remedy():
    custom = tokenizers.Tokenizer(tokenizers.models.BPE())
    for setting in {"revision": "main"}, {"type": "bpe"}:
        with pytest.raises(ConfigError, match="does not apply to a tokenizer object"):
            pipeline("a.txt", {"path": custom} | setting)
    custom.pre_tokenizer = tokenizers.pre_tokenizers.PreTokenizer.custom(object())
    for tokenizer, message in (custom, "written in Python"), (ByT5Tokenizer(), "does not run on the `tokenizers`"):
        with pytest.raises(ConfigError, match=message):
            pipeline("a.txt", tokenizer)
