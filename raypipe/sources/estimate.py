"""How long counting a source will take, and telling the user how far it has come."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from raypipe.config import SourceConfig
from raypipe.formats.registry import likely_reader
from raypipe.storage.files import File
from raypipe.storage.names import is_compressed
from raypipe.util.progress import Report, progress_bar

logger = logging.getLogger(__name__)

LONG_START_SECONDS = 60.0
_SCANNED_BYTES_A_SECOND, _COMPRESSION_RATIO = 250e6, 3.5
_OPENING_SECONDS = 0.001, 0.01
"""Opening a local file takes the first. One of many remote files that are opened at once takes the second."""
_HUB_OPENING_SECONDS = 0.05
"""The hub limits requests, so that opening more than about a thousand files makes for a long start."""


class Status(NamedTuple):
    source: str
    done_bytes: int
    total_bytes: int
    seconds: float | None
    """How long the whole start will have taken. It is None until that is known, and where no setting would help."""


def counting_seconds(file: File, source: SourceConfig) -> float:
    """Estimates roughly, from the listing alone, how long it takes to count a file."""
    reader = likely_reader(file, source)
    scanned = reader.scanned_bytes(file, source) if reader else 0
    decoded = scanned * _COMPRESSION_RATIO if scanned and is_compressed(file.name) else scanned
    opening = _HUB_OPENING_SECONDS if file.commit else _OPENING_SECONDS[bool(file.scheme)]
    return opening + decoded / _SCANNED_BYTES_A_SECOND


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
