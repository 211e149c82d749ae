"""The order of counted files whose pieces are too large to be mixed well within one window.

The permuted pieces are opened in cohorts. A cohort lasts for several windows, and each of those takes a slice of every
piece in it. So a window mixes as many pieces as fit in memory, and each piece is still decoded only once.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial

import numpy as np

from raypipe.config import OrderConfig
from raypipe.plan.base import Route
from raypipe.plan.counted import PiecePlan
from raypipe.plan.lanes import HeldPiece, Holding
from raypipe.plan.permutation import scramble, slice_start
from raypipe.plan.pieces import Pieces
from raypipe.plan.shuffle import Shuffle, count_windows, slice_bytes
from raypipe.plan.tasks import Cursor, Repacking, Window
from raypipe.sources.shard import Shard
from raypipe.util import order_constants
from raypipe.util.arrays import Array, offsets_of, run_of
from raypipe.util.digest import derive_key


class Cohort:
    """Pieces that are open together. Each starts at a slice of its own and wraps round, as it may be sorted."""

    def __init__(self, pieces: Pieces, windows: int, each_bytes: int, key: int) -> None:
        self.pieces, self.windows = pieces, windows
        self._slices = np.minimum(np.minimum(-(-pieces.sizes // each_bytes), pieces.counts), windows)
        self._turns = (scramble(np.arange(len(pieces)), key) % np.uint64(windows)).astype(np.int64)

    def samples_before(self, window: int) -> int:
        return int((self._bounds(self._turns + window) - self._bounds(self._turns)).sum())

    def slices(self, window: int) -> Pieces:
        """Gives a slice of each piece. A small piece has fewer slices than there are windows, so some are empty."""
        turns, pieces = (self._turns + window) % self.windows, self.pieces
        counts = self._bounds(turns + 1) - (firsts := self._bounds(turns))
        return Pieces(pieces.shards, pieces.starts + firsts, counts, -(-pieces.sizes * counts // pieces.counts))

    def _bounds(self, turns: Array) -> Array:
        return self.pieces.counts * (turns * self._slices // self.windows) // self._slices


class CohortPlan(PiecePlan):
    """Its windows are found without reading, as in any counted plan. Holding a piece only saves decoding it again."""

    keeps_pieces_open = True

    def __init__(
        self, shards: Sequence[Shard], chosen: Sequence[int], order: OrderConfig, shuffle: Shuffle, salt: str = ""
    ) -> None:
        super().__init__(shards, chosen, order, shuffle, salt)
        self._shards = shards
        sizes, kinds = np.unique(np.diff(self._piece_offsets), return_inverse=True)
        windows = [count_windows(self._bytes_of(pieces), order.window_bytes) for pieces in sizes.tolist()]
        self._window_offsets = offsets_of(np.array(windows)[kinds])

    @property
    def open_shards(self) -> list[Shard]:
        return [self._shards[number] for number in self._pieces_of(0, 0).shards.tolist()]

    @property
    def open_bytes(self) -> int:
        return min(self._bytes_of(self.shuffle.pieces), self.shuffle.memory)

    def sample(self, epoch: int, most: int, repacking: Repacking | None = None) -> Route:
        """Visit the epoch's first windows, as any other would open a cohort of its own."""

        def at(cursor: Cursor, ahead: int) -> Window | None:
            return self.window_at(cursor) if cursor.epoch == epoch and cursor.window < most else None

        return Route(self, Cursor(epoch, repacking=repacking), at)

    def _bytes_of(self, pieces: int) -> int:
        return self.table.num_bytes * pieces // len(self.table)

    def _divide_pass(self) -> Array:
        """A pass opens with a small cohort, so that its first window need not wait for a full one.

        Pieces that are held a part at a time are quick to open, and a few of them would last for too long.
        """
        total, most = len(self.table), min(self.shuffle.pieces, len(self.table))
        opening = order_constants.OPENING_WINDOWS * self.order.window_bytes * total // self.table.num_bytes
        opening = max(opening, order_constants.MIN_WINDOW_PIECES)
        if 2 * opening > most or self._bytes_of(most) > 2 * self.shuffle.memory:
            opening = 0
        cohorts = -(-(total - opening) // most)
        if 64 * (total - opening) >= 63 * most * cohorts:
            starts = slice_start(total - opening, cohorts, np.arange(cohorts))
        else:  # Cohorts of equal sizes would all be smaller than they may be.
            starts = np.arange(0, total - opening - min(order_constants.MIN_WINDOW_PIECES, most) + 1, most)
        return np.unique([0, *(opening + starts), total])

    @cached_property
    def _cohort(self) -> Callable[[int, int], Cohort]:
        """It takes the number of a pass, and that of a cohort in it."""
        each_bytes = slice_bytes(self.order.window_bytes)
        return lru_cache(4)(partial(_make_cohort, self._pieces_of, self._window_offsets, each_bytes, self._seed))

    def _place(self, pass_number: int, window: int) -> tuple[int, Cohort, int]:
        """Gives the number of a window's cohort, that cohort, and the window's number in it."""
        number = int(run_of(self._window_offsets, window))
        return number, self._cohort(pass_number, number), window - int(self._window_offsets[number])

    def _window_holding(self, pass_number: int, sample: int) -> int:
        number = super()._window_holding(pass_number, sample)
        cohort, before = self._cohort(pass_number, number), super()._span(pass_number, number)[0]
        within = bisect_right(range(cohort.windows), sample - before, key=cohort.samples_before) - 1
        return int(self._window_offsets[number]) + within

    def _span(self, pass_number: int, window: int) -> tuple[int, int]:
        number, cohort, within = self._place(pass_number, window)
        before = super()._span(pass_number, number)[0]
        return before + cohort.samples_before(within), before + cohort.samples_before(within + 1)

    def _window_pieces(self, pass_number: int, window: int) -> Pieces:
        _, cohort, within = self._place(pass_number, window)
        slices = cohort.slices(within)
        return slices[np.flatnonzero(slices.counts)]

    def _holding(self, pass_number: int, window: int) -> Holding:
        number, cohort, within = self._place(pass_number, window)
        pieces, slices = cohort.pieces, cohort.slices(within)
        rooms = (pieces.sizes * (self.shuffle.memory / pieces.sizes.sum())).astype(np.int64)
        columns = pieces.shards, pieces.starts, pieces.counts, pieces.sizes, rooms
        lanes = list(map(HeldPiece._make, np.stack(columns, axis=1).tolist()))
        runs = list(map(range, slices.starts.tolist(), (slices.starts + slices.counts).tolist()))
        return Holding(f"{self._id} {pass_number} {number}", lanes, runs)


def _make_cohort(
    pieces_of: Callable[[int, int], Pieces],
    offsets: Array,
    each_bytes: int,
    seed: object,
    pass_number: int,
    number: int,
) -> Cohort:
    windows = int(offsets[number + 1] - offsets[number])
    return Cohort(pieces_of(pass_number, number), windows, each_bytes, derive_key(seed, "turns", pass_number, number))
