"""A catalog lists a source's files in a fixed order, with their counts where those are known."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from raypipe.sources.counted import Count
from raypipe.sources.discovery import name_apart
from raypipe.sources.holdout import HeldOut, hold_out_firsts, hold_out_runs
from raypipe.sources.shard import Example, Shard
from raypipe.storage.files import File
from raypipe.util import order_constants
from raypipe.util.arrays import Array
from raypipe.util.digest import digest, digest_bytes
from raypipe.util.threads import in_parallel

_SAMPLES, _SAMPLE_BYTES = 4, 4096
"""States store a digest of these samples, so the numbers must never change."""
UNSAMPLED = "-"
"""This stands for that digest where a sample lies in a blocked file."""

LARGE_PART_BYTES = 2**25
"""A window holds at least eight groups, so with larger ones it is many times its default size."""


class History(NamedTuple):
    """What a manifest tells of the files that a source had before."""

    generations: list[int]
    """For each shard, the generation in which it joined."""
    names: list[str] | None
    """For each shard, its name below its own path, if the generations before `named_since` had other names."""
    named_since: int
    examples: list[Any]
    contents: dict[str, str]


class Generation(NamedTuple):
    """A catalog as it was before it gained files."""

    shards: list[int]
    fingerprint: str
    contents: str


@dataclass(frozen=True)
class Catalog(ABC):
    """A file's id is its `File.name`, which stays the same when the data moves or a manifest gains files."""

    shards: list[Shard]
    contents: str
    """A digest of a few samples of the files' bytes. Token shards of other data often have the same names and sizes."""
    history: History | None = None
    count_of_empty: ClassVar[Count | None] = None
    """The count of a file that was listed but has no shard, as it holds nothing."""
    unmatched: frozenset[str] = frozenset()
    """The entries of the blocklist that name none of its files."""
    blocklist_version: object = None

    @property
    def num_samples(self) -> int | None:
        return self._count(self.shards)

    @abstractmethod
    def hold_out(self, name: str, amount: float) -> HeldOut:
        """Chooses the held-out samples from the oldest files. `amount` is a count, or below 1 a share."""

    @abstractmethod
    def reaching(self, held: HeldOut) -> tuple["Catalog", HeldOut]:
        """Gives a catalog in which the held-out samples can be read by number, and their places in it."""

    @abstractmethod
    def _count(self, shards: list[Shard]) -> int | None:
        """Gives the samples in some of the shards, if that is known."""

    @abstractmethod
    def _example_of(self, history: History, generation: int) -> Any:
        """Gives the example whose columns stood for those of all files in this generation, if one did."""

    @property
    def example(self) -> Shard:
        """The first shard that may have a sample. It is a blocked one only if there is no other."""
        filled = (shard for shard in self.shards if not shard.is_empty)
        return next((shard for shard in self.shards if not (shard.is_empty or shard.is_blocked)), None) or next(filled)

    @property
    def readable(self) -> list[int]:
        """The numbers of the oldest shards that are neither empty nor blocked. They show what a source holds."""
        return [
            number for number in self.oldest if not (self.shards[number].is_empty or self.shards[number].is_blocked)
        ]

    @property
    def oldest(self) -> list[int]:
        """The numbers of the shards that the catalog had at first. Later files must not change what those settled."""
        generations = self.history.generations if self.history else [0] * len(self.shards)
        first = min(generations)
        return [number for number, generation in enumerate(generations) if generation == first]

    @property
    def large_parts(self) -> list[Shard]:
        """The shards that can only be read in groups which are too large to mix well, if those hold much data."""
        large = [
            shard
            for shard in self.shards
            if shard.groups is not None
            and shard.num_bytes > LARGE_PART_BYTES * len(shard.groups)
            and shard.num_samples > 1
        ]
        return large if sum(shard.num_bytes for shard in large) > order_constants.UNCUT_BYTES else []

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the files' names, sizes, counts and columns. A mixture's shuffle rests on it."""
        return _fingerprint(self.shards)

    @cached_property
    def blocked_digest(self) -> str:
        """It is empty if nothing is blocked, and does not depend on how the blocklist spells what is."""
        blocked = [
            (shard.file.name, shard.is_blocked or digest_bytes(cast(Array, shard.blocked_records).tobytes()))
            for shard in self.shards
            if shard.is_blocked or shard.blocked_records is not None
        ]
        return digest(blocked)[:8] if blocked else ""

    def find_earlier(self, fingerprint: str, samples: int | None) -> Generation | None:
        """Finds the generation that had this fingerprint. The number of samples only spares hashing the others."""
        if not (history := self.history):
            return None
        for generation in sorted(set(history.generations), reverse=True)[1:]:
            numbers = [number for number, joined in enumerate(history.generations) if joined <= generation]
            if self._count([self.shards[number] for number in numbers]) in (None, samples):
                shards = self._as_they_were(history, generation, numbers)
                if _fingerprint(shards) == fingerprint:
                    return Generation(numbers, fingerprint, sample_contents(shards, history.contents))
        return None

    def _as_they_were(self, history: History, generation: int, numbers: list[int]) -> list[Shard]:
        """A later file may have become the example, or have renamed the others in a manifest of version 1."""
        shards = [self.shards[number] for number in numbers]
        example = self._example_of(history, generation)
        if history.names or example:
            shards = list(map(copy.copy, shards))
        if history.names and generation < history.named_since:
            files = [replace(shard.file, name=history.names[number]) for shard, number in zip(shards, numbers)]
            for shard, file in zip(shards, name_apart(files)):
                shard.file = file
        for shard in shards if example else ():
            shard.columns = Example(*example).columns
        return shards


class CountedCatalog(Catalog):
    """Every file was counted, so any sample can be reached by its number."""

    count_of_empty = Count("")

    def hold_out(self, name: str, amount: float) -> HeldOut:
        return hold_out_runs(name, amount, self.shards, self.oldest)

    def reaching(self, held: HeldOut) -> tuple[Catalog, HeldOut]:
        return self, held

    def _count(self, shards: list[Shard]) -> int:
        return sum(shard.num_samples for shard in shards)

    def _example_of(self, history: History, generation: int) -> None:
        return None


class ListedCatalog(Catalog):
    """The files were only listed, so each can only be read from its front."""

    def hold_out(self, name: str, amount: float) -> HeldOut:
        return hold_out_firsts(name, int(amount), self.shards, self.oldest)

    def reaching(self, held: HeldOut) -> tuple[Catalog, HeldOut]:
        runs = zip(held.shards.tolist(), held.counts.tolist())
        firsts = [self.shards[number].first(count, held.sizes[number]) for number, count in runs]
        return replace(self, shards=firsts, history=None), replace(held, shards=np.arange(len(firsts)))

    def _count(self, shards: list[Shard]) -> None:
        return None

    def _example_of(self, history: History, generation: int) -> Any:
        return history.examples[generation]


def _fingerprint(shards: list[Shard]) -> str:
    return digest(
        [(each.file.name, each.num_samples, each.columns, each.sizes) for each in shards if not each.is_empty]
    )


def sample_contents(shards: list[Shard], known: dict[str, str]) -> str:
    """Digests samples that are spread over the files and over the places in a file. `known` is a cache of that."""
    filled = [shard for shard in shards if not shard.is_empty]
    chosen = [filled[(2 * number + 1) * len(filled) // (2 * _SAMPLES)] for number in range(_SAMPLES if filled else 0)]
    files = [shard.file for shard in chosen]
    if (key := digest([(file.name, file.size) for file in files])) not in known:
        if any(shard.is_blocked for shard in chosen):
            return UNSAMPLED
        samples = in_parallel(lambda number: _sample_bytes(files[number], number), range(len(files)))
        known[key] = digest_bytes(b"".join(samples))[:8]
    return known[key]


def _sample_bytes(file: File, number: int) -> bytes:
    size = min(_SAMPLE_BYTES, file.size)
    return file.read_at((file.size - size) * (2 * number + 1) // (2 * _SAMPLES), size)
