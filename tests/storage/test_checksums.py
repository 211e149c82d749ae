"""A decoder gives wrong bytes until it reaches a checksum. None of those may be trained on in silence."""

import bz2
import gzip
import json
import lzma
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypipe import DataError
from raypipe.formats.tables import sequential
from raypipe.storage import compression
from raypipe.util import order_constants
from tests import writers
from tests.indexing import index
from tests.support import left_out, pipeline, run, texts

zstd = compression.zstd
CODECS = {
    "gz": lambda data: gzip.compress(data, 1, mtime=0),
    "zst": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
    "xz": lambda data: lzma.compress(data, preset=0),
    "bz2": lambda data: bz2.compress(data, 1),
}
SKIP, BYTES = {"on_error": "skip"}, {"type": "byte"}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a small file is decoded in several blocks, as a real one is."""
    monkeypatch.setattr(order_constants, "DECODED_BLOCK_BYTES", 2**16)
    monkeypatch.setattr(sequential, "SCAN_BLOCK_BYTES", 2**16)


def prose(count, first=0):
    noise, words = random.Random(first), ["the", "of", "and", "to", "in", "is", "that", "it", "was", "for"]
    return [f"{number} {' '.join(noise.choices(words, k=300))}" for number in range(first, first + count)]


def lines(records):
    return "".join(json.dumps({"text": text}) + "\n" for text in records).encode()


def flipped(data, at, bit=0):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def garbled_gzip(records):
    """Stored without compression, so that the flipped bit changes one letter and only the checksum can tell."""
    data = gzip.compress(lines(records), 0, mtime=0)
    return flipped(data, data.index(b" the ", len(data) // 4) + 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("suffix", CODECS)
def test_skipping_keeps_the_frames_before_a_flipped_bit_and_nothing_garbled(tmp_path, suffix, stream):
    sound, spoilt, noise = prose(150), prose(300, 150), random.Random(0)
    first, second = CODECS[suffix](lines(sound)), CODECS[suffix](lines(spoilt))
    for at in [noise.randrange(len(second) // 2, len(second) - 99) for _ in range(3)]:
        path = writers.write(tmp_path / f"{at}.jsonl.{suffix}", first + flipped(second, at))
        source = {"path": path, "stream": stream} | SKIP
        found = texts(source)
        assert 100 < len(found) <= 150
        assert found == sound[: len(found)]
    assert left_out(pipeline(source, BYTES, seq_len=4096)) == {"bad_records": 1}


def test_damage_that_hides_the_end_of_a_frame_is_not_taken_for_a_cut(tmp_path):
    """The decoder then runs out of input, just as it does in a file that was cut short."""
    good, data = prose(9, 999), CODECS["gz"](lines(prose(100)))
    writers.write(tmp_path / "a.jsonl", lines(good))

    def runs_out(damaged):
        try:
            gzip.decompress(damaged)
        except Exception as error:
            return isinstance(error, EOFError)
        return False

    candidates = (flipped(data, len(data) - back, bit) for back in range(9, 200) for bit in range(8))
    for damaged in next(filter(runs_out, candidates)), data[: len(data) * 3 // 4] + bytes(99):
        assert runs_out(damaged)
        writers.write(tmp_path / "b.jsonl.gz", damaged)
        assert texts({"path": tmp_path, "stream": True} | SKIP) == good


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("is_damaged_later", [False, True])
def test_counts_from_a_manifest_do_not_vouch_for_the_bytes(tmp_path, monkeypatch, is_cut, is_damaged_later):
    if is_cut:
        for name in "UNCUT_BYTES", "CUT_PIECE_BYTES", "PIECE_BYTES":
            monkeypatch.setattr(order_constants, name, 2**16)
    good, records = prose(400, 999), prose(300)
    for folder in "indexed", "copy":
        writers.write(tmp_path / folder / "a.jsonl", lines(good))
        is_sound = is_damaged_later and folder == "indexed"
        data = garbled_gzip(records)
        writers.write(tmp_path / folder / "b.jsonl.gz", gzip.compress(lines(records), 0, mtime=0) if is_sound else data)
    index(source := {"path": tmp_path / "indexed", "manifest": tmp_path / "manifest"} | SKIP)
    assert texts(source | {"path": tmp_path / "copy"}) == good


@pytest.mark.parametrize("stream", [False, True])
def test_a_text_file_is_used_only_if_its_checksum_holds(tmp_path, stream):
    for name in "ac":
        writers.write(tmp_path / f"{name}.txt", name)
    writers.write(tmp_path / "b.txt.gz", garbled_gzip(prose(200)))
    assert texts({"path": tmp_path, "stream": stream} | SKIP) == ["a", "c"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_parquet_page_is_used_only_if_its_checksum_holds(tmp_path, stream):
    records, path = prose(50), tmp_path / "a.parquet"
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(pa.table({"text": records}), path, 10, write_page_checksum=True, **options)
    writers.write(path, flipped(data := path.read_bytes(), data.index(records[35].encode()) + 9))
    assert texts({"path": path, "stream": stream} | SKIP) == records[:30] + ([] if stream else records[40:])


def test_the_error_for_a_streamed_file_tells_from_which_step_to_go_on(tmp_path):
    writers.write(tmp_path / "a.jsonl", lines(prose(100, 999)))
    writers.write(tmp_path / "b.jsonl.gz", garbled_gzip(prose(300)))
    writers.write(tmp_path / "c.jsonl", lines(prose(20, 2000)))
    settings = {"sampler": "sequential", "seq_len": 2048, "window_bytes": 20_000, "strategy": "none"}
    strict, lenient = (pipeline({"path": tmp_path, "stream": True} | its, BYTES, **settings) for its in ({}, SKIP))
    states, uses = [], []

    def train(loader):
        states.append(loader.state_dict())
        for batch in loader:
            states.append(loader.state_dict())
            uses.extend(batch.step for segment in batch.segments() if segment.file.endswith("b.jsonl.gz"))

    with strict.loader(engine="local") as loader, pytest.raises(DataError, match="b.jsonl.gz cannot be read") as caught:
        train(loader)
    step = int(re.search(r"Its data was used from step (\d+) on", str(caught.value))[1])
    assert uses[0] - 5 <= step <= uses[0]  # A window has about five steps.
    rest = run(lenient, state=states[step])
    assert {segment.file[-7:] for batch in rest for segment in batch.segments()} <= {"a.jsonl", "c.jsonl"}
    assert [batch.segments() for batch in rest] == [batch.segments() for batch in run(lenient)[step:]]
    with pytest.raises(DataError, match=f"in use since before step {step + 20}, where this loader started"):
        run(strict, state=states[step + 20])
