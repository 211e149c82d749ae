"""`raypipe show --blocklist`: adding the records of some steps to a blocklist."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from raypipe.cli.steps import each_step
from raypipe.cli.terminal import Output
from raypipe.errors import ConfigError, StateError

if TYPE_CHECKING:
    from raypipe.batch.batch import Batch
    from raypipe.loader.loader import Loader


@dataclass(frozen=True)
class BlockedSteps:
    blocklist: str
    first_step: int
    last_step: int
    records: int
    sources: list[str]
    """The sources that have those records, and so need the blocklist."""


def block_steps(loader: "Loader", last_step: int | None, path: Path) -> BlockedSteps:
    """Adds the loader's steps up to the last one. Entries that the file has already stay, as they must stay blocked."""
    first = loader.step
    if (last := first if last_step is None else last_step) < first:
        raise ConfigError(f"--last-step is {last}, which lies before the first step, {first}.")
    ending = _check_appendable(path)
    entries, sources = dict[tuple[str | None, int], int](), dict[str, None]()
    for batch in (batch for batches in islice(each_step(loader), last + 1 - first) for batch in batches):
        for source, file, record in _records(loader, batch):
            entries.setdefault((file, record), batch.step)
            sources[source] = None
    if loader.step <= last:
        raise StateError(f"There is no step {loader.step}: every source has reached max_passes before it.")
    lines = (json.dumps({"file": file, "record": record, "step": step}) for (file, record), step in entries.items())
    try:
        with path.open("a", encoding="utf-8") as opened:
            opened.write(ending + "".join(f"{line}\n" for line in lines))
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None
    return BlockedSteps(str(path), first, last, len(entries), list(sources))


def view(blocked: BlockedSteps) -> Output:
    first, last = blocked.first_step, blocked.last_step
    steps = f"step {first}" if first == last else f"steps {first} to {last}"
    yield f"Added the {blocked.records:,} records of {steps} to {blocked.blocklist}."
    if blocked.sources:
        yield f"It must be the `blocklist` of these sources: {', '.join(blocked.sources)}"


def _records(loader: "Loader", batch: "Batch") -> Iterator[tuple[str, str | None, int]]:
    """After `seq_len` has grown, a segment of a flat token file reaches over several chunks."""
    metadata, chunk_len = loader._context.metadata, loader._context.config.packing.first_len
    for segment, number in zip(batch.segments(), batch.source_ids.tolist()):
        source = metadata.sources[number]
        more = (segment.offset + segment.length - 1) // chunk_len if metadata.encoder(source).is_chunks else 0
        yield from ((source.name, segment.file, segment.record + n) for n in range(more + 1))


def _check_appendable(path: Path) -> str:
    """Gives the line feed that the file's last line lacks, if it does."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        if not (start := file.read(4096).removeprefix(b"\xef\xbb\xbf").strip()):
            return ""
        if not start.startswith(b"{") or b'"file"' not in start:
            raise ConfigError(f"{path} exists, and is no blocklist in plain JSON Lines. Choose another file.")
        file.seek(-1, os.SEEK_END)
        return "" if file.read() == b"\n" else "\n"
