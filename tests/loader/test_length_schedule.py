"""A schedule for `packing.seq_len`."""

import functools
import itertools
import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raypipe import ConfigError, StateError
from raypipe.stages import packing
from raypipe.util import order_constants
from tests import writers
from tests.support import SMOL, numbered, pipeline, plain, random_lengths, rows_of, run, segments_of, steps

DOCUMENTS = numbered(random_lengths(60, 20))
TOKENS = writers.flat(DOCUMENTS)
SCHEDULES = st.dictionaries(st.integers(1, 12), st.sampled_from([3, 8, 13, 32]), min_size=1, max_size=4).map(
    lambda changes: {0: 8} | dict(sorted(changes.items()))
)


def write(folder, kind):
    if kind == "chunks":
        for number, tokens in enumerate([TOKENS[:333], TOKENS[333:]]):
            writers.llmq(folder / f"{number}.bin", tokens)
        return {"path": folder}
    if kind == "documents":
        return {"path": writers.megatron(folder / "a.bin", DOCUMENTS)}
    if kind == "both":
        return [
            writers.megatron(folder / "a.bin", DOCUMENTS[:30]),
            writers.llmq(folder / "b.bin", writers.flat(DOCUMENTS[30:])),
        ]
    for number in range(3):
        writers.table(folder / f"{number}.jsonl.gz", [{"input_ids": ids} for ids in DOCUMENTS[number::3]])
    return {"path": folder, "stream": True}


def length_at(seq_len, step):
    return seq_len if isinstance(seq_len, int) else seq_len[max(start for start in seq_len if start <= step)]


def delivered(batches):
    return Counter(token for batch in batches for row in rows_of(batch) for token in row)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["documents", "chunks", "both", "streamed"])
