"""Folders that hold more than the data: other splits, links, caches and a table's removed files."""

import json
import os
import re
import shutil
import sys

import pyarrow as pa
import pytest
import yaml

from raypipe import ConfigError, DataError
from tests import writers
from tests.s3 import serve
from tests.support import documents, pipeline, refusal, remedy, texts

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
        ("StoriesTrain.jsonl", ["StoriesValid.jsonl"]),
        ("train.jsonl", ["held_out.jsonl", "holdout.jsonl", "devtest.jsonl", "eng.testa.jsonl"]),
        ("split=train/a.jsonl", ["split=dev/a.jsonl"]),
    ],
)
def test_the_training_split_is_read_alone(tmp_path, caplog, train, others):
    lay_out(tmp_path, train, *others)
    assert texts(tmp_path) == texts(tmp_path / "**/*.jsonl") == texts({"path": tmp_path, "split": "train"}) == [train]
    assert texts({"path": tmp_path, "split": "all"}) == sorted([train, *others])
    assert not caplog.text


@pytest.mark.parametrize(
    "names",
    [
        ["data/train_gen-00000-of-00001.jsonl", "data/train_sft-00000-of-00001.jsonl", "data/test_sft-0.jsonl"],
        ["train_gen.jsonl", "train_sft.jsonl"],
        ["train_gen/a.jsonl", "train_sft/a.jsonl"],
    ],
)
def test_several_training_splits_are_refused_by_name(tmp_path, names):
    lay_out(tmp_path, *names)
    assert "'train_gen', 'train_sft'" in (message := refusal(tmp_path))
    assert texts({"path": tmp_path} | remedy(message, "split")) == names[:1]
    assert texts({"path": tmp_path, "split": "train"}) == names[:2]


def test_the_shards_of_one_training_split_are_all_read(tmp_path):
    names = ["train_aa.jsonl", "train_ab.jsonl", "train_part1.jsonl", "train_shard_2.jsonl"]
    assert texts(lay_out(tmp_path, *names, "val.jsonl")) == names


@pytest.mark.parametrize(
    "held_out", [["val.jsonl"], [f"test/{n}.jsonl" for n in range(30)], [f"dev{n}.jsonl" for n in range(30)]]
)
def test_held_out_data_beside_files_that_name_no_split_is_refused(tmp_path, held_out):
    lay_out(tmp_path, "00.jsonl", "train.jsonl", *held_out)
    assert texts({"path": tmp_path} | remedy(refusal(tmp_path), "exclude")) == ["00.jsonl", "train.jsonl"]


def test_a_folder_of_held_out_data_is_read_if_it_has_one_split(tmp_path):
    assert len(texts(lay_out(tmp_path, "test-0.jsonl", "test-1.jsonl"))) == 2
    assert "['test', 'val']" in refusal(lay_out(tmp_path, "val.jsonl"))


def test_the_titles_of_documents_name_no_splits(tmp_path):
    for name in "how-to-test.md", "night-train.md", "a.md", "b.md", "c.md":
        writers.write(tmp_path / name, name)
    assert len(texts(tmp_path)) == 5


def declare(folder, *configs):
    header = yaml.safe_dump({"license": "mit", "configs": list(configs)})
    writers.write(folder / "README.md", f"\ufeff---\n{header}---\n# Title\n".replace("\n", "\r\n"))


def test_a_readme_gives_its_default_config_and_config_chooses_another(tmp_path):
    lay_out(tmp_path, "data/2013/0.jsonl", "data/2014/0.jsonl", "sample/10BT/0.jsonl")
    declare(
        tmp_path,
        {"config_name": "sample-10BT", "data_files": [{"split": "train", "path": "sample/10BT/*"}]},
        {"config_name": "default", "data_files": [{"split": "train", "path": "data/*/*"}]},
        {"config_name": 2014, "data_dir": "data/2014"},
    )
    assert texts(tmp_path) == ["data/2013/0.jsonl", "data/2014/0.jsonl"]
    assert texts({"path": tmp_path, "config": "sample-10BT"}) == texts(tmp_path / "sample") == ["sample/10BT/0.jsonl"]
    assert texts({"path": tmp_path, "config": "2014"}) == ["data/2014/0.jsonl"]
    assert len(texts({"path": tmp_path, "config": "all"})) == 3
    assert "'sample-10BT', 'default', '2014'" in refusal({"path": tmp_path, "config": "sample"})
    everything = tmp_path / "**/*.jsonl"
    assert texts({"path": everything} | remedy(refusal(everything), "config")) == texts(tmp_path)
    shutil.rmtree(tmp_path / "data")
    assert texts(tmp_path) == ["sample/10BT/0.jsonl"]


