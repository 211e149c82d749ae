import os

import pytest

from raypipe import ConfigError, DataError
from tests.cluster.support import pretend_two_nodes, same_on_both_engines
from tests.loader.test_changes import MIXED, corpus
from tests.stages.test_selecting import BYTES, delivered, fussy, make, numbers, salted, scored
from tests.support import documents, left_out, pipeline, plain, run

SELECTED = {"where": "score != 4", "fraction": 0.95, "holdout": 10, "transform": fussy, "on_error": "skip"}


def test_all_five_equal_the_local_engine_in_a_mixture_and_in_validation(tmp_path, caplog):
    sources = [
        {"path": scored(tmp_path / "a", "csv"), "stream": True, "weight": 1} | SELECTED,
        {"path": scored(tmp_path / "b"), "weight": 2} | SELECTED | {"transform": salted},
    ]
    mixture = pipeline(sources, BYTES, seq_len=32, window_bytes=600, epoch_steps=20)
    same_on_both_engines(mixture, rank=1, world_size=2)
    assert {caplog.messages.count(message) for message in caplog.messages} == {2}  # Once for each engine.
    same_on_both_engines(pipeline(sources, BYTES, seq_len=32, epoch_steps=8).validation(), rank=0, world_size=2)


def test_functions_of_one_name_that_no_module_has_run_in_the_tasks_and_are_told_apart(tmp_path):
    def made(mark):
        names = {"__name__": "__main__", "os": os}
        exec(f"def tell(record, seed):\n    return {{'text': f'{mark} {{os.getpid()}}'}}", names)
        return make(tmp_path, {"transform": names["tell"]})

    scored(tmp_path)
    for mark in "ab":
        marks, pids = zip(*map(str.split, delivered(made(mark), engine="ray", rank=0, world_size=2)))
        assert set(marks) == {mark}
        assert str(os.getpid()) not in pids


def test_its_exception_reaches_the_rank_with_its_place(tmp_path):
    with pytest.raises(DataError, match=r"record 11, makes the transform .* raise KeyError.*test_selecting.py, line"):
        run(make(scored(tmp_path), {"transform": fussy}, sampler="sequential"), engine="ray")


@pytest.mark.parametrize("stream", [False, True])
def test_prepare_and_the_dataset_have_what_the_loader_has(tmp_path, stream):
    source = make(scored(tmp_path / "data"), SELECTED | {"stream": stream}, strategy="none")
    written = source.prepare(tmp_path / "training").written
    source.validation().prepare(tmp_path / "validation")
    for name, its in ("training", source), ("validation", source.validation()):
        assert sorted(int(bytes(ids)) for ids in documents(tmp_path / name)) == numbers(its)
    assert left_out(source).items() <= written.items()
    rows = source.dataset().iter_rows()
    assert sorted(int(bytes(row["input_ids"][: row["length"]].tolist())) for row in rows) == numbers(source)
    with pytest.raises(ConfigError, match="prepared from other data or settings"):
        make(tmp_path / "data", SELECTED | {"stream": stream, "fraction": 0.7}).prepare(tmp_path / "training")


def test_a_run_that_is_changed_goes_on_as_on_the_local_engine(tmp_path):
    counted, streamed = corpus(tmp_path, "a", holdout=10), corpus(tmp_path, "b", "jsonl", stream=True)
    with pipeline([counted | {"weight": 1}, streamed | {"weight": 1}], **MIXED).loader(engine="local") as loader:
        list(loader)
        state = loader.state_dict()
    for name in "a/1.parquet", "b/1.jsonl":
        (tmp_path / name).unlink()
    blocklist = ["1.*", {"file": "0.*", "record": 7}]
    changed = pipeline([its | {"weight": 1, "blocklist": blocklist} for its in (counted, streamed)], **MIXED)
    found = {}
    for engine in "local", "ray":
        with changed.loader(engine=engine, rank=1, world_size=2) as loader:
            loader.load_state_dict(state)
            batches = list(loader)
            loader.set_weights({"a": 3})
            batches += loader
            loader.skip(2)
            found[engine] = list(map(plain, [*batches, *loader])), loader.state_dict()
    assert found["ray"] == found["local"]


def test_slabs_tell_the_tokens_of_sources_without_weights(tmp_path, monkeypatch):
    pretend_two_nodes(monkeypatch)
    source, tokens = pipeline([corpus(tmp_path, "a"), corpus(tmp_path, "b")], seq_len=16), {}
    for engine in "local", "ray":
        with source.loader(engine=engine, rank=1, world_size=2) as loader:
            list(loader)
            tokens[engine] = [loader.metrics()[f"sources/{name}/tokens"] for name in "ab"]
    assert tokens["ray"] == tokens["local"] == [loader.tokens_seen // 2] * 2
