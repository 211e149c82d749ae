import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st

from raypipe import ConfigError, DataError, load_tokenizer
from raypipe.engine.ray_data.dataset import ONE_THREAD
from raypipe.tokenize import base, encoder
from raypipe.tokenize.specs import split_bytes_by
from tests import writers
from tests.support import BERT, GPT2, MINILM, ROBERTA, SMOL, documents, left_out, pipeline, python, real_texts

pytestmark = pytest.mark.model

PIECES = [
    *" \t\n\r'_.0123456789aZéß\x00\x04\x85\xa0\u0301\u2028²Ⅳ中🙂",
    "'s",
    "'LL",
    "  ",
    "\n\n",
    " the",
    "<|endoftext|>",
    "<s>",
]
AWKWARD = st.lists(
    st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8"), max_size=30).map("".join), max_size=20
)


def reference(name):
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer


@pytest.fixture(scope="module", params=[GPT2, SMOL, ROBERTA, BERT, MINILM, "google-t5/t5-small"])
def pair(request):
    (ours := load_tokenizer(request.param)).encode("So much text calls for a backend. " * 10_000)
    return ours, reference(request.param), request.param


@given(texts=AWKWARD)
def test_ids_equal_the_reference_on_awkward_text(pair, texts):
    ours, theirs, _ = pair
    assert [ours.encode(text) for text in texts] == [theirs.encode(text).ids for text in texts]


def test_ids_equal_the_reference_on_real_text_and_a_fast_engine_serves(pair):
    ours, theirs, name = pair
    texts = ["x " * 3000, *real_texts(100), "", "a\x04b", "a \u180eb", "a  \U00011de0"]
    found = ours.frame(ours.encode_plain(base.to_strings(texts)), False, False)
    expected = [encoding.ids for encoding in theirs.encode_batch(texts)]
    assert (found.tokens.tolist(), found.lengths.tolist()) == (writers.flat(expected), list(map(len, expected)))
    assert bool(ours.encoder.backends.fastokens()) == (name in (GPT2, SMOL, ROBERTA))
    assert ours.encoder.backends.words()


def test_texts_keep_their_ids_across_batches(pair):
    """The first text is longer than a batch, and the others fill another."""
    ours, theirs, _ = pair
    word, texts = " international", real_texts(100)
    words, copies = 2**20 // len(word) + 1, 2**20 // len("".join(texts)) + 2
    found = ours.encode_plain(base.to_strings([word * words, *texts * copies]))
    first, *others = (encoding.ids for encoding in theirs.encode_batch([word, *texts], add_special_tokens=False))
    assert found.lengths.tolist() == [len(first) * words, *list(map(len, others)) * copies]
    assert np.array_equal(found.tokens, np.append(np.tile(first, words), np.tile(writers.flat(others), copies)))


@given(data=st.data(), texts=AWKWARD)
def test_decoding_gives_the_references_text(pair, data, texts):
    ours, theirs, _ = pair
    anything = st.lists(st.integers(0, 300) | st.integers(0, len(ours) + 9), max_size=9)
    for ids in data.draw(anything), *(theirs.encode(text).ids for text in texts):
        assert ours.decode_plain(ids) == theirs.decode(ids, skip_special_tokens=False)


def test_an_engine_that_gets_a_probe_wrong_is_not_used(monkeypatch, gpt2):
    wrong = {"pre_tokenizer": split_bytes_by(r"\S+|\s"), "post_processor": None}
    monkeypatch.setattr(encoder, "for_fastokens", lambda spec: json.dumps(spec | wrong))
    monkeypatch.setattr(encoder, "find_recipe", lambda *_: None)
    fresh = encoder.Encoder(gpt2.encoder.json, GPT2)
    # The reference would get a shorter text in any case.
    assert np.array_equal(fresh.encode(["Hello" + " international" * 30_000])[0], [15496, *[3230] * 30_000])
    assert fresh.backends.fastokens() is None


def test_special_ids_come_from_the_models_files(pair):
    ours, _, name = pair
    expected = {GPT2: (50256, 50256, None, 50257), SMOL: (1, 2, 2, 49152), ROBERTA: (0, 2, 1, 50265)}
    expected |= {BERT: (101, 102, 0, 30522), MINILM: (101, 102, 0, 30522), "google-t5/t5-small": (None, 1, 0, 32100)}
    assert (ours.bos_id, ours.eos_id, ours.pad_id, len(ours)) == expected[name]


def test_saving_and_pickling_keep_a_tokenizer(pair, tmp_path):
    ours = pair[0]
    ours.save(tmp_path / "saved")
    for again in load_tokenizer(tmp_path / "saved"), pickle.loads(pickle.dumps(ours)):
        assert again.encode("Café 12", add_eos=True) == ours.encode("Café 12", add_eos=True)
        assert (again.fingerprint, again.pad_id, again.is_bert) == (ours.fingerprint, ours.pad_id, ours.is_bert)


