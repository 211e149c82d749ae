import numpy as np
import pyarrow as pa
import pytest
import yaml
from pyarrow import feather

import raypipe
from tests import command, writers
from tests.command import HOSTILE, about, exactly
from tests.support import GPT2, numbered, random_lengths, real_texts, run, segments_of

STORED = numbered([3, 1, 4], first=300)
IDS = writers.flat(STORED)
CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


def feathered(path):
    feather.write_feather(pa.table({"id": [1, 2, 3], "token_ids": STORED}), path / "a.arrow")


TOKEN_FILES = {
    "megatron": (lambda path: writers.megatron(path / "a.bin", STORED), 3, exactly(8)),
    "parquet": (lambda path: writers.parquet(path / "a.parquet", input_ids=STORED), 3, exactly(8)),
    "jsonl": (lambda path: writers.jsonl(path / "a.jsonl", [{"ids": ids} for ids in STORED]), 3, exactly(8)),
    "arrow": (feathered, 3, exactly(8)),
    "llmq": (lambda path: writers.llmq(path / "a.bin", IDS), None, exactly(8)),
    "raw narrow": (lambda path: writers.raw(path / "a.bin", IDS), None, about(8, 0)),
    "raw wide": (lambda path: writers.raw(path / "a.bin", IDS, "<u4"), None, about(8, 0)),
}


def delivered(config):
    return [segment for batch in run(raypipe.Pipeline.from_yaml(config)) for segment in segments_of(batch)]


@pytest.mark.parametrize("name", TOKEN_FILES)
def test_token_files_are_counted_and_their_starter_config_gives_their_ids(tmp_path, folder, monkeypatch, name):
    write, documents, tokens = TOKEN_FILES[name]
    write(tmp_path)
    monkeypatch.chdir(tmp_path)
    found = command.data("inspect", ".", "-o", config := folder() / "starter.yaml")
    assert (found["formats"], found["documents"], found["tokens"]) == (name.split()[:1], documents, tokens)
    assert sorted(writers.flat(delivered(config))) == IDS


def test_a_given_dtype_is_no_guess(tmp_path):
    found = command.data("inspect", writers.raw(tmp_path / "a.bin", IDS, "<u4"), "--dtype", "uint16")
    assert (found["tokens"], found["config"]["sources"][0]["dtype"]) == (exactly(16), "uint16")


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"url": "a long address", "text": "a"}, {}),
        ({"url": "a", "content": "longer", "bbox": [1, 2]}, {"text": "content"}),
        ({"question": "a", "answer": "b"}, {"prompt": "question", "completion": "answer", "overlong": "drop"}),
        ({"id": "a", "dialog": CHAT}, {"messages": "dialog", "overlong": "drop"}),
    ],
)
@pytest.mark.model
def test_unusual_columns_are_guessed_and_said_to_be(tmp_path, record, settings):
    path = writers.jsonl(tmp_path / "a.jsonl", [record])
    found = command.data("inspect", path, "-o", tmp_path / "starter.yaml")
    assert found["config"]["sources"] == [{"path": str(path)} | settings]
    assert [column["name"] for column in found["columns"]] == list(record)
    assert ("is a guess" in found["notes"][0]) == bool(settings)
    assert len(delivered(tmp_path / "starter.yaml")) == 1


@pytest.mark.parametrize("name", [HOSTILE, "yes", "a: b #c 'é' \"d\"", "[x]\nnull"])
@pytest.mark.model
def test_the_printed_config_loads_whatever_the_names(tmp_path, gpt2, name):
    path = writers.parquet(tmp_path / name.replace("/", "") / "a.parquet", **{name: ["Hello"]})
    printed = command.text("inspect", path).partition("# A starter config")[2]
    assert yaml.safe_load(printed)["sources"] == [{"path": str(path), "text": name}]
    assert delivered(writers.write(tmp_path / "starter.yaml", printed)) == [gpt2.encode("Hello", add_eos=True)]


@pytest.mark.model
def test_text_is_reckoned_by_its_bytes_or_counted_with_a_tokenizer(tmp_path, gpt2):
    texts = real_texts(30)
    for part in range(3):
        writers.parquet(tmp_path / f"{part}.parquet", text=texts, id=range(30))
    glob = f"file://{tmp_path}/[01].parquet"
    found = command.data("inspect", glob)
    assert [file["path"] for file in found["files"]] == [str(tmp_path / f"{part}.parquet") for part in (0, 1)]
    assert found["columns"] == [
        {"name": "text", "type": "string", "read_as": "text"},
        {"name": "id", "type": "integer", "read_as": None},
    ]
    assert found["tokens"] == about(2 * len("".join(texts).encode()) / 4, 0.001)
    assert "(an estimate)" in command.text("inspect", glob)
    tokens = 2 * sum(len(gpt2.encode(text, add_eos=True)) for text in texts)
    assert command.data("inspect", glob, "--tokenizer", GPT2)["tokens"] == exactly(tokens)


def test_a_large_source_is_sampled(tmp_path):
    """The ids take 40 MB, and a sample 16 MiB."""
    offsets = np.cumsum([0, *(lengths := random_lengths(2000, 5000))])
    table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.int64))})
    feather.write_feather(table, tmp_path / "a.arrow", compression="uncompressed", chunksize=20)
    assert command.data("inspect", tmp_path)["tokens"] == about(sum(lengths))


def test_text_that_a_guess_leaves_unread_is_named(tmp_path):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"question": "Translate", "phrase": "Salut", "answer": "Hi"}])
    found = command.data("inspect", path, "--tokenizer", "byte")
    assert "The text in ['phrase'] is not read" in found["notes"][1]
    assert (found["config"]["tokenizer"], found["tokens"]) == ({"type": "byte"}, command.exactly(12))
