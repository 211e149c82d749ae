"""Folders and globs as they really are."""

import os

import pytest

from raypipe import DataError
from raypipe.read.tables.sequential import SequentialShard
from tests import writers
from tests.support import documents, pipeline


def ids(path, *tokens):
    return writers.parquet(path, input_ids=[[token] for token in tokens])


def test_a_folder_with_everything_that_lies_beside_data(tmp_path, caplog):
    root = tmp_path / "my données [v2]"
    ids(root / "lang=en/year=2024/part 0.snappy.parquet", 1, 2)
    ids(root / "lang=fr/É.PARQUET", 3)
    ids(root / "lang=hive/000000_0", 4)
    ids(root / "_region=eu/a.parquet", 0)
    writers.jsonl(root / "more.JSONL", [{"input_ids": [5]}])
    ids(root / "no rows.parquet")
    writers.parquet(root / "no columns.parquet")
    for name in "_temporary/0/a.parquet", ".ipynb_checkpoints/a.parquet", "._a.parquet":
        ids(root / name, 99)
    for name in "_SUCCESS", "empty.jsonl", "empty.parquet":
        writers.write(root / name, "")
    for name in "README.md", "LICENSE", "SHA256SUMS", "md5sums.txt", "a.parquet.crc", "dataset_infos.json", "_metadata":
        writers.write(root / name, "{}")
    assert documents(root) == [[0], [1], [2], [3], [4], [5]]
    assert documents(f"{root}/*") == documents(root)
    assert not caplog.text


def test_files_that_might_be_data_are_not_passed_over_in_silence(tmp_path, caplog):
    ids(tmp_path / "a.parquet", 1)
    writers.write(tmp_path / "b.csv", "x")
    writers.write(tmp_path / "notes.txt", "x")
    assert documents(tmp_path) == [[1]]
    assert "Not reading 2 other files" in caplog.text


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.parquet", [1]),
        ("*/*.parquet", [2, 4]),
        ("**/a.parquet", [1, 2, 3]),
        ("x/**", [2, 3]),
        ("[xz]", [2, 3, 4]),
        ("?/b.*", [4]),
    ],
)
def test_globs(tmp_path, pattern, expected):
    for token, name in enumerate(["a", "x/a", "x/y/a", "z/b"], 1):
        ids(tmp_path / f"{name}.parquet", token)
    assert writers.flat(documents(tmp_path / pattern)) == expected


def test_a_list_of_paths_keeps_its_order_and_reads_each_file_once(tmp_path):
    ids(tmp_path / "a.parquet", 1)
    assert documents({"path": [ids(tmp_path / "b.parquet", 2), tmp_path, f"file://{tmp_path}"]}) == [[2], [1]]


def test_links_are_followed_and_a_broken_one_is_an_error(tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a.parquet").symlink_to(ids(tmp_path / "blob", 1))
    assert documents(tmp_path / "links") == [[1]]
    (tmp_path / "links/b.parquet").symlink_to(tmp_path / "gone")
    for path in tmp_path / "links", tmp_path / "links/*.parquet":
        with pytest.raises(DataError, match="b.parquet is a link to a file that does not exist"):
            documents(path)


def test_datatroves_grand_total_and_empty_last_shard(tmp_path):
    writers.datatrove(tmp_path / "000_web.ds", [[1, 2], [3]])
    writers.datatrove(tmp_path / "001_web.ds", [])
    writers.write(tmp_path / "web.ds.metadata", "gpt2|2\n3\n3 T")
    assert documents(tmp_path) == [[1, 2], [3]]


@pytest.mark.slow
def test_a_saved_dataset_is_its_listed_shards_and_splits_are_not_mixed(tmp_path):
    import datasets

    split = datasets.Dataset.from_dict({"input_ids": [[1], [2]]})
    datasets.DatasetDict(train=split, test=split).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path / "train").map(lambda record: {"input_ids": [9]})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert documents(tmp_path / "train") == [[1], [2]]
    with pytest.raises(DataError, match=r"splits \['train', 'test'\]. Name the folder of one"):
        documents(tmp_path)
    next(tmp_path.glob("train/data-*")).unlink()
    with pytest.raises(DataError, match="state.json lists .*data-00000"):
        documents(tmp_path / "train")


def test_line_offsets_are_cached_elsewhere_until_the_file_changes(tmp_path, monkeypatch):
    scan, scans = SequentialShard._scan, []
    monkeypatch.setattr(SequentialShard, "_scan", lambda *given: scans.append(1) or scan(*given))
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path / "cache"))
    path = writers.write(tmp_path / "data/a.jsonl", '{"input_ids": [1]}\n{"input_ids": [2]}\n')
    assert documents(path) == documents(path) == [[1], [2]]
    assert (len(scans), os.listdir(path.parent)) == (1, ["a.jsonl"])

    stamp = path.stat().st_mtime_ns
    writers.write(path, '{"input_ids": [1, 2, 3, 4, 5, 6,  7]}\n')  # The same size.
    os.utime(path, ns=(stamp + 1000, stamp + 1000))
    assert documents(path) == [[1, 2, 3, 4, 5, 6, 7]]
    for entry in (tmp_path / "cache").glob("*.json"):
        entry.write_text(entry.read_text().replace("38", "37"))
    assert documents(path) == [[1, 2, 3, 4, 5, 6, 7]]
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(path / "cannot be made"))
    assert (pipeline(path).num_samples, len(scans)) == (1, 4)
