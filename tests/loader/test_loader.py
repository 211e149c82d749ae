import gc
import itertools
import json
import logging
import os
import re
import threading

import pytest

from raypipe import ConfigError, DataError, StateError
from raypipe.engine import base
from tests import spy, writers
from tests.support import left_out, numbered, pipeline, plain, python, random_lengths, run, steps


@pytest.fixture
def data(tmp_path):
    return writers.parquet(tmp_path / "data/a.parquet", input_ids=numbered(random_lengths(200, 12))).parent


@pytest.fixture
def ten_rows(tmp_path):
    return writers.megatron(tmp_path / "ten.bin", numbered([8] * 10))


def test_epoch_and_step_move_on_as_a_last_batch_is_handed_out(ten_rows):
    with pipeline(ten_rows, micro_size=2).loader(engine="local") as loader:
        seen = [(b.step, b.ends_step, b.ends_epoch, loader.step, loader.epoch, loader.progress) for b in loader]
        assert next(iter(loader)).step == 3
    assert seen == [
        (0, False, False, 0, 0, 0),
        (0, True, False, 1, 0, 0.4),
        (1, False, False, 1, 0, 0.4),
        (1, True, False, 2, 0, 0.8),
        (2, False, False, 2, 0, 0.8),
        (2, True, True, 3, 1, 0),
    ]


def test_a_short_last_step_can_be_dropped_and_is_counted(ten_rows):
    source = pipeline(ten_rows, last="drop")
    assert [batch.ends_epoch for batch in run(source)] == [False, True]
    assert left_out(source) == {"last_step_rows": 2, "last_step_tokens": 16}


def test_a_pass_without_a_step_is_an_error(ten_rows):
    with pytest.raises(ConfigError, match=r"10 rows, fewer than batch.global_size \(11\)"):
        run(pipeline(ten_rows, last="drop", global_size=11))
    with pytest.raises(DataError, match="no rows.*overlong_records': 10"):
        run(pipeline(ten_rows, seq_len=4, overlong="drop"))


def test_a_tiny_dataset_is_one_padded_step_on_all_ranks(tmp_path):
    source = pipeline(writers.parquet(tmp_path / "a.parquet", input_ids=numbered([2, 2, 2])), strategy="none")
    batches = [run(source, rank=rank, world_size=4) for rank in range(4)]
    assert [[batch.is_filler for batch in seen] for seen in batches] == [[False], [False], [False], [True]]
    filler = batches[3][0]
    assert (filler.num_examples, filler.lengths.tolist(), filler.boundaries.tolist()) == (0, [], [0])
    assert (filler.supervised_tokens, filler.step_supervised_tokens, filler.attention_mask.any()) == (0, 3, False)


def test_after_a_break_or_a_close_iterating_goes_on(data):
    source = pipeline(data, window_bytes=200, micro_size=2)
    with source.loader(engine="local") as loader:
        seen = [next(iter(loader)) for _ in range(7)] + list(itertools.islice(loader, 4))
        loader.close()  # In the middle of a step.
        seen += loader
    assert list(map(plain, seen)) == list(map(plain, run(source)))


@pytest.mark.parametrize("read_ahead", [0, 1, 8])
def test_a_state_is_what_was_handed_out_whatever_was_fetched(data, read_ahead):
    source = pipeline(data, window_bytes=200, micro_size=2)
    whole = run(source)
    with source.loader(engine="local", read_ahead=read_ahead) as loader:
        batches = list(itertools.islice(loader, 5))
        mid_step, earlier = loader.state_dict(), loader.state_dict(after=batches[1])
        with pytest.raises(StateError, match="as a loader gave it"):
            loader.state_dict(after=dict(batches[1]))
    assert plain(run(source, state=mid_step)[0]) == plain(whole[4])
    assert plain(run(source, state=earlier)[0]) == plain(whole[2])


def state_after(source, count):
    with source.loader(engine="local") as loader:
        list(itertools.islice(loader, count))
        return loader.state_dict()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "order.seed was 42 .* 1 now"),
        ({"splits": 2}, "order.splits"),
        ({"window_bytes": 99}, "order.window_bytes"),
        ({"sampler": "sequential"}, "order.sampler"),
        ({"seq_len": 9}, "packing.seq_len was 8 .* 9 now"),
        ({"strategy": "concat"}, "packing.strategy"),
        ({"overlong": "drop"}, "packing.overlong"),
    ],
)
def test_a_state_of_other_settings_is_refused_by_name(data, change, named):
    with pytest.raises(StateError, match=named):
        run(pipeline(data, **change), state=state_after(pipeline(data), 2))


def test_settings_are_compared_as_resolved_and_batch_is_free(data):
    state = state_after(pipeline(data), 3)
    changed = pipeline(
        data, strategy="best_fit", overlong="split", splits=0, global_size=7, labels="shifted", shape="tight"
    )
    rest = [rows for step, rows in steps(pipeline(data)).items() if step >= 3]
    assert writers.flat(steps(changed, state=state).values()) == writers.flat(rest)


