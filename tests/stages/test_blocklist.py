"""The files and records that a source never trains on."""

import gzip
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypipe import ConfigError, DataError
from tests import spy, writers
from tests.support import files_read, left_out, numbered, pipeline, run

FILES, RECORDS = 4, 30
FORMATS = ["parquet", "jsonl", "jsonl.gz"]
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["counted", "streamed"])


def corpus(folder, suffix="parquet"):
    documents = iter(numbered([3] * FILES * RECORDS))
    for number in range(FILES):
        writers.table(folder / f"{number}.{suffix}", [{"input_ids": next(documents)} for _ in range(RECORDS)])
    return folder


def make(source, **settings):
    return pipeline(source, **{"strategy": "none", "window_bytes": 600} | settings)


def places(source):
    """The file's number and the record of each sample, in order."""
    segments = [segment for batch in run(source) for segment in batch.segments()]
    return [(int(segment.file.rpartition("/")[2][0]), segment.record) for segment in segments]


@pytest.mark.parametrize("suffix", FORMATS)
def test_blocked_samples_leave_the_order_of_the_others_as_it_was(tmp_path, suffix):
    source = {"path": corpus(tmp_path, suffix)}
    blocked = source | {"blocklist": [{"file": f"1.{suffix}"}, {"file": tmp_path / f"2.{suffix}", "record": 7}]}
    assert places(make(blocked)) == [place for place in places(make(source)) if place[0] != 1 and place != (2, 7)]
    assert left_out(make(blocked)) == {"blocked_records": RECORDS + 1}


def test_chunks_and_documents_of_token_files_are_blocked(tmp_path):
    writers.llmc(tmp_path / "chunks/0.bin", range(8 * 20))
    writers.megatron(tmp_path / "documents/0.bin", numbered([3] * 20))
    for name in "chunks", "documents":
        source = make({"path": tmp_path / name, "blocklist": [{"file": "0.bin", "record": n} for n in range(4, 12)]})
        assert sorted(places(source)) == [(0, n) for n in range(20) if not 4 <= n < 12]
        assert source.num_steps(exact=True) == 3


@streamed_or_not
def test_the_holdout_loses_its_blocked_samples_and_gains_none(tmp_path, stream):
    source = {"path": corpus(tmp_path), "holdout": 12, "stream": stream}
    trained, held = (set(places(its)) for its in (make(source), make(source).validation()))
    file, record = max(held)
    blocked = make(source | {"blocklist": ["0.parquet", {"file": f"{file}.parquet", "record": record}]})
    left = {place for place in held if place[0] and place != (file, record)}
    assert len(left) < len(held) - 1
    assert set(places(blocked.validation())) == left
    assert blocked.validation().num_samples == len(left)
    assert set(places(blocked)) == {place for place in trained if place[0]}


def cut_short(path):
    path.write_bytes(path.read_bytes()[:50])


def garble(path):
    path.write_bytes(b"\x07" * path.stat().st_size)


@streamed_or_not
@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
@pytest.mark.parametrize("damage", [cut_short, garble, lambda path: path.unlink()], ids=["cut", "garbled", "gone"])
def test_a_file_that_the_cache_knows_may_be_damaged_or_gone(tmp_path, stream, suffix, damage):
    source = {"path": corpus(tmp_path, suffix), "holdout": 12, "stream": stream}
    places(make(source))
    blocked = source | {"blocklist": [f"0.{suffix}"]}
    expected = places(make(blocked)), places(make(blocked).validation())
    damage(tmp_path / f"0.{suffix}")
    assert (places(make(blocked)), places(make(blocked).validation())) == expected


@streamed_or_not
def test_a_blocked_file_is_never_read(tmp_path, stream):
    source = {"path": f"spy://{corpus(tmp_path)}", "holdout": 12, "stream": stream}
    spy.register()
    places(make(source))
    read = files_read(tmp_path, lambda: places(make(source | {"blocklist": ["[01].parquet"]})))
    assert set(read) == {"2.parquet", "3.parquet"}


def test_a_token_file_that_is_gone_may_leave_its_index_behind(tmp_path):
    for number in range(2):
        writers.megatron(tmp_path / f"{number}.bin", numbered([3] * 20))
    expected = [place for place in places(make(tmp_path)) if place[0]]
    (tmp_path / "0.bin").unlink()
    assert places(make({"path": tmp_path, "blocklist": ["0.bin"]})) == expected


def test_a_damaged_file_that_nothing_knows_is_refused_with_the_way_on(tmp_path):
    source = {"path": corpus(tmp_path / "data")}
    places(make(source))
    cut_short(tmp_path / "data/1.parquet")
    with pytest.raises(DataError, match="1.parquet.*put it on the source's `blocklist`"):
        places(make(source))
    moved = {"path": shutil.copytree(tmp_path / "data", tmp_path / "moved"), "blocklist": ["1.parquet"]}
    with pytest.raises(DataError, match="neither a manifest nor.*`exclude`"):
        places(make(moved))


def test_a_record_that_cannot_be_parsed_can_be_blocked(tmp_path):
    lines = [json.dumps({"input_ids": ids}) for ids in numbered([3] * 2000)]
    path = writers.write(tmp_path / "0.jsonl", "\n".join([*lines[:1500], "{broken", *lines[1500:]]))
    assert (
        len(places(make({"path": path, "blocklist": [{"file": "0.jsonl", "record": 1500}]}, global_size=500))) == 2000
    )


