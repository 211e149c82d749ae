import itertools
import json
import os
import signal
from collections import Counter

import psutil
import pytest
import ray

from raypipe.errors import RecordError, UnavailableError
from tests import spy, writers
from tests.cluster.support import same_on_both_engines
from tests.plan.test_cohorts import GROUP_ROWS, groups, shuffled
from tests.support import numbered, pipeline, plain, random_lengths, run, segments_of

WINDOWS = {"window_bytes": 1500, "seq_len": 16, "global_size": 6}


def streamed(path, **settings):
    return pipeline({"path": path, "stream": True, "open_files": 3}, **WINDOWS | settings)


def corpus(folder, forms=("jsonl.zst",) * 6):
    documents = numbered(random_lengths(50 * len(forms), 16))
    for number, form in enumerate(forms):
        writers.table(folder / f"{number}.{form}", [{"input_ids": ids} for ids in documents[number :: len(forms)]])
    return folder


def test_every_format_equals_the_local_engine(tmp_path):
    corpus(tmp_path, ["jsonl", "jsonl.gz", "json.zst", "parquet", "arrow", "feather"])
    same_on_both_engines(streamed(tmp_path, splits=2), epochs=3, rank=1, world_size=2)


def test_a_mixture_of_streamed_and_counted_sources(tmp_path):
    large = writers.table(tmp_path / "large.jsonl.gz", [{"text": str(n)} for n in range(500)])
    sources = [
        {"path": large, "stream": True, "weight": 2},
        {"path": writers.table(tmp_path / "small.csv", [{"text": "a b"}] * 9), "stream": True, "weight": 1},
        {"path": writers.megatron(tmp_path / "code.bin", numbered([5] * 40)), "weight": 1},
    ]
    same_on_both_engines(pipeline(sources, {"type": "byte"}, epoch_steps=5, **WINDOWS), epochs=2)


def test_counted_pieces_that_stay_open_equal_the_local_engine_and_are_read_once_for_all_ranks(tmp_path):
    source = shuffled(f"spy://{groups(tmp_path, 48)}", splits=2)
    expected = run(source, 3, rank=1, world_size=2)
    (tmp_path / "_reads").unlink()
    loaders = [source.loader(rank=rank, world_size=2, read_ahead=0) for rank in range(2)]
    seen = [batch for _ in range(2) for _, batch in zip(*loaders, strict=True)]
    assert not spy.reads(tmp_path)
    assert max(Counter(note["file"] for note in spy.reads(tmp_path, in_task=False)).values()) <= 2  # One is the footer.
    seen += loaders[1]
    for loader in loaders:
        loader.close()
    assert list(map(plain, seen)) == list(map(plain, expected))
    assert source.dataset(range(2)).count() == 48 * GROUP_ROWS


def test_each_file_is_opened_once_for_all_ranks(tmp_path):
    source = streamed(f"spy://{corpus(tmp_path)}")
    source._plan()

    def opens(engine, ranks):
        (tmp_path / "_reads").unlink()
        loaders = [source.loader(engine=engine, rank=rank, world_size=3, read_ahead=0) for rank in ranks]
        assert len(list(zip(*loaders, strict=True))) > 20
        for loader in loaders:
            loader.close()
        return Counter(note["file"] for note in spy.reads(tmp_path, in_task=False))

    assert opens("ray", range(3)) == opens("local", [0])


def test_readers_hold_the_open_files_and_may_die_and_ray_datas_tasks_take_their_slices(tmp_path):
    def note_task(record, seed):
        if ray.get_runtime_context().get_task_id():
            (tmp_path / f"_task {ray.get_runtime_context().get_task_name()}").touch()
        return record

    config = {"path": f"spy://{corpus(tmp_path)}", "stream": True, "open_files": 3, "transform": note_task}
    source = pipeline(config, **WINDOWS)
    expected = list(map(plain, run(source)))
    (tmp_path / "_reads").unlink()
    with source.loader(parallelism=4, read_ahead=0) as loader:
        seen = list(itertools.islice(batches := iter(loader), 3))
        readers = {note["pid"] for note in spy.reads(tmp_path, in_task=False)}
        assert [psutil.Process(pid).cmdline()[0].split(".")[0] for pid in readers] == ["ray::PieceReader"] * 2
        os.kill(min(readers), signal.SIGKILL)
        seen += batches
    assert list(map(plain, seen)) == expected
    assert not spy.reads(tmp_path)
    assert [path.name for path in tmp_path.glob("_task *")] == ["_task ReadWindow"]


