"""The six promises, on seeded random data and settings."""

import gc
import itertools
import json
import pickle
import shutil
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe import DataError
from tests import spy, writers
from tests.support import (
    eventually,
    files_read,
    numbered,
    pipeline,
    plain,
    random_lengths,
    rows_of,
    run,
    segments_of,
    stats_after,
    steps,
)

STREAMED = ["jsonl", "jsonl.zst", "json.gz", "csv.xz", "parquet", "arrow"]
WINDOW_BYTES = 2**21


@st.composite
def cases(draw, lossless=False):
    """Documents, a format to store them in, and settings."""
    lengths = draw(st.lists(st.integers(0, 20), min_size=8, max_size=70))
    settings = {
        "sampler": draw(st.sampled_from(["shuffle", "sequential"])),
        "seed": draw(st.integers(0, 3)),
        "splits": draw(st.integers(1, 3)),
        "window_bytes": draw(st.sampled_from([150, 400, 2**25])),
        "seq_len": draw(st.integers(3, 12)),
        "strategy": draw(st.sampled_from(["best_fit", "concat", "none"])),
        "overlong": draw(st.sampled_from(["split"] if lossless else ["split", "truncate", "drop"])),
        "global_size": draw(st.integers(1, 6)),
        "micro_size": draw(st.sampled_from([None, 1, 2])),
        "shape": draw(st.sampled_from(["fixed", "tight"])),
        "labels": draw(st.sampled_from(["next_token", "shifted", "same_position"])),
        "last": draw(st.sampled_from(["pad"] if lossless else ["pad", "drop"])),
    }
    kinds = ["parquet", "megatron", "raw", "text", "sliced"]
    if draw(st.booleans()):
        kinds, settings["open_files"] = STREAMED, draw(st.sampled_from([1, 2, 16]))
    # Enough short documents that no setting leaves a pass without a step.
    return numbered(lengths + [3] * 80), draw(st.sampled_from(kinds)), settings


def build(path, case, **changes):
    stored, kind, settings = case
    source, tokenizer = {"path": path}, None
    settings = settings | changes
    if kind == "sliced":
        settings["window_bytes"] *= 400
    if "open_files" in settings:
        source |= {"stream": True, "open_files": settings.pop("open_files")}
        writers.write(path / f"8.{kind}", b"")
        writers.table(path / f"9.{kind}", [])
    for number, part in enumerate([stored[:5], stored[5:50], stored[50:]]):
        if kind.startswith("csv"):
            writers.table(path / f"{number}.{kind}", [{"text": str(ids), "id": 0} for ids in part])
            tokenizer = {"type": "pretokenized", "vocab_size": 2000}
        elif kind in STREAMED and kind != "parquet":
            writers.table(path / f"{number}.{kind}", [{"input_ids": ids} for ids in part])
        elif kind == "parquet":
            writers.parquet(path / f"{number}.parquet", input_ids=part)
        elif kind == "megatron":
            writers.megatron(path / f"{number}.bin", part)
        elif kind == "sliced":  # Its row groups are large enough to stay open, and to give a slice to each window.
            table = pa.table({"text": [str(ids).ljust(3000) for ids in part]})
            pq.write_table(table, path / f"{number}.parquet", row_group_size=4)
            tokenizer = {"type": "pretokenized", "vocab_size": 2000}
        elif kind == "raw":
            writers.raw(path / f"{number}.bin", writers.flat(part))
            source["dtype"] = "uint16"
        else:
            writers.parquet(path / f"{number}.parquet", text=list(map(str, part)))
            tokenizer = {"type": "pretokenized", "vocab_size": 2000}
    return pipeline(source, tokenizer, **settings)


@given(cases(), st.integers(2, 7), st.sampled_from([None, 1, 3]))
def test_one_stream_at_any_world_size_micro_size_and_mount(folder, case, world_size, micro_size):
    expected = steps(build(folder(), case), epochs=2)
    elsewhere = build(folder(), case, micro_size=micro_size)
    assert steps(elsewhere, world_size, epochs=2, parallelism=3, read_ahead=world_size % 3) == expected


