"""What counting a file tells, as plain values that can be sent to another process or saved in a manifest."""

import json
import platform
import sys
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from pydantic_core import from_json

from raypipe.formats.reader import Reader
from raypipe.formats.records import ReadSettings
from raypipe.formats.registry import open_reader
from raypipe.formats.scans import Scan, Scanner, through_cache
from raypipe.formats.tables.columns import Table
from raypipe.storage.files import File
from raypipe.storage.pinned import PinnedFile, sample_of

_LAYOUT = ("format", "kind", "columns", "has_labels", "is_cut", "vocab_size")


class Count(NamedTuple):
    """The fields are columns of a manifest. None of them depends on where the file lies, or on `seq_len`."""

    layout: str
    """This JSON holds what most files of a source have in common. It is empty for a file that is passed over."""
    samples: int | None = None
    num_bytes: int = 0
    tokens: int | None = None
    extreme_id: int | None = None
    groups: bytes | None = None
    """The five fields up to here are those of `Totals`."""
    scan: str | None = None
    sidecars: str | None = None
    """This JSON holds each sidecar's base name, size, time, sample and tag."""
    sample: str | None = None


def count_reader(reader: Reader, scanner: Scanner) -> Count:
    """Counts an open file. The result lacks the fields that only another process would need."""
    with reader.file.naming_errors():
        samples, num_bytes, tokens, extreme_id, groups = reader.count(scanner)
    is_padded = isinstance(reader, Table) and "attention_mask" in reader.roles.extra
    layout = sys.intern(as_json({name: getattr(reader, name) for name in _LAYOUT} | {"is_padded": is_padded}))
    return Count(
        layout, samples, num_bytes, tokens, extreme_id, None if groups is None else groups.astype("<i8").tobytes()
    )


def count_file(file: File, settings: ReadSettings, take_samples: bool) -> Count:
    """Counts a file for another process, or with `take_samples` for a manifest."""
    scans: list[str] = []

    def keep(scan: Scan) -> Any:
        scans.append(as_json(found := through_cache(file, settings)(scan)))
        return found

    if (reader := open_reader(file, settings)) is None:
        return Count("")
    count = count_reader(reader, keep)
    # The times that this node gives its own copies would be wrong on the node that listed them.
    has_times = file.scheme or file.listed_on == platform.node()
    sidecars = [
        sidecar_row(
            each if has_times else replace(each, mtime_ns=None, tag=""), sample_of(each) if take_samples else None
        )
        for each in reader.sidecars
    ]
    count = count._replace(
        scan=scans[0] if scans else None,
        sidecars=as_json(sidecars) if sidecars else None,
        sample=sample_of(file) if take_samples else None,
    )
    for each in file, *reader.sidecars:
        each.check_unchanged()
    return count


def as_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


@lru_cache(256)
def parse_layout(layout: str) -> tuple[Any, ...]:
    return itemgetter(*_LAYOUT)(json.loads(layout))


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
