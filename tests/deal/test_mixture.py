import itertools
import json
import shutil
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe import ConfigError, DataError, StateError
from tests import writers
from tests.support import SMOL, numbered, pipeline, plain, random_lengths, real_texts, rows_of, run, steps


def sources(folder, weights, longest=(8, 8, 8, 8)):
    """Source n holds tokens from 10,000 n upwards."""
    paths = [
        writers.megatron(folder / f"s{n}.bin", numbered(random_lengths(40, length, n), 10_000 * n), "<i4")
        for n, length in zip(range(len(weights)), itertools.cycle(longest))
    ]
    return [{"path": path, "weight": weight} for path, weight in zip(paths, weights)]


def rows_by_source(found):
    grouped = {}
    for row in writers.flat(found.values()):
        grouped.setdefault(row[0] // 10_000, []).append(row)
    return grouped


WEIGHT = st.sampled_from([0, 0.001, 0.05, 1, 3, 40])


@pytest.mark.slow
@given(
    st.lists(st.tuples(WEIGHT, WEIGHT), min_size=1, max_size=12),
    st.lists(st.integers(1, 16), min_size=1),
    st.sampled_from(["best_fit", "none"]),
    st.integers(1, 9),
)
def test_after_every_step_each_source_is_within_two_rows_of_its_share(folder, stages, longest, strategy, size):
    stages = [(1, 1), *stages]
    listed = sources(folder(), [{0: early, 17: late} for early, late in stages], longest)
    found = steps(
        pipeline(listed, seq_len=16, strategy=strategy, shape="fixed", global_size=size, epoch_steps=60), view=rows_of
    )
    row_length = max(map(len, writers.flat(found.values())))
    given_tokens, shares = Counter(), Counter()
    for step, rows in found.items():
        assert len(rows) == size
        weights = [stage[step >= 17] for stage in stages]
        for row in rows:
            (source,) = {token // 10_000 for token in row}
            given_tokens[source] += len(row)
            assert weights[source]
        shares.update({source: weight / sum(weights) * sum(map(len, rows)) for source, weight in enumerate(weights)})
        assert all(
            abs(given_tokens[source] - share) <= 2 * max(row_length, *longest) for source, share in shares.items()
        )


def test_each_source_runs_through_its_own_reshuffled_passes(tmp_path):
    mixture = pipeline(sources(tmp_path, [5, 1]), strategy="none", shape="fixed", global_size=10, epoch_steps=8)
    with mixture.loader(engine="local") as loader:
        found = {batch.step: rows_of(batch) for _ in range(2) for batch in loader}
        stats = loader.stats()["sources"]
    rows = rows_by_source(found)
    first, second = rows[0][:40], rows[0][40:80]
    assert first != second
    assert sorted(first) == sorted(second) == numbered(random_lengths(40, 8, 0), 0)
    assert stats == {f"s{n}": {"tokens": sum(map(len, rows[n])), "passes": len(rows[n]) // 40} for n in (0, 1)}
    assert (len(found), mixture.num_steps()) == (16, 8)


@pytest.mark.model
def test_sources_of_any_kind_mix_into_one_stream_that_resumes_anywhere(tmp_path):
    chats = [
        {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "Yes."}]}
        for n in range(20)
    ]
    writers.parquet(tmp_path / "here/web.parquet", text=real_texts(30))
    writers.megatron(tmp_path / "here/code.bin", numbered(random_lengths(30, 99)))
    writers.jsonl(tmp_path / "here/chat.jsonl", chats)
    writers.llmq(tmp_path / "here/flat.bin", range(700), vocab_size=49152)
    shutil.copytree(tmp_path / "here", tmp_path / "there")

    def mixture(mount):
        weights = {"web.parquet": 3, "code.bin": {0: 1, 5: 0}, "chat.jsonl": 1, "flat.bin": 0.5}
        listed = [
            {"path": tmp_path / mount / name, "weight": weight, "window_bytes": 2000}
            for name, weight in weights.items()
        ]
        return pipeline(listed, SMOL, seq_len=64, global_size={0: 3, 4: 7}, epoch_steps=6)

    here, there = mixture("here"), mixture("there")
    expected = steps(here, epochs=2)
    assert steps(there, 4, epochs=2) == expected
    with here.loader(engine="local") as loader:
        states = [loader.state_dict() for _ in range(2) for _ in loader]
    assert len(json.dumps(states[-1])) < 1000 + 3 * 200
    for step, state in enumerate(states[:-1], 1):
        assert steps(there, 2, epochs=2, state=state) == {n: rows for n, rows in expected.items() if n >= step}


def test_global_size_may_be_a_schedule(tmp_path):
    data = writers.llmq(tmp_path / "a.bin", range(8 * 20))
    found = steps(pipeline(data, global_size={0: 2, "2": 5}), 2, view=rows_of)
    assert list(map(len, found.values())) == [2, 2, 5, 5, 5, 1]
    assert writers.flat(found.values()) == writers.flat(steps(pipeline(data), view=rows_of).values())


def test_on_resume_weights_and_sources_may_change_while_the_others_go_on(tmp_path, caplog):
    a, b, c = sources(tmp_path, [1, 1, 1])
    settings = {"epoch_steps": 40, "shape": "fixed"}
    unbroken = rows_by_source(steps(pipeline([a, b], **settings), view=rows_of, epochs=3))
    with pipeline([a, b], **settings).loader(engine="local") as loader:
        before = {batch.step: rows_of(batch) for batch in itertools.islice(loader, 5)}
        state = loader.state_dict()

    for changed, shares, needs_flag in [
        ([a | {"weight": 3}, b], [0.75, 0.25, 0], False),
        ([c, b], [0, 0.5, 0.5], True),
    ]:
        with pipeline(changed, **settings).loader(engine="local") as loader:
            if needs_flag:
                with pytest.raises(StateError, match=r"added: \['s2'\].*removed: \['s0'\].*allow_source_changes"):
                    loader.load_state_dict(state)
            caplog.clear()
            loader.load_state_dict(state, allow_source_changes=needs_flag)
            assert "as of step 5" in caplog.text
            assert ("added: ['s2']" in caplog.text) == needs_flag
            after = {batch.step: rows_of(batch) for batch in loader}
        tokens = {source: sum(map(len, rows)) for source, rows in rows_by_source(after).items()}
        assert [tokens.get(n, 0) / sum(tokens.values()) for n in range(3)] == pytest.approx(shares, abs=0.02)
        for source, rows in rows_by_source(before | after).items():
            assert source == 2 or rows == unbroken[source][: len(rows)]


def unchanged(record, seed):
    return record


def test_one_in_stored_order_may_gain_its_first_transform(tmp_path):
    a, b = sources(tmp_path, [1, 1])
    with pipeline([a], sampler="sequential", epoch_steps=9).loader(engine="local") as loader:
        state = loader.state_dict(after=next(iter(loader)))
    with pipeline([a, b | {"transform": unchanged}], sampler="sequential", epoch_steps=9).loader() as loader:
        loader.load_state_dict(state, allow_source_changes=True)
        assert len(list(loader)) == 8


def test_a_mixture_resumes_under_other_folder_names_but_not_on_other_data(tmp_path):
    def mixture(*names):
        return pipeline([{"path": tmp_path / name, "weight": 1} for name in names], epoch_steps=9)

    for number, name in enumerate("ab"):
        writers.llmq(tmp_path / name / "0.bin", range(100 * number, 100 * number + 50 + number))
        shutil.copytree(tmp_path / name, tmp_path / f"copy of {name}")
    whole = run(mixture("a", "b"))
    with mixture("a", "b").loader(engine="local") as loader:
        state = loader.state_dict(after=whole[3])
    assert list(map(plain, run(mixture("copy of a", "copy of b"), state=state))) == list(map(plain, whole[4:]))
    writers.llmq(tmp_path / "b/1.bin", [1])
    with pytest.raises(StateError, match="The data of source 'b'"):
        run(mixture("a", "b"), state=state)


def test_set_epoch_has_next_and_progress(tmp_path):
    mixture = pipeline(sources(tmp_path, [2, 1]), epoch_steps=4)
    whole = [batch["input_ids"].tolist() for batch in run(mixture, epochs=3)]
    with mixture.loader(engine="local") as loader:
        next(iter(loader))
        assert (loader.progress, loader.has_next(3), loader.has_next(4)) == (0.25, True, False)
        for epoch, step in (2, 1), (1, 5):
            loader.set_epoch(epoch)
            assert loader.step == step
            assert [batch["input_ids"].tolist() for batch in loader] == whole[4 * epoch : 4 * epoch + 4]


def test_set_epoch_returns_to_an_epoch_that_began_with_new_weights(tmp_path):
    with pipeline(sources(tmp_path, [2, 1]), epoch_steps=4).loader(engine="local") as loader:
        state = loader.state_dict(after=list(loader)[-1])
    with pipeline(sources(tmp_path, [1, 9]), epoch_steps=4).loader(engine="local") as loader:
        loader.load_state_dict(state)
        first = list(map(rows_of, loader))
        loader.set_epoch(1)
        assert list(map(rows_of, loader)) == first


def test_bad_mixtures(tmp_path):
    a, b = sources(tmp_path, [{0: 1, 7: 0}, 0])
    with pytest.raises(ConfigError, match="weight 0 at step 7"):
        pipeline([a, b], epoch_steps=1).loader()
    with pytest.raises(ConfigError, match="weights at step 3 add up to more than"):
        pipeline([a | {"weight": 1e308}, b | {"weight": {0: 1, 3: 1e308}}], epoch_steps=1).loader()
    with pytest.raises(ConfigError, match="Two sources of the mixture are called 's0'"):
        pipeline([a, a | {"weight": 1}], epoch_steps=1).loader()
    with pytest.raises(DataError, match="has no rows"):
        run(pipeline({"path": writers.parquet(tmp_path / "e.parquet", input_ids=[[]]), "weight": 1}, epoch_steps=1))
