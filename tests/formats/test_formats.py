"""Every format, read as its writers mean it."""

import gzip
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from raypipe.sources.shard import Shard
from raypipe.util import order_constants
from tests import writers
from tests.support import GPT2, documents, left_out, numbered, pipeline, random_lengths, steps

X = -100
STORED = numbered(random_lengths(40, 9), first=65_300)  # Beyond int16, within uint16.
TEXTS = ["plain", "naïve 你好 🙂", 'two\nlines, "quoted"', "2024-01-01", "line\u2028separator", "x" * 500] * 3
BYTES = {"type": "byte", "add_eos": False}


def texts(source, **settings):
    return [bytes(ids).decode() for ids in documents(source, BYTES, **settings)]


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def arrow_stream(path, table):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


def lines(column, values):
    return "".join(json.dumps({column: value}, ensure_ascii=False) + "\n" for value in values).encode()


TABLES = {
    "parquet": lambda path, column, values: writers.parquet(path / "a.parquet", **{column: values}),
    "arrow file": lambda path, column, values: feather.write_feather(
        pa.table({column: values}), path / "a.feather", chunksize=7
    ),
    "arrow stream": lambda path, column, values: arrow_stream(path / "a.arrow", pa.table({column: values})),
    "save_to_disk": lambda path, column, values: writers.hf_dataset(**{column: values}).save_to_disk(
        path, num_shards=3
    ),
    "to_parquet": lambda path, column, values: writers.hf_dataset(**{column: values}).to_parquet(path / "a.parquet"),
    "pandas": lambda path, column, values: pa.table({column: values}).to_pandas().to_parquet(path / "a.parquet"),
    "jsonl": lambda path, column, values: writers.write(path / "a.jsonl", lines(column, values)),
    "json": lambda path, column, values: writers.write(path / "a.json", lines(column, values)),
    "gzip": lambda path, column, values: writers.write(path / "a.json.gz", gzip.compress(lines(column, values))),
    "gzip members": lambda path, column, values: writers.write(
        path / "a.jsonl.gz", b"".join(gzip.compress(lines(column, [value])) for value in values)
    ),
    "zstd frames": lambda path, column, values: writers.write(
        path / "a.jsonl.zst", b"".join(zstd(lines(column, [value])) for value in values)
    ),
}
TABLE_NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] * (name in ("save_to_disk", "to_parquet"))) for name in TABLES
]
INDEXED = {
    "megatron uint16": lambda path: writers.megatron(path / "a.bin", STORED),
    "megatron int32 sentences": lambda path: writers.megatron(path / "a.bin", [[], *STORED, []], "<i4", sentence=2),
    "megatron int64": lambda path: writers.megatron(path / "a.bin", STORED, "<i8"),
    "datatrove": lambda path: writers.datatrove(path / "a.ds", STORED),
    "datatrove wide": lambda path: writers.datatrove(path / "a.ds", STORED, 4),
    "datatrove no metadata": lambda path: writers.datatrove(path / "a.ds", STORED, 4, metadata=False),
}


@pytest.mark.parametrize("window_bytes", [64, 2**25])
@pytest.mark.parametrize("name", [*TABLE_NAMES, *INDEXED])
def test_every_format_that_keeps_boundaries_gives_the_same_documents(tmp_path, name, window_bytes):
    TABLES[name](tmp_path, "input_ids", STORED) if name in TABLES else INDEXED[name](tmp_path)
    assert documents(tmp_path, window_bytes=window_bytes) == STORED


@pytest.mark.parametrize("name", TABLE_NAMES)
def test_every_table_gives_the_same_text_and_counts_nulls_and_empties(tmp_path, name):
    TABLES[name](tmp_path, "text", [None, *TEXTS, ""])
    assert texts(tmp_path) == TEXTS
    assert left_out(pipeline(tmp_path, BYTES)) == {"empty_records": 2}


def npy(path, array):
    np.save(path, array)
    return path


FLAT = {
    "llmq 1": lambda path, ids: writers.llmq(path / "a.bin", ids, version=1),
    "llmq 2": lambda path, ids: writers.llmq(path / "a.bin", ids),
    "llmq before masks": lambda path, ids: writers.llmq(path / "a.bin", ids, flag=0x2A2A2A2A),
    "llm.c gpt-2": lambda path, ids: writers.llmc(path / "a.bin", ids),
    "llm.c llama-3": lambda path, ids: writers.llmc(path / "a.bin", ids, llama=True),
    "datatrove no index": lambda path, ids: writers.datatrove(path / "a.ds", [ids], index=False),
    "numpy": lambda path, ids: npy(path / "a.npy", np.array(ids, "uint16")),
    "numpy big-endian": lambda path, ids: npy(path / "a.npy", np.array(ids, ">i8")),
    "nanogpt": lambda path, ids: {"path": writers.raw(path / "train.bin", ids), "dtype": "uint16"},
    "olmo": lambda path, ids: {"path": writers.raw(path / "a.npy", ids, "<u4"), "dtype": "uint32"},
}


