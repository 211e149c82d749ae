"""Telling formats apart, by magic and by name. Nothing is guessed from the values in a file."""

import codecs
import re
from collections.abc import Callable

from raypipe.errors import DataError, UnavailableError
from raypipe.formats import datatrove, llmc, llmq, megatron, raw, text
from raypipe.formats.arrow import reader as arrow
from raypipe.formats.csv_records import CsvRows
from raypipe.formats.json_records import json_finder
from raypipe.formats.other_files import MANIFEST_MAGIC as MANIFEST_MAGIC
from raypipe.formats.other_files import SIGNATURE_BYTES, refuse_other_files
from raypipe.formats.parquet import footer as parquet_footer
from raypipe.formats.parquet import reader as parquet
from raypipe.formats.records import ReadSettings, Shard
from raypipe.formats.scans import Scanner
from raypipe.formats.separated import SeparatedText
from raypipe.formats.tables.sequential import HEAD_BYTES, RecordFinder, SequentialShard
from raypipe.storage import compression
from raypipe.storage.files import File

FINDERS: dict[str, Callable[[File, str | None, bytes], RecordFinder]] = {
    "jsonl": json_finder,
    "json": json_finder,
    "csv": CsvRows,
}
"""For the tables that are text. Each is given the codec, and the start of the decoded file."""
_OPENERS: dict[str, Callable[[File, ReadSettings], Shard]] = {
    "parquet": parquet.ParquetShard,
    "text": text.TextShard,
    "llmq": llmq.open_llmq,
    "llmc": llmc.open_llmc,
    "megatron": megatron.MegatronShard,
    "datatrove": datatrove.open_datatrove,
    "raw": raw.open_raw,
}
_MAGICS = {
    parquet_footer.MAGIC: "parquet",
    arrow.FILE_MAGIC: "arrow",
    llmq.MAGIC: "llmq",
    raw.NUMPY_MAGIC: "raw",
    **dict.fromkeys(llmc.MAGICS, "llmc"),
}
SUFFIXES = {
    "parquet": (".parquet", ".pq", ".parq"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    **dict.fromkeys(["jsonl", "json"], (".jsonl", ".ndjson", ".json")),
    "csv": (".csv", ".tsv"),
    "text": (".txt", ".text", ".md"),
    "datatrove": (".ds",),
    "raw": (".bin", ".npy"),
    **dict.fromkeys(["llmq", "llmc", "megatron"], (".bin",)),
}
_SUFFIX = re.compile(rf"(\.[^./]+?)({compression.SUFFIXES})?$")


def suffix_of(name: str) -> str:
    """In lower case, and from before any compression: `A.JSONL.gz` gives `.jsonl`."""
    found = _SUFFIX.search(name.lower())
    return found[1] if found else ""


def stem_of(name: str) -> str:
    """A name without its suffix and any compression: `a.b.jsonl.gz` gives `a.b`."""
    found = _SUFFIX.search(name.lower())
    return name[: len(name) - len(found[0])] if found else name


def format_by_magic(head: bytes) -> str | None:
    return next((name for magic, name in _MAGICS.items() if head.startswith(magic)), None)


def format_by_name(name: str) -> str | None:
    return next((found for found, suffixes in SUFFIXES.items() if suffix_of(name) in suffixes), None)


def open_finder(file: File, format_name: str | None, settings: ReadSettings | None = None) -> RecordFinder | None:
    """Gives what finds the records of a table that is text, or None for a file of any other format."""
    separator = settings.source.separator if settings and format_name == "text" else None
    if format_name not in FINDERS and not separator:
        return None
    codec = compression.find_codec(file)
    head = b""
    try:
        with compression.open_stream(file, codec, buffer_size=HEAD_BYTES) as stream:
            head = stream.read(HEAD_BYTES)
    except DataError as error:  # Damage is met again after the records before it.
        if not head or isinstance(error, UnavailableError):
            raise
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise file.fault("is UTF-16. Save it as UTF-8.")
    refuse_other_files(file, head[:SIGNATURE_BYTES], is_text=True)
    return SeparatedText(file, codec, separator) if separator else FINDERS[str(format_name)](file, codec, head)


def open_shard(file: File, settings: ReadSettings, scanner: Scanner) -> Shard | None:
    if (found := find_format(file, settings)) is None:
        return None
    with file.naming_errors():
        if finder := open_finder(file, found, settings):
            return SequentialShard(finder, settings, scanner)
        return arrow.ArrowShard(file, settings, scanner) if found == "arrow" else _OPENERS[found](file, settings)


def find_format(file: File, settings: ReadSettings) -> str | None:
    """None for a file of no bytes, unless its format gives that a meaning."""
    wanted = settings.source.format
    named = format_by_name(file.name)
    # An index is the surest sign, because the data that it describes may start with any bytes.
    if wanted == "auto" and named == "raw" and megatron.find_index(file):
        wanted = "megatron"
    if not file.size and wanted != "megatron" and named not in ("datatrove", "text"):
        return None
    head = file.head(SIGNATURE_BYTES)
    refuse_other_files(file, head, is_text=(named if wanted == "auto" else wanted) == "text")
    found = wanted if wanted != "auto" else named if named == "text" else format_by_magic(head) or named
    if found is None and (settings.source.dtype or settings.source.separator):
        found = "raw" if settings.source.dtype else "text"
    if found is None:
        raise file.fault(
            f"is in no format known by its name or first bytes. Set format to one of {', '.join(SUFFIXES)}."
        )
    if found == "raw" and format_by_magic(head) not in (None, "raw"):
        raise file.fault(f"has a {format_by_magic(head)} header, which would be read as tokens. Leave format as auto.")
    return found
