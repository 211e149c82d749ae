"""Changing a run in mid-flight."""

import itertools
import json
import random
import re
from collections import Counter

import numpy as np
import pytest
import torch

from raypipe import ConfigError, StateError
from tests import writers
from tests.indexing import index
from tests.support import as_version_2, numbered, pipeline, plain, random_lengths, rows_of, run

FILES, RECORDS, WINDOW_RECORDS = 6, 50, 60
"""A source has so many files of so many records, and at most so many of them are in a window."""
SETTINGS = {"seq_len": 16, "global_size": 3, "window_bytes": 900}
MIXED = SETTINGS | {"epoch_steps": 7}


def corpus(root, name, suffix="parquet", lengths=None, **settings):
    if not (root / name).exists():
        documents = iter(numbered(lengths or random_lengths(FILES * RECORDS, 8), first=10_000 * "abc".index(name) + 1))
        for number in range(FILES):
            records = [{"input_ids": next(documents), "score": n % 10, "url": "x" * 40} for n in range(RECORDS)]
            writers.table(root / name / f"{number}.{suffix}", records, group_rows=5)
    return {"path": root / name} | settings


def places(batches):
    """The source, the file's number and the record of each sample."""
    segments = [segment for batch in batches for segment in batch.segments()]
    return [(segment.source, int(segment.file.rpartition("/")[2][0]), segment.record) for segment in segments]


def go_on(source, state, steps, world_size=1, allow=True, weights=None):
    """Gives the batches of all ranks in some steps from a state on, up to the first pass's end, and the state then."""
    batches, states = [], []
    for rank in range(world_size):
        with source.loader(engine="local", rank=rank, world_size=world_size) as loader:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)), allow_source_changes=allow)
            if weights:
                loader.set_weights(weights)
            stop = loader.step + steps
            while loader.step < stop and (source.config.is_mixture or loader.epoch < source.config.order.splits):
                step, is_at_start = loader.step, not loader.progress
                batches += itertools.islice(loader, 1)
                if source.config.is_mixture and is_at_start and loader.step == step:
                    break
            states.append(loader.state_dict())
    assert all(other == states[0] for other in states)
    return batches, states[0]


def drop_threes(record, seed):
    return None if record["score"] == 3 else record


def drop_fours(record, seed):
    return None if record["score"] == 4 else record


class Trial:
    """A run under random changes, and what the settings of the moment allow it to deliver."""

    def __init__(self, root, seed):
        self.root, self.random = root, random.Random(seed)
        self.suffix, self.stream = ["parquet", "jsonl"][seed % 2], seed % 4 > 1
        self.settings, self.lengths, self.overlaps = SETTINGS, None, seed >= 16
        if self.overlaps:  # Windows are then so large that each takes a slice from many row groups, which stay open.
            self.suffix, self.stream, self.lengths = "parquet", False, [600] * FILES * RECORDS
            self.settings = SETTINGS | {"window_bytes": 200_000, "overlong": "truncate", "global_size": 6}
        self.is_mixture = seed % 3 == 0
        self.splits = 1 if self.is_mixture else self.random.choice([1, 3, 7])
        self.sources = {name: self.new_source(name) for name in ("ab" if self.is_mixture else "a")}
        self.changes, self.weights = Counter(), None

    def new_source(self, name):
        return corpus(self.root, name, self.suffix, self.lengths, stream=self.stream, holdout=24, blocklist=[])

    def pipeline(self):
        if not self.is_mixture:
            return pipeline(list(self.sources.values()), splits=self.splits, **self.settings)
        sources = [source | {"weight": 1, "max_passes": 1} for source in self.sources.values()]
        return pipeline(sources, epoch_steps=7, **self.settings)

    def allowed(self, name):
        source = self.sources[name]
        least = int(source.get("where", "0")[-1])
        dropped = {drop_threes: 3, drop_fours: 4}.get(source.get("transform"))
        blocked = {(int(entry["file"][0]), entry.get("record")) for entry in source["blocklist"]}
        everything = itertools.product([name], range(FILES), range(RECORDS))
        if "fraction" in source:
            everything = places(run(pipeline(corpus(self.root, name, fraction=source["fraction"]), **self.settings)))
        return {
            (name, file, record)
            for _, file, record in everything
            if least <= record % 10 != dropped and blocked.isdisjoint([(file, None), (file, record)])
        }

    def change(self):
        """Tells whether the change needs `allow_source_changes`."""
        choose, name, self.weights = self.random.choice, self.random.choice(list(self.sources)), None
        source, file = self.sources[name], f"{self.random.randrange(FILES)}.{self.suffix}"
        kind = choose(["records", "file", "file", "unblock", "where", "fraction", "transform", "sources", "weights"])
        if kind == "sources" and self.is_mixture:
            self.sources, self.is_mixture = {"a": self.sources["a"]}, False
        elif kind == "sources":
            self.changes["a"] += self.splits > 1
            self.sources["c"], self.is_mixture, self.splits = self.new_source("c"), True, 1
        elif kind == "weights":
            self.weights = {name: choose([0.5, 3])} if self.is_mixture else None
        else:
            self.changes[name] += 1
            records = [{"file": file, "record": record} for record in self.random.sample(range(RECORDS), 20)]
            blocklists = {"records": source["blocklist"] + records, "file": [*source["blocklist"], {"file": file}]}
            settings = {"where": f"score >= {choose([1, 2])}", "fraction": choose([0.8, 0.9])}
            settings["transform"] = choose([drop_threes, drop_fours, None])
            source |= {kind: settings[kind]} if kind in settings else {"blocklist": blocklists.get(kind, [])}
        return kind in ("where", "fraction", "transform", "sources")