@pytest.mark.parametrize("name", FLAT)
def test_every_flat_format_gives_the_same_chunks(tmp_path, name):
    ids = writers.flat(STORED)
    chunks = documents(FLAT[name](tmp_path, ids), seq_len=16, window_bytes=64)
    assert chunks == [ids[start : start + 16] for start in range(0, len(ids), 16)]


def olmo(path, ids, mask, names):
    writers.raw(path / names[1], mask, "u1")
    writers.raw(path / names[0], ids)
    return {"path": path / "*.npy", "dtype": "uint16"}


@pytest.mark.parametrize(
    "write",
    [
        lambda path, ids, mask: writers.llmq(path / "a.bin", ids, mask),
        lambda path, ids, mask: writers.datatrove(path / "a.ds", [ids], mask=[mask]),
        lambda path, ids, mask: writers.datatrove(path / "a.ds", [ids], mask=[mask], index=False),
        lambda path, ids, mask: olmo(path, ids, mask, ["input_ids.npy", "label_mask.npy"]),
        lambda path, ids, mask: olmo(path, ids, mask, ["token_ids_part_0000.npy", "labels_mask_part_0000.npy"]),
        lambda path, ids, mask: {"path": writers.jsonl(path / "a.jsonl", [{"input_ids": ids, "m": mask}]), "mask": "m"},
    ],
)
def test_a_mask_entry_describes_its_own_token(tmp_path, write):
    source = write(tmp_path, [10, 11, 20, 21, 99, 0, 0, 0, 12, 22, 99], [0, 0, 1, True, 1, 0, 0, 0, 0, 1, 1])
    found = documents(source, key="labels", seq_len=4, overlong="split", labels="shifted", window_bytes=1)
    assert found == [[X, 20, 21, 99], [X, X, X, X], [22, 99, X]]


def test_a_numpy_matrix_has_a_document_in_each_row(tmp_path):
    assert documents(npy(tmp_path / "a.npy", np.arange(6).reshape(2, 3))) == [[0, 1, 2], [3, 4, 5]]


def test_ids_never_wrap(tmp_path):
    ids = [0, 65535, 65536, 2**31, 2**32 - 1]
    sources = [
        {"path": writers.raw(tmp_path / "a.bin", ids, "<u4"), "dtype": "uint32"},
        writers.llmc(tmp_path / "b.bin", [7]),
    ]
    assert documents(sources, key="labels", labels="same_position") == [ids, [7]]


def test_offsets_beyond_32_bits_in_files_that_are_never_read_whole(tmp_path):
    size = 2**33  # Sparse, so it takes no room.
    with (tmp_path / "a.bin").open("wb") as file:
        file.seek(size)
        file.write(np.array([7, 8, 9], "<u2").tobytes())

    class Last:
        def __init__(self, index):
            self.indices = lambda epoch: [index]

    assert documents({"path": tmp_path, "dtype": "uint16"}, seq_len=4, sampler=Last(size // 8)) == [[7, 8, 9]]
    count = 2**16
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count + 1, count + 2)
    arrays = np.array([2**16] * count + [3], "<i4"), np.arange(count + 1) * 2**17, np.arange(count + 2)
    writers.write(tmp_path / "a.idx", header + b"".join(array.tobytes() for array in arrays))
    assert documents(tmp_path, sampler=Last(count)) == [[7, 8, 9]]


def test_megatron_is_named_by_its_prefix_too(tmp_path):
    writers.megatron(tmp_path / "web_text_document.bin", STORED)
    assert documents(tmp_path / "web_text_document") == STORED


LISTS = [pa.list_(pa.int8()), pa.large_list(pa.uint64()), pa.list_(pa.uint16(), 2), pa.list_view(pa.int32())]
STRINGS = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int32(), pa.string())]


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_column_types_may_differ_between_files(tmp_path, suffix):
    def write(name, **columns):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        table = pa.table({"other": pa.array(["a", "b", "a"]).dictionary_encode()} | columns)
        (pq.write_table if suffix == "parquet" else lambda t, p: arrow_stream(p, t))(
            table, tmp_path / f"{name}.{suffix}"
        )

    for number, datatype in enumerate(LISTS):
        write(f"ids/{number}", input_ids=pa.array([[1, 2], [5, 6], [3, 4]], datatype))
    for number, datatype in enumerate(STRINGS):
        write(f"text/{number}", text=pa.array(["é", None, "b"], datatype))
    write("ids/null", input_ids=pa.nulls(3))
    write("ids/empty", input_ids=[[], [], None])
    write("text/null", text=pa.nulls(3))
    assert documents(tmp_path / "ids") == [[1, 2], [5, 6], [3, 4]] * len(LISTS)
    assert texts(tmp_path / "text") == ["é", "b"] * len(STRINGS)


