"""Bad input names the file, the record where there is one, and the cause."""

import base64
import gzip
import os
import pickle
import re
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather
from pyarrow.parquet import encryption

from raypipe import ConfigError, DataError
from raypipe.formats import json_records, text
from raypipe.formats import records as shard
from raypipe.formats.parquet.footer import read_footer
from tests import writers
from tests.formats.test_formats import BYTES, arrow_stream, npy
from tests.support import documents, numbered, pipeline, run

STORED = numbered([3, 1, 4, 1, 5, 9, 2, 6])
IDS = writers.flat(STORED)


def shorten(path, by=4):
    return writers.write(path, path.read_bytes()[:-by])


def patch(path, offset, data):
    content = path.read_bytes()
    return writers.write(path, content[:offset] + data + content[offset + len(data) :])


def megatron_index(path):
    return writers.megatron(path / "a.bin", STORED).with_suffix(".idx")


def stream(path):
    arrow_stream(path / "a.arrow", pa.table({"input_ids": STORED}))
    return path / "a.arrow"


FROM_METADATA = {
    "holds no files": lambda path: None,
    "holds no data files, only ..a.xml": lambda path: writers.write(path / "a.xml", "text"),
    "holds no samples": lambda path: writers.write(path / "a.jsonl", "\n"),
    "a.parquet is truncated": lambda path: shorten(writers.parquet(path / "a.parquet", text=["a"])),
    "a.arrow is truncated": lambda path: shorten(stream(path), 8),
    "a.jsonl.gz cannot be read.*[Tt]runcated": lambda path: writers.write(
        path / "a.jsonl.gz", gzip.compress(b"{}\n" * 99)[:-9]
    ),
    "a.bin is truncated or damaged: its header gives 31 tokens": lambda path: shorten(
        writers.llmq(path / "a.bin", IDS)
    ),
    "its header gives 31 tokens in 1086 bytes, but it has 1082": lambda path: shorten(
        writers.llmc(path / "a.bin", IDS)
    ),
    "header gives 2147483647 tokens": lambda path: patch(writers.llmq(path / "a.bin", IDS), 16, b"\xff\xff\xff\x7f"),
    "llmq version 3": lambda path: writers.llmq(path / "a.bin", IDS, version=3),
    "writer was stopped": lambda path: patch(writers.llmq(path / "a.bin", IDS), 0, b"*" * 1023),
    "a.bin has 58 bytes, but its index describes bytes 0 to 62": lambda path: shorten(
        writers.megatron(path / "a.bin", STORED)
    ),
    "a.idx is truncated": lambda path: shorten(megatron_index(path)),
    "a.idx has version 1 and dtype code 6": lambda path: patch(megatron_index(path), 17, b"\6"),
    "a.idx is a multimodal": lambda path: writers.write(path / "a.idx", megatron_index(path).read_bytes() + bytes(8)),
    "old TNTIDX": lambda path: patch(megatron_index(path), 0, b"TNTIDX\0\0"),
    "a.idx has no .bin": lambda path: (
        writers.megatron(path / "b.bin", STORED),
        megatron_index(path).with_suffix(".bin").unlink(),
    ),
    "a.ds has 29 tokens, but its metadata says": lambda path: shorten(writers.datatrove(path / "a.ds", STORED)),
    "a.ds has 29 tokens, but its index ends at 31": lambda path: shorten(
        writers.datatrove(path / "a.ds", STORED, metadata=False)
    ),
    "a.ds.loss has 2 mask entries": lambda path: writers.datatrove(path / "a.ds", STORED, mask=[[1, 1]]),
    "a.npy is truncated": lambda path: shorten(npy(path / "a.npy", np.arange(9)), 8),
    "a.npy holds float64": lambda path: npy(path / "a.npy", np.ones(9)),
    "a.npy holds object": lambda path: npy(path / "a.npy", np.array([[1], [1, 2]], object)),
    "b.bin has a vocabulary of 9, but .*a.bin has 2000": lambda path: (
        writers.llmq(path / "a.bin", IDS),
        writers.llmq(path / "b.bin", IDS, vocab_size=9),
    ),
    "b.parquet holds text, but .*a.parquet holds documents of token ids": lambda path: (
        writers.parquet(path / "a.parquet", input_ids=STORED),
        writers.parquet(path / "b.parquet", text=["a"]),
    ),
    "a.parquet .*Git LFS pointer": lambda path: writers.write(
        path / "a.parquet", "version https://git-lfs.github.com/spec/v1\n"
    ),
    "pytorch_model.bin .*model checkpoint": lambda path: torch.save({}, path / "pytorch_model.bin"),
    "old.bin .*model checkpoint": lambda path: torch.save({}, path / "old.bin", _use_new_zipfile_serialization=False),
    "safetensors model checkpoint": lambda path: safetensors.torch.save_file({"w": torch.ones(1)}, path / "a.bin"),
    "llm.c model checkpoint": lambda path: writers.write(path / "a.bin", struct.pack("<i", 20240326) + bytes(1020)),
    "a pickle, which is never loaded": lambda path: writers.write(path / "a.bin", pickle.dumps(IDS)),
    "has no column input_ids.* Its columns are ..body., .id..": lambda path: writers.parquet(
        path / "a.parquet", body=["a"], id=[1]
    ),
    "column 'text' of type 'int64', but `text` needs strings": lambda path: writers.parquet(
        path / "a.parquet", text=[1]
    ),
    "needs lists of integers": lambda path: writers.parquet(path / "a.parquet", input_ids=[[1.5]]),
    "a.parquet holds the negative token id -3": lambda path: writers.parquet(path / "a.parquet", input_ids=[[1, -3]]),
    "id 259, beyond the tokenizer's vocabulary of 259": lambda path: writers.parquet(
        path / "a.parquet", input_ids=[[259]]
    ),
    "a.jsonl, line 3, is not valid JSON": lambda path: writers.write(path / "a.jsonl", '{"text": "a"}\n\n{"text": "b'),
    "a.json, line 2, holds a list. JSON Lines has one": lambda path: writers.write(
        path / "a.json", '{"text": "a"}\n[]'
    ),
    "line 1, .*carriage return alone": lambda path: writers.write(path / "a.jsonl", "{}\r{}\r"),
    "a.jsonl is UTF-16": lambda path: writers.write(path / "a.jsonl", '{"text": "a"}'.encode("utf-16")),
    r"a\\x1b.2J.parquet is truncated": lambda path: writers.write(path / "a\x1b[2J.parquet", "PAR1 and no more"),
}