@pytest.mark.parametrize("seed", range(26))
def test_under_random_changes_nothing_blocked_comes_nothing_else_is_lost_and_little_repeats(folder, seed):
    trial, state, allow = Trial(folder(), seed), None, False
    held = set(places(run(trial.pipeline().validation())))
    delivered, owed = Counter(), trial.allowed("a") - held
    for steps in [*(trial.random.randint(1, 6) for _ in range(4)), 10**6]:
        source, world_size = trial.pipeline(), trial.random.choice([1, 1, 2])
        batches, state = go_on(source, state, steps, world_size, allow, trial.weights)
        allowed = set().union(*map(trial.allowed, trial.sources))
        assert set(places(batches)) <= allowed - held
        delivered.update(place for place in places(batches) if place[0] != "c")
        owed &= allowed
        if steps == 10**6 or state["position"]["streams"][0][0] >= trial.splits:
            break
        allow = trial.change()
    assert owed <= delivered.keys()
    assert not trial.overlaps or re.search(r"shuffle=[1-9]\d*,[1-9]", state["sources"][0]["data"])
    for name in "ab":
        repeats = sum(count - 1 for place, count in delivered.items() if place[0] == name)
        assert repeats <= trial.changes[name] * WINDOW_RECORDS
    validated = set(places(run(source.validation())))
    assert {place for place in validated if place[0] != "c"} <= held
    assert {place for place in held if place in allowed} <= validated


@pytest.mark.parametrize("stream", [False, True])
def test_a_lone_source_joins_a_mixture_and_leaves_it_exactly_where_it_was(tmp_path, stream):
    a, b = corpus(tmp_path, "a", stream=stream), corpus(tmp_path, "b", weight=1)
    lone, mixture = pipeline(a, **SETTINGS), pipeline([b, a | {"weight": 1}], **MIXED)
    first, state = go_on(lone, None, 9)
    with pytest.raises(StateError, match=r"lone source has got a weight. Sources added: \['b'\].*allow_source_changes"):
        go_on(mixture, state, 1, allow=False)
    second, state = go_on(mixture, state, 9)
    third, state = go_on(mixture, state, 2, allow=False)
    with pytest.raises(StateError, match=r"become a lone source.*removed: \['b'\].*allow_source_changes"):
        go_on(lone, state, 1, allow=False)
    fourth, state = go_on(lone, state, 3)
    fifth, state = go_on(lone, state, 99, allow=False)
    rows = [row for batch in [*first, *second, *third, *fourth, *fifth] for row in rows_of(batch) if row[0] < 10_000]
    assert rows == writers.flat(map(rows_of, run(lone)))