def test_columns_are_found_in_a_fixed_order_or_by_name(tmp_path):
    path = writers.parquet(tmp_path / "a.parquet", text=["a"], input_ids=[[1]], content=["b"], ids=[[2]])
    assert documents(path, BYTES) == [[1]]
    assert documents({"path": path, "text": "content"}, BYTES) == [[98]]
    assert documents({"path": path, "tokens": "ids"}) == [[2]]


def test_text_files_are_one_document_each_however_they_were_saved(tmp_path):
    writers.write(tmp_path / "1.txt", "é\nb\n")
    writers.write(tmp_path / "2.TXT", "\ufeffé\r\nb\r\n")
    writers.write(tmp_path / "3.txt.gz", gzip.compress("é\nb\n".encode()))
    writers.write(tmp_path / "opossum.txt", "PAR1 is only a word")
    writers.write(tmp_path / "README.txt", "notes")
    writers.write(tmp_path / "code/a.py", "pass")
    assert texts(tmp_path) == ["é\nb\n"] * 3 + ["PAR1 is only a word"]
    assert texts({"path": tmp_path / "code", "format": "text"}) == ["pass"]


@pytest.mark.parametrize(
    "save",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \n\n"),
        lambda data: data.rstrip(),
    ],
)
def test_json_lines_as_people_save_them_give_the_very_same_stream(tmp_path, monkeypatch, save):
    monkeypatch.setattr(order_constants, "PIECE_BYTES", 100)
    data = lines("text", TEXTS * 10)
    clean, saved = (
        writers.write(tmp_path / "clean/a.jsonl", data),
        writers.write(tmp_path / "saved/a.jsonl", save(data)),
    )
    assert steps(pipeline(saved, BYTES, seq_len=99, window_bytes=999)) == steps(
        pipeline(clean, BYTES, seq_len=99, window_bytes=999)
    )


def test_json_keys_may_vary(tmp_path):
    records = [{"id": 1}, {"text": "a", "id": "x"}, {"meta": {"deep": [1]}, "text": "b"}, None]
    path = writers.jsonl(tmp_path / "a.jsonl", records)
    assert texts(path) == ["a", "b"]
    assert left_out(pipeline(path, BYTES)) == {"empty_records": 2}


@pytest.mark.parametrize("name", ["parquet", "arrow file", "gzip", "zstd frames"])
def test_a_part_too_large_to_hold_is_cut_with_one_warning(tmp_path, monkeypatch, caplog, name):
    monkeypatch.setattr(order_constants, "UNCUT_BYTES", 800)
    monkeypatch.setattr(order_constants, "CUT_PIECE_BYTES", 800 // 2)
    monkeypatch.setattr(order_constants, "PIECE_BYTES", 100)
    many = [f"{number:0200}" for number in range(50)]
    for part in "ab":
        (tmp_path / part).mkdir()
        TABLES[name](tmp_path / part, "text", many)
    read, sizes = Shard.load, []
    monkeypatch.setattr(Shard, "load", lambda self, start, stop: sizes.append(stop - start) or read(self, start, stop))
    assert texts(tmp_path, window_bytes=500) == many * 2
    assert max(sizes) <= 2
    assert caplog.text.count("raypipe prepare") == 1


def test_repeated_text_is_planned_at_its_decoded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(order_constants, "UNCUT_BYTES", 10**6)
    monkeypatch.setattr(order_constants, "CUT_PIECE_BYTES", 10**6 // 2)
    repeats = ["x" * 5000] * 600
    writers.parquet(tmp_path / "a.parquet", 300, before=repeats, text=repeats, messages=[[{"role": "é"}]] * 600)
    (found,) = pipeline({"path": tmp_path, "text": "text"}, BYTES)._plan()[0].shards
    assert (found.file.size < 50_000, found.groups.tolist()) == (True, [[100, 500_000]] * 6)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_one_label_for_each_record_is_not_a_labels_column(tmp_path, name):
    writers.parquet(tmp_path / "a.parquet", input_ids=[[1, 2]], labels=[0])
    writers.jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2], "labels": 0}])
    assert documents(tmp_path / name, key="labels") == [[X, 2]]


@pytest.mark.model
def test_a_nested_column_in_a_row_group_too_large_to_hold_repeats_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(order_constants, "UNCUT_BYTES", 800)
    monkeypatch.setattr(order_constants, "CUT_PIECE_BYTES", 800 // 2)
    chats = [[{"role": "assistant", "content": f"{number:0200}"}] for number in range(50)]
    tokenizer = {"path": GPT2, "chat_template": "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"}
    source = pipeline(writers.parquet(tmp_path / "a.parquet", 50, messages=chats), tokenizer)
    assert len(source._plan()[0].shards[0].groups) > 20
    found = documents(tmp_path, tokenizer, window_bytes=500)
    assert [int(source.tokenizer.decode(ids[:-1])) for ids in found] == list(range(50))