@pytest.mark.parametrize("message", FROM_METADATA)
def test_what_metadata_can_tell_is_refused_before_training(tmp_path, message):
    FROM_METADATA[message](tmp_path)
    with pytest.raises(DataError, match=message):
        pipeline(tmp_path, BYTES).loader()


GOOD = b'{"text": "a"}\n\n' * 1200
WHEN_READ = {
    r"record 1200 .*has labels, and the file's first records have none": lambda path: writers.jsonl(
        path / "a.jsonl", [{"input_ids": [1]}] * 1200 + [{"input_ids": [1], "labels": [-100]}]
    ),
    r"record 0 .*has \['text'\] where others have 'prompt'": lambda path: writers.jsonl(
        path / "a.jsonl", [{"text": "a"}, {"prompt": "a", "completion": "b"}]
    ),
    "a.bin, record 1, holds the negative token id -5": lambda path: writers.llmq(
        path / "a.bin", [*range(9), -5], vocab_size=259
    ),
    "a.bin, record 2, holds the token id 300, beyond": lambda path: writers.megatron(path / "a.bin", [[1], [], [300]]),
    "a.idx is damaged: it disagrees": lambda path: patch(megatron_index(path), 34 + 4, struct.pack("<i", 2)),
    "a.ds.index is damaged": lambda path: patch(
        writers.datatrove(path / "a.ds", STORED).with_suffix(".ds.index"), 8, b"\0"
    ),
    "a.ds.loss is no mask: entry 1 is 7": lambda path: writers.datatrove(path / "a.ds", [[1, 2]], mask=[[1, 7]]),
    "record 1, has a null in its token ids": lambda path: writers.parquet(
        path / "a.parquet", input_ids=[[1], [2, None]]
    ),
    "record 0, has 2 token ids but 1 entries in its labels": lambda path: writers.parquet(
        path / "a.parquet", input_ids=[[1, 2]], labels=[[1]]
    ),
    "record 0, has -7 in its labels": lambda path: writers.parquet(path / "a.parquet", input_ids=[[1]], labels=[[-7]]),
    "record 0, holds the label 300": lambda path: writers.parquet(path / "a.parquet", input_ids=[[1]], labels=[[300]]),
    "record 5, is not UTF-8 at byte 1": lambda path: writers.parquet(path / "a.parquet", text=[b"a"] * 5 + [b"a\xe9"]),
    "a.txt is not UTF-8 at byte 3": lambda path: writers.write(path / "a.txt", "café".encode("cp1252")),
    "a.jsonl, line 2401, is not valid JSON in UTF-8": lambda path: writers.write(
        path / "a.jsonl", GOOD + b'{"text": "\xe9"}'
    ),
    "line 2401, is not valid JSON": lambda path: writers.write(path / "a.jsonl", GOOD + b'{"text": "\\uXYZ0"}'),
    r"record 1200 \(line 2401\), has 7 under 'text'": lambda path: writers.write(
        path / "a.jsonl", GOOD + b'{"text": 7}'
    ),
    r"record 1 \(line 2\), has \[1, 'x'\] under 'input_ids'": lambda path: writers.jsonl(
        path / "a.jsonl", [{"input_ids": [1]}, {"input_ids": [1, "x"]}]
    ),
}


