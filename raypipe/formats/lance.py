"""Lance tables. One version of a table is read as one file, which is that version's manifest.

A record's number is its row's place in that version, where deleted rows do not count.
"""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import pyarrow as pa

from raypipe.config import SourceConfig
from raypipe.config.hub import Commits, Repository
from raypipe.errors import ConfigError, OnFault, printable
from raypipe.formats.reader import Reader
from raypipe.formats.records import ReadSettings
from raypipe.formats.tables.seekable import SeekableReader
from raypipe.storage.disk_cache import warn_once
from raypipe.storage.files import File
from raypipe.storage.listing import Listing, below
from raypipe.storage.retrying import with_retries
from raypipe.util.threads import Result

_MANIFEST = re.compile(r"(?P<table>.*)/_versions/(?P<number>\d+)\.manifest")
_LAST_NUMBER = 2**64 - 1
"""Newer tables count their manifests down from this, so that a listing gives the latest first."""
_SCHEMES = "", "s3://"
_S3_OPTIONS = {
    "access_key": "aws_access_key_id",
    "secret_key": "aws_secret_access_key",
    "session_token": "aws_session_token",
    "region": "aws_region",
}
"""Arrow's names for the options of S3, with Lance's."""


class LanceReader(SeekableReader):
    names = ("lance",)
    suffixes = (".lance",)
    has_index = has_versions = has_footer = True

    @classmethod
    def claims(cls, file: File) -> bool:
        return bool(_MANIFEST.fullmatch(file.path))

    @classmethod
    def follow_index(cls, files: list[File], listing: Listing, source: SourceConfig, on_fault: OnFault) -> list[File]:
        """Gives one manifest in place of each table's files. A table within another is one of its branches."""
        tables = sorted({found["table"] for path in listing.hidden if (found := _MANIFEST.fullmatch(path))})
        for table in tables if listing.files[0].scheme in _SCHEMES else ():
            if inside := [file for file in files if file.path.startswith(f"{table}/") and not cls.claims(file)]:
                if _count_fragments(inside, table) < _count_fragments(listing.files, table):
                    raise ConfigError(
                        f"sources.exclude matches some of the data files of the Lance table {printable(table)}, which "
                        "can only be read whole. To leave rows out, use `where`."
                    )
                folder = replace(inside[0], path=f"{table}/_versions/", name="")
                manifest = _find_manifest(folder, table, source)
                files = [file for file in files if not file.path.startswith(f"{table}/")]
                files.append(replace(manifest, name=below(manifest.path, listing.root)))
        return files

    @classmethod
    def commits_of(cls, file: File, source: SourceConfig) -> Commits:
        table, version = _locate(file)
        return {_as_repository(file.scheme + table, source): str(version)}

    @classmethod
    def open(cls, file: File, settings: ReadSettings) -> Reader:
        if file.scheme not in _SCHEMES:
            raise file.fault("is part of a Lance table, which is read only from a disk or from S3. Copy it there.")
        if not cls.claims(file):
            raise file.fault("is only a part of a Lance table, and may hold deleted rows. Name the table's own folder.")
        if file.scheme and settings.storage.cache_bytes:
            warn_once("storage.cache_bytes does not apply to Lance tables, which Lance's own client fetches.")
        return cls(file, settings)

    def describe(self) -> tuple[pa.Schema, int]:
        return self._ask(lambda table: (table.schema, table.count_rows()))

    def take(self, runs: list[range], names: list[str]) -> pa.Table:
        # In a plain name, Lance would take a dot for a path into a struct.
        columns = {name: f"`{name}`" for name in names} if any("." in name for name in names) else names
        return self._ask(lambda table: table.take([row for run in runs for row in run], columns))

    def _ask(self, question: Callable[[Any], Result]) -> Result:
        return _request(self.file, lambda: question(_open_version(self.file)))


def _count_fragments(files: list[File], table: str) -> int:
    return sum(file.path.startswith(f"{table}/data/") for file in files)


def _find_manifest(folder: File, table: str, source: SourceConfig) -> File:
    """Finds the version that the run began with, or else the one that the source names, or else the latest."""
    repository = _as_repository(folder.scheme + table, source)
    wanted = folder.storage.commits.get(repository, source.revision)
    version = int(wanted) if wanted and wanted.isdecimal() else wanted
    if not isinstance(version, int):
        version = _request(folder, lambda: _open_table(folder, table, version).version)
    folder.storage.note_commit(repository, str(version))
    if not (manifest := folder.sibling(f"{_LAST_NUMBER - version:020}.manifest", f"{version}.manifest")):
        raise folder.fault(f"has no version {version}. It was never written, or was removed as an old version.")
    return manifest


def _as_repository(url: str, source: SourceConfig) -> Repository:
    return Repository(url, "lance", url, source.revision or "latest")


def _locate(manifest: File) -> tuple[str, int]:
    """Gives the folder of a manifest's table, and its version."""
    found = _MANIFEST.fullmatch(manifest.path)
    assert found
    return found["table"], min(int(found["number"]), _LAST_NUMBER - int(found["number"]))


@lru_cache(64)
def _open_version(manifest: File) -> Any:
    return _open_table(manifest, *_locate(manifest))


def _open_table(file: File, table: str, version: int | str | None) -> Any:
    try:
        import lance
    except ImportError:
        raise file.unavailable("is part of a Lance table, which needs raypipe's `lance` extra on every node.") from None
    return lance.dataset(file.scheme + table, version, storage_options=_storage_options(file) if file.scheme else None)


def _storage_options(file: File) -> dict[str, str]:
    """Lance has an S3 client of its own, which must reach the same store as the one that listed the file."""
    (given,) = file.filesystem.__reduce__()[1]
    options = {theirs: given[ours] for ours, theirs in _S3_OPTIONS.items() if given.get(ours)}
    endpoint = given.get("endpoint_override") or os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")
    if endpoint:
        options["aws_endpoint"] = endpoint if "://" in endpoint else f"{given['scheme']}://{endpoint}"
        options["allow_http"] = str(options["aws_endpoint"].startswith("http://")).lower()
    return options | ({"aws_skip_signature": "true"} if given.get("anonymous") else {})


def _request(file: File, request: Callable[[], Result]) -> Result:
    """Only the text of Lance's errors tells damage, which may be skipped, from a failure of storage."""
    try:
        return with_retries(request, f"{file} cannot be read", file.storage.retry_seconds)
    except (OSError, ValueError, RuntimeError, pa.ArrowException) as error:
        cause = re.sub(r",? (location: )?/\S+\.rs:\d+:\d+", "", str(error))
        is_out_of_reach = re.search(r"(?i)not found|os error|S3 error|status code|denied", cause)
        raise (file.unavailable if is_out_of_reach else file.fault)(f"cannot be read: {printable(cause)}") from error
