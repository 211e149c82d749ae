"""What counting a file tells, as plain values, and a shard that is made from those without opening the file."""

import json
import platform
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from raypipe.errors import ConfigError, DataError
from raypipe.formats.detect import open_shard
from raypipe.formats.records import ReadSettings, Slice
from raypipe.formats.scans import Scan, through_cache
from raypipe.formats.tables.columns import Table
from raypipe.formats.tables.roles import Shape
from raypipe.formats.tokens.chunks import ChunkShard, count_chunks
from raypipe.sources.shard import Shard
from raypipe.storage.files import File
from raypipe.storage.pinned import REMEDY, PinnedFile, sample_of

_LAYOUT = ("format", "kind", "columns", "has_labels", "is_cut", "vocab_size")
_Size = Annotated[int, Field(ge=0, le=2**50)]


def _check_mark(mark: tuple[int, ...]) -> None:
    if mark[2] <= mark[0]:
        raise ValueError("A piece ends before it starts.")


_Marks = list[Annotated[tuple[_Size, _Size, _Size, _Size, _Size], AfterValidator(_check_mark)]]
_TEXT_SCAN: TypeAdapter[Any] = TypeAdapter(tuple[dict[str, Shape], _Marks] | tuple[dict[str, Shape], _Marks, str])


class _ArrowScan(BaseModel):
    batches: list[tuple[_Size, list[_Size]]]
    messages: list[tuple[bool, _Size, _Size]]


_ARROW_SCAN = TypeAdapter(_ArrowScan)


class Count(NamedTuple):
    """Nothing in it depends on where the file lies, or on `seq_len`. These are columns of a manifest."""

    layout: str
    """JSON: what most files of a source have in common. Empty for a file that is no shard."""
    samples: int | None = None
    """None for chunks."""
    num_bytes: int = 0
    tokens: int | None = None
    extreme_id: int | None = None
    groups: bytes | None = None
    scan: str | None = None
    sidecars: str | None = None
    """JSON: for each, its base name, size, time, sample and tag."""
    sample: str | None = None


def count_file(file: File, settings: ReadSettings, take_samples: bool) -> Count:
    scans: list[str] = []

    def keep(scan: Scan) -> Any:
        scans.append(as_json(found := through_cache(file, settings)(scan)))
        return found

    if (shard := open_shard(file, settings, keep)) is None:
        return Count("")
    # The times that this node gives its own copies would be wrong on the node that listed them.
    has_times = file.scheme or file.listed_on == platform.node()
    sidecars = [
        sidecar_row(
            each if has_times else replace(each, mtime_ns=None, tag=""), sample_of(each) if take_samples else None
        )
        for each in shard.sidecars
    ]
    count = _describe(shard)._replace(
        scan=scans[0] if scans else None,
        sidecars=as_json(sidecars) if sidecars else None,
        sample=sample_of(file) if take_samples else None,
    )
    shard.check_unchanged()
    return count


def _describe(shard: Shard) -> Count:
    is_padded = isinstance(shard, Table) and "attention_mask" in shard.roles.extra
    text = as_json({name: getattr(shard, name) for name in _LAYOUT} | {"is_padded": is_padded})
    if isinstance(shard, ChunkShard):
        return Count(text, None, shard.stored_bytes, shard.num_tokens)
    groups = None if shard.groups is None else shard.groups.astype("<i8").tobytes()
    return Count(text, shard.num_samples, shard.num_bytes, shard.num_tokens, shard.extreme_id, groups)


def as_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


@lru_cache(256)
def _parse_layout(layout: str) -> tuple[Any, ...]:
    return itemgetter(*_LAYOUT)(json.loads(layout))


class CountedShard(Shard):
    """Stands for a shard that was counted in another process, and opens that at its first read."""

    _opened: Shard | None = None

    def __init__(self, file: File, count: Count, settings: ReadSettings) -> None:
        self.format, self.kind, self.columns, self.has_labels, self.is_cut, self.vocab_size = _parse_layout(
            count.layout
        )
        self.file, self._count, self._settings = file, count, settings
        self.num_tokens, self.extreme_id = count.tokens, count.extreme_id
        if count.samples is None:
            tokens = count.tokens or 0
            width = count.num_bytes // max(tokens, 1)
            self.num_samples, self.num_bytes, self.tail_tokens = count_chunks(tokens, width, settings)
        else:
            self.num_samples, self.num_bytes = count.samples, count.num_bytes
        if count.groups is not None:
            self.groups = np.ndarray((len(count.groups) // 16, 2), "<i8", count.groups)

    @property
    def sidecars(self) -> list[File]:  # type: ignore[override]
        return sidecars_of(self.file, self._count)

    @property
    def sizes(self) -> list[int]:
        rows = from_json(self._count.sidecars) if self._count.sidecars else ()
        return [self.file.size, *[row[1] for row in rows]]

    def __reduce__(self) -> tuple[Any, ...]:
        return CountedShard, (self.file, self._count, self._settings)

    def opened(self) -> Shard:
        """Threads that race here make equal shards."""
        self._opened = self._opened or self._open()
        return self._opened

    def load(self, start: int, stop: int) -> Slice:
        return self.opened().load(start, stop)

    _read = load

    def fault(self, record: int, reason: str) -> DataError:
        return self.opened().fault(record, reason)

    def _open(self) -> Shard:
        file, *_ = (each.current() for each in (self.file, *self.sidecars))
        count = self._count
        scanner = self._stored_scan if count.scan else through_cache(file, self._settings)
        try:
            shard = open_shard(file, self._settings, scanner)
        except ConfigError as error:  # The settings suit the files that were tried at the start.
            raise DataError(str(error)) from None
        # A mask that was put beside it since, say, would change what is trained on.
        if not shard or (_describe(shard), [each.basename for each in shard.sidecars]) != (
            count._replace(scan=None, sidecars=None, sample=None),
            [each.basename for each in self.sidecars],
        ):
            sign = "its counts, its columns or the files that belong to it differ"
            raise (
                self.file.changed(sign) if isinstance(self.file, PinnedFile) else file.unavailable(f"changed: {sign}.")
            )
        return shard

    def _stored_scan(self, _: Scan) -> Any:
        """Checked only now, as a run may never open most files."""
        try:
            (_ARROW_SCAN if self.format == "arrow" else _TEXT_SCAN).validate_json(self._count.scan or "", strict=True)
        except ValidationError:
            raise self.file.unavailable(f"has a damaged entry in the source's manifest. {REMEDY}") from None
        return json.loads(self._count.scan or "")


def sidecar_row(sidecar: File, sample: str | None) -> list[object]:
    return [sidecar.basename, sidecar.size, sidecar.mtime_ns, sample, sidecar.tag]


def sidecars_of(file: File, count: Count) -> list[File]:
    sidecars = []
    for basename, size, mtime_ns, sample, *tag in from_json(count.sidecars) if count.sidecars else ():
        path, name = (its[: its.rfind("/") + 1] + basename for its in (file.path, file.name))
        own = {"path": path, "name": name, "size": size, "mtime_ns": mtime_ns, "tag": "".join(tag)}
        if isinstance(file, PinnedFile):
            own["sample"] = sample
        elif mtime_ns is None:
            own["listed_on"] = ""
        sidecars.append(type(file)(**vars(file) | own))
    return sidecars
