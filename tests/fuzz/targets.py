"""Each target makes sound input, and gives a function that reads one mutation of it and checks the result."""

import hashlib
import itertools
import json
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.config import SourceConfig
from raypipe.formats.parquet import lists as parquet_pages
from raypipe.formats.parquet import pages
from raypipe.formats.records import ReadSettings
from raypipe.formats.slices import Place
from raypipe.formats.tables import thrift
from raypipe.sources.source import open_source
from raypipe.util.documents import Documents
from tests import writers
from tests.formats import mosaic
from tests.fuzz.mutations import mutate_bytes, mutate_json, mutate_value
from tests.indexing import index
from tests.loader.test_positions import KINDS, make, state_at
from tests.support import numbered, pipeline, rows_of

DOCUMENTS = numbered([3, 70, 1, 1, 20, 9, 2, 14])
IDS = writers.flat(DOCUMENTS)
TEXTS = ["one", "two" * 30, "one", None, "", "é", "one", "three"]


def read(path, **settings):
    """Each record's ids, or its text."""
    (shard, *_) = open_source(ReadSettings(SourceConfig(path=str(path), **settings), 16, -100)).shards
    if settings.get("stream"):
        slices, reader = [], shard.open(Place())
        while taken := shard.take(reader, 99):
            if taken[-1].damage:
                raise taken[-1].damage
            slices += taken
        parts = [one.read() for one in slices]
    else:
        if shard.format == "parquet":  # Files as small as these never need it.
            assert all(size >= 0 for size, _ in shard.opened().measure_parts())
        offsets = np.cumsum([0, *([shard.num_samples] if shard.groups is None else shard.groups[:, 0])]).tolist()
        parts = [shard.read(start, stop) for start, stop in itertools.pairwise(offsets) if stop > start]
    return [record for part in parts for record in _records(part)]


def _records(part):
    if isinstance(part, Documents):
        return [part.tokens[start:stop].tolist() for start, stop in itertools.pairwise(part.offsets)]
    return part["text"].to_pylist()


def thrift_structs(folder):
    sound = {1: 5, 2: thrift.I64(2**40), 3: b"name", 5: [{1: [1, 2, 3]}, {2: {4: b""}}], 9: {1: 0}}

    def attempt(rng):
        reader = thrift.Parser(data := mutate_bytes(rng, thrift.encode(sound)))
        with suppress(*thrift.ERRORS):
            found = reader.struct()
            assert reader.at <= len(data)
            assert found == sound or not data.startswith(thrift.encode(sound))

    return attempt


def tables(folder, files, read_with_arrow):
    """Arrow's own reader is asked only about what raypipe reads, as it may crash on the rest."""
    numbers = itertools.count()

    def attempt(rng):
        suffix, column, data = rng.choice(files)
        path = folder / f"{next(numbers)}.{suffix}"  # What is learnt of a file is cached by its name.
        path.write_bytes(mutate_bytes(rng, data))
        try:
            found = read(path, stream=rng.random() < 0.3, **{"text" if column == "text" else "tokens": column})
            with suppress(OSError, ValueError, pa.ArrowException):
                expected = [
                    each.decode() if isinstance(each, bytes) else each for each in read_with_arrow(path, column)
                ]
                assert [each or None for each in found] == [each or None for each in expected]
        finally:
            path.unlink()

    return attempt


