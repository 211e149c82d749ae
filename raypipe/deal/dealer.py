"""Rows to steps: from one stream, or from the streams of a mixture."""

import math
import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import count
from typing import NamedTuple

import numpy as np

from raypipe.config import Config
from raypipe.deal.schedule import Schedule
from raypipe.deal.stream import Stream
from raypipe.deal.windows import RowRange
from raypipe.errors import ConfigError, DataError
from raypipe.plan.tasks import Cursor
from raypipe.util import order_constants


class Account(NamedTuple):
    """A source's standing in a mixture."""

    tokens: int = 0
    credit: float = 0.0
    """Its share of all tokens so far, less those it has given."""


class Position(NamedTuple):
    """The start of a step: all that a dealer needs to go on from there."""

    step: int
    epoch: int
    epoch_step: int
    progress: float
    cursors: tuple[Cursor, ...]
    accounts: tuple[Account, ...]

    @staticmethod
    def first(streams: int) -> "Position":
        return Position(0, 0, 0, 0.0, (Cursor(),) * streams, (Account(),) * streams)


class Steps(NamedTuple):
    """Neighbouring steps of one epoch, with equally many rows."""

    rows: list[RowRange]
    """Empty where an epoch ends without another step."""
    size: int
    """The rows in a step, unless it is an epoch's short last one."""
    positions: list[Position]
    """Before each step, and after the last."""
    left_out: Counter[str]
    """What the first step left out. The others enter no new window, so they leave out nothing."""


