"""What tools leave beside data and is not data: caches, and the files that a table's log has removed."""

import json
import posixpath
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pyarrow import fs

from raypipe.errors import DataError, OnFault, StorageError, printable
from raypipe.storage.files import File
from raypipe.storage.listing import Listing, below, read_whole
from raypipe.storage.retrying import with_retries
from raypipe.util.threads import in_parallel

_MEGATRON_CACHE = re.compile(
    r"(_indexmap_.*|[0-9a-f]{32})_(doc|sample|shuffle)_idx\.npy"
    r"|[0-9a-f]{32}(\.dsc|_(sample_)?index\.npy|-\w+Dataset(-\w+)?-(\w+_index\.npy|description\.txt))"
)
_DATASETS_CACHE = re.compile(r"cache-[0-9a-f]+(_\w+)?\.arrow")
_TABLE_LOGS = re.compile(
    r"/(?:(?P<Delta>_delta_log)|(?P<Hudi>\.hoodie)|(?P<Iceberg>metadata/(?:v\d+|\d+-[0-9a-f-]{36})(?:\.gz)?\.metadata\.json(?:\.gz)?))(?:/|$)"
)
_LOG_FILE = re.compile(r"(\d{20}\.|_last_checkpoint|_sidecars/\w)[\w.-]*")
_EXPORT = "Its files include rows that were deleted. Export the table to plain Parquet, and name that folder."


def find_leftovers(listing: Listing, wanted: set[str], on_fault: OnFault) -> set[str]:
    """The paths of the listing's files that are not data. Only tables that have `wanted` paths are looked into."""
    files, folders = listing.files, {posixpath.dirname(file.path) for file in listing.files}
    found = {file.path for file in files if _MEGATRON_CACHE.search(file.basename)}
    # Dolma keeps what its taggers found in `attributes/`, beside `documents/`.
    for corpus in {folder[: at.start()] for folder in folders for at in re.finditer("/documents(?=/|$)", folder)}:
        found |= {file.path for file in files if file.path.startswith(f"{corpus}/attributes/")}
    caches = {file.path for file in files if _DATASETS_CACHE.fullmatch(file.basename)}
    datasets = {
        posixpath.dirname(file.path) for file in files if file.path.endswith(".arrow") and file.path not in caches
    }
    found |= {path for path in caches if posixpath.dirname(path) in datasets}
    for table in _find_delta_tables(listing, wanted):
        live = _live_files(files[0], table)
        inside = {file.path for file in files if file.path.startswith(f"{table}/")}
        if listing.root == table and not listing.pattern and (lost := live - inside):
            on_fault(
                DataError(f"The Delta table {printable(table)} lists {printable(min(lost))}, which does not exist."),
                files[0].scheme + min(lost),
            )
        found |= inside - live
    return found


def follow_saved_datasets(files: list[File], listing: Listing, on_fault: OnFault) -> list[File]:
    """Keeps only the shards that a Hugging Face `save_to_disk` folder lists. They go last, in its order."""
    kept, present = {file.path: file for file in files}, {file.path for file in listing.files}
    for state in [file for file in files if file.basename == "state.json" and file.sibling("dataset_info.json")]:
        folder, entries = posixpath.dirname(state.path), read_list(state, "_data_files")
        shards = [f"{folder}/{entry.get('filename') if isinstance(entry, dict) else entry}" for entry in entries]
        for path in [path for path in shards if path not in present]:
            on_fault(state.fault(f"lists {printable(path)}, which does not exist."), state.scheme + path)
        others = {path: file for path, file in kept.items() if posixpath.dirname(path) != folder}
        kept = others | {path: kept[path] for path in shards if path in kept}
    return list(kept.values())


def read_list(file: File, key: str) -> list[object]:
    try:
        return list(json.loads(file.head(file.size))[key])
    except (ValueError, KeyError, TypeError):
        raise file.fault(f"is damaged: it should be a JSON object with a list under {key!r}.") from None


def _find_delta_tables(listing: Listing, wanted: set[str]) -> set[str]:
    """Iceberg and Hudi tables are refused. A table's log may lie above the path, if that is one of its partitions."""
    example, scheme = listing.files[0], listing.files[0].scheme
    look = partial(_look, example, listing.root)
    paths, folder = [*listing.hidden, *(file.path for file in listing.files)], listing.root
    with suppress(OSError):  # What lies outside the path may be closed to us.
        while "=" in (name := posixpath.basename(folder)) or name == "data":
            folder = posixpath.dirname(folder)
            logs = look([f"{folder}/_delta_log", f"{folder}/.hoodie"])
            paths += [info.path for info in logs if info.type == fs.FileType.Directory]
            if name == "data":
                paths += [info.path for info in look(fs.FileSelector(f"{folder}/metadata", True))]
    tables = {(path[: found.start()], found.lastgroup) for path in paths if (found := _TABLE_LOGS.search(path))}
    tables = {(table, kind) for table, kind in tables if any(path.startswith(f"{table}/") for path in wanted)}
    for table, kind in sorted(tables):
        if kind != "Delta":
            raise DataError(f"{printable(scheme + table)} is a table of Apache {kind}, which is not read. {_EXPORT}")
    return {table for table, _ in tables}


def _look(example: File, folder: str, target: Any) -> Any:
    failure = f"{printable(example.scheme + folder)} cannot be listed"
    return with_retries(lambda: example.filesystem.get_file_info(target), failure, example.storage.retry_seconds)


@contextmanager
def _local_log(example: File, table: str) -> Iterator[str]:
    """Gives a local table with the same log, from its last checkpoint on.

    deltalake has clients of its own, which know nothing of the store's endpoint and credentials.
    """
    if not example.scheme:
        yield table
        return
    log = f"{table}/_delta_log"
    read = partial(read_whole, example.filesystem, example.scheme, storage=example.storage)
    first = json.loads(read(f"{log}/_last_checkpoint") or "{}").get("version", 0)
    infos = _look(example, log, fs.FileSelector(log, recursive=True))
    names = [below(info.path, log) for info in infos if info.is_file]

    def fetch(name: str) -> None:
        if (data := read(f"{log}/{name}")) is not None:
            (copy := Path(folder, "_delta_log", name)).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)

    with tempfile.TemporaryDirectory() as folder:
        in_parallel(fetch, [name for name in names if _LOG_FILE.fullmatch(name) and name >= f"{first:020}"])
        yield folder


def _live_files(example: File, table: str) -> set[str]:
    where = f"{printable(example.scheme + table)} is a Delta table"
    try:
        import deltalake
    except ImportError:
        raise DataError(f"{where}, which needs raypipe's `delta` extra to tell which of its rows are live.") from None
    try:
        with _local_log(example, table) as local:
            opened = deltalake.DeltaTable(local)
            features, settings = opened.protocol().reader_features or [], opened.metadata().configuration
            names = opened.get_add_actions().column("path").to_pylist()
    except StorageError:
        raise
    except Exception as error:  # Its errors share no base class.
        raise DataError(f"{where} whose log cannot be read: {printable(str(error))}") from None
    if "deletionVectors" in features or settings.get("delta.columnMapping.mode", "none") != "none":
        raise DataError(f"{where} with deletion vectors or renamed columns, which are not read. {_EXPORT}")
    return {posixpath.join(table, unquote(name)) for name in names}
