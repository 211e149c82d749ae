"""The order of a stream that has gained files: the passes before some epoch keep the files that they had."""

from collections.abc import Callable, Iterator

from raypipe.plan.orders import Plan
from raypipe.plan.streamed import StreamedPlan
from raypipe.plan.tasks import Cursor, Window
from raypipe.util.digest import digest


def grow(before: Plan, after: Plan, epoch: int) -> Plan:
    """`after` takes over at this epoch, which starts a pass."""
    if isinstance(before, StreamedPlan) and isinstance(after, StreamedPlan):
        return _GrownStreamedPlan(before, after, epoch)
    return _GrownPlan(before, after, epoch)


class _GrownPlan(Plan):
    def __init__(self, before: Plan, after: Plan, epoch: int) -> None:
        self._before, self._after, self._epoch = before, after, epoch
        self.order, self.size, self.tail_tokens = after.order, after.size, after.tail_tokens
        self.is_chunked = before.is_chunked and after.is_chunked

    def at(self, epoch: int) -> Plan:
        return self._before if epoch < self._epoch else self._after

    def windows(self, epoch: int, first: int = 0) -> Iterator[Window]:
        return self.at(epoch).windows(epoch, first)

    def some_windows(self, epoch: int, most: int) -> Iterator[Window]:
        return self.at(epoch).some_windows(epoch, most)

    def sampler_name(self, epoch: int) -> str:
        return self._after.sampler_name(epoch)


class _GrownStreamedPlan(StreamedPlan):
    def __init__(self, before: StreamedPlan, after: StreamedPlan, epoch: int) -> None:
        self._before, self._after, self._epoch = before, after, epoch
        self.order, self.size, self.example = after.order, after.size, after.example
        self.id = digest(before.id, after.id, epoch)

    def at(self, epoch: int) -> StreamedPlan:
        return self._before if epoch < self._epoch else self._after

    def window_id(self, cursor: Cursor) -> str:
        return self.at(cursor.epoch).window_id(cursor)

    def check(self, cursor: Cursor) -> None:
        self.at(cursor.epoch).check(cursor)

    def onwards(self, cursor: Cursor, check_cancelled: Callable[[], object] = lambda: None) -> Iterator[Window]:
        earlier = self._before.onwards(cursor, check_cancelled)
        while cursor.epoch < self._epoch:
            held = [next(earlier)]
            cursor = held[0].next_cursor
            yield held.pop()  # So that its records are not held here.
        del earlier
        yield from self._after.onwards(cursor, check_cancelled)
