"""A source with a manifest gives the stream of its files, and opens none of them to start."""

import hashlib
import os
import pickle
import random
import shutil

import numpy as np
import pytest

import raypipe
from raypipe import ConfigError, DataError
from tests import command, docs, s3, spy, writers
from tests.command import BYTES
from tests.indexing import InProcess, index
from tests.support import numbered, pipeline, plain, random_lengths, run, steps


def as_table(suffix):
    return lambda stem, documents: writers.table(stem.with_suffix(suffix), [{"input_ids": ids} for ids in documents])


def as_text(suffix):
    return lambda stem, documents: writers.table(stem.with_suffix(suffix), [{"text": str(ids)} for ids in documents])


def odd(documents):
    return [[token % 2 for token in ids] for ids in documents]


def olmo(stem, documents):
    writers.raw(stem.with_name(f"input_ids{stem.name}.npy"), writers.flat(documents))
    writers.raw(stem.with_name(f"label_mask{stem.name}.npy"), writers.flat(odd(documents)), "u1")


TABLES = {suffix: as_table(f".{suffix}") for suffix in ("jsonl", "json.zst", "parquet", "arrow", "feather")}
TABLES |= {"csv": as_text(".csv"), "txt": lambda stem, ids: writers.write(stem.with_suffix(".txt"), str(ids))}
FORMS = TABLES | {
    "megatron": lambda stem, ids: writers.megatron(stem.with_suffix(".bin"), ids),
    "datatrove": lambda stem, ids: writers.datatrove(stem.with_suffix(".ds"), ids, mask=odd(ids)),
    "llmq": lambda stem, ids: writers.llmq(stem.with_suffix(".bin"), writers.flat(ids), writers.flat(odd(ids))),
    "llmc": lambda stem, ids: writers.llmc(stem.with_suffix(".bin"), writers.flat(ids)),
    "olmo": olmo,
    "matrix": lambda stem, ids: np.save(stem.with_suffix(".npy"), np.array([each[:1] * 3 for each in ids])),
}


def corpus(folder, form="jsonl", files=3):
    """The source, and the same with a manifest."""
    (data := folder / "data").mkdir()
    documents = numbered(random_lengths(9 * files, 12))
    for number in range(files):
        FORMS[form](data / str(number), documents[number::files])
    source = {"path": data} | ({"dtype": "uint16"} if form == "olmo" else {})
    return source, source | {"manifest": folder / "data.manifest"}


def stream(source, form="jsonl", **settings):
    """Its batches, and its state part of the way."""
    made = pipeline(source, BYTES if form in ("csv", "txt") else None, window_bytes=200, **settings)
    with made.loader(engine="local") as loader:
        loader.seek(2)
        state = loader.state_dict()
    return list(map(plain, run(made, epochs=2))), state, made.files, made.vocab_size


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_the_stream_and_the_state_are_those_of_the_files(tmp_path, form, monkeypatch):
    source, pinned = corpus(tmp_path, form)
    if form in TABLES:
        (tmp_path / "data" / f"empty.{form}").touch()
    index(pinned, seq_len=100)
    expected = stream(source, form)
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path / "empty"))
    assert stream(pinned, form) == expected


@pytest.mark.parametrize("form", ["jsonl", "json.zst", "csv", "arrow", "feather"])
def test_nothing_is_scanned_so_a_pass_reads_nothing_twice(tmp_path, form, monkeypatch):
    noise = random.Random(0)
    records = [{"text": "a", "noise": noise.randbytes(5000).hex()} for _ in range(100)]
    path = writers.table(tmp_path / f"data/a.{form}", records, group_rows=25)
    index(pinned := {"path": f"spy://{path.parent}", "manifest": tmp_path / "data.manifest"})
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path / "empty"))
    spy.watch(monkeypatch, (reads := []).append)
    assert len(run(pipeline(pinned, BYTES, strategy="none", global_size=50), read_ahead=0)) == 2
    assert 0 < sum(read.size for read in reads) / path.stat().st_size < 1.5
    beyond_head = [read.offset for read in reads if read.offset > 2**17]  # A scan of Arrow reads only headers.
    assert len(beyond_head) == len(set(beyond_head))


@pytest.mark.slow
@pytest.mark.parametrize("form", TABLES)
@pytest.mark.parametrize("is_counted", [False, True])
def test_a_streamed_source_has_its_stream_with_either_kind_of_manifest(tmp_path, form, is_counted):
    source, pinned = corpus(tmp_path, form)
    workers = InProcess()
    index(pinned | {"stream": not is_counted}, workers)
    assert len(workers.names) == 3 * is_counted
    assert stream(pinned | {"stream": True}, form) == stream(source | {"stream": True}, form)


