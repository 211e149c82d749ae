"""JSON and CSV are found and parsed many records at a time. That must agree with reading them one by one."""

import csv
import io
import json
import random

import pyarrow as pa
import pytest

from raypipe import DataError
from raypipe.config import StorageConfig
from raypipe.errors import refuse
from raypipe.formats.csv_records import CsvRows
from raypipe.formats.json_records import JsonLines, JsonValues
from raypipe.formats.slices import Place
from raypipe.formats.tables.values import look_up
from raypipe.storage.listing import list_path
from tests.support import texts

WORDS = [*'ab \t,;"\\{}[]:n', "\n", "\r\n", "é", "語", "null", "text", '\\"', "\\\\"]
FLAWS = [*(bytes([byte]) for byte in b'"\\{}[],\n\r n\0\xff'), b"", b"\xef\xbb\xbf", b"\\ud800", b"\n\n", b"id,text\n"]


class Trickle(io.BytesIO):
    """Gives a few bytes at a time, so that reads end anywhere in a record."""

    def __init__(self, data, most):
        super().__init__(data)
        self.most = most

    def readinto(self, target):
        return super().readinto(memoryview(target)[: self.most])


def some_records(rng):
    def text():
        return "".join(rng.choices(WORDS, k=rng.choice([0, 1, 3, 12])))

    numbers = rng.choice([[1, 2], [0.5, 2.0], [0.5, 2], [True, None], [None, 2**63], ["a", None]])
    return [{"id": rng.choice(numbers), "text": text(), "meta": {"id": rng.choice(numbers)}} for _ in range(12)]


def write(form, records, rng):
    end, is_ascii = rng.choice(["\n", "\r\n"]), rng.random() < 0.5
    if form == "csv":
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(file := io.StringIO(newline=""), lineterminator=end, quoting=quoting)
        writer.writerows([("id", "text"), *((record["id"], record["text"]) for record in records)])
        return file.getvalue()
    if form == "array":
        return json.dumps(records, indent=rng.choice([None, 2]), ensure_ascii=is_ascii).replace("\n", end)
    indent = 1 if form == "objects" else None
    return "".join(json.dumps(record, indent=indent, ensure_ascii=is_ascii) + end for record in records)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except ValueError as error:
        return str(error)


def listed(finder, records):
    found = []
    try:
        found.extend((line, outcome(finder.parse, text), *rest) for line, text, *rest in records)
    except DataError as error:
        found.append(str(error))
    return found


def one_by_one(runs):
    for run in runs:
        yield from zip(run.lines, run.texts.to_pylist(), run.sizes, run.stops, run.next_lines)


@pytest.mark.parametrize("form", ["lines", "array", "objects", "csv"])
def test_many_records_at_once_are_those_that_are_found_one_by_one(tmp_path, form):
    (tmp_path / "a.csv").write_bytes(head := b'id,text\n1,"a, b"\n')
    (file,) = list_path(str(tmp_path), StorageConfig(), refuse).files
    finders = {"lines": JsonLines(file, None), "csv": CsvRows(file, None, head)}
    finder, compared = finders.get(form) or JsonValues(file, None, is_array=form == "array"), 0
    for seed in range(150):
        rng = random.Random(seed)
        data = bytearray(("\ufeff" * (seed % 7 == 0) + write(form, some_records(rng), rng)).encode())
        for _ in range(seed % 3):
            data[(at := rng.randrange(len(data))) : at + rng.randrange(2)] = rng.choice(FLAWS)
        expected = listed(finder, finder.find(io.BufferedReader(io.BytesIO(data)), 1, True))
        runs = []
        found = finder.find_all(io.BufferedReader(Trickle(data, rng.choice([90, 10**4]))), Place())
        assert listed(finder, one_by_one(runs.append(run) or run for run in found)) == expected, seed
        for run in runs:
            if columns := finder.parse_columns(run.texts, {"text": pa.large_string()}, ["id", "meta.id", "absent"]):
                records, compared = list(map(finder.parse, run.texts.to_pylist())), compared + len(run)
                for name, column in columns.items():
                    assert repr(column.to_pylist()) == repr([look_up(record, name) for record in records]), seed
    assert compared > 200


@pytest.mark.parametrize("stream", [False, True])
def test_files_that_are_parsed_together_keep_their_own_columns_and_partitions(tmp_path, stream):
    for number, header in enumerate(["text,n", "text,n", "n,text"]):
        (folder := tmp_path / f"part={number}").mkdir()
        rows = [{"text": f"text {number} {n}", "n": n} for n in range(3)]
        lines = [",".join(str(row[name]) for name in header.split(",")) for row in rows]
        (folder / "a.csv").write_text("\n".join([header, *lines]))
    source = {"path": str(tmp_path), "stream": stream}
    assert sorted(texts(source | {"where": "n = 1"})) == ["text 0 1", "text 1 1", "text 2 1"]
    assert sorted(texts(source | {"where": "n = part"})) == ["text 0 0", "text 1 1", "text 2 2"]


@pytest.mark.parametrize("neighbours", [[], [5]])
def test_a_null_is_judged_alike_whatever_its_neighbours_hold(tmp_path, neighbours):
    records = [{"text": "null", "n": None}, *({"text": "number", "n": n} for n in neighbours)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert "null" in texts({"path": str(tmp_path), "where": "coalesce(n, '3.4') > '3'"})


def test_an_array_may_start_with_null(tmp_path):
    (tmp_path / "a.json").write_text('[null, {"text": "a"}, null, {"text": "b"}]')
    assert texts(str(tmp_path / "a.json")) == ["a", "b"]