def test_a_slow_rank_and_a_loop_that_is_often_left_lose_nothing(tmp_path):
    source = streamed(corpus(tmp_path))
    with source.loader(rank=0, world_size=2) as fast, source.loader(rank=1, world_size=2) as slow:
        seen = [[], [next(iter(slow))]]
        seen[0] += fast
        while not slow.epoch:
            seen[1] += itertools.islice(slow, 4)
    for rank, batches in enumerate(seen):
        assert list(map(plain, batches)) == list(map(plain, run(source, rank=rank, world_size=2)))


def test_resume_seek_and_counting(tmp_path):
    source = streamed(corpus(tmp_path))
    whole = run(source)
    assert source.num_steps(exact=True) == len(whole)
    with source.loader() as loader:
        loader.load_state_dict(json.loads(json.dumps(loader.state_dict(after=whole[11]))))
        assert plain(next(iter(loader))) == plain(whole[12])
        assert loader.has_next(len(whole) - 13)
        loader.seek(20)
        assert list(map(plain, loader)) == list(map(plain, whole[20:]))


@pytest.mark.parametrize(
    ("tail", "kind", "message"),
    [(b"{broken\n", RecordError, "line 301, is not valid JSON"), (b'{"input_ids": [-1]}', RecordError, "line 301")],
)
def test_a_bad_record_is_met_at_the_same_step_as_locally(tmp_path, tail, kind, message):
    path = writers.table(tmp_path / "a.jsonl", [{"input_ids": [1] * 9}] * 300)
    path.write_bytes(path.read_bytes() + tail)
    assert fails_at(streamed(path), "ray", kind, message) == fails_at(streamed(path), "local", kind, message)


def test_an_error_of_reading_reaches_the_rank_as_itself(tmp_path):
    source = streamed(corpus(tmp_path), sampler="sequential")
    source._plan()
    (tmp_path / "4.jsonl.zst").unlink()
    found = UnavailableError, "4.jsonl.zst is gone"
    assert fails_at(source, "ray", *found) == fails_at(source, "local", *found) > 5


def test_tasks_go_without_a_cpu_when_others_take_them_all(tmp_path):
    source = streamed(corpus(tmp_path))
    with source.loader(read_ahead=0) as loader:
        batches = iter(loader)
        seen = [next(batches)]
        group = ray.util.placement_group([{"CPU": 2}])
        ray.get(group.ready())
        try:
            seen += batches
        finally:
            ray.util.remove_placement_group(group)
    assert list(map(plain, seen)) == list(map(plain, run(source)))


def test_the_dataset_has_the_loaders_rows(tmp_path):
    source = streamed(corpus(tmp_path), splits=2)
    rows = source.dataset(epochs=[1, 2]).materialize()
    found = [(row["epoch"], row["input_ids"][: row["length"]].tolist()) for row in rows.iter_rows()]
    batches = [batch for batch in run(streamed(tmp_path, splits=2, global_size=1), epochs=3) if batch.epoch]
    assert found == [(batch.epoch, writers.flat(segments_of(batch))) for batch in batches]
    assert "ReadWindow->" not in rows.stats()


def test_prepare_gives_the_shards_of_the_counted_source(tmp_path):
    data = corpus(tmp_path / "data")
    streamed(data).prepare(tmp_path / "a")
    pipeline(data, **WINDOWS).prepare(tmp_path / "b")
    a, b = ({path.name: path.read_bytes() for path in (tmp_path / name).glob("shard*")} for name in "ab")
    assert a == b != {}


def fails_at(source, engine, kind, message):
    with source.loader(engine=engine) as loader:
        with pytest.raises(kind, match=message) as caught:
            list(loader)
        assert type(caught.value) is kind
        return loader.step
