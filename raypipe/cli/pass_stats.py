"""Packing some or all windows of a pass, to learn what it holds."""

import pickle
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from raypipe.cli.dry_run import DryRun
from raypipe.deal.windows import WindowRows
from raypipe.loader.seeking import SAMPLED_WINDOWS
from raypipe.plan.orders import Plan
from raypipe.plan.permutation import slice_start
from raypipe.util.arrays import Array
from raypipe.util.progress import progress_bar


@dataclass
class EpochStats:
    """What the windows that were packed of one epoch hold."""

    samples: int = 0
    rows: int = 0
    last_rows: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    """The tokens in each of its last rows, enough for a step."""


class PassStats:
    """The first pass of one stream. Unless `exact`, it rests on a few windows of the first epoch."""

    def __init__(self, dry_run: DryRun, plan: Plan, exact: bool) -> None:
        metadata, splits = dry_run.metadata, plan.order.splits
        self._plan = plan
        self._samples = np.diff(slice_start(plan.table.num_samples, splits, np.arange(splits + 1))).tolist()
        self._seen = [EpochStats() for _ in self._samples]
        self._source_tokens, self._left_out = np.zeros(len(metadata.sources)), Counter[str]()
        self.window_bytes = self.block_bytes = 0
        """The largest window as it is read, and as packed rows."""

        windows = (window for epoch in range(splits) for window in plan.windows(epoch))
        size, owners = dry_run.config.batch.global_size, np.array(metadata.source_numbers)
        step_rows = max(size.values()) if isinstance(size, dict) else size
        prefetcher = dry_run.engine.prefetch(metadata, windows if exact else plan.some_windows(0, SAMPLED_WINDOWS))
        with closing(prefetcher), progress_bar("Packing samples", plan.table.num_samples, shown=exact) as report:
            for window, blocks in prefetcher:
                seen, packed = self._seen[window.epoch], WindowRows(window, blocks)
                seen.samples, seen.rows = seen.samples + window.num_samples, seen.rows + packed.num_rows
                seen.last_rows = np.append(seen.last_rows, packed.row_tokens)[-step_rows:]
                self._left_out += packed.left_out
                dry_run.log.tell(packed.notices)
                for block in blocks:
                    np.add.at(self._source_tokens, owners[block.segment_columns["shard"]], block.lengths)
                self.window_bytes = max(self.window_bytes, sum(int(task.pieces.sizes.sum()) for task in window.tasks))
                self.block_bytes = max(self.block_bytes, len(pickle.dumps(blocks)))
                report(sum(self._samples[: window.epoch]) + seen.samples)

        scale = plan.table.num_samples / sum(seen.samples for seen in self._seen)
        self.estimated = scale > 1 and not plan.is_chunked
        self.source_tokens: Array = self._source_tokens * scale
        """For each source, its tokens in the rows of a pass."""
        if plan.is_chunked:
            in_plan = np.diff(plan.table.shard_offsets) > 0
            stated = [(shard.num_tokens or 0) - shard.tail_tokens for shard in metadata.shards]
            self.source_tokens = np.bincount(owners, stated * in_plan, len(metadata.sources))
        self.tokens = float(self.source_tokens.sum())
        self.rows = sum(self.epoch_rows(epoch) for epoch in range(splits))
        self.left_out = {reason: count * scale for reason, count in self._left_out.items()}

    def epoch_rows(self, epoch: int) -> int:
        seen = self._seen[epoch] if self._seen[epoch].samples else self._seen[0]
        return (seen.rows * self._samples[epoch] + seen.samples // 2) // seen.samples

    def knows_rows(self, epoch: int) -> bool:
        return self._plan.is_chunked or self.saw_all(epoch)

    def saw_all(self, epoch: int) -> bool:
        return self._seen[epoch].samples == self._samples[epoch]

    def last_tokens(self, epoch: int, rows: int) -> float:
        """The tokens in an epoch's last rows."""
        if self.saw_all(epoch):
            return int(self._seen[epoch].last_rows[::-1][:rows].sum())
        return rows * self.tokens / max(self.rows, 1)
