"""`raypipe inspect`: what lies at a path, and a config to start from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from raypipe.cli.figures import Figure
from raypipe.cli.guessing import Columns, guess_columns, guess_dtype, is_rendered, peek_columns, type_name
from raypipe.cli.sampling import sample_lengths, sample_pieces
from raypipe.config import Config, SourceConfig
from raypipe.errors import ConfigError
from raypipe.read.discovery import find_data
from raypipe.read.shard import Kind, ReadSettings, Shard
from raypipe.read.source import Source, open_source
from raypipe.read.splits import find_splits, keep_split, training_split
from raypipe.read.tables.columns import TableShard
from raypipe.read.tables.id_lists import USUAL_IGNORE_INDEX
from raypipe.stages.metadata import EXAMPLE_KINDS, complete_metadata
from raypipe.util.arrays import string_bytes
from raypipe.util.documents import Documents

_SEQ_LEN = 2048
_SIZES = {"packing": {"seq_len": _SEQ_LEN}, "batch": {"global_size": 64}}
_TEXT_TOKENIZER = "openai-community/gpt2"
_CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BYTES_A_TOKEN = 4
_PEEKED_FILES = 8
"""Spark leaves parts with no rows, which tell nothing."""


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    read_as: str | None


@dataclass(frozen=True)
class FileEntry:
    path: str
    format: str
    bytes: int
    documents: int | None
    """None in a token file with no document index."""
    tokens: Figure | None
    """None where only reading the file would tell."""


@dataclass(frozen=True)
class Inspection:
    formats: list[str]
    kind: Kind
    files: list[FileEntry]
    columns: list[Column]
    """Those of the first file."""
    documents: int | None
    tokens: Figure
    notes: list[str]
    config: dict[str, Any]


def inspect(path: str, format_name: str, dtype: str | None, tokenizer: str | None) -> Inspection:
    given = {"path": path, "format": format_name, "dtype": dtype}
    named: Any = {"type": "byte"} if tokenizer == "byte" else tokenizer
    # Anchored, so that the starter loads wherever it is saved.
    config = Config.of({"sources": given, "tokenizer": named, **_SIZES}).anchored(Path.cwd())
    source, columns, notes = _open_by_guessing(config.sources[0])
    if (
        "text" in source.shards[0].columns
        and is_rendered(columns.get(source.shards[0].columns["text"], []))
        and tokenizer != "byte"
    ):
        source = replace(source, config=source.config.model_copy(update={"special_tokens": "parse"}))
        notes.append(
            "A chat template has rendered this text, so the config parses its special tokens. They must be your tokenizer's."
        )
    settings, dtype_is_guess = (
        source.config.model_dump(mode="json", exclude_defaults=True),
        source.config.dtype != dtype,
    )
    filled = [shard for shard in source.shards if shard.num_samples]
    has_documents = source.kind != "chunks"

    if any(shard.num_tokens is None for shard in filled):
        tokens = _sample_tokens(config, source)
    else:
        tokens = Figure(sum(shard.num_tokens or 0 for shard in filled), dtype_is_guess)
    if config.tokenizer:
        named = config.tokenizer.path or named
    elif source.kind not in ("tokens", "chunks"):
        named = (
            _CHAT_TOKENIZER
            if source.kind in ("messages", "alpaca") or source.config.special_tokens
            else _TEXT_TOKENIZER
        )
        notes.append(f"Tokens are reckoned at {_BYTES_A_TOKEN} bytes each. Give your model's --tokenizer to do better.")
    if not has_documents:
        notes.append("There is no document index. If an id ends each document, set it as the source's eos_id.")
    if source.kind in EXAMPLE_KINDS:
        settings["overlong"] = "drop"
        notes.append("The config drops examples longer than seq_len. `raypipe plan` tells how many those are.")

    def describe(shard: Shard) -> FileEntry:
        stated = None if shard.num_tokens is None else Figure(shard.num_tokens, dtype_is_guess)
        documents = shard.num_samples if has_documents else None
        return FileEntry(shard.file.url, shard.format, shard.file.size, documents, stated)

    read = filled[0].roles.columns if isinstance(filled[0], TableShard) else {}
    roles = {name: role for role, name in read.items()}
    return Inspection(
        formats=sorted({shard.format for shard in source.shards}),
        kind=source.kind,
        files=list(map(describe, source.shards)),
        columns=[Column(name, type_name(values), roles.get(name)) for name, values in columns.items()],
        documents=sum(shard.num_samples for shard in filled) if has_documents else None,
        tokens=tokens,
        notes=notes,
        config={"sources": [settings]} | ({"tokenizer": named} if named else {}) | _SIZES,
    )


def _open_by_guessing(given: SourceConfig) -> tuple[Source, Columns, list[str]]:
    """The source, its first columns, and a note for each setting that had to be guessed."""

    def open_with(guess: dict[str, str]) -> Source:
        return open_source(ReadSettings(given.model_copy(update=guess), _SEQ_LEN, USUAL_IGNORE_INDEX))

    notes: list[str] = []
    for doubt in find_data(given.model_copy(update={"split": "all"})).doubts:
        notes.append(f"{doubt.message} The config excludes them.")
        given = given.model_copy(update={"exclude": (*(given.exclude or ()), *doubt.globs)})
    files = find_data(given.model_copy(update={"split": "all"})).files
    if split := training_split(files):
        notes.append(f"There are the splits {', '.join(find_splits(files))}. The config reads {split} alone.")
        given, files = given.model_copy(update={"split": split}), keep_split(files, split, "")
    columns = next(filter(None, (peek_columns(file, given.format) for file in files[:_PEEKED_FILES])), {})
    if guess := guess_columns(columns):
        names = " and ".join(map(repr, guess.values()))
        notes.append(f"None of the usual columns is there, so reading {names} is a guess.")
        unread = [name for name, values in columns.items() if type_name(values) == "string" and any(values)]
        if unread := [
            name
            for name in unread
            if name not in {*guess.values(), *(("input", "system") if "output" in guess else ())}
        ]:
            notes.append(f"The text in {unread} is not read. If it belongs to the examples, join it to them first.")
        return open_with(guess), columns, notes
    if columns.keys() >= {"text", "instruction", "output"}:
        notes.append(
            "The column 'text' is read, and all of it is trained. To train on outputs alone, set `output: output`."
        )
    try:
        return open_with({}), columns, notes
    except ConfigError:  # With so few settings, only a missing dtype can be the cause.
        dtype = guess_dtype(max(files, key=lambda file: file.size))
        note = f"There is no header, so dtype {dtype} is a guess. Give --dtype if it is another."
        return open_with({"dtype": dtype}), columns, [*notes, note]


def _sample_tokens(config: Config, source: Source) -> Figure:
    if config.tokenizer or source.kind == "tokens":
        lengths, share = sample_lengths(complete_metadata(config, [source]), 0)
        return Figure.count(lengths.sum() / share, share < 1)
    pieces, share = sample_pieces(source)
    size = 0
    for table in pieces.read_each(source.shards):
        assert not isinstance(table, Documents)
        size += sum(len(string_bytes(chunk)[0]) for column in table.columns for chunk in column.chunks)
    return Figure.count(size / share / _BYTES_A_TOKEN, estimated=True)
