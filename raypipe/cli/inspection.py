"""`raypipe inspect`: what lies at a path, and a config to start from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from raypipe.cli.figures import Figure
from raypipe.cli.guessing import type_name
from raypipe.cli.sampling import Sample, sample_lengths, take_sample
from raypipe.cli.sizing import Amount, StepSize, choose_sizes
from raypipe.cli.starter import SEQ_LEN, Starter
from raypipe.config import Config
from raypipe.formats.records import Kind
from raypipe.formats.registry import check_format
from raypipe.formats.strings import is_list
from raypipe.formats.tables.columns import Table
from raypipe.formats.tables.roles import UNREAD_COLUMNS
from raypipe.sources.shard import Shard
from raypipe.sources.source import Source
from raypipe.stages.metadata import Metadata
from raypipe.stages.opening import complete_metadata
from raypipe.util.arrays import Array, string_bytes
from raypipe.util.documents import Documents

_TRIAL_SIZES = {"packing": {"seq_len": SEQ_LEN}, "batch": {"global_size": 1}}
_TEXT_TOKENIZER = "openai-community/gpt2"
_CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ENCODER_TOKENIZERS = {
    "classification": "google-bert/bert-base-uncased",
    "contrastive": "sentence-transformers/all-MiniLM-L6-v2",
}
_BYTES_A_TOKEN = 4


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
    """This is None in a token file with no document index, and where the files were not counted."""
    tokens: Figure | None
    """This is None where only reading the file would tell."""


@dataclass(frozen=True)
class Inspection:
    formats: list[str]
    kind: Kind
    files: list[FileEntry]
    columns: list[Column]
    """The columns of the first file."""
    documents: int | None
    documents_estimated: bool
    tokens: Figure
    notes: list[str]
    config: dict[str, Any]
    step: StepSize


def inspect(path: str, format_name: str, dtype: str | None, tokenizer: str | None, **choice: str | None) -> Inspection:
    """`choice` holds the source's settings that choose among its files."""
    given = {"path": path, "format": format_name, "dtype": dtype} | choice
    named: Any = {"type": "byte"} if tokenizer == "byte" else tokenizer
    # Anchored, so that the starter loads wherever it is saved.
    config = Config.of({"sources": given, "tokenizer": named, **_TRIAL_SIZES}).anchored(Path.cwd())
    check_format(config.sources[0])
    starter = Starter(config)
    source, columns, notes = starter.source, starter.columns, starter.notes
    settings, config = starter.settings, starter.config
    objective = config.objective
    dtype_is_guess = source.config.dtype != dtype
    filled = [shard for shard in source.shards if not shard.is_empty]
    encoder = Metadata(config, [source], None, None).encoder(source)
    has_documents = not encoder.is_chunks

    documents, is_estimate, lengths = source.num_samples, False, None
    table: object = filled[0].opened()
    if any(shard.num_tokens is None for shard in filled):
        sampled, sample = starter.sampled or (source, take_sample(source))
        tokens, lengths = _sample_tokens(config, sampled, sample)
        if documents is None and sample.task.slices:
            documents, is_estimate = round(sample.task.pieces.counts.sum() / sample.share), sample.share < 1
            table = sample.task.slices[0].contents
    else:
        tokens = Figure(sum(shard.num_tokens or 0 for shard in filled), dtype_is_guess)
    if config.tokenizer:
        named = config.tokenizer.path or named
    elif encoder.tokenizes:
        needs_template = encoder.is_chat or source.kind == "alpaca" or source.config.special_tokens
        named = _ENCODER_TOKENIZERS.get(objective.type, _CHAT_TOKENIZER if needs_template else _TEXT_TOKENIZER)
        notes.append(f"Tokens are reckoned at {_BYTES_A_TOKEN} bytes each. Give your model's --tokenizer to do better.")
        if encoder.has_examples and objective.type not in _ENCODER_TOKENIZERS:
            notes.append("With --tokenizer, the records are also checked against your model's chat template.")
    if not has_documents:
        notes.append("There is no document index. If an id ends each document, set it as the source's eos_id.")
    if encoder.has_examples and not config.packing.overlong:
        settings["overlong"] = "drop"
        notes.append("The config drops examples longer than seq_len. `raypipe plan` tells how many those are.")

    def describe(shard: Shard) -> FileEntry:
        stated = None if shard.num_tokens is None else Figure(shard.num_tokens, dtype_is_guess)
        documents = shard.num_samples if has_documents else None
        return FileEntry(shard.file.url, shard.format, shard.file.size, documents, stated)

    read = table.roles.columns if isinstance(table, Table) else {}
    roles = {name: role for role, name in read.items() if role not in UNREAD_COLUMNS or source.kind == "alpaca"}
    sections: dict[str, Any] = {"sources": [settings]} | ({"tokenizer": named} if named else {})
    if objective.classes:
        sections["objective"] = {"type": objective.type, "classes": list(objective.classes)}
    elif objective.regression:
        sections["objective"] = {"type": objective.type, "regression": True}
    elif objective.type != "causal":
        sections["objective"] = objective.type
    amount = Amount(tokens.value, documents if has_documents else None, lengths)
    sizes, step = choose_sizes(config, amount, encoder.has_examples, drops=settings.get("overlong") == "drop")
    return Inspection(
        formats=sorted({shard.format for shard in source.shards}),
        kind=source.kind,
        files=list(map(describe, source.shards)),
        columns=[Column(name, type_name(values), roles.get(name)) for name, values in columns.items()],
        documents=amount.samples,
        documents_estimated=is_estimate,
        tokens=tokens,
        notes=notes,
        config=sections | sizes,
        step=step,
    )


def _sample_tokens(config: Config, source: Source, sample: Sample) -> tuple[Figure, Array | None]:
    """Gives the source's tokens, and those of each sampled record where no tokenizer is missing to count them."""
    task, share, _ = sample
    if config.tokenizer or source.kind == "tokens":
        lengths = sample_lengths(complete_metadata(config, [source]), 0, sample)
        return Figure.count(lengths.sum() / share, share < 1), lengths
    size = 0
    for table in task.read_each(source.shards):
        assert not isinstance(table, Documents)
        strings = (pc.list_flatten(its) if is_list(its.type) else its for its in table.columns)
        size += sum(len(string_bytes(chunk)[0]) for column in strings for chunk in column.chunks)
    return Figure.count(size / share / _BYTES_A_TOKEN, estimated=True), None
