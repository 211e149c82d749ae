"""`raypipe check`: reading and tokenizing everything, and going on after each fault."""

import json
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, pairwise
from threading import Event
from typing import NamedTuple

import numpy as np

from raypipe.cli.dry_run import DryRun
from raypipe.cli.sampling import task_of
from raypipe.config import Config, OrderConfig, SourceConfig
from raypipe.errors import DataError, RaypipeError, RecordError, StorageError, UnavailableError, printable
from raypipe.formats.records import ReadSettings
from raypipe.plan.pieces import Pieces, PieceTable
from raypipe.plan.tasks import Task
from raypipe.sources.cataloguing import is_as_in_a_run, skips_files
from raypipe.sources.source import Source, check_blocklists, open_source, source_name
from raypipe.stages import TO_DOCUMENTS, run_stages
from raypipe.stages.columns import as_dicts
from raypipe.stages.context import TaskContext
from raypipe.stages.held_out import HeldOutSamples
from raypipe.stages.metadata import Metadata
from raypipe.stages.opening import complete_metadata, open_sources
from raypipe.stages.packing import fit
from raypipe.stages.trial import lenient, try_records, try_selection
from raypipe.util.arrays import Array, offsets_of, offsets_of_equal
from raypipe.util.documents import Documents
from raypipe.util.machine import count_cores
from raypipe.util.progress import progress_bar
from raypipe.util.report import Report
from raypipe.util.threads import cancellable, check_unset

_TRIED_RUNS = 16
_TASK_BYTES = 2**22
"""Small pieces are checked together up to about this size, because each task costs some hundred calls."""
_PLANNED_PIECES = 2**14


@dataclass(frozen=True)
class Finding:
    """One fault that the check found."""

    source: str
    file: str | None
    """The file is None for a fault of the whole source."""
    record: int | None
    """The record is None for a fault of the whole file, or of a part of it."""
    message: str
    skipped: bool = False
    """Whether a run would skip the fault, because of `on_error: skip`."""


@dataclass(frozen=True)
class CheckResult:
    """What checking all of a pipeline's data found."""

    ok: bool
    files: int
    """The number of files that could be opened."""
    samples: int
    tokens: int | None
    """The tokens in rows. They and `left_out` are None where a fault would stop a run."""
    left_out: dict[str, int] | None
    faults: list[Finding]


class _Outcome(NamedTuple):
    shard: int
    is_held_out: bool
    tokens: int
    report: Report
    error: DataError | None = None
    """An error that no setting skips."""


def check_data(config: Config, parallelism: int | None = None) -> CheckResult:
    faults: set[Finding] = set()

    def note(source: str, error: RaypipeError, file: str | None, skips: bool = False) -> None:
        record = error.record if isinstance(error, RecordError) else None
        faults.add(Finding(source, file, record, str(error), skips and not isinstance(error, UnavailableError)))

    # All data is read anyway, and counted pieces can be checked side by side. Skipping lets the check go on after a
    # fault.
    skipping = tuple(source.model_copy(update={"on_error": "skip"}) for source in config.sources)
    sources, as_given = list[Source](), list[SourceConfig]()
    for settings, given in zip(skipping, config.sources):
        before, note_here = len(faults), partial(note, source_name(settings))
        try:
            on_fault = partial(note_here, skips=skips_files(given))
            opened = open_source(ReadSettings.of(config, settings), on_fault, count_all=True)
            sources.append(try_selection(opened, config))
            as_given.append(given)
        except StorageError:
            raise
        except RaypipeError as error:
            if len(faults) == before or not isinstance(error, DataError):  # Bad files explain a lack of samples.
                note_here(error, None)
    if all(fault.skipped for fault in faults):  # Or the file that an entry names may be among those that failed.
        check_blocklists(sources)
    for source in sources:
        faults.update(_find_unsteady(source, config))
    owners = {shard.file.url: source.name for source in sources for shard in source.shards}
    checked = config.model_copy(update={"sources": tuple(as_given)})
    metadata = complete_metadata(checked, sources, lambda error, file: note(owners[file], error, file))
    dry_run = None
    if all(fault.skipped for fault in faults):  # Before the long part, as it checks the settings.
        is_reusable = all(is_as_in_a_run(source.catalog, source.config) for source in sources)
        dry_run = DryRun(config, metadata if is_reusable else None)

    tokens = [0] * len(sources)
    left_out = Counter(tail_tokens=sum(shard.tail_tokens for shard in metadata.shards))
    for outcome in _try_all(metadata, config.order, parallelism or count_cores()):
        number = metadata.source_numbers[outcome.shard]
        if not outcome.is_held_out:
            tokens[number] += outcome.tokens
            left_out += outcome.report.left_out
        name, file = sources[number].name, metadata.shards[outcome.shard].file.url
        skips = as_given[number].on_error == "skip"
        faults.update(
            Finding(name, metadata.shards[one.file].file.url, one.record, one.message, skips)
            for one in outcome.report.faults
        )
        if outcome.error:
            note(name, outcome.error, file)
    if all(fault.skipped for fault in faults) and (config.is_mixture or not any(tokens)):
        for name in [source.name for source, count in zip(sources, tokens) if not count]:
            note(name, DataError(f"Source {name!r} has no rows: all of its samples are empty or left out."), None)

    samples = sum(shard.num_samples for shard in metadata.shards)
    listed = sorted(faults, key=lambda f: (f.source, f.file or "", -1 if f.record is None else f.record, f.message))
    if dry_run and all(fault.skipped for fault in faults):
        with dry_run:
            dry_run.deal(1)  # Sound data may still be too little for a step.
        if any(source.fraction < 1 for source in config.sources):
            open_sources(config)  # Counting parses a file's first records, even those that are not sampled.
        return CheckResult(True, len(metadata.shards), samples, sum(tokens), dict(+left_out), listed)
    return CheckResult(False, len(metadata.shards), samples, None, None, listed)


