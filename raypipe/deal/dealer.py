"""Dealing, which divides rows into steps. This file has what all dealers share, and the dealer of a single stream."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from itertools import count, repeat
from typing import NamedTuple

import numpy as np

from raypipe.config import Config
from raypipe.deal.schedule import Schedule, stage_starts
from raypipe.deal.stream import Stream
from raypipe.deal.windows import RowRange
from raypipe.errors import ConfigError, DataError
from raypipe.plan.tasks import Cursor
from raypipe.util.arrays import Array


class Account(NamedTuple):
    """How many tokens a source has given to a mixture, and how far it is behind its share."""

    tokens: int = 0
    credit: float = 0.0
    """The tokens that the source should have given by its weight, minus those that it gave."""


class Position(NamedTuple):
    """The start of a step: all that a dealer needs to go on from there."""

    step: int
    epoch: int
    epoch_step: int
    progress: float
    cursors: tuple[Cursor, ...]
    accounts: tuple[Account, ...]
    tokens: int | None
    """The tokens in all earlier steps. It is None after a resume from an old state that lacks this count."""
    source_tokens: tuple[int, ...] = ()
    """The same count for each source, if several sources share the stream. It is empty before the first step."""
    open_tokens: tuple[int, ...] = ()
    """For each stream, the number of tokens in the window from which it last gave a row, or 0.

    A resume compares this with the window as it is then, to detect that the window has changed.
    """

    @staticmethod
    def first(streams: int) -> "Position":
        return Position(0, 0, 0, 0.0, (Cursor(),) * streams, (Account(),) * streams, 0)

    def tokens_after(self, more: int) -> int | None:
        return None if self.tokens is None else self.tokens + more


class Steps(NamedTuple):
    """Consecutive steps of one epoch, which all have the same number of rows and the same `seq_len`."""

    rows: list[RowRange]
    """The rows of all the steps. The list is empty if the epoch ended without another step."""
    order: Array | None
    """For each row of the steps, its index into `rows` laid end to end. It is None if they are in order already."""
    size: int
    """The rows in a step, unless it is an epoch's short last one."""
    seq_len: int
    positions: list[Position]
    """The position before each step, and after the last."""
    left_out: Counter[str]
    """The counts of what the first step left out. The later steps enter no new window, so they leave out nothing."""
    source: int = 0
    """The source that gave the rows, if each step comes from one source.

    It is stated here because a rank that gets only filler has no row from which to learn it.
    """


class Outlook(NamedTuple):
    """What the next steps will need from the streams, so that their windows can be prepared in time."""

    step_rows: dict[int, float]
    """By the number of a stream, about how many rows it gives to the next step."""
    waits: dict[int, tuple[float, float]]
    """By the number of a mixture's stream, how long until it needs its next window, and how long a window lasts.

    Both are measured in tokens of the whole mixture.
    """


