"""Telling formats apart, by magic and by name. Nothing is guessed from the values in a file."""

import re
from collections.abc import Callable

from raypipe.read.shard import ReadSettings, Shard
from raypipe.read.storage.files import File
from raypipe.read.tables import arrow, jsonl, parquet, parquet_footer, text
from raypipe.read.tokens import datatrove, llmc, llmq, megatron, raw

_OPENERS: dict[str, Callable[[File, ReadSettings], Shard]] = {
    "parquet": parquet.ParquetShard,
    "arrow": arrow.ArrowShard,
    "jsonl": jsonl.JsonlShard,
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
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "text": (".txt", ".text", ".md"),
    "datatrove": (".ds",),
    "raw": (".bin", ".npy"),
    **dict.fromkeys(["llmq", "llmc", "megatron"], (".bin",)),
}
_NOT_DATA = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch model checkpoint",
    b"\x80\x02\x8a\x0al\xfc\x9cF": "a pickled PyTorch model checkpoint",
    b"GGUF": "a GGUF model checkpoint",
    b"*" * 32: "an llmq file whose writer was stopped before it wrote the header. Write it again",
    megatron.MAGIC: "a Megatron index. Name the .bin file beside it",
    **llmc.OTHER_FILES,
}
_NOT_DATA_PATTERNS = {
    re.compile(rb'.{4}\0{4}\{"', re.DOTALL): "a safetensors model checkpoint",
    re.compile(rb"\x80[\x04\x05]\x95.{4}\0{4}", re.DOTALL): "a pickle, which is never loaded",
}
_HEAD_BYTES = 64


def suffix_of(name: str) -> str:
    """In lower case, and from before any compression: `A.JSONL.gz` gives `.jsonl`."""
    found = re.search(r"(\.[^./]+?)(\.gz|\.zstd?)?$", name.lower())
    return found[1] if found else ""


def format_by_magic(head: bytes) -> str | None:
    return next((name for magic, name in _MAGICS.items() if head.startswith(magic)), None)


def open_shard(file: File, settings: ReadSettings) -> Shard | None:
    """None for a file of no bytes, unless its format gives that a meaning."""
    wanted = settings.source.format
    named = next((name for name, suffixes in SUFFIXES.items() if suffix_of(file.name) in suffixes), None)
    # An index is the surest sign, because the data that it describes may start with any bytes.
    if wanted == "auto" and named == "raw" and megatron.find_index(file):
        wanted = "megatron"
    if not file.size and wanted != "megatron" and named not in ("datatrove", "text"):
        return None
    head = file.head(_HEAD_BYTES)
    _refuse_other_files(file, head, is_text=(named if wanted == "auto" else wanted) == "text")
    found = wanted if wanted != "auto" else named if named == "text" else format_by_magic(head) or named
    if found is None and settings.source.dtype:
        found = "raw"
    if found is None:
        raise file.fault(
            f"is in no format known by its name or first bytes. Set format to one of {', '.join(_OPENERS)}."
        )
    if found == "raw" and format_by_magic(head) not in (None, "raw"):
        raise file.fault(f"has a {format_by_magic(head)} header, which would be read as tokens. Leave format as auto.")
    with file.naming_errors():
        return _OPENERS[found](file, settings)


def _refuse_other_files(file: File, head: bytes, is_text: bool) -> None:
    matches = [what for magic, what in _NOT_DATA.items() if head.startswith(magic) and (not is_text or b"lfs" in magic)]
    matches += [what for pattern, what in _NOT_DATA_PATTERNS.items() if pattern.match(head)]
    if matches:
        raise file.fault(f"is not training data: it is {matches[0]}.")
