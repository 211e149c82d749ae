"""A lane is a run of streamed files that are read one after another. A window takes a slice from each lane."""

import base64
import os
from collections.abc import Callable, Sequence
from itertools import chain
from operator import itemgetter, methodcaller
from typing import NamedTuple

from raypipe.formats.records import Slice
from raypipe.formats.slices import Place, SliceReader
from raypipe.formats.tables import thrift
from raypipe.sources.shard import Shard
from raypipe.util.threads import READ_THREADS, in_parallel

LaneFiles = Sequence[tuple[int, Shard]]
"""Shards with their numbers."""
Slices = list[tuple[int, Slice]]
"""Each with its shard's number."""


class _Lane:
    def __init__(self, files: LaneFiles, done: int, place: Place, check_cancelled: Callable[[], object]) -> None:
        """The first `done` files are over, and `place` is in the next."""
        self._files, self.done, self.place, self._check_cancelled = files, done, place, check_cancelled
        self._bytes_done = sum(shard.file.size for _, shard in files[:done])
        self._reader: SliceReader | None = None

    @property
    def is_over(self) -> bool:
        return self.done == len(self._files)

    @property
    def stored(self) -> int:
        """About how many of its files' bytes are done, once a slice was taken."""
        return self._bytes_done + (self._reader.stored if self._reader else 0)

    def take(self, size: int) -> Slices:
        """The fewest records that have this size, or else the rest."""
        slices = []
        while size > 0 and not self.is_over:
            self._check_cancelled()
            number, shard = self._files[self.done]
            self._reader = self._reader or shard.open(self.place, self._check_cancelled)
            for taken in shard.take(self._reader, size):
                slices.append((number, taken))
                size, self.place = size - taken.size, self._reader.place
            if size > 0:
                self.done, self.place, self._reader = self.done + 1, Place(), None
                self._bytes_done += shard.file.size
        return slices


class Bookmark(NamedTuple):
    """Where a window starts. As text it is part of a state, so it is short, and its form must never change."""

    window: int
    """Counted from the pass's first."""
    stored: int
    """The pass's bytes that are done."""
    lanes: list[tuple[int, Place]]
    """For each, its files that are over and the place in the next."""

    def __str__(self) -> str:
        numbers = [self.window, self.stored, *(number for done, place in self.lanes for number in (done, *place))]
        return base64.b85encode(b"".join(map(thrift.varint, numbers))).decode()

    @staticmethod
    def parse(text: str) -> "Bookmark":
        """Raises one of `thrift.ERRORS` for any other text."""
        reader, lanes = thrift.Reader(data := base64.b85decode(text)), []
        window, stored = reader.varint(), reader.varint()
        while reader.at < len(data):
            lanes.append((reader.varint(), Place(*(reader.varint() for _ in Place._fields))))
        return Bookmark(window, stored, lanes)


class Lanes:
    """Those of one pass."""

    def __init__(self, dealt: Sequence[LaneFiles], start: Bookmark, check_cancelled: Callable[[], object]) -> None:
        self.bookmark = start
        self._lanes = [_Lane(files, *place, check_cancelled) for files, place in zip(dealt, start.lanes)]
        # Remote files are waited for. Local ones are decoded, and more threads than cores would only slow the rank.
        is_remote = any(shard.file.scheme for files in dealt for _, shard in files)
        self._threads = READ_THREADS if is_remote else min(os.cpu_count() or 1, READ_THREADS)

    @property
    def is_over(self) -> bool:
        return all(lane.is_over for lane in self._lanes)

    def take(self, size: int) -> Slices:
        """A window's, in stored order. The lanes that are not over share its size."""
        live = [lane for lane in self._lanes if not lane.is_over]
        taken = in_parallel(methodcaller("take", -(-size // len(live))), live, self._threads)
        places = [(lane.done, lane.place) for lane in self._lanes]
        self.bookmark = Bookmark(self.bookmark.window + 1, sum(lane.stored for lane in self._lanes), places)
        return sorted(chain.from_iterable(taken), key=itemgetter(0))
