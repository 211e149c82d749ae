"""The source of a starter config: the settings that `raypipe inspect` guesses, each with a note that says so."""

import re
from statistics import median
from typing import Any

from raypipe.chat.records import SPELLS_MESSAGES
from raypipe.cli.guessing import Columns, guess_columns, guess_dtype, guess_pair, is_rendered, peek_columns, type_name
from raypipe.cli.sampling import PATIENCE_SECONDS, Sample, seconds_to_count, take_sample
from raypipe.cli.suggesting import MOST_CLASSES, Suggestion, is_encoder, suggest_objective
from raypipe.config import Config, ObjectiveConfig, StorageConfig
from raypipe.errors import ConfigError, UnclearError
from raypipe.formats.records import PAIR_KINDS, ReadSettings
from raypipe.formats.tables.columnar import ColumnarReader
from raypipe.formats.tables.id_lists import USUAL_IGNORE_INDEX
from raypipe.formats.tables.roles import CONTEXT_COLUMNS, SYSTEM_COLUMNS
from raypipe.objectives.classification import find_class_names, find_whole_floats
from raypipe.sources.catalog import LARGE_PART_BYTES
from raypipe.sources.discovery import find_data
from raypipe.sources.estimate import LONG_START_SECONDS
from raypipe.sources.source import Source, open_source
from raypipe.stages.doubts import try_first_records
from raypipe.stages.metadata import Metadata
from raypipe.stages.opening import complete_metadata
from raypipe.stages.separators import refuse_joined_documents
from raypipe.stages.skipping import merged
from raypipe.stages.trial import try_selection
from raypipe.storage.files import File
from raypipe.storage.names import is_compressed
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.kinds import load_tokenizer

SEQ_LEN, _ENCODER_SEQ_LEN = 2048, 512
_PEEKED_FILES = 8
"""Spark leaves parts with no rows, which tell nothing."""


