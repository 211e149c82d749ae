"""The one scheduler for counting files, which serves both a loader's start and `raypipe index`."""

import json
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import mul
from typing import TYPE_CHECKING, Protocol

from raypipe.errors import OnFault, RaypipeError, StorageError, refuse
from raypipe.formats.records import ReadSettings
from raypipe.formats.registry import likely_reader, open_reader
from raypipe.formats.scans import scan_key, through_cache
from raypipe.sources.counted import Count, count_file, count_reader
from raypipe.sources.discovery import source_name
from raypipe.sources.estimate import Status, counting_seconds
from raypipe.sources.shard import Shard
from raypipe.storage.files import File
from raypipe.storage.pinned import PinnedFile
from raypipe.util.cache import recall, remember
from raypipe.util.pool import Pool
from raypipe.util.progress import Report
from raypipe.util.threads import READ_THREADS, cancellable, in_parallel

if TYPE_CHECKING:
    from rich.progress import Progress

TICK_SECONDS = 0.5
WORTH_SHARING_SECONDS = 10.0
"""Less work than this is done here before other processes would have started."""
_MEASURED_TICKS = 2
"""An estimate of the time left rests on at least so many ticks."""
_BATCH_FILES, _BATCH_SCAN_BYTES, _BATCHES_A_WORKER = 256, 2**28, 4

Batch = dict[int, File]
"""A batch holds files by their numbers in the source."""
Counts = dict[int, Count | None]
"""A file that failed has None. Whoever asked then tries it, and so meets the error in its own process."""


class Workers(Protocol):
    """Other processes that can count."""

    @property
    def size(self) -> int:
        """The number of batches that they work on at once."""

    def map(self, count: Callable[[Batch], Counts], batches: list[Batch]) -> Generator[Counts, None, None]:
        """Gives the results in any order, and empty ones in between while it waits."""


class ThisProcess:
    """It stands in for workers where there are none, and counts on threads."""

    size = 1

    def map(self, count: Callable[[Batch], Counts], batches: list[Batch]) -> Generator[Counts, None, None]:
        yield from map(count, batches)


@dataclass(frozen=True)
class Counting:
    """One of these serves a start with all of its sources. `tell` hears how slow work goes."""

    tell: Callable[[Status], object] = lambda status: None
    workers: Workers | None = None
    may_warn: bool = True
    since: float = field(default_factory=time.monotonic)

    def count(self, files: Batch, settings: ReadSettings, on_fault: OnFault) -> dict[int, Shard | None]:
        """Counts on threads of this process, and hands the rest to the workers once that proves to be slow."""
        job = _Job(self, files, settings, on_fault)
        if not job.count_here(list(files), may_give_up=self.workers is not None):
            job.share()
        return job.shards

    def count_to_save(self, files: Batch, settings: ReadSettings, save: Callable[[dict[int, Count]], object]) -> None:
        """Counts on the workers, with the samples that a manifest needs. `save` is given the counts as they come."""
        _Job(self, files, settings, refuse, save).share()