@pytest.mark.parametrize("seq_len", [5, 8])
def test_tails_may_be_dropped_later_even_where_that_empties_a_file(tmp_path, seq_len):
    source, pinned = corpus(tmp_path, "llmc")
    writers.llmc(tmp_path / "data/00.bin", range(6))
    index(pinned)
    assert stream(pinned | {"tail": "drop"}, seq_len=seq_len) == stream(source | {"tail": "drop"}, seq_len=seq_len)


def test_globs_prefixes_and_several_paths_with_files_of_one_name(tmp_path):
    for name in "a/0", "a/deep/1", "b/0", "c":
        writers.megatron(tmp_path / f"{name}.bin", numbered([3, 4] * 4, first=ord(name[0]) + len(name)))
    source = {"path": [tmp_path / "b", tmp_path / "a/**/*.*", tmp_path / "c", tmp_path / "b/0.bin"]}
    index(pinned := source | {"manifest": tmp_path / "m"})
    assert stream(pinned) == stream(source)


@pytest.mark.parametrize("form", ["jsonl", "parquet", "megatron", "llmq"])
def test_a_loader_is_made_with_all_the_data_away(tmp_path, form):
    source, pinned = corpus(tmp_path, form)
    index(pinned)
    state = stream(source)[1]
    shutil.rmtree(tmp_path / "data")
    with pipeline(pinned, window_bytes=200).loader() as loader:
        loader.load_state_dict(state)
        with pytest.raises(DataError, match=r"data/\d\.\w+ is in the source's manifest, but is gone"):
            list(loader)


@pytest.mark.slow
def test_on_s3_only_the_manifest_is_asked_for(tmp_path, monkeypatch):
    source, _ = corpus(tmp_path, "parquet")
    with s3.serve(monkeypatch) as server:
        pinned = {"path": server.upload(tmp_path / "data", "pinned"), "manifest": "s3://pinned/data/all.manifest"}
        index(pinned)
        assert index(pinned)[0].files == 3
        for settings in {}, {"stream": True}:
            server.sent.clear()
            pipeline(pinned | settings).loader().close()
            assert set(server.sent) == {"/pinned/data/all.manifest"}
        assert steps(pipeline(pinned)) == steps(pipeline(source))
        assert not [each for each in server.client.list_objects(Bucket="pinned")["Contents"] if "parts" in each["Key"]]


@pytest.mark.parametrize("name", ["data.manifest", "all.jsonl"])
def test_late_files_and_a_manifest_among_the_data_are_not_read(tmp_path, name, caplog):
    source, _ = corpus(tmp_path)
    expected = stream(source)
    index(pinned := source | {"manifest": tmp_path / "data" / name})
    assert (index(pinned)[0].files, caplog.text) == (3, "")
    FORMS["jsonl"](tmp_path / "data/late", [[1]])
    assert stream(pinned) == expected


def overwrite(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    stamp = path.stat().st_mtime_ns + 10**6
    os.utime(writers.write(path, bytes(data)), ns=(stamp, stamp))


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("1.ds", lambda path: overwrite(path, 0)),
        ("1.ds.loss", lambda path: overwrite(path, 1)),
        ("1.ds.index", lambda path: writers.write(path, path.read_bytes() + bytes(8))),
        ("1.ds.loss", os.remove),
    ],
)
def test_a_file_that_changed_or_vanished_is_named_and_the_manifest_stays(tmp_path, name, change, is_moved):
    source, pinned = corpus(tmp_path, "datatrove")
    index(pinned)
    if is_moved:
        pinned["path"] = shutil.copytree(source["path"], tmp_path / "copy", copy_function=shutil.copy)
        assert steps(pipeline(pinned)) == steps(pipeline(source))
    before = pinned["manifest"].read_bytes()
    change(pinned["path"] / name)
    for attempt in (lambda: run(pipeline(pinned))), lambda: index(pinned):
        with pytest.raises(DataError, match=f"{pinned['path'] / name} (changed since|is in the source's manifest)"):
            attempt()
    assert pinned["manifest"].read_bytes() == before


def test_in_place_an_edit_between_the_samples_is_noticed_too(tmp_path):
    path = writers.llmc(tmp_path / "a.bin", [1] * 50_000)
    index(pinned := {"path": path, "manifest": tmp_path / "m"})
    overwrite(path, 20_000)
    with pytest.raises(DataError, match="a.bin changed since"):
        run(pipeline(pinned))


