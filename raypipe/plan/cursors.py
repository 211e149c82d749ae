"""Where a cursor goes when a run is changed. A window may be dealt twice, but no sample is passed over."""

from bisect import bisect_right

from raypipe.plan.base import Plan
from raypipe.plan.lanes import Bookmark
from raypipe.plan.permutation import epoch_slice
from raypipe.plan.tasks import Cursor, Repacking


def restart_window(plan: Plan, cursor: Cursor) -> Cursor:
    """Gives the start of the cursor's window, which may now hold other rows."""
    cursor = cursor._replace(row=0, repacking=cursor.repacking and Repacking(cursor.repacking.seq_len))
    if cursor.window or not (bookmark := Bookmark.parse(cursor.bookmark)):
        return cursor
    # The epoch before has had a part of these streamed records, and which part that was is no longer known. So they all
    # go to this epoch, as a window that lies wholly within it.
    _, start, _ = epoch_slice(plan.at(cursor.epoch).size, plan.order.splits, cursor.epoch)
    whole = bookmark._replace(window=max(bookmark.window, 1), stored=start)
    return cursor._replace(window=1, bookmark=str(whole))


def without_splits(split: Plan, whole: Plan, cursor: Cursor) -> Cursor:
    """Gives the cursor's place in a plan of the same order whose epochs are whole passes.

    A window that epochs may have shared is packed anew, and so starts again.
    """
    pass_number, start, _ = epoch_slice(split.at(cursor.epoch).size, split.order.splits, cursor.epoch)
    cursor, extent = cursor._replace(epoch=pass_number), split.locate(cursor)
    again = restart_window(whole, cursor._replace(window=1))
    if split.unit == "bytes":
        bookmark = Bookmark.parse(cursor.bookmark)
        return again._replace(window=bookmark.window if bookmark else 0)
    assert extent

    def begin(window: int) -> int:
        found = whole.locate(Cursor(pass_number, window))
        return found.before if found else whole.at(pass_number).size

    window = bisect_right(range(whole.at(pass_number).size), start + extent.before, key=begin) - 1
    is_alike = begin(window + 1) - begin(window) == extent.size
    return (cursor if is_alike else again)._replace(window=window)
