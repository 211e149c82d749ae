"""The interface of every order: a `Plan` gives the windows of each epoch, and a `Route` visits some of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from raypipe.config import OrderConfig
from raypipe.plan.handover import Handover
from raypipe.plan.lanes import Readers
from raypipe.plan.shuffle import Shuffle
from raypipe.plan.tasks import (
    Cursor,
    PlannedWindow,
    Repacking,
    Window,
)
from raypipe.sources.shard import Shard
from raypipe.util.arrays import Array


class Extent(NamedTuple):
    """Where a window lies in its epoch, in the plan's unit."""

    before: int
    size: int
    """The window's size. If only reading would tell that, this is an upper bound."""
    epoch_size: int


@dataclass(frozen=True)
class Route:
    """Some of a plan's windows, in the order in which they are visited."""

    plan: "Plan"
    start: Cursor
    at: Callable[[Cursor, int], PlannedWindow | None]
    """Finds a window as `Plan.window_at` does, but gives None where the route ends.

    The cursor must be the route's start, or the end of one of the route's windows.
    """

    def windows(self, readers: Readers | None = None) -> Iterator[Window]:
        """Yields the route's windows in this process, with no engine. Pass `readers` if their tasks are to be run.

        Without `readers`, tasks lack the slices that they take from open pieces.
        """
        cursor, handover = self.start, None
        while planned := self.at(cursor, 0):
            handover = Handover(handover)
            window = handover.run(planned, self.plan.read, readers)
            assert window
            cursor = window.next_cursor
            yield window


class Plan(ABC):
    """The order of one stream, as a sequence of windows for each epoch.

    A plan covers all shards of the pipeline, except in a mixture, where each source has a plan of its own shards.
    """

    order: OrderConfig
    shuffle = Shuffle()
    size: int
    """The size of a pass, in `unit`."""
    unit: Literal["samples", "bytes"] = "samples"
    is_chunked = False
    """Whether every sample is one row, so that metadata tells the rows of each window."""
    tail_tokens = 0
    mixed_pieces: int | None = None
    """How many pieces a window draws on, except at the very start of a pass. It is None with a user's sampler."""
    keeps_pieces_open = False
    """Whether pieces stay open from window to window. If so, reading from another cursor must open them all again."""
    unverified_shards: Sequence[int] = ()
    """The shards whose first records are trained on before the rest is read, so that damage may be found too late."""

    @abstractmethod
    def window_at(self, cursor: Cursor, ahead: int = 0) -> PlannedWindow | None:
        """Gives the cursor's window, or None if the epoch has no such window. Every epoch has at least one.

        A streamed window's end is unknown until it is read, so the windows after it have no cursor yet. Such a window
        is named by the last known cursor, and by how many windows it lies `ahead` of that cursor.
        """

    @abstractmethod
    def read(self, cursor: Cursor, readers: Readers) -> Iterator[Window]:
        """Yields windows with their tasks, starting at the cursor. It stops at the end of the pass, or earlier."""

    @abstractmethod
    def sample(self, epoch: int, most: int, repacking: Repacking | None = None) -> Route:
        """Gives a route through at most `most` windows, from which the epoch's size can be estimated."""

    @abstractmethod
    def sampler_name(self, epoch: int) -> str:
        """Gives the name by which a state recognises the sampler, as the sampler is in this epoch."""

    @abstractmethod
    def check(self, cursor: Cursor) -> None:
        """Refuses a state's cursor if its bookmark, which is its place in the streamed files, is impossible here."""

    @abstractmethod
    def locate(self, cursor: Cursor) -> Extent | None:
        """Tells where the cursor's window lay in its epoch before any repacking. Gives None if there is none."""

    @abstractmethod
    def pieces_holding(self, shards: Array, records: Array) -> Array:
        """Gives the number of the piece that holds each of these records. A streamed file counts as one piece."""

    @property
    def open_shards(self) -> list[Shard]:
        """The shards that are open together at the start."""
        return []

    @property
    def open_bytes(self) -> int:
        """About how much memory the plan's open pieces take up."""
        return sum(shard.reader_class.open_bytes(shard.file) for shard in self.open_shards)

    def at(self, epoch: int) -> "Plan":
        """Gives the plan for this epoch. That is another plan only if a source gained files during the run."""
        return self

    def onwards(self, cursor: Cursor) -> Route:
        """Gives the route that starts at the cursor's window and goes on through all later epochs."""
        return Route(self, cursor, self.window_at)

    def epochs(self, first: int, stop: int, repacking: Repacking | None = None) -> Route:
        """Gives the route through all windows of the epochs from `first` up to `stop`."""

        def at(cursor: Cursor, ahead: int) -> PlannedWindow | None:
            return self.window_at(cursor, ahead) if cursor.epoch < stop else None

        return Route(self, Cursor(first, repacking=repacking), at)

    def windows(self, epoch: int, first: int = 0, readers: Readers | None = None) -> Iterator[Window]:
        """Yields an epoch's windows from number `first` on, as `Route.windows` does."""
        return replace(self.epochs(epoch, epoch + 1), start=Cursor(epoch, first)).windows(readers)
