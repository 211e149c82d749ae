"""A manifest: a pinned list of a source's files, with what counting them told. `docs/manifests.md` has the format."""

import hashlib
import json
import posixpath
import re
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import pyarrow as pa

from raypipe.config import SourceConfig, StorageConfig
from raypipe.config.section import brief
from raypipe.errors import ConfigError, DataError, printable
from raypipe.read.counted import Count
from raypipe.read.detect import MANIFEST_MAGIC
from raypipe.read.discovery import name_apart
from raypipe.read.manifest_checks import check_values, read_rows
from raypipe.read.storage.listing import open_filesystem, read_whole, shown
from raypipe.read.storage.pinned import PinnedFile
from raypipe.read.tables.arrow_headers import ERRORS
from raypipe.read.tables.roles import NAMED_ROLES
from raypipe.util.collector import collector_paused

VERSION = 1
READING = ("format", "dtype", "separator", "transform", *NAMED_ROLES)
"""The settings that a file's count depends on."""
CHOOSING = ("path", "split", "config", "exclude", "format", "dtype")
"""The settings that decide which files are listed."""

_FIRST_LINE = re.compile(re.escape(MANIFEST_MAGIC) + rb"(\d{1,9}) (.*)\n")
_TEXT, _NUMBER = pa.large_string(), pa.int64()
_ENTRY = {"path": _NUMBER, "name": _TEXT, "size": _NUMBER, "mtime_ns": _NUMBER, "generation": _NUMBER}
_COUNT = dict.fromkeys(Count._fields, _TEXT) | {"groups": pa.large_binary()}
_COUNT |= dict.fromkeys(["samples", "num_bytes", "tokens", "extreme_id"], _NUMBER)


class Entry(NamedTuple):
    path: int
    """Which of the source's paths the file was found at."""
    name: str
    """Below that path's folder."""
    size: int
    mtime_ns: int | None
    generation: int
    """How many times files had been added to the manifest, once this one was."""
    counted: Count | None
    """None if it was only listed."""


@dataclass(frozen=True)
class Manifest:
    settings: dict[str, Any]
    folders: list[str]
    """Of each path, as it was. The times of its files hold only there."""
    host: str
    entries: list[Entry]
    """In the order of a listing."""
    examples: list[Any] = field(default_factory=list)
    """For each generation, the `Example` of a streamed source. None for token files."""
    contents: dict[str, str] = field(default_factory=dict)
    """Values of `Source.contents`, by the files that were sampled."""

    def encode(self) -> bytes:
        header = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "entries"}
        rows = [(*entry[:-1], *(entry.counted or [None] * len(_COUNT))) for entry in self.entries]
        table = pa.table(list(map(list, zip(*rows))), pa.schema(_ENTRY | _COUNT))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(table)
        rest = f"{json.dumps(header)}\n".encode() + sink.getvalue().to_pybytes()
        return MANIFEST_MAGIC + f"{VERSION} {hashlib.sha256(rest).hexdigest()}\n".encode() + rest

    @staticmethod
    @collector_paused()
    def decode(data: bytes, where: str) -> "Manifest":
        """Nothing is parsed before the checksum agrees, as damaged Arrow data can crash its reader."""
        damaged = _damaged(where)
        if not (first := _FIRST_LINE.match(data)):
            raise damaged
        if first[2].decode("latin-1") != hashlib.sha256(rest := data[first.end() :]).hexdigest():
            raise damaged
        if int(first[1]) != VERSION:
            raise DataError(
                f"The manifest {where} has version {int(first[1])}, and this raypipe reads {VERSION}. Upgrade raypipe."
            )
        header, _, body = rest.partition(b"\n")
        try:
            check_values(header, table := read_rows(body, pa.schema(_ENTRY | _COUNT)))
            counts = [Count._make(row) for row in zip(*(table[name].to_pylist() for name in _COUNT))]
            counted = [None if count.layout is None else count for count in counts]
            entries = list(map(Entry._make, zip(*(table[name].to_pylist() for name in _ENTRY), counted)))
            values = json.loads(header)
            for key in "doubts", "former_lists":  # Stored manifests may have these keys.
                values.pop(key, None)
            return Manifest(entries=entries, **values)
        except (*ERRORS, OSError, pa.ArrowException):
            raise damaged from None

    def differences(self, source: SourceConfig) -> dict[str, tuple[Any, Any]]:
        """The settings that it was made with and the source does not have, with both values."""
        endings = self.settings["path"]
        if len(endings) == len(source.paths):
            endings = [_split(path, ending)[1] for path, ending in zip(source.paths, endings)]
        else:
            endings = list(map(shown, source.paths))
        now = settings_of(source, endings)
        return {
            name: (self.settings.get(name), now.get(name))
            for name in now | self.settings
            if self.settings.get(name) != now.get(name)
        }

    @collector_paused()
    def files(self, source: SourceConfig, storage: StorageConfig) -> list[PinnedFile]:
        """One for each entry, under the paths that the source has now. Storage is not asked."""
        places = []
        for path, ending, former in zip(source.paths, self.settings["path"], self.folders):
            filesystem, scheme, _ = open_filesystem(path, storage)
            folder = _split(path, ending)[0]
            places.append((filesystem, scheme, posixpath.join(folder, ""), self.host * (scheme + folder == former)))
        files = []
        for number, name, size, mtime_ns, _, count in self.entries:
            filesystem, scheme, prefix, host = places[number]
            sample = count.sample if count else None
            files.append(PinnedFile(filesystem, scheme, prefix + name, name, size, mtime_ns, host, storage, sample))
        return name_apart(files) if len(places) > 1 else files


def _damaged(where: str) -> DataError:
    remedy = "Restore it, or delete it and run `raypipe index`."
    return DataError(f"The manifest {where} is damaged, or is no manifest. {remedy}")


def settings_of(source: SourceConfig, endings: list[str]) -> dict[str, Any]:
    """Of each path only the ending counts, such as a glob, so that the data may move."""
    settings = source.model_dump(mode="json", include={*READING, *CHOOSING}, exclude_defaults=True) | {"path": endings}
    if source.transform:  # Any transform is given every column.
        return {name: value for name, value in settings.items() if name not in NAMED_ROLES} | {"transform": "set"}
    return settings


def _split(url: str, ending: str) -> tuple[str, str]:
    """A path's folder, and an ending of as many parts as the given one."""
    path = open_filesystem(url)[2]
    has_ending = ending or "*" in posixpath.basename(path)
    folder, *parts = path.rsplit("/", ending.count("/") + 1) if has_ending else [path]
    return folder or "/", "/".join(parts)


def read_bytes(url: str, storage: StorageConfig) -> bytes | None:
    """None if there is no such file."""
    try:
        return read_whole(*open_filesystem(url, storage), storage)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"The manifest {shown(url)} cannot be read: {printable(str(error))}") from error


def read_manifest(source: SourceConfig, storage: StorageConfig) -> Manifest:
    assert source.manifest
    where = shown(source.manifest)
    if (data := read_bytes(source.manifest, storage)) is None:
        raise DataError(f"The manifest {where} does not exist. Run `raypipe index` on the config to write it.")
    if not (manifest := Manifest.decode(data, where)).examples:
        raise _damaged(where)
    for name, (before, now) in manifest.differences(source).items():
        subject = "the ending of sources.path" if name == "path" else f"sources.{name:.99}"
        raise ConfigError(
            f"The manifest {where} was written when {subject} was {brief(before)}, and that is {brief(now)} now. "
            "Set it back, or run `raypipe index` again."
        )
    return manifest
