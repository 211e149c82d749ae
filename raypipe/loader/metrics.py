"""What a loader counts as it goes, and the two ways in which it tells that."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from raypipe.deal.dealer import Position
from raypipe.deal.windows import WindowRows
from raypipe.plan.base import Plan
from raypipe.plan.tasks import Cursor, Window
from raypipe.stages import TO_BLOCK
from raypipe.stages.context import Seconds

_WINDOWS_KEPT = 32
_LEFT_OUT = (
    "blocked_records",
    "held_out_records",
    "held_out_copy_records",
    "unsampled_records",
    "filtered_records",
    "bad_records",
    "doubtful_records",
    "empty_records",
    "overlong_records",
    "overlong_tokens",
    "truncated_tokens",
    "no_target_records",
    "no_target_tokens",
    "equal_pair_records",
    "equal_pair_tokens",
    "tail_tokens",
    "last_step_rows",
    "last_step_tokens",
)


@dataclass
class Counters:
    batches: int = 0
    tokens: int = 0
    padding: int = 0
    steps: int = 0
    all_tokens: int = 0
    """The tokens of those steps, over all ranks."""
    waited: float = 0.0
    since: float | None = None
    """When the first batch was asked for."""
    left_out: Counter[str] = field(default_factory=Counter)
    stage_seconds: Seconds = field(default_factory=lambda: defaultdict(float))
    latest: defaultdict[int, deque[tuple[Window, int]]] = field(
        default_factory=lambda: defaultdict(partial(deque, maxlen=_WINDOWS_KEPT))
    )
    """For each stream, its latest windows with their rows. They tell how far into its pass a cursor is."""

    def note_window(self, stream: int, rows: WindowRows) -> None:
        self.latest[stream].append((rows.window.without_tasks(), rows.num_rows))
        for stage, seconds in (item for block in rows.blocks for item in block.report.seconds.items()):
            self.stage_seconds[stage] += seconds

    def stats(self) -> dict[str, Any]:
        stats: dict[str, Any] = {"batches": self.batches, "tokens": self.tokens, "padding": self.padding}
        return stats | {
            "left_out": {reason: self.left_out[reason] for reason in _LEFT_OUT},
            "wait_seconds": self.waited,
        }

    def metrics(self) -> dict[str, float]:
        seconds = float("inf") if self.since is None else time.perf_counter() - self.since
        return {
            "steps_per_second": self.steps / seconds,
            "tokens_per_second": self.all_tokens / seconds,
            "wait_seconds": self.waited,
            "wait_fraction": self.waited / seconds,
            "fill": self.tokens / max(self.tokens + self.padding, 1),
            **{f"stage_seconds/{stage.__name__}": self.stage_seconds[stage.__name__] for stage in TO_BLOCK},
            **{f"left_out/{reason}": self.left_out[reason] for reason in _LEFT_OUT},
        }


def source_metrics(
    names: Sequence[str], plans: Sequence[Plan], position: Position, tally: Counters, is_mixture: bool
) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for number, name in enumerate(names):
        if is_mixture:
            cursor, tokens = position.cursors[number], position.accounts[number].tokens
            passes = cursor.epoch + _progress(plans[number], cursor, tuple(tally.latest[number]))
            metrics[f"sources/{name}/tokens"] = tokens
        else:
            passes = (position.epoch + position.progress) / plans[0].order.splits
            if len(names) > 1:
                metrics[f"sources/{name}/tokens"] = position.source_tokens[number] if position.source_tokens else 0
            elif position.tokens is not None:
                metrics[f"sources/{name}/tokens"] = position.tokens
        metrics[f"sources/{name}/passes"] = passes
    return metrics


def _progress(plan: Plan, cursor: Cursor, latest: Iterable[tuple[Window, int]]) -> float:
    """Measure up to the cursor's row if its window was seen, and else up to that window."""
    for window, rows in latest:
        if (window.epoch, window.index, window.repacking) == (*cursor[:2], cursor.repacking):
            return (window.size_before + window.size * cursor.row / max(rows, 1)) / max(window.epoch_size, 1)
    done = cursor.repacking.done if cursor.repacking else 0
    extent = plan.locate(cursor)
    # Another thread may be loading a state, and the plan is then not yet the cursor's.
    return (done + extent.before) / max(extent.epoch_size, 1) if extent else 0.0
