import gzip
import json
import re
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import feather

from tests import command, writers
from tests.command import BYTES
from tests.formats.test_bad_data import FROM_METADATA, WHEN_READ
from tests.support import SMOL

BAD = [0, 1, 17, 40, 41, 99]


def faults(config):
    found = command.data("check", config, status=1)
    assert not found["ok"]
    return [(fault["file"] and Path(fault["file"]).name, fault["record"]) for fault in found["faults"]]


def spoilt(good, *bad):
    """A hundred values, with the bad ones in turn at the places BAD."""
    return [bad[BAD.index(number) % len(bad)] if number in BAD else good for number in range(100)]


def test_sound_data_is_counted(tmp_path):
    path = writers.parquet(tmp_path / "a.parquet", text=["abc", "", "0123456789"] * 5)
    config = command.config(tmp_path, path, BYTES, overlong="truncate")
    assert command.text("check", config) == (
        "No faults in 15 samples in 1 file, with 60 tokens. Left out: 5 empty records, 15 truncated tokens.\n"
    )
    assert command.data("check", config)["left_out"] == {"empty_records": 5, "truncated_tokens": 15}


LINES = b"\n\n".join(spoilt(b'{"text": "a"}', b'{"text', b'{"text": 7}', b"[]", b'{"text": "far too long"}'))
TEXTS = spoilt(b"a", b"\xff", b"far too long")
IDS = spoilt([1], [1, None], [1] * 9)
RECORDS = {
    "a.jsonl": lambda path: writers.write(path, LINES),
    "a.jsonl.gz": lambda path: writers.write(path, gzip.compress(LINES)),
    "text.parquet": lambda path: writers.parquet(path, 30, text=TEXTS),
    "ids.parquet": lambda path: writers.parquet(path, 100, input_ids=IDS),
    "ids.arrow": lambda path: feather.write_feather(pa.table({"input_ids": IDS}), path, chunksize=30),
    "megatron.bin": lambda path: writers.megatron(path, spoilt([1], [300], [1] * 9)),
    "llmq.bin": lambda path: writers.llmq(
        path, writers.flat(spoilt([1] * 8, [1] * 7 + [-2], [300] + [1] * 7, [-2] * 8)), vocab_size=259
    ),
}


@pytest.mark.parametrize("name", RECORDS)
def test_every_bad_record_is_listed_once(tmp_path, name):
    RECORDS[name](tmp_path / name)
    assert faults(command.config(tmp_path, tmp_path / name, BYTES, overlong="error")) == [(name, n) for n in BAD]


def test_the_text_names_each_record_and_its_line(tmp_path):
    config = command.config(tmp_path, writers.write(tmp_path / "a.jsonl", LINES), BYTES, overlong="error")
    lines = command.text("check", config, "--parallelism", 1, status=1).splitlines()
    assert "a.jsonl, line 35, holds a list" in lines[2]
    assert "a.jsonl, record 40 (line 81), has 13 tokens" in lines[3]
    assert lines[6:] == ["", "6 faults in 1 file. Checked 100 samples in 1 file."]
    assert "line 1, is not valid JSON" in command.text("plan", config, status=1)


@pytest.mark.model
def test_chats_that_cannot_be_tokenized(tmp_path):
    good = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    chats = spoilt(json.dumps(good), "not JSON", json.dumps(good * 9), '[{"content": "a"}]')
    config = command.config(tmp_path, writers.parquet(tmp_path / "a.parquet", 50, messages=chats), SMOL, seq_len=64)
    assert faults(config) == [("a.parquet", number) for number in BAD]


def test_every_bad_file_of_every_source_is_listed_and_the_others_are_still_read(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    writers.parquet(first / "0-odd.parquet", text=["a"])
    writers.write(first / "1-cut.parquet", "PAR1 and no more")
    writers.parquet(first / "2-columns.parquet", body=["a"])
    (first / "3-link.parquet").symlink_to("nowhere")
    writers.parquet(first / "4-large.parquet", input_ids=[[1], [300], [301]])
    writers.parquet(first / "5-good.parquet", input_ids=[[1]])
    writers.megatron(first / "6-lost.bin", [[1]]).unlink()
    writers.write(second / "a.txt", b"\xff")
    writers.write(second / "b.txt", b"\0")
    assert faults(command.config(tmp_path, [first, second, tmp_path / "third"], BYTES)) == [
        *[(name, None) for name in ("0-odd.parquet", "1-cut.parquet", "2-columns.parquet", "3-link.parquet")],
        *[("4-large.parquet", record) for record in (None, 1, 2)],
        *[(name, None) for name in ("6-lost.idx", "a.txt", "b.txt", "third")],
    ]


def test_whatever_data_a_loader_refuses_is_a_fault(tmp_path, folder):
    for message, write in (FROM_METADATA | WHEN_READ).items():
        write(path := folder())
        found = command.data("check", command.config(tmp_path, path, BYTES), status=1)
        assert re.search(message, "\n".join(fault["message"] for fault in found["faults"]))


def test_a_config_that_cannot_train_does_not_pass(tmp_path):
    empty = writers.parquet(tmp_path / "a.parquet", text=[""])
    assert "has no rows" in command.text("check", command.config(tmp_path, empty, BYTES), status=1)
    ids = writers.megatron(tmp_path / "a.bin", [[1]])
    assert "needs a pad id" in command.text("check", command.config(tmp_path, ids, layout="padded"), status=1)


@pytest.mark.parametrize("name", ["check", "plan"])
def test_sound_data_that_is_too_little_for_one_step(tmp_path, name):
    config = command.config(tmp_path, writers.llmq(tmp_path / "a.bin", range(24)), last="drop")
    assert "has 3 rows, fewer than batch.global_size (4)" in command.text(name, config, status=1)
