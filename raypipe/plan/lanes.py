"""Lanes, and what a plan asks of those who read them.

A lane stays open over many windows, and each of them takes a slice from it. It is a run of streamed files that are read
one after another, or one piece of a counted file.
"""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from raypipe.formats.slices import Place
from raypipe.formats.tables import thrift


class StreamedLane(NamedTuple):
    shards: list[int]
    done: int
    """How many of the shards are over."""
    place: Place
    """Where the next record lies in the shard after those."""


class HeldPiece(NamedTuple):
    shard: int
    start: int
    records: int
    size: int
    room: int
    """About how many bytes of it may be in memory at once."""


Lane = StreamedLane | HeldPiece


class Holding(NamedTuple):
    """What a counted window takes from pieces that stay open."""

    id: str
    """It is equal for the windows that have the same lanes."""
    lanes: list[HeldPiece]
    runs: list[range]
    """The records that the window takes from each lane."""


class Taken(NamedTuple):
    """What one lane gave to a window."""

    pieces: list[tuple[int, int, int, int]]
    """The shard, the first record, the count of records and the size of each slice."""
    slices: list[Any]
    """Each is a `Slice`, or something that the engine exchanges for one before the task runs."""
    done: int = 0
    place: Place = Place()
    """These two tell where a streamed lane now stands, as in `StreamedLane`."""
    stored: int = 0
    """About how many of the bytes of the lane's files lie before that place."""


class OpenLanes(Protocol):
    """Lanes whose files stay open for as long as this object lives."""

    def take(self, amounts: Sequence[int | range]) -> list[Taken]:
        """Take an amount from each lane.

        For a held piece that is a run of its records. For a streamed lane it is a size, and the lane gives the fewest
        records that have that size, or else the rest of its records.
        """


class Readers(Protocol):
    """Whoever reads lanes: threads of this process, or actors on Ray."""

    def open(self, lanes: Sequence[Lane]) -> OpenLanes: ...


class Bookmark(NamedTuple):
    """Where a window starts. As text it is part of a state, so it is short, and its form must never change."""

    window: int
    """The window's number, counted from the first of its pass."""
    stored: int
    """The bytes of the pass that are done."""
    lanes: list[tuple[int, Place]]
    """For each lane, how many of its files are over, and the place in the next."""

    def __str__(self) -> str:
        numbers = [self.window, self.stored, *(number for done, place in self.lanes for number in (done, *place))]
        return base64.b85encode(b"".join(map(thrift.varint, numbers))).decode()

    @staticmethod
    def parse(text: str) -> "Bookmark | None":
        """Give None if the text is no bookmark."""
        try:
            reader, lanes = thrift.Parser(data := base64.b85decode(text)), []
            window, stored = reader.varint(), reader.varint()
            while reader.at < len(data):
                lanes.append((reader.varint(), Place(*(reader.varint() for _ in Place._fields))))
        except thrift.ERRORS:
            return None
        return Bookmark(window, stored, lanes)