def test_a_readme_counts_above_and_below_the_sources_path(tmp_path):
    lay_out(tmp_path, "set/data/a.jsonl", "set/data/b.jsonl", "set/sample/1/a.jsonl", "set/sample/2/a.jsonl", "x.jsonl")
    assert "Remove the setting" in refusal({"path": tmp_path, "config": "default"})
    splits = [{"split": "train", "path": "data/a*"}, {"split": "test", "path": "data/b*"}]
    samples = [{"config_name": f"sample-{size}", "data_dir": f"sample/{size}"} for size in (1, 2)]
    declare(tmp_path / "set", {"config_name": "default", "data_files": splits}, *samples)
    assert texts(tmp_path / "set/data") == texts(tmp_path / "set/data/*.jsonl") == ["set/data/a.jsonl"]
    assert "['sample-1', 'sample-2']" in refusal(tmp_path / "set/sample")
    assert texts({"path": tmp_path, "exclude": "x.jsonl"}) == ["set/data/a.jsonl"]
    declare(tmp_path / "set", "en", "fr")
    assert len(texts(tmp_path)) == 5


def test_the_hubs_cache_is_refused_with_the_snapshot_to_name(tmp_path):
    blob = writers.parquet(tmp_path / "blobs/0a", text=["a"])
    (snapshot := tmp_path / "snapshots/1b").mkdir(parents=True)
    (snapshot / "a.parquet").symlink_to(blob)
    assert f"such as {snapshot}" in refusal(tmp_path)
    assert texts(snapshot) == ["a"]


@pytest.mark.parametrize(
    "names",
    [
        [*(f"books/{n}.txt" for n in range(9)), "test/0.txt"],
        ["train/a.jsonl", "train/validation.jsonl"],
        [*(f"c4-{letter}{letter}-validation.jsonl" for letter in "abcdefghijklmnopqrstuvwxyz"), "c4-aa.jsonl"],
    ],
)
def test_held_out_files_are_noticed_among_documents_and_below_a_training_folder(tmp_path, names):
    for name in [*names, "junk.jsonl"]:
        writers.write(tmp_path / name, name if name.endswith("txt") else json.dumps({"text": name}))
    source = {"path": tmp_path, "exclude": "junk.jsonl"}
    expected = [name for name in names if "test" not in name and "validation" not in name]
    assert texts(source | remedy(refusal(source), "exclude")) == expected


def test_a_split_called_train_is_chosen_without_those_whose_names_go_on(tmp_path):
    lay_out(tmp_path, "train.jsonl", "train_small.jsonl", "test.jsonl")
    assert texts({"path": tmp_path} | remedy(refusal(tmp_path), "split")) == ["train.jsonl"]


def test_several_configs_with_no_default_are_listed(tmp_path):
    lay_out(tmp_path, "en/a.jsonl", "no/a.jsonl")
    writers.write(
        tmp_path / "README.md",
        "---\nconfigs:\n- {config_name: en, data_files: en/*}\n- {config_name: no, data_files: [no/*]}\n---",
    )
    assert "['en', 'no']" in refusal(tmp_path)
    assert texts({"path": tmp_path, "config": "no"}) == ["no/a.jsonl"]
    assert len(texts(tmp_path / "*/a.jsonl")) == 2
    writers.write(tmp_path / "README.md", "---\nconfigs: [\n---\n")
    assert len(texts({"path": tmp_path} | remedy(refusal(tmp_path), "config"))) == 2


def test_the_splits_that_a_readme_declares_count_before_names(tmp_path):
    lay_out(tmp_path, "a.jsonl", "b.jsonl", "test_cases.jsonl")
    splits = [{"split": "train", "path": ["a.*", "test_cases.*"]}, {"split": "later", "path": "b.jsonl"}]
    declare(tmp_path, {"config_name": "only", "data_files": splits})
    assert texts(tmp_path) == ["a.jsonl", "test_cases.jsonl"]
    assert texts({"path": tmp_path, "split": "later"}) == ["b.jsonl"]


