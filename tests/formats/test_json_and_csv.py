"""JSON and CSV as people save them, with every codec."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe import DataError
from raypipe.storage.compression import zstd
from raypipe.util import order_constants
from tests import writers
from tests.support import pipeline, plain, run, texts

TEXTS = ["The kettle, it said; is on.", 'A "quoted" [word] {too}\\', "Two\nlines, naïve 🙂", "007"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def long_window(data):
    options = {zstd.CompressionParameter.window_log: 31}
    compressor = zstd.ZstdCompressor(options=options)
    return compressor.compress(data) + compressor.flush()  # With no size stated, the window stays as it is set.


def in_parallel(data):
    frames = [zstd.compress(half) for half in (data[:50], data[50:])]
    return b"".join(b"\x50\x2a\x4d\x18\4\0\0\0" + len(frame).to_bytes(4, "little") + frame for frame in frames)


CODECS = {
    "": bytes,
    ".gz": gzip.compress,
    ".xz": lzma.compress,
    ".bz2": lambda data: bz2.compress(data[:50]) + bz2.compress(data[50:]),
    ".zst": long_window,
    ".zstd": in_parallel,
}


def as_csv(records, **dialect):
    writer = csv.DictWriter(text := io.StringIO(newline=""), list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


FORMS = {
    "lines.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "one line.json": json.dumps(RECORDS),
    "pretty.json": json.dumps(RECORDS, indent=2, ensure_ascii=False) + "\n",
    "windows.json": "\ufeff" + json.dumps(RECORDS, indent="\t").replace("\n", "\r\n"),
    "array.jsonl": json.dumps(RECORDS, indent=1),
    "objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "commas.csv": as_csv(RECORDS),
    "spreadsheet.csv": "\ufeff" + as_csv(RECORDS, delimiter=";").replace("\n3;", "\n;\r\n\r\n3;") + ";\r\n",
    "hinted.csv": "sep=;\r\n" + as_csv(RECORDS, delimiter=";"),
    "quoted.csv": as_csv(RECORDS, quoting=csv.QUOTE_ALL, lineterminator="\n").replace("\n", "\r\n"),
    "joined.csv": as_csv(RECORDS[:2]) + as_csv(RECORDS[2:]),
    "one column.csv": as_csv([{"text": text} for text in TEXTS]),
    "tabs.tsv": as_csv(RECORDS, delimiter="\t"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_texts(tmp_path, form):
    writers.write(tmp_path / form, FORMS[form])
    assert texts(tmp_path) == TEXTS


@pytest.mark.parametrize("form", ["lines.jsonl", "pretty.json", "commas.csv"])
@pytest.mark.parametrize("suffix", list(CODECS)[1:])
def test_every_codec_gives_them_and_says_when_it_is_cut_short(tmp_path, form, suffix):
    path = writers.write(tmp_path / (form + suffix), CODECS[suffix](FORMS[form].encode()))
    assert texts(path) == TEXTS
    writers.write(path, path.read_bytes()[:-9])
    with pytest.raises(DataError, match=f"{form}{suffix} cannot be read.*[Tt]runcated"):
        texts(path)


@pytest.mark.parametrize("compress", [lzma.compress, bz2.compress, zstd.compress])
def test_no_later_frame_is_lost_in_silence(tmp_path, compress):
    first, second = (compress(json.dumps(record).encode() + b"\n") for record in RECORDS[:2])
    assert texts(writers.write(tmp_path / "padded.jsonl", first + bytes(4) + second + bytes(8))) == TEXTS[:2]
    with pytest.raises(DataError, match="damaged.jsonl cannot be read"):
        texts(writers.write(tmp_path / "damaged.jsonl", first + b"?" + second[1:]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("breaks", [[], ["\n"]])
@pytest.mark.parametrize(
    "dialect", [{}, {"delimiter": "\t"}, {"doublequote": False, "escapechar": "\\", "quoting": csv.QUOTE_ALL}]
)
def test_the_dialect_is_found_wherever_the_sample_ends(tmp_path, seed, breaks, dialect):
    rng, words = random.Random(seed), ["word"] * 20 + ['"said"', "so,", '5"', *breaks]
    stored = ["A " + " ".join(rng.choices(words, k=rng.randint(50, 300))) for _ in range(100)]
    path = writers.write(
        tmp_path / "a.csv", as_csv([{"id": n, "text": text} for n, text in enumerate(stored)], **dialect)
    )
    assert texts(path) == stored


@pytest.mark.parametrize("indent", [None, 2])
def test_one_object_is_one_record(tmp_path, indent):
    assert texts(writers.write(tmp_path / "a.json", json.dumps(RECORDS[2], indent=indent))) == TEXTS[2:3]


TEXT = st.text('ab ,;"\\[]{}\né🙂', min_size=1, max_size=30).filter(lambda text: text.strip(" "))


@given(st.lists(TEXT, min_size=1, max_size=30), st.sampled_from([None, 1]), st.integers(1, 40), st.booleans())
def test_records_are_found_wherever_pieces_end(folder, stored, indent, size, is_compressed):
    records = [{"id": number, "text": text} for number, text in enumerate(stored)]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"PIECE_BYTES": size, "UNCUT_BYTES": 4 * size, "CUT_PIECE_BYTES": 2 * size}.items():
            patch.setattr(order_constants, name, value)
        for name, text in (
            ("a.json", json.dumps(records, indent=indent, ensure_ascii=False)),
            ("a.csv", as_csv(records)),
        ):
            suffix, compress = (".xz", writers.CODECS["xz"]) if is_compressed else ("", bytes)
            assert texts(writers.write(folder() / (name + suffix), compress(text.encode())), seq_len=128) == stored


def test_a_read_may_end_anywhere_in_or_between_the_records_of_an_array(tmp_path):
    """With byte-order marks between its records, an array is searched record by record, in reads of 256 KiB.

    The column `id` is so long that each read ends one byte further into the end of a record.
    """
    data, end = "[\ufeff{".encode(), '","text":"\\"é"},\n\ufeff{'.encode()
    for cut in range(len(end)):
        data = (data + b'"id":"').ljust((cut + 1) * 2**18 - cut, b"x") + end
    path = writers.write(tmp_path / "a.json", data + b'"text":"last"}]')
    assert texts(path, seq_len=8) == ['"é'] * len(end) + ["last"]


def test_indentation_and_line_ends_do_not_change_the_order(tmp_path, monkeypatch):
    monkeypatch.setattr(order_constants, "PIECE_BYTES", 200)
    records = [{"text": f"Text number {number}"} for number in range(300)]
    saved = [json.dumps(records, indent=1), json.dumps(records, indent=8).replace("\n", "\r\n")]
    paths = [writers.write(tmp_path / f"{number}/a.json", text) for number, text in enumerate(saved)]
    first, second = (list(map(plain, run(pipeline(path, {"type": "byte"}, window_bytes=2000)))) for path in paths)
    assert first == second


def test_an_array_is_counted_without_holding_it(tmp_path):
    path = writers.write(tmp_path / "a.json", json.dumps([{"text": "x" * 20_000}] * 2000))
    tracemalloc.start()
    try:
        assert pipeline(path, {"type": "byte"}).num_samples == 2000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", 'text\tid\n"Hi" she said\t1\n5" wide\t2\n', ['"Hi" she said', '5" wide']),
        ("a.tsv", "text\nDear Bob,\na, b\n", ["Dear Bob,", "a, b"]),
        ("a.csv", "id,text\n1,'tis so\n2,the dogs'\n#3,kept\n", ["'tis so", "the dogs'", "kept"]),
        ("a.csv", 'id,text\n1,"a \\"b\\", c:\\dir"\n', ['a "b", c:\\dir']),
        ("a.csv", "id, text,,\r1,NULL,,\r2,1e3\t,,\r", ["NULL", "1e3\t"]),
        ("a.csv", "id,text\n" + "1,plain\n" * 9000 + '2,"late, quoted"\n', [*["plain"] * 9000, "late, quoted"]),
        ("a.csv", 'Id, Text\n1, "a, b"\n2, c\n', ["a, b", "c"]),
        ("a.jsonl", '{"text": "a\\ud83d b \\\\ud83d \\uD83D\\uDE42 \\ude42"}', ["a\ufffd b \\ud83d 🙂 \ufffd"]),
        ("a.json", b'[{"text": "cut \xed\xa0\xbd"}]', ["cut \ufffd"]),
    ],
    ids=[
        "bare quotes",
        "one column",
        "apostrophes",
        "backslashes",
        "untidy",
        "late quotes",
        "typed",
        "surrogates",
        "raw surrogate",
    ],
)
def test_text_stays_text(tmp_path, name, content, expected):
    assert texts(writers.write(tmp_path / name, content)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "a.json is truncated: its JSON array has no closing"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b', "a.json, line 3, is not valid JSON.*truncated"),
        ("a.json", '[\n{"text": "a"},\n{\n"text" "b"},\n{"text": "and some more"}]', "line 4, is not valid JSON .Exp"),
        ("a.json", '["a", "b"]', "a.json, line 1, holds a str. Each record should be an object"),
        ("a.jsonl", '[{"text": "a"}]\n[{"text": "b"}]\n', "line 2, follows the end of a JSON array"),
        ("a.json", '{\n"data": [{"text": "a"}]\n}', r"has no column.*Its columns are \['data'\].*lists the records"),
        ("a.json", '[\n{"text": "a"},\n\n{"text": 7}]', r"record 1 \(line 4\), has 7 under 'text'"),
        ("a.json", "[" * 100_000, "a.json, line 1, starts JSON that cannot be read"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,b,c\n3,d\n', "a.csv, line 4, has 3 fields, but the first row names 2"),
        ("a.csv", "id,text\n1,a\nb\n3,d\n", "a.csv, line 3, has 1 fields"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "a.csv, line 3, is not valid CSV.*quote left open"),
        ("a.csv", "id,text\n1,café\n".encode("cp1252"), "a.csv, line 2, has a field that is not UTF-8"),
        ("a.csv", "id,text\n1,a\n".encode("utf-16"), "a.csv is UTF-16"),
        ("a.csv", "My texts,\nid,text\n1,a\n", "If the first row is a title"),
        ("a.csv", "text,text\na,b\n", "several columns called 'text'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_names_the_true_cause(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        texts(writers.write(tmp_path / name, content))


def test_a_lone_surrogate_in_a_binary_column_or_a_text_file_is_named(tmp_path):
    data = "cut \ud83d".encode(errors="surrogatepass")
    for path in writers.parquet(tmp_path / "a.parquet", text=pa.array([data])), writers.write(tmp_path / "a.txt", data):
        with pytest.raises(DataError, match="at byte 4: it has a lone surrogate"):
            texts(path)


def after_many_sound_lines(folder, lines):
    """A file's first thousand records are also parsed apart, to find its columns."""
    sound = b'{"text": "sound"}\n'
    return writers.write(folder / "a.jsonl", sound * 1000 + lines + b"\n" + sound)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (rb'{"text": "a \ud83d b"}', ["a \ufffd b"]),
        (rb'{"text": "a \ude00 b"}', ["a \ufffd b"]),
        (rb'{"text": "a \u0000 b"}', ["a \0 b"]),
        (b'{"text": "a", "text": "b"}', ["b"]),
        (b'{"text": null}', []),
        (b'{"title": "a"}', []),
    ],
)
def test_odd_records_are_read(tmp_path, line, expected):
    assert texts(after_many_sound_lines(tmp_path, line))[1000:-1] == expected


@pytest.mark.parametrize(
    "lines",
    [
        b'{"text": "a \t b"}',
        b'{"text": "caf\xe9"}',
        b'{"text": "a", "title": "caf\xe9"}',
        b'{"text": "a"}{"text": "b"}',
        b'{"text": "a"} {"text": "b"}\n{"text":\n"c"}',
        b'{"text": "a",}',
        b'{"text": "a", "meta": [1, nulu]}',
        b'{"text": 7}',
        b'{"text": ["a"]}',
        b'["a"]',
        pytest.param(b'{"text": "a", "meta": %s}' % (b"[" * 10**5 + b"]" * 10**5), id="deep"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, lines):
    with pytest.raises(DataError, match="line 1001"):
        texts(after_many_sound_lines(tmp_path, lines))