def test_a_streamed_window_that_two_epochs_share_loses_nothing_when_a_file_is_blocked(tmp_path):
    source = corpus(tmp_path, "a", stream=True)
    with pipeline(source, splits=7, **SETTINGS).loader(engine="local") as loader:
        before = [*loader, *loader]
        state = loader.state_dict()
    after, _ = go_on(pipeline(source | {"blocklist": ["1.parquet"]}, splits=7, **SETTINGS), state, 999, allow=False)
    assert len({place for place in places(before + after) if place[1] != 1}) == (FILES - 1) * RECORDS


def test_a_source_with_other_files_starts_from_its_beginning(tmp_path, caplog):
    _, state = go_on(pipeline(corpus(tmp_path, "a"), **SETTINGS), None, 9)
    other = pipeline(corpus(tmp_path, "b") | {"name": "a"}, **SETTINGS)
    with pytest.raises(StateError, match="data of source 'a'.*allow_source_changes=True to start the source anew"):
        go_on(other, state, 1, allow=False)
    batches, state = go_on(other, state, 4)
    assert (list(map(rows_of, batches)), batches[0].step) == (list(map(rows_of, run(other)[:4])), 9)
    assert "Source 'a' is a new source, and starts from its beginning" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_file_that_was_cut_short_is_named_and_then_blocked(tmp_path, stream):
    source = corpus(tmp_path, "a", "jsonl", stream=stream, holdout=10)
    before, state = go_on(pipeline(source, **SETTINGS), None, 9)
    expected = {place for place in places(run(pipeline(source, **SETTINGS))) if place[1] != 2}
    path = tmp_path / "a/2.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:3]))
    with pytest.raises(StateError, match=r"'2.jsonl' had \d+ bytes.*`blocklist`"):
        go_on(pipeline(source, **SETTINGS), state, 1, allow=False)
    with pytest.raises(StateError, match="'2.jsonl' is gone or left out.*`blocklist`, and not in `exclude`"):
        go_on(pipeline(source | {"exclude": "2.jsonl"}, **SETTINGS), state, 1, allow=False)
    after, _ = go_on(pipeline(source | {"blocklist": ["2.jsonl"]}, **SETTINGS), state, 99, allow=False)
    assert set(places(after)) <= expected <= set(places(before + after))


def test_a_state_of_version_2_takes_a_blocklist_and_a_second_source(tmp_path):
    a = corpus(tmp_path, "a", stream=True)
    before, state = go_on(pipeline(a, **SETTINGS), None, 9)
    sources = [a | {"blocklist": ["1.parquet"]}, corpus(tmp_path, "b")]
    mixture = pipeline([source | {"weight": 1, "max_passes": 1} for source in sources], **MIXED)
    after, _ = go_on(mixture, as_version_2(state), 999)
    expected = {place for place in itertools.product("ab", range(FILES), range(RECORDS)) if place[:2] != ("a", 1)}
    assert set(places(after)) <= expected <= set(places(before + after))


@pytest.mark.parametrize("transform", [None, drop_threes])
def test_a_source_that_joins_a_run_of_version_2_does_not_train_on_its_holdout(tmp_path, transform):
    a = corpus(tmp_path, "a", holdout=30, weight=1, max_passes=1, transform=transform)
    before, state = go_on(alone := pipeline([a], **MIXED), None, 3)
    both = pipeline([a, a | {"name": "twin", "holdout": 0}], **MIXED)
    first, state = go_on(both, as_version_2(state), 9)
    rest, _ = go_on(both, state, 999, allow=False)
    expected, found = places(go_on(alone, None, 999)[0]), places(before + first + rest)
    assert [place for place in found if place[0] == "a"] == expected
    assert sorted(place[1:] for place in found if place[0] == "twin") == sorted(place[1:] for place in expected)


