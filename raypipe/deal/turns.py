"""The dealer of a mixture whose sources take turns, a whole step at a time."""

import numpy as np

from raypipe.deal.dealer import Steps
from raypipe.deal.mixture import MixtureDealer
from raypipe.deal.queueing import draw_rows
from raypipe.deal.windows import RowRange
from raypipe.util import order_constants
from raypipe.util.arrays import Array


class TurnDealer(MixtureDealer):
    """It follows a mixture's rule, with a step in place of a row."""

    _source = 0

    def deal(self, most_steps: int = 1, most_rows: int = 2**62) -> Steps:
        return super().deal(1, most_rows)._replace(source=self._source)

    def skip(self, most_steps: int) -> None:
        self.deal()

    def _draw(
        self, step: int, wanted: int, keeps_rows: bool = True, trims: bool = True
    ) -> tuple[list[RowRange], Array]:
        """A source that reaches `max_passes` gives a short step, and no other source fills it up."""
        self._enter_stage(step)
        while len(self._sources):
            before, sources, shares = self._tokens.copy(), self._sources, self._shares
            self._source = source = self._choose(wanted)
            rows, drawn = self._take_turn(source, step, wanted)
            if drawn < wanted and self._config.batch.last == "drop" and len(self._sources):
                self._drop(rows, before)
                continue
            tokens = self._tokens[source] - before[source]
            self._credits[sources] += shares * tokens
            self._credits[source] -= tokens
            return rows, np.full(drawn, source)
        return [], np.zeros(0, np.int32)

    def _choose(self, wanted: int) -> int:
        """A source's next step is reckoned from the mean row of its open window, which is the same after a resume."""
        lengths, chosen = np.zeros((len(self.streams), 1), np.int32), np.zeros(1, np.int32)
        for source in self._sources.tolist():
            window = next(summary for summary in self.streams[source].loaded if summary.num_rows)
            lengths[source] = min(wanted * window.num_tokens // window.num_rows, 2**31 - 1)
        places, accounts = np.zeros_like(self._places), (self._tokens.copy(), self._credits.copy())
        stops, tolerance = places + 1, order_constants.CREDIT_TOLERANCE
        draw_rows(chosen, self._sources, self._shares, lengths, places, stops, *accounts, tolerance)
        return int(chosen[0])

    def _take_turn(self, source: int, step: int, wanted: int) -> tuple[list[RowRange], int]:
        rows, drawn = [list[RowRange]() for _ in self.streams], 0
        while drawn < wanted and source in self._sources:
            lengths = self._known[source, self._places[source] : self._stops[source]][: wanted - drawn]
            self._tokens[source] += lengths.sum()
            self._places[source] += len(lengths)
            drawn += len(lengths)
            self._take(rows)
            if self._places[source] == self._stops[source] and not self._look_ahead(source, step):
                self._share_out(step)
        return rows[source], drawn
