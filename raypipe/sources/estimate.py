"""How far the counting of a source has come, how long the rest will take, and telling the user both."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock
from typing import NamedTuple

from raypipe.util.progress import Report, progress_bar

logger = logging.getLogger(__name__)

LONG_START_SECONDS = 60.0
MEASURED_SECONDS = 1.0
"""The least that an estimate rests on."""


class Status(NamedTuple):
    source: str
    done_bytes: int
    total_bytes: int
    seconds: float | None
    """How long the whole start will have taken. None until that is known, and where no setting would help."""


class Tally:
    """Threads note their work here. A scan's time goes by its bytes, and that of other work by files."""

    def __init__(self, sizes: list[int]) -> None:
        self._sizes, self.total_bytes, self._lock = sizes, sum(sizes), Lock()
        self._scans: dict[int, int] = {}
        """The bytes done of those under way."""
        self._files = self._done_bytes = self._scanned_bytes = 0
        self._first_look: tuple[float, int, int] | None = None

    @property
    def done_bytes(self) -> int:
        with self._lock:
            return self._done_bytes + sum(self._scans.values())

    def note_scan(self, number: int, done_bytes: int) -> None:
        with self._lock:
            self._scans[number] = done_bytes

    def note_file(self, number: int) -> None:
        with self._lock:
            self._files, self._done_bytes = self._files + 1, self._done_bytes + self._sizes[number]
            self._scanned_bytes += self._sizes[number] * (self._scans.pop(number, None) is not None)

    def seconds_left(self) -> float | None:
        """The rate is measured from the first call that sees work done, as imports slow the time before it."""
        with self._lock:
            files, scanned = self._files, self._scanned_bytes + sum(self._scans.values())
            under_way = sum(self._sizes[number] for number in self._scans)
            # Of the files still to come, as many will be in the cache as of those so far.
            share = (self._scanned_bytes + under_way) / max(self._done_bytes + under_way, 1)
        if self._first_look is None:
            self._first_look = (time.monotonic(), files, scanned) if files or scanned else None
            return None
        since, files_then, scanned_then = self._first_look
        if under_way:
            done, left = scanned - scanned_then, share * self.total_bytes - scanned
        else:
            done, left = files - files_then, len(self._sizes) - files
        seconds = time.monotonic() - since
        return seconds * left / done if done > 0 and seconds >= MEASURED_SECONDS else None


@contextmanager
def show_counting() -> Iterator[Callable[[Status], None]]:
    """Gives a function that draws a bar for each source, and warns once of a long start."""
    shown: tuple[object, Report] | None = None
    has_warned = False

    def show(status: Status) -> None:
        nonlocal shown, has_warned
        total = -(-status.total_bytes // 10**6)
        if (status.seconds or 0) > LONG_START_SECONDS and not has_warned:
            has_warned = True
            logger.warning(
                "Starting will take about %s, because the %s MB of source %r are being counted. To start at once, "
                "set `stream: true` on a source of tables or text, or give it a `manifest` and run `raypipe index`.",
                *(_spell(status.seconds or 0), f"{total:,}", status.source),
            )
        if not shown or shown[0] != (status.source, total):
            bars.close()
            shown = (status.source, total), bars.enter_context(progress_bar(f"Counting MB of {status.source!r}", total))
        shown[1](status.done_bytes // 10**6)

    with ExitStack() as bars:
        yield show


def _spell(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"