def test_a_mask_that_appears_later_is_a_change(tmp_path):
    path = writers.datatrove(tmp_path / "a.ds", [[1, 2]])
    index(pinned := {"path": path, "manifest": tmp_path / "m"})
    writers.raw(tmp_path / "a.ds.loss", [1, 0], "u1")
    with pytest.raises(DataError, match="a.ds changed since"):
        run(pipeline(pinned))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_vanished_and_changed_tables_are_named(tmp_path, is_streamed):
    pinned = corpus(tmp_path)[1] | {"stream": is_streamed}
    index(pinned)
    overwrite(tmp_path / "data/1.jsonl", 15)
    with pytest.raises(DataError, match="1.jsonl changed since"):
        run(pipeline(pinned))
    (tmp_path / "data/2.jsonl").unlink()
    with pytest.raises(DataError, match="(?s)2.jsonl is in the source's manifest, but is gone.*1.jsonl changed"):
        index(pinned)


def test_any_damage_is_refused_by_name_and_never_written_over(tmp_path):
    _, pinned = corpus(tmp_path)
    with pytest.raises(DataError, match="data.manifest does not exist. Run `raypipe index`"):
        run(pipeline(pinned))
    index(pinned)
    good, generator = pinned["manifest"].read_bytes(), random.Random(0)
    places = [*range(0, 90, 3), 17, *generator.sample(range(len(good)), 30)]
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in places]
    for bad in [*flipped, *(good[:at] for at in places), good + b"\0"]:
        pinned["manifest"].write_bytes(bad)
        for attempt in (lambda: pipeline(pinned).files), lambda: index(pinned):
            with pytest.raises(DataError, match="data.manifest (is damaged|has version [03])"):
                attempt()
        assert pinned["manifest"].read_bytes() == bad


def test_the_manual_tells_how_to_read_it_and_names_every_part(tmp_path, monkeypatch):
    index(corpus(tmp_path)[1])
    monkeypatch.chdir(tmp_path)
    names, page = docs.run_examples(docs.examples("stored"), {}), docs.reference("stored")
    assert names["rows"]["samples"].to_pylist() == [9, 9, 9]
    assert [name for name in [*names["header"], *names["rows"].column_names] if f"`{name}`" not in page] == []


def test_a_later_version_asks_for_an_upgrade(tmp_path):
    _, pinned = corpus(tmp_path)
    pinned["manifest"].write_text(f"raypipe manifest 3 {hashlib.sha256(b'new').hexdigest()}\nnew")
    with pytest.raises(DataError, match="has version 3.*Upgrade"):
        run(pipeline(pinned))


@pytest.mark.parametrize("setting", [{"tokens": "other"}, {"exclude": ["1*"]}, {"format": "parquet"}, {"path": "*1*"}])
def test_another_setting_is_refused_until_it_is_indexed(tmp_path, setting):
    for number in range(3):
        writers.parquet(tmp_path / f"data/{number}.parquet", input_ids=numbered([3] * 30), other=numbered([5] * 30))
    pinned = {"path": tmp_path / "data", "manifest": tmp_path / "m"}
    index(pinned)
    setting = setting | {"path": tmp_path / "data" / setting.get("path", "")} if "path" in setting else setting
    with pytest.raises(ConfigError, match=f"sources.{min(setting)} was .* run `raypipe index` again"):
        run(pipeline(pinned | setting))
    index(pinned | setting)
    assert stream(pinned | setting) == stream({"path": tmp_path / "data"} | setting)


def test_a_listing_serves_check_but_not_a_counted_source(tmp_path):
    source, pinned = corpus(tmp_path)
    index(pinned | {"stream": True})
    FORMS["jsonl"](tmp_path / "data/late", [[1]])
    assert command.data("check", command.config(tmp_path, pinned | {"stream": True}))["samples"] == 27
    with pytest.raises(ConfigError, match="no counts for 3 files. Run `raypipe index` again"):
        run(pipeline(pinned))
    index(pinned)
    assert stream(pinned) == stream(source)


def test_a_killed_job_leaves_no_manifest_and_goes_on(tmp_path):
    source, pinned = corpus(tmp_path, "megatron", files=8)
    with pytest.raises(KeyboardInterrupt):
        index(pinned, InProcess(most=5))
    assert not pinned["manifest"].exists()
    FORMS["megatron"](tmp_path / "data/1", [[7, 7]])
    writers.write(tmp_path / ".data.manifest.parts/cut short", b"raypipe manifest 1")
    (done,) = index(pinned, workers := InProcess())
    assert (workers.names, done.added, done.counted) == (["1.bin", "5.bin", "6.bin", "7.bin"], 8, 4)
    assert stream(pinned) == stream(source)
    assert sorted(os.listdir(tmp_path)) == ["data", "data.manifest"]


