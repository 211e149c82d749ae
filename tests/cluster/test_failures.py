import itertools

import pytest

import raypipe
from raypipe.engine.ray_data.counting import RayTasks
from tests import interrupts, outages, spy, writers
from tests.s3 import PASSING
from tests.support import documents, pipeline, plain, run

WINDOWS = {"sampler": "sequential", "window_bytes": 1000, "seq_len": 16}


@pytest.mark.parametrize("faults", [PASSING[:3], PASSING[3:6], PASSING[6:8], PASSING[8:]], ids=str)
def test_passing_failures_of_storage_leave_the_stream_unchanged(s3, tmp_path, faults):
    outages.check_the_stream_is_unchanged(s3, tmp_path, faults, "ray")


@pytest.mark.parametrize("stream", [False, True])
def test_after_a_long_outage_iterating_again_goes_on(s3, tmp_path, stream):
    outages.check_iterating_again_goes_on(s3, tmp_path, stream, "ray")


def test_the_hub_tells_every_rank_of_an_outage_at_the_start(s3):
    s3.failure = lambda environ: "503 Slow Down"
    source = outages.with_storage(pipeline(s3.with_options("s3://bucket/data")), retry_seconds=0)
    with pytest.raises(raypipe.StorageError, match="cannot be listed"):
        source.loader(rank=0, world_size=2)
    assert s3.requests.total() == 3  # Arrow's own tries, in one process.


def test_prepare_writes_through_failures(s3, tmp_path):
    url = s3.upload(outages.write_sources(tmp_path) / "parquet")
    tries = itertools.count()

    def fail_shards(environ):
        return environ["REQUEST_METHOD"] == "PUT" and "shard-" in environ["PATH_INFO"] and next(tries) < 7 and "reset"

    s3.failure = fail_shards
    prepared = pipeline(s3.with_options(url)).prepare(s3.with_options(f"{url}-out"))
    assert next(tries) > 7
    assert documents(prepared.sources) == documents(tmp_path / "parquet")
    listed = s3.client.list_objects_v2(Bucket=url.split("/")[2])["Contents"]
    assert not [entry["Key"] for entry in listed if entry["Key"].endswith(".partial")]


def test_a_task_that_always_kills_its_worker_names_its_records(tmp_path):
    source = pipeline(spy.corpus(tmp_path, 12), **WINDOWS)
    expected = list(map(plain, run(source)))
    (trap := tmp_path / "_kill always 07.jsonl").touch()
    with source.loader(read_ahead=0) as loader:
        seen = []
        with pytest.raises(raypipe.DataError, match=r"killed its worker 4 times.*/07.jsonl, records 0 to 9"):
            seen.extend(loader)
        assert sum(note["file"] == "07.jsonl" for note in spy.reads(tmp_path)) == 4
        trap.unlink()
        assert seen
        seen += loader
    assert list(map(plain, seen)) == expected


def test_so_does_a_streamed_one(tmp_path):
    def crash(record, seed):
        import os

        import ray

        if record["input_ids"] == [99] and ray.get_runtime_context().get_task_id():
            os._exit(1)
        return record

    writers.jsonl(tmp_path / "a.jsonl", [{"input_ids": [number]} for number in range(100)])
    with pytest.raises(raypipe.DataError, match=r"killed its worker 4 times.*/a.jsonl, records 0 to 99"):
        run(pipeline({"path": tmp_path, "stream": True, "transform": crash}), engine="ray", read_ahead=0)


def test_so_does_one_that_counts(tmp_path):
    def crash(batch):
        import os

        os._exit(1)

    file = pipeline(writers.llmq(tmp_path / "a.bin", [1]))._plan()[0].shards[0].file
    with pytest.raises(raypipe.DataError, match=r"killed its worker 4 times.* It reads .*/a.bin\. "):
        list(RayTasks().map(crash, [{0: file}]))


def test_interrupts_arrive_as_themselves_and_cost_no_batch(tmp_path):
    assert interrupts.signals(tmp_path, "ray", least=6, longest=0.01) == 12
