"""Real text that is stored by topic, which is the hard case for a shuffle."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

NUM_TOPICS = 8
STEP_ROWS = 512
SHRINKING = 32
"""A model is trained with steps, row groups, windows and a shuffle that hold so many times fewer records than usual."""
_ROUNDS = 20


def find_topics(texts: Sequence[str]) -> np.ndarray:
    """Sorts texts into topics by k-means on the shares of their bytes, which parts languages and kinds of markup."""
    counts = np.stack([np.bincount(np.frombuffer(text.encode(), np.uint8), minlength=256) for text in texts])
    points = np.sqrt(counts / counts.sum(axis=1, keepdims=True).clip(1))
    centres = points[np.arange(NUM_TOPICS) * len(points) // NUM_TOPICS]
    for _ in range(_ROUNDS):
        topics = (points @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1)
        for topic in np.unique(topics):
            centres[topic] = points[topics == topic].mean(axis=0)
    return topics


def by_topic(texts: Sequence[str], characters: int) -> pa.Table:
    """Cuts the texts into records of at most so many characters, and sorts those by their text's topic."""
    parts = [
        (text[start : start + characters], topic)
        for text, topic in zip(texts, find_topics(texts))
        for start in range(0, len(text), characters)
    ]
    return pa.table(list(zip(*parts)), ["text", "topic"]).sort_by("topic")


def write_topics(folder: Path, table: pa.Table, group_rows: int, links: int) -> None:
    """Writes a file for each topic, under so many names."""
    for topic in table["topic"].unique().to_pylist():
        first, *others = (folder / f"{topic}-{number:03}.parquet" for number in range(links))
        pq.write_table(table.filter(pc.field("topic") == topic), first, row_group_size=group_rows)
        for other in others:
            other.hardlink_to(first)
