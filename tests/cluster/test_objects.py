"""Objects on the Ray engine, and Ray datasets as sources."""

import gc
import os
import shutil
import time

import numpy as np
import pyarrow as pa
import pytest
import ray

from raypipe import DataError, RaypipeError
from tests.cluster.support import same_on_both_engines
from tests.objects import makers
from tests.support import documents, pipeline, plain, run, texts

BYTES = {"type": "byte"}
ROWS = [{"text": f"row {number} " * 3, "id": number} for number in range(300)]
SMALL = {"seq_len": 64, "window_bytes": 2000}


def holders():
    named = ray.util.list_named_actors(all_namespaces=True)
    return {actor["name"]: actor for actor in named if actor["name"].startswith("holder-")}


def test_a_mixture_of_objects_lance_and_mds_is_the_same_on_both_engines(folder):
    sources = [{"data": ROWS, "where": "id > 9", "holdout": 5}, {"data": pa.Table.from_pylist(ROWS), "stream": True}]
    sources += [makers.lance(folder(), ROWS), makers.mds_zstd(folder(), ROWS) | {"name": "mds"}]
    before = holders().keys()
    mixed = pipeline([one | {"weight": 1} for one in sources], BYTES, **SMALL, epoch_steps=20)
    same_on_both_engines(mixed, rank=1, world_size=2)
    assert len(holders().keys() - before) == 1


def test_a_lost_holder_is_started_again():
    source, before = pipeline(ROWS[1:], BYTES, **SMALL), holders().keys()
    with source.loader(engine="ray", read_ahead=0) as loader:
        seen = [next(loader)]
        (name,) = holders().keys() - before
        ray.kill(ray.get_actor(**holders()[name]))
        seen += loader
    assert list(map(plain, seen)) == list(map(plain, run(source)))


def test_a_pipeline_travels_without_its_rows_and_outlives_the_senders_copy():
    def count(source):
        return source.num_samples, len(ray.cloudpickle.dumps(source)), sum(map(len, source.texts()))

    rows = [{"text": f"{number:1000}"} for number in range(500)]
    before, sent = holders().keys(), ray.put(pipeline(rows, BYTES))
    samples, pickled, characters = ray.get(ray.remote(num_cpus=0)(count).remote(sent))
    assert (samples, characters) == (500, 500_000)
    (name,) = holders().keys() - before
    ray.kill(ray.get_actor(**holders()[name]), no_restart=False)
    assert ray.get(ray.remote(num_cpus=0)(count).remote(sent))[2] == characters
    assert pickled < 20_000


def test_a_pipeline_that_follows_a_dropped_one_gets_a_holder_that_lives(tmp_path):
    for turn in range(3):
        source = pipeline(ROWS[2:], BYTES)
        gc.collect()
        assert source.prepare(tmp_path / str(turn)).sources


def test_a_holder_that_cannot_load_its_rows_says_why(tmp_path):
    import datasets

    datasets.Dataset.from_list(ROWS[3:]).save_to_disk(tmp_path / "saved")
    source = pipeline(datasets.load_from_disk(tmp_path / "saved"), BYTES, **SMALL)
    assert source.num_samples == 297
    shutil.rmtree(tmp_path / "saved")  # This process has the file mapped, but the holder must open it.
    with pytest.raises(RaypipeError, match="cannot be read on the node that holds it: .*saved"):
        run(source, engine="ray", read_ahead=0)


def test_an_object_is_prepared(tmp_path):
    prepared = pipeline(ROWS, BYTES).prepare(tmp_path)
    assert documents(prepared.sources) == documents(ROWS, BYTES)
    with pytest.raises(Exception, match="other data"):
        pipeline([ROWS[1], ROWS[0], *ROWS[2:]], BYTES).prepare(tmp_path)


def test_a_ray_dataset_is_materialised_once_and_in_order(tmp_path):
    def spell(batch):
        time.sleep(0.5 * (batch["id"][0] == 0))  # The first block tends to be done last.
        (tmp_path / f"{batch['id'][0]} {time.time_ns()}").touch()
        return pa.Table.from_pylist([ROWS[number] for number in batch["id"]])

    dataset = ray.data.range(300, override_num_blocks=3).map_batches(spell, batch_size=None, num_cpus=0)
    source = pipeline(dataset, BYTES, **SMALL)
    assert not os.listdir(tmp_path)
    expected = list(map(plain, run(pipeline(ROWS, BYTES, **SMALL))))
    assert list(map(plain, run(source, engine="ray"))) == list(map(plain, run(source))) == expected
    assert source.files == pipeline(ROWS, BYTES).files
    assert len(os.listdir(tmp_path)) == 3
    assert not dataset.context.execution_options.preserve_order


def test_a_ray_datasets_arrays_are_ids_and_its_blocks_may_differ():
    stored = [[1, 2], [3, 4], [5], [6, 7, 8]]
    dataset = ray.data.from_items([{"input_ids": np.array(ids)} for ids in stored], override_num_blocks=2)
    assert documents(dataset) == stored
    blocks = [pa.table({"text": ["a"], "n": [None]}), pa.table({"text": ["b"], "n": [1], "other": [2]})]
    assert texts({"data": ray.data.from_arrow(blocks), "where": "n = 1"}) == ["b"]
    with pytest.raises(DataError, match="blocks of a Ray dataset disagree"):
        texts(ray.data.from_arrow([pa.table({"text": ["a"]}), pa.table({"text": [1]})]))