def test_a_state_of_other_data_or_another_tokenizer_is_refused(tmp_path):
    writers.parquet(tmp_path / "a.parquet", text=["some text"] * 30)
    state = state_after(pipeline(tmp_path, {"type": "byte"}), 1)
    for tokenizer in {"type": "byte", "add_eos": False}, {"type": "byte", "add_special_tokens": False}:
        with pytest.raises(StateError, match="tokenizer"):
            run(pipeline(tmp_path, tokenizer), state=state)
    (tmp_path / "a.parquet").rename(tmp_path / "b.parquet")
    with pytest.raises(StateError, match="The data of source"):
        run(pipeline(tmp_path, {"type": "byte"}), state=state)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: None, "not a state"),
        (lambda state: json.dumps(state), "not a state"),
        (lambda state: state | {"version": 99}, "Upgrade raypipe"),
        (lambda state: state | {"position": state["position"] | {"step": -1}}, "position.step"),
        (lambda state: state | {"position": state["position"] | {"streams": []}}, "damaged"),
        (lambda state: state | {"position": state["position"] | {"streams": [[0, 9, 0, 0, 0]]}}, "does not have"),
        (lambda state: state | {"position": state["position"] | {"streams": [[0, 0, 9999, 0, 0]]}}, "does not have"),
    ],
)
def test_a_damaged_state_is_refused(data, damage, message):
    with pipeline(data).loader(engine="local") as loader, pytest.raises(StateError, match=message):  # noqa: PT012
        loader.load_state_dict(damage(loader.state_dict()))
        list(loader)


def test_set_epoch_jumps_while_the_step_counter_runs_on(data):
    source = pipeline(data, splits=3)
    third = [batch["input_ids"].tolist() for batch in run(source, epochs=3) if batch.epoch == 2]
    with source.loader(engine="local") as loader:
        next(iter(loader))
        loader.set_epoch(0)
        assert next(iter(loader)).step == 1
        loader.set_epoch(2)
        assert (loader.epoch, loader.step, loader.progress) == (2, 2, 0)
        assert [batch["input_ids"].tolist() for batch in loader] == third


@pytest.mark.parametrize("last", ["pad", "drop"])
def test_has_next_counts_the_steps_left_in_the_epoch(data, last):
    source = pipeline(data, window_bytes=500, global_size=9, last=last)
    left = len(run(source))
    with source.loader(engine="local") as loader:
        for _ in range(left):
            assert loader.has_next(left)
            assert not loader.has_next(left + 1)
            next(iter(loader))
            left -= 1


def test_progress_rises_through_an_epoch_and_survives_resume(data):
    source = pipeline(data, window_bytes=500, splits=2)
    with source.loader(engine="local") as loader:
        seen = [(loader.progress, loader.state_dict()) for _ in loader][:-1]
        loader.load_state_dict(seen[5][1])
        assert loader.progress == seen[5][0]
    fractions = [fraction for fraction, _ in seen]
    assert fractions == sorted(set(fractions))
    assert 0 < fractions[0] < 0.1 < 0.9 < fractions[-1] < 1


@pytest.mark.parametrize("settings", [{}, {"last": "drop"}, {"splits": 3}, {"global_size": {0: 2, 5: 7, 40: 3}}])
def test_num_steps(data, tmp_path, settings):
    chunks = writers.llmq(tmp_path / "chunks.bin", range(1003))
    for path in data, chunks:
        source = pipeline(path, window_bytes=500, **settings)
        batches = run(source, epochs=3)
        counted = [sum(batch.epoch == epoch for batch in batches) for epoch in range(3)]
        assert [source.num_steps(epoch, exact=True) for epoch in range(3)] == counted
        assert source.num_steps() == pytest.approx(counted[0], rel=0.15 if path == data else 0)


def test_counts_come_from_metadata(tmp_path):
    sources = [
        writers.llmq(tmp_path / "a.bin", range(20), vocab_size=777),
        writers.megatron(tmp_path / "b.bin", numbered([2, 3])),
        writers.parquet(tmp_path / "c.parquet", input_ids=[[1, 2, 3], [], None, [4]]),
    ]
    tokens = pipeline(sources)
    assert [tuple(file) for file in tokens.files] == list(zip(map(str, sources), [3, 2, 4], [20, 5, 4]))
    assert (tokens.num_samples, tokens.num_tokens, tokens.vocab_size) == (9, 29, 777)
    text = pipeline(writers.parquet(tmp_path / "d.parquet", text=["a", "b"]), {"type": "byte"})
    assert (text.num_samples, text.num_tokens, text.vocab_size, text.files[0].num_tokens) == (2, None, 259, None)


def test_more_splits_than_samples_is_refused_at_once(ten_rows):
    with pytest.raises(ConfigError, match="splits is 11, but there are only 10 samples"):
        pipeline(ten_rows, splits=11).loader()


