"""The plans of files whose samples are counted, in the built-in order or in a user's."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import pairwise, starmap

import numpy as np

from raypipe.config import OrderConfig
from raypipe.errors import ConfigError, StateError
from raypipe.plan.base import Extent, Plan, Route
from raypipe.plan.lanes import Holding, Readers
from raypipe.plan.permutation import Permutation, epoch_slice, slice_start
from raypipe.plan.pieces import Pieces, PieceTable
from raypipe.plan.shuffle import Shuffle, count_windows, slice_bytes
from raypipe.plan.tasks import (
    Cursor,
    Repacking,
    SampleRange,
    SampleSelection,
    Task,
    Window,
    divide,
    seed_pass,
)
from raypipe.sources.shard import Shard
from raypipe.util import order_constants
from raypipe.util.arrays import Array, offsets_of, ranges, run_of
from raypipe.util.digest import derive_key, digest, digest_bytes

_PIECES_AT_ONCE = 2**15
_LOOKED_UP_AT_ONCE = 2**12
"""About how many pieces are looked up at once, for several neighbouring windows. Each lookup has a high fixed cost."""


class CountedPlan(Plan):
    """A plan that knows every file's samples, and so finds any window without reading."""

    def __init__(self, shards: Sequence[Shard], chosen: Sequence[int], order: OrderConfig, fine_bytes: int = 0) -> None:
        self.order = order
        self._chosen_id = str(chosen) if isinstance(chosen, range) else digest(chosen)
        self.table = PieceTable(shards, chosen, order.window_bytes, fine_bytes)
        self.size = self.table.num_samples
        self._chunked = np.array([shard.kind == "chunks" for shard in shards])
        filled = [shards[number] for number in chosen if shards[number].num_samples]
        self.is_chunked = all(shard.kind == "chunks" for shard in filled)
        self.tail_tokens = sum(shards[number].tail_tokens for number in chosen)

    def window_at(self, cursor: Cursor, ahead: int = 0) -> Window | None:
        window = self._window(cursor.epoch, cursor.window + ahead)
        return window and window.repacked(cursor.repacking)

    def read(self, cursor: Cursor, readers: Readers) -> Iterator[Window]:
        """Yields only the cursor's window, since a counted plan can find each later window from its own cursor."""
        return filter(None, [self.window_at(cursor)])

    def sample(self, epoch: int, most: int, repacking: Repacking | None = None) -> Route:
        return self.spread(epoch, most, repacking)

    def pieces_holding(self, shards: Array, records: Array) -> Array:
        return self.table.holding_samples(self.table.shard_offsets[shards] + records)

    def spread(self, epoch: int, most: int, repacking: Repacking | None = None) -> Route:
        """Gives a route through `most` windows spread evenly over the epoch, or through all if there are no more."""
        total = next(self.windows(epoch)).epoch_windows or 0
        indices = sorted({(2 * number + 1) * total // (2 * most) for number in range(most)})

        def at(cursor: Cursor, ahead: int) -> Window | None:
            later = [index for index in indices if index >= cursor.window and cursor.epoch == epoch]
            return self.window_at(cursor._replace(window=later[0])) if later else None

        return Route(self, Cursor(epoch, repacking=repacking), at)

    def check(self, cursor: Cursor) -> None:
        if cursor.bookmark:
            raise StateError("The state is damaged: it has a bookmark, but its source is not streamed.")

    def locate(self, cursor: Cursor) -> Extent | None:
        window = self._window(cursor.epoch, cursor.window)
        return Extent(window.size_before, window.size, window.epoch_size) if window else None

    @abstractmethod
    def _window(self, epoch: int, index: int) -> Window | None: ...


class PiecePlan(CountedPlan):
    """The built-in order of counted files.

    It shuffles the pieces of all files, and then the samples within each window. With the sampler `sequential`, both
    stay in stored order.
    """

    def __init__(
        self, shards: Sequence[Shard], chosen: Sequence[int], order: OrderConfig, shuffle: Shuffle, salt: str = ""
    ) -> None:
        """`salt` keeps the sources of a mixture from being shuffled alike."""
        super().__init__(shards, chosen, order, slice_bytes(order.window_bytes) if shuffle.pieces else 0)
        table, self.shuffle = self.table, shuffle
        if order.splits > table.num_samples:
            raise ConfigError(
                f"order.splits is {order.splits}, but there are only {table.num_samples} samples. Use fewer splits."
            )
        self._seed = (order.seed, salt)
        self._id = digest(order.sampler, self._seed, order.window_bytes, self._chosen_id, shuffle)
        self._shuffled = order.sampler == "shuffle"
        self._piece_offsets = self._divide_pass()
        self.mixed_pieces = int(np.diff(self._piece_offsets).max()) if self._shuffled else 1

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the plan's caches, which cannot be pickled. They are made again when they are needed."""
        return {name: value for name, value in vars(self).items() if not callable(value)}

    def sampler_name(self, epoch: int) -> str:
        return self.order.sampler

    def _divide_pass(self) -> Array:
        """Divides a pass into windows, and gives the offset at which each starts in the pass's order of pieces."""
        table, wanted = self.table, count_windows(self.table.num_bytes, self.order.window_bytes)
        if self._shuffled:
            # All windows get equally many pieces, so that a window is found without looking at the earlier ones.
            windows = max(min(wanted, len(table) // order_constants.MIN_WINDOW_PIECES), 1)
            return slice_start(len(table), windows, np.arange(windows + 1))
        windows = min(wanted, len(table) * order_constants.SEQUENTIAL_WINDOWS_A_PIECE)
        firsts = table.holding_bytes(slice_start(table.num_bytes, windows, np.arange(windows)))
        return np.append(np.unique(firsts), len(table))

    @cached_property
    def _pass(self) -> Callable[[int], tuple[Permutation | None, Array]]:
        """A function from a pass's number to the result of `_lay_out_pass`, which remembers its latest results."""
        return lru_cache(2)(partial(_lay_out_pass, self.table, self._piece_offsets, self._shuffled, self._seed))

    @cached_property
    def _pieces_of(self) -> Callable[[int, int], Pieces]:
        """A function from the numbers of a pass and of a window to that window's pieces."""
        size = max(_LOOKED_UP_AT_ONCE * (len(self._piece_offsets) - 1) // len(self.table), 1)
        lay_out, look_up = self._pass, lru_cache(2)(partial(_look_up, self.table, self._piece_offsets, size))
        return lambda pass_number, number: look_up(lay_out(pass_number)[0], number // size)[number % size]

    def _window_holding(self, pass_number: int, sample: int) -> int:
        return int(run_of(self._pass(pass_number)[1], sample))

    def _span(self, pass_number: int, window: int) -> tuple[int, int]:
        """Gives a window's start and end, as offsets among the samples of its pass."""
        base, end = self._pass(pass_number)[1][window : window + 2].tolist()
        return base, end

    def _window_pieces(self, pass_number: int, window: int) -> Pieces:
        return self._pieces_of(pass_number, window)

    def _holding(self, pass_number: int, window: int) -> Holding | None:
        return None

    def _window(self, epoch: int, index: int) -> Window | None:
        pass_number, start, stop = epoch_slice(self.table.num_samples, self.order.splits, epoch)
        opening, closing = (self._window_holding(pass_number, sample) for sample in (start, stop - 1))
        if (number := opening + index) > closing:
            return None
        base, end = self._span(pass_number, number)
        low, high = max(start, base), min(stop, end)
        return Window(
            id=f"{self._id} {pass_number} {low} {high}",
            epoch=epoch,
            index=index,
            epoch_windows=closing - opening + 1,
            size_before=low - start,
            size=high - low,
            epoch_size=stop - start,
            make_tasks=partial(self._tasks, pass_number, number, low - base, high - base),
            holding=self._holding(pass_number, number),
        )

    def _tasks(self, pass_number: int, window: int, start: int, stop: int) -> list[Task]:
        pieces = self._window_pieces(pass_number, window)
        offsets, key = offsets_of(pieces.counts), derive_key(self._seed, "samples", pass_number, window)
        samples = Permutation(int(offsets[-1]), key) if self._shuffled else None
        chunked = self._chunked[pieces.shards]
        shuffle_rows = self._shuffled and not chunked.all()  # Chunks alone are rows, and are shuffled already.
        return [
            Task(
                pieces[members],
                SampleRange(offsets[members], samples, start, stop),
                derive_key(self._seed, "rows", pass_number, window, number) if shuffle_rows else None,
                seed_pass(self.order, pass_number),
            )
            for number, members in enumerate(divide(pieces.sizes, chunked))
        ]


def _look_up(table: PieceTable, offsets: Array, size: int, shuffle: Permutation | None, group: int) -> list[Pieces]:
    """Gives the pieces of each window in a run of `size` windows, where `group` is the number of the run.

    A window's pieces are in stored order, so that a task reads each file forwards.
    """
    offsets = offsets[group * size : (group + 1) * size + 1]
    numbers = np.arange(offsets[0], offsets[-1])
    windows = list(starmap(slice, pairwise((offsets - offsets[0]).tolist())))
    if shuffle:
        numbers = shuffle.items_at(numbers)
        for window in windows:
            numbers[window].sort()
    return list(map(table[numbers].__getitem__, windows))


def _lay_out_pass(
    table: PieceTable, piece_offsets: Array, shuffled: bool, seed: tuple[int, str], pass_number: int
) -> tuple[Permutation | None, Array]:
    """Gives a pass's order of pieces, and the offset in samples at which each of its windows starts.

    Most pieces of a large corpus hold the same number of samples, so only the others are looked up.
    """
    shuffle = Permutation(len(table), derive_key(seed, "pieces", pass_number)) if shuffled else None
    long_runs = np.flatnonzero(np.diff(table.piece_offsets) > 1)
    counts, kinds = np.unique(table.samples_in_each(long_runs), return_inverse=True)
    usual = counts[np.bincount(kinds, table.repeats(long_runs)).argmax()] if len(counts) else 0
    samples = np.diff(piece_offsets) * usual
    starts = np.unique(run_of(table.piece_offsets, np.arange(0, len(table), _PIECES_AT_ONCE))).tolist()
    for start, stop in pairwise([*starts, len(table.piece_offsets) - 1]):
        runs = np.arange(start, stop)
        runs = runs[table.samples_in_each(runs) != usual]
        pieces = ranges(table.piece_offsets[runs], table.repeats(runs))
        windows = run_of(piece_offsets, shuffle.indices_of(pieces) if shuffle else pieces)
        np.add.at(samples, windows, np.repeat(table.samples_in_each(runs) - usual, table.repeats(runs)))
    return shuffle, offsets_of(samples)


class SamplerPlan(CountedPlan):
    """The order of a user's sampler. Each window holds the next run of its indices, wherever those samples lie."""

    def __init__(self, shards: Sequence[Shard], order: OrderConfig, chosen: Sequence[int] | None = None) -> None:
        super().__init__(shards, chosen or range(len(shards)), order)
        self._window_samples = max(order.window_bytes * self.table.num_samples // self.table.num_bytes, 1)
        self._seekable = np.array([shard.groups is None for shard in shards])
        self._indices = lru_cache(2)(self._ask_sampler)
        self._names = lru_cache(4)(lambda epoch: f"Sampler {digest_bytes(self._indices(epoch).tobytes())}")
        self._names(0)

    def sampler_name(self, epoch: int) -> str:
        return self._names(epoch)

    def _window(self, epoch: int, index: int) -> Window | None:
        indices, pass_seed = self._indices(epoch), seed_pass(self.order, epoch)
        starts = range(0, max(len(indices), 1), self._window_samples)
        if index >= len(starts):
            return None
        samples = indices[starts[index] : starts[index] + self._window_samples]
        return Window(
            id=digest(self.order.window_bytes, self._chosen_id, pass_seed, digest_bytes(samples.tobytes())),
            epoch=epoch,
            index=index,
            epoch_windows=len(starts),
            size_before=starts[index],
            size=len(samples),
            epoch_size=len(indices),
            make_tasks=partial(self._tasks, samples, pass_seed),
        )

    def _ask_sampler(self, epoch: int) -> Array:
        answer = self.order.sampler.indices(epoch)
        indices = np.asarray(list(answer) if isinstance(answer, Iterator) else answer)
        call = f"{type(self.order.sampler).__name__}.indices({epoch})"
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise ConfigError(f"{call} gave {indices.dtype} values in shape {indices.shape}, not a list of integers.")
        if len(outside := np.flatnonzero((indices < 0) | (indices >= self.table.num_samples))):
            raise ConfigError(
                f"{call} gave index {indices[outside[0]]} at position {outside[0]}, which is out of range: the sources "
                f"hold {self.table.num_samples} samples, numbered from 0."
            )
        return indices.astype("<i8")

    def _tasks(self, samples: Array, pass_seed: int) -> list[Task]:
        keys = np.argsort(samples, kind="stable")
        samples = samples[keys]
        numbers, firsts, picked = np.unique(self.table.holding_samples(samples), return_index=True, return_counts=True)
        pieces = self.table[numbers]
        records = samples - np.repeat(self.table.shard_offsets[pieces.shards], picked)
        # Where the format allows it, read from a piece's first wanted sample to its last and no further.
        seekable = self._seekable[pieces.shards]
        starts = np.where(seekable, records[firsts], pieces.starts)
        counts = np.where(seekable, records[firsts + picked - 1] + 1 - starts, pieces.counts)
        kept_bytes = np.maximum(pieces.sizes * picked // pieces.counts, 1)
        pieces = replace(pieces, starts=starts, counts=counts, sizes=kept_bytes)
        tasks = []
        for members in divide(pieces.sizes, self._chunked[pieces.shards]):
            mine = ranges(firsts[members], picked[members])
            shifts = np.repeat(offsets_of(counts[members])[:-1] - starts[members], picked[members])
            tasks.append(Task(pieces[members], SampleSelection(records[mine] + shifts, keys[mine]), None, pass_seed))
        return tasks
