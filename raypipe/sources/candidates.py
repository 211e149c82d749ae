"""Telling a folder's data from the notes, sidecars and settings that lie beside it."""

import posixpath
import re
import zipfile
from collections import defaultdict
from contextlib import suppress
from itertools import chain

from raypipe.config import SourceConfig
from raypipe.errors import DataError, UnavailableError, UnclearError
from raypipe.formats.other_files import ARCHIVE_NAME, SIGNATURE_BYTES, refuse_other_files
from raypipe.formats.registry import READERS, indexed_reader, peek, reader_by_magic, reader_by_suffix
from raypipe.formats.tables.roles import choose_roles, named_columns
from raypipe.storage.files import File
from raypipe.storage.listing import escape
from raypipe.storage.names import is_compressed, stem_of, suffix_of
from raypipe.util.threads import in_parallel

_NOTES = re.compile(
    r"(readme|licen[cs]e|notice|copying|(md5|sha\d*|b2)sums?|checksums?)(\.(txt|md|rst))?"
    r"|(dataset_infos?|dataset_dict|state|meta|metadata|manifest|stats|index|(generation_|tokenizer_)?config|tokenizer"
    r"|vocab|special_tokens_map|added_tokens)\.json"
    r"|merges\.txt|tokenizer\.model|.*\.(crc|md5|sha\d*|pkl|lock)",
    re.IGNORECASE,
)
"""The names of files that are passed over unread."""
_UNREADABLE = re.compile(r"(.*)\.(lz4|br|snappy|sz|part|partial|incomplete|crdownload)", re.IGNORECASE)
_PEEKED_RECORDS, _PEEKED_FILES, _MOST_FAMILIES = 20, 3, 256
_MOST_NOTE_BYTES = 2**20
"""Text files beside tables are notes, unless together they are larger than this and than a tenth of the tables."""


def choose_data(listing: list[File], source: SourceConfig, where: str) -> list[File]:
    sidecars = {
        posixpath.join(posixpath.dirname(file.path), name)
        for file in listing
        for reader in READERS
        for name in reader.sidecar_names(file.basename)
    }
    endings = tuple(suffix for reader in READERS for suffix in reader.sidecar_suffixes)
    files = [
        file
        for file in listing
        if not (_NOTES.fullmatch(file.basename) or file.basename.lower().endswith(endings) or file.path in sidecars)
    ]
    chosen = set(_choose(files, source))
    others = [file for file in files if file not in chosen and file.size]
    if chosen:
        _refuse_lost_data(others, chosen, listing, source, where)
    for file in [] if chosen else others[:_PEEKED_FILES]:
        refuse_other_files(file, file.head(SIGNATURE_BYTES), is_text=False)
    return [file for file in files if file in chosen]


def _choose(files: list[File], source: SourceConfig) -> list[File]:
    wanted = "text" if source.separator else source.format
    readers = [reader for reader in READERS if wanted in ("auto", *reader.names)]
    by_suffix = {suffix: reader for reader in reversed(readers) for suffix in reader.suffixes}
    if source.format == "text":
        return files
    sure, unsure = list[File](), {reader: list[File]() for reader in readers}
    for file in files:
        if indexed_reader(file) in readers:
            sure.append(file)
        elif reader := by_suffix.get(suffix := suffix_of(file.basename)):
            (sure if reader.is_surely_data(file.basename) else unsure[reader]).append(file)
        elif not suffix and any(reader.may_lack_suffix for reader in readers):
            sure += [file] if reader_by_magic(file.head(SIGNATURE_BYTES)) else []
    if source.dtype or (sure and all(_holds(file) == "ids" for file in sure)):
        return sure or files
    tables = [its for reader, its in unsure.items() if reader.holds == "columns"]
    texts = [file for reader, its in unsure.items() if reader.holds == "text" for file in its]
    # Where no file has the source's columns, the likeliest are chosen, so that opening them tells what is wrong.
    return (
        sure + _with_columns(sorted(chain.from_iterable(tables), key=lambda file: file.name), sure, source)
        or (texts if not named_columns(source) else [])
        or next(filter(None, tables), texts)
        or (files if wanted != "auto" else [])
    )


def _holds(file: File) -> str | None:
    """Tells what a file holds, by its suffix."""
    reader = reader_by_suffix(file.basename)
    return reader.holds if reader else None