class Starter:
    def __init__(self, config: Config) -> None:
        self.notes: list[str] = []
        self._config = given = config.sources[0]
        files = self._choose_files()
        peeks = (peek_columns(file, given.format) for file in files[:_PEEKED_FILES])
        self.columns: Columns = next(filter(None, peeks), {})
        self.config = config
        """The config as it was given, with the objective that is guessed."""
        tokenizer = load_tokenizer(config.tokenizer) if config.tokenizer else None
        if suggestion := suggest_objective(self.columns, tokenizer):
            self._take_objective(suggestion, tokenizer)
        else:
            self._choose_columns()
        seconds = 0 if given.dtype else seconds_to_count(files, given)
        self._is_sampled = seconds > PATIENCE_SECONDS
        try:
            self.source = self._open()
        except ConfigError:  # With so few settings, only a missing dtype can be the cause.
            self._is_sampled = False
            dtype = guess_dtype(max(files, key=lambda file: file.size))
            self._set(f"There is no header, so dtype {dtype} is a guess. Give --dtype if it is another.", dtype=dtype)
            self.source = self._open()
        example = self.source.catalog.example
        if not suggestion and is_encoder(tokenizer) and not example.has_labels:
            self._take_objective(Suggestion("masked", {}, "The tokenizer is an encoder's"), tokenizer)
        elif not suggestion and "label" in self.columns and self.source.kind in ("text", "messages"):
            self.notes.append("To predict the column 'label' instead, set `objective: classification`.")
        main = example.columns
        self._guess_encoding(main, config.tokenizer is not None)
        self._answer_doubts()
        if self.source.kind not in PAIR_KINDS and (pair := guess_pair(self.columns)):
            settings = ", ".join(f"`{role}: {name}`" for role, name in pair.items())
            self.notes.append(f"It also holds preference pairs. To read those instead, set {settings}.")
        self.sampled = self._choose_streaming(seconds)
        """The source as streamed, and a sample of it, where counting it or reading its pieces takes too long."""

    @property
    def settings(self) -> dict[str, Any]:
        return self._config.model_dump(mode="json", exclude_defaults=True, exclude={"reads_prompts"})

    def _set(self, note: str, **settings: object) -> None:
        self.notes.append(note)
        self._config = self._config.model_copy(update=settings)

    def _take_objective(self, suggestion: Suggestion, tokenizer: Tokenizer | None) -> None:
        name, settings, reason = suggestion
        self._set(f"{reason}, so `objective: {name}` is a guess.", **settings)
        is_short = is_encoder(tokenizer) or (not tokenizer and name != "generation")
        packing = {"seq_len": _ENCODER_SEQ_LEN if is_short else SEQ_LEN}
        self.config = Config.of(dict(self.config) | {"sources": self._config, "packing": packing, "objective": name})
        (self._config,) = self.config.sources

    def _open(self, stream: bool = False) -> Source:
        config = self._config.model_copy(update={"stream": stream or self._is_sampled})
        return open_source(ReadSettings(config, SEQ_LEN, USUAL_IGNORE_INDEX))

    def _choose_streaming(self, seconds: float) -> tuple[Source, Sample] | None:
        if not (self._is_sampled or self.source.catalog.large_parts):
            return None
        streamed = self.source if self._is_sampled else self._open(stream=True)
        sample = take_sample(streamed)
        slices = [one for one in sample.task.slices or () if one.count]
        mean_file_bytes = sum(one.size for one in slices) / sample.share / len(streamed.shards)
        parts = [
            one.contents.group_bytes
            if isinstance(one.contents, ColumnarReader) and one.contents.group_bytes
            else mean_file_bytes * is_compressed(one.contents.file.name)
            for one in slices
        ]
        reader = streamed.shards[0].reader_class
        is_large = not self._is_sampled or median(parts) > LARGE_PART_BYTES
        if is_large and not reader.streams_whole_groups:
            note = "Its files or row groups are large and cannot be read in pieces, so the config streams them."
            self._set(f"{note} That mixes them better, in less memory.", stream=True)
        elif seconds > LONG_START_SECONDS and (streamed.commits or not reader.has_footer):
            self._set("Counting its records would take minutes or more, so the config streams it.", stream=True)
        elif seconds > LONG_START_SECONDS:
            self.notes.append(
                "Opening so many files is slow. Give the source a manifest, and run `raypipe index` once."
            )
        return streamed, sample

    def _choose_files(self) -> list[File]:
        """Where the loader would refuse the folder, the config takes the first remedy that the refusal names."""
        while True:
            try:
                return find_data(self._config, StorageConfig()).files
            except UnclearError as error:
                self._take_remedy(error)

    def _take_remedy(self, error: UnclearError) -> None:
        own = self._config.model_dump(include=error.settings.keys() & {"exclude", "ignore", "roles"}, exclude_none=True)
        settings = {name: tuple(v) if isinstance(v, list) else v for name, v in merged(error.settings, own).items()}
        if self._config.model_copy(update=settings) == self._config:
            raise error
        self._set(f"{error} The config takes the first suggestion, as a guess.", **settings)

    def _choose_columns(self) -> None:
        if guess := guess_columns(self.columns, self._config):
            names = " and ".join(map(repr, guess.values()))
            reason = "These look like preference pairs" if "chosen" in guess else "None of the usual columns is there"
            self._set(f"{reason}, so reading {names} is a guess.", **guess)
            read = {*guess.values(), *(() if "text" in guess else (*SYSTEM_COLUMNS, *CONTEXT_COLUMNS))}
            texts = [name for name, values in self.columns.items() if type_name(values) == "string" and any(values)]
            if unread := [name for name in texts if name not in read]:
                self.notes.append(
                    f"The text in {unread} is not read. If it belongs to the examples, join it to them first."
                )
        elif self.columns.keys() >= {"text", "instruction", "output"}:
            self.notes.append("All of the column 'text' is trained. To train on outputs alone, set `output: output`.")

    def _guess_encoding(self, main: dict[str, str], has_tokenizer: bool) -> None:
        """Guesses the settings whose absence the loader sees only with a tokenizer, or whose values it cannot tell."""
        answers = self.columns.get(main.get("completion") or main.get("chosen", ""), [])
        if any(isinstance(text, str) and re.match(SPELLS_MESSAGES, text) for text in answers):
            self._set("Its strings spell messages, so the config reads them as chats.", chat=True)
        elif not has_tokenizer and is_rendered(self.columns.get(main.get("text") or main.get("prompt", ""), [])):
            note = (
                "A chat template has rendered this text, so its special tokens are parsed. Name its model's tokenizer."
            )
            self._set(note, special_tokens="parse")
        else:
            return
        self.source = self._open()

    def _guess_labels(self, config: Config, source: Source) -> dict[str, object]:
        """Gives the keys that a classification needs where its labels are strings or whole floats."""
        if not config.objective.classes and (names := find_class_names(source)):
            self.notes.append("objective.classes has the labels of the first records. Add any others.")
            return {"classes": names}
        if not (numbers := find_whole_floats(config, [source])):
            return {}
        key = "regression" if source.config.label == "score" or len(numbers) > MOST_CLASSES else "classes"
        self.notes.append(f"The first labels are whole floats, so objective.{key} is a guess.")
        return {key: numbers if key == "classes" else True}

    def _answer_doubts(self) -> None:
        """Try the first records as the loader does, and take the settings that each of its refusals names."""
        while True:
            config = self.config.model_copy(update={"sources": (self.source.config,)})
            try:
                self.source = source = try_selection(self.source, config)
                if keys := self._guess_labels(config, source):
                    objective = ObjectiveConfig.of({"type": "classification", **keys})
                    self.config = config = config.model_copy(update={"objective": objective})
                if config.tokenizer:
                    complete_metadata(config, [source])
                else:
                    refuse_joined_documents(source, None)
                    try_first_records(Metadata(config, [source], None, None), source)
                return
            except UnclearError as error:
                self._take_remedy(error)
                self.source = self._open()
