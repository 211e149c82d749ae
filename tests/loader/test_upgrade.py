"""States of earlier versions, and the settings that a resume may add."""

import pytest

from raypipe import StateError
from tests import writers
from tests.support import SMOL, as_version_1, as_version_2, numbered, pipeline, plain, run, segments_of

BYTES = {"type": "byte"}


def broken_off(source, steps=2):
    """A state after some steps, and the batches that follow it."""
    with source.loader(engine="local") as loader:
        batches = list(loader)
        return loader.state_dict(after=batches[steps - 1]), list(map(plain, batches[steps:]))


@pytest.mark.parametrize("as_old", [as_version_1, as_version_2])
def test_an_old_state_goes_on_and_points_to_the_changelog_once(tmp_path, caplog, as_old):
    source = pipeline(writers.jsonl(tmp_path / "a.jsonl", [{"text": str(n)} for n in range(99)]), BYTES)
    state, rest = broken_off(source)
    with source.loader(engine="local") as loader:
        loader.load_state_dict(as_old(state))
        assert list(map(plain, loader)) == rest
        loader.load_state_dict(loader.state_dict())
    assert ["CHANGELOG.md" in message for message in caplog.messages] == [True]


def test_an_old_state_over_a_folder_of_splits_is_told_how_to_get_its_files_back(tmp_path):
    for name in "train", "test":
        writers.parquet(tmp_path / f"{name}.parquet", input_ids=numbered([5] * 20))
    state, rest = broken_off(pipeline({"path": tmp_path, "split": "all"}))
    with pytest.raises(StateError, match=r"set `split: all`, `config: all` and `read_copies: true`"):
        run(pipeline(tmp_path), state=as_version_2(state))
    every_file = {"path": tmp_path, "split": "all", "config": "all", "read_copies": True}
    assert list(map(plain, run(pipeline(every_file), state=as_version_2(state)))) == rest


@pytest.mark.parametrize("stream", [False, True])
def test_a_window_that_has_lost_rows_since_an_old_state_starts_again(tmp_path, stream):
    ids = numbered([8] * 40)
    path = writers.parquet(tmp_path / "a.parquet", input_ids=ids)
    state, _ = broken_off(source := pipeline({"path": path, "stream": stream}))
    state["position"]["streams"][0][2] = 45
    assert sorted(writers.flat(map(segments_of, run(source, state=as_version_2(state))))) == ids


def test_settings_that_say_what_is_meant_may_be_added_but_not_taken_back(tmp_path):
    records = [{"prompt": str(n), "completion": "a", "split": "train"} for n in range(99)]
    source = {"path": writers.jsonl(tmp_path / "a.jsonl", records)}
    state, rest = broken_off(pipeline(source, BYTES))
    for added in {"ignore": ["images"]}, {"ignore": ["system", "images"]}, {"where": "split = 'train'"}:
        before, source = source, source | added
        with pipeline(source, BYTES).loader(engine="local") as loader:
            loader.load_state_dict(state)
            assert loader.state_dict()["sources"][0]["rules"] == state["sources"][0]["rules"]
            state = loader.state_dict()
            assert list(map(plain, loader)) == rest
        with pytest.raises(StateError, match=f"{min(added)} of source 'a' has lost or changed"):
            run(pipeline(before, BYTES), state=state)


@pytest.mark.model
def test_an_old_run_keeps_its_empty_replies_until_it_is_told_otherwise(tmp_path):
    replies = ["Yes.", ""] * 20
    chats = [
        {"messages": [{"role": "user", "content": "So?"}, {"role": "assistant", "content": one}]} for one in replies
    ]
    source = {"path": writers.jsonl(tmp_path / "a.jsonl", chats)}
    state, rest = broken_off(pipeline(source | {"empty_replies": "train"}, SMOL, seq_len=48))
    assert list(map(plain, run(pipeline(source, SMOL, seq_len=48), state=as_version_2(state)))) == rest
    masking = run(pipeline(source | {"empty_replies": "mask"}, SMOL, seq_len=48), state=as_version_2(state))
    assert {segment.record % 2 for batch in masking for segment in batch.segments()} == {0}


@pytest.mark.parametrize("narrower", ["split = 'train' AND (n > 9)", "(n > 9) and label"])
def test_a_condition_on_marks_may_be_joined_to_where(tmp_path, narrower):
    records = [{"text": str(n), "n": n, "split": "train", "label": True} for n in range(99)]
    source = {"path": writers.jsonl(tmp_path / "a.jsonl", records)}
    state, rest = broken_off(pipeline(source | {"where": "n > 9"}, BYTES))
    assert list(map(plain, run(pipeline(source | {"where": narrower}, BYTES), state=as_version_2(state)))) == rest
    with pytest.raises(StateError, match="where of source"):
        run(pipeline(source | {"where": "(n > 9) and n < 50"}, BYTES), state=state)