@given(cases())
def test_every_token_is_delivered_once_a_pass_or_counted(folder, case):
    source, splits = build(folder(), case), case[2]["splits"]
    stored = writers.flat(case[0])
    batches = run(source, epochs=2 * splits)
    for pass_number in 0, 1:
        seen = Counter(t for b in batches if b.epoch // splits == pass_number for t in writers.flat(segments_of(b)))
        assert set(seen.values()) == {1}
        assert set(seen) <= set(stored)
    stats = stats_after(source, splits)
    lost = sum(count for reason, count in stats["left_out"].items() if reason.endswith("_tokens"))
    assert stats["tokens"] == sum(batch.num_tokens for batch in batches if batch.epoch < splits)
    assert stats["tokens"] + lost == len(stored)
    assert stats["left_out"]["empty_records"] == (0 if case[1] == "raw" else case[0].count([]))


@given(cases(lossless=True))
def test_segments_say_where_their_tokens_came_from(folder, case):
    stored, kind, settings = case
    files = [stored[:5], stored[5:50], stored[50:]]
    for batch in run(build(folder(), case)):
        for tokens, origin in zip(segments_of(batch), batch.segments(), strict=True):
            part = files[int(origin.file.rpartition("/")[2][0])]
            record = writers.flat(part)[origin.record * settings["seq_len"] :] if kind == "raw" else part[origin.record]
            assert record[origin.offset : origin.offset + origin.length] == tokens


@given(cases(), st.data())
def test_resume_after_every_step_at_another_world_size(folder, case, data):
    source = build(folder(), case, global_size=case[2]["global_size"] + 5)
    expected = steps(source, epochs=2)
    with source.loader(engine="local", rank=1, world_size=2) as loader:
        states = [loader.state_dict()]
        while loader.epoch < 2:
            states += [loader.state_dict() for batch in loader if batch.ends_step]
    assert max(len(json.dumps(state)) for state in states) < 1000
    for step, state in enumerate(states[:-1]):
        with source.loader(engine="local", read_ahead=0) as loader:
            loader.load_state_dict(json.loads(json.dumps(state)))
            batches = (batch for _ in range(9) for batch in loader)
            first = itertools.takewhile(lambda batch, step=step: batch.step == step, batches)
            assert writers.flat(map(segments_of, first)) == expected[step]
    step = data.draw(st.integers(0, len(states) - 1))
    rest = steps(source, data.draw(st.integers(1, 4)), epochs=2, state=states[step])
    assert rest == {number: rows for number, rows in expected.items() if number >= step}


@given(cases(), st.integers(2, 9))
def test_ranks_never_disagree(folder, case, world_size):
    source, settings = build(folder(), case, shape="fixed"), case[2]

    def observe(rank):
        with source.loader(engine="local", rank=rank, world_size=world_size) as loader:
            return [(batch, loader.state_dict(), loader.progress) for _ in range(2) for batch in loader]

    ranks = [observe(rank) for rank in range(world_size)]
    share = -(-settings["global_size"] // world_size)
    micro_size = settings["micro_size"] or share
    for together in zip(*ranks, strict=True):
        assert len({(plain(batch)["marks"], json.dumps(state), progress) for batch, state, progress in together}) == 1
        assert all(len(batch["input_ids"]) <= micro_size for batch, _, _ in together)
    for step in {batch.step for batch, _, _ in ranks[0]}:
        by_rank = [[batch for batch, _, _ in seen if batch.step == step] for seen in ranks]
        rows = [sum(len(rows_of(batch)) for batch in batches) for batches in by_rank]
        assert len(by_rank[0]) == -(-share // micro_size)
        assert max(rows) - min(rows) <= 1
        assert sum(rows) == settings["global_size"] or (by_rank[0][-1].ends_epoch and settings["last"] == "pad")
        targets = sum(int((batch["labels"] != -100).sum()) for batch in writers.flat(by_rank))
        assert targets == by_rank[0][0].step_supervised_tokens


@given(cases(lossless=True))
def test_no_label_crosses_a_document_boundary(folder, case):
    stored, kind, settings = case
    ends = {document[-1] for document in stored if document}
    if kind == "raw":
        ends = {max(writers.flat(part), default=0) for part in (stored[:5], stored[5:50], stored[50:])}
    for batch in run(build(folder(), case)):
        assert (batch["labels"][~batch.attention_mask] == -100).all()
        assert batch.supervised_tokens == (batch["labels"] != -100).sum()
        for ids, labels, positions in zip(
            *(segments_of(batch, key) for key in ("input_ids", "labels", "position_ids"))
        ):
            assert positions == list(range(len(ids)))
            assert ids == list(range(ids[0], ids[-1] + 1))
            assert not ends & set(ids[:-1])
            following = -100 if ids[-1] in ends else ids[-1] + 1
            expected = {"next_token": [-100, *ids[1:]], "shifted": [*ids[1:], following], "same_position": ids}
            assert labels == expected[settings["labels"]]


@given(cases(lossless=True), st.integers(2, 9))
def test_splits_never_change_the_order_of_samples(folder, case, splits):
    one_a_row = {"strategy": "none", "seq_len": 20}
    whole, split = (build(folder(), case, **one_a_row, splits=count) for count in (1, splits))
    assert writers.flat(steps(split, epochs=2 * splits).values()) == writers.flat(steps(whole, epochs=2).values())


@pytest.fixture
def long_run(tmp_path):
    writers.megatron(tmp_path / "a.bin", numbered(random_lengths(4000, 12)))
    return pipeline(tmp_path, window_bytes=512, global_size=8)


@pytest.mark.parametrize("fraction", [0.01, 0.99])
def test_resume_costs_one_window_wherever_it_points(tmp_path, fraction):
    source = pipeline(spy.corpus(tmp_path, 96), window_bytes=1, global_size=8)
    with source.loader(engine="local") as loader:
        states = [loader.state_dict() for _ in loader]

    def resume():
        loader.load_state_dict(states[int(fraction * (len(states) - 1))])
        next(iter(loader))

    with source.loader(engine="local", read_ahead=0) as loader:
        assert 0 < len(set(files_read(tmp_path, resume))) <= 2 * 8  # A step may reach into a second window of 8 files.


@pytest.fixture
def large_windows(tmp_path):
    """A pipeline of 16 windows of 512 steps, and a function that gives the memory in use, counted in windows."""
    path = writers.raw(tmp_path / "a.bin", np.zeros(16 * WINDOW_BYTES // 2, "<u2"))
    source = pipeline({"path": path, "dtype": "uint16"}, seq_len=2048, global_size=1, window_bytes=WINDOW_BYTES)
    with source.loader(engine="local") as loader:
        # The imports are made before memory is counted. With the iterator held, closing waits for the loader's threads.
        next(batches := iter(loader))
    del batches, loader
    gc.collect()
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    yield source, lambda: (tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before) / WINDOW_BYTES
    tracemalloc.stop()


@pytest.mark.slow
def test_memory_is_a_few_windows_even_if_a_batch_of_every_window_is_kept(large_windows):
    (source, windows_held), kept, most = large_windows, [], 0
    with source.loader(engine="local", read_ahead=2) as loader:
        for batch in loader:
            kept += [batch] if batch.step % 512 == 0 else []
            most = max(most, windows_held())
    assert len(kept) == 16
    assert 1 <= most <= 8  # Five windows, the kept batches, and what the tasks need while they run.


def test_a_batch_that_is_kept_never_changes(long_run):
    with long_run.loader(engine="local", read_ahead=2) as loader:
        kept = [(batch, plain(batch)) for batch in loader]
    assert all(plain(batch) == first_seen for batch, first_seen in kept)


def test_a_pipeline_pickles_small_and_gives_the_same_stream(long_run):
    expected = steps(long_run)
    assert len(pickle.dumps(long_run)) < 2000
    assert steps(pickle.loads(pickle.dumps(long_run))) == expected


def test_a_state_resumes_on_a_copy_of_the_data(tmp_path):
    writers.parquet(tmp_path / "here/a.parquet", input_ids=numbered(random_lengths(50, 12)))
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copyfile)
    with pipeline(tmp_path / "here").loader(engine="local") as loader:
        next(iter(loader))
        state, rest = loader.state_dict(), list(map(plain, loader))
    assert list(map(plain, run(pipeline(tmp_path / "there"), state=state))) == rest


def test_an_error_leaves_the_loader_where_it_was(tmp_path):
    writers.parquet(tmp_path / "a.parquet", 1, input_ids=numbered([2] * 6 + [9]))
    source = pipeline(tmp_path, sampler="sequential", strategy="none", window_bytes=1, global_size=2)
    with source.loader(engine="local") as loader:
        for _ in range(2):
            with pytest.raises(DataError, match="record 6, has 9 tokens"):
                list(loader)
            assert loader.step == 2


def test_a_loader_that_is_dropped_frees_its_window_without_the_garbage_collector(large_windows):
    source, windows_held = large_windows
    loader = source.loader(engine="local", read_ahead=0)
    next(iter(loader))
    held = windows_held()
    gc.disable()
    try:
        del loader
        eventually(lambda: windows_held() < held - 0.9, 10)  # The thread that read the window may still be ending.
    finally:
        gc.enable()
