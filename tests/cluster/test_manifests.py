import os

import pytest
import ray
from ray.util import placement_group, remove_placement_group

from tests import command, spy, writers
from tests.cluster.support import same_on_both_engines
from tests.loader.test_growth import SMALL, add, pinned_source, trace
from tests.sources.test_manifests import corpus
from tests.support import pipeline, plain, run, steps

pytestmark = pytest.mark.slow


def test_the_job_counts_in_tasks_and_goes_on_after_a_failure(tmp_path):
    source = {"path": spy.corpus(tmp_path, files=16)}
    pinned = pipeline(source | {"manifest": tmp_path / "all.manifest"})
    (tmp_path / "_kill 02.jsonl").touch()
    (trap := tmp_path / "_break 15.jsonl").touch()
    with pytest.raises(Exception, match="a fault that is not raypipe's"):
        pinned.index(parallelism=1)
    assert not spy.reads(tmp_path, in_task=False)
    trap.unlink()
    (done,) = pinned.index().sources
    assert (done.files, done.samples) == (16, 160)
    assert 0 < done.counted < 16
    assert steps(pinned) == steps(pipeline(source))


def test_the_command_then_ranks_a_dataset_and_prepare(tmp_path):
    source, pinned = corpus(tmp_path, "datatrove")
    assert command.data("index", command.config(tmp_path, pinned))["sources"][0]["samples"] == 27
    same_on_both_engines(pipeline(pinned), rank=1, world_size=2)
    assert pipeline(pinned).dataset().count() == pipeline(source).dataset().count()
    assert pipeline(pinned).prepare(tmp_path / "out").written["documents"] == 27


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_source_grows_as_it_does_on_the_local_engine(tmp_path, is_streamed):
    source = pipeline(pinned_source(tmp_path, stream=is_streamed), **SMALL)
    add(tmp_path / "data", 2, 4)
    source.index()
    state = trace(source, 1)[1][0]
    add(tmp_path / "data", 1)
    source.index()
    assert len(source.files) == 3
    assert list(map(plain, run(source, 2, state, "ray"))) == list(map(plain, run(source, 2, state)))


def test_the_hub_counts_in_tasks_while_every_cpu_is_held_and_a_rank_warns(tmp_path, caplog):
    first = writers.jsonl(tmp_path / "0.jsonl", [{"input_ids": [1, 2]}])
    for number in range(1, 3000):
        os.link(first, tmp_path / f"{number}.jsonl")
    (tmp_path / "_slow").touch()
    ray.get((trainers := placement_group([{"CPU": 2}])).ready())
    try:
        source = pipeline(f"spy://{tmp_path}")
        source.loader(rank=0, world_size=2).close()
    finally:
        remove_placement_group(trainers)
    assert source.num_samples == 3000
    assert len({note["file"] for note in spy.reads(tmp_path)}) > 2000
    assert caplog.text.count("Starting will take about") == 1
