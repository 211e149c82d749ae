"""Mosaic's MDS. `tests/objects/test_features.py` tries each feature on it."""

import json
import pickle
import shutil

import numpy as np
import pytest

from raypipe import ConfigError, DataError
from raypipe.util import order_constants
from tests import command, writers
from tests.formats import mosaic
from tests.formats.mosaic import FOLDER, IDS, TEXTS
from tests.indexing import index
from tests.support import documents, pipeline, refusal, remedy, texts

WORDS = [f"word {number}" for number in range(30)]


def words(folder, codec=None):
    return writers.mds(
        folder, [[{"text": word} for word in WORDS[at : at + 10]] for at in (0, 10, 20)], {"text": "str"}, codec
    )


@pytest.mark.parametrize("stream", [False, True])
def test_the_shards_of_mosaics_writer_give_its_records(stream):
    for name in "text", "text-zstd":
        assert texts({"path": FOLDER / name, "stream": stream}) == TEXTS
    assert documents({"path": FOLDER / "ids-zstd", "stream": stream}) == IDS
    assert documents({"path": FOLDER / "simple", "stream": stream, "tokens": "ids"}) == IDS


def test_ids_that_are_bytes_need_their_type():
    dtype = remedy(refusal(FOLDER / "ids-bytes"), "dtype")
    assert documents({"path": FOLDER / "ids-bytes"} | dtype) == IDS[:3]


def test_every_encoding_is_decoded_but_a_pickle():
    seen = []
    texts({"path": FOLDER / "every", "transform": lambda record, seed: seen.append(record) or {"text": "a"}})
    for name, value in (mosaic.EVERY_ENCODING | {"pkl": pickle.dumps({1, 2}, 4)}).items():
        assert np.array_equal(seen[0][name], value), name
    assert "stores 'pkl' as pkl, which is never loaded" in refusal({"path": FOLDER / "every", "text": "pkl"})


def test_the_tests_own_writer_agrees_with_mosaics(tmp_path):
    ours = writers.mds(tmp_path, [mosaic.SIMPLE], mosaic.SIMPLE_COLUMNS) / "shard.00000.mds"
    assert ours.read_bytes() == (FOLDER / "simple/shard.00000.mds").read_bytes()


def test_the_index_decides_which_shards_are_read(tmp_path):
    words(words(tmp_path), "zstd")  # A cache has each shard in both forms.
    shutil.copy(tmp_path / "shard.00000.mds", tmp_path / "shard.00007.mds")
    (tmp_path / "shard.00001.mds.zstd").unlink()
    assert texts(tmp_path) == WORDS
    assert texts({"path": tmp_path, "exclude": "shard.00000.*"}) == WORDS[10:]
    assert texts({"path": tmp_path, "exclude": "*.zstd"}) == WORDS
    (tmp_path / "shard.00001.mds").rename(tmp_path / "shard.00001.mds.br")
    assert "shard.00001.mds.zstd, which does not exist" in refusal(tmp_path)


def test_a_folder_with_no_index_is_unfinished(tmp_path):
    (words(tmp_path) / "index.json").unlink()
    assert "its writer may not have finished" in refusal(tmp_path)
    assert texts(tmp_path / "*.mds") == WORDS


def test_merged_indexes_and_splits_are_followed(tmp_path):
    for name in "train/0", "train/1", "val":
        writers.mds(tmp_path / name, [[{"text": name}]], {"text": "str"})
    merged = [{"raw_data": {"basename": f"{number}/shard.00000.mds"}} for number in range(2)]
    writers.write(tmp_path / "train/index.json", json.dumps({"shards": merged}))
    writers.write(tmp_path / "index.json", '{"about": "something else"}')
    assert texts(tmp_path) == ["train/0", "train/1"]
    assert texts({"path": tmp_path, "split": "val"}) == ["val"]
    shutil.rmtree(tmp_path / "train/1")
    assert "train/1/shard.00000.mds, which does not exist" in refusal(tmp_path)


def test_shards_beside_the_files_that_they_were_made_from_are_refused(tmp_path):
    writers.jsonl(words(tmp_path / "converted").parent / "a.jsonl", [{"text": "original"}])
    assert texts({"path": tmp_path} | remedy(refusal(tmp_path), "format")) == WORDS
    assert texts({"path": tmp_path, "format": "jsonl"}) == ["original"]


def test_a_count_that_looks_like_gzips_magic_is_a_count(tmp_path):
    writers.mds(tmp_path, [[{"text": "a"}] * 0x8B1F], {"text": "str"})
    assert pipeline(tmp_path, {"type": "byte"}).num_samples == 0x8B1F


def test_a_huge_compressed_shard_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(order_constants, "UNCUT_BYTES", 50)
    monkeypatch.setattr(order_constants, "CUT_PIECE_BYTES", 30)
    assert texts(words(tmp_path, "zstd")) == WORDS


@pytest.mark.parametrize("codec", [None, "zstd"])
def test_damage_names_its_file(tmp_path, codec):
    shard = sorted(words(tmp_path, codec).glob("shard*"))[1]
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(DataError, match=f"{shard.name}.* truncated"):
        texts(tmp_path)
    assert texts({"path": tmp_path, "stream": True, "on_error": "skip", "open_files": 1}) == WORDS[:10] + WORDS[20:]


def test_a_sample_that_cannot_be_decoded_is_one_bad_record(tmp_path):
    shard = writers.mds(tmp_path, [[{"text": f"word {n}"} for n in range(2000)]], {"text": "str"}) / "shard.00000.mds"
    shard.write_bytes(shard.read_bytes().replace(b"word 1500", b"word \xff500"))
    with pytest.raises(DataError, match="record 1500, cannot be decoded"):
        texts(tmp_path)
    assert len(texts({"path": tmp_path, "on_error": "skip"})) == 1999


@pytest.mark.parametrize("codec", [None, "zstd"])
def test_shards_are_indexed_inspected_and_read_from_s3(tmp_path, s3, codec):
    index(pinned := {"path": words(tmp_path / "data", codec), "manifest": tmp_path / "manifest"})
    assert texts(pinned) == texts(s3.upload(tmp_path / "data")) == WORDS
    found = command.data("inspect", tmp_path / "data")
    assert (found["formats"], found["documents"], found["columns"][0]["name"]) == (["mds"], 30, "text")
    with pytest.raises(ConfigError, match="sources.revision applies"):
        pipeline(pinned | {"revision": 1})