def _find_unsteady(source: Source, config: Config) -> Iterator[Finding]:
    """Finds the first of some records for which a transform gives something else when it is called again."""

    def results() -> dict[tuple[str, int], str]:
        tried = islice(try_records(source, config, lenient(source)), _TRIED_RUNS if source.config.transform else 0)
        return {
            (slice_.contents.file.url, record): json.dumps(result, default=_spell, skipkeys=True)
            for slice_, records, parsed in tried
            for record, result in zip(records.tolist(), as_dicts(parsed))
        }

    first, second = results(), results()
    for file, record in [place for place in first | second if first.get(place) != second.get(place)][:1]:
        message = (
            f"{printable(file)}, record {record}, gives two results when the transform {source.config.transform} is "
            "called twice, so ranks and resumes would disagree. Draw its chance from the seed that it is given."
        )
        yield Finding(source.name, file, record, message)


def _spell(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else str(value)


def _try_all(metadata: Metadata, order: OrderConfig, parallelism: int) -> Iterator[_Outcome]:
    table = PieceTable(metadata.shards, range(len(metadata.shards)), order.window_bytes)
    validating = [replace(one, config=one.config.validation()) for one in metadata.sources]
    held = replace(metadata, sources=validating, held_out=HeldOutSamples())
    held_tasks = [
        (held, task)
        for number, source in enumerate(held.sources)
        for window in (held.stored_order(number, order).windows(0) if source.held_out else ())
        for task in window.tasks
    ]
    pieces = ((metadata, task_of(some, order)) for some in _in_groups(table, np.array(metadata.source_numbers)))
    tasks, total = chain(pieces, held_tasks), len(table) + sum(len(task.pieces) for _, task in held_tasks)
    pool, over = ThreadPoolExecutor(parallelism, "raypipe-check"), Event()
    try_task = cancellable(partial(_try_pieces, order), partial(check_unset, over))
    # `map` would make a future for every piece of the corpus at once.
    under_way, done = deque[tuple[Future[list[_Outcome]], int]](), 0
    try:
        with progress_bar("Checking pieces", total) as report:
            while done < total:
                for its, task in islice(tasks, 4 * parallelism - len(under_way)):
                    under_way.append((pool.submit(try_task, its, task), len(task.pieces)))
                outcomes, count = under_way.popleft()
                yield from outcomes.result()
                report(done := done + count)
    finally:
        over.set()
        pool.shutdown(cancel_futures=True)


def _in_groups(table: PieceTable, source_numbers: Array) -> Iterator[Pieces]:
    """Gives all pieces, in runs that are of one source."""
    for first in range(0, len(table), _PLANNED_PIECES):
        pieces = table[np.arange(first, min(first + _PLANNED_PIECES, len(table)))]
        groups = offsets_of(pieces.sizes)[:-1] // _TASK_BYTES + source_numbers[pieces.shards]
        yield from (pieces[start:stop] for start, stop in pairwise(offsets_of_equal(groups).tolist()))


def _try_pieces(order: OrderConfig, metadata: Metadata, task: Task) -> list[_Outcome]:
    """Checks some pieces as one task. An error hides what follows it, so after one they are tried one by one."""
    outcome, pieces = _try_task(metadata, task), task.pieces
    if not outcome.error or outcome.is_held_out or len(pieces) == 1:
        return [outcome]
    return [_try_task(metadata, task_of(pieces[piece : piece + 1], order)) for piece in range(len(pieces))]


def _try_task(metadata: Metadata, task: Task) -> _Outcome:
    shard, is_held_out = task.pieces.shards[0], metadata.sources[0].config.is_validation
    shortest = task if is_held_out else replace(task, seq_len=min(metadata.config.packing.lengths))
    try:
        found: Documents = run_stages(TaskContext(metadata, shortest), (*TO_DOCUMENTS, fit))
    except StorageError:
        raise  # It says nothing of the data, and every further piece would wait as long.
    except DataError as error:
        return _Outcome(shard, is_held_out, 0, Report(), error)
    return _Outcome(shard, is_held_out, len(found.tokens), found.report)
