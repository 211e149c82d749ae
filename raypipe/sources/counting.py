"""Counting a source's files: on threads of this process, and on a cluster once that proves to be slow."""

import json
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from typing import Protocol

from raypipe.errors import OnFault, RaypipeError, StorageError
from raypipe.formats.detect import FINDERS, format_by_name, open_shard
from raypipe.formats.records import ReadSettings
from raypipe.formats.scans import scan_key, through_cache
from raypipe.sources.counted import Count, CountedShard, count_file
from raypipe.sources.estimate import Status, Tally
from raypipe.sources.shard import Shard
from raypipe.storage.files import File
from raypipe.storage.pinned import PinnedFile
from raypipe.util.cache import recall, remember
from raypipe.util.progress import Report
from raypipe.util.threads import READ_THREADS, cancellable, in_parallel

TICK_SECONDS = 0.5
WORTH_SHARING_SECONDS = 10.0
"""Less work than this is done here before other processes would have started."""
_BATCH_FILES, _BATCH_SCAN_BYTES, _BATCHES_A_WORKER = 256, 2**28, 4

Batch = dict[int, File]
"""Files by their numbers in the source."""
Counts = dict[int, Count | None]
"""None for a file that failed. Whoever asked then tries it, and so meets the error in its own process."""


class Workers(Protocol):
    """Other processes that can count."""

    @property
    def size(self) -> int:
        """How many batches they work on at once."""

    def map(self, count: Callable[[Batch], Counts], batches: list[Batch]) -> Generator[Counts, None, None]:
        """The results in any order, with empty ones in between while there is none."""


def count_batch(batch: Batch, settings: ReadSettings, take_samples: bool) -> Counts:
    def attempt(file: File) -> Count | None:
        try:
            return count_file(file, settings, take_samples)
        except StorageError:
            raise
        except RaypipeError:
            return None

    return dict(zip(batch, in_parallel(attempt, batch.values())))


def in_batches(files: Batch, settings: ReadSettings, workers: int) -> list[Batch]:
    most, batches, room = min(-(-len(files) // (_BATCHES_A_WORKER * workers)), _BATCH_FILES), list[Batch](), 0
    for number, file in files.items():
        if room <= 0 or len(batches[-1]) == most:
            batches.append({})
            room = _BATCH_SCAN_BYTES
        batches[-1][number] = file
        room -= file.size * _needs_scan(file, settings)
    return batches


def _needs_scan(file: File, settings: ReadSettings) -> bool:
    named = format_by_name(file.name) if settings.source.format == "auto" else settings.source.format
    return named in (*FINDERS, "arrow") or bool(settings.source.separator)


class Counting:
    """Serves one start, with all of its sources."""

    def __init__(self, tell: Callable[[Status], object] = lambda status: None, workers: Workers | None = None) -> None:
        self.tell, self.workers, self.since = tell, workers, time.monotonic()

    def open_all(self, name: str, files: list[File], settings: ReadSettings, on_fault: OnFault) -> list[Shard | None]:
        job = _Job(self, name, files, settings, on_fault)
        if not job.open_here(list(range(len(files))), may_give_up=self.workers is not None):
            assert self.workers
            job.share(self.workers)
        return [job.shards[number] for number in range(len(files))]


class _Job:
    def __init__(
        self, counting: Counting, name: str, files: list[File], settings: ReadSettings, on_fault: OnFault
    ) -> None:
        self._counting, self._name, self._files = counting, name, files
        self._settings, self._on_fault = settings, on_fault
        self._tally = Tally([file.size for file in files])
        self.shards: dict[int, Shard | None] = {}

    def open_here(self, numbers: list[int], may_give_up: bool = False) -> bool:
        """False if it gave up, because the rest is worth sharing. Of several bad files, the first is blamed."""
        waiting, errors, limit = iter(numbers), dict[int, BaseException](), len(self._files)

        def check_wanted(number: int) -> None:
            if number > limit:
                raise CancelledError

        def report(number: int, done_bytes: int) -> None:
            check_wanted(number)
            self._tally.note_scan(number, done_bytes)

        def work() -> None:
            nonlocal limit
            while (number := next(waiting, None)) is not None and number <= limit:
                try:
                    open_file = cancellable(self._open, partial(check_wanted, number))
                    self.shards[number] = open_file(self._files[number], partial(report, number))
                    self._tally.note_file(number)
                except BaseException as error:
                    errors[number], limit = error, min(limit, number)

        pool = ThreadPoolExecutor(READ_THREADS, "raypipe-open")
        try:
            threads = [pool.submit(work) for _ in numbers[:READ_THREADS]]
            while wait(threads, TICK_SECONDS).not_done:
                left = self._tally.seconds_left()
                if may_give_up and not errors and (ways := self._ways_to_share(left)):
                    self._tell((left or 0) / ways)
                    return False
                self._tell(left if len(numbers) == len(self._files) else None)
        finally:
            limit = -1
            pool.shutdown()
        if errors:
            raise errors[min(errors)]
        return True

    def share(self, workers: Workers) -> None:
        files, settings = self._files, self._settings
        rest = {number: file for number, file in enumerate(files) if number not in self.shards}
        # What was scanned here is not in the cache of another node.
        known = [n for n, file in rest.items() if _needs_scan(file, settings) and recall(scan_key(file, settings))]
        self.open_here(known)
        size, since, done = workers.size, time.monotonic(), 0
        batches = in_batches({n: file for n, file in rest.items() if n not in self.shards}, settings, size)
        with closing(workers.map(partial(count_batch, settings=settings, take_samples=False), batches)) as results:
            for counts in results:
                self.open_here(list(self._keep(counts)))
                # Batches end in bursts, so those under way count as done. The warning is then late and not false.
                done += bool(counts)
                self._tell((time.monotonic() - since) * max(len(batches) / (done + size) - 1, 0))

    def _keep(self, counts: Counts) -> Iterator[int]:
        """Gives the numbers of those that failed."""
        for number, count in counts.items():
            file = self._files[number]
            if count is None:
                yield number
                continue
            if count.scan:
                remember(scan_key(file, self._settings), json.loads(count.scan))
            self.shards[number] = CountedShard(file, count, self._settings) if count.layout else None
            self._tally.note_file(number)

    def _ways_to_share(self, seconds_left: float | None) -> int:
        """0 if sharing would gain nothing."""
        if not self._counting.workers or seconds_left is None or seconds_left < WORTH_SHARING_SECONDS:
            return 0
        ways = min(self._counting.workers.size, len(self._files) - len(self.shards))
        return ways if ways > 1 else 0

    def _open(self, file: File, report: Report) -> Shard | None:
        try:
            if isinstance(file, PinnedFile):
                file = file.current()
            return open_shard(file, self._settings, through_cache(file, self._settings, report))
        except StorageError:
            raise  # Every further file would wait as long.
        except RaypipeError as error:
            self._on_fault(error, file.url)
            return None

    def _tell(self, seconds_left: float | None) -> None:
        is_known = seconds_left is not None and not self._settings.source.was_streamed
        seconds = time.monotonic() - self._counting.since + (seconds_left or 0) if is_known else None
        tally = self._tally
        self._counting.tell(Status(self._name, tally.done_bytes, tally.total_bytes, seconds))
