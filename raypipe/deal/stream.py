"""A cursor over the rows of one plan."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from fractions import Fraction

from raypipe.deal.windows import RowRange, WindowSummary
from raypipe.errors import StateError
from raypipe.plan.base import Plan
from raypipe.plan.tasks import Cursor, Repacking
from raypipe.util.arrays import Array

Follow = Callable[[Cursor], Iterator[WindowSummary]]
"""A function that gives the windows from a cursor's on, in place of those of its last call. It works only on demand."""


class Stream:
    def __init__(self, plan: Plan, follow: Follow, cursor: Cursor) -> None:
        self.plan, self._follow = plan, follow
        self.loaded: deque[WindowSummary] = deque()
        self.left_out: Counter[str] = Counter()
        """What the windows entered so far left out. Whoever takes rows empties it."""
        self.progress = 0.0
        self.open_tokens = 0
        """The tokens of the window from which a row was last taken."""
        self._epoch, self._window, self._row, self._bookmark, self._repacking = cursor
        self._has_last, self._rows_ahead = False, 0
        self.unload()

    @property
    def cursor(self) -> Cursor:
        return Cursor(self._epoch, self._window, self._row, self._bookmark, self._repacking)

    @property
    def rows_in_window(self) -> int:
        """How many rows are left in the cursor's window, once rows have been taken from it."""
        return self.loaded[0].num_rows - self._row if self.loaded and self._row else 0

    def available(self, wanted: int) -> int:
        """How many of the wanted rows the epoch still has."""
        while self._rows_ahead < wanted and not self._has_last:
            self._load()
        return min(self._rows_ahead, wanted)

    def available_before(self, passes: Fraction, wanted: int) -> int:
        """Do as `available` does, for the rows that start before so many passes are done."""
        if self._epoch >= passes or not self.available(wanted):
            return 0
        return min(max(sum(self._rows_before(passes, summary) for summary in self.loaded) - self._row, 0), wanted)

    def load_ahead(self, most: int) -> Iterator[WindowSummary]:
        """Load further windows of the epoch, each when it is asked for, until so many are held."""
        while len(self.loaded) < most and not self._has_last:
            yield self._load()

    def peek(self, passes: Fraction | None) -> Array:
        """Give the lengths of the next rows of one window, up to so many passes. A row must be available."""
        summary = next(summary for summary in self.loaded if summary.num_rows)
        return summary.row_tokens[self._row : passes and self._rows_before(passes, summary)]

    def take(self, wanted: int) -> list[RowRange]:
        """Take the next rows, or as many as the epoch still has."""
        taken, left = [], self.available(wanted)
        self._rows_ahead -= left
        takes_all = left < wanted
        while self.loaded and (left or takes_all):
            summary, start = self.loaded[0], self._row
            self._row = min(summary.num_rows, start + left)
            left -= self._row - start
            if not start:
                self.left_out.update(summary.left_out)
            if summary.num_rows:
                taken.append(RowRange(summary, start, self._row))
                self.progress, self.open_tokens = summary.progress_at(self._row), summary.num_tokens
            if self._row == summary.num_rows:
                _, _, self._row, self._bookmark, self._repacking = self.loaded.popleft().window.next_cursor
                self._window += 1
        return taken

    def rewind(self, cursor: Cursor) -> bool:
        """Go back to a cursor, if it lies in the window that is open. Tell whether it does."""
        if is_open := cursor == self.cursor._replace(row=cursor.row):
            self._rows_ahead, self._row = self._rows_ahead + self._row - cursor.row, cursor.row
        return is_open

    def end_epoch(self) -> None:
        """Move on, once all of the epoch's rows are taken."""
        self.take(1)
        if (tails := self.plan.at(self._epoch).tail_tokens) and (self._epoch + 1) % self.plan.order.splits == 0:
            self.left_out["tail_tokens"] += tails
        self._epoch, self._window, self._has_last, self.progress = self._epoch + 1, 0, False, 0.0

    def use_length(self, seq_len: int, first_len: int) -> None:
        """From here on, rows have this length. What is left of the open window is packed again."""
        before, used, done = self._repacking or Repacking(first_len)
        if seq_len != before:
            if self._row:
                self.available(1)
                summary = self.loaded[0]
                used = (*used, (before, *summary.count_by_task(self._row)))
                done += summary.window.size * self._row // summary.num_rows
            self._row, self._repacking = 0, Repacking(seq_len, used, done)
            self.unload()

    def unload(self) -> None:
        """Let go of its windows, which are loaded again if they are needed."""
        self._has_last = self._has_last and not self.loaded  # Then the cursor is past the epoch's last window.
        self._summaries = self._follow(
            self.cursor._replace(epoch=self._epoch + 1, window=0) if self._has_last else self.cursor
        )
        self._rows_ahead = -self._row
        self.loaded.clear()

    def _rows_before(self, passes: Fraction, summary: WindowSummary) -> int:
        window, rest = summary.window, passes - self._epoch
        size = rest * window.epoch_size - window.size_before
        if rest >= 1 or size > window.size:
            return summary.num_rows
        return math.ceil(size * summary.num_rows / window.size) if size > 0 else 0

    def _load(self) -> WindowSummary:
        summary = next(self._summaries, None)
        if summary is None or self._rows_ahead + summary.num_rows <= 0 > self._rows_ahead:
            raise StateError(
                f"The state points at row {self._row} of window {self._window} of epoch {self._epoch}, which this data "
                "does not have. Have a file's contents, or the code of a transform, changed since?"
            )
        self.loaded.append(summary)
        self._rows_ahead += summary.num_rows
        self._has_last = summary.window.is_last
        return summary
