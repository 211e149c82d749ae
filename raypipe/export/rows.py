"""Rows as an ordinary Ray dataset, and batches from those rows again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
from ray.data import Dataset

from raypipe.batch.layout import lay_out, real_tokens
from raypipe.batch.spec import BatchSpec
from raypipe.config.settings import WIDEST_ROW
from raypipe.engine.ray_data.dataset import blocks_of_epochs
from raypipe.engine.ray_data.shared_metadata import SharedMetadata
from raypipe.engine.ray_data.start import init_ray
from raypipe.errors import ConfigError
from raypipe.loader.context import find_device
from raypipe.loader.notices import NoticeLog
from raypipe.pack.block import Block
from raypipe.plan.base import Plan
from raypipe.stages.metadata import Metadata
from raypipe.util.arrays import Array, gather, offsets_of
from raypipe.util.documents import NO_TARGET, Documents

if TYPE_CHECKING:
    from raypipe.batch.batch import Batch

_SLICE_TOKENS = 2**20
_log = NoticeLog()
"""A dataset has no loader, so each worker tells what it noticed."""


def rows_dataset(metadata: Metadata, plan: Plan, epochs: list[int], spec: BatchSpec) -> Dataset:
    if metadata.config.packing.first_len > WIDEST_ROW:
        raise ConfigError(f"packing.seq_len is over {WIDEST_ROW:,}, the most that a dataset's rows are padded to.")
    init_ray()
    spec = replace(spec, layout="packed", width=metadata.config.packing.first_len, padding_side="right")
    # Trainers start later and may take every CPU, so these tasks ask for none.
    parallelism = max(int(ray.cluster_resources().get("CPU", 1)), 1)
    dataset = blocks_of_epochs(SharedMetadata.of(metadata), plan, epochs, parallelism, partial(_to_columns, spec=spec))
    if dataset is None:
        raise ConfigError(f"epochs is {epochs}, which holds no samples. Name at least one epoch.")
    return dataset


def _to_columns(block: Block, epoch: int, spec: BatchSpec) -> Iterator[Mapping[str, Array]]:
    """Give a few rows at a time, because short rows at full width are many times their block's size."""
    _log.tell_faults(block.report.faults)
    starts = range(0, len(block), max(_SLICE_TOKENS // (spec.width or 1), 1))
    edges = [*starts, len(block)]
    for (first, stop), arrays in zip(pairwise(edges), lay_out(block, edges, spec)):
        ids, labels, position_ids, *_, line_tokens = arrays
        columns = {"input_ids": ids} | ({} if spec.alignment == "none" else {"labels": labels})
        columns |= {"position_ids": position_ids, "length": np.array(line_tokens)}
        if "token_type_ids" in block.token_columns:
            segments = slice(block.row_offsets[first], block.row_offsets[stop])
            types = gather(block.token_columns["token_type_ids"], block.starts[segments], block.lengths[segments])
            columns["token_type_ids"] = np.zeros_like(ids)
            columns["token_type_ids"][real_tokens(columns["length"], ids.shape[1], "right")] = types
        yield columns | {"epoch": np.full(len(ids), epoch)}


@dataclass(frozen=True)
class RowCollator:
    spec: BatchSpec

    def __call__(self, columns: Mapping[str, Any]) -> "Batch":
        from raypipe.batch.collate import collate_rows

        ids, filled = np.asarray(columns["input_ids"]), np.asarray(columns["length"])
        real = real_tokens(filled, ids.shape[1], "right")
        starts = np.flatnonzero(np.asarray(columns["position_ids"])[real] == 0)
        offsets = np.append(starts, filled.sum())
        documents = Documents.of(ids[real], np.diff(offsets))
        if "labels" in columns:
            labels = np.asarray(columns["labels"])[real]
            labels = np.where(labels == self.spec.ignore_index, NO_TARGET, labels)
            if self.spec.alignment == "shifted":
                documents = documents.with_segment_columns(next_label=labels[offsets[1:] - 1])
                labels = np.roll(labels, 1)
            elif self.spec.alignment == "next_token":
                documents = documents.with_segment_columns(trains_first=labels[starts] != NO_TARGET)
            documents = documents.with_token_columns(labels=labels)
        if "token_type_ids" in columns:
            documents = documents.with_token_columns(token_type_ids=np.asarray(columns["token_type_ids"])[real])
        batch = collate_rows(documents, np.searchsorted(starts, offsets_of(filled)), self.spec, find_device())
        batch["use_cache"] = False  # Ray would turn a mapping of tensors alone into a plain dict.
        batch.epoch = int(columns["epoch"][0])
        return batch