def _may_be_notes(table: File) -> bool:
    reader = reader_by_suffix(table.basename)
    is_unsure = reader and reader.holds == "columns" and not reader.is_surely_data(table.basename)
    return bool(is_unsure) and not is_compressed(table.basename)


def _with_columns(files: list[File], sure: list[File], source: SourceConfig) -> list[File]:
    """Gives the files whose records have the source's columns. Those whose names differ only in digits go together."""
    families = defaultdict[str, list[File]](list)
    for file in files:
        families[re.sub(r"\d+", "0", file.name)].append(file)
    if len(families) > _MOST_FAMILIES:  # So many files are no notes, and looking into each would slow the start.
        return files
    # A transform may read any column, so there the other files show what a record is like.
    usual = _first_columns(sure[0]) or set() if source.transform and sure and files else set()

    def is_data(file: File) -> bool:
        if (columns := _first_columns(file, source)) is None:
            return True  # It is damaged, or in another encoding. Opening it tells that, where passing over would not.
        if source.transform:
            return bool(usual) and 2 * len(columns & usual) > len(usual)
        return choose_roles(source, dict.fromkeys(columns, "scalar")) is not None

    found = in_parallel(lambda family: any(map(is_data, family[:_PEEKED_FILES])), families.values())
    return [file for family, has_columns in zip(families.values(), found) if has_columns for file in family]


def _first_columns(file: File, source: SourceConfig | None = None) -> set[str] | None:
    """Gives the keys of a file's first records and the source's dotted paths, or None if the file cannot be opened."""
    try:
        refuse_other_files(file, file.head(SIGNATURE_BYTES), is_text=True)
        records = peek(file, _PEEKED_RECORDS) if file.size else []
    except UnavailableError:
        raise
    except DataError:
        return None
    keys = {key for record in records for key in record}
    return keys | {name for name in (named_columns(source).values() if source else ()) if name.split(".")[0] in keys}


def _refuse_lost_data(
    others: list[File], chosen: set[File], listing: list[File], source: SourceConfig, where: str
) -> None:
    """Refuses a folder in which a file that would be passed over seems to hold some of the data."""
    present = {file.basename for file in listing}
    stems = {stem_of(name) for file in chosen for name in file.name.split("/")}
    for file in others if source.exclude != () else ():
        archive, unreadable = ARCHIVE_NAME.search(file.basename), _UNREADABLE.fullmatch(file.basename)
        if archive and stem_of(file.basename[: archive.start()]) not in stems and _may_add_data(file, present):
            what = "an archive that is not unpacked there. Unpack it"
        elif unreadable and reader_by_suffix(unreadable[1]) and stem_of(unreadable[1]) not in stems:
            what = "data that is unfinished, or compressed in a way that is not read. Replace it with a plain file"
        else:
            continue
        globs = [escape(file.name)]
        raise UnclearError(f"{where} holds {file.name!r}, {what}, or set `exclude: {globs}`.", exclude=globs)
    texts = [file for file in others if _holds(file) == "text"]
    has_tables = any(_holds(file) != "ids" for file in chosen) and not source.dtype
    most = max(_MOST_NOTE_BYTES, sum(file.size for file in chosen) // 10)
    if len(texts) > len(chosen) and all(map(_may_be_notes, chosen)):
        most = 0  # Documents often have a few such tables beside them, which only describe them.
    if source.format == "auto" and source.exclude != () and has_tables and sum(file.size for file in texts) > most:
        globs = sorted({f"*{file.name.removeprefix(stem_of(file.name))}" for file in texts})
        raise UnclearError(
            f"{where} holds tables, and also more text files than notes would be, such as {texts[0].name!r}. "
            f"To read the tables, set `exclude: {globs}` on the source. To read the text files, exclude the tables.",
            exclude=globs,
        )


def _may_add_data(archive: File, present: set[str]) -> bool:
    """Only a zip archive can be listed without reading all of it."""
    with archive.open() as opened, suppress(zipfile.BadZipFile), zipfile.ZipFile(opened.handle) as members:
        names = map(posixpath.basename, members.namelist())
        return any(reader_by_suffix(name) and name not in present and not name.startswith(".") for name in names)
    return True
