"""The dealer of a mixture. It keeps the compiled rule supplied with the lengths of each source's next rows."""

from bisect import bisect_right
from collections import Counter
from fractions import Fraction

import numpy as np

from raypipe.config import Config
from raypipe.deal.dealer import Account, Dealer, Outlook, Position, Steps, count_tokens, explain_loss
from raypipe.deal.queueing import draw_rows
from raypipe.deal.schedule import add_in_order, may_run_out, weight_schedules
from raypipe.deal.stream import Stream
from raypipe.deal.windows import RowRange
from raypipe.errors import DataError
from raypipe.pack.strategies import stable_order
from raypipe.plan.tasks import Cursor
from raypipe.sources.source import source_name
from raypipe.util import order_constants
from raypipe.util.arrays import Array

_KNOWN_ROWS = 2**14
"""The rule knows the lengths of so many rows of each source at a time."""
_SKIPPED_ROWS = 2**20


class MixtureDealer(Dealer):
    def __init__(self, config: Config, streams: list[Stream], position: Position) -> None:
        super().__init__(config, streams, position)
        self._weights, self._epoch_steps = weight_schedules(config), config.order.epoch_steps or 1
        # From the number as it is written, so that 0.1 of ten rows is one row.
        self._limits = [Fraction(str(source.max_passes)) if source.max_passes else None for source in config.sources]
        self._tokens = np.array([account.tokens for account in position.accounts], np.int64)
        self._credits = np.array([account.credit for account in position.accounts], np.float64)
        self._known = np.zeros((len(streams), _KNOWN_ROWS), np.int32)
        self._taken, self._places, self._stops = np.zeros((3, len(streams)), np.int64)
        """Among the known rows: how far each stream has moved, how far the rule has, and where they end."""
        self._open_ended = [not may_run_out(config, start) for start in self._starts]
        self._stage, self._window_tokens = -1, [0] * len(streams)
        self._sources, self._shares = np.zeros(0, np.int64), np.zeros(0)

    def outlook(self) -> Outlook:
        sources, shares, step = self._sources, self._shares, self.position.step
        if self._stage != bisect_right(self._starts, step):
            sources, shares = self._find_shares(step)
        step_rows = dict(zip(sources.tolist(), (shares * self.step_size).tolist()))
        return Outlook(step_rows, self._find_waits(sources, shares))

    def _find_waits(self, sources: Array, shares: Array) -> dict[int, tuple[float, float]]:
        found, typical = {}, max(self._window_tokens) or np.inf
        for source, share in zip(sources.tolist(), np.maximum(shares, 1e-99).tolist()):
            stream, limit, left = self.streams[source], self._limits[source], 0.0
            if source in self.spent_at or (limit and stream.cursor.epoch >= limit):
                continue
            if stream.loaded:
                last, cursor = stream.loaded[-1], stream.cursor
                if limit and cursor.epoch + last.progress_at_end >= limit:
                    continue
                rows = sum(summary.num_rows for summary in stream.loaded) - cursor.row
                left, self._window_tokens[source] = rows * last.num_tokens / max(last.num_rows, 1), last.num_tokens
            found[source] = left / share, (self._window_tokens[source] or typical) / share
        return found

    def skip(self, most_steps: int) -> None:
        step, _, epoch_step, *_ = self.position
        size = self._sizes.at(step)
        steps = self._steps_alike(step, min(most_steps, self._epoch_steps - epoch_step, _SKIPPED_ROWS // size))
        if steps <= 1 or self._may_run_out(step):
            self.deal(most_steps, _SKIPPED_ROWS)
        else:
            tokens = self._tokens.sum()
            self._draw(step, steps * size, keeps_rows=False)
            self._advance(steps, int(self._tokens.sum() - tokens), goes_on=True)

    def _step(self, size: int) -> tuple[list[RowRange], Array | None]:
        step, drop = self.position.step, self._config.batch.last == "drop"
        if self.position.epoch_step >= self._epoch_steps:  # Resumed with shorter epochs.
            self._advance(0, 0, goes_on=False)
            return [], None
        before = self._tokens.copy()
        rows, chosen = self._draw(step, size)
        if drop and len(chosen) < size:
            rows = self._drop(rows, before)
        # Looking ahead now lets a step know that it is the last.
        goes_on = bool(rows) and self._has_rows(step + 1, self._sizes.at(step + 1) if drop else 1)
        self.has_run_out = not goes_on
        if rows and drop and not goes_on:
            after = self._tokens.copy()
            self._drop(self._draw(step + 1, self._sizes.at(step + 1), trims=False)[0], after)
        self._advance(bool(rows), int((self._tokens - before).sum()), goes_on)
        return rows, _places_by_source(chosen) if rows else None

    def _extend(self, steps: Steps, most: int) -> Steps:
        size, position = steps.size, self.position
        chosen = np.empty((min(most, self._epoch_steps - position.epoch_step - 1), size), np.int32)
        # A window's first row counts what that window left out, so it must come in a first step.
        is_fresh = np.array([not cursor.row for cursor in position.cursors])
        stops = np.where(is_fresh, self._places + 1, self._stops)
        needed, may_end = self._shares * size, self._may_run_out(position.step)
        accounts, done = (self._places, self._tokens, self._credits), 0
        for row in chosen:
            left = (stops - self._places)[self._sources]
            if (left <= needed).any() or (may_end and left.sum() < 2 * size):
                break
            places, tokens, credits = (array.copy() for array in accounts)
            if self._draw_known(row, stops) < size or (self._places == stops)[self._sources].any():
                self._places[:], self._tokens[:], self._credits[:] = places, tokens, credits
                break
            done += 1
            moves = zip(position.cursors, (self._places - self._taken).tolist())
            cursors = [Cursor(at.epoch, at.window, at.row + moved, at.bookmark, at.repacking) for at, moved in moves]
            before = self.position
            self.position = Position(
                *(before.step + 1, before.epoch, before.epoch_step + 1, (before.epoch_step + 1) / self._epoch_steps),
                *(tuple(cursors), self._accounts(), before.tokens_after(int((self._tokens - tokens).sum()))),
                open_tokens=before.open_tokens,
            )
            steps.positions.append(self.position)
        if not done:
            return steps
        assert steps.order is not None
        self._take(rows := [list[RowRange]() for _ in self.streams])
        order = np.concatenate([steps.order, size + _places_by_source(chosen[:done].ravel())])
        return steps._replace(rows=[*steps.rows, *(taken for its in rows for taken in its)], order=order)

    def _draw(
        self, step: int, wanted: int, keeps_rows: bool = True, trims: bool = True
    ) -> tuple[list[RowRange], Array]:
        """Draw so many rows, or as many as are left. Give them listed by source, and the source of each in turn."""
        self._enter_stage(step)
        chosen, drawn, rows = np.empty(wanted, np.int32), 0, [list[RowRange]() for _ in self.streams]
        while drawn < wanted and len(self._sources):
            drawn += self._draw_known(chosen[drawn:], self._stops)
            self._take(rows)
            if self._places[source := int(chosen[drawn - 1])] == self._stops[source]:
                summary, _, stop = rows[source][-1]
                if not keeps_rows:
                    rows[source].clear()
                elif trims and stop == summary.num_rows:  # Many windows may end in one step, and would all be held.
                    summary.keep_from(next(taken.start for taken in rows[source] if taken.summary is summary))
                del summary
                if not self._look_ahead(source, step + (drawn - 1) // self._sizes.at(step)):
                    self._share_out(step)
        return [taken for its in rows for taken in its], chosen[:drawn]

    def _draw_known(self, chosen: Array, stops: Array) -> int:
        accounts = self._tokens, self._credits, order_constants.CREDIT_TOLERANCE
        return draw_rows(chosen, self._sources, self._shares, self._known, self._places, stops, *accounts)

    def _take(self, rows: list[list[RowRange]]) -> None:
        """Move the streams past what the rule has drawn, and add that to each source's rows."""
        for stream, its, count in zip(self.streams, rows, (self._places - self._taken).tolist()):
            if count:
                its += stream.take(count)
        self._taken[:] = self._places

    def _drop(self, rows: list[RowRange], tokens_before: Array) -> list[RowRange]:
        lost = Counter(last_step_rows=sum(stop - start for _, start, stop in rows), last_step_tokens=count_tokens(rows))
        self.streams[0].left_out.update(+lost)
        self._tokens[:] = tokens_before
        return []

    def _enter_stage(self, step: int) -> None:
        if self._stage != (stage := bisect_right(self._starts, step)):
            self._share_out(step)
            for source in self._sources.tolist():
                self._repack(source, step)
            for source in self._sources.tolist():
                self._look_ahead(source, step)
            self._share_out(step)
            self._stage = stage

    def _repack(self, source: int, step: int) -> None:
        """A source that has reached `max_passes` is left alone, as rounding at the new length might give it a row."""
        stream, limit = self.streams[source], self._limits[source]
        if not (limit and stream.cursor.row) or stream.available_before(limit, 1):
            self._use_length(stream, step)

    def _share_out(self, step: int) -> None:
        self._sources, self._shares = self._find_shares(step)

    def _find_shares(self, step: int) -> tuple[Array, Array]:
        """Give the sources that are in use at a step, and the share of each."""
        weights = [0.0 if source in self.spent_at else its.at(step) for source, its in enumerate(self._weights)]
        sources = np.flatnonzero(weights)
        return sources, np.array(weights, np.float64)[sources] / (add_in_order(weights) or 1)

    def _look_ahead(self, source: int, step: int) -> bool:
        """Learn a source's next rows, from its next pass if this one is over. False if it has reached `max_passes`."""
        stream, limit, config = self.streams[source], self._limits[source], self._config.sources[source]

        def is_spent() -> bool:
            return limit is not None and stream.cursor.epoch >= limit

        if not is_spent() and not stream.available(1):
            stream.end_epoch()
            if not (is_spent() and self._tokens[source]) and not stream.available(1):
                place = config.data or config.path
                raise DataError(f"The source at {place!r} has no rows. {explain_loss(stream.left_out)}")
        if is_spent() or not len(lengths := stream.peek(limit)[:_KNOWN_ROWS]):
            self.spent_at.setdefault(source, step)
            stream.unload()
            self.notices[f"max_passes {source}"] = (
                f"Source {source_name(config)!r} has reached its max_passes of {config.max_passes:g}, and drops out. "
                "The others, if any are left, share its weight."
            )
            return False
        self._known[source, : len(lengths)] = lengths
        self._taken[source], self._places[source], self._stops[source] = 0, 0, len(lengths)
        return True

    def _may_run_out(self, step: int) -> bool:
        return not self._open_ended[bisect_right(self._starts, step) - 1]

    def _has_rows(self, step: int, wanted: int) -> bool:
        """Tell whether the sources have so many rows for a step. One with a further pass ahead has enough."""
        if not self._may_run_out(step):
            return True
        for source, (stream, limit) in enumerate(zip(self.streams, self._limits)):
            if limit and wanted and self._weights[source].at(step) and source not in self.spent_at:
                self._repack(source, step)
                wanted -= wanted if stream.cursor.epoch + 1 < limit else stream.available_before(limit, wanted)
        return not wanted

    def _advance(self, steps: int, tokens: int, goes_on: bool) -> None:
        done = self.position.epoch_step + steps
        progress = done / self._epoch_steps if goes_on and done < self._epoch_steps else None
        self._move(steps, tokens, progress, self._accounts())

    def _accounts(self) -> tuple[Account, ...]:
        return tuple(map(Account, self._tokens.tolist(), self._credits.tolist()))


def _places_by_source(chosen: Array) -> Array:
    """Where each row lies, when they are listed by source."""
    places = np.empty(len(chosen), np.int64)
    places[stable_order(chosen)] = np.arange(len(chosen))
    return places
