"""Rows to steps: from one stream, or from the streams of a mixture."""

from abc import ABC, abstractmethod
from collections import Counter
from itertools import count, repeat
from typing import NamedTuple

import numpy as np

from raypipe.config import Config
from raypipe.deal.schedule import Schedule
from raypipe.deal.stream import Cursor, Stream
from raypipe.deal.windows import Span
from raypipe.errors import ConfigError, DataError
from raypipe.tuples import from_columns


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

    spans: list[Span]
    """Empty where an epoch ends without another step."""
    size: int
    """The rows in a step, unless it is an epoch's short last one."""
    positions: list[Position]
    """Before each step, and after the last."""
    left_out: Counter[str]
    """By the first step. The others leave out nothing."""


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
        # A step may look at the size of the one after it.
        more = self._sizes.steps_unchanged(before.step, min(most_steps, most_rows // size)) - 1
        if more > 0 and self.position.epoch == before.epoch:
            self._extend(steps, more)
        return steps

    def _step(self, size: int) -> list[Span]:
        before = self.position
        spans, ends_epoch, progress, accounts = self._draw(size)
        in_epoch = (before.epoch + 1, 0, 0.0) if ends_epoch else (before.epoch, before.epoch_step + 1, progress)
        cursors = tuple(stream.cursor for stream in self.streams)
        self.position = Position(before.step + bool(spans), *in_epoch, cursors, accounts)
        return spans

    @abstractmethod
    def _extend(self, steps: Steps, most: int) -> None:
        """Add further steps from within the windows that are in use."""

    @abstractmethod
    def _draw(self, size: int) -> tuple[list[Span], bool, float, tuple[Account, ...]]:
        """The step's rows, whether they end the epoch, and the progress and accounts after them."""


class EpochDealer(Dealer):
    _empty_epochs = 0

    def _extend(self, steps: Steps, most: int) -> None:
        (stream,), size = self.streams, steps.size
        least = size if self._config.batch.last == "drop" else 1
        more = min(most, (stream.rows_in_window - least) // size)  # The epoch goes on after each of them.
        if more > 0 and len(steps.spans) == 1:  # Rows of two windows are copied, so such a step stays alone.
            step, epoch, epoch_step, _, ((_, window, row),), accounts = self.position
            (span,) = stream.take(more * size)
            steps.spans.append(span)
            stops = np.arange(row + size, span.stop + 1, size)
            cursors = zip(from_columns(Cursor, repeat(epoch), repeat(window), stops.tolist()))
            in_epoch = repeat(epoch), count(epoch_step + 1), span.window.progress_at(stops).tolist()
            steps.positions.extend(from_columns(Position, count(step + 1), *in_epoch, cursors, repeat(accounts)))
            self.position = steps.positions[-1]

    def _draw(self, size: int) -> tuple[list[Span], bool, float, tuple[Account, ...]]:
        (stream,), drop = self.streams, self._config.batch.last == "drop"
        spans = stream.take(size) if not drop or stream.available(size) == size else []
        # Looking ahead now lets a step know that it is the epoch's last.
        least = self._sizes.at(self.position.step + bool(spans)) if drop else 1
        rest = stream.available(least)
        if rest < least:
            dropped = sum(span.count_tokens() for span in stream.take(rest))
            stream.left_out += Counter(last_step_rows=rest, last_step_tokens=dropped)
            self._empty_epochs = 0 if spans or self.position.epoch_step else self._empty_epochs + 1
            if self._empty_epochs >= self._config.order.splits:
                if rest:
                    raise ConfigError(
                        f"Epoch {self.position.epoch} has {rest} rows, fewer than batch.global_size ({size}), and "
                        "batch.last is drop, so there is nothing to train on. Set last to pad, or use smaller steps."
                    )
                raise DataError(f"Epoch {self.position.epoch} has no rows. Left out: {dict(stream.left_out)}.")
            stream.end_epoch()
        return spans, rest < least, stream.progress, self.position.accounts


class MixtureDealer(Dealer):
    """Weighted fair queueing, a row at a time.

    Of the sources that are not ahead of their share, the next row comes from the one that would soonest be a whole row
    behind. That keeps each within about one row of its share, whatever the weights and row lengths.
    """

    _ROUNDING = 1e-6

    def __init__(self, config: Config, streams: list[Stream], position: Position) -> None:
        super().__init__(config, streams, position)
        self._weights = weight_schedules(config)

    def _extend(self, steps: Steps, most: int) -> None:
        for _ in range(most):
            drawn_on = [stream for stream, weight in zip(self.streams, self._weights) if weight.at(self.position.step)]
            if not self.position.epoch_step or min(stream.rows_in_window for stream in drawn_on) <= steps.size:
                break
            steps.spans.extend(self._step(steps.size))
            steps.positions.append(self.position)

    def _draw(self, size: int) -> tuple[list[Span], bool, float, tuple[Account, ...]]:
        position, epoch_steps = self.position, self._config.order.epoch_steps or 1
        if position.epoch_step >= epoch_steps:  # Resumed with shorter epochs.
            return [], True, 0.0, position.accounts
        weights = [schedule.at(position.step) for schedule in self._weights]
        shares = {source: weight / sum(weights) for source, weight in enumerate(weights) if weight}
        tokens, credits = (
            [account.tokens for account in position.accounts],
            [account.credit for account in position.accounts],
        )
        lengths = {source: self._peek(source) for source in shares}
        spans = []
        for _ in range(size):
            # Credit that a paused or removed source took with it is nobody's fault.
            offset = sum(credits[source] for source in shares)
            _, chosen = min(
                ((lengths[source] - credit) / share, source)
                for source, share in shares.items()
                if (credit := credits[source] - share * offset) >= -self._ROUNDING
            )
            spans += self.streams[chosen].take(1)
            length, lengths[chosen] = lengths[chosen], self._peek(chosen)
            for source, share in shares.items():
                credits[source] += share * length
            credits[chosen] -= length
            tokens[chosen] += length
        done = position.epoch_step + 1
        return spans, done == epoch_steps, done / epoch_steps, tuple(map(Account, tokens, credits))

    def _peek(self, source: int) -> int:
        """The length of a source's next row, from its next pass if this one is over."""
        stream = self.streams[source]
        if not stream.available(1):
            stream.end_epoch()
            if not stream.available(1):
                path = self._config.sources[source].path
                raise DataError(f"The source at {path!r} has no rows. Left out: {dict(stream.left_out)}.")
        return stream.next_row_tokens()


def weight_schedules(config: Config) -> list[Schedule[float]]:
    schedules = [Schedule(source.weight or 0.0) for source in config.sources]
    for step in sorted({start for schedule in schedules for start in schedule.starts}):
        if not any(schedule.at(step) for schedule in schedules):
            raise ConfigError(f"Every source has weight 0 at step {step}. Give at least one of them a weight.")
    return schedules
