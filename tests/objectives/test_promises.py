"""What every objective must keep, whatever its batches hold."""

import itertools
import json
import pickle

import pytest
import torch

import raypipe
from raypipe import ConfigError, StateError
from raypipe.util.digest import digest
from tests.objectives.cases import BYTES, OBJECTIVES, lines_of, pipeline_of, source_of
from tests.support import left_out, pipeline, plain, run, steps

each_objective = pytest.mark.parametrize("name", OBJECTIVES)


def ids_of(source):
    return {number for batch in run(source) for number in batch.columns["id"].tolist()}


@pytest.fixture(params=["counted", "streamed", "mixture", "schedule"])
def varied(request, tmp_path, name):
    one = source_of(name, tmp_path / "a.parquet")
    if request.param == "mixture":
        other = source_of(name, tmp_path / "b.jsonl", 20, first=100, weight=1, stream=True)
        return pipeline_of(name, [one | {"weight": 2}, other], epoch_steps=12, window_bytes=1500)
    seq_len = {0: 32, 2: 12, 5: 40} if request.param == "schedule" else 32
    return pipeline_of(name, one | {"stream": request.param == "streamed"}, window_bytes=1500, seq_len=seq_len)


@each_objective
def test_steps_are_the_same_at_any_world_size_and_after_any_resume(varied):
    alone, shared = (steps(varied, ranks, lines_of) for ranks in (1, 4))
    assert {step: sorted(lines) for step, lines in shared.items()} == {step: sorted(its) for step, its in alone.items()}
    with varied.loader(engine="local") as loader:
        seen = [(plain(batch), json.dumps(loader.state_dict())) for _ in range(2) for batch in loader]
    for done in range(0, len(seen) - 1, 4):
        assert list(map(plain, run(varied, 2, json.loads(seen[done][1])))) == [batch for batch, _ in seen[done + 1 :]]
    with varied.loader(engine="local") as loader:
        loader.seek(7)
        assert plain(next(iter(loader))) == seen[7][0]


@each_objective
def test_selection_and_the_holdout_divide_the_records(tmp_path, name):
    source = pipeline_of(name, source_of(name, tmp_path / "a.jsonl", where="id < 50", holdout=12))
    trained, held = ids_of(source), ids_of(source.validation())
    assert held
    assert sorted([*trained, *held]) == list(range(50))
    halved = pipeline_of(name, source_of(name, tmp_path / "a.jsonl", transform=lambda r, _: r if r["id"] % 2 else None))
    assert ids_of(halved) == set(range(1, 60, 2))


@each_objective
def test_scale_gives_the_mean_over_the_step(tmp_path, name):
    source = pipeline_of(name, source_of(name, tmp_path / "a.jsonl", 31), global_size=7, micro_size=2)
    totals = steps(source, 3, lambda batch: [float(batch.scale(torch.tensor(1.0))) / 3])
    assert [sum(parts) for parts in totals.values()] == pytest.approx([1] * len(totals))


@each_objective
def test_a_filler_has_the_keys_of_any_batch_and_a_batch_can_travel(tmp_path, name):
    source = pipeline_of(name, source_of(name, tmp_path / "a.jsonl", 1, first=2), seq_len=128)
    (real,), (filler,) = (run(source, rank=rank, world_size=2) for rank in range(2))
    assert (filler.is_filler, filler.num_examples, real.num_examples) == (True, 0, 1)
    assert list(filler) == list(real)
    assert all(len(value) for value in filler.values() if torch.is_tensor(value))
    assert plain(pickle.loads(pickle.dumps(real)).to("cpu")) == plain(real)


@each_objective
def test_overlong_records_are_dropped_or_refused_on_request(tmp_path, name):
    source = source_of(name, tmp_path / "a.jsonl")
    dropping = pipeline_of(name, source | {"overlong": "drop"})
    assert 0 < left_out(dropping)["overlong_records"] == 60 - len(ids_of(dropping)) < 60
    with pytest.raises(raypipe.DataError, match="more than packing.seq_len"):
        run(pipeline_of(name, source | {"overlong": "error"}))