def parquet(folder):
    # So that files as small as these take the quick way.
    parquet_pages._LEAST_VALUES = parquet_pages._LEAST_ROW_VALUES = 0
    pages._LEAST_PAGE_VALUES = 1
    files = []
    for (column, values), codec, version, plain in itertools.product(
        [("input_ids", DOCUMENTS), ("text", TEXTS * 8)], ["none", "snappy", "zstd"], ["1.0", "2.0"], [False, True]
    ):
        options = {"compression": codec, "data_page_version": version, "use_dictionary": not plain}
        options |= {"column_encoding": "DELTA_BYTE_ARRAY"} if plain and column == "text" and version == "2.0" else {}
        options |= {"data_page_size": 10, "write_batch_size": 40, "store_schema": False}
        pq.write_table(pa.table({column: values}), sink := pa.BufferOutputStream(), len(values) // 2, **options)
        files.append(("parquet", column, sink.getvalue().to_pybytes()))

    def read_with_arrow(path, column):
        """A row group at a time, or a row too many in one would push the later ones along."""
        groups = map((file := pq.ParquetFile(path)).read_row_group, range(file.num_row_groups))
        return [value for group in groups for value in group[column].to_pylist()]

    return tables(folder, files, read_with_arrow)


def arrow(folder):
    texts, files = pa.array(TEXTS), []
    columns = [("text", each) for each in (texts, texts.dictionary_encode(), texts.cast(pa.string_view()))]
    columns += [("input_ids", pa.array(DOCUMENTS, kind(pa.int16()))) for kind in (pa.list_, pa.list_view)]
    for (column, values), codec, suffix in itertools.product(columns, [None, "zstd"], ["arrow", "feather"]):
        table, sink = pa.table({"other": range(8), column: values}), pa.BufferOutputStream()
        new = pa.ipc.new_stream if suffix == "arrow" else pa.ipc.new_file
        with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=codec)) as writer:
            writer.write_table(table, 4)
        files.append((suffix, column, sink.getvalue().to_pybytes()))

    def read_with_arrow(path, column):
        reader = (pa.ipc.open_stream if path.suffix == ".arrow" else pa.ipc.open_file)(path.read_bytes())
        (values := reader.read_all()[column]).validate(full=True)
        return values.to_pylist()

    return tables(folder, files, read_with_arrow)


def mds(folder):
    """A shard has no checksum, so a mutation may give other records, but the same ones in each way of reading."""
    sound, numbers = (mosaic.FOLDER / "simple/shard.00000.mds").read_bytes(), itertools.count()

    def attempt(rng):
        data, is_compressed = mutate_bytes(rng, sound), rng.random() < 0.5
        path = folder / f"{next(numbers)}.mds{'.zstd' * is_compressed}"
        path.write_bytes(writers.CODECS["zst"](data) if is_compressed else data)
        column = rng.choice([{"text": "text"}, {"tokens": "ids"}])
        assert read(path, **column) == read(path, **column, stream=True)

    return attempt


def tokens(folder):
    def npy(name, values):
        np.save(path := writers.write(folder / name / "a.npy", b""), np.array(values, "<u2"))
        return path

    mask = [[1] * len(each) for each in DOCUMENTS]
    files = [  # Each with its format, and the length of its header.
        (writers.llmq(folder / "llmq/a.bin", IDS, [1] * len(IDS)), "llmq", 32),
        (writers.llmq(folder / "llmq 1/a.bin", IDS, version=1), "llmq", 32),
        (writers.llmc(folder / "llmc/a.bin", IDS), "llmc", 16),
        (writers.llmc(folder / "llama/a.bin", IDS, llama=True), "llmc", 16),
        (writers.megatron(folder / "megatron/a.bin", DOCUMENTS).with_suffix(".idx"), "megatron", None),
        (writers.megatron(folder / "sentences/a.bin", DOCUMENTS, "<i4", 30).with_suffix(".idx"), "megatron", None),
        (writers.datatrove(folder / "ds/a.ds", DOCUMENTS, mask=mask).with_suffix(".ds.index"), "datatrove", None),
        (
            writers.datatrove(folder / "bare/a.ds", DOCUMENTS, 4, metadata=False).with_suffix(".ds.index"),
            "datatrove",
            None,
        ),
        (writers.datatrove(folder / "meta/a.ds", DOCUMENTS).with_suffix(".ds.metadata"), "datatrove", None),
        (npy("flat", IDS), "raw", 80),
        (npy("matrix", np.reshape(IDS, (8, -1))), "raw", 80),
    ]
    sound = {path: path.read_bytes() for path, _, _ in files}

    def attempt(rng):
        path, form, stop = rng.choice(files)
        path.write_bytes(data := mutate_bytes(rng, sound[path], 0, stop))
        found = writers.flat(read(path.parent, format=form))
        if form == "raw":
            assert found == np.load(path).ravel().tolist()
        elif form in ("llmq", "llmc"):
            assert (
                found == np.frombuffer(data, "<u2" if path.parent.name == "llmc" else "<i4", len(found), 1024).tolist()
            )
        else:
            assert found == IDS

    return attempt


