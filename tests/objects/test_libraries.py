"""The objects of datasets, pandas and Polars."""

import pickle

import pyarrow as pa
import pytest

from raypipe import ConfigError, DataError
from tests import writers
from tests.objects.makers import OBJECTS
from tests.support import pipeline, plain, run, texts, torchrun

pytestmark = pytest.mark.slow

BYTES = {"type": "byte"}
WORDS = [f"word {number}" for number in range(50)]


def test_the_same_rows_give_the_same_stream_from_every_library(folder):
    records = [{"text": word, "ids": [len(word)] * 3, "meta": {"word": word}} for word in WORDS]
    first, *others = (pipeline(make(folder(), records)["data"], BYTES, window_bytes=100) for make in OBJECTS)
    for other in others:
        assert other.files == first.files
        assert list(map(plain, run(other))) == list(map(plain, run(first)))


def test_a_dataset_gives_the_rows_and_columns_that_it_shows():
    dataset = writers.hf_dataset(text=WORDS, input_ids=[[1, 2]] * 50)
    shown = dataset.shuffle(seed=1).filter(lambda row: "1" not in row["text"]).select([5, 3, 3, 20])
    assert texts(shown.with_format("numpy", columns=["text"])) == list(shown["text"])
    assert shown.format["type"] is None
    with pytest.raises(ConfigError, match="transform of its own"):
        pipeline(dataset.with_transform(lambda batch: batch))
    with pytest.raises(ConfigError, match="IterableDataset, .* source's path, with `stream: true`"):
        pipeline(dataset.to_iterable_dataset())


def test_a_dataset_dict_follows_the_rule_for_splits():
    from datasets import DatasetDict

    def splits(*names):
        return DatasetDict({name: writers.hf_dataset(text=[name]) for name in names})

    assert texts(splits("test", "train", "validation")) == ["train"]
    assert texts(splits("test")) == ["test"]
    assert texts({"data": splits("test", "train"), "split": "test"}) == ["test"]
    assert texts({"data": splits("test", "train"), "split": "all"}) == ["test", "train"]
    with pytest.raises(ConfigError, match="not clear which to train on.*`split: train_gen`"):
        pipeline(splits("train_sft", "train_gen", "test_sft"))
    with pytest.raises(ConfigError, match=r"has the splits \['test', 'train'\]"):
        pipeline({"data": splits("test", "train"), "split": "dev"})


def test_a_dataset_that_is_backed_by_files_is_not_copied(tmp_path):
    from datasets import load_from_disk

    writers.hf_dataset(text=[f"{number:4000}" for number in range(10_000)]).save_to_disk(tmp_path)
    dataset, before = load_from_disk(tmp_path).shuffle(seed=0), pa.total_allocated_bytes()
    source = pipeline(dataset, BYTES, seq_len=4096, window_bytes=2**16)
    with source.loader(engine="local", read_ahead=0) as loader:
        assert next(loader).segments()
        assert pa.total_allocated_bytes() - before < 4_000_000
    pickled = pickle.dumps(source)
    assert len(pickled) < 200_000
    next(tmp_path.glob("data-*.arrow")).touch()
    with pytest.raises(DataError, match="changed after its Dataset was given"):
        pickle.loads(pickled)


def test_two_views_of_the_same_files_do_not_share_a_cached_digest(tmp_path):
    from datasets import load_from_disk

    writers.hf_dataset(text=WORDS, other=WORDS).save_to_disk(tmp_path)
    stored = load_from_disk(tmp_path)
    views = [stored.select(range(9)), stored.select(range(1, 10)), stored.select([3, 1]), stored.select([1, 3])]
    views += [stored, stored.remove_columns("other"), stored.add_column("third", WORDS)]
    assert len({pipeline(view, BYTES).files[0].path for view in views * 2}) == len(views)


def test_frames_may_have_missing_values_categories_and_mixed_columns():
    import pandas
    import polars

    frame = pandas.DataFrame({"text": ["a", "b", "c"], "note": [1, "x", float("nan")], "kind": list("xyx")})
    frame = frame.astype({"kind": "category", "text": object}).set_index(pandas.Index([9, 4, 7]))
    assert texts({"data": frame, "where": "kind = 'x'"}) == ["a", "c"]
    assert texts({"data": frame, "where": "note IS NULL"}) == ["c"]
    lazy = polars.LazyFrame({"text": ["a", "b"], "kind": ["x", "y"]}).cast({"kind": polars.Categorical})
    assert texts({"data": lazy.collect(), "where": "kind = 'y'"}) == ["b"]
    with pytest.raises(ConfigError, match="Call its collect"):
        pipeline(lazy)


SCRIPT = """
import torch.distributed as dist
import raypipe

dist.init_process_group("gloo")
for name in "train", "one", "train", "two", dist.get_rank():
    try:
        rows = [{"text": str(name)}]
        raypipe.Pipeline(rows, {"type": "byte"}, packing={"seq_len": 8}, batch={"global_size": 2}).loader().close()
        print("started\\n", end="", flush=True)
    except raypipe.DataError as error:
        print(error, flush=True)
dist.barrier()
dist.destroy_process_group()
"""


def test_ranks_whose_objects_differ_are_refused(tmp_path):
    printed = torchrun(writers.write(tmp_path / "ranks.py", SCRIPT))
    assert printed.count("started\n") == 9
    assert "other rows than another rank's" in printed


def test_columns_of_pandas_that_arrow_has_no_type_for_are_read_by_their_values():
    import pandas as pd

    frame = pd.DataFrame({"text": ["a", "b"], "kind": pd.Categorical(["x", 1]), "rare": pd.arrays.SparseArray([0, 1])})
    assert texts({"data": frame, "where": "rare = 1"}) == ["b"]
    with pytest.raises(DataError, match="column 'wave' .* not plain data"):
        pipeline(frame.assign(wave=[1j, 2j]))


def test_later_changes_to_a_frame_change_nothing():
    import pandas as pd

    frame = pd.DataFrame({"text": ["a", "b"], "score": [1, 1]})
    source = pipeline({"data": frame, "where": "score = 1"}, BYTES)
    frame.loc[0, "score"] = 0
    assert list(source.texts()) == ["a", "b"]
