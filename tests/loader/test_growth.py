"""Files that are added to a manifest join at the source's next pass."""

import json
import random
from collections import Counter

import pytest

from raypipe import RandomSampler, StateError
from tests import writers
from tests.indexing import index
from tests.support import numbered, pipeline, plain, random_lengths, run, segments_of

SMALL = {"window_bytes": 300, "seq_len": 12}


def add(folder, *numbers, form="jsonl"):
    """A file's tokens are in the thousand of its number."""
    for number in numbers:
        documents = numbered(random_lengths(14, 8, seed=number), first=1000 * number)
        if form == "bin":
            writers.llmc(folder / f"{number}.bin", writers.flat(documents))
        else:
            writers.table(folder / f"{number}.{form}", [{"input_ids": ids} for ids in documents])


def trace(source, epochs, state=None):
    """Each batch, with the state before it."""
    found = []
    with source.loader(engine="local") as loader:
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        while loader.epoch < epochs:
            before = loader.state_dict()
            for batch in loader:
                found.append((before, batch))
                before = loader.state_dict()
    return found


def content(batches):
    """Without the steps' numbers."""
    return [segments_of(batch) for batch in batches]


def files_in(batches):
    return {ids[0] // 1000 for batch in batches for ids in segments_of(batch)}


def pinned_source(tmp_path, name="data", **settings):
    return {"path": tmp_path / name, "manifest": tmp_path / f"{name}.manifest"} | settings


@pytest.mark.slow
@pytest.mark.parametrize(("form", "is_streamed"), [("jsonl", False), ("bin", False), ("parquet", True)])
@pytest.mark.parametrize("splits", [1, 2])
def test_a_pass_keeps_its_files_and_later_ones_have_all(tmp_path, form, is_streamed, splits):
    source = pinned_source(tmp_path, stream=is_streamed)

    def grown(*numbers):
        add(tmp_path / "data", *numbers, form=form)
        index(source)
        return pipeline(source, splits=splits, **SMALL)

    old = trace(grown(2, 4, 6), splits)
    new = grown(1, 5)
    fresh = run(new, 2 * splits)
    assert files_in(batch for batch in fresh if batch.epoch < splits) == {1, 2, 4, 5, 6}
    assert content(run(new, 2 * splits, old[0][0])) == content(fresh)
    later = content(batch for batch in fresh if batch.epoch >= splits)
    for step in range(1, len(old)):
        assert content(run(new, 2 * splits, old[step][0])) == content(batch for _, batch in old[step:]) + later

    resumed = trace(new, 2 * splits, old[1][0])
    for step, (state, _) in enumerate(resumed):
        assert len(json.dumps(state)) < 1024
        assert (sum("=" not in word for word in state["sources"][0]["data"].split()) == 4) == (step + 1 < len(old))
        assert list(map(plain, run(new, 2 * splits, state))) == [plain(batch) for _, batch in resumed[step:]]

    newest = grown(3)
    later = content(batch for batch in run(newest, 2 * splits) if batch.epoch >= splits)
    assert content(run(newest, 2 * splits, resumed[1][0])) == content(batch for _, batch in old[2:]) + later
    assert files_in(run(newest, 2 * splits, resumed[-2][0])) <= {1, 2, 4, 5, 6}


@pytest.mark.slow
@pytest.mark.parametrize("is_streamed", [False, True])
def test_seeking_and_counting_follow_the_files_of_each_pass(tmp_path, is_streamed):
    source = pinned_source(tmp_path, stream=is_streamed)
    add(tmp_path / "data", 2, 4)
    index(source)
    old = trace(pipeline(source, **SMALL), 2)
    add(tmp_path / "data", 1, 3)
    index(source)
    new = pipeline(source, **SMALL)
    whole = [batch for _, batch in old[:-2]] + run(new, 3, old[-2][0])
    with new.loader(engine="local") as loader:
        loader.load_state_dict(old[-2][0])
        assert (loader.has_next(2), loader.has_next(3)) == (True, False)
        for step in random.Random(0).sample(range(len(whole)), len(whole)):
            loader.seek(step)
            state, batch = loader.state_dict(), next(iter(loader))
            assert plain(batch) == plain(whole[step])
            assert list(map(plain, run(new, 3, state))) == list(map(plain, whole[step:]))

        loader.load_state_dict(state := trace(new, 3, old[-2][0])[-1][0])
        with pytest.raises(StateError, match="Cannot seek"):
            loader.seek(1)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.slow
def test_in_a_mixture_each_source_grows_at_its_own_next_pass(tmp_path, is_streamed):
    sources = [pinned_source(tmp_path, "a", weight=1, stream=is_streamed), pinned_source(tmp_path, "b", weight=2)]
    add(tmp_path / "a", 2, 3)
    add(tmp_path / "b", 7, 8, form="parquet")
    index(sources, epoch_steps=1)
    old = trace(pipeline(sources, epoch_steps=30, **SMALL), 1)
    add(tmp_path / "a", 1)
    add(tmp_path / "b", 6, form="parquet")
    index(sources, epoch_steps=1)
    sources[0]["name"] = "renamed"
    new = pipeline(sources, epoch_steps=30, **SMALL)
    resumed = trace(new, 1, old[2][0])
    assert plain(resumed[0][1])["input_ids"] == plain(old[2][1])["input_ids"]
    tokens = writers.flat(writers.flat(content(batch for _, batch in old[:2] + resumed)))
    for had, gained in ((2, 3), 1), ((7, 8), 6):
        own = [token for token in tokens if token // 1000 in (*had, gained)]
        first = len({token for token in own if token // 1000 in had})
        second = len(set(own))
        assert {token // 1000 for token in own[:first]} == set(had)
        assert set(Counter(own[:first]).values()) == set(Counter(own[first : first + second]).values()) == {1}
        assert second > first
    for step, (state, _) in list(enumerate(resumed))[:12]:
        assert list(map(plain, run(new, 1, state))) == [plain(batch) for _, batch in resumed[step:]]


@pytest.mark.parametrize("order", [{}, {"sampler": RandomSampler(28, 1)}])
def test_sources_without_weights_and_a_users_sampler(tmp_path, order):
    sources = [pinned_source(tmp_path), {"path": tmp_path / "fixed"}]
    add(tmp_path / "data", 2)
    add(tmp_path / "fixed", 7)
    index(sources)
    old = trace(pipeline(sources, **SMALL | order), 1)
    add(tmp_path / "data", 1)
    index(sources)
    resumed = run(pipeline(sources, **SMALL | order), 2, old[1][0])
    assert content(resumed[: len(old) - 1]) == content(batch for _, batch in old[1:])
    assert 1 in files_in(resumed)


def test_a_new_path_may_rename_the_old_files(tmp_path):
    add(tmp_path / "2024", 2)
    index(source := {"path": [tmp_path / "2024"], "manifest": tmp_path / "m"})
    old = trace(pipeline(source, **SMALL), 1)
    add(tmp_path / "2025", 2, 3)
    source["path"].insert(0, tmp_path / "2025")
    assert index(source)[0].added == 2
    assert content(run(pipeline(source, **SMALL), 1, old[1][0])) == content(batch for _, batch in old[1:])


def test_a_state_of_other_files_is_still_refused(tmp_path):
    source = pinned_source(tmp_path)
    add(tmp_path / "data", 2, 4)
    index(source)
    add(tmp_path / "data", 5)
    between = trace(pipeline(tmp_path / "data", **SMALL), 1)[1][0]
    first = trace(pipeline(source, **SMALL), 1)[1][0]
    add(tmp_path / "data", 6)
    index(source)
    other = first | {"sources": [first["sources"][0] | {"data": first["sources"][0]["data"].split()[0] + " 00000000"}]}
    for state, message in (between, "'6.jsonl' is new"), (other, "other contents"):
        with pytest.raises(StateError, match=message):
            run(pipeline(source, **SMALL), 1, state)