@pytest.mark.parametrize("message", WHEN_READ)
def test_the_rest_is_refused_when_it_is_read(tmp_path, message):
    WHEN_READ[message](tmp_path)
    with pytest.raises(DataError, match=message):
        run(pipeline(tmp_path, BYTES))


@pytest.mark.parametrize("message", [message for message in WHEN_READ if re.match(r"a\.(bin|idx|ds)", message)])
def test_a_fault_is_found_among_good_files_of_its_kind(tmp_path, message):
    WHEN_READ[message](tmp_path)
    for name in "0", "z":
        if (tmp_path / "a.ds").exists():
            writers.datatrove(tmp_path / f"{name}.ds", [[1, 2]], mask=[[1, 1]] if "loss" in message else None)
        elif (tmp_path / "a.idx").exists():
            writers.megatron(tmp_path / f"{name}.bin", STORED)
        else:
            writers.llmq(tmp_path / f"{name}.bin", IDS, vocab_size=259)
    with pytest.raises(DataError, match=message):
        run(pipeline(tmp_path, BYTES))


@pytest.mark.parametrize(("tail", "message"), [("keep", "record 4, holds"), ("drop", "record 3, is followed by")])
def test_a_bad_id_at_the_start_of_a_tail_names_a_record_that_exists(tmp_path, tail, message):
    path = npy(tmp_path / "a.npy", np.array([1] * 32 + [300, 1, 1], "u2"))
    with pytest.raises(DataError, match=f"{message} the token id 300"):
        run(pipeline({"path": path, "tail": tail}, BYTES))


class KeysInTheClear(encryption.KmsClient):
    def wrap_key(self, key, master_key):
        return base64.b64encode(key)


@pytest.mark.parametrize("plain_footer", [True, False])
def test_parquet_with_an_encrypted_column(tmp_path, plain_footer):
    table, path = pa.table({"text": ["a", "b"], "secret": ["c", "d"]}), tmp_path / "a.parquet"
    keys = encryption.EncryptionConfiguration("key", column_keys={"key": ["secret"]}, plaintext_footer=plain_footer)
    factory = encryption.CryptoFactory(lambda _: KeysInTheClear())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), keys)
    pq.write_table(table, path, encryption_properties=properties)
    if plain_footer:
        assert documents(path, BYTES) == documents(writers.parquet(tmp_path / "b.parquet", text=["a", "b"]), BYTES)
    with pytest.raises(DataError, match=r"a\.parquet .*crypt"):
        documents({"path": path, "text": "secret"}, BYTES)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ({"path": "missing"}, DataError, "missing does not exist"),
        ({"path": "*.arrow"}, DataError, r"\*.arrow matches no files"),
        ({"path": "a.parquet", "text": "txt"}, DataError, r"no column 'txt'. Its columns are \['text'\]"),
        ({"path": "a.parquet", "format": "llmq"}, DataError, "not an llmq file"),
        ({"path": "a.parquet", "eos_id": 1}, ConfigError, "eos_id applies to token files with no document index"),
        ({"path": "odd.bin"}, ConfigError, "odd.bin has no header.*Set the source's dtype"),
        ({"path": "odd.bin", "dtype": "uint16"}, DataError, "no whole number of uint16"),
        ({"path": "odd.bin", "dtype": "uint8", "text": "a"}, ConfigError, "text applies to a table"),
        ({"path": "odd.bin", "dtype": "uint8", "tail": "drop"}, DataError, "No file fills one row"),
    ],
)
def test_a_source_that_does_not_fit_its_files(tmp_path, source, error, message):
    writers.parquet(tmp_path / "a.parquet", text=["a"])
    writers.write(tmp_path / "odd.bin", b"abc")
    with pytest.raises(error, match=message):
        pipeline(source | {"path": tmp_path / source["path"]}, BYTES).loader()


def touch(path):
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1000))


