"""A cursor over the rows of one plan."""

from collections import Counter, deque
from collections.abc import Iterator

from raypipe.deal.windows import RowRange, WindowSummary
from raypipe.errors import StateError
from raypipe.plan.orders import Plan
from raypipe.plan.tasks import Cursor


class Stream:
    def __init__(self, plan: Plan, summaries: Iterator[WindowSummary], cursor: Cursor) -> None:
        """`summaries` starts at the cursor's window, and is drawn on only when rows are needed."""
        self.plan = plan
        self.loaded: deque[WindowSummary] = deque()
        self.left_out: Counter[str] = Counter()
        """What the windows entered so far left out. Whoever takes rows empties it."""
        self.progress = 0.0
        self._summaries = summaries
        self._epoch, self._window, self._row, self._bookmark = cursor
        self._rows_ahead = -self._row
        self._has_last = False

    @property
    def cursor(self) -> Cursor:
        return Cursor(self._epoch, self._window, self._row, self._bookmark)

    @property
    def rows_in_window(self) -> int:
        """How many are left in the cursor's window, once rows have been taken from it."""
        return self.loaded[0].num_rows - self._row if self.loaded and self._row else 0

    def available(self, wanted: int) -> int:
        """How many of the wanted rows the epoch still has."""
        while self._rows_ahead < wanted and not self._has_last:
            self._load()
        return min(self._rows_ahead, wanted)

    def load_ahead(self, most: int) -> Iterator[WindowSummary]:
        """Further windows of the epoch, each loaded when it is asked for, until so many are held."""
        while len(self.loaded) < most and not self._has_last:
            yield self._load()

    def take(self, wanted: int) -> list[RowRange]:
        """The next rows, or as many as the epoch still has."""
        taken, left = [], self.available(wanted)
        self._rows_ahead -= left
        while self.loaded and (left or not self.loaded[0].num_rows):
            summary, start = self.loaded[0], self._row
            self._row = min(summary.num_rows, start + left)
            left -= self._row - start
            if not start:
                self.left_out += summary.left_out
            if summary.num_rows:
                taken.append(RowRange(summary, start, self._row))
                self.progress = summary.progress_at(self._row)
            if self._row == summary.num_rows:
                self.loaded.popleft()
                self._window, self._row, self._bookmark = self._window + 1, 0, summary.window.next_bookmark
        return taken

    def next_row_tokens(self) -> int:
        """The length of the next row, which must be available."""
        summary = next(summary for summary in self.loaded if summary.num_rows)
        return int(summary.row_tokens[self._row])

    def end_epoch(self) -> None:
        """Move on, once all of the epoch's rows are taken."""
        self.take(1)
        if (tails := self.plan.at(self._epoch).tail_tokens) and (self._epoch + 1) % self.plan.order.splits == 0:
            self.left_out["tail_tokens"] += tails
        self._epoch, self._window, self._has_last, self.progress = self._epoch + 1, 0, False, 0.0

    def _load(self) -> WindowSummary:
        summary = next(self._summaries)
        place = summary.window.epoch, summary.window.index
        if place != (self._epoch, self._window + len(self.loaded)) or (
            self._rows_ahead + summary.num_rows <= 0 > self._rows_ahead
        ):
            raise StateError(
                f"The state points at row {self._row} of window {self._window} of epoch {self._epoch}, which this data "
                "does not have. Has the data changed?"
            )
        self.loaded.append(summary)
        self._rows_ahead += summary.num_rows
        self._has_last = summary.window.is_last
        return summary