def test_words_that_only_contain_a_splits_name_are_no_splits(tmp_path, caplog):
    assert len(texts(lay_out(tmp_path, "pretrain/latest.jsonl", "contest.jsonl", "train.jsonl", "value.jsonl"))) == 4
    assert not caplog.text


def test_a_split_of_any_name_is_found_and_a_missing_one_is_named(tmp_path, caplog):
    lay_out(tmp_path, "train_sft-0.jsonl", "train_gen-0.jsonl", "test_sft-0.jsonl", "extra.jsonl")
    assert texts({"path": tmp_path, "split": "train_sft"}) == ["train_sft-0.jsonl"]
    assert not caplog.text
    with pytest.raises(
        ConfigError, match=r"split is 'validation'.*The splits there are \['test', 'train_gen', 'train_sft'\]"
    ):
        texts({"path": tmp_path, "split": "validation"})


def test_the_shards_of_a_saved_dataset_go_last_and_in_its_order(tmp_path):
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
    assert texts(tmp_path) == ["train"]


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
    assert "'odl', which matches no file" in refusal({"path": tmp_path, "exclude": "odl"})


@pytest.mark.parametrize(("link", "target"), [("latest", "v[2]"), ("0.jsonl", "v[2]/a.jsonl")])
def test_a_file_is_read_once_whatever_links_to_it(tmp_path, caplog, link, target):
    (lay_out(tmp_path, "v[2]/a.jsonl") / link).symlink_to(target)
    for path in tmp_path, [tmp_path / link, tmp_path / "v[2]"]:
        assert [file.path for file in pipeline({"path": path}, BYTES).files] == [str(tmp_path / "v[2]/a.jsonl")]
    assert (len(texts({"path": tmp_path, "exclude": []})), caplog.text) == (2, "")
    assert len(texts({"path": lay_out(tmp_path, "junk.jsonl"), "exclude": "junk*", "read_copies": True})) == 2


def test_two_links_to_one_file_elsewhere_are_one_and_hard_links_are_two(tmp_path):
    lay_out(tmp_path, "blob.jsonl", "soft/a.jsonl", "hard/a.jsonl")
    for name in "b.jsonl", "c.jsonl":
        (tmp_path / "soft" / name).symlink_to(tmp_path / "blob.jsonl")
        (tmp_path / "hard" / name).hardlink_to(tmp_path / "blob.jsonl")
    assert (len(texts(tmp_path / "soft")), len(texts(tmp_path / "hard"))) == (2, 3)


def test_splits_that_are_links_keep_their_files_apart(tmp_path):
    lay_out(tmp_path, "raw/0.jsonl", "raw/1.jsonl")
    (tmp_path / "train.jsonl").symlink_to("raw/0.jsonl")
    (tmp_path / "test.jsonl").symlink_to("raw/1.jsonl")
    assert texts(tmp_path) == ["raw/0.jsonl"]


RECORDS = [{"text": f"The text of record {number}."} for number in range(3)]
TEXTS = [record["text"] for record in RECORDS]


@pytest.mark.parametrize(
    "names", [("a.jsonl", "a.jsonl.gz"), ("a.csv.zst", "a.csv.bz2", "a.csv"), ("a.json", "a.json.gz")]
)
def test_a_shard_and_its_compressed_copy_are_read_once(tmp_path, names):
    for name in names:
        writers.table(tmp_path / name, RECORDS)
    assert texts(tmp_path) == TEXTS
    assert texts({"path": tmp_path, "exclude": []}) == TEXTS * len(names)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a.jsonl", "a.jsonl.gz"),
        ("a.parquet", "a.jsonl"),
        ("parquet/a.parquet", "csv/a.csv"),
        ("x-00000-of-00001.parquet", "x-00000-of-00002.parquet"),
        ("x-00000-of-00001-0123456789abcdef.parquet", "x-00000-of-00001-fedcba9876543210.parquet"),
    ],
)
def test_files_that_may_be_copies_are_refused_with_what_to_exclude(tmp_path, first, second):
    writers.table(tmp_path / first, RECORDS)
    writers.table(tmp_path / second, RECORDS[:2])
    assert texts({"path": tmp_path} | remedy(refusal(tmp_path), "exclude")) in (TEXTS, TEXTS[:2])