def test_a_run_of_version_2_keeps_the_copies_of_its_holdout_when_a_source_joins(tmp_path):
    path = writers.table(tmp_path / "a/0.parquet", [{"input_ids": [1, 2, 3], "score": 0}] * 100)
    a = {"path": path, "name": "a", "holdout": 5, "transform": drop_threes, "weight": 1, "max_passes": 1}
    before, state = go_on(pipeline([a | {"holdout_copies": "keep"}], **MIXED), None, 3)
    after, _ = go_on(pipeline([a, corpus(tmp_path, "b", weight=1, max_passes=1)], **MIXED), as_version_2(state), 999)
    assert sum(place[0] == "a" for place in places(before + after)) == 95


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("then", "now"), [(None, drop_threes), (drop_threes, None)])
def test_a_pinned_source_keeps_its_files_and_its_holdout_when_it_gains_or_loses_a_transform(
    tmp_path, stream, then, now
):
    def pinned(transform):
        source = corpus(tmp_path, "a", holdout=12, stream=stream, transform=transform)
        return pipeline(source, **SETTINGS).pinned(tmp_path / "run")

    before, state = go_on(pinned(then), None, 9)
    held = set(places(run(pinned(then).validation())))
    writers.table(tmp_path / "a/7.parquet", [{"input_ids": [n], "score": 0, "url": "x"} for n in range(RECORDS)])
    after, _ = go_on(pinned(now), state, 999)
    assert len(pinned(now).files) == FILES
    assert len(set(places(before)) & set(places(after))) <= WINDOW_RECORDS
    assert {place for place in places(run(pinned(now).validation())) if place[2] % 10 != 3} <= held


@pytest.mark.parametrize("is_lost_first", [True, False])
@pytest.mark.parametrize(("then", "now"), [(None, drop_threes), (drop_threes, None)])
@pytest.mark.parametrize("kind", ["counted", "streamed", "pinned", "streamed and pinned", "indexed"])
def test_a_source_gains_or_loses_a_transform_and_a_blocked_file_is_lost(
    tmp_path, monkeypatch, kind, then, now, is_lost_first
):
    def made(transform, blocklist=()):
        settings = {"holdout": 12, "stream": "streamed" in kind, "transform": transform, "blocklist": blocklist}
        source = corpus(tmp_path, "a", tokens=None if transform else "input_ids", **settings)
        if "pinned" in kind or kind == "indexed":  # Each start is on a new machine.
            monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path / f"cache {next(starts)}"))
        if kind == "indexed":
            index(source := source | {"manifest": tmp_path / "manifest"})
        opened = pipeline(source, **SETTINGS)
        return opened.pinned(tmp_path / "run") if "pinned" in kind else opened

    starts, blocked = itertools.count(), ["0.parquet", "4.parquet"]
    held = set(places(run(made(then).validation())))
    batches, state = go_on(made(then), None, 6)
    if not is_lost_first:
        more, state = go_on(made(now), state, 3)
        batches += more
    (tmp_path / "a/0.parquet").unlink()
    writers.write(tmp_path / "a/4.parquet", "garbage")
    if kind == "indexed" and not is_lost_first:  # Indexing has replaced the counts on which the order rests.
        with pytest.raises(StateError, match="0.parquet is lost, and the manifest no longer has its counts"):
            go_on(made(now, blocked), state, 1)
        return
    after, state = go_on(made(now, blocked), state, 3)
    after += go_on(made(now, blocked), state, 999, allow=False)[0]
    sound = {place for place in itertools.product("a", [1, 2, 3, 5], range(RECORDS)) if place not in held}
    wanted = {place for place in sound if place[2] % 10 != 3}
    assert set(places(after)) <= (wanted if now else sound)
    assert wanted <= set(places(batches + after))
    assert len(places(batches + after)) - len(set(places(batches + after))) <= 2 * WINDOW_RECORDS


def from_body(record, seed):
    return {"input_ids": record["a, body"]}


