"""`raypipe check`: reading and tokenizing everything, and going on after each fault."""

import os
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from raypipe.cli.bad_records import find_bad_records
from raypipe.cli.dry_run import DryRun
from raypipe.cli.sampling import task_of
from raypipe.config import Config
from raypipe.errors import DataError, RaypipeError, RecordError
from raypipe.loader.notices import warnings_among
from raypipe.plan.pieces import Pieces, PieceTable
from raypipe.read.shard import ReadSettings
from raypipe.read.source import Source, open_source, source_name
from raypipe.stages import run_stages
from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import Metadata, complete_metadata
from raypipe.util.progress import progress_bar


@dataclass(frozen=True)
class Fault:
    source: str
    file: str | None
    """None for a fault of the whole source."""
    record: int | None
    """None for a fault of the whole file, or of a part of it."""
    message: str


@dataclass(frozen=True)
class CheckResult:
    ok: bool
    files: int
    """Those that could be opened."""
    samples: int
    tokens: int | None
    """In rows. None where there are faults, and so is `left_out`."""
    left_out: dict[str, int] | None
    faults: list[Fault]
    warnings: list[str]


class _Outcome(NamedTuple):
    shard: int
    tokens: int
    left_out: Counter[str]
    errors: list[DataError]
    notices: dict[str, str]


def check_data(config: Config, parallelism: int | None = None) -> CheckResult:
    faults: set[Fault] = set()

    def note(source: str, error: RaypipeError, file: str | None) -> None:
        faults.add(Fault(source, file, error.record if isinstance(error, RecordError) else None, str(error)))

    sources: list[Source] = []
    as_given, config = config, config.counted()  # All is read anyway, and pieces can be checked side by side.
    for settings in config.sources:
        before, note_here = len(faults), partial(note, source_name(settings))
        try:
            sources.append(open_source(ReadSettings.of(config, settings), note_here))
        except RaypipeError as error:
            if len(faults) == before or not isinstance(error, DataError):  # Bad files explain a lack of samples.
                note_here(error, None)
    for source in sources:
        for doubt in source.doubts:
            note(source.name, DataError(doubt.message), None)
    owners = {shard.file.url: source.name for source in sources for shard in source.shards}
    metadata = complete_metadata(config, sources, lambda error, file: note(owners[file], error, file))
    # Before the long part, as it checks the settings.
    dry_run = None if faults else DryRun(as_given, metadata if as_given == config else None)

    tokens, notices = [0] * len(sources), dict[str, str]()
    left_out = Counter(tail_tokens=sum(shard.tail_tokens for shard in metadata.shards))
    for outcome in _try_all(metadata, config.order.window_bytes, parallelism or os.cpu_count() or 1):
        number = metadata.source_numbers[outcome.shard]
        tokens[number] += outcome.tokens
        left_out += outcome.left_out
        notices = outcome.notices | notices
        for found in outcome.errors:
            note(sources[number].name, found, metadata.shards[outcome.shard].file.url)
    if not faults and (config.is_mixture or not any(tokens)):
        for name in [source.name for source, count in zip(sources, tokens) if not count]:
            note(name, DataError(f"Source {name!r} has no rows: all of its samples are empty or left out."), None)

    samples = sum(shard.num_samples for shard in metadata.shards)
    warnings = sorted(warnings_among(notices).values())
    if dry_run and not faults:
        with dry_run:
            dry_run.deal(1)  # Sound data may still be too little for a step.
        return CheckResult(True, len(metadata.shards), samples, sum(tokens), dict(+left_out), [], warnings)
    listed = sorted(faults, key=lambda f: (f.source, f.file or "", -1 if f.record is None else f.record, f.message))
    return CheckResult(False, len(metadata.shards), samples, None, None, listed, warnings)


def _try_all(metadata: Metadata, window_bytes: int, parallelism: int) -> Iterator[_Outcome]:
    table = PieceTable(metadata.shards, range(len(metadata.shards)), window_bytes)
    pool = ThreadPoolExecutor(parallelism, "raypipe-check")
    # `map` would make a future for every piece of the corpus at once.
    under_way: deque[Future[_Outcome]] = deque()
    try:
        with progress_bar("Checking pieces", len(table)) as report:
            for done in range(len(table)):
                for number in range(done + len(under_way), min(done + 4 * parallelism, len(table))):
                    under_way.append(pool.submit(_try_piece, metadata, table[np.array([number])]))
                yield under_way.popleft().result()
                report(done + 1)
    finally:
        pool.shutdown(cancel_futures=True)


def _try_piece(metadata: Metadata, piece: Pieces) -> _Outcome:
    try:
        block = run_stages(TaskContext(metadata, task_of(piece)))
    except DataError as error:
        return _Outcome(piece.shards[0], 0, Counter(), find_bad_records(metadata, piece, error), {})
    return _Outcome(piece.shards[0], int(block.count_tokens().sum()), block.left_out, [], block.notices)
