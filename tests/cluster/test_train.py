"""Two real Train workers, which hold both of the cluster's CPUs."""

import json

import pyarrow as pa
import pytest
import ray.train
from ray.train.torch import TorchTrainer

from raypipe import ConfigError
from tests import spy, training, writers
from tests.objects import makers
from tests.support import numbered, pipeline, plain, random_lengths, real_texts, run, segments_of, steps


def test_a_killed_worker_changes_no_step(tmp_path):
    """The sources are a file, a `datasets.Dataset` and a Ray dataset, of which only the driver has the last two."""
    texts = real_texts(120)
    sources = [
        writers.parquet(tmp_path / "a.parquet", text=texts[:40]),
        makers.dataset(tmp_path, [{"text": text} for text in texts[40:80]]),
        ray.data.from_arrow([pa.table({"text": texts[start : start + 20]}) for start in (80, 100)]),
    ]
    source = pipeline(sources, {"type": "byte"}, seq_len=128, global_size=5, micro_size=2, splits=2, window_bytes=4000)
    training.trainer(source, tmp_path, ray.train.ScalingConfig(num_workers=2), epochs=2, save_at=[7], die_at=9).fit()
    found, attempts = training.trained_steps(tmp_path)
    assert attempts == [(0, 2), (7, 2)]
    assert source.num_steps(exact=True) > 10
    assert found == steps(source, epochs=2)


def test_the_dataset_works_through_stock_ingest(tmp_path):
    source = pipeline(spy.corpus(tmp_path / "data", 16), window_bytes=1, seq_len=16, strategy="concat")
    collate_fn = source.collate_fn()

    def loop():
        shard, context = ray.train.get_dataset_shard("train"), ray.train.get_context()
        batches = list(shard.iter_torch_batches(batch_size=4, collate_fn=collate_fn))
        assert {batch["input_ids"].device for batch in batches} == {ray.train.torch.get_device()}
        (tmp_path / f"rank {context.get_world_rank()}").write_text(json.dumps(writers.flat(map(segments_of, batches))))

    TorchTrainer(
        loop,
        datasets={"train": source.dataset(range(2))},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(tmp_path)),
    ).fit()
    seen = writers.flat(json.loads((tmp_path / f"rank {rank}").read_text()) for rank in (0, 1))
    assert sorted(seen) == sorted(writers.flat(steps(source, epochs=2).values()))


@pytest.mark.parametrize(
    "settings",
    [
        {"labels": "shifted"},
        {"labels": "none"},
        {"layout": "padded", "padding_side": "left", "pad_id": 9, "overlong": "split"},
    ],
)
def test_collating_the_datasets_rows_gives_the_loaders_batches(tmp_path, settings):
    stored = [[]] * 4 + numbered(random_lengths(30, 20))
    data = writers.parquet(
        tmp_path / "a.parquet",
        input_ids=stored,
        labels=[[t if t % 5 else -100 for t in d] for d in stored],
        token_type_ids=[[t % 2 for t in d] for d in stored],
    )
    source = pipeline(data, sampler="sequential", window_bytes=200, **settings)
    rows = source.dataset([1]).materialize()
    assert set(rows.columns()) - {"labels"} == {"input_ids", "position_ids", "length", "epoch", "token_type_ids"}
    expected = [batch for batch in run(source, epochs=2) if batch.epoch == 1]
    for ours, theirs in zip(
        rows.iter_torch_batches(batch_size=4, collate_fn=source.collate_fn()), expected, strict=True
    ):
        assert {key: plain(ours)[key] for key in ours} == {key: plain(theirs)[key] for key in theirs} | {
            "use_cache": False
        }
        assert (ours.supervised_tokens, ours.epoch) == (theirs.supervised_tokens, 1)


def test_a_mixture_has_no_dataset(tmp_path):
    with pytest.raises(ConfigError, match="Use pipeline.loader"):
        pipeline({"path": tmp_path, "weight": 1}, epoch_steps=1).dataset()
