"""Reading a pipeline's held-out samples before the first step, so that their copies can be left out of training."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from raypipe.config import OrderConfig
from raypipe.errors import ConfigError, DataError, UnavailableError
from raypipe.plan.tasks import Task
from raypipe.sources.copies import real_paths
from raypipe.sources.holdout import HeldOut
from raypipe.sources.source import Source
from raypipe.stages import TO_DOCUMENTS, run_stages
from raypipe.stages.context import TaskContext
from raypipe.stages.held_out import Frame, HeldOutSamples, digest_ids, sketch
from raypipe.stages.metadata import Metadata
from raypipe.stages.selecting import digest_records
from raypipe.util.cache import cached
from raypipe.util.threads import in_parallel

MOST_COMPARED = 100_000
"""With more held-out samples than this, the start takes long enough for the user to choose."""
_WINDOW_BYTES = 2**23
_THREADS = 4


def find_held_out(metadata: Metadata) -> HeldOutSamples:
    if not any(source.config.holdout and not source.config.is_validation for source in metadata.sources):
        return HeldOutSamples()
    holding = [source for source in metadata.sources if source.held_out]
    elsewhere = _through_other_sources(metadata.sources, holding)
    if not (compared := [source for source in holding if source.config.holdout_copies != "keep"]):
        return HeldOutSamples(elsewhere)
    unstated = [source for source in compared if source.config.holdout_copies is None]
    if (count := sum(len(source.held_out or ()) for source in unstated)) > MOST_COMPARED:
        raise ConfigError(
            f"{count:,} samples are held out. To keep their copies out of training, all of them are tokenized before "
            f"the first step, and by default that is done for at most {MOST_COMPARED:,}. Lower the holdout of source "
            f"{max(unstated, key=lambda source: len(source.held_out or ())).name!r}, or set on it `holdout_copies: "
            "remove` to wait for that, or `holdout_copies: keep` to leave out only the held-out records themselves."
        )
    held = _reading_held_out(metadata, compared)
    tokenizer, has_transforms = metadata.tokenizer, any(source.config.transform for source in metadata.sources)
    frame = Frame(tokenizer.bos_id, tokenizer.eos_id) if tokenizer else Frame()
    describe = partial(_describe_all, held, frame, has_transforms)
    # The cache cannot tell that a transform's code was edited.
    is_cached = not any(source.config.transform for source in compared)
    sketches, digests, stored = (
        cached(["held out", held.id, frame, has_transforms], describe) if is_cached else describe()
    )
    # A chunk is an arbitrary cut of a token file, so only another chunk can be its copy.
    has_chunks = any(metadata.encoder(source).is_chunks for source in compared)
    encoders = map(metadata.encoder, metadata.sources)
    numbers = [number for number, encoder in enumerate(encoders) if has_chunks or not encoder.is_chunks]
    return HeldOutSamples(elsewhere, frozenset(numbers), frame, sketches, frozenset(digests), frozenset(stored))


def find_held_out_records(metadata: Metadata) -> HeldOutSamples:
    """Does the work of `find_held_out` where there is no tokenizer yet, so that copies are known by what they store."""
    holding = [source for source in metadata.sources if source.held_out and not source.config.is_validation]
    if not holding:
        return HeldOutSamples()
    held = _reading_held_out(metadata, [source for source in holding if source.config.holdout_copies != "keep"])
    digests = in_parallel(lambda task: list(_stored_digests(held, task)), _tasks_of(held), _THREADS)
    elsewhere = _through_other_sources(metadata.sources, holding)
    return HeldOutSamples(elsewhere, stored_digests=frozenset(digest for its in digests for digest in its))


def _reading_held_out(metadata: Metadata, sources: list[Source]) -> Metadata:
    """A bad record among the held-out samples is skipped here, and left for the validation that needs it.

    A blocked record is read, so that blocking it does not let its copies into training and move the other rows.
    """
    update = {"on_error": "skip", "blocklist": None}
    skipping = [replace(one, config=one.config.model_copy(update=update)) for one in sources]
    return replace(metadata, sources=[source.validation() for source in skipping])


def _tasks_of(held: Metadata) -> list[Task]:
    order = OrderConfig(seed=held.config.order.seed, window_bytes=_WINDOW_BYTES)
    windows = (window for number in range(len(held.sources)) for window in held.stored_order(number, order).windows(0))
    return [task for window in windows for task in window.tasks]


def _through_other_sources(sources: list[Source], holding: list[Source]) -> dict[int, list[HeldOut]]:
    found = defaultdict[int, list[HeldOut]](list)
    for number, source in enumerate(sources if len(sources) > 1 else ()):
        shards = {path: shard for shard, path in enumerate(_real_paths(source))}
        for other in holding:
            assert other.held_out
            if other is source:
                continue
            paths = _real_paths(other, other.held_out.shards.tolist())
            if held_out := other.held_out.moved(np.array([shards.get(path, -1) for path in paths])):
                _check_same_records(source, other)
                found[number].append(held_out)
    return dict(found)


def _real_paths(source: Source, shards: list[int] | None = None) -> list[str]:
    files = [source.shards[number].file for number in (range(len(source.shards)) if shards is None else shards)]
    return list(map(real_paths(files).__getitem__, files))


def _check_same_records(source: Source, other: Source) -> None:
    for name in "separator", "dtype":
        if getattr(source.config, name) != getattr(other.config, name):
            raise ConfigError(
                f"Source {source.name!r} reads files from which {other.name!r} holds samples out, but with another "
                f"{name}, so it would train on them. Give both the same {name}, or exclude those files from one."
            )


def _describe_all(held: Metadata, frame: Frame, with_stored: bool) -> list[list[int]]:
    """Gives the sketches and the digests of the held-out samples' ids, and the digests of their stored records."""

    def describe(task: Task) -> list[list[int]]:
        sketches, digests = list[int](), list[int]()
        for documents in filter(len, run_stages(TaskContext(held, task), TO_DOCUMENTS).values()):
            starts, lengths = frame.inside(documents)
            sketches += sketch(documents.tokens, starts, lengths).tolist()
            digests += digest_ids(documents.tokens, starts, lengths)
        return [sketches, digests, list(_stored_digests(held, task)) if with_stored else []]

    described = in_parallel(describe, _tasks_of(held), _THREADS)
    return [sorted({value for its in described for value in its[part]}) for part in range(3)]


def _stored_digests(held: Metadata, task: Task) -> Iterator[int]:
    pieces, records = task.locate(task.wanted.resolve(task.pieces.counts).samples)
    for piece in np.unique(pieces).tolist():
        shard, start, count = (int(its[piece]) for its in (task.pieces.shards, task.pieces.starts, task.pieces.counts))
        source = held.sources[held.source_numbers[shard]]
        if held.shards[shard].is_blocked:
            continue
        with _unless_damaged():
            loaded = held.shards[shard].slice(start, start + count)
            for record in records[pieces == piece].tolist():
                with _unless_damaged():
                    parsed = loaded.contents.parse(loaded.pick(np.array([record])))
                    yield from digest_records(source, loaded, parsed)


@contextmanager
def _unless_damaged() -> Iterator[None]:
    try:
        yield
    except UnavailableError:
        raise
    except DataError:
        pass
