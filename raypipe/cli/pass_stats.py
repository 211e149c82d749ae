"""Packing some or all windows of a pass, to learn what it holds."""

import pickle
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from raypipe.cli.dry_run import DryRun
from raypipe.deal.windows import WindowRows
from raypipe.loader.seeking import SAMPLED_WINDOWS
from raypipe.pack.block import Block
from raypipe.plan.base import Plan
from raypipe.plan.counted import CountedPlan
from raypipe.plan.permutation import slice_start
from raypipe.plan.tasks import Repacking
from raypipe.util.arrays import Array
from raypipe.util.progress import progress_bar


@dataclass
class EpochStats:
    """What the windows that were packed of one epoch hold."""

    size: int = 0
    """Their size, in the plan's unit."""
    rows: int = 0
    is_whole: bool = False
    windows: int = 0
    last_rows: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    """The tokens in each of its last rows, enough for a step."""


class PassStats:
    """The first pass of one stream. Unless `exact`, it rests on a few windows of the first epoch."""

    def __init__(self, dry_run: DryRun, plan: Plan, exact: bool, seq_len: int) -> None:
        metadata, splits = dry_run.metadata, plan.order.splits
        repacking = None if seq_len == dry_run.config.packing.first_len else Repacking(seq_len)
        self._is_chunked = plan.is_chunked and not repacking
        self._sizes = np.diff(slice_start(plan.size, splits, np.arange(splits + 1))).tolist()
        self._seen = [EpochStats() for _ in self._sizes]
        self._source_tokens, self._left_out = np.zeros(len(metadata.sources)), Counter[str]()
        lines = segments = 0
        self.window_bytes = self.block_bytes = 0
        """The largest window as it is read, and as packed rows."""
        self.overhead_bytes = 0
        """The most that a window's slices take beyond their records' own bytes. With short records, that is most."""
        overhead = max((shard.reader_class.record_overhead for shard in plan.open_shards), default=0)
        self.open_bytes = plan.open_bytes

        route = plan.epochs(0, splits, repacking) if exact else plan.sample(0, SAMPLED_WINDOWS, repacking)
        size, owners = dry_run.config.batch.global_size, np.array(metadata.source_numbers)
        step_rows = max(size.values()) if isinstance(size, dict) else size
        prefetcher = dry_run.engine.prefetch(metadata, route)
        with closing(prefetcher), progress_bar(f"Packing {plan.unit}", plan.size, shown=exact) as report:
            for window, blocks in prefetcher:
                seen, packed = self._seen[window.epoch], WindowRows(window, blocks)
                seen.size, seen.rows = seen.size + window.size, seen.rows + packed.num_rows
                seen.windows += 1
                seen.is_whole = seen.windows == window.epoch_windows
                seen.last_rows = np.append(seen.last_rows, packed.row_tokens)[-step_rows:]
                self._left_out += packed.left_out
                dry_run.log.tell_faults(packed.faults)
                for block in cast(list[Block], blocks):  # The local engine gives them whole.
                    np.add.at(self._source_tokens, owners[block.segment_columns["shard"]], block.lengths)
                    is_parted = metadata.lines_a_row > 1
                    lines += len(metadata.objective.as_lines(block, np.zeros(1, int))[0] if is_parted else block)
                self.window_bytes = max(self.window_bytes, window.read_bytes)
                segments += (records := int(packed.row_counts[2].sum()))
                records += sum(count for reason, count in packed.left_out.items() if reason.endswith("_records"))
                self.overhead_bytes = max(self.overhead_bytes, records * overhead)
                self.block_bytes = max(self.block_bytes, len(pickle.dumps(blocks)))
                report(sum(self._sizes[: window.epoch]) + seen.size)

        scale = plan.size / sum(seen.size for seen in self._seen) if plan.size else 1
        self.estimated = not all(seen.is_whole for seen in self._seen) and not self._is_chunked
        self.source_tokens: Array = self._source_tokens * scale
        """For each source, its tokens in the rows of a pass."""
        if isinstance(plan, CountedPlan) and plan.is_chunked:
            in_plan = np.diff(plan.table.shard_offsets) > 0
            stated = [(shard.num_tokens or 0) - shard.tail_tokens for shard in metadata.shards]
            self.source_tokens = np.bincount(owners, stated * in_plan, len(metadata.sources))
        self.tokens = float(self.source_tokens.sum())
        self.rows = sum(self.epoch_rows(epoch) for epoch in range(splits))
        self.lines = self.rows * (lines / max(sum(seen.rows for seen in self._seen), 1))
        """The lines that those rows take in batches, where a padded example may have several."""
        self.segments_a_row = segments / max(sum(seen.rows for seen in self._seen), 1)
        self.left_out = {reason: count * scale for reason, count in self._left_out.items()}

    def epoch_rows(self, epoch: int) -> int:
        if self.saw_all(epoch):
            return self._seen[epoch].rows
        seen = self._seen[0]
        return (seen.rows * self._sizes[epoch] + seen.size // 2) // seen.size

    def knows_rows(self, epoch: int) -> bool:
        return self._is_chunked or self.saw_all(epoch)

    def saw_all(self, epoch: int) -> bool:
        return self._seen[epoch].is_whole

    def last_tokens(self, epoch: int, rows: int) -> float:
        """The tokens in an epoch's last rows."""
        if self.saw_all(epoch):
            return int(self._seen[epoch].last_rows[::-1][:rows].sum())
        return rows * self.tokens / max(self.rows, 1)