class _Job:
    def __init__(
        self,
        counting: Counting,
        files: Batch,
        settings: ReadSettings,
        on_fault: OnFault,
        save: Callable[[dict[int, Count]], object] | None = None,
    ) -> None:
        self._counting, self._files, self._settings, self._on_fault = counting, files, settings, on_fault
        self._save, self._ticks = save, 0
        self._shares = dict.fromkeys(files, 0.0)
        """For each file, the share of it that is counted."""
        self.shards: dict[int, Shard | None] = {}

    def _left(self) -> list[int]:
        return [number for number in self._files if number not in self.shards]

    def count_here(self, numbers: list[int], may_give_up: bool = False) -> bool:
        """Gives False if it gave up, because the rest is worth sharing. Of several bad files, the first is blamed."""
        waiting, errors, limit = iter(numbers), dict[int, BaseException](), max(numbers, default=0)

        def check_wanted(number: int) -> None:
            if number > limit:
                raise CancelledError

        def report(number: int, done_bytes: int) -> None:
            check_wanted(number)
            self._shares[number] = done_bytes / max(self._files[number].size, 1)

        def work() -> None:
            nonlocal limit
            while (number := next(waiting, None)) is not None and number <= limit:
                try:
                    open_file = cancellable(self._open, partial(check_wanted, number))
                    self.shards[number] = open_file(self._files[number], partial(report, number))
                    self._shares[number] = 1.0
                except BaseException as error:
                    errors[number], limit = error, min(limit, number)

        pool = Pool(READ_THREADS, "raypipe-open")
        try:
            threads = [pool.submit(work) for _ in numbers[:READ_THREADS]]
            while not all(thread.ended.wait(TICK_SECONDS) for thread in threads):
                left = self._seconds_left()
                if may_give_up and not errors and left and (ways := self._ways_to_share(left)):
                    self._tell(left / ways)
                    return False
                self._tell(left if len(numbers) == len(self._files) else None)
        finally:
            limit = -1
            pool.close()
        if errors:
            raise errors[min(errors)]
        return True

    def share(self) -> None:
        workers, settings = self._counting.workers, self._settings
        assert workers
        if not self._save:  # What was scanned here is not in the cache of another node.
            self.count_here([number for number in self._left() if _is_cached(self._files[number], settings)])
        size, since, done = workers.size, time.monotonic(), 0
        batches = _in_batches({number: self._files[number] for number in self._left()}, settings, size)
        count = partial(_count_batch, settings=settings, take_samples=bool(self._save))
        with closing(workers.map(count, batches)) as results:
            for counts in results:
                self._keep({number: found for number, found in counts.items() if found})
                failed = [number for number, found in counts.items() if not found]
                if self._save:
                    self._keep({number: count_file(self._files[number], settings, True) for number in failed})
                    continue
                self.count_here(failed)
                # Batches end in bursts, so those under way count as done. The warning is then late and not false.
                done += bool(counts)
                self._tell((time.monotonic() - since) * max(len(batches) / (done + size) - 1, 0))

    def _keep(self, counts: dict[int, Count]) -> None:
        if self._save and counts:
            self._save(counts)
            return
        for number, count in counts.items():
            file = self._files[number]
            if count.scan:
                remember(scan_key(file, self._settings), json.loads(count.scan))
            self.shards[number] = Shard(file, self._settings, count) if count.layout else None
            self._shares[number] = 1.0

    def _open(self, file: File, report: Report) -> Shard | None:
        settings = self._settings
        try:
            if isinstance(file, PinnedFile):
                file = file.current()
            if (reader := open_reader(file, settings)) is None:
                return None
            return Shard(file, settings, count_reader(reader, through_cache(file, settings, report)), reader=reader)
        except StorageError:
            raise  # Every further file would wait as long.
        except RaypipeError as error:
            self._on_fault(error, file.url)
            return None

    def _ways_to_share(self, seconds_left: float) -> int:
        """Gives 0 if sharing would gain nothing."""
        if not self._counting.workers or seconds_left < WORTH_SHARING_SECONDS:
            return 0
        ways = min(self._counting.workers.size, len(self._files) - len(self.shards))
        return ways if ways > 1 else 0

    def _seconds_left(self) -> float | None:
        """Each file weighs as much as it is expected to take, and rich measures how fast that weight is done."""
        (task,), self._ticks = self._progress.tasks, self._ticks + 1
        self._progress.update(task.id, completed=self._done(self._weights))
        return task.time_remaining if self._ticks > _MEASURED_TICKS else None

    @cached_property
    def _weights(self) -> list[float]:
        return [counting_seconds(file, self._settings.source) for file in self._files.values()]

    @cached_property
    def _sizes(self) -> list[int]:
        return [file.size for file in self._files.values()]

    @cached_property
    def _progress(self) -> "Progress":
        from rich.progress import Progress

        (progress := Progress(disable=True)).add_task("", total=sum(self._weights))
        return progress

    def _done(self, amounts: Iterable[float]) -> float:
        return sum(map(mul, amounts, self._shares.values()))

    def _tell(self, seconds_left: float | None) -> None:
        is_known = seconds_left is not None and self._counting.may_warn
        seconds = time.monotonic() - self._counting.since + (seconds_left or 0) if is_known else None
        name = source_name(self._settings.source)
        self._counting.tell(Status(name, int(self._done(self._sizes)), sum(self._sizes), seconds))


def _count_batch(batch: Batch, settings: ReadSettings, take_samples: bool) -> Counts:
    def attempt(file: File) -> Count | None:
        try:
            return count_file(file, settings, take_samples)
        except StorageError:
            raise
        except RaypipeError:
            return None

    return dict(zip(batch, in_parallel(attempt, batch.values())))


def _in_batches(files: Batch, settings: ReadSettings, workers: int) -> list[Batch]:
    most, batches, room = min(-(-len(files) // (_BATCHES_A_WORKER * workers)), _BATCH_FILES), list[Batch](), 0
    for number, file in files.items():
        if room <= 0 or len(batches[-1]) == most:
            batches.append({})
            room = _BATCH_SCAN_BYTES
        batches[-1][number] = file
        room -= _scanned_bytes(file, settings)
    return batches


def _scanned_bytes(file: File, settings: ReadSettings) -> int:
    reader = likely_reader(file, settings.source)
    return reader.scanned_bytes(file, settings.source) if reader else 0


def _is_cached(file: File, settings: ReadSettings) -> bool:
    return bool(_scanned_bytes(file, settings) and recall(scan_key(file, settings)))
