"""A state holds the commits that it read, and a resume goes back to them whatever was pushed since."""

import itertools
import json

import pytest
from torch.distributed import checkpoint

from raypipe import ConfigError, DataError, StateError
from tests import writers
from tests.support import pipeline, plain, run, segments_of, torchrun

REPO = "some/data"


def lines(ids):
    return "".join(json.dumps({"input_ids": [one] * 8}) + "\n" for one in ids).encode()


def push(hub, first, branch="main"):
    return hub.push(REPO, {f"{n}.jsonl": lines(range(first + 20 * n, first + 20 * n + 20)) for n in range(2)}, branch)


def interrupted(source):
    """Gives the state after two steps, and the rest of the epoch."""
    with source.loader(engine="local") as loader:
        list(itertools.islice(loader, 2))
        return loader.state_dict(), list(map(plain, loader))


MAKERS = {
    "counted": lambda: pipeline(REPO),
    "streamed": lambda: pipeline({"path": REPO, "stream": True, "revision": "main"}),
    "mixture": lambda: pipeline(
        [{"path": REPO, "weight": 1, "name": "new"}, {"path": REPO, "revision": "old", "weight": 1}], epoch_steps=8
    ),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_resume_reads_the_states_commit(hub, kind):
    push(hub, 300, "old")
    push(hub, 100)
    state, rest = interrupted(MAKERS[kind]())
    for branch in "main", "old":
        push(hub, 500, branch)
        hub.push(REPO, {"1.jsonl": None, "more.jsonl": lines([7])}, branch)
    with (source := MAKERS[kind]()).loader(engine="local") as loader:
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        assert list(map(plain, loader)) == rest
    assert not any("more" in file.path for file in source.files)
    assert any("more" in file.path for file in MAKERS[kind]().files)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_commit_survives_a_distributed_checkpoint(hub, tmp_path):
    push(hub, 100)
    state, rest = interrupted(pipeline(REPO))
    checkpoint.save({"loader": state}, checkpoint_id=tmp_path)
    push(hub, 500)
    with pipeline(REPO).loader(engine="local") as loader:
        checkpoint.load({"loader": loader}, checkpoint_id=tmp_path)
        assert list(map(plain, loader)) == rest


def test_validation_follows_a_resume_to_its_commit(hub):
    def held_out(loader):
        return [ids[0] for batch in loader for ids in segments_of(batch)]

    push(hub, 100)
    state, _ = interrupted(first := pipeline({"path": REPO, "holdout": 4}))
    push(hub, 500)
    expected = held_out(run(first.validation()))
    assert len(expected) == 4
    assert max(expected) < 500
    source = pipeline({"path": REPO, "holdout": 4})
    with source.validation().loader(engine="local") as early, source.loader(engine="local") as loader:
        loader.load_state_dict(state)
        assert held_out(early) == held_out(run(source.validation())) == expected


def test_a_revision_that_names_another_commit_is_refused(hub):
    first = push(hub, 100)
    state, rest = interrupted(pipeline(REPO))
    second = hub.push(REPO, {"notes.md": b"The data is the same."})
    assert list(map(plain, run(pipeline({"path": REPO, "revision": first}), state=state))) == rest
    with pipeline({"path": REPO, "revision": second}).loader(engine="local") as loader:
        with pytest.raises(StateError, match=f"saved at the commit {first} of {REPO}, but the revision '{second}'"):
            loader.load_state_dict(state)
        loader.load_state_dict(state, allow_source_changes=True)
        assert list(map(plain, loader)) == rest
        assert second in json.dumps(loader.state_dict())


def test_a_commit_that_is_gone_is_refused_and_nothing_changes(hub):
    first = push(hub, 100)
    state, rest = interrupted(pipeline(REPO))
    push(hub, 100)  # The history is squashed.
    del hub.commits[REPO, first]
    with pipeline(REPO).loader(engine="local") as loader:
        before = loader.state_dict()
        with pytest.raises(StateError, match=f"commit {first} of {REPO}.* cannot be read.*no such"):
            loader.load_state_dict(state)
        assert loader.state_dict() == before
        loader.load_state_dict(state, allow_source_changes=True)
        assert list(map(plain, loader)) == rest


def test_a_config_that_the_states_commit_lacks_is_a_change_of_source(hub):
    first = push(hub, 100)
    state, _ = interrupted(pipeline(REPO))
    card = b"---\nconfigs:\n- {config_name: new, data_files: new.jsonl}\n---\n"
    hub.push(REPO, {"README.md": card, "new.jsonl": lines(range(500, 540))})
    with pipeline({"path": REPO, "config": "new"}).loader(engine="local") as loader:
        with pytest.raises(StateError, match=f"commit {first} of {REPO}.*'new'.*allow_source_changes"):
            loader.load_state_dict(state)
        loader.load_state_dict(state, allow_source_changes=True)
        assert sorted(ids[0] for batch in loader for ids in segments_of(batch)) == list(range(500, 540))


def test_a_state_that_is_refused_for_another_reason_leaves_the_commit_alone(hub):
    push(hub, 100)
    state, _ = interrupted(pipeline(REPO))
    push(hub, 500)
    with (source := pipeline(REPO, seed=1)).loader(engine="local") as loader:
        with pytest.raises(StateError, match="order.seed"):
            loader.load_state_dict(state)
        assert min(ids[0] for batch in [*loader, *run(source)] for ids in segments_of(batch)) == 500


def break_card(hub, repo=REPO):
    """Pushes a README with several configs and no default, so that no source without `config` can be opened."""
    card = b"---\nconfigs:\n- {config_name: a, data_files: 0.jsonl}\n- {config_name: b, data_files: 1.jsonl}\n---\n"
    hub.push(repo, {"README.md": card})


def delete_branch(hub):
    del hub.branches[REPO, "main"]


BREAKS = {
    "several configs": break_card,
    "no files": lambda hub: hub.push(REPO, {"0.jsonl": None, "1.jsonl": None, "README.md": b"Moved."}),
    "damage": lambda hub: hub.push(REPO, {"2.parquet": b"PAR1 and no more", "0.jsonl": None, "1.jsonl": None}),
    "no branch": delete_branch,
}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("breaking", BREAKS)
def test_a_push_that_cannot_be_read_stops_a_new_run_and_no_resume(hub, kind, breaking):
    push(hub, 300, "old")
    push(hub, 100)
    state, rest = interrupted(MAKERS[kind]())
    BREAKS[breaking](hub)
    hub.push(REPO, {"0.jsonl": None, "1.jsonl": None, "README.md": b"Moved."}, "old")
    with (source := MAKERS[kind]()).loader(engine="local") as loader:
        with pytest.raises(StateError, match="order.seed"):
            loader.load_state_dict(state | {"settings": state["settings"] | {"order.seed": 1}})
        for use in next, list, type(loader).has_next, type(loader).metrics, lambda its: its.seek(1):
            with pytest.raises((ConfigError, DataError), match=REPO):
                use(loader)
        with pytest.raises(StateError, match="has no state.*Call load_state_dict first"):
            loader.state_dict()
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        assert list(map(plain, loader)) == rest
    assert source.files


def test_a_resume_finds_its_commit_in_each_of_several_broken_repositories(hub):
    def made():
        return pipeline([{"path": REPO, "holdout": 4}, "other/notes"])

    push(hub, 100)
    hub.push("other/notes", {"0.jsonl": lines([7]), "1.jsonl": lines([8])})
    state, rest = interrupted(first := made())
    break_card(hub)
    break_card(hub, "other/notes")
    with (source := made()).validation().loader(engine="local") as early:
        assert list(map(plain, run(source, state=state))) == rest
        assert list(map(plain, early)) == list(map(plain, run(first.validation())))


def test_batches_have_the_form_of_the_states_commit(hub):
    def made():
        return pipeline({"path": REPO, "keep": "score"})

    hub.push(REPO, {"0.jsonl": b'{"input_ids": [1, 2, 3, 4, 5, 6, 7, 8], "score": 0.5}\n' * 40})
    state, _ = interrupted(made())
    hub.push(REPO, {"0.jsonl": b'{"input_ids": [1, 2, 3, 4, 5, 6, 7, 8], "score": "high"}\n' * 40})
    assert run(made(), state=state)[0].columns["score"].tolist() == [0.5] * 4


def test_a_pinned_pipeline_opens_the_commit_that_it_first_found(hub, tmp_path):
    first = push(hub, 100)
    assert pipeline(REPO).pinned(tmp_path).num_samples == 40
    break_card(hub)
    assert pipeline(REPO).pinned(tmp_path).num_samples == 40
    hub.push(REPO, {"README.md": None, "1.jsonl": None})
    del hub.commits[REPO, first]
    assert pipeline(REPO).pinned(tmp_path).num_samples == 20
    break_card(hub)
    assert pipeline(REPO).pinned(tmp_path).num_samples == 20


def push_after_the_first_listing(hub):
    def on_request(url):
        if "/tree/" in url and len(hub.commits) == 1:
            push(hub, 500)

    hub.failure = on_request


def test_sources_in_one_repository_share_a_commit(hub):
    push(hub, 100)
    push_after_the_first_listing(hub)
    batches = run(pipeline([f"hf://datasets/{REPO}/{n}.jsonl" for n in range(2)]))
    assert sorted(ids[0] for batch in batches for ids in segments_of(batch)) == list(range(100, 140))


RANK = """
import torch.distributed as dist
from tests.hub import assert_on_loopback
from tests.support import pipeline

assert_on_loopback()
dist.init_process_group("gloo")
for turn in range(2):
    if turn == dist.get_rank():
        with pipeline("some/data").loader(engine="local") as loader:
            print(loader.state_dict()["sources"][0]["data"], flush=True)
    dist.barrier()
"""


@pytest.mark.slow
def test_ranks_on_the_local_engine_share_a_commit_and_its_listing_and_reads(hub, tmp_path):
    first = push(hub, 100)
    push_after_the_first_listing(hub)
    assert torchrun(writers.write(tmp_path / "rank.py", RANK)).count(first) == 2
    assert [sum(kind in url for url in hub.requests) for kind in ("/tree/", "/resolve/")] == [1, 2]
