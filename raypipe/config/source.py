"""The settings of one source."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from raypipe.config.section import Natural, Overlong, PathText, Positive, Section, Weight, anchor, check_schedule
from raypipe.errors import ConfigError
from raypipe.util import order_constants

Format = Literal[
    "auto", "parquet", "arrow", "jsonl", "json", "csv", "text", "llmq", "llmc", "megatron", "datatrove", "raw"
]
TABLE_FORMATS = ("parquet", "arrow", "jsonl", "json", "csv", "text")


class SourceConfig(Section):
    """Files of one kind."""

    prefix = "sources."

    path: PathText | Annotated[tuple[PathText, ...], Field(min_length=1)]
    name: str | None = None
    format: Format = "auto"
    split: Annotated[str, Field(min_length=1)] | None = None
    exclude: tuple[PathText, ...] | None = None
    """An empty one says that links and leftovers are meant to be read."""
    manifest: PathText | None = None
    stream: bool = False
    open_files: Annotated[Positive, Field(le=1024)] = order_constants.DEFAULT_OPEN_FILES
    text: str | None = None
    tokens: str | None = None
    labels: str | None = None
    mask: str | None = None
    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None
    instruction: str | None = None
    input: str | None = None
    output: str | None = None
    train_on: Literal["replies", "last", "all"] = "replies"
    special_tokens: Literal["text", "parse"] | None = None
    """None is `text`, with a warning for text that a chat template has rendered."""
    dtype: Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"] | None = None
    eos_id: Natural | None = None
    bos_id: Natural | None = None
    tail: Literal["keep", "drop"] = "keep"
    weight: Weight | dict[Natural, Weight] | None = None
    overlong: Overlong | None = None
    window_bytes: Positive | None = None

    _was_streamed: bool = False
    _weight_schedule = field_validator("weight")(check_schedule)

    @field_validator("exclude", mode="before")
    @staticmethod
    def _list_one_glob(value: object) -> object:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        kinds = [self.text, self.tokens or self.labels or self.mask, self.messages, self.prompt or self.completion]
        kinds.append(self.instruction or self.input or self.output)
        if sum(kind is not None for kind in kinds) > 1:
            raise ConfigError(
                "A source reads one kind of column: text, messages, prompt with completion, instruction with output, "
                "or tokens (with labels or mask). Name the columns of one kind."
            )
        for first, second in ("labels", "mask"), ("eos_id", "bos_id"):
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ConfigError(f"sources.{first} and sources.{second} are both set. Keep one of them.")
        return self

    @model_validator(mode="after")
    def _check_streaming(self) -> Self:
        if not self.stream and self.open_files != order_constants.DEFAULT_OPEN_FILES:
            raise ConfigError("sources.open_files applies to a streamed source. Set `stream: true`, or remove it.")
        if self.stream and (self.dtype or self.format not in ("auto", *TABLE_FORMATS)):
            raise ConfigError("sources.stream is for tables and text. Token files need no counting, so remove it.")
        return self

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path

    def counted(self) -> Self:
        copy = self.model_copy(update={"stream": False, "open_files": order_constants.DEFAULT_OPEN_FILES})
        copy._was_streamed = self.stream or self._was_streamed
        return copy

    @property
    def was_streamed(self) -> bool:
        """Whether it came from `counted`, so that its user need not have had the files counted."""
        return self._was_streamed

    def anchored(self, base: Path) -> Self:
        paths = tuple(anchor(path, base) for path in self.paths)
        manifest = self.manifest and anchor(self.manifest, base)
        return self.model_copy(update={"path": paths[0] if isinstance(self.path, str) else paths, "manifest": manifest})
