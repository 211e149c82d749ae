"""Lanes, and what a plan asks of those who read them.

A lane is a run of files that are read one after another, and stay open over many windows. A window takes a slice from
each lane.
"""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from raypipe.formats.slices import Place
from raypipe.formats.tables import thrift


class Lane(NamedTuple):
    shards: list[int]
    done: int
    """How many of the shards are over."""
    place: Place
    """Where the next record lies in the shard after those."""


class Taken(NamedTuple):
    """What one lane gave to a window."""

    pieces: list[tuple[int, int, int, int]]
    """The shard, the first record, the count of records and the size of each slice."""
    slices: list[Any]
    """Each is a `Slice`, or something that the engine exchanges for one before the task runs."""
    done: int
    place: Place
    """These two tell where the lane now stands, as in `Lane`."""
    stored: int
    """About how many of the bytes of the lane's files lie before that place."""


class OpenLanes(Protocol):
    """Lanes whose files stay open for as long as this object lives."""

    def take(self, size: int) -> list[Taken]:
        """Take from each lane the fewest records that have this size, or else the rest of its records."""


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
