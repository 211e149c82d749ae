import json

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from raypipe import BertTokenizer, ConfigError, DataError
from raypipe.tokenize.download import download
from tests import writers
from tests.support import BERT, MINILM, ROBERTA, pipeline, real_texts, run

pytestmark = pytest.mark.model

NAMES = ["tokenizer.json", "config.json", "special_tokens_map.json", "tokenizer_config.json"]
TEXTS = ["Hello, World!", "Café  naïve 你好", "word " * 700, *real_texts(5)]


def folder_of(name):
    return download(name, NAMES[0], NAMES[1:])[NAMES[0]].parent


def files_of(name, **changes):
    contents = {file: (folder_of(name) / file).read_bytes() for file in NAMES if (folder_of(name) / file).exists()}
    contents |= {f"{file}.json": json.dumps(content).encode() for file, content in changes.items()}
    return [contents.get(file) for file in NAMES]


@pytest.mark.parametrize("name", [BERT, ROBERTA, MINILM])
@pytest.mark.parametrize("max_length", [16, 9999])
def test_batches_equal_those_of_transformers(name, max_length):
    texts = [*TEXTS, "", "a [MASK] and a <mask> b"]
    options = {"padding": True, "truncation": True, "max_length": min(max_length, 512), "return_token_type_ids": True}
    expected = AutoTokenizer.from_pretrained(name)(texts, return_tensors="pt", **options)
    for ours in (
        BertTokenizer.from_dir(folder_of(name), max_length),
        BertTokenizer.from_bytes(*files_of(name), max_length),
    ):
        for _ in "by the reference", "by a backend":
            batch = ours.encode_batch(texts)
            torch.testing.assert_close(dict(batch), dict(expected))
            ours.encode_batch(["So much text calls for a backend. " * 10_000])
        assert batch.seq_len == batch.input_ids.shape[1] == min(max_length, 512)


@pytest.mark.parametrize("name", [BERT, ROBERTA, MINILM])
def test_a_pipeline_gives_the_same_batches(tmp_path, name):
    data = writers.parquet(tmp_path / "a.parquet", text=TEXTS)
    source = pipeline(
        data, name, sampler="sequential", seq_len=24, layout="padded", labels="none", overlong="truncate", global_size=2
    )
    alone = BertTokenizer.from_dir(folder_of(name), 24)
    batches = run(source)
    assert len(batches) == 4
    for number, batch in enumerate(batches):
        torch.testing.assert_close(dict(batch), dict(alone.encode_batch(TEXTS[2 * number : 2 * number + 2])))


def test_a_real_minilm_accepts_them_and_ignores_the_padding():
    model, tokenizer = AutoModel.from_pretrained(MINILM).eval(), BertTokenizer.from_dir(folder_of(MINILM), 32)
    alone = model(**tokenizer.encode_batch(TEXTS[:1])).last_hidden_state[0]
    together = model(**tokenizer.encode_batch(TEXTS)).last_hidden_state[0]
    torch.testing.assert_close(together[: len(alone)], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("config", "longest"), [({}, 512), ({"model_max_length": 1e30}, 600), ({"model_max_length": 7}, 7)]
)
def test_the_smaller_limit_truncates(config, longest):
    batch = BertTokenizer.from_bytes(*files_of(BERT, tokenizer_config=config), 600).encode_batch(["word " * 700])
    assert (batch.seq_len, batch.input_ids[0, -1]) == (longest, 102)


def test_special_tokens_are_registered_in_every_spelling():
    special = {
        "pad_token": {"content": "[unused1]"},
        "mask_token": "<m>",
        "additional_special_tokens": ["<a>", {"content": "<b>"}],
    }
    batch = BertTokenizer.from_bytes(*files_of(BERT, special_tokens_map=special), 16).encode_batch(["<m><a><b>", "a"])
    assert batch.input_ids.tolist() == [[101, 30522, 30523, 30524, 102], [101, 1037, 102, 2, 2]]


def test_bad_input_is_refused():
    with pytest.raises(DataError, match="one or more texts"):
        BertTokenizer.from_dir(folder_of(BERT), 8).encode_batch([])
    with pytest.raises(ConfigError, match="max_length is 1"):
        BertTokenizer.from_dir(folder_of(BERT), 1)
    with pytest.raises(DataError, match="config.json of .* is not a JSON object"):
        BertTokenizer.from_bytes(files_of(BERT)[0], b"<html>")
