"""Folders that hold more than the data: other splits, links, caches and a table's removed files."""

import json
import sys

import pyarrow as pa
import pytest

from raypipe import ConfigError, DataError
from tests import writers
from tests.support import documents, texts

BYTES = {"type": "byte"}


def lay_out(folder, *names):
    """Files whose one text is their own name."""
    for name in names:
        writers.jsonl(folder / name, [{"text": name}])
    return folder


def arrow(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_stream(str(path), (table := pa.table({"text": [text]})).schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize(
    ("train", "others"),
    [
        ("data/train-00000-of-00001.jsonl", ["data/test-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl"]),
        ("train/test_cases.jsonl", ["valid/a.jsonl"]),
        ("web_train_001.jsonl", ["web_val_000.jsonl"]),
        ("train_test_split/Train1.jsonl", ["train_test_split/Test1.jsonl"]),
        ("training_data/train.jsonl", ["training_data/test.jsonl"]),
        ("code_eval_train.jsonl", ["code_eval_test.jsonl"]),
        ("trainset.jsonl", ["testset.jsonl"]),
        ("split=train/a.jsonl", ["split=dev/a.jsonl"]),
    ],
)
def test_train_beside_held_out_data_gets_one_warning_until_split_is_set(tmp_path, caplog, train, others):
    lay_out(tmp_path, train, *others)
    assert texts(tmp_path) == sorted([train, *others])
    (warning,) = caplog.messages
    assert "`split: train`" in warning
    assert texts({"path": tmp_path, "split": "train"}) == [train]
    assert texts({"path": tmp_path, "split": "all"}) == sorted([train, *others])
    assert len(caplog.messages) == 1


def test_words_that_only_contain_a_splits_name_are_no_splits(tmp_path, caplog):
    assert len(texts(lay_out(tmp_path, "pretrain/latest.jsonl", "contest.jsonl", "train.jsonl", "value.jsonl"))) == 4
    assert not caplog.text


def test_a_split_of_any_name_is_found_and_a_missing_one_is_named(tmp_path, caplog):
    lay_out(tmp_path, "train_sft-0.jsonl", "train_gen-0.jsonl", "test_sft-0.jsonl", "extra.jsonl")
    assert texts({"path": tmp_path, "split": "train_sft"}) == ["train_sft-0.jsonl"]
    assert "name no split, such as ['extra.jsonl']" in caplog.text
    with pytest.raises(ConfigError, match=r"split is 'validation'.*The splits there are \['test', 'train'\]"):
        texts({"path": tmp_path, "split": "validation"})


def test_the_shards_of_a_saved_dataset_go_last_and_in_its_order_as_in_release_1(tmp_path):
    for name in "a/1.arrow", "a/2.arrow", "a/stray.arrow", "b.arrow":
        arrow(tmp_path / name, name)
    writers.write(tmp_path / "a/dataset_info.json", "{}")
    writers.write(tmp_path / "a/state.json", json.dumps({"_data_files": [{"filename": f"{n}.arrow"} for n in (2, 1)]}))
    assert texts(tmp_path) == ["b.arrow", "a/2.arrow", "a/1.arrow"]


def test_a_saved_dataset_dict_gives_the_split_that_is_set(tmp_path):
    writers.write(tmp_path / "dataset_dict.json", json.dumps({"splits": ["train", "held"]}))
    for split in "train", "held":
        arrow(tmp_path / split / "data-00000-of-00001.arrow", split)
    assert [texts({"path": tmp_path, "split": split}) for split in ("train", "held")] == [["train"], ["held"]]


@pytest.mark.parametrize(
    ("exclude", "kept"),
    [
        (["old/**"], ["a.jsonl", "new/a.jsonl", "new/old/c.jsonl"]),
        ("old", ["a.jsonl", "new/a.jsonl"]),
        (["a.*"], ["new/old/c.jsonl", "old/b.jsonl"]),
        (["./a.jsonl", "**/c.jsonl"], ["new/a.jsonl", "old/b.jsonl"]),
    ],
)
def test_exclude(tmp_path, caplog, exclude, kept):
    lay_out(tmp_path, "a.jsonl", "new/a.jsonl", "new/old/c.jsonl", "old/b.jsonl")
    assert (texts({"path": tmp_path, "exclude": exclude}), caplog.text) == (kept, "")
    assert len(texts({"path": tmp_path, "exclude": "odl"})) == 4
    assert "'odl', which matches no file" in caplog.text


@pytest.mark.parametrize(
    ("link", "target", "glob"), [("latest", "v[2]", "./latest/**"), ("0.jsonl", "v[2]/a.jsonl", "./0.jsonl")]
)
def test_a_link_that_doubles_data_is_warned_about_with_a_remedy_that_works(tmp_path, caplog, link, target, glob):
    (lay_out(tmp_path, "v[2]/a.jsonl") / link).symlink_to(target)
    assert len(texts(tmp_path)) == 2
    (warning,) = caplog.messages
    assert f"read twice. Set `exclude: {[glob]}`" in warning
    assert (len(texts({"path": tmp_path, "exclude": [glob]})), len(texts({"path": tmp_path, "exclude": []}))) == (1, 2)
    assert len(caplog.messages) == 1


def test_a_link_to_data_elsewhere_is_no_doubling(tmp_path, caplog):
    lay_out(tmp_path, "elsewhere/a.jsonl", "data/b.jsonl")
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    assert (texts(tmp_path / "data"), caplog.text) == (["data/b.jsonl", "elsewhere/a.jsonl"], "")


def test_the_caches_of_datasets_are_not_data(tmp_path, caplog):
    arrow(tmp_path / "json-train.arrow", "data")
    arrow(tmp_path / "cache-0a1b2c3d_00001_of_00004.arrow", "cache")
    writers.write(tmp_path / "dataset_info.json", "{}")
    assert (texts(tmp_path), caplog.text) == (["data"], "")
    assert texts(tmp_path / "*.arrow") == ["cache", "data"]
    assert "1 files that are caches" in caplog.text


def test_megatrons_index_cache_and_dolmas_attributes_are_not_data(tmp_path, caplog):
    writers.megatron(tmp_path / "ids/web_text_document.bin", [[1, 2]])
    for name in [
        f"web_text_document/cache/GPTDataset_indices/{'a1' * 16}-GPTDataset-train-shuffle_index.npy",
        f"web_text_document/cache/GPTDataset_indices/{'a1' * 16}-GPTDataset-valid-description.txt",
        f"index-cache/{'b2' * 16}_doc_idx.npy",
        "web_text_document_train_indexmap_1000ns_2048sl_1234s_sample_idx.npy",
    ]:
        writers.raw(tmp_path / "ids" / name, [9])
    assert documents(tmp_path / "ids") == [[1, 2]]
    lay_out(
        dolma := tmp_path / "documents/dolma",
        "v1/documents/a.jsonl",
        "v1/attributes/quality/a.jsonl",
        "attributes/kept.jsonl",
    )
    assert (texts(dolma), caplog.text) == (["attributes/kept.jsonl", "v1/documents/a.jsonl"], "")


@pytest.fixture
def delta(tmp_path):
    from deltalake import DeltaTable, write_deltalake

    rows = pa.table({"text": ["kept", "deleted", "gardé"], "lang": ["en us", "en us", "fr"]})
    write_deltalake(tmp_path / "table", rows, partition_by=["lang"])
    DeltaTable(tmp_path / "table").delete("text = 'deleted'")
    return tmp_path / "table"


@pytest.mark.slow
def test_a_delta_table_gives_its_live_rows(delta, caplog, monkeypatch):
    assert texts(delta) == texts(delta.parent) == ["kept", "gardé"]
    assert (texts(min(delta.glob("lang=*"))), caplog.text) == (["kept"], "")
    assert "deleted" in texts(delta / "*/*.parquet")
    assert "were removed from their table" in caplog.text
    next(delta.glob("lang=fr/*.parquet")).unlink()
    with pytest.raises(DataError, match="The Delta table .* lists .*lang=fr.*which does not exist"):
        texts(delta)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(DataError, match="is a Delta table, which needs raypipe's `delta` extra"):
        texts(delta)


@pytest.mark.slow
def test_a_delta_table_with_deletion_vectors_is_refused(delta):
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    protocol = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features}
    writers.jsonl(delta / f"_delta_log/{2:020}.json", [protocol])
    with pytest.raises(DataError, match="is a Delta table with deletion vectors"):
        texts(delta)


@pytest.mark.parametrize(
    ("log", "kind"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")]
)
@pytest.mark.parametrize("named", ["", "t", "t/data", "t/data/*.parquet"])
def test_iceberg_and_hudi_are_refused_by_name(tmp_path, log, kind, named):
    writers.parquet(tmp_path / "t/data/a.parquet", text=["maybe deleted"])
    writers.write(tmp_path / "t" / log, "{}")
    with pytest.raises(DataError, match=f"t is a table of Apache {kind}"):
        texts(tmp_path / named)


def test_other_metadata_is_no_iceberg_table(tmp_path):
    writers.write(tmp_path / "metadata/a.metadata.json", "{}")
    assert texts(lay_out(tmp_path, "a.jsonl")) == ["a.jsonl"]