@settings(max_examples=12)
@given(
    SCHEDULES,
    st.sampled_from(["best_fit", "concat", "none"]),
    st.sampled_from([300, 10**6]),
    st.sampled_from([1, 2]),
    st.sampled_from(["shuffle", "sequential"]),
    st.booleans(),
)
def test_every_token_comes_once_a_pass_and_any_state_resumes(
    folder, monkeypatch, kind, lengths, strategy, window_bytes, splits, sampler, many_tasks
):
    monkeypatch.setattr(order_constants, "TASK_BYTES", 150 if many_tasks else 2**26)
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(folder()))
    options = {"strategy": strategy, "window_bytes": window_bytes, "splits": splits, "sampler": sampler}
    options |= {"overlong": "split", "shape": "fixed", "labels": "shifted", "global_size": {0: 3, 4: 5}}
    data = write(folder(), kind)
    source = pipeline(data, seq_len=lengths, **options)
    batches = run(source, 2 * splits)
    for number in range(2):
        assert delivered(batch for batch in batches if batch.epoch // splits == number) == Counter(TOKENS)
    assert [batch["input_ids"].shape[1] for batch in batches] == [length_at(lengths, b.step) for b in batches]
    assert [batch.ends_epoch for batch in batches] == [a.epoch != b.epoch for a, b in itertools.pairwise(batches)] + [
        True
    ]
    ends = {ids[-1] for ids in DOCUMENTS}
    for batch in batches:  # Tokens count upwards, so each one's target is the next number.
        for ids, labels in zip(segments_of(batch), segments_of(batch, "labels")):
            assert labels[:-1] == ids[1:] == list(range(ids[0] + 1, ids[-1] + 1))
            if kind != "both":
                is_last = ids[-1] in ((333, TOKENS[-1]) if kind == "chunks" else ends)
                assert labels[-1] == (-100 if is_last else ids[-1] + 1)

    assert steps(source, 2, view=rows_of) == {batch.step: rows_of(batch) for batch in batches if not batch.epoch}
    assert source.num_steps(1, exact=True) == sum(batch.epoch == 1 for batch in batches)
    with source.loader(engine="local") as loader:
        for step in sorted(
            {near for change in lengths for near in (change - 1, change, change + 1)} & set(range(1, len(batches)))
        ):
            state = json.loads(json.dumps(loader.state_dict(after=batches[step - 1])))
            assert list(map(plain, run(source, 2 * splits, state))) == list(map(plain, batches[step:]))
            loader.seek(step)
            assert loader.state_dict()["position"] == state["position"]
            assert loader.tokens_seen == sum(batch.num_tokens for batch in batches[:step])


@pytest.mark.parametrize("kind", ["documents", "chunks", "streamed"])
@pytest.mark.parametrize("change", [4, 6])
def test_it_can_be_added_to_a_running_job_and_extended(tmp_path, kind, change):
    data = write(tmp_path, kind)
    whole = run(pipeline(data, seq_len={0: 8, change: 16, 9: 5}))
    found, state = [], None
    for lengths, count in (8, 4), ({0: 8, change: 16, 99: 7}, 4), ({0: 8, change: 16, 9: 5}, None):
        with pipeline(data, seq_len=lengths).loader(engine="local") as loader:
            if state:
                loader.load_state_dict(state)
            found += itertools.islice(loader, count)
            state = loader.state_dict()
    assert list(map(plain, found)) == list(map(plain, whole))
    assert len(json.dumps(state)) < 1000


@pytest.mark.parametrize("later", [8, {0: 8, 5: 16}, {0: 8, 3: 32}])
def test_a_change_may_be_withdrawn_or_put_off_at_its_very_step(tmp_path, later):
    data, found, state = write(tmp_path, "documents"), [], None
    for lengths, count in ({0: 8, 3: 16}, 3), (later, 3), (later, None):
        with pipeline(data, seq_len=lengths).loader(engine="local") as loader:
            if state:
                loader.load_state_dict(state)
            found += itertools.islice(loader, count)
            state = loader.state_dict()
    assert [batch["input_ids"].shape[1] for batch in found] == [length_at(later, batch.step) for batch in found]
    assert delivered(found) == Counter(TOKENS)


def test_a_source_that_has_dropped_out_stays_out_and_keeps_its_passes(tmp_path):
    listed = [{"path": writers.megatron(tmp_path / f"{n}.bin", DOCUMENTS[n:]), "weight": 1} for n in range(3)]
    listed = [listed[0], listed[1] | {"max_passes": 0.5}, listed[2] | {"max_passes": 0.5}]
    source = pipeline(listed, seq_len={0: 8, 40: 16}, epoch_steps=50)
    with source.loader(engine="local") as loader:
        whole, metrics = list(loader), loader.metrics()
        state = loader.state_dict(after=whole[44])
    assert [metrics[f"sources/{n}/passes"] for n in (1, 2)] == pytest.approx([0.5, 0.5], abs=0.02)
    assert list(map(plain, run(source, state=state))) == list(map(plain, whole[45:]))


def test_a_task_of_chunks_may_be_used_up_before_its_window_is(tmp_path):
    listed = [
        {"path": writers.llmq(tmp_path / "a.bin", [1000, 0, 1001]), "eos_id": 0},
        write(tmp_path / "b", "documents"),
    ]
    batches = run(pipeline(listed, seq_len={0: 8, 2: 16, 4: 32}, sampler="sequential"))
    assert delivered(batches) == Counter([*TOKENS, 1000, 0, 1001])


def test_a_past_that_differs_from_the_states_is_refused(tmp_path):
    data = write(tmp_path, "documents")
    with pipeline(data, seq_len={0: 8, 3: 16}).loader(engine="local") as loader:
        list(itertools.islice(loader, 5))
        state = loader.state_dict()
    for lengths, now in (
        (8, "8"),
        ({0: 8, 4: 16}, "'8, 16 from step 4'"),
        ({0: 8, 3: 16, 4: 9}, "'8, 16 .*, 9 from step 4'"),
    ):
        with pytest.raises(StateError, match=f"packing.seq_len was '8, 16 from step 3' when .* is {now} now"):
            run(pipeline(data, seq_len=lengths), state=state)
    for repacking in [16, [[8, 999]], 0], [16, [[8, 1, 1]], 0], [16, [[7, 1]], 0], [2**40, [[8, 1]], 0]:
        state["position"]["streams"][0][-1] = repacking
        with pytest.raises(StateError):
            run(pipeline(data, seq_len={0: 8, 3: 16}), state=state)


@pytest.mark.parametrize("overlong", ["truncate", "drop"])
@pytest.mark.parametrize("lengths", [{0: 8, 2: 32}, {0: 32, 2: 8}, {0: 8, 1: 13, 3: 32}])
def test_documents_that_no_row_has_begun_are_fitted_to_the_new_length(tmp_path, overlong, lengths):
    with pipeline(write(tmp_path, "documents"), seq_len=lengths, overlong=overlong).loader(engine="local") as loader:
        batches = list(loader)
        left_out = loader.stats()["left_out"]
    whole = {ids[0]: ids for ids in DOCUMENTS}
    for batch in batches:
        seq_len = batch["input_ids"].shape[1]
        assert all(ids == whole[ids[0]][: seq_len if overlong == "truncate" else None] for ids in segments_of(batch))
    assert max(delivered(batches).values()) == 1
    assert delivered(batches).total() + left_out["truncated_tokens"] + left_out["overlong_tokens"] == len(TOKENS)
    assert sum(batch.num_examples for batch in batches) + left_out["overlong_records"] == len(DOCUMENTS)
    if batches[-1]["input_ids"].shape[1] == 32:
        assert not left_out["overlong_records"]


def test_chunks_grow_into_whole_rows_and_keep_their_delimiters(tmp_path):
    tokens = [0 if number % 37 == 0 else number for number in range(1, 4097)]
    data = writers.llmq(tmp_path / "a.bin", tokens, vocab_size=5000)
    later = [batch for batch in run(pipeline(data, seq_len={0: 8, 3: 32}), epochs=2) if batch.epoch]
    assert {length for batch in later for length in batch.lengths.tolist()} == {32}
    assert [row[0] for row in rows_of(later[0])] != sorted(row[0] for row in rows_of(later[0]))
    for batch in run(pipeline({"path": data, "eos_id": 0}, seq_len={0: 8, 3: 32, 5: 20}), epochs=2):
        for ids, segment in zip(segments_of(batch), batch.segments()):
            assert 0 not in ids[:-1]
            assert ids == tokens[8 * segment.record + segment.offset :][: segment.length]


@pytest.mark.slow
@given(SCHEDULES, st.integers(1, 30))
def test_in_a_mixture_each_source_gives_every_token_once_a_pass(folder, lengths, cut):
    path = folder()
    listed = [
        write(path / kind, kind) | {"weight": 1, "max_passes": 1, "name": kind} for kind in ("chunks", "streamed")
    ]
    listed.append(write(path, "documents") | {"weight": {0: 2, 2: 0, 9: 1}, "max_passes": 2})
    source = pipeline(listed, seq_len=lengths, window_bytes=500, epoch_steps=9999)
    batches = run(source)
    for number, passes in enumerate([1, 1, 2]):
        own = (ids for b in batches for ids, owner in zip(segments_of(b), b.source_ids.tolist()) if owner == number)
        assert Counter(writers.flat(own)) == Counter(TOKENS * passes)
    with source.loader(engine="local") as loader:
        loader.seek(cut % len(batches))
        state = loader.state_dict()
    assert list(map(plain, run(source, state=state))) == list(map(plain, batches[cut % len(batches) :]))


@pytest.mark.model
def test_chats_stay_whole_with_their_masks(tmp_path):
    chats = [
        [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "Yes. " * (n % 7 + 1)}]
        for n in range(40)
    ]
    data = writers.jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])

    def examples(lengths):
        batches = run(pipeline(data, SMOL, seq_len=lengths, global_size=2))
        return sorted(pair for batch in batches for pair in zip(segments_of(batch), segments_of(batch, "labels")))

    assert examples({0: 64, 3: 200, 5: 100}) == examples(64)


