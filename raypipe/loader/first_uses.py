"""From which step on each streamed file was used. Its checksum comes last, so an error must say how far to go back."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from raypipe.deal.dealer import Steps
from raypipe.errors import DataError, RecordError, UnavailableError
from raypipe.stages.metadata import Metadata
from raypipe.storage import compression
from raypipe.storage.files import File

_ADVICE = " To leave it out and go on"
_GO_BACK = (
    " If the file is damaged, and not just cut short, some of that data may have been garbled."
    " In that case, go back to a checkpoint that was saved before its first use."
)


class FirstUses:
    def __init__(self) -> None:
        self._steps: dict[int, int] = {}
        """By shard number, the step that entered the window with the file's first record."""

    def note(self, steps: Steps) -> None:
        step = steps.positions[0].step  # The other steps enter no new window.
        for shard in (shard for rows in steps.rows if not rows.start for shard in rows.summary.window.begun_shards):
            self._steps[shard] = min(self._steps.get(shard, step), step)

    @contextmanager
    def explaining(self, metadata: Metadata, start: int) -> Iterator[None]:
        """Add that step to an error that names a streamed file. This loader has dealt all steps from `start` on."""
        try:
            yield
        except DataError as error:
            message, advice, rest = str(error).partition(_ADVICE)
            named = _named_files(message, metadata)
            if named and not isinstance(error, UnavailableError):
                is_compressed = bool(re.search(f"{compression.SUFFIXES}$", next(iter(named.values())).name.lower()))
                use = self._describe(list(named), start, _GO_BACK * is_compressed)
                # A bad record says nothing about the others, unless a decoder may have garbled them all.
                if (is_compressed or not isinstance(error, RecordError)) and use not in message:
                    error.args = f"{message}{use}{advice}{rest}", *error.args[1:]
            raise

    def _describe(self, shards: Sequence[int], start: int, remedy: str) -> str:
        if steps := [self._steps[shard] for shard in shards if shard in self._steps]:
            return f" Its data was used from step {min(steps)} on.{remedy}"
        if start:
            return f" Its data may have been in use since before step {start}, where this loader started.{remedy}"
        return " None of its data was used."


def _named_files(message: str, metadata: Metadata) -> dict[int, File]:
    """The streamed shards whose file a message starts with. Several sources may have the same file."""
    return {
        number: shard.file
        for source, numbers in zip(metadata.sources, metadata.shard_ranges)
        if source.config.stream
        for number, shard in zip(numbers, source.shards)
        if message.startswith((f"{shard.file} ", f"{shard.file},"))
    }
