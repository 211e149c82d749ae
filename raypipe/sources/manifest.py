"""A manifest: a pinned list of a source's files, with their counts. `docs/reference/stored.md` has the format."""

import hashlib
import json
import posixpath
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import pyarrow as pa

from raypipe.config import SourceConfig, StorageConfig
from raypipe.config.section import brief
from raypipe.config.source import NAMED_ROLES
from raypipe.errors import ConfigError, DataError, printable
from raypipe.formats.arrow.headers import ERRORS
from raypipe.formats.other_files import MANIFEST_MAGIC
from raypipe.sources.counted import Count
from raypipe.sources.discovery import check_pinned, name_apart
from raypipe.sources.manifest_checks import check_values, read_rows
from raypipe.storage.files import File
from raypipe.storage.handlers import store_of
from raypipe.storage.listing import open_data, open_filesystem, read_whole, shown
from raypipe.storage.pinned import PinnedFile

VERSION = 2
OF_COLUMNS = ("transform", *NAMED_ROLES)
"""These settings decide which of a file's columns are read."""
READING = ("format", "dtype", "separator", "reads_prompts", *OF_COLUMNS)
"""The settings that a file's count depends on."""
CHOOSING = ("path", "split", "config", "exclude", "read_copies", "format", "dtype")
"""The settings that decide which files are listed."""

_READ_ALL: dict[str, object] = {"split": "all", "config": "all", "exclude": [], "read_copies": True}
"""The settings that list the files which a manifest of version 1 may hold, and which are now left out by default."""

_NOT_IN_HEADER = ("entries", "version", "needs")
_FIRST_LINE = re.compile(re.escape(MANIFEST_MAGIC) + rb"(\d{1,9}) (.*)\n")
_TEXT, _NUMBER = pa.large_string(), pa.int64()
_ENTRY = {"path": _NUMBER, "name": _TEXT, "size": _NUMBER, "mtime_ns": _NUMBER, "generation": _NUMBER}
_SINCE_VERSION_2 = {"tag": "", "known_as": None}
"""Columns of an entry, each with the value that it has in a manifest of version 1."""
_ENTRY |= dict.fromkeys(_SINCE_VERSION_2, _TEXT)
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
    tag: str
    known_as: str | None
    """The file's name within the source, which `fraction` and a transform's seeds depend on.

    It is None for all files as long as their names are those that a listing would give.
    """
    counted: Count | None
    """This is None if the file was only listed."""


