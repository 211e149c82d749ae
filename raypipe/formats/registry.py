"""The list of formats, and the choice of one for a file. Nothing is guessed from the values in a file."""

from contextlib import suppress
from typing import Any

from raypipe.config import SourceConfig
from raypipe.errors import ConfigError
from raypipe.formats.arrow.reader import ArrowReader
from raypipe.formats.csv_records import CsvReader
from raypipe.formats.datatrove import DatatroveReader
from raypipe.formats.json_records import JsonReader
from raypipe.formats.lance import LanceReader
from raypipe.formats.llmc import LlmcReader
from raypipe.formats.llmq import LlmqReader
from raypipe.formats.mds import MdsReader
from raypipe.formats.megatron import MegatronReader
from raypipe.formats.objects import ObjectReader
from raypipe.formats.other_files import SIGNATURE_BYTES, refuse_other_files
from raypipe.formats.parquet.reader import ParquetReader
from raypipe.formats.raw import RawReader
from raypipe.formats.reader import Reader
from raypipe.formats.records import ReadSettings
from raypipe.formats.tables.id_lists import USUAL_IGNORE_INDEX
from raypipe.formats.text import TextReader
from raypipe.storage.files import File
from raypipe.storage.names import suffix_of

READERS: list[type[Reader]] = [
    ParquetReader,
    ArrowReader,
    ObjectReader,
    LanceReader,
    MdsReader,
    JsonReader,
    CsvReader,
    TextReader,
    DatatroveReader,
    RawReader,
    LlmqReader,
    LlmcReader,
    MegatronReader,
]
"""Where several formats have one suffix, a file's name suggests the first of them."""


def format_names() -> list[str]:
    return [name for reader in READERS if reader is not ObjectReader for name in reader.names]


def reader_named(name: str) -> type[Reader]:
    for reader in READERS:
        if name in reader.names:
            return reader
    raise ConfigError(f"sources.format is {name!r:.200}, but it should be auto or one of {', '.join(format_names())}.")


def reader_by_suffix(name: str) -> type[Reader] | None:
    suffix = suffix_of(name)
    return next((reader for reader in READERS if suffix in reader.suffixes), None)


def reader_by_magic(head: bytes) -> type[Reader] | None:
    return next((reader for reader in READERS if head.startswith(reader.magics)), None)


def indexed_reader(file: File) -> type[Reader] | None:
    return next((reader for reader in READERS if reader.has_index and reader.claims(file)), None)


def likely_reader(file: File, source: SourceConfig) -> type[Reader] | None:
    """Gives the format that the settings or the file's name suggest, without reading the file."""
    if source.format != "auto":
        return reader_named(source.format)
    named = reader_by_suffix(file.name) or indexed_reader(file)
    return named or next((reader for reader in READERS if reader.is_implied_by(source)), None)


def check_format(source: SourceConfig) -> None:
    """Refuses an unknown format, and the settings that the source's format cannot follow."""
    if source.format != "auto" and reader_named(source.format).holds == "ids":
        source.check_suits_ids()
    for given, path in zip(source.given_paths, source.paths) if source.revision else ():
        reader = (
            reader_by_suffix(path.partition("?")[0].rstrip("/"))
            if source.format == "auto"
            else reader_named(source.format)
        )
        if path == given and not (reader and reader.has_versions):
            raise ConfigError(
                "sources.revision applies to a repository on the hub or to a Lance table, but the source has a path "
                "that is neither, or that has an @revision of its own. Remove the setting. For a table whose folder's "
                "name does not end in .lance, set `format: lance`."
            )


def open_reader(file: File, settings: ReadSettings, needs_table: bool = False) -> Reader | None:
    """Gives None for a file of no bytes, unless its format gives that a meaning."""
    if (found := _find_format(file, settings.source)) is None:
        return None
    if needs_table and found.holds == "ids":
        raise ConfigError(f"sources.stream is for tables and text, but {file} is a token file. Remove the setting.")
    with file.naming_errors():
        return found.open(file, settings)


def peek(file: File, count: int, format_name: str = "auto") -> list[dict[str, Any]]:
    """Gives the sound ones among a table's first records, with all their columns, to decide what a source should read.

    A file that is no table gives none, and one that cannot be opened raises a `DataError`.
    """
    if format_name == "auto":
        found = indexed_reader(file) or reader_by_magic(file.head(SIGNATURE_BYTES)) or reader_by_suffix(file.name)
    else:
        found = reader_named(format_name)
    if found and found.holds == "columns":
        settings = ReadSettings(SourceConfig(path=file.url), 1, USUAL_IGNORE_INDEX, is_peek=True)
        with file.naming_errors(), suppress(ValueError, OverflowError, RecursionError):
            return found.open(file, settings).peek(count)
    return []


def _find_format(file: File, source: SourceConfig) -> type[Reader] | None:
    named = reader_by_suffix(file.name)
    if source.format == "auto":
        chosen = next((reader for reader in READERS if reader.claims(file)), None)
    else:
        chosen = reader_named(source.format)
    if not file.size and not any(reader and reader.reads_empty(file) for reader in (chosen, named)):
        return None
    head = file.head(SIGNATURE_BYTES)
    refuse_other_files(file, head, is_text=bool(chosen and chosen.holds == "text"))
    by_magic = reader_by_magic(head)
    if not (found := chosen or by_magic or likely_reader(file, source)):
        raise file.fault(
            f"is in no format known by its name or first bytes. Set format to one of {', '.join(format_names())}."
        )
    if found.is_headerless and by_magic and by_magic is not found:
        raise file.fault(f"has a {by_magic.names[0]} header, which would be read as tokens. Leave format as auto.")
    return found