def test_what_has_no_steps_uses_the_first_length_or_refuses(tmp_path):
    source = pipeline(write(tmp_path, "chunks") | {"holdout": 5}, seq_len={0: 8, 1: 16})
    assert {batch["input_ids"].shape[1] for batch in run(source.validation())} == {8}
    assert source.num_steps() == pytest.approx(source.num_steps(exact=True), abs=2)
    with pytest.raises(ConfigError, match="seq_len cannot be a schedule"):
        source.dataset()
    with pytest.raises(ConfigError, match="packing.seq_len .* start at step 0"):
        pipeline("a", seq_len={3: 8})


@pytest.mark.parametrize("kind", ["documents", "chunks", "streamed"])
def test_a_change_packs_once_more_however_many_came_before_and_a_resume_gives_the_same(tmp_path, monkeypatch, kind):
    packed, pack_rows = Counter(), packing.pack_rows

    def count_packing(documents, seq_len, *others):
        packed[seq_len] += 1
        return pack_rows(documents, seq_len, *others)

    monkeypatch.setattr(packing, "pack_rows", count_packing)
    source = functools.partial(pipeline, write(tmp_path, kind), seq_len={n: 3 + n for n in range(20)}, global_size=1)
    with source().loader(engine="local", read_ahead=0) as loader:
        batches = list(loader)
        states = {step: loader.state_dict(after=batches[step - 1]) for step in (7, 19)}
    assert len(packed) == 20
    assert max(packed.values()) <= 2
    for step, state in states.items():  # A new pipeline remembers nothing.
        assert list(map(plain, run(source(), state=state))) == list(map(plain, batches[step:]))
