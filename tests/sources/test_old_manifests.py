"""A manifest of version 1 may list files that are now left out, and renamed its files as it gained others."""

import hashlib
import json
import shutil

import pyarrow as pa
import pytest

from raypipe import ConfigError, DataError
from tests import writers
from tests.indexing import index
from tests.support import documents, pipeline, refusal, remedy, run, segments_of

EVERY_FILE = {"split": "all", "config": "all", "exclude": []}
CARD = "---\nconfigs:\n- config_name: default\n  data_files: data/*\n---\n"


def index_as_version_1(source, doubts=()):
    """Write a manifest of all the files, without what version 2 added."""
    index(source | EVERY_FILE)
    _, line, body = source["manifest"].read_bytes().split(b"\n", 2)
    header = {
        name: value for name, value in json.loads(line).items() if name not in ("stores", "commits", "named_since")
    }
    header["settings"] = {name: value for name, value in header["settings"].items() if name not in EVERY_FILE}
    table = pa.ipc.open_stream(body).read_all().drop_columns(["tag", "known_as"])
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    rest = json.dumps(header | {"doubts": doubts, "former_lists": []}).encode() + b"\n" + sink.getvalue().to_pybytes()
    source["manifest"].write_bytes(f"raypipe manifest 1 {hashlib.sha256(rest).hexdigest()}\n".encode() + rest)


def corpus(tmp_path, *names):
    for number, name in enumerate(names, 1):
        writers.jsonl(tmp_path / "folder" / name, [{"input_ids": [number]}])
    return {"path": tmp_path / "folder", "manifest": tmp_path / "manifest"}


def test_one_that_lists_nothing_else_opens_as_it_is(tmp_path):
    index_as_version_1(source := corpus(tmp_path, "a.jsonl", "b.jsonl"))
    assert documents(source) == documents(source | EVERY_FILE) == [[1], [2]]
    with pytest.raises(ConfigError, match="sources.split was"):
        documents(source | {"split": "train"})
    shutil.rmtree(source["path"])
    assert pipeline(source).num_samples == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("setting", "names", "doubts"),
    [
        ("split", ["a/train.jsonl", "b/test.jsonl"], [["It holds the splits test and train.", []]]),
        ("split", ["a/train.jsonl", "b/test.jsonl"], []),
        ("config", ["data/a.jsonl", "sample/a.jsonl"], []),
        ("exclude", ["documents/a.jsonl", "more/attributes/a.jsonl"], [["It matches caches.", ["more/**"]]]),
    ],
)
def test_one_that_lists_files_which_are_left_out_is_refused_until_they_are_meant(
    tmp_path, setting, names, doubts, stream
):
    source = corpus(tmp_path, *names) | {"stream": stream}
    if setting == "config":
        writers.write(source["path"] / "README.md", CARD)
    index_as_version_1(source, doubts)
    message = refusal(source)
    assert "`raypipe index` again" in message
    assert documents(source | remedy(message, setting)) == [[1], [2]]
    if setting != "exclude":
        assert index(source)[0].files == 1
        assert documents(source) == [[1]]


def test_indexing_it_again_still_refuses_a_file_that_is_gone(tmp_path):
    index_as_version_1(source := corpus(tmp_path, "a/train.jsonl", "b/train.jsonl", "b/test.jsonl"))
    (source["path"] / "b/train.jsonl").unlink()
    with pytest.raises(DataError, match="^[^\n]*b/train.jsonl is in the source's manifest, but is gone[^\n]*\n[^\n]*$"):
        index(source)


def test_the_names_that_it_gave_last_are_kept_and_all_its_states_open(tmp_path):
    def write(name):
        writers.jsonl(tmp_path / name, [{"input_ids": [sum(name.encode()), number]} for number in range(40)])

    def pause():
        with pipeline(listed).loader(engine="local") as loader:
            next(iter(loader))
            return loader.state_dict(), list(map(segments_of, loader))

    listed = {"path": [tmp_path / "A", tmp_path / "B"], "fraction": 0.5}
    source = listed | {"manifest": tmp_path / "manifest"}
    write("A/x.jsonl")
    write("B/y.jsonl")
    index(source | EVERY_FILE)
    first, _ = pause()
    write("B/x.jsonl")
    index_as_version_1(source)
    second, rest = pause()
    for name in "A/y.jsonl", "A/z.jsonl":
        assert list(map(segments_of, run(pipeline(source), state=second))) == rest
        assert run(pipeline(source), state=first)
        write(name)
        index(source)