@dataclass(frozen=True)
class Manifest:
    settings: dict[str, Any]
    folders: list[str]
    """The folder that each path had. The files' times hold only there."""
    host: str
    entries: list[Entry]
    """The entries are in the order of a listing."""
    examples: list[Any] = field(default_factory=list)
    """For each generation, the `Example` that speaks for uncounted files. It is None for token files."""
    contents: dict[str, str] = field(default_factory=dict)
    """Values of `Source.contents`, by the files that were sampled."""
    stores: list[str | None] = field(default_factory=list)
    """For each path, the `File.store` of its files."""
    commits: list[str | None] = field(default_factory=list)
    """For each path on the hub, the commit that was listed."""
    named_since: int = 0
    """The first generation whose files had the names that they have now. Version 1 renamed files as others came."""
    version: int = VERSION
    needs: tuple[str, ...] = ()
    """The settings that a source needs to use a manifest of version 1, whose listing had warned of its files."""

    def encode(self) -> bytes:
        header = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in _NOT_IN_HEADER}
        rows = [(*entry[:-1], *(entry.counted or [None] * len(_COUNT))) for entry in self.entries]
        table = pa.table(list(map(list, zip(*rows))), pa.schema(_ENTRY | _COUNT))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(table)
        rest = f"{json.dumps(header)}\n".encode() + sink.getvalue().to_pybytes()
        return MANIFEST_MAGIC + f"{VERSION} {hashlib.sha256(rest).hexdigest()}\n".encode() + rest

    @staticmethod
    def decode(data: bytes, where: str) -> "Manifest":
        """Nothing is parsed before the checksum agrees, as damaged Arrow data can crash its reader."""
        damaged = _damaged(where)
        if not (first := _FIRST_LINE.match(data)):
            raise damaged
        if first[2].decode("latin-1") != hashlib.sha256(rest := data[first.end() :]).hexdigest():
            raise damaged
        if (version := int(first[1])) not in (1, VERSION):
            raise DataError(
                f"The manifest {where} has version {version}, and this raypipe reads {VERSION}. Upgrade raypipe."
            )
        header, _, body = rest.partition(b"\n")
        try:
            lacking = _SINCE_VERSION_2 if version == 1 else {}
            table = read_rows(body, pa.schema([each for each in (_ENTRY | _COUNT).items() if each[0] not in lacking]))
            for name, value in lacking.items():
                table = table.append_column(name, pa.repeat(pa.scalar(value, _TEXT), len(table)))
            check_values(header, table)
            counts = [Count._make(row) for row in zip(*(table[name].to_pylist() for name in _COUNT))]
            counted = [None if count.layout is None else count for count in counts]
            entries = list(map(Entry._make, zip(*(table[name].to_pylist() for name in _ENTRY), counted)))
            values = json.loads(header)
            if version == 1:
                values.pop("former_lists", None)
                # A warning about links or leftovers came with globs that exclude them, and one about splits with none.
                values["needs"] = tuple({"exclude" if globs else "split" for _, globs in values.pop("doubts", [])})
                values["named_since"] = max(len(values.get("examples", [])) - 1, 0)
            return Manifest(entries=entries, version=version, **values)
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
            if self.settings.get(name) != now.get(name) and not self._is_confirmation(name, now.get(name))
        }

    def _is_confirmation(self, name: str, value: object) -> bool:
        """Whether a setting only says that all the files of a manifest of version 1 are meant."""
        is_open = self.version == 1 and (name not in self.settings or name == "exclude")
        return is_open and name in _READ_ALL and value == _READ_ALL[name]

    def has_store(self, path: int, store: str) -> bool:
        """Whether the files of a path were listed in this store. Version 1 does not tell, so there any store counts."""
        return not self.stores or self.stores[path] == store

    def files(self, source: SourceConfig, storage: StorageConfig) -> list[PinnedFile]:
        """Gives a file for each entry, under the paths that the source has now. Storage is not asked about them."""
        places = []
        for number, (path, ending, former) in enumerate(zip(source.paths, self.settings["path"], self.folders)):
            folder = _split(path, ending)[0]
            is_in_place = open_filesystem(path, storage)[1] + folder == former
            commit = self.commits[number] if is_in_place and self.commits else None
            filesystem, scheme, _ = open_data(path, storage, commit)
            store = store_of(filesystem)
            host = self.host * (is_in_place and self.has_store(number, store))
            places.append((filesystem, scheme, posixpath.join(folder, ""), (host, storage, store)))
        files, now = [], time.time_ns()
        for number, name, size, mtime_ns, _, tag, known_as, count in self.entries:
            filesystem, scheme, prefix, origin = places[number]
            path, sample = prefix + name, count.sample if count else None
            files.append(
                PinnedFile(filesystem, scheme, path, known_as or name, size, mtime_ns, *origin, tag, now, sample)
            )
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
    """Gives None if there is no such file."""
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
    if manifest.version == 1:
        _refuse_left_out(manifest, source, storage)
    return manifest


def _refuse_left_out(manifest: Manifest, source: SourceConfig, storage: StorageConfig) -> None:
    """A manifest of version 1 may hold a test split, say, which the source's settings do not ask for."""
    subject = f"The manifest {shown(source.manifest or '')} lists files that are left out by default"
    remedy = "Or run `raypipe index` again, which drops those files, and start a new run."
    settings = source.model_dump(mode="json", include=set(_READ_ALL))
    settings |= {"exclude": []} if source.read_copies else {}
    if missing := [name for name in sorted(manifest.needs) if settings[name] != _READ_ALL[name]]:
        wanted = " and ".join(f"`{name}: {_READ_ALL[name]}`" for name in missing)
        raise ConfigError(f"{subject}. To go on reading them, set {wanted} on the source. {remedy}")
    places: dict[int, list[File]] = {}
    for entry, file in zip(manifest.entries, manifest.files(source, storage)):
        places.setdefault(entry.path, []).append(file if file.name == entry.name else replace(file, name=entry.name))
    for files in places.values():
        with suppress(FileNotFoundError):  # A folder that is gone is reported by the step that needs its files.
            check_pinned(files, source)