@pytest.mark.parametrize(
    "options",
    [
        {"rank": 2, "world_size": 2},
        {"world_size": 0},
        {"engine": "spark"},
        {"parallelism": 0},
        {"read_ahead": -1},
        {"device": "gpu"},
    ],
)
def test_bad_loader_arguments_are_refused_by_name(ten_rows, options):
    with pytest.raises(ConfigError, match=f"^{next(iter(options))} is"):
        pipeline(ten_rows).loader(**options)


def test_batches_are_placed_on_the_device(ten_rows):
    assert run(pipeline(ten_rows), device="meta")[0]["labels"].device.type == "meta"


@pytest.mark.slow
def test_the_device_is_the_gpu_if_the_backend_is_nccl_whether_named_or_chosen_by_torch(ten_rows):
    script = """
import sys
import torch.distributed as dist
import raypipe
from tests.support import pipeline

# Gloo under another name, as NCCL needs a GPU.
dist.Backend.register_backend("like_nccl", dist.ProcessGroupGloo, devices=["cpu"])
for backend, default in ("gloo", "like_nccl"), (None, "gloo"), ("like_nccl", "gloo"), (None, "like_nccl"):
    dist.Backend.default_device_backend_map.update(cpu=default, cuda=default)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        print(f"device is {pipeline(sys.argv[1]).loader().device.type!r}")
    except raypipe.ConfigError as error:  # Without a GPU, the error names the device that was chosen.
        print(error)
    dist.destroy_process_group()
"""
    printed = python("-c", script, ten_rows, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert re.findall(r"^device is '(\w+)'", printed, re.MULTILINE) == ["cpu", "cpu", "cuda", "cuda"]


def test_stats_add_up(data):
    with pipeline(data, seq_len=13, strategy="none", shape="fixed").loader(
        engine="local", rank=1, world_size=3
    ) as loader:
        batches, stats = list(loader), loader.stats()
    assert stats["batches"] == len(batches)
    assert stats["tokens"] == sum(int(batch.attention_mask.sum()) for batch in batches)
    assert stats["padding"] == sum(int((~batch.attention_mask).sum()) for batch in batches) > 0
    assert stats["wait_seconds"] > 0


@pytest.mark.slow
def test_leaving_a_loop_early_leaves_no_thread(data):
    gc.collect()
    before, loaders = set(threading.enumerate()), []
    for _ in range(20):
        loaders.append(pipeline(data, window_bytes=200).loader(engine="local"))
        list(itertools.islice(loaders[-1], 2))
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
    assert set(threading.enumerate()) <= before


def test_an_iterator_that_was_dropped_halfway_does_not_pause_a_newer_one(data):
    before = set(threading.enumerate())

    def threads_end(seconds):
        for thread in (threads := set(threading.enumerate()) - before):
            thread.join(seconds)
        return not any(thread.is_alive() for thread in threads)

    with pipeline(data, window_bytes=200).loader(engine="local", parallelism=1) as loader:
        next(old := iter(loader))
        next(new := iter(loader))
        del old
        assert not threads_end(0.1)
        next(new)
        del new
        assert threads_end(30)


def test_a_long_wait_says_what_it_is_for(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(base, "PATIENCE_SECONDS", 0.01)
    with pipeline(spy.corpus(tmp_path, 1)).loader(engine="local", read_ahead=0) as loader:
        (tmp_path / "_slow").touch()
        with caplog.at_level(logging.WARNING):
            next(iter(loader))
    assert "for window 0 of epoch 0, which reads 1 files such as" in caplog.text
    assert "00.jsonl" in caplog.text


@pytest.mark.slow
def test_the_local_engine_does_not_import_ray_and_importing_raypipe_imports_little(ten_rows):
    script = f"""
import sys, raypipe
print(sorted({{"numba", "numpy", "ray", "torch"}} & set(sys.modules)))
list(raypipe.Pipeline({str(ten_rows)!r}, packing={{"seq_len": 8}}, batch={{"global_size": 2}}).loader())
print("ray" in sys.modules)
"""
    assert python("-c", script).split() == ["[]", "False"]


def test_swapping_files_of_one_name_and_size_is_other_data(tmp_path):
    paths = [writers.llmq(tmp_path / name / "train.bin", range(n, n + 64)) for n, name in enumerate("ab")]
    with pytest.raises(StateError, match="The data of source"):
        run(pipeline({"path": paths[::-1]}), state=state_after(pipeline({"path": paths}), 1))


def test_shards_of_a_far_other_vocabulary_than_the_tokenizers_are_refused(tmp_path):
    with pytest.raises(DataError, match="a vocabulary of 50257, but the tokenizer has 259"):
        pipeline(writers.llmq(tmp_path / "a.bin", [1], vocab_size=50257), {"type": "byte"}).loader()