@pytest.mark.parametrize(
    ("change", "message"), [(touch, "changed during"), (shorten, "changed during"), (os.unlink, "is gone")]
)
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.bin", "a.idx"])
def test_a_file_that_changes_during_the_run(tmp_path, name, change, message):
    sources = [
        writers.parquet(tmp_path / "a.parquet", input_ids=STORED),
        writers.jsonl(tmp_path / "a.jsonl", [{"input_ids": [1]}]),
        writers.megatron(tmp_path / "a.bin", STORED),
    ]
    with pipeline(sources).loader(engine="local") as loader:
        change(tmp_path / name)
        with pytest.raises(DataError, match=f"{name} {message}"):
            list(loader)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: writers.write(path / "a.txt", "x" * 101),
        lambda path: writers.write(path / "a.txt.gz", gzip.compress(b"x" * 101)),
        lambda path: writers.jsonl(path / "a.jsonl", [{"text": "x" * 101}]),
        lambda path: writers.parquet(path / "a.parquet", text=["x", "x" * 101]),
        lambda path: writers.parquet(path / "a.parquet", input_ids=[[1] * 101]),
        lambda path: writers.megatron(path / "a.bin", [[1] * 101]),
        lambda path: writers.datatrove(path / "a.ds", [[1] * 101]),
    ],
)
def test_a_record_past_the_limit(tmp_path, monkeypatch, write):
    for module in shard, json_records, text:
        monkeypatch.setattr(module, "RECORD_LIMIT", 100)
    with pytest.raises(DataError, match="a\\..*beyond the limit of 67,108,864 bytes"):
        documents(write(tmp_path), BYTES)


def arrow_file(path):
    feather.write_feather(pa.table({"input_ids": STORED}), path / "a.arrow", compression="uncompressed")
    return path / "a.arrow"


DAMAGED = {  # The file to damage, and the stretch of it that is header or index.
    "llmq": (lambda path: writers.llmq(path / "a.bin", IDS, [1] * len(IDS)), 32),
    "llmc": (lambda path: writers.llmc(path / "a.bin", IDS), 16),
    "megatron": (megatron_index, None),
    "datatrove index": (lambda path: writers.datatrove(path / "a.ds", STORED).with_suffix(".ds.index"), None),
    "datatrove metadata": (lambda path: writers.datatrove(path / "a.ds", STORED).with_suffix(".ds.metadata"), None),
    "numpy": (lambda path: npy(path / "a.npy", np.array(IDS, "<u2")), 80),
    "parquet": (lambda path: writers.parquet(path / "a.parquet", input_ids=STORED), None),
    "arrow file": (arrow_file, None),
    "arrow stream": (stream, None),
}


@pytest.mark.slow
def test_no_damaged_byte_in_a_parquet_footer_takes_the_process_down(tmp_path):
    path = writers.parquet(tmp_path / "a.parquet", 8, input_ids=STORED)
    good, refused = path.read_bytes(), 0
    for offset in range(len(good) - 8 - struct.unpack("<i", good[-8:-4])[0], good.index(b"ARROW:schema")):
        for byte in b"\0", b"\2":
            patch(writers.write(path, good), offset, byte)
            read_footer.cache_clear()
            try:
                assert pipeline(path).num_samples == len(STORED)
            except DataError:
                refused += 1
    assert refused > 100


EXTREMES = [
    b"\0",
    b"\1",
    b"\xff",
    b"\x7f",
    b"\x80",
    b"\xff" * 4,
    b"\xff" * 8,
    b"\xff\xff\xff\x7f",
    bytes(8),
    b"\0\0\0\0\0\0\0\x40",
]


@pytest.mark.parametrize("name", DAMAGED)
@settings(max_examples=int(os.environ.get("DAMAGE_EXAMPLES", 80)))
@given(data=st.data())
@pytest.mark.slow
def test_any_damage_to_a_header_or_index_gives_a_data_error_or_a_valid_read(folder, name, data):
    write, stretch = DAMAGED[name]
    path = write(folder())
    offset = data.draw(st.randoms(use_true_random=False)).randrange(stretch or path.stat().st_size)
    if data.draw(st.integers(0, 5)):
        patch(path, offset, data.draw(st.sampled_from(EXTREMES) | st.binary(min_size=1, max_size=4)))
    else:
        writers.write(path, path.read_bytes()[:offset])
    source = {"path": path.parent, "format": name.split()[0].replace("numpy", "raw")}
    try:
        found = writers.flat(documents(source, seq_len=64, window_bytes=data.draw(st.sampled_from([16, 2**25]))))
    except DataError:
        return
    except ConfigError:  # A NumPy file without its magic is a headerless one, which needs a dtype.
        assert not path.read_bytes().startswith(b"\x93NUMPY")
        assert name == "numpy"
        return
    if name.split()[0] in ("parquet", "arrow", "numpy"):  # Damage may have hit the values, or their byte order.
        assert min(found) >= 0
    else:
        assert found == IDS
