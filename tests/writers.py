"""Writers of every format, made from the formats' descriptions and sharing no code with raypipe."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CODECS = {
    "gz": lambda data: gzip.compress(data, mtime=0),
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "xz": lambda data: lzma.compress(data, preset=0),
    "bz2": bz2.compress,
}


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def flat(documents):
    return list(itertools.chain.from_iterable(documents))


def parquet(path, group_rows=4, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=group_rows)
    return path


def hf_dataset(**columns):
    import datasets  # It takes seconds to import, and few tests need it.

    return datasets.Dataset.from_dict(columns)


def jsonl(path, records):
    return write(path, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))


def table(path, records, group_rows=4):
    """In the format and codec that its name gives."""
    form, *codec = (suffix[1:] for suffix in path.suffixes)
    if form == "jsonl":
        data = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
    elif form == "json":
        data = json.dumps(records, indent=1).encode()
    elif form == "csv":
        writer = csv.DictWriter(text := io.StringIO(), list(records[0]) if records else ["text"])
        writer.writeheader()
        writer.writerows(records)
        data = text.getvalue().encode()
    else:
        columns, sink = pa.Table.from_pylist(records), pa.BufferOutputStream()
        if form == "parquet":
            pq.write_table(columns, sink, row_group_size=group_rows)
        else:
            with (pa.ipc.new_stream if form == "arrow" else pa.ipc.new_file)(sink, columns.schema) as writer:
                writer.write_table(columns, group_rows)
        data = sink.getvalue().to_pybytes()
    return write(path, CODECS[codec[0]](data) if codec else data)


def raw(path, tokens, dtype="<u2"):
    return write(path, np.array(tokens, dtype).tobytes())


def llmq(path, tokens, mask=None, version=2, vocab_size=2000, flag=None):
    flag = int(mask is not None) if flag is None else flag
    header = (b"BIN.TOK\n" + struct.pack("<5i", version, 4, len(tokens), vocab_size, flag)).ljust(1023, b"*") + b"\n"
    bits = b"" if mask is None else np.packbits(np.array(mask, bool), bitorder="little").tobytes()
    return write(path, header + np.array(tokens, "<i4").tobytes() + bits)


def llmc(path, tokens, llama=False):
    magic, version, dtype = (20240801, 7, "<u4") if llama else (20240520, 1, "<u2")
    header = struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0")
    return write(path, header + np.array(tokens, dtype).tobytes())


def megatron(path, documents, dtype="<u2", sentence=None):
    """With `sentence`, documents are stored as sequences of that many tokens."""
    code = {"u1": 1, "i1": 2, "<i2": 3, "<i4": 4, "<i8": 5, "<u2": 8}[dtype]
    step = sentence or 2**30
    split = [[document[at : at + step] for at in range(0, len(document), step)] for document in documents]
    lengths = np.array([len(sequence) for sequence in flat(split)], "<i4")
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    index = np.cumsum([0, *map(len, split)], dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(index))
    write(path.with_suffix(".idx"), header + lengths.tobytes() + starts.tobytes() + index.tobytes())
    return raw(path, flat(documents), dtype)


def datatrove(path, documents, width=2, mask=None, index=True, metadata=True):
    tokens = flat(documents)
    if index:
        raw(path.with_suffix(".ds.index"), np.cumsum([len(document) for document in documents]), "<u8")
    if metadata:
        write(path.with_suffix(".ds.metadata"), f"some|tokenizer|{width}\n{len(tokens)}\n{len(tokens)} T")
    if mask is not None:
        raw(path.with_suffix(".ds.loss"), flat(mask), "u1")
    return raw(path, tokens, f"<u{width}")


def mds(folder, shards, columns, codec=None):
    """`shards` has the records of each. The encodings are str, int, json, and ndarray:int32 for flat lists."""

    def array(ids):
        width = 0 if len(ids) < 256 else 1
        return bytes([4 + width]) + len(ids).to_bytes(1 + width, "little") + np.array(ids, "<i4").tobytes()

    encoders = {"str": str.encode, "int": struct.Struct("<q").pack, "ndarray:int32": array}
    encoders["json"] = lambda value: json.dumps(value).encode()
    names, listed = sorted(columns), []
    header = {"column_encodings": [columns[name] for name in names], "column_names": names}
    header |= {"column_sizes": [8 if columns[name] == "int" else None for name in names], "compression": codec}
    header |= {"format": "mds", "hashes": [], "size_limit": 2**26, "version": 2}

    def sample(record):
        values = {name: encoders[columns[name]](record[name]) for name in names}
        sizes = [len(value) for name, value in values.items() if columns[name] != "int"]
        return np.array(sizes, "<u4").tobytes() + b"".join(values.values())

    for number, records in enumerate(shards):
        parts, name = [json.dumps(header).encode(), *map(sample, records)], f"shard.{number:05}.mds"
        offsets = 4 * (len(records) + 2) + np.cumsum(list(map(len, parts)))
        data = np.array([len(records), *offsets], "<u4").tobytes() + b"".join(parts)
        write(folder / (f"{name}.zstd" if codec else name), CODECS["zst"](data) if codec else data)
        listed.append({"raw_data": {"basename": name}, "zip_data": codec and {"basename": f"{name}.zstd"}})
    write(folder / "index.json", json.dumps({"shards": listed, "version": 2}))
    return folder
