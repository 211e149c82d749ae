"""From which step on each file was used. A checksum may be read last, so an error must say how far to go back."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from raypipe.deal.dealer import Steps
from raypipe.errors import DataError, RecordError, UnavailableError
from raypipe.plan.base import Plan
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
        """For each shard's number, the step that entered the window with the file's first record."""

    def note(self, steps: Steps) -> None:
        step = steps.positions[0].step  # The other steps enter no new window.
        for shard in (shard for rows in steps.rows if not rows.start for shard in rows.summary.window.begun_shards):
            self._steps[shard] = min(self._steps.get(shard, step), step)

    @contextmanager
    def explaining(self, metadata: Metadata, plans: Sequence[Plan], start: int) -> Iterator[None]:
        """Add that step to an error that names an unverified file. The loader has dealt all steps from `start` on."""
        try:
            yield
        except DataError as error:
            message, advice, rest = str(error).partition(_ADVICE)
            named = _named_files(message, metadata, plans)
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


def _named_files(message: str, metadata: Metadata, plans: Sequence[Plan]) -> dict[int, File]:
    """Find the unverified shards whose file a message starts with. Several sources may have the same file."""
    files = {number: metadata.shards[number].file for plan in plans for number in plan.unverified_shards}
    return {number: file for number, file in files.items() if message.startswith((f"{file} ", f"{file},"))}