def test_a_state_is_refused_under_another_objective_or_seed(tmp_path):
    source, masked = source_of("masked", tmp_path / "a.jsonl"), OBJECTIVES["masked"][0]
    with pipeline_of("masked", source, sampler="sequential").loader(engine="local") as loader:
        state = loader.state_dict()
    changes = [{"objective": "causal"}, {"objective": masked | {"rate": 0.3}}, {"seed": 5}]
    for change in changes:
        with pytest.raises(StateError, match=next(iter(change))):
            run(pipeline_of("masked", source, sampler="sequential", **change), state=state)


@pytest.mark.parametrize(
    ("objective", "source", "settings", "message"),
    [
        ("seq2seq", {}, {}, "objective.type is 'seq2seq'"),
        ({"type": "causal", "rate": 0.2}, {}, {}, "objective.rate applies to type masked"),
        ({"type": "masked", "rate": 0}, {}, {}, "objective.rate is 0"),
        ({"type": "classification", "classes": [True, False]}, {}, {}, "quote words"),
        ({"type": "classification", "classes": ["a", "a"]}, {}, {}, "each class once"),
        ("masked", {}, {"labels": "next_token"}, "objective masked needs 'same_position'"),
        ("classification", {}, {"layout": "packed"}, "needs 'padded'"),
        ("generation", {}, {"padding_side": "right"}, "needs 'left'"),
        ("contrastive", {}, {}, r"texts: \[query, positive\]"),
        ("contrastive", {"texts": ["a", "a"]}, {}, "twice"),
        ("causal", {"label": "x"}, {}, "is for `objective: classification`"),
        ("masked", {"texts": ["a", "b"]}, {}, "is for `objective: contrastive`"),
    ],
)
def test_settings_that_do_not_suit_the_objective_are_refused_at_once(objective, source, settings, message):
    with pytest.raises(ConfigError, match=message):
        pipeline({"path": "nowhere"} | source, BYTES, objective=objective, **settings)


@pytest.mark.parametrize(("name", "use"), list(itertools.product(list(OBJECTIVES)[1:], ["dataset", "prepare"])))
def test_rows_and_shards_are_refused_where_they_would_lose_something(tmp_path, name, use):
    source = pipeline_of(name, source_of(name, tmp_path / "a.jsonl", keep=[]))
    with pytest.raises(ConfigError, match="cannot hold"):
        source.dataset() if use == "dataset" else source.prepare(tmp_path / "out")


@each_objective
def test_static_batches_have_one_shape_and_no_blank_example_counts(tmp_path, name):
    source = source_of(name, tmp_path / "a.jsonl", 20) | ({"texts": ["query", "text"]} if name == "contrastive" else {})
    settings = {"shape": "static", "last": "drop" if name == "contrastive" else "pad"}
    batches = run(pipeline_of(name, source, **settings), rank=1, world_size=2)
    assert len({str({key: getattr(its, "shape", its) for key, its in batch.items()}) for batch in batches}) == 1
    if name == "classification":
        assert batches[-1]["labels"].tolist()[1:] == [-100, -100]
    if name == "contrastive":
        for change, world_size in ({"last": "pad"}, 2), ({}, 4):
            with pytest.raises(ConfigError, match="blank examples"):
                run(pipeline_of(name, source, **settings | change), rank=world_size - 1, world_size=world_size)


@pytest.mark.parametrize(("name", "pinned"), [("masked", "f2818388779654f6"), ("contrastive", "97b234ad52439726")])
def test_the_masks_the_spreading_and_the_turns_that_follow_a_state_never_change(tmp_path, name, pinned):
    sources = [source_of(name, tmp_path / f"{first}.jsonl", 30, first, weight=first) for first in (100, 300)]
    batches = run(pipeline_of(name, sources, sampler="sequential", epoch_steps=20))
    assert digest(list(map(lines_of, batches))) == pinned
