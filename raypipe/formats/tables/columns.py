"""A file whose records have named columns."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raypipe.config import SourceConfig
from raypipe.errors import ConfigError, SampleError
from raypipe.formats.records import Contents, ReadSettings
from raypipe.formats.strings import to_strings
from raypipe.formats.tables.id_lists import to_documents
from raypipe.formats.tables.outlines import CONTENTS, CONTENTS_TYPE, OUTLINE
from raypipe.formats.tables.roles import (
    EXTRA_COLUMNS,
    LOSS_MASKS,
    USUAL_COLUMNS,
    Roles,
    Shape,
    choose_roles,
    named_columns,
)
from raypipe.storage.files import File
from raypipe.util.documents import Documents

SPLIT_COLUMN = "split"


class Table(Contents):
    """Records with named columns, and the choice of the columns that their samples come from."""

    has_split_column = False
    """Whether a column may mark some of its records as held out, and so has to be read."""

    def __init__(self, file: File, settings: ReadSettings) -> None:
        self.file, self.settings = file, settings

    def explain_columns(self, present: Mapping[str, Shape]) -> str:
        """Gives the format's own advice for a file that lacks the source's columns. It follows a sentence."""
        return ""

    def choose_columns(self, present: Mapping[str, Shape], has_records: bool) -> None:
        """`present` has nested columns under their dotted paths. With a transform, only its results have roles."""
        source = self.settings.source
        roles = None if self.settings.reads_all_columns else choose_roles(source, present)
        if roles is None and has_records and not self.settings.reads_all_columns:
            raise self.file.fault(_explain_missing(source, present) + self.explain_columns(present))
        self.has_split_column = present.get(SPLIT_COLUMN) == "scalar" and source.split != "all"
        self.roles = roles or Roles("text", {}, {}, is_guess=False)
        self.kind, self.columns = self.roles.kind, self.roles.main
        masks = self.roles.columns.keys() & {"labels", "mask", *LOSS_MASKS}
        self.has_labels = bool(masks) if self.kind == "tokens" else self.kind != "text"

    def refuse_repeated(self, names: Sequence[str]) -> None:
        if repeated := [name for name in self.roles.columns.values() if names.count(name) > 1]:
            raise self.file.fault(f"has several columns called {repeated[0]!r}. Rename all but one.")

    @property
    def other_choices(self) -> list[list[str]]:
        """Where the columns were guessed, these are the usual ones that were passed over."""
        chosen = next(iter(self.columns.values()), None)
        return [list(its.values()) for its in USUAL_COLUMNS if self.roles.is_guess and chosen not in its.values()]

    def check_guess(self, records: Sequence[Mapping[str, Any]]) -> None:
        """Refuses a record that would count as empty, only because it has other columns than the guessed ones."""
        if others := self.other_choices:
            chosen = next(iter(self.columns.values()))
            for index in [index for index, record in enumerate(records) if record.get(chosen) is None]:
                for names in others:
                    if all(_is_filled(records[index].get(name)) for name in names):
                        raise SampleError(index, f"has {names} where others have {chosen!r}. Name the column to read.")

    def from_columns(
        self, columns: Mapping[str, pa.ChunkedArray], plain_chats: Mapping[str, pa.Array]
    ) -> pa.Table | Documents:
        """Makes samples from each role's integers or strings, and from the outlines and contents of plain chats."""
        if self.kind == "tokens":
            source = self.settings.source
            return to_documents(columns, self.settings.ignore_index, bool(source.keep_per_token), source.shifted_labels)
        strings = {role: to_strings(column) for role, column in columns.items()}
        # Every file of a source gives the same columns, so that their tables can be joined.
        count = len(next(iter(strings.values())))
        nulls = dict.fromkeys(EXTRA_COLUMNS[self.kind], blank := pa.nulls(count, pa.large_string()))
        if self.kind == "text" and self.settings.source.label:
            nulls["text_pair"] = blank
        if self.settings.source.reads_prompts:
            nulls["output" if self.kind == "alpaca" else "completion"] = blank
        if self.kind == "messages":
            nulls |= dict.fromkeys(["messages", "prompt", "completion", OUTLINE], blank)
            nulls[CONTENTS] = pa.nulls(count, CONTENTS_TYPE)
        return pa.table(dict(sorted({**nulls, **strings, **plain_chats}.items())))


def _is_filled(value: Any) -> bool:
    return bool(len(value) if isinstance(value, np.ndarray) else value)


def _explain_missing(source: SourceConfig, present: Mapping[str, Shape]) -> str:
    lacking = {role: name for role, name in named_columns(source).items() if name not in present}
    missing, example = " or ".join(map(repr, lacking.values())), "text: content"
    usual = "input_ids, messages, prompt and completion, text, instruction and output, or chosen and rejected"
    if source.reads_prompts:
        usual, example = "messages, prompt or instruction", "prompt: question"
    elif source.texts or "label" in lacking:
        example = "texts: [query, positive]" if source.texts else "label: sentiment"
    remedy = f"Name the right one in the source, as in `{example}`."
    if lacking.keys() == {"label"}:
        remedy += " To predict for records that have no labels, let a transform give each a stand-in."
    return f"has no column {missing or usual}. Its columns are {list(present)!s:.2000}. {remedy}"


def unknown_column(setting: str, name: str, present: Iterable[str], where: str) -> ConfigError:
    names = {each.lower(): each for each in present}
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    advice = f"Did you mean {names[nearest[0]]!r}?" if nearest else f"The columns are {list(names.values())!s:.2000}."
    return ConfigError(f"sources.{setting} reads the column {name!r}, which is not in {where}. {advice}")
