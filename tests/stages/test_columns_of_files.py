"""Columns that tell what a record is: Hive partitions and `split`."""

from datetime import date

import pyarrow as pa
import pytest

from raypipe import DataError
from tests import writers
from tests.support import left_out, pipeline, refusal, remedy, run, texts

BYTES = {"type": "byte"}
FORMS = ["parquet", "arrow", "jsonl", "csv"]


def kept(source, name):
    batches = run(pipeline(source | {"keep": name}, BYTES, sampler="sequential", strategy="none", seq_len=99))
    columns = (batch.columns[name] for batch in batches)
    return writers.flat(column if isinstance(column, list) else column.tolist() for column in columns)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_hive_partitions_are_columns(tmp_path, form, stream):
    for text, folder in [
        ("a", "lang=de/year=2023/day=2023-05-01"),
        ("b", "lang=en%20us/year=2024/day=2024-05-01"),
        ("c", "lang=x/year=__HIVE_DEFAULT_PARTITION__/day=2024-06-01"),
    ]:
        writers.table(tmp_path / folder / f"part.{form}", [{"text": text}])
    source = {"path": tmp_path, "stream": stream}
    for where, expected in [
        ("lang = 'en us'", ["b"]),
        ("year < 2024", ["a"]),
        ("day::DATE > DATE '2024-05-01'", ["c"]),
    ]:
        assert texts(source | {"where": where}) == expected
    assert (kept(source, "lang"), kept(source, "year")) == (["de", "en us", "x"], [2023, 2024, None])
    assert kept(source | {"path": tmp_path / "lang=de"}, "day") == [date(2023, 5, 1)]
    assert "reads the column 'language'" in refusal(source | {"where": "language = 'de'"})


def test_a_partition_has_one_type_in_all_folders_and_a_files_own_column_comes_first(tmp_path):
    writers.parquet(tmp_path / "id=007/x=1/a.parquet", text=["a"], x=[5])
    writers.parquet(tmp_path / "id=b/x=1/a.parquet", text=["b"], x=[6])
    assert (kept({"path": tmp_path}, "id"), kept({"path": tmp_path}, "x")) == (["007", "b"], [5, 6])


@pytest.mark.slow
def test_a_delta_tables_partitions_are_columns(tmp_path):
    from deltalake import write_deltalake

    days = [date(2024, 1, 1), date(2025, 1, 1)]
    write_deltalake(
        tmp_path, pa.table({"text": ["a", "b"], "lang": ["é 1", "b"], "day": days}), partition_by=["lang", "day"]
    )
    assert kept({"path": tmp_path, "where": "day < DATE '2024-06-01'"}, "lang") == ["é 1"]


def test_where_chooses_among_partitions_called_split(tmp_path):
    for split in "train", "test":
        writers.parquet(tmp_path / f"split={split}/a.parquet", text=[split])
    assert (texts(tmp_path), texts({"path": tmp_path, "where": "split = 'test'"})) == (["train"], ["test"])


def marked(path, *splits):
    return writers.table(path, [{"text": f"{split} {n}", "split": split} for n, split in enumerate(splits)], 500)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_column_of_training_and_test_rows_is_refused(tmp_path, form, stream):
    source = {"path": marked(tmp_path / f"a.{form}", "train", "Test", "train"), "stream": stream}
    assert texts(source | remedy(refusal(source), "where")) == ["train 0", "train 2"]
    assert len(texts(source | {"split": "all"})) == 3


def test_a_spreadsheets_column_of_splits_may_have_capitals(tmp_path):
    path = writers.write(tmp_path / "a.csv", "Text,Split\na,train\nb,test\n")
    assert texts({"path": path} | remedy(refusal(path), "where")) == ["a"]


def test_test_rows_at_the_end_of_a_large_table_are_refused_before_the_first_step(tmp_path):
    records = [{"text": "x" * 1000, "split": "train" if n < 2990 else "validation"} for n in range(3000)]
    assert "`where: " in refusal(writers.table(tmp_path / "a.jsonl", records))


def test_test_rows_that_no_first_look_finds_are_never_trained_on(tmp_path):
    marked(tmp_path / "a.parquet", *["train"] * 5)
    for number in range(1, 30):
        marked(tmp_path / f"b{number:02}.parquet", "train", "test" if number == 26 else "train")
    marked(tmp_path / "c.parquet", "train")
    assert left_out(pipeline(tmp_path, BYTES)) == {"doubtful_records": 1}
    marked(tmp_path / "b26.parquet", "test", "test")
    with pytest.raises(DataError, match="is in the split 'test'.*`where: "):
        texts(tmp_path)


@pytest.mark.parametrize("splits", [("test", "validation"), ("train", "extra"), ("a", "b")])
def test_a_column_with_one_kind_of_split_needs_no_setting(tmp_path, splits):
    assert len(texts(marked(tmp_path / "a.parquet", *splits))) == 2


def test_a_transform_may_choose_the_split(tmp_path):
    def training_only(record, seed):
        return record if record.pop("split") == "train" else None

    assert texts({"path": marked(tmp_path / "a.jsonl", "test", "train"), "transform": training_only}) == ["train 1"]


@pytest.mark.parametrize("form", ["parquet", "arrow", "jsonl"])
@pytest.mark.parametrize("value", [7, True])
def test_a_kept_number_may_be_null_late(tmp_path, form, value):
    values = [value] * 1500 + [None]
    path = writers.table(tmp_path / f"a.{form}", [{"text": "x" * 50, "n": n} for n in values], 500)
    assert kept({"path": path}, "n") == values
    if form == "parquet":  # Its footer foretells the null, so every batch has a list.
        assert isinstance(run(pipeline({"path": path, "keep": "n"}, BYTES, global_size=999))[0].columns["n"], list)


def test_floats_that_are_null_at_first_have_their_schemas_type(tmp_path):
    path = writers.parquet(tmp_path / "a.parquet", 9999, text=["x"] * 3, n=pa.array([None] * 3, pa.float32()))
    assert run(pipeline({"path": path, "keep": "n"}, BYTES))[0].columns["n"].isnan().all()


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("CAST(text AS INT) > 1", ["2"]),
        ("TRY_CAST(text AS DECIMAL(5, 2)) < 1", ["0"]),
        ("day::DATE > DATE '2024-01-05' - INTERVAL 4 DAY", ["1", "2"]),
        ("good IS TRUE", ["1"]),
        ("good IS NOT FALSE", ["1", "2"]),
        ("2 // n = 2", ["1"]),
        ("2 % n IS NULL", ["0"]),
    ],
)
def test_where_takes_casts_dates_and_truth_tests_and_a_whole_division_by_zero_is_null(tmp_path, where, expected):
    records = [
        {"text": str(n), "n": n, "day": f"2024-01-0{n + 1}", "good": good} for n, good in enumerate([False, True, None])
    ]
    assert texts({"path": writers.table(tmp_path / "a.parquet", records), "where": where}) == expected