def test_what_a_loader_would_refuse_is_not_written(tmp_path):
    source, pinned = corpus(tmp_path)
    with pytest.raises(ConfigError, match="No source names a manifest"):
        index(source)
    with pytest.raises(ConfigError, match="Two sources name the manifest"):
        index([pinned, pinned])
    for content, message in ("{", "3.jsonl, line 1, is not valid JSON"), ('{"text": "a"}', "3.jsonl holds text, but"):
        writers.write(tmp_path / "data/3.jsonl", content)
        with pytest.raises(DataError, match=message):
            index(pinned)
    assert not pinned["manifest"].exists()


def test_shards_travel_without_opening_their_files(tmp_path):
    index(pinned := {"path": spy.corpus(tmp_path, files=3), "manifest": tmp_path / "_manifest"})
    (tmp_path / "_reads").write_text("")
    shards = pickle.loads(pickle.dumps(pipeline(pinned)._plan()[0])).shards
    assert len(shards[1].read(0, 10)) == 10
    assert {note["file"] for note in spy.reads(tmp_path, in_task=False)} == {"01.jsonl"}


def test_the_commands_see_what_they_see_without_it(tmp_path):
    source, pinned = corpus(tmp_path)
    writers.jsonl(tmp_path / "data/test.jsonl", [{"input_ids": [1]}, {"input_ids": [-1]}, {"input_ids": [-2]}])
    writers.jsonl(tmp_path / "data/train.jsonl", [{"input_ids": [1]}])
    source, pinned = source | {"split": "all"}, pinned | {"split": "all"}
    index(pinned)
    faults = [command.data("check", command.config(tmp_path, each), status=1) for each in (source, pinned)]
    assert faults[0] == faults[1]
    assert [fault["record"] for fault in faults[1]["faults"]] == [1, 2]
    source, pinned = source | {"exclude": "test*"}, pinned | {"exclude": "test*"}
    index(pinned)
    for name in "plan", "show", "check":
        assert command.data(name, command.config(tmp_path, pinned)) == command.data(
            name, command.config(tmp_path, source)
        )


def test_the_command_lists_a_streamed_source(tmp_path):
    config = command.config(tmp_path, corpus(tmp_path)[1] | {"stream": True})
    assert command.text("index", config).splitlines()[1].split()[:4] == ["data", "3", "3", "streamed"]
    assert command.data("index", config)["sources"][0]["added"] == 0


def test_a_new_file_of_another_kind_is_refused_for_a_streamed_source(tmp_path):
    source = {"path": tmp_path / "data", "manifest": tmp_path / "manifest", "stream": True}
    writers.jsonl(tmp_path / "data/1.jsonl", [{"text": "a"}])
    index(source)
    writers.jsonl(tmp_path / "data/0.jsonl", [{"input_ids": [1]}])
    with pytest.raises(DataError, match="'0.jsonl' holds documents of token ids, but '1.jsonl' holds text"):
        index(source)


def test_the_disk_cache_goes_by_the_time_of_a_copy_and_not_by_the_manifests(tmp_path):
    def read(place):
        source = {"path": f"spy://{tmp_path}/{place}", "manifest": tmp_path / "manifest", "stream": True}
        cached = raypipe.Pipeline(**dict(pipeline(source).config) | {"storage": {"cache_bytes": 10**6}})
        return run(cached)[0]["input_ids"][0, 0]

    for place in "one", "two":
        path = writers.jsonl(tmp_path / f"{place}/a.jsonl", [{"input_ids": [1]}])
    index({"path": f"spy://{tmp_path}/one", "manifest": tmp_path / "manifest", "stream": True})
    assert read("two") == 1
    os.utime(writers.jsonl(path, [{"input_ids": [2]}]), ns=(5, 5 * 10**9 + 5))
    assert read("two") == 2


def test_a_table_of_held_out_examples_is_read_and_one_of_both_kinds_is_refused(tmp_path):
    def indexed(name, *splits):
        records = [{"prompt": "a", "completion": "b", "split": split} for split in splits]
        index(source := {"path": writers.jsonl(tmp_path / f"{name}.jsonl", records), "manifest": tmp_path / name})
        return pipeline(source, BYTES)

    assert len(run(indexed("one", "test", "test"))[0].segments()) == 2
    with pytest.raises(ConfigError, match="held-out records would be trained on"):
        indexed("both", "train", "test").loader(engine="local")