def test_a_hub_name_a_folder_and_a_file_are_one_tokenizer(gpt2):
    file = Path(hf_hub_download(GPT2, "tokenizer.json"))
    assert load_tokenizer(file).fingerprint == load_tokenizer({"path": file.parent}).fingerprint == gpt2.fingerprint


def test_special_token_text_stays_text_and_one_segment(tmp_path, gpt2):
    text = "before <|endoftext|> after"
    (ids,) = documents(writers.parquet(tmp_path / "a.parquet", text=[text]), GPT2)
    assert ids.index(50256) == len(ids) - 1
    assert gpt2.decode(ids) == text


@pytest.fixture(scope="module")
def llama_style(tmp_path_factory):
    """SmolLM2 with a template that adds BOS, and with truncation and padding saved in its file."""
    path = tmp_path_factory.mktemp("llama")
    tokenizer = reference(SMOL)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 1)])
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=50)
    tokenizer.save(str(path / "tokenizer.json"))
    shutil.copy(hf_hub_download(SMOL, "tokenizer_config.json"), path)
    return path


@pytest.mark.parametrize("add_bos", [False, True])
def test_the_template_applies_once_and_saved_truncation_and_padding_do_not(tmp_path, llama_style, add_bos):
    text = "one two three four five"
    found = documents(writers.parquet(tmp_path / "a.parquet", text=[text]), {"path": llama_style, "add_bos": add_bos})
    assert found == [[1, *reference(SMOL).encode(text).ids, 2]]


def test_bos_and_eos_are_added_as_the_config_says(tmp_path):
    path = writers.parquet(tmp_path / "a.parquet", text=["Hello", "", None])
    assert documents(path, {"path": GPT2, "add_bos": True, "add_eos": False}) == [[50256, 15496]]
    assert documents(path, {"path": GPT2, "eos_token": "!"}) == [[15496, 0]]
    assert documents(path, BERT) == [[101, 7592, 102]]
    assert left_out(pipeline(path, BERT)) == {"empty_records": 2}


def test_decode_stops_at_an_eos_that_doubles_as_bos(gpt2):
    ids = gpt2.encode("Hello", add_bos=True, add_eos=True) + gpt2.encode(" world")
    assert (gpt2.decode(ids), gpt2.decode(ids, stop_at_eos=False)) == ("Hello", "Hello world")
    with pytest.raises(DataError, match="Id -100 at position 0"):
        gpt2.decode([-100])


def test_long_documents_get_the_ids_of_tokenizing_each_whole(tmp_path):
    long = ("\n".join(real_texts()) * 60)[: 2 * 10**6]
    texts = ["short", long, " " * 200_000, long, long, "short"]
    found = documents(writers.parquet(tmp_path / "a.parquet", text=texts), {"path": GPT2, "add_eos": False})
    distinct = list(set(texts))
    expected = {text: encoding.ids for text, encoding in zip(distinct, reference(GPT2).encode_batch_fast(distinct))}
    assert found == [expected[text] for text in texts]


def test_missing_tokenizers_and_tokens_are_named(tmp_path):
    data = writers.parquet(tmp_path / "a.parquet", text=["a"])
    lone = tmp_path / "lone/tokenizer.json"
    writers.write(lone, Path(hf_hub_download(GPT2, "tokenizer.json")).read_bytes())
    for tokenizer, message in [
        (None, "a tokenizer is required"),
        (lone, r"Set tokenizer.eos_token .*<\|endoftext\|>"),
        ({"path": lone, "eos_token": "<eos>"}, "eos_token is '<eos>'"),
        (tmp_path, "has no tokenizer.json"),
        (tmp_path / "missing", "is no file or folder"),
    ]:
        with pytest.raises(ConfigError, match=message):
            pipeline(data, tokenizer).loader()
    with pytest.raises(DataError, match="is not a tokenizer.json"):
        load_tokenizer(writers.write(tmp_path / "other.json", json.dumps({"a": 1})))


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads through /proc")
def test_under_a_ray_tasks_environment_encoding_stays_on_one_thread():
    script = f"""
import os, raypipe
from raypipe.tokenize.base import to_strings
def cpu_ticks():
    return [int(open(f"/proc/self/task/{{n}}/stat").read().split()[13]) for n in os.listdir("/proc/self/task")]
for name, count in ("{GPT2}", 9000), ("{BERT}", 300):
    raypipe.load_tokenizer(name).encode_plain(to_strings([f"some words {{n}} " * 200 for n in range(count)]))
print(sum(ticks > 3 for ticks in cpu_ticks()))
"""
    assert python("-c", script, env=os.environ | ONE_THREAD | {"OPENBLAS_NUM_THREADS": "1"}).strip() == "1"
