"""The order is a stored format. A change that breaks a literal here breaks every saved state."""

import hashlib
import json

import numpy as np
import pytest

from raypipe import ConfigError, RandomSampler, Sampler, SplitSampler, StateError
from raypipe.util import order_constants
from tests import writers
from tests.support import numbered, pipeline, plain, random_lengths, rows_of, run, steps

LENGTHS = [3, 5, 1, 9, 2, 4, 6, 2, 1, 3]


@pytest.mark.parametrize(
    ("sampler", "strategy", "expected"),
    [
        ("shuffle", "best_fit", "000333 333333 666666 778999 111112 445555"),
        ("shuffle", "concat", "333355 660001 446666 552999 111177 833333"),
        ("shuffle", "none", "44 666666 000 11111 77 8 333333 333 5555 2 999"),
        ("sequential", "best_fit", "000333 111118 277999 333333 445555 666666"),
        ("sequential", "concat", "000111 112333 333333 445555 666666 778999"),
        ("sequential", "none", "000 11111 2 333333 333 44 5555 666666 77 8 999"),
    ],
)
def test_golden_rows(tmp_path, sampler, strategy, expected):
    writers.megatron(tmp_path / "a.bin", [[number] * length for number, length in enumerate(LENGTHS)])
    source = pipeline(tmp_path, sampler=sampler, strategy=strategy, overlong="split", seq_len=6, shape="fixed")
    rows = writers.flat(steps(source, view=rows_of).values())
    assert " ".join("".join(map(str, row)) for row in rows) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("best_fit", "88d98be201f7f83a"),
        ("concat", "2f31cd46ecaaf542"),
        ("none", "b0239807c7e5b445"),
        ("chunks", "0064fb68bcf8811d"),
    ],
)
def test_golden_digest_of_many_windows(tmp_path, kind, expected):
    lengths = [1 + number * 7919 % 90 for number in range(6000)]
    for number in range(3):
        part = numbered(lengths[number::3], number * 100_000)
        if kind == "chunks":
            writers.llmq(tmp_path / f"{number}.bin", writers.flat(part))
        else:
            writers.megatron(tmp_path / f"{number}.bin", part, "<i4")
    strategy = None if kind == "chunks" else kind
    order = {"splits": 2, "window_bytes": 300_000, "shuffle_bytes": 0}
    source = pipeline(tmp_path, strategy=strategy, overlong="split", seq_len=64, global_size=50, **order)
    found = json.dumps(list(steps(source, epochs=3).values()))
    assert hashlib.sha256(found.encode()).hexdigest()[:16] == expected


def test_sequential_is_stored_order_in_every_epoch(tmp_path):
    stored = numbered(random_lengths(60, 8))
    for name, part in ("a", stored[:20]), ("b/a", stored[20:25]), ("c", stored[25:]):
        writers.parquet(tmp_path / f"{name}.parquet", input_ids=part)
    source = pipeline(tmp_path, sampler="sequential", strategy="none", window_bytes=100)
    assert writers.flat(steps(source, epochs=2).values()) == stored * 2


def test_seeds_and_passes_give_unrelated_orders(tmp_path):
    writers.megatron(tmp_path / "a.bin", numbered([1] * 100))
    passes = [steps(pipeline(tmp_path, seed=seed, strategy="none", global_size=100), epochs=2) for seed in (0, 1)]
    assert len({json.dumps(rows) for found in passes for rows in found.values()}) == 4


@pytest.mark.parametrize("strategy", ["best_fit", "concat", "none"])
def test_batches_mix_files_when_each_is_one_topic_in_huge_row_groups(tmp_path, monkeypatch, strategy):
    # Scaled down: each row group is four windows and two tasks large, as 128 MB is by default.
    monkeypatch.setattr(order_constants, "TASK_BYTES", 4000)
    for topic in range(16):
        writers.parquet(tmp_path / f"{topic}.parquet", 400, input_ids=[[topic] * 5] * 400)
    source = pipeline(tmp_path, strategy=strategy, window_bytes=2000, seq_len=10, global_size=32)
    topics = [len({segment[0] for segment in step}) for step in steps(source).values()]
    assert np.mean(topics) > 7
    assert sum(batch.num_tokens for batch in run(source)) == 16 * 2000


def test_the_rows_of_a_long_document_are_spread_over_its_window(tmp_path):
    writers.megatron(tmp_path / "a.bin", [[0] * 8 * 40, *[[1] * 8] * 120])
    found = steps(pipeline(tmp_path, global_size=40))
    assert all(3 <= sum(segment[0] == 0 for segment in step) <= 20 for step in found.values())


class Listed(Sampler):
    def __init__(self, *epochs):
        self.epochs = epochs

    def __len__(self):
        return 30

    def indices(self, epoch):
        return self.epochs[epoch]


@pytest.fixture(params=["parquet", "megatron", "raw"])
def thirty(request, tmp_path):
    """Thirty samples in two files. Sample n is four times the token n."""
    for name, numbers in ("a", range(12)), ("b", range(12, 30)):
        part = [[number] * 4 for number in numbers]
        if request.param == "parquet":
            writers.parquet(tmp_path / f"{name}.parquet", input_ids=part)
        elif request.param == "megatron":
            writers.megatron(tmp_path / f"{name}.bin", part)
        else:
            writers.llmq(tmp_path / f"{name}.bin", writers.flat(part))
    return lambda sampler, **settings: pipeline(tmp_path, sampler=sampler, **{"seq_len": 4} | settings)


@pytest.mark.parametrize("window_bytes", [1, 50, 2**25])
@pytest.mark.parametrize("strategy", ["best_fit", "none"])
def test_a_sampler_may_repeat_and_omit_samples(thirty, window_bytes, strategy):
    epochs = [29, 3, 3, 12, 0, 29, 11, 5, 4], np.array([7, 7, 7]), [0, 0, 2, 3]
    source = thirty(Listed(*epochs), window_bytes=window_bytes, strategy=strategy)
    assert [row[0] for row in writers.flat(steps(source, epochs=3).values())] == writers.flat(epochs)


def test_a_sampler_resumes_and_another_is_refused(thirty):
    source = thirty(SplitSampler(30, 1, 2), window_bytes=50)
    whole = run(source, epochs=3)
    with source.loader(engine="local") as loader:
        state = loader.state_dict(after=whole[5])
    assert list(map(plain, run(source, epochs=3, state=state))) == list(map(plain, whole[6:]))
    with pytest.raises(StateError, match="order.sampler"):
        run(thirty(RandomSampler(30, 2), window_bytes=50), state=state)
    with pytest.raises(StateError, match="order.sampler"):
        run(thirty(Listed(SplitSampler(30, 1, 2).indices(0), range(15)), window_bytes=50), state=state)


@pytest.mark.parametrize(
    ("indices", "message"),
    [([1, 30], "index 30 at position 1.*30 samples"), ([-1], "index -1"), ([0.5], "not a list of integers")],
)
def test_a_bad_index_is_a_clear_error_in_its_own_epoch(thirty, indices, message):
    source = thirty(Listed([0, 1], indices))
    assert len(run(source)) == 1
    with pytest.raises(ConfigError, match=f"Listed.indices.1. gave .*{message}"):
        run(source, epochs=2)
