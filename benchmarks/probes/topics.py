"""How much a topic's share of a step varies, on text that is stored by topic.

Each order below gives the topic and the number of tokens of one record after another. A peer's order does not depend on
the tokenizer, so the peers read that number from a column.
"""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import raypipe
from benchmarks.shape import GPT2, SEQ_LEN, Figures
from benchmarks.topics import NUM_TOPICS, STEP_ROWS

Records = Iterator[tuple[int, int]]

FIRST_STEP, STEPS = 40, 200
_COLUMNS = ["topic", "tokens"]
_SHUFFLE_BUFFER = 10_000


def variation(order: Callable[[Path], Records], folder: Path, step_tokens: int = STEP_ROWS * SEQ_LEN) -> Figures:
    """Compares the root of the mean squared distance from the topics' true shares with a uniform shuffle's."""
    topics, tokens = _stored(folder)
    true_shares = np.bincount(topics, tokens, NUM_TOPICS) / tokens.sum()
    found, uniform = (_shares(one(folder), step_tokens) for one in (order, uniformly))
    largest = found[:, true_shares.argmax()]
    return {
        "variation": np.linalg.norm(found - true_shares).item() / np.linalg.norm(uniform - true_shares).item(),
        "least_share": largest.min(),
        "most_share": largest.max(),
    }


def uniformly(folder: Path) -> Records:
    topics, tokens = _stored(folder)
    order = np.random.default_rng(0).permutation(len(topics))
    return zip(topics[order].tolist(), tokens[order].tolist())


def with_raypipe(order: dict[str, Any], folder: Path) -> Records:
    source = {"path": folder, "keep": ["topic"]}
    pipeline = raypipe.Pipeline(
        source, GPT2, order=order, packing={"seq_len": SEQ_LEN}, batch={"global_size": STEP_ROWS}
    )
    with pipeline.loader() as loader:
        for batch in loader:
            yield from zip(batch.columns["topic"].tolist(), (segment.length for segment in batch.segments()))


def with_datasets(folder: Path) -> Records:
    import datasets

    stream = datasets.IterableDataset.from_parquet(list(map(str, sorted(folder.iterdir()))), columns=_COLUMNS)
    for records in stream.shuffle(seed=0, buffer_size=_SHUFFLE_BUFFER).iter(1000):
        yield from zip(records["topic"], records["tokens"])


def with_ray_data(folder: Path) -> Records:
    import ray.data

    from benchmarks.loaders.cluster import start_cluster

    start_cluster()
    # Its blocks are sized in bytes, so without the text each would hold far more files than a user's do.
    stored = ray.data.read_parquet(str(folder), shuffle="files")
    for records in stored.iter_batches(batch_size=1000, local_shuffle_buffer_size=_SHUFFLE_BUFFER):
        yield from zip(records["topic"].tolist(), records["tokens"].tolist())


def with_zephon(folder: Path) -> Records:
    from benchmarks.loaders import zephon

    with tempfile.TemporaryDirectory() as cache:
        for record in zephon.inline(zephon.fetched(folder), cache):
            yield record.payload["topic"], record.payload["tokens"]


def _stored(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    topics, tokens = (column.to_numpy() for column in pq.read_table(folder, columns=_COLUMNS))
    return topics, tokens


def _shares(records: Records, step_tokens: int) -> np.ndarray:
    """Gives each topic's share of each step that is judged. A record counts towards the step in which it starts."""
    counts, done = np.zeros((FIRST_STEP + STEPS, NUM_TOPICS)), 0
    for topic, tokens in records:
        if done // step_tokens >= len(counts):
            break
        counts[done // step_tokens, topic] += tokens
        done += tokens
    judged = counts[FIRST_STEP : done // step_tokens]
    return judged / judged.sum(axis=1, keepdims=True)
