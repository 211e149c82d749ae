"""The objective of classification and regression: a text, a pair of texts or a chat, with one label."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Self

import numpy as np
import pyarrow as pa

from raypipe.config import Config, Overlong
from raypipe.config.section import brief
from raypipe.errors import ConfigError, DoubtError, SampleError
from raypipe.objectives.base import LaidOut, Objective, check_whole_examples, unsuited
from raypipe.objectives.encoders import Chats, Completions, Inputs, RecordEncoder, is_chat
from raypipe.pack.fitting import without_spans
from raypipe.sources.source import Source
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.util.arrays import Array
from raypipe.util.documents import Documents

_LABEL, _SECOND_LENGTH = "label", "second_length"
"""Segment columns: an example's label, and the tokens of its second text, or -1 if it has only one text."""
_SPELT_VALUE = re.compile(r"(?ai) *(|true|false|-?(0|[1-9]\d{0,30})(\.\d+)?(e[-+]?\d+)?) *")


@dataclass(frozen=True)
class Classification(Objective):
    is_regression: bool = False
    num_classes: int = 0
    """How many classes there are at least, as `classes` or the first records show."""
    likely_classes: tuple[int, ...] = ()
    """The classes that the first labels may stand for, if they are whole floats and no setting says what they are."""
    takes_token_types: bool = False
    ignore_index: int = 0
    pads_left: bool = False
    pad_id: int | None = None

    model = "classifier"
    holds = "the labels of a classification"

    @classmethod
    def of(cls, config: Config, sources: Sequence[Source], tokenizer: Tokenizer | None) -> Self:
        classes = config.objective.classes
        labels = list(classes.values()) if classes else [_read(text) for one in sources for text in one.first_labels]
        return cls(
            config.objective.regression or any(isinstance(label, float) for label in labels),
            max((label + 1 for label in labels if isinstance(label, int)), default=0),
            tuple(find_whole_floats(config, sources)),
            isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.inference.takes_token_types,
            config.batch.ignore_index,
            config.batch.padding_side == "left",
            tokenizer.eos_id if tokenizer else None,
        )

    @property
    def takes_blank_lines(self) -> bool:
        return not self.is_regression

    def choose_encoder(self, source: Source, tokenizer: Tokenizer | None) -> type[RecordEncoder]:
        if source.kind == "text":
            return LabelledTexts
        if source.kind not in ("messages", "completions", "alpaca"):
            raise unsuited(source, "classification", "a text or a chat. Name its column, as in `text: content`")
        return LabelledChats if is_chat(source, tokenizer) else LabelledCompletions

    def check(self, config: Config, encoder: RecordEncoder, overlong: Overlong) -> None:
        check_whole_examples(self, config, encoder, overlong)
        source = encoder.source
        if (names := find_class_names(source)) and not config.objective.classes:
            raise ConfigError(
                f"The labels of source {source.name!r} are strings, so objective.classes must list them all, in the "
                f"order of their numbers. Its first records have `classes: {json.dumps(names[:100])}`."
            )
        if self.likely_classes:
            raise ConfigError(
                "The first records' labels are floats, but all are whole, as when pandas stores classes of which some "
                "are missing. If they are classes, list them all in the objective. The first records have "
                f"`classes: {list(self.likely_classes[:100])}`. Otherwise set `regression: true` there."
            )
        if isinstance(encoder, Inputs):
            encoder.check_room(config, texts=1 + ("text_pair" in (source.output or source.catalog.example).columns))

    def examples(self, documents: Documents, encoder: RecordEncoder) -> Documents:
        unused = {"labels", *(() if self.takes_token_types else ["token_type_ids"])}
        columns = {name: column for name, column in documents.token_columns.items() if name not in unused}
        return replace(documents, token_columns=columns)

    def truncate(self, examples: Documents, encoder: RecordEncoder, seq_len: int, is_padded: bool) -> Documents:
        """Cuts as transformers does: the shorter text keeps up to half of the room, and the longer one the rest."""
        is_pair, spans = examples.segment_columns[_SECOND_LENGTH] >= 0, np.zeros((2, len(examples), 2), np.int64)
        for texts, chosen in (1, ~is_pair), (2, is_pair):
            template = encoder.inputs.template(texts)
            places, size = (template.places, template.size) if isinstance(encoder, Inputs) else ([0], 0)
            second, room = examples.segment_columns[_SECOND_LENGTH][chosen].clip(0), seq_len - size
            first = examples.lengths[chosen] - size - second
            lengths, is_longer = np.column_stack([first, second]), np.column_stack([first > second, first <= second])
            shorter = lengths.min(axis=1, keepdims=True).clip(max=room // 2)
            kept = np.minimum(lengths, np.where(is_longer, room - shorter, shorter))
            starts = np.column_stack([np.full(len(first), places[0]), first + places[-1]])
            spans[:, chosen] = starts + (0 if encoder.inputs.cuts_left else kept), lengths - kept
        return without_spans(examples, *spans)

    def arguments(self, batch: LaidOut) -> dict[str, Any]:
        ids = batch.inputs["input_ids"]
        arguments = {"input_ids": ids, "attention_mask": batch.inputs["attention_mask"].long()}
        if self.takes_token_types:
            arguments["token_type_ids"] = ids.new_zeros(ids.shape)
        if self.pads_left and "position_ids" in batch.inputs:
            arguments["position_ids"] = batch.inputs["position_ids"]
        labels = np.zeros(len(ids), np.float32) if self.is_regression else np.full(len(ids), self.ignore_index)
        if count := batch.segments.stop - batch.segments.start:
            labels[:count] = batch.columns[_LABEL][batch.segments]
        return arguments | {"labels": batch.to_tensor(labels)}

    def check_outputs(self, count: int) -> None:
        if self.is_regression and count > 1:
            raise ConfigError(
                f"The labels make a regression, but the model has {count} outputs. Load it with "
                "num_labels=1. If the labels are classes, list them in objective.classes."
            )
        if not self.is_regression and count < (needed := max(self.num_classes, 2)):
            raise ConfigError(
                f"The labels number at least {needed} classes, but the model has {count} outputs. Load it with "
                f"num_labels={needed}. For a regression, set `regression: true` in the objective."
            )


class Labelled(RecordEncoder):
    """Adds each record's label to what another encoder makes of the rest."""

    def encode(self, batch: pa.RecordBatch) -> Documents:
        labels, documents = self._labels(batch), self._encode_input(batch.drop_columns(_LABEL))
        columns = {_LABEL: labels, _SECOND_LENGTH: np.full(len(documents), -1)} | documents.segment_columns
        return replace(documents, segment_columns=columns)

    def check(self, batch: pa.RecordBatch) -> None:
        self._labels(batch)
        super().check(batch.drop_columns(_LABEL))

    def _encode_input(self, batch: pa.RecordBatch) -> Documents:
        return super().encode(batch)

    def _labels(self, batch: pa.RecordBatch) -> Array:
        """Each distinct label is read once."""
        encoded = batch[_LABEL].fill_null("null").dictionary_encode()
        codes, numbers = encoded.indices.to_numpy(), list[float]()
        firsts = map(_read, self.source.first_labels)
        takes_floats = self.objective.regression or any(isinstance(label, float) for label in firsts)
        for code, text in enumerate(encoded.dictionary.to_pylist()):
            try:
                numbers.append(self._number(text, takes_floats))
            except SampleError as error:
                error.index = int((codes == code).argmax())
                raise
        return np.array(numbers, np.float64)[codes]

    def _number(self, text: str, takes_floats: bool) -> float:
        label, classes, name = _read(text), self.objective.classes or {}, self.source.config.label
        if label is None:
            raise self._doubt(f"has no label under {name!r}.", "not isnan({})" if text == "NaN" else "{} is not null")
        if not isinstance(label, str | int | float):
            raise SampleError(0, f"has {brief(label)} under {name!r}, but a label is one string or one number.")
        is_whole = not isinstance(label, str) and abs(label) < 2**53 and label == int(label)
        truths = [one for one in classes if one.lower() == str(label).lower()] if isinstance(label, bool) else []
        for spelling in str(json.loads(text)), *truths, str(int(label) if is_whole else label):
            if spelling in classes:
                return classes[spelling]
        if is_whole and int(label) < 0 and (classes or not takes_floats):
            test = "{}::double >= 0" if text.startswith('"') else "{} >= 0"
            raise self._doubt(f"has the label {label}, which usually marks a record that has none.", test)
        if classes:  # Many tables store numbers, and keep the classes' names elsewhere.
            has_names = any(map(str.isdecimal, classes)) or find_class_names(self.source)
            if is_whole and label in classes.values() and not has_names:
                return int(label)
            raise DoubtError(0, f"has the label {brief(label)}, which is not among objective.classes. Add it there.")
        if isinstance(label, str) or not (is_whole or (takes_floats and abs(label) < 2**127)):
            kind = "numbers" if takes_floats else "integers"
            raise DoubtError(
                0,
                f"has the label {brief(label)}, where the first records have {kind}. A transform can make them alike.",
            )
        return label

    def _doubt(self, reason: str, test: str) -> DoubtError:
        """`test` has braces for the column. A transform's results are beyond the reach of `where`."""
        config, classes = self.source.config, self.objective.classes or {}
        firsts = [_read(text) for text in self.source.first_labels]
        if all(
            one is None or (isinstance(one, int | float) and one < 0 and f"{one:g}" not in classes) for one in firsts
        ):
            stand_in = {config.label: next(iter(classes), 0)}
            return DoubtError(
                0,
                f"{reason} None of the first records has one. To predict for them, let a transform give each a "
                f"stand-in, as `lambda row, seed: row | {stand_in}` does. To train, read another split, "
                "or leave these out with `where` if later records have labels.",
            )
        if config.transform:
            return DoubtError(0, f"{reason} To leave it out, let the transform return None.")
        path = [part if part.isidentifier() else json.dumps(part) for part in (config.label or "").split(".")]
        wanted = test.format(".".join(path))
        return DoubtError(0, reason, where=f"({config.where}) and {wanted}" if config.where else wanted)


class LabelledTexts(Labelled, Inputs):
    def _encode_input(self, batch: pa.RecordBatch) -> Documents:
        first, second = (self.inputs.encode_plain(batch[name]) for name in ("text", "text_pair"))
        has_text, is_pair = (np.asarray(batch[name].is_valid()) for name in ("text", "text_pair"))
        singles, pairs = np.flatnonzero(~is_pair), np.flatnonzero(is_pair)
        alone = self.inputs.template(1).fill([first.take(singles)], has_text[singles])
        paired = self.inputs.template(2).fill([first.take(pairs), second.take(pairs)], is_kept=True)
        documents = Documents.join([alone, paired]).take(np.concatenate([singles, pairs]).argsort())
        return documents.with_segment_columns(**{_SECOND_LENGTH: np.where(is_pair, second.lengths, -1)})


class LabelledCompletions(Labelled, Completions):
    needs_completion = False


class LabelledChats(Labelled, Chats):
    form = "whole"


def check_stored_classes(sources: Sequence[Source], classes: Mapping[str, int]) -> None:
    """Labels that are stored as numbers stay as they are, so their names must agree with `classes` and each other."""
    stored = {names: source.name for source in sources for names in source.class_names}
    for names, source in stored.items():
        if _renumbers(names, classes) and not any(map(str.isdecimal, classes)):
            raise ConfigError(
                f"Source {source!r} stores its labels as the numbers of {list(names)!s:.2000}, but objective.classes "
                "numbers those names otherwise. List them in the stored order, or let a transform give each label's "
                "name."
            )
    for first, second in combinations(stored, 2):
        is_moved = _renumbers(first, {name: number for number, name in enumerate(second)})
        if is_moved or (not classes and any(map(str.__ne__, first, second))):
            raise ConfigError(
                f"Source {stored[first]!r} stores its labels as the numbers of {list(first)!s:.2000}, but a file of "
                f"{stored[second]!r} as those of {list(second)!s:.2000}. List the classes in objective.classes. Where "
                "a source's numbers mean other classes than they do there, let a transform give each label's name."
            )


def _renumbers(names: Sequence[str], numbers: Mapping[str, int]) -> bool:
    return any(numbers.get(name, place) != place for place, name in enumerate(names))


def find_class_names(source: Source) -> list[str]:
    """Gives the labels of a source's first records if any of them is a string, and else none."""
    labels = {str(json.loads(text)): _read(text) for text in source.first_labels}
    names = sorted(name for name, label in labels.items() if isinstance(label, str | int | float))
    return names if any(isinstance(label, str) for label in labels.values()) else []


def find_whole_floats(config: Config, sources: Sequence[Source]) -> list[int]:
    """Gives the classes that the first labels may be, if they would make a regression although none is a fraction."""
    labels = [_read(text) for source in sources for text in source.first_labels]
    floats = [label for label in labels if isinstance(label, float)]
    if config.objective.classes or config.objective.regression or not floats or not all(map(float.is_integer, floats)):
        return []
    return sorted({int(label) for label in labels if isinstance(label, int | float) and label >= 0}) or [0, 1]


def _read(text: str) -> Any:
    """Reads a label from its JSON. CSV has only strings, so one that spells a number or a bool counts as that."""
    label = json.loads(text)
    if isinstance(label, str) and _SPELT_VALUE.fullmatch(label):
        label = json.loads(label.lower()) if label.strip() else None
    return None if isinstance(label, float) and math.isnan(label) else label