def states(folder):
    writers.llmc(folder / "pinned/a.bin", range(600))
    index(pinned := {"path": folder / "pinned", "manifest": folder / "manifest"})
    saved = [(make(folder, kind, **({} if kind == "mixture" else {"splits": 2}))) for kind in KINDS]
    saved = [(source, state_at(source, step)) for source in saved for step in (0, 5, 33)]
    before = state_at(pipeline(pinned), 5)
    writers.llmc(folder / "pinned/b.bin", range(600))
    index(pinned)
    with (grown := pipeline(pinned)).loader(engine="local") as loader:
        loader.load_state_dict(before)
        saved.append((grown, loader.state_dict()))

    def attempt(rng):
        source, state = rng.choice(saved)
        part = rng.choice([None, "position", "position", "origin"])
        state = state | {part: mutate_json(rng, state[part])} if part else mutate_json(rng, state)
        with source.loader(engine="local", read_ahead=0) as loader:
            loader.load_state_dict(state)
            for batch in itertools.islice(loader, 1):
                assert batch.step == state["position"]["step"]
            json.dumps(loader.state_dict(), allow_nan=False)

    return attempt


def manifests(folder):
    """Most mutations get a right checksum, or they would never be parsed."""
    saved, records = [], [{"input_ids": each} for each in DOCUMENTS]
    for name in "a.parquet", "b.arrow", "c.feather", "d.jsonl", "e.jsonl.gz":
        writers.table(folder / "tables" / name, records)
    writers.megatron(folder / "megatron/a.bin", DOCUMENTS)
    writers.llmc(folder / "chunks/a.bin", IDS)
    for name, stream in ("tables", False), ("tables", False), ("tables", True), ("megatron", False), ("chunks", False):
        index(source := {"path": folder / name, "manifest": folder / f"{len(saved)}.manifest", "stream": stream})
        saved.append((source, source["manifest"].read_bytes(), _tokens_of(source)))

    def attempt(rng):
        source, data, expected = rng.choice(saved)
        _, header, body = data.split(b"\n", 2)
        if (way := rng.randrange(8)) == 0:
            source["manifest"].write_bytes(mutate_bytes(rng, data))
            assert _tokens_of(source) == expected
            return
        if way == 1:
            body = mutate_bytes(rng, body)
        elif way < 4:
            header = json.dumps(mutate_json(rng, json.loads(header))).encode()
        else:
            body = _mutate_cell(rng, body)
        rest = header + b"\n" + body
        source["manifest"].write_bytes(f"raypipe manifest 2 {hashlib.sha256(rest).hexdigest()}\n".encode() + rest)
        assert set(_tokens_of(source)) <= set(expected)  # It may now be a sound manifest of fewer files.

    return attempt


def _tokens_of(source):
    with pipeline(source, seq_len=128, global_size=64, last="pad").loader(engine="local", read_ahead=0) as loader:
        return sorted(token for batch in loader for row in rows_of(batch) for token in row)


def _mutate_cell(rng, body):
    table = pa.ipc.open_stream(body).read_all()
    while True:
        row, name = rng.choice(rows := table.to_pylist()), rng.choice([*table.column_names, "scan", "scan"])
        if name in ("layout", "scan", "sidecars") and row[name]:
            row[name] = json.dumps(mutate_json(rng, json.loads(row[name])))
        else:
            row[name] = mutate_bytes(rng, row[name]) if isinstance(row[name], bytes) else mutate_value(rng, row[name])
        with suppress(pa.ArrowException, OverflowError, TypeError):
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
                writer.write_table(pa.Table.from_pylist(rows, table.schema))
            return sink.getvalue().to_pybytes()


TARGETS = {target.__name__: target for target in (thrift_structs, parquet, arrow, mds, tokens, states, manifests)}