def test_files_of_one_name_that_hold_other_records_are_no_copies(tmp_path):
    writers.table(tmp_path / "a.parquet", RECORDS[:2])
    writers.table(tmp_path / "a.jsonl", RECORDS[2:])
    lay_out(tmp_path, "en/x-00000-of-00001.jsonl", "fr/x-00000-of-00002.jsonl", "fr/y-00000-of-00003.jsonl")
    assert len(texts(tmp_path)) == 6


@pytest.mark.parametrize("merge", ["web_text_document.bin", "merged.bin"])
def test_megatrons_partitions_are_not_read_beside_their_merge(tmp_path, merge):
    parts = [[[number + 1, 7]] for number in range(12)]
    for number, part in enumerate(parts):
        writers.megatron(tmp_path / f"web_{number}_text_document.bin", part)
    writers.megatron(tmp_path / merge, writers.flat(parts))
    assert documents(tmp_path) == writers.flat(parts)


def test_a_merge_that_differs_from_its_partitions_is_refused(tmp_path):
    for name, ids in [("web_0", [1]), ("web_1", [2]), ("web", [1, 3])]:
        writers.megatron(tmp_path / f"{name}_text_document.bin", [ids])
    assert documents({"path": tmp_path} | remedy(refusal(tmp_path), "exclude")) == [[1, 3]]


def test_a_link_to_data_elsewhere_is_no_doubling(tmp_path, caplog):
    lay_out(tmp_path, "elsewhere/a.jsonl", "data/b.jsonl")
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    assert (texts(tmp_path / "data"), caplog.text) == (["data/b.jsonl", "elsewhere/a.jsonl"], "")


def test_the_caches_of_datasets_are_not_data(tmp_path, caplog):
    arrow(tmp_path / "json-train.arrow", "data")
    arrow(tmp_path / "cache-0a1b2c3d_00001_of_00004.arrow", "cache")
    writers.write(tmp_path / "dataset_info.json", "{}")
    assert (texts(tmp_path), texts(tmp_path / "*.arrow"), caplog.text) == (["data"], ["data"], "")
    assert texts({"path": tmp_path / "*.arrow", "exclude": []}) == ["cache", "data"]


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
    assert texts(delta / "*/*.parquet") == texts(delta / "**/*.parquet") == ["kept", "gardé"]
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


@pytest.mark.parametrize("odd", [b".caf\xe9.tmp", b"_\xff/a.jsonl", b"sub/.\xff"])
def test_a_hidden_name_that_is_not_utf8_is_passed_over(tmp_path, odd):
    writers.write(tmp_path / os.fsdecode(odd), "")
    (tmp_path / os.fsdecode(b".link\xff")).symlink_to("nowhere")
    assert texts(lay_out(tmp_path, "a.jsonl")) == texts(tmp_path / "*.jsonl") == ["a.jsonl"]


@pytest.mark.parametrize("named", ["", "*/*.jsonl", "**/*.jsonl"])
@pytest.mark.parametrize(("odd", "shown"), [(b"a/caf\xe9.jsonl", "a/caf"), (b"caf\xe9/b.jsonl", "caf")])
def test_data_whose_name_is_not_utf8_is_named(tmp_path, named, odd, shown):
    writers.jsonl(tmp_path / os.fsdecode(odd), [{"text": "odd"}])
    lay_out(tmp_path, "a/b.jsonl")
    assert re.search(rf"/{shown}\\udce9\S* has a name that is not UTF-8", refusal(tmp_path / named))
    assert texts(tmp_path / "a/b*") == ["a/b.jsonl"]


@pytest.mark.slow
def test_a_delta_tables_log_is_read_from_the_same_store_as_its_rows(delta, s3, monkeypatch):
    from deltalake import DeltaTable, write_deltalake

    DeltaTable(delta).create_checkpoint()
    write_deltalake(delta, pa.table({"text": ["later"], "lang": ["zu"]}), mode="append")
    url = s3.with_options(s3.upload(delta))
    with serve(monkeypatch) as default_store:
        default_store.failure = lambda environ: "403 Forbidden"
        assert texts(url) == ["kept", "gardé", "later"]
    assert not default_store.requests
    assert not [path for path in s3.sent if path.endswith(f"{0:020}.json") and s3.sent[path]]
