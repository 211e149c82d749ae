"""The order of a stream that has gained files: the passes before some epoch keep the files that they had."""

from collections.abc import Iterator

from raypipe.plan.base import Extent, Plan, Route
from raypipe.plan.lanes import Readers
from raypipe.plan.tasks import Cursor, PlannedWindow, Repacking, Window
from raypipe.util.arrays import Array


def grow(before: Plan, after: Plan, epoch: int) -> Plan:
    """Give a plan in which `after` takes over at this epoch, which starts a pass."""
    return _GrownPlan(before, after, epoch)


class _GrownPlan(Plan):
    def __init__(self, before: Plan, after: Plan, epoch: int) -> None:
        self._before, self._after, self._epoch = before, after, epoch
        self.order, self.size, self.unit, self.tail_tokens = after.order, after.size, after.unit, after.tail_tokens
        self.is_chunked, self.shuffle = before.is_chunked and after.is_chunked, after.shuffle
        self.keeps_pieces_open, self.unverified_shards = after.keeps_pieces_open, after.unverified_shards

    def at(self, epoch: int) -> Plan:
        return self._before if epoch < self._epoch else self._after

    def pieces_holding(self, shards: Array, records: Array) -> Array:
        return self._after.pieces_holding(shards, records)

    def sampler_name(self, epoch: int) -> str:
        return self._after.sampler_name(epoch)

    def window_at(self, cursor: Cursor, ahead: int = 0) -> PlannedWindow | None:
        return self.at(cursor.epoch).window_at(cursor, ahead)

    def read(self, cursor: Cursor, readers: Readers) -> Iterator[Window]:
        return self.at(cursor.epoch).read(cursor, readers)

    def sample(self, epoch: int, most: int, repacking: Repacking | None = None) -> Route:
        return self.at(epoch).sample(epoch, most, repacking)

    def check(self, cursor: Cursor) -> None:
        self.at(cursor.epoch).check(cursor)

    def locate(self, cursor: Cursor) -> Extent | None:
        return self.at(cursor.epoch).locate(cursor)
