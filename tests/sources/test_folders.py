"""Folders and globs as they really are."""

import io
import json
import os
import tarfile
import zipfile

import pytest

from raypipe import DataError
from tests import spy, writers
from tests.support import documents, pipeline, refusal, remedy, texts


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


def test_a_file_is_data_if_its_records_have_the_sources_columns(tmp_path, caplog):
    for name in "a.jsonl", "b.json", "c.csv", "tokenizer_papers.json":
        writers.table(tmp_path / name, [{"text": name, "body": name.upper()}])
    writers.write(tmp_path / "summary.json", '{"rows": 4}')
    writers.write(tmp_path / "labels.json", '["good", "bad"]')
    writers.write(tmp_path / "tokenizer.json", '{"text": "no record"}')
    writers.write(tmp_path / "sizes.csv", "file,bytes\na,1\n")
    writers.write(tmp_path / "notes.txt", "x")
    expected = ["a.jsonl", "b.json", "c.csv", "tokenizer_papers.json"]
    assert texts(tmp_path) == texts({"path": tmp_path, "transform": lambda record, seed: record}) == expected
    assert texts({"path": tmp_path, "text": "body"}) == [name.upper() for name in expected]
    (tmp_path / "a.jsonl").unlink()
    assert (texts(tmp_path), caplog.text) == (expected[1:], "")


def test_text_files_are_data_beside_json_that_has_no_records(tmp_path):
    writers.write(tmp_path / "a.txt", "A")
    writers.write(tmp_path / "about.json", '{"files": 1}')
    assert texts(tmp_path) == ["A"]


def test_a_stray_table_does_not_stand_in_for_a_folder_of_documents(tmp_path):
    for name in "a.md", "b.md":
        writers.write(tmp_path / name, name)
    writers.write(tmp_path / "sidebar.json", '[{"text": "Home"}]')
    assert "exclude the tables" in refusal(tmp_path)
    assert texts({"path": tmp_path, "exclude": "*.json"}) == ["a.md", "b.md"]


def zipped(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, '{"text": "packed"}')
    return data.getvalue()


def tarred(mode):
    with tarfile.open(mode=mode, fileobj=(data := io.BytesIO())) as archive:
        archive.addfile(tarfile.TarInfo("b.jsonl"))
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("b.zip", zipped("b.jsonl")),
        ("b.tar.gz", tarred("w:gz")),
        ("b.jsonl.lz4", b"x"),
        ("b.parquet.incomplete", b"x"),
        ("b.txt", b"x" * 2**21),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_data_that_would_be_passed_over_is_refused(tmp_path, name, data):
    writers.jsonl(tmp_path / "a.jsonl", [{"text": "A"}])
    writers.write(tmp_path / name, data)
    assert name in (message := refusal(tmp_path))
    assert texts({"path": tmp_path} | remedy(message, "exclude")) == ["A"]


def test_a_table_in_another_encoding_is_not_passed_over(tmp_path):
    writers.jsonl(tmp_path / "a.jsonl", [{"text": "A"}])
    writers.write(tmp_path / "b.csv", "text\nB\n".encode("utf-16"))
    assert "b.csv is UTF-16" in refusal(tmp_path)


def test_archives_that_are_unpacked_or_hold_no_data_are_passed_over(tmp_path):
    writers.jsonl(tmp_path / "corpus/a.jsonl", [{"text": "A"}])
    writers.write(tmp_path / "corpus.tar.gz", tarred("w:gz"))
    writers.write(tmp_path / "download.zip", zipped("x/a.jsonl"))
    writers.write(tmp_path / "images.zip", zipped("cat.png"))
    assert texts(tmp_path) == ["A"]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.jsonl.zip", zipped("a.jsonl"), "zip archive. To read it, unpack"),
        ("a.tar", tarred("w"), "tar archive. To read it, unpack"),
        ("a.tgz", tarred("w:gz"), "tar archive"),
        ("a.jsonl.gz", tarred("w:gz"), "tar archive"),
        ("a.xlsx", zipped("xl/workbook.xml"), "Excel or other workbook. Save its sheet as CSV"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0", "Excel"),
        ("a.json", '{"id":{"0":1,"1":2},"text":{"0":"A","1":"B"}}', 'orient="records"'),
        ("a.json", '{"0":{"text":"A"},"1":{"text":"B"}}', 'orient="records"'),
        ("a.json", json.dumps({"text": dict.fromkeys(range(20_000), "A")}, indent=1), 'orient="records"'),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_is_not_read_is_told_what_it_is_and_what_to_do(tmp_path, name, data, words):
    path = writers.write(tmp_path / name, data)
    for source in path, tmp_path, {"path": path, "stream": True}:
        assert words in (message := refusal(source))
        assert "on_error" not in message


def test_records_with_numbered_keys_are_no_table_by_columns(tmp_path):
    assert texts(writers.jsonl(tmp_path / "a.jsonl", [{"scores": {"0": 1, "1": 2}, "text": "A"}])) == ["A"]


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
    assert documents(tmp_path) == [[1], [2]]
    next(tmp_path.glob("train/data-*")).unlink()
    with pytest.raises(DataError, match="state.json lists .*data-00000"):
        documents(tmp_path / "train")


def test_line_offsets_are_cached_elsewhere_until_the_file_changes(tmp_path, monkeypatch):
    def is_scanned_to_count(records):
        spy.watch(monkeypatch, (reads := []).append)
        assert pipeline(url).num_samples == records
        return sum(read.size for read in reads) >= path.stat().st_size

    def write(*stored):
        """A column that is not read brings the file to the same size each time, which is far more than its head."""
        lines = [f'{{"input_ids": {ids}, "fill": "'.ljust(2_000_000 // len(stored) - 3, "x") for ids in stored]
        return writers.write(tmp_path / "data/a.jsonl", '"}\n'.join([*lines, ""]))

    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path / "cache"))
    path = write(*(stored := [[1], [2]] * 20))
    url = f"spy://{path}"
    assert [is_scanned_to_count(40), is_scanned_to_count(40)] == [True, False]
    assert (documents(url, seq_len=8), os.listdir(path.parent)) == (stored, ["a.jsonl"])

    stamp = path.stat().st_mtime_ns
    write(*(stored := [[3, 4]] * 25))
    os.utime(path, ns=(stamp + 1000, stamp + 1000))
    assert documents(url, seq_len=8) == stored
    for entry in (tmp_path / "cache").glob("*.json"):
        entry.write_text(entry.read_text().replace("2000000", "1999999"))
    assert is_scanned_to_count(25)
    assert documents(url, seq_len=8) == stored
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(path / "cannot be made"))
    assert is_scanned_to_count(25)