class Dealer(ABC):
    def __init__(self, config: Config, streams: list[Stream], position: Position) -> None:
        self.streams, self.position = streams, position
        self._config = config
        self._sizes = Schedule(config.batch.global_size)

    @staticmethod
    def of(config: Config, streams: list[Stream], position: Position) -> "Dealer":
        return (MixtureDealer if config.is_mixture else EpochDealer)(config, streams, position)

    def deal(self, most_steps: int = 1, most_rows: int = 2**62) -> Steps:
        """The next step, and further ones as long as they need no other window, so that none of them waits or fails."""
        before = self.position
        size, left_out = self._sizes.at(before.step), Counter[str]()
        steps = Steps(self._step(size), size, [before, self.position], left_out)
        for stream in self.streams:
            left_out.update(stream.left_out)
            stream.left_out.clear()
        # One fewer, because dealing a step may look at the size of the one after it.
        more = self._sizes.steps_unchanged(before.step, min(most_steps, most_rows // size)) - 1
        if more > 0 and self.position.epoch == before.epoch:
            self._extend(steps, more)
        return steps

    def _step(self, size: int) -> list[RowRange]:
        before = self.position
        rows, ends_epoch, progress, accounts = self._draw(size)
        in_epoch = (before.epoch + 1, 0, 0.0) if ends_epoch else (before.epoch, before.epoch_step + 1, progress)
        cursors = tuple(stream.cursor for stream in self.streams)
        self.position = Position(before.step + bool(rows), *in_epoch, cursors, accounts)
        return rows

    @abstractmethod
    def _extend(self, steps: Steps, most: int) -> None:
        """Add further steps from within the windows that are in use."""

    @abstractmethod
    def _draw(self, size: int) -> tuple[list[RowRange], bool, float, tuple[Account, ...]]:
        """The step's rows, whether they end the epoch, and the progress and accounts after them."""


class EpochDealer(Dealer):
    _empty_epochs = 0

    def _extend(self, steps: Steps, most: int) -> None:
        (stream,), size = self.streams, steps.size
        least = size if self._config.batch.last == "drop" else 1
        more = min(most, (stream.rows_in_window - least) // size)  # The epoch goes on after each of them.
        if more > 0 and len(steps.rows) == 1:  # Rows of two windows are copied, so such a step stays alone.
            step, epoch, epoch_step, _, ((_, window, row, bookmark),), accounts = self.position
            (taken,) = stream.take(more * size)
            steps.rows.append(taken)
            stops = np.arange(row + size, taken.stop + 1, size)
            cursors = [(Cursor(epoch, window, stop, bookmark),) for stop in stops.tolist()]
            steps.positions.extend(
                Position(step + done, epoch, epoch_step + done, progress, at, accounts)
                for done, at, progress in zip(count(1), cursors, taken.summary.progress_at(stops).tolist())
            )
            self.position = steps.positions[-1]

    def _draw(self, size: int) -> tuple[list[RowRange], bool, float, tuple[Account, ...]]:
        (stream,), drop = self.streams, self._config.batch.last == "drop"
        rows = stream.take(size) if not drop or stream.available(size) == size else []
        # Looking ahead now lets a step know that it is the epoch's last.
        least = self._sizes.at(self.position.step + bool(rows)) if drop else 1
        rest = stream.available(least)
        if rest < least:
            dropped = sum(taken.count_tokens() for taken in stream.take(rest))
            stream.left_out += Counter(last_step_rows=rest, last_step_tokens=dropped)
            self._empty_epochs = 0 if rows or self.position.epoch_step else self._empty_epochs + 1
            if self._empty_epochs >= self._config.order.splits:
                if rest:
                    raise ConfigError(
                        f"Epoch {self.position.epoch} has {rest} rows, fewer than batch.global_size ({size}), and "
                        "batch.last is drop, so there is nothing to train on. Set last to pad, or use smaller steps."
                    )
                raise DataError(f"Epoch {self.position.epoch} has no rows. {explain_loss(stream.left_out)}")
            stream.end_epoch()
        return rows, rest < least, stream.progress, self.position.accounts


class MixtureDealer(Dealer):
    """Weighted fair queueing, a row at a time.

    Of the sources that are not ahead of their share, the next row comes from the one that would soonest be a whole row
    behind. That keeps each within about one row of its share, whatever the weights and row lengths.
    """

    def __init__(self, config: Config, streams: list[Stream], position: Position) -> None:
        super().__init__(config, streams, position)
        self._weights = weight_schedules(config)

    def _extend(self, steps: Steps, most: int) -> None:
        for _ in range(most):
            drawn_on = [stream for stream, weight in zip(self.streams, self._weights) if weight.at(self.position.step)]
            if not self.position.epoch_step or min(stream.rows_in_window for stream in drawn_on) <= steps.size:
                break
            steps.rows.extend(self._step(steps.size))
            steps.positions.append(self.position)

    def _draw(self, size: int) -> tuple[list[RowRange], bool, float, tuple[Account, ...]]:
        position, epoch_steps = self.position, self._config.order.epoch_steps or 1
        if position.epoch_step >= epoch_steps:  # Resumed with shorter epochs.
            return [], True, 0.0, position.accounts
        weights = [schedule.at(position.step) for schedule in self._weights]
        total = add_in_order(weights)
        shares = {source: weight / total for source, weight in enumerate(weights) if weight}
        tokens, credits = (
            [account.tokens for account in position.accounts],
            [account.credit for account in position.accounts],
        )
        lengths = {source: self._peek(source) for source in shares}
        rows = []
        for _ in range(size):
            # Credits add up to 0 unless a source was paused or removed. The others share what it left by their weights.
            surplus = add_in_order(credits[source] for source in shares)
            _, chosen = min(
                ((lengths[source] - credit) / share, source)
                for source, share in shares.items()
                if (credit := credits[source] - share * surplus) >= -order_constants.CREDIT_TOLERANCE
            )
            rows += self.streams[chosen].take(1)
            length, lengths[chosen] = lengths[chosen], self._peek(chosen)
            for source, share in shares.items():
                credits[source] += share * length
            credits[chosen] -= length
            tokens[chosen] += length
        done = position.epoch_step + 1
        return rows, done == epoch_steps, done / epoch_steps, tuple(map(Account, tokens, credits))

    def _peek(self, source: int) -> int:
        """The length of a source's next row, from its next pass if this one is over."""
        stream = self.streams[source]
        if not stream.available(1):
            stream.end_epoch()
            if not stream.available(1):
                path = self._config.sources[source].path
                raise DataError(f"The source at {path!r} has no rows. {explain_loss(stream.left_out)}")
        return stream.next_row_tokens()


def explain_loss(left_out: Mapping[str, float]) -> str:
    settings = {"filtered_records": "sources.where or transform", "unsampled_records": "sources.fraction"}
    causes = [f" {setting} leaves nothing." for reason, setting in settings.items() if left_out.get(reason)]
    return f"Left out: {dict(left_out)}.{''.join(causes[:1])}"


def add_in_order(values: Iterable[float]) -> float:
    """`sum` as Python 3.11 has it. Later versions correct rounding errors, which would deal other rows."""
    return reduce(operator.add, values, 0.0)


def weight_schedules(config: Config) -> list[Schedule[float]]:
    schedules = [Schedule(source.weight or 0.0) for source in config.sources]
    for step in sorted({start for schedule in schedules for start in schedule.starts}):
        if not (total := add_in_order([schedule.at(step) for schedule in schedules])):
            raise ConfigError(f"Every source has weight 0 at step {step}. Give at least one of them a weight.")
        if math.isinf(total):
            raise ConfigError(f"The weights at step {step} add up to more than 1e308. Only their ratios matter.")
    return schedules