def test_a_first_transform_may_replace_a_named_column(tmp_path):
    columns = {"a, body": numbered([3] * 300), "notes": ["x" * 99] * 300}
    source = {"path": writers.parquet(tmp_path / "0.parquet", **columns)}
    before, state = go_on(pipeline(source | {"tokens": "a, body"}, **SETTINGS), None, 9)
    transformed = pipeline(source | {"transform": from_body}, **SETTINGS)
    after, state = go_on(transformed, state, 2)
    after += go_on(transformed, state, 99, allow=False)[0]
    assert len(set(places(before + after))) == 300
    assert len(places(before + after)) < 300 + 2 * WINDOW_RECORDS


def test_a_new_holdout_that_takes_samples_from_an_open_window_loses_no_others(tmp_path):
    a = corpus(tmp_path, "a", weight=1, max_passes=1)
    before, state = go_on(pipeline([a], **MIXED), None, 3)
    both = pipeline([a, a | {"name": "twin", "holdout": 100}], **MIXED)
    held = {place[1:] for place in places(run(both.validation()))}
    after = {place[1:] for place in places(go_on(both, state, 999)[0]) if place[0] == "a"}
    assert not after & held
    assert len(after | held | {place[1:] for place in places(before)}) == FILES * RECORDS


def test_chunks_that_are_dealt_again_do_not_make_a_state_look_damaged(tmp_path):
    source, state = {"path": writers.llmc(tmp_path / "0.bin", range(8 * 20))}, None
    for blocklist in [], [{"file": "0.bin", "record": 3}], [], []:
        batches, state = go_on(pipeline(source | {"blocklist": blocklist}, global_size=1), state, 9, allow=False)
        assert len(batches) == 9


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"where": "score > 1"}, "where of source 'a' was not set .* allow_source_changes=True"),
        ({"fraction": 0.5}, {}, "fraction of source 'a' was 0.5 .* is 1 now.* allow_source_changes=True"),
        ({}, {"transform": drop_threes}, "transform of source 'a' was not set .* allow_source_changes=True"),
        ({"holdout": 5}, {}, "holdout of source 'a' was '5 of 300' .* is 0 now.*validate on"),
        ({"stream": True}, {"stream": True, "open_files": 3}, "^open_files of source 'a' was not set .* is 3 now"),
        ({"stream": True, "open_files": 3}, {"stream": True}, "^open_files of source 'a' was 3 .* is not set now"),
        ({}, {"overlong": "drop"}, "^overlong of source 'a' was 'split'"),
        ({"weight": 1}, {"weight": 1, "window_bytes": 999}, "^window_bytes of source 'a' was 900 .* is 999 now"),
        ({"weight": 1, "window_bytes": 999}, {"weight": 1}, "^order.window_bytes of source 'a' was 999"),
    ],
)
def test_a_refusal_gives_the_cause_in_the_users_own_settings(tmp_path, before, after, message):
    settings = MIXED if "weight" in before else SETTINGS
    _, state = go_on(pipeline(corpus(tmp_path, "a", **before), **settings), None, 1)
    with pytest.raises(StateError, match=message):
        go_on(pipeline(corpus(tmp_path, "a", **after), **settings), state, 1, allow=False)


def test_sources_without_weights_can_neither_gain_one_nor_become_a_mixture(tmp_path):
    a, b = corpus(tmp_path, "a"), corpus(tmp_path, "b")
    lone, both = pipeline(a, **SETTINGS), pipeline([a, b], **SETTINGS)
    mixture = pipeline([a | {"weight": 1}, b | {"weight": 1}], **MIXED)
    for before, after, message in [
        (lone, both, "give all of them a weight"),
        (both, mixture, "had no weights"),
        (mixture, both, "have none now"),
        (both, pipeline([b, a], **SETTINGS), "their list and its order cannot change"),
    ]:
        with pytest.raises(StateError, match=message):
            go_on(after, go_on(before, None, 1)[1], 1)