ENTRIES = [{"file": "1.parquet", "record": None}, {"file": "2.parquet", "record": 7}, {"file": "0*", "record": 29}]


@pytest.mark.parametrize("form", ["jsonl", "gzip", "windows", "floats", "parquet", "parts"])
def test_each_form_of_a_blocklist_blocks_the_same(tmp_path, form):
    data, path = corpus(tmp_path / "data"), tmp_path / "blocked"
    text = "".join(json.dumps(entry | {"reason": "spam"}) + "\n" for entry in ENTRIES)
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(ENTRIES), path)
    elif form == "parts":
        for number, entry in enumerate(ENTRIES):
            writers.parquet(path / f"{number}.parquet", **{key: [value] for key, value in entry.items()})
    else:
        forms = {"gzip": gzip.compress(text.encode()), "windows": "\ufeff" + text.replace("\n", "\r\n\r\n")}
        writers.write(path, (forms | {"floats": text.replace(": 7", ": 7.0")}).get(form, text))
    found = places(make({"path": data, "blocklist": path}))
    assert found == places(make({"path": data, "blocklist": ENTRIES}))
    assert len(found) == (FILES - 1) * RECORDS - 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"file": "9.parquet"}', "'9.parquet', which matches no file.*such as '0.parquet'"),
        ('{"file": "*.jsonl", "record": 1}', "matches no file"),
        ('{"file": "1.parquet", "record": 30}', "record 30 of .*1.parquet, which has 30"),
        ('{"file": "1.parquet", "record": -1}', "line 2.*whole number"),
        ('{"file": "1.parquet", "record": 1.5}', "line 2.*whole number"),
        ('{"file": "1.parquet", "record": [1, 2]}', "line 2.*whole number"),
        ('{"file": "1.parquet", "row": 3}', "line 2.*'row' and no `record`"),
        ('{"path": "1.parquet", "record": 3}', "line 2.*should have a `file`"),
        ("1.parquet", "line 2.*is no JSON"),
    ],
)
def test_an_entry_that_would_not_block_what_it_means_is_refused(tmp_path, line, message):
    path = writers.write(tmp_path / "blocked.jsonl", '{"file": "0.parquet", "record": 0}\n' + line)
    with pytest.raises(ConfigError, match=message):
        places(make({"path": corpus(tmp_path / "data"), "blocklist": path}))


def test_a_blocklist_must_exist_may_be_empty_and_may_lie_among_the_data(tmp_path):
    source = {"path": corpus(tmp_path, "jsonl"), "blocklist": tmp_path / "blocked.jsonl"}
    with pytest.raises(ConfigError, match="sources.blocklist is .*does not exist"):
        places(make(source))
    writers.write(tmp_path / "blocked.jsonl", "")
    assert len(places(same := make(source))) == FILES * RECORDS
    writers.jsonl(tmp_path / "blocked.jsonl", [{"file": "3.jsonl"}])
    assert len(places(same)) == (FILES - 1) * RECORDS


def test_a_dataset_reads_a_blocklist_that_was_edited(tmp_path):
    path = writers.write(tmp_path / "blocked.jsonl", "")
    places(source := make({"path": corpus(tmp_path / "data"), "blocklist": path}))
    writers.jsonl(path, [{"file": "9.parquet"}])
    with pytest.raises(ConfigError, match="matches no file"):
        source.dataset(epochs=[-1])  # Without the edit it is the epoch that is refused, so no Ray is ever started.


def test_sources_share_a_blocklist_of_what_segments_gave(tmp_path):
    sources = [{"path": corpus(tmp_path / "a"), "holdout": 3}, {"path": corpus(tmp_path / "b")}]
    sources[0]["holdout_copies"] = "keep"
    segments = [segment for batch in run(make(sources))[:5] for segment in batch.segments()]
    blocked = make([source | {"blocklist": segments} for source in sources])
    assert not set(segments) & {segment for batch in run(blocked) for segment in batch.segments()}
    assert left_out(blocked)["blocked_records"] == 20
    assert len(places(blocked.validation())) == 3
    with pytest.raises(ConfigError, match=r"matches no file of the sources that use it, \['a'\]"):
        run(make([sources[0] | {"blocklist": segments}, sources[1]]))


@streamed_or_not
def test_a_pinned_file_that_is_lost_is_blocked_on_another_machine(tmp_path, monkeypatch, stream):
    source = {"path": corpus(tmp_path / "data"), "holdout": 12, "stream": stream}
    pinned = make(source).pinned(tmp_path / "run")
    assert places(pinned) == places(make(source))
    blocked = source | {"blocklist": ["0.parquet"]}
    expected = places(make(blocked)), places(make(blocked).validation())
    (tmp_path / "data/0.parquet").unlink()
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path / "another cache"))
    with pytest.raises(DataError, match="0.parquet is in the source's manifest, but is gone.*`blocklist`"):
        places(make(source).pinned(tmp_path / "run"))
    pinned = make(blocked).pinned(tmp_path / "run")
    assert (places(pinned), places(pinned.validation())) == expected
    assert [(its.files, its.added) for its in pinned.index().sources] == [(FILES, 0)]
    assert places(pinned) == expected[0]
