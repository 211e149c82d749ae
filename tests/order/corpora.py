"""Corpora that are large enough to meet every constant of the order. They are sparse or repetitive, so quick to write.

The pinned digests rest on these files, so they must never change.
"""

import os
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests import writers

MIB = 2**20


def lengths(count, longest, salt=0):
    """Irregular, and the same with every version of Python and NumPy."""
    return 1 + (np.arange(count) + salt) * 7919 % longest


def zeros(path, size, head=b""):
    with writers.write(path, head).open("ab") as file:
        file.truncate(len(head) + int(size))


def megatron(folder):
    """150 MB, with documents of another mean length in each file."""
    for number, (count, longest) in enumerate([(20_000, 3000), (9000, 6007), (25_000, 1500)]):
        sizes = lengths(count, longest).astype("<i4")
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1)
        tables = sizes, 2 * (np.cumsum(sizes, dtype="<i8") - sizes), np.arange(count + 1, dtype="<i8")
        writers.write(folder / f"{number}.idx", header + b"".join(table.tobytes() for table in tables))
        zeros(folder / f"{number}.bin", 2 * sizes.sum())


def datatrove(folder):
    for number, longest in enumerate([2000, 4500]):
        ends = np.cumsum(lengths(12_000, longest))
        writers.raw(folder / f"{number}.ds.index", ends, "<u8")
        zeros(folder / f"{number}.ds", 2 * ends[-1])


def llmq(folder):
    for number, count in enumerate([11_000_003, 9_000_000]):
        header = (b"BIN.TOK\n" + struct.pack("<5i", 2, 4, count, 0, 0)).ljust(1024, b"*")
        zeros(folder / f"{number}.bin", 4 * count, header)


def llmc(folder):
    for number, count in enumerate([21_000_003, 19_000_000]):
        zeros(folder / f"{number}.bin", 2 * count, struct.pack("<3i", 20240520, 1, count).ljust(1024, b"\0"))


def raw(folder):
    zeros(folder / "0.bin", 150_000_002)


def matrix(folder):
    np.lib.format.open_memmap(folder / "0.npy", "w+", "<u2", (30_000, 1300))


def _id_lists(count, salt):
    offsets = np.append(0, np.cumsum(lengths(count, 3000, salt)))
    buffers = [None, pa.py_buffer(offsets)]
    values = pa.Array.from_buffers(pa.uint16(), offsets[-1], [None, pa.py_buffer(bytes(2 * offsets[-1]))])
    return pa.LargeListArray.from_buffers(pa.large_list(pa.uint16()), count, buffers, children=[values])


def _linked(path, copies):
    for number in range(1, copies):
        os.link(path, path.with_name(f"{number}-{path.name}"))


def parquet_ids(folder):
    """Row groups of about 9 MB, so that a window of eight is two tasks."""
    pq.write_table(pa.table({"input_ids": _id_lists(3100, 0)}), folder / "a.parquet", row_group_size=1500)
    pq.write_table(pa.table({"input_ids": _id_lists(1600, 1)}), folder / "b.parquet")
    _linked(folder / "b.parquet", 13)


def parquet_text(folder):
    """One row group of 270 MiB, which is past the cut, beside small ones."""
    words = pa.array(["a" * size for size in lengths(50, 60_000).tolist()])
    for name, count, group in ("huge", 10_150, None), ("small", 900, 50):
        text = pa.DictionaryArray.from_arrays(pa.array(np.arange(count) * 7 % 50), words)
        table = pa.table({"text": text})
        pq.write_table(table, folder / f"{name}.parquet", group, store_schema=False, dictionary_pagesize_limit=4 * MIB)


def arrow(folder):
    table = pa.table({"input_ids": _id_lists(2000, 0)})
    for name, new in ("file", pa.ipc.new_file), ("stream", pa.ipc.new_stream):
        with new(str(folder / f"{name}.arrow"), table.schema) as writer:
            for start in range(0, 2000, 250):
                writer.write_table(pa.table({"input_ids": _id_lists(250, start)}))
        _linked(folder / f"{name}.arrow", 7)


def lance(folder):
    """Its rows' mean size depends much on which of them are measured. An object is read in the same way."""
    import lance

    sizes = [size + n + 20_000 * (100 < n % 281 < 130) for n, size in enumerate(lengths(9000, 3001).tolist())]
    lance.write_dataset(pa.table({"text": ["a" * size for size in sizes]}), folder)


def mds(folder):
    for page, codec in ("b", None), ("c", "zstd"):
        records = [{"text": "a" * (size % 300), "page": page * size} for size in lengths(1000, 40_000).tolist()]
        writers.mds(folder / page, [records[:300], records[300:]] * 2, {"text": "str", "page": "str"}, codec)


def _lines(count, salt):
    """Nearly all of a line is a column that is not read."""
    sizes = lengths(count, 40_000, salt).tolist()
    return b"".join(b'{"text": "%s", "page": "%s"}\n' % (b"a" * (size % 300), b"b" * size) for size in sizes)


def jsonl(folder):
    writers.write(folder / "a.jsonl", _lines(1000, 0))
    _linked(folder / "a.jsonl", 4)


def jsonl_gzip(folder):
    """One file of 267 MiB of lines, which is past the cut, beside small ones. Gzip members may follow each other."""
    member = zlib.compress(_lines(100, 0), wbits=31)
    writers.write(folder / "huge.jsonl.gz", member * 140)
    writers.write(folder / "small.jsonl.gz", member)
    _linked(folder / "small.jsonl.gz", 16)


def pairs(folder):
    """Some are too long, some have an empty side, and every 97th has equal sides."""
    sizes = zip(*(lengths(6000, longest, longest).tolist() for longest in (400, 1100, 900)))
    records = [
        {
            "prompt": "p" * prompt,
            "chosen": "c" * (chosen - 1),
            "rejected": "r" * rejected if n % 97 else "c" * (chosen - 1),
        }
        for n, (prompt, chosen, rejected) in enumerate(sizes)
    ]
    _linked(writers.jsonl(folder / "a.jsonl", records), 7)


def text(folder):
    for number, size in enumerate(lengths(5, 1191).tolist()):
        writers.write(folder / f"{number}.txt", b"a" * (MIB + 999 * size))
        _linked(folder / f"{number}.txt", 9)


def jsonl_stored(folder):
    """Gzip that compresses nothing, so that the files have the same sizes with every version of zlib."""
    for number in range(3):
        data = _lines(150 + 40 * number, number)
        parts = [data[start : start + 60_000] for start in range(0, len(data), 60_000)]
        blocks = (struct.pack("<BHH", part is parts[-1], len(part), len(part) ^ 0xFFFF) + part for part in parts)
        trailer = struct.pack("<II", zlib.crc32(data), len(data))
        writers.write(folder / f"{number}.jsonl.gz", b"\x1f\x8b\x08" + bytes(7) + b"".join(blocks) + trailer)
        _linked(folder / f"{number}.jsonl.gz", 7)


def csv(folder):
    rows = (b'%s,"%s"\r\n' % (b"a" * (size % 300), b"b" * size) for size in lengths(1000, 40_000).tolist())
    _linked(writers.write(folder / "a.csv", b"text,page\r\n" + b"".join(rows)), 4)


def json_array(folder):
    _linked(writers.write(folder / "a.json", b"[%s]" % b",".join(_lines(1000, 0).splitlines(keepends=True))), 4)


def jsonl_zstd(folder):
    _linked(writers.write(folder / "a.jsonl.zst", writers.CODECS["zst"](_lines(200, 0))), 24)
