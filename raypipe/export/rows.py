"""Rows as an ordinary Ray dataset, and batches from those rows again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import ray
from ray.data import Dataset

from raypipe.arrays import Array, edges_of
from raypipe.engine.ray_data.dataset import Parcel, SharedSurvey, build_dataset, pack, tokenize
from raypipe.engine.ray_data.start import init_ray
from raypipe.engine.survey import Survey
from raypipe.errors import ConfigError
from raypipe.load.context import find_device
from raypipe.pack.rows import Rows
from raypipe.place.drafting import draft_alone
from raypipe.place.layout import Style, real_tokens, widen
from raypipe.plan.orders import Plan
from raypipe.segments import NO_TARGET, Segments

if TYPE_CHECKING:
    from raypipe.place.batch import Batch

_SLICE_TOKENS = 2**20


def rows_dataset(survey: Survey, plan: Plan, epochs: list[int], style: Style) -> Dataset:
    init_ray()
    tasks = [(task, epoch) for epoch in epochs for window in plan.windows(epoch) for task in window.tasks]
    if not tasks:
        raise ConfigError(f"epochs is {epochs}, which holds no samples. Name at least one epoch.")
    style = replace(style, layout="packed", width=survey.config.packing.seq_len, padding_side="right")
    last = partial(to_columns, style=style, epochs=np.array([epoch for _, epoch in tasks]))
    # Trainers start later and may take every CPU, so these tasks ask for none.
    parallelism = max(int(ray.cluster_resources().get("CPU", 1)), 1)
    return build_dataset(SharedSurvey.of(survey), [task for task, _ in tasks], [tokenize, pack, last], 0, parallelism)


def to_columns(table: pa.Table, survey: SharedSurvey, style: Style, epochs: Array) -> Iterator[Mapping[str, Array]]:
    """In slices, because short rows at full width are many times their block's size."""
    parcel = Parcel.unwrap(table)
    block: Rows = parcel.result().rows
    step = max(_SLICE_TOKENS // (style.width or 1), 1)
    for start in range(0, len(block), step):
        rows = block.take(np.arange(start, min(start + step, len(block))))
        arguments = widen(draft_alone(rows, style), style, np.int64, np.asarray)
        columns = {key: arguments[key] for key in ("input_ids", "labels", "position_ids") if key in arguments}
        yield columns | {"length": rows.count_tokens(), "epoch": np.full(len(rows), epochs[parcel.number])}


@dataclass(frozen=True)
class RowCollator:
    style: Style

    def __call__(self, columns: Mapping[str, Any]) -> "Batch":
        import torch

        from raypipe.place.placer import Placer

        ids, filled = np.asarray(columns["input_ids"]), np.asarray(columns["length"])
        real = real_tokens(filled, ids.shape[1], "right")
        starts = np.flatnonzero(np.asarray(columns["position_ids"])[real] == 0)
        edges = np.append(starts, filled.sum())
        segments = Segments.whole(ids[real], np.diff(edges))
        if "labels" in columns:
            labels = np.asarray(columns["labels"])[real]
            labels = np.where(labels == self.style.ignore_index, NO_TARGET, labels)
            segments = replace(segments, labels=labels)
            if self.style.alignment == "shifted":
                segments = replace(segments, labels=np.roll(labels, 1), following=labels[edges[1:] - 1])
        origins = np.outer(np.arange(len(starts)), [0, 1, 0])
        rows = Rows.of(segments, origins, np.searchsorted(starts, edges_of(filled)))
        batch = Placer(self.style, torch.device(find_device())).place_alone(rows)
        batch._arguments["use_cache"] = False  # Ray would turn a mapping of tensors alone into a plain dict.
        batch.epoch = int(columns["epoch"][0])
        return batch