def mixed(root, a, b, stream=False, **settings):
    sources = [corpus(root, "a", weight=a, stream=stream), corpus(root, "b", weight=b)]
    return pipeline(sources, **SETTINGS | {"epoch_steps": 30} | settings)


@pytest.mark.parametrize("stream", [False, True])
def test_weights_that_are_set_give_the_steps_of_a_schedule_and_survive_a_resume(tmp_path, stream):
    source = mixed(tmp_path, {0: 1, 20: 2}, 1, stream)
    written = mixed(tmp_path, {0: 1, 4: 0, 9: 0.25, 20: 2}, {0: 1, 9: 3, 20: 1}, stream)
    expected, found, states = list(map(plain, run(written))), [], {}
    with source.loader(engine="local") as loader:
        for batch in loader:
            found.append(plain(batch))
            if weights := {4: {"a": 0}, 9: {"a": np.float32(0.25), "b": torch.tensor(3)}}.get(loader.step):
                loader.set_weights(weights)
            states[loader.step] = loader.state_dict(after=batch)
    assert found == expected
    for step in 9, 14, 22:
        assert list(map(plain, run(source, state=states[step]))) == expected[step:]
    assert list(map(plain, run(written, state=states[4]))) == expected[4:]


def test_weights_that_are_set_within_a_step_begin_with_the_next(tmp_path):
    source, written = (mixed(tmp_path, a, 1, micro_size=1) for a in (1, {0: 1, 2: 9}))
    with source.loader(engine="local") as loader:
        found = list(itertools.islice(loader, 4))
        loader.set_weights({"a": 9})
        state = loader.state_dict()
        found += loader
    expected = list(map(plain, run(written)))
    assert list(map(plain, found)) == expected
    assert list(map(plain, run(source, state=state))) == expected[3:]


def test_edited_weights_replace_those_that_were_set(tmp_path, caplog):
    _, state = go_on(mixed(tmp_path, 1, 1), None, 3, weights={"a": 0})
    assert {place[0] for place in places(go_on(mixed(tmp_path, 1, 1, global_size=5), state, 5)[0])} == {"b"}
    assert {place[0] for place in places(go_on(mixed(tmp_path, 2, 1), state, 5)[0])} == {"a", "b"}
    assert "weights were edited" in caplog.text


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"c": 1}, "names 'c', but the sources are"),
        ({"a": -1}, "from 0 up"),
        ({"a": float("nan")}, "from 0 up"),
        ({"a": "1"}, "from 0 up"),
        ({"a": 0, "b": 0}, "Every source has weight 0"),
        ([1, 2], "takes a mapping"),
    ],
)
def test_weights_that_cannot_be_followed_change_nothing(tmp_path, weights, message):
    with mixed(tmp_path, 1, 1).loader(engine="local") as loader:
        state = loader.state_dict()
        with pytest.raises(ConfigError, match=message):
            loader.set_weights(weights)
        assert loader.state_dict() == state


@pytest.mark.parametrize("kind", ["lone", "unweighted", "mixture"])
def test_skipped_steps_are_left_out_of_the_tokens(tmp_path, kind):
    sources = [corpus(tmp_path, name) for name in ("a" if kind == "lone" else "ab")]
    source = mixed(tmp_path, 1, 1) if kind == "mixture" else pipeline(sources, **SETTINGS)
    whole = run(source)
    with source.loader(engine="local") as loader:
        batches = list(itertools.islice(loader, 3))
        loader.skip(5)
        batches += itertools.islice(loader, 2)
        state = loader.state_dict()
    assert list(map(plain, batches)) == list(map(plain, whole[:3] + whole[8:10]))
    with source.loader(engine="local") as loader:
        loader.load_state_dict(state)
        loader.seek(13)
        metrics = loader.metrics()
    tokens = Counter()
    for segment in (segment for batch in whole[:3] + whole[8:13] for segment in batch.segments()):
        tokens[segment.source] += segment.length
    assert metrics["tokens_seen"] == tokens.total()
    assert {name: metrics[f"sources/{name}/tokens"] for name in tokens} == tokens
