"""Lance tables. `tests/objects/test_features.py` tries each feature on one with deleted rows."""

import shutil
import sys
from datetime import timedelta

import lance
import pyarrow as pa
import pytest

from raypipe import DataError, StateError
from tests import command, writers
from tests.indexing import index
from tests.support import pipeline, plain, refusal, run, texts

pytestmark = pytest.mark.slow

BYTES = {"type": "byte"}
WORDS = [f"word {number}" for number in range(60)]


def write(path, words=WORDS, **options):
    return lance.write_dataset(pa.table({"text": words}), path, max_rows_per_file=25, **options)


def change(path):
    write(path, ["new"], mode="append").delete("text LIKE '%7'")


CHANGED = [word for word in [*WORDS, "new"] if not word.endswith("7")]


@pytest.mark.parametrize("counts_down", [False, True])
def test_the_latest_version_is_read_unless_a_revision_names_another(tmp_path, counts_down):
    write(path := tmp_path / "a.lance", enable_v2_manifest_paths=counts_down).tags.create("first", 1)
    change(path)
    assert texts(path) == CHANGED
    assert texts({"path": path, "revision": 1}) == texts({"path": path, "revision": "first"}) == WORDS
    assert "has no version 9" in refusal({"path": path, "revision": 9})
    assert "tag other does not exist" in refusal({"path": path, "revision": "other"})


def test_a_run_and_its_resume_stay_at_their_version(tmp_path):
    write(path := tmp_path / "a.lance")
    settings = {"sources": {"path": path, "holdout": 4}, "tokenizer": BYTES, "window_bytes": 50}
    expected = list(map(plain, run(pipeline(**settings))))
    with pipeline(**settings).loader(engine="local", read_ahead=0) as loader:
        first, state = next(loader), loader.state_dict()
        change(path)
        lance.dataset(path).optimize.compact_files()
        assert list(map(plain, [first, *loader])) == expected
    assert list(map(plain, run(pipeline(**settings), state=state))) == expected[1:]
    lance.dataset(path).cleanup_old_versions(timedelta(0))
    with pytest.raises(StateError, match="has no version 1"):
        run(pipeline(**settings), state=state)


def test_a_version_that_cannot_be_read_stops_a_new_run_and_no_resume(tmp_path):
    write(path := tmp_path / "a.lance")
    with pipeline(path, BYTES).loader(engine="local") as loader:
        next(loader)
        state, rest = loader.state_dict(), list(map(plain, loader))
    lance.write_dataset(pa.table({"number": [1.5]}), path, mode="overwrite")
    assert "number" in refusal(path)
    assert list(map(plain, run(pipeline(path, BYTES), state=state))) == rest


def test_a_table_that_was_written_again_is_another_table(tmp_path):
    write(path := tmp_path / "a.lance")
    with pipeline(path, BYTES).loader(engine="local") as loader:
        state = loader.state_dict()
    shutil.rmtree(path)
    write(path, WORDS[::-1])
    assert texts(path) == WORDS[::-1]
    with pytest.raises(StateError, match="is not what the state was saved with"):
        run(pipeline(path, BYTES), state=state)


def test_a_folder_of_tables_has_splits_and_notes(tmp_path):
    for name in "train", "test":
        write(tmp_path / f"{name}.lance", [name])
    writers.write(tmp_path / "notes.txt", "These are no data.")
    assert texts(tmp_path) == texts(tmp_path / "*.lance") == ["train"]
    assert texts({"path": tmp_path, "split": "test"}) == texts({"path": tmp_path, "exclude": "train.lance"}) == ["test"]


def test_a_part_of_a_table_is_refused(tmp_path):
    write(tmp_path)
    assert "may hold deleted rows" in refusal(tmp_path / "data")
    assert "can only be read whole" in refusal({"path": tmp_path, "exclude": next(tmp_path.glob("data/*")).name})


def test_columns_may_have_any_name(tmp_path):
    lance.write_dataset(pa.table({"the text": ["a", "b"], "select": [{"n": 1}, {"n": 2}]}), tmp_path)
    assert texts({"path": tmp_path, "text": "the text", "where": '"select".n = 2'}) == ["b"]


def test_a_lost_data_file_is_never_skipped(tmp_path):
    write(tmp_path)
    next(tmp_path.glob("data/*")).unlink()
    with pytest.raises(DataError, match="cannot be read: .*Not found"):
        texts({"path": tmp_path, "on_error": "skip", "stream": True})


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    write(tmp_path)
    monkeypatch.setitem(sys.modules, "lance", None)
    assert "raypipe's `lance` extra" in refusal(tmp_path)


def test_a_manifest_pins_a_version_and_the_commands_read_it(tmp_path):
    write(path := tmp_path / "a.lance")
    index(pinned := {"path": path, "manifest": tmp_path / "manifest"})
    change(path)
    assert texts(pinned) == WORDS
    found = command.data("inspect", path)
    assert (found["formats"], found["documents"], found["columns"][0]["name"]) == (["lance"], len(CHANGED), "text")
    assert f"{len(CHANGED)} samples" in command.text("check", command.config(tmp_path, path, BYTES))


def test_a_table_is_read_from_the_s3_that_its_url_or_the_environment_names(tmp_path, s3, monkeypatch):
    """Lance's client is given keys and a region, and the test's server in place of any metadata service."""
    for name in "AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT":
        monkeypatch.setenv(name, f"http://{s3.endpoint}")
    write(tmp_path)
    change(tmp_path)
    assert texts(url := s3.upload(tmp_path)) == CHANGED
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{s3.endpoint}/elsewhere")
    assert texts(s3.with_options(url)) == CHANGED
