"""The ids that are trained are those that the model gets at inference."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from raypipe import ConfigError, StateError, load_tokenizer
from tests import writers
from tests.support import SMOL, documents, pipeline, python, run

NAMES = {"bos_token": "<s>", "eos_token": "</s>"}
TEMPLATE = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|end|>{% endfor %}"
SPECIALS = ["<s>", "</s>", "<|user|>", "<|end|>", "<|plan|>"]
BOS, EOS, USER, END, PLAN = range(5)
MARKING = normalizers.Replace(" ", "▁")
LAYOUTS = {
    "prepending": (normalizers.Sequence([normalizers.Prepend("▁"), MARKING]), None),
    "first": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "always": (None, pre_tokenizers.Metaspace()),
    "words": (None, pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])),
    "spaced bytes": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "bytes": (None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
}


def save(folder, layout="bytes", change=None, **config):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = LAYOUTS[layout]
    tokenizer.decoder = decoders.ByteLevel() if "bytes" in layout else decoders.Metaspace(prepend_scheme="never")
    alphabet = pre_tokenizers.ByteLevel.alphabet() if "bytes" in layout else list("ab:\n▁")
    trainer = trainers.BpeTrainer(special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["ab ab ba a b"], trainer)
    spec = json.loads(tokenizer.to_str())
    if change:
        change(spec)
    writers.write(folder / "tokenizer.json", json.dumps(spec))
    writers.write(folder / "tokenizer_config.json", json.dumps(NAMES | config))
    return folder


def data(folder, **record):
    return writers.write(folder / "data.jsonl", json.dumps(record))


@pytest.fixture(scope="module", params=LAYOUTS)
def spaced(request, folder):
    return request.param, save(folder(), request.param)


@given(pairs=st.lists(st.tuples(st.text("ab: \n", max_size=6), st.text("ab: \n", min_size=1, max_size=6)), min_size=1))
def test_the_ids_decode_to_the_prompt_and_then_the_completion(folder, spaced, pairs):
    (layout, path), tokenizer = spaced, load_tokenizer(spaced[1])
    pairs = [("a", "b"), *(pair for pair in pairs if layout != "words" or pair[1].strip())]
    file = writers.jsonl(folder() / "a.jsonl", [{"prompt": one, "completion": other} for one, other in pairs])
    found = (
        documents(file, {"path": path, "add_eos": False}, key, labels="same_position")
        for key in ("input_ids", "labels")
    )
    for (prompt, completion), ids, labels in zip(pairs, *found, strict=True):
        asked = tokenizer.encode(prompt)
        assert tokenizer.decode_plain(ids) == tokenizer.decode_plain(tokenizer.encode(prompt + completion))
        assert ids[: len(asked)] == asked
        assert labels == [-100] * len(asked) + ids[len(asked) :]


def test_neither_side_of_a_pair_gains_a_space(tmp_path):
    folder = save(tmp_path / "t", "prepending")
    found = documents(data(tmp_path, prompt="a:\n", chosen="ab", rejected="ba"), folder)
    assert list(map(load_tokenizer(folder).decode, found)) == [" a:\nab", " a:\nba"]


@pytest.mark.parametrize(
    ("setting", "in_text", "in_examples"),
    [(None, [], [PLAN]), ("text", [], []), ("parse", *[[EOS, USER, END, PLAN]] * 2), (["<|end|>"], [END], [END])],
)
def test_which_special_tokens_get_their_ids(tmp_path, setting, in_text, in_examples):
    text = "a</s>a<|user|>a<|end|>a<|plan|>a"
    tokenizer = {"path": save(tmp_path / "t", chat_template=TEMPLATE), "add_eos": False}

    def specials(**record):
        source = {
            "path": data(tmp_path, **record),
            "special_tokens": setting,
            "chat": None if "text" in record else False,
        }
        return [token for token in documents(source, tokenizer)[0] if token <= PLAN]

    assert specials(text=text) == in_text
    assert specials(prompt=text, completion=text) == in_examples * 2
    assert specials(prompt="a", chosen=text, rejected="b") == in_examples


def test_a_listed_special_token_must_exist_and_a_listed_eos_is_not_doubled(tmp_path):
    path, folder = data(tmp_path, text="a</s>"), save(tmp_path / "t")
    assert documents({"path": path, "special_tokens": ["</s>"]}, folder) == documents(
        data(tmp_path / "b", text="a"), folder
    )
    with pytest.raises(ConfigError, match="special_tokens lists '<eos>', which is no special token"):
        documents({"path": path, "special_tokens": ["<eos>"]}, folder)


def with_listed_tokens(folder, where, **config):
    size = len(load_tokenizer(save(folder)))
    if where == "added_tokens.json":
        writers.write(folder / where, json.dumps({"<stop>": size + 1, "<note>": size}))
    else:
        listed = {size + 1: {"content": "<stop>", "special": True}, size: {"content": "<note>", "special": False}}
        config["added_tokens_decoder"] = listed
    return save(folder, eos_token="<stop>", **config), size


@pytest.mark.parametrize("where", ["tokenizer_config.json", "added_tokens.json"])
def test_tokens_that_only_another_file_lists_get_their_ids_and_are_saved(tmp_path, where):
    folder, size = with_listed_tokens(tmp_path / "t", where)
    load_tokenizer(folder).save(tmp_path / "saved")
    for path in folder, tmp_path / "saved":
        (ids,) = documents(data(tmp_path, text="a<note>a<stop>a"), path)
        assert [token for token in ids if token >= size] == [size, size + 1] == [ids[1], ids[-1]]
    assert load_tokenizer(tmp_path / "saved").fingerprint == load_tokenizer(folder).fingerprint


@pytest.mark.parametrize("where", ["tokenizer_config.json", "added_tokens.json"])
def test_listed_tokens_change_only_the_second_part_of_a_fingerprint(tmp_path, where):
    listed = load_tokenizer(with_listed_tokens(tmp_path / "a", where)[0])
    bare = load_tokenizer(save(tmp_path / "b", eos_token="<stop>"))
    first, second = zip(listed.fingerprint.split("."), bare.fingerprint.split("."))
    assert (len(set(first)), len(set(second))) == (1, 2)
    assert listed.chat_identity == bare.chat_identity


@pytest.mark.parametrize(
    ("config", "add_bos", "is_added"),
    [
        ({}, None, False),
        ({"add_bos_token": True}, None, True),
        ({"add_bos_token": True}, False, False),
        ({"chat_template": "{{ bos_token }}" + TEMPLATE}, None, True),
        ({"chat_template": TEMPLATE}, None, False),
        ({"add_bos_token": True, "bos_token": None}, None, False),
    ],
)
def test_bos_is_added_where_the_models_files_show_that_it_is_needed(tmp_path, config, add_bos, is_added):
    tokenizer = {"path": save(tmp_path / "t", **config), "add_bos": add_bos}
    completion = {"path": data(tmp_path / "c", prompt="a", completion="b"), "chat": False}
    for source in data(tmp_path, text="a"), completion:
        (ids,) = documents(source, tokenizer)
        assert (ids[0] == BOS, ids.count(BOS)) == (is_added, is_added)


STRIP = {"type": "Strip", "strip_left": True, "strip_right": True}
CHANGES = {
    "normalizer": lambda spec: spec.update(normalizer=STRIP),
    "replacement": lambda spec: spec.update(normalizer={"type": "Replace", "pattern": {"String": "zz"}, "content": ""}),
    "pre-tokenizer": lambda spec: spec["pre_tokenizer"].update(use_regex=False),
    "model option": lambda spec: spec["model"].update(ignore_merges=True),
    "flag": lambda spec: spec["added_tokens"][PLAN].update(lstrip=True),
    "not special": lambda spec: spec["added_tokens"][PLAN].update(special=False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_state_is_refused_under_a_tokenizer_that_may_give_other_ids(tmp_path, change):
    path = data(tmp_path, text="a b")
    with pipeline(path, save(tmp_path / "a")).loader(engine="local") as loader:
        state = loader.state_dict()
    with pytest.raises(StateError, match="tokenizer"):
        run(pipeline(path, save(tmp_path / "b", change=CHANGES[change])), state=state)


def test_exact_steps_are_not_shared_between_tokenizers_that_differ_in_a_normalizer(tmp_path):
    path = writers.parquet(tmp_path / "a.parquet", text=[" " * 28 + "a"] * 40)
    found = []
    for name, change in ("a", None), ("b", CHANGES["normalizer"]):
        source = pipeline(path, save(tmp_path / name, change=change))
        with source.loader(engine="local") as loader:
            found.append(source.num_steps(exact=True))
            assert found[-1] == sum(batch.ends_step for batch in loader)
    assert found[0] > 5 * found[1]


def test_a_fingerprint_does_not_depend_on_how_the_file_is_written(tmp_path):
    def as_an_older_file(spec):
        spec["model"] = {key: spec["model"][key] for key in ("vocab", "merges")} | {"continuing_subword_prefix": ""}
        spec["model"]["merges"] = list(map(" ".join, spec["model"]["merges"]))
        older = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True, "str_rep": "▁"}
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [older]}

    new, old = (save(tmp_path / name, "always", change) for name, change in [("a", None), ("b", as_an_older_file)])
    assert load_tokenizer(new).fingerprint == load_tokenizer(old).fingerprint


def test_the_tool_template_is_found_where_transformers_finds_it_and_is_saved(tmp_path):
    listed = [{"name": "default", "template": "{{ 1 }}"}, {"name": "tool_use", "template": "{{ 2 }}"}]
    folder = save(tmp_path / "t", chat_template=listed)

    def templates(**settings):
        (tokenizer := load_tokenizer({"path": folder, **settings})).save(tmp_path / "saved")
        assert load_tokenizer(tmp_path / "saved").fingerprint == tokenizer.fingerprint
        return tokenizer.chat_template, tokenizer.tool_template

    assert templates() == ("{{ 1 }}", "{{ 2 }}")
    writers.write(folder / "chat_template.jinja", "{{ 3 }}")
    assert templates() == ("{{ 3 }}", None)
    writers.write(folder / "additional_chat_templates/tool_use.jinja", "{{ 4 }}")
    assert templates() == ("{{ 3 }}", "{{ 4 }}")
    assert templates(chat_template="{{ 5 }}") == ("{{ 5 }}", None)


def test_a_name_in_place_of_a_template_and_a_revision_of_a_folder_are_refused(tmp_path):
    for settings, message in [
        ({"chat_template": "chatml"}, "'chatml', which is not a Jinja template"),
        ({"chat_template_file": writers.write(tmp_path / "name", "chatml")}, "holds no Jinja template"),
        ({"revision": "v1"}, "revision applies to a hub name"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load_tokenizer({"path": save(tmp_path / "t"), **settings})


@pytest.mark.model
def test_completions_follow_transformers_and_text_follows_the_file_also_after_saving(tmp_path):
    from transformers import AutoTokenizer

    text, theirs, ours = "So:  12\n\n345", AutoTokenizer.from_pretrained(SMOL), load_tokenizer(SMOL)
    assert theirs.encode(text) != ours.encode(text)
    ours.save(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").encode(text) == theirs.encode(text)
    completions = {"path": data(tmp_path / "c", prompt=text, completion=text), "chat": False}
    for path in SMOL, tmp_path / "saved":
        assert documents(completions, path) == [theirs.encode(text) * 2 + [theirs.eos_token_id]]
        assert documents(data(tmp_path, text=text), path) == [ours.encode(text, add_eos=True)]
        assert load_tokenizer(path).examples_fingerprint == ours.examples_fingerprint


@pytest.mark.model
@pytest.mark.parametrize("where", ["tokenizer_config.json", "added_tokens.json"])
def test_listed_and_added_tokens_get_the_ids_that_transformers_gives_them(tmp_path, where):
    from transformers import AutoTokenizer

    folder, _ = with_listed_tokens(tmp_path / "t", where, tokenizer_class="PreTrainedTokenizerFast")
    writers.write(folder / "config.json", json.dumps({"model_type": "llama", "eos_token_id": [EOS, END]}))
    theirs = AutoTokenizer.from_pretrained(folder)
    load_tokenizer(folder).save(tmp_path / "saved")
    path = data(tmp_path, prompt="a<note>", completion="<|plan|>b")
    assert documents(path, folder) == documents(path, tmp_path / "saved") == [theirs.encode("a<note><|plan|>b<stop>")]
    assert load_tokenizer(tmp_path / "saved").examples_fingerprint == load_tokenizer(folder).examples_fingerprint
    theirs.add_special_tokens({"extra_special_tokens": [AddedToken("<|act|>")]})
    theirs.save_pretrained(tmp_path / "tuned")
    path = data(tmp_path, prompt="a", completion="b<|act|>")
    assert documents(path, tmp_path / "tuned") == [theirs.encode("a") + theirs.encode("b<|act|><stop>")]


@pytest.mark.slow
def test_plain_text_does_not_import_transformers(tmp_path):
    folder = save(tmp_path / "t", tokenizer_class="LlamaTokenizer", chat_template=TEMPLATE)
    script = f"""
import sys
from tests.support import documents
assert documents({str(data(tmp_path, text="a"))!r}, {str(folder)!r})
print("transformers" in sys.modules)
"""
    assert python("-c", script).strip() == "False"