class Dealer(ABC):
    """Divides the rows of its streams into steps, and keeps the position.

    Every rank has a dealer, and all of them deal the same steps, so the ranks need not communicate.
    """

    has_run_out = False
    """Whether no step can follow, as every source has reached its `max_passes`."""

    def __init__(self, config: Config, streams: list[Stream], position: Position) -> None:
        self.streams, self.position = streams, position
        for stream, tokens in zip(streams, position.open_tokens):
            stream.open_tokens = tokens
        self.notices: dict[str, str] = {}
        """What the user should be told, by topic."""
        self.spent_at: dict[int, int] = {}
        """The step in which each source was found to have reached `max_passes`, by the source's number."""
        self._config, self._starts = config, stage_starts(config)
        self._changes = sorted({*self._starts, *Schedule(config.batch.micro_size or 0).starts})
        """The steps at which a schedule changes a step's rows, or the way in which they are cut into batches."""
        self._sizes, self._lengths = Schedule(config.batch.global_size), Schedule(config.packing.seq_len)

    def deal(self, most_steps: int = 1, most_rows: int = 2**62) -> Steps:
        """Deals the next step, and further ones up to these limits.

        The further steps use only windows that are loaded already, so they cannot wait or fail.
        """
        before = self.position
        size, seq_len = self._sizes.at(before.step), self._lengths.at(before.step)
        rows, order = self._step(size)
        steps = Steps(rows, order, size, seq_len, [before, self.position], Counter())
        for stream in self.streams:
            if stream.left_out:
                steps.left_out.update(stream.left_out)
                stream.left_out.clear()
        more = self._steps_alike(before.step, min(most_steps, most_rows // size)) - 1
        return self._extend(steps, more) if more > 0 and self.position.epoch == before.epoch else steps

    @property
    def step_size(self) -> int:
        """The rows in the next step."""
        return self._sizes.at(self.position.step)

    def outlook(self) -> Outlook:
        return Outlook({0: self.step_size}, {})

    @abstractmethod
    def skip(self, most_steps: int) -> None:
        """Moves on by one step or more within the epoch. It is quicker than `deal`, as it keeps no rows."""

    def _steps_alike(self, step: int, most: int) -> int:
        """Counts the steps from this one to the next scheduled change, less one, and gives at most `most`.

        The last step before a change is not counted, because dealing a step looks ahead to the next.
        """
        later = self._changes[bisect_right(self._changes, step) :][:1]
        return min([most, *(start - step - 1 for start in later)])

    def _use_length(self, stream: Stream, step: int) -> None:
        stream.use_length(self._lengths.at(step), self._lengths.values[0])

    def _move(self, steps: int, tokens: int, progress: float | None, accounts: tuple[Account, ...]) -> None:
        """Moves the position to where the streams now are. A `progress` of None means that the epoch is over."""
        step, epoch, epoch_step, *_ = before = self.position
        in_epoch = (epoch + 1, 0, 0.0) if progress is None else (epoch, epoch_step + steps, progress)
        cursors = tuple([stream.cursor for stream in self.streams])
        opened = tuple([stream.open_tokens for stream in self.streams])
        counts = before.tokens_after(tokens), before.source_tokens, opened
        self.position = Position(step + steps, *in_epoch, cursors, accounts, *counts)

    @abstractmethod
    def _step(self, size: int) -> tuple[list[RowRange], Array | None]:
        """Deals one step, and gives the `rows` and the `order` of its `Steps`."""

    @abstractmethod
    def _extend(self, steps: Steps, most: int) -> Steps:
        """Adds up to `most` further steps, from the windows that are in use."""


class EpochDealer(Dealer):
    """The dealer of sources without weights. It takes the rows of their one stream in order, an epoch at a time."""

    _empty_epochs = 0

    def skip(self, most_steps: int) -> None:
        before, (stream,) = self.position, self.streams
        size = self.deal().size
        more = min(self._steps_alike(before.step, most_steps) - 1, self._steps_in_window(size))
        if more > 0 and self.position.epoch == before.epoch:
            rows = stream.take(more * size)
            self._move_over(more, rows, stream.progress)

    def _step(self, size: int) -> tuple[list[RowRange], None]:
        (stream,), before, drop = self.streams, self.position, self._config.batch.last == "drop"
        self._use_length(stream, before.step)
        rows = stream.take(size) if not drop or stream.available(size) == size else []
        # Looking ahead now lets a step know that it is the epoch's last.
        self._use_length(stream, following := before.step + bool(rows))
        least = self._sizes.at(following) if drop else 1
        if (rest := stream.available(least)) < least:
            stream.left_out.update(+Counter(last_step_rows=rest, last_step_tokens=count_tokens(stream.take(least))))
            self._empty_epochs = 0 if rows or before.epoch_step else self._empty_epochs + 1
            if self._empty_epochs >= self._config.order.splits:
                if rest:
                    raise ConfigError(
                        f"Epoch {before.epoch} has {rest} rows, fewer than batch.global_size ({size}), and "
                        "batch.last is drop, so there is nothing to train on. Set last to pad, or use smaller steps."
                    )
                raise DataError(f"Epoch {before.epoch} has no rows. {explain_loss(stream.left_out)}")
            stream.end_epoch()
        self._move_over(bool(rows), rows, None if rest < least else stream.progress)
        return rows, None

    def _extend(self, steps: Steps, most: int) -> Steps:
        (stream,), size = self.streams, steps.size
        more = min(most, self._steps_in_window(size))
        # The rows of a step that spans two windows must be copied, so no further steps are added to it.
        if more > 0 and len(steps.rows) == 1:
            step, epoch, epoch_step, _, ((_, window, row, bookmark, repacking),), accounts, tokens, *_ = self.position
            (taken,) = stream.take(more * size)
            steps.rows.append(taken)
            stops = np.arange(row + size, taken.stop + 1, size)
            cursors = [(Cursor(epoch, window, stop, bookmark, repacking),) for stop in stops.tolist()]
            sums = taken.summary.row_tokens[row : taken.stop].reshape(more, size).sum(axis=1).cumsum().tolist()
            totals = repeat(None) if tokens is None else [tokens + each for each in sums]
            by_source, opened = self._by_source([taken], more), self.position.open_tokens
            steps.positions.extend(
                Position(step + done, epoch, epoch_step + done, progress, at, accounts, total, shares, opened)
                for done, at, progress, total, shares in zip(
                    count(1), cursors, taken.summary.progress_at(stops).tolist(), totals, by_source
                )
            )
            self.position = steps.positions[-1]
        return steps

    def _move_over(self, steps: int, rows: list[RowRange], progress: float | None) -> None:
        (by_source,) = self._by_source(rows, 1) if rows else [self.position.source_tokens]
        self.position = self.position._replace(source_tokens=by_source)
        self._move(steps, count_tokens(rows), progress, self.position.accounts)

    def _by_source(self, rows: list[RowRange], parts: int) -> list[tuple[int, ...]]:
        """Cuts these rows into equal parts, and gives what the position's `source_tokens` will be after each part."""
        if len(self._config.sources) == 1:
            return [()] * parts
        lines = np.concatenate([its.source_tokens[:, start:stop] for its, start, stop in rows], axis=1)
        sums = lines.reshape(len(lines), parts, -1).sum(axis=2).cumsum(axis=1).T + (self.position.source_tokens or 0)
        return list(map(tuple, sums.tolist()))

    def _steps_in_window(self, size: int) -> int:
        """Counts the further steps that the current window can give without one of them ending the epoch."""
        return (self.streams[0].rows_in_window - (size if self._config.batch.last == "drop" else 1)) // size


def count_tokens(rows: list[RowRange]) -> int:
    return sum(taken.count_tokens() for taken in rows)


def explain_loss(left_out: Mapping[str, float]) -> str:
    """Explains, for an error message, why no rows remain, and names the setting that is the likely cause."""
    if not left_out:  # A streamed file that is blocked ends at once, so none of its records is counted.
        return "No record was read. Check that there are some, and that sources.blocklist does not name every file."
    settings = {"filtered_records": "sources.where or transform", "unsampled_records": "sources.fraction"}
    settings |= {"held_out_copy_records": "sources.holdout_copies", "blocked_records": "sources.blocklist"}
    causes = [f" {setting} leaves nothing." for reason, setting in settings.items() if left_out.get(reason)]
    return f"Left out: {dict(left_out)}.{''.join(causes[:1])}"
