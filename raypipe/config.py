"""The settings of a pipeline, checked without touching any data."""

import difflib
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from raypipe.errors import ConfigError


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _path_as_text(value: object) -> object:
    return fspath(value) if isinstance(value, PathLike) else value


Integer = Annotated[int, BeforeValidator(_refuse_bool), Field(ge=-(2**63), lt=2**63)]
Natural = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Integer, Field(ge=1)]
Weight = Annotated[float, BeforeValidator(_refuse_bool), Field(ge=0, allow_inf_nan=False)]
PathText = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]

Format = Literal["auto", "parquet", "arrow", "jsonl", "text", "llmq", "llmc", "megatron", "datatrove", "raw"]
Strategy = Literal["best_fit", "concat", "none"]
Overlong = Literal["split", "truncate", "drop", "error"]
Layout = Literal["packed", "padded"]
Alignment = Literal["next_token", "shifted", "same_position", "none"]
Side = Literal["right", "left"]


class Section(BaseModel):
    """A frozen group of settings whose faults are all `ConfigError`s."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    prefix: ClassVar[str] = ""

    def __init__(self, /, **settings: Any) -> None:
        for key in settings:
            if key not in type(self).model_fields:
                raise ConfigError(f"Unknown setting {self.prefix + key!r}. {self._suggest(key)}")
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise ConfigError(self._explain(error, settings)) from None

    @classmethod
    def of(cls, value: object) -> Self:
        """The section itself, a mapping of its keys, or a bare path where it has one."""
        if isinstance(value, cls):
            return value
        if isinstance(value, str | PathLike) and "path" in cls.model_fields:
            return cls(path=value)
        if isinstance(value, Mapping):
            return cls(**{str(key): item for key, item in value.items()})
        raise ConfigError(f"{cls.prefix[:-1] or 'The config'} is {value!r}, but should be a mapping of settings.")

    @classmethod
    def _suggest(cls, key: str) -> str:
        if nearest := difflib.get_close_matches(key, cls.model_fields, n=1):
            return f"Did you mean {nearest[0]!r}?"
        for section in Section.__subclasses__():
            if section.prefix and key in section.model_fields:
                return f"Did you mean {section.prefix + key!r}?"
        return f"The settings here are {', '.join(cls.model_fields)}."

    @classmethod
    def _explain(cls, error: ValidationError, settings: Mapping[str, Any]) -> str:
        # A union fails once for each member. The member of the right type has the useful complaint.
        fault = min(error.errors(), key=lambda fault: fault["type"].endswith("_type"))
        key = str(fault["loc"][0])
        if fault["type"] == "missing":
            return f"{cls.prefix}{key} is required."
        reason = fault["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
        return f"{cls.prefix}{key} is {settings[key]!r}, but {reason[0].lower()}{reason[1:]}."


def _check_schedule(value: Any) -> Any:
    if isinstance(value, dict):
        if 0 not in value:
            raise ValueError("a schedule should start at step 0")
        return dict(sorted(value.items()))
    return value


def _anchor(path: str, base: Path) -> str:
    return path if "://" in path else str(base / Path(path).expanduser())


class SourceConfig(Section):
    """Files of one kind."""

    prefix = "sources."

    path: PathText | Annotated[tuple[PathText, ...], Field(min_length=1)]
    name: str | None = None
    format: Format = "auto"
    text: str | None = None
    tokens: str | None = None
    labels: str | None = None
    mask: str | None = None
    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None
    dtype: Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"] | None = None
    eos_id: Natural | None = None
    bos_id: Natural | None = None
    tail: Literal["keep", "drop"] = "keep"
    weight: Weight | dict[Natural, Weight] | None = None
    overlong: Overlong | None = None
    window_bytes: Positive | None = None

    _weight_schedule = field_validator("weight")(_check_schedule)

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        kinds = [self.text, self.tokens or self.labels or self.mask, self.messages, self.prompt or self.completion]
        if sum(kind is not None for kind in kinds) > 1:
            raise ConfigError(
                "A source reads one kind of column: text, messages, prompt with completion, or tokens (with labels or "
                "mask). Name the columns of one kind."
            )
        for first, second in ("labels", "mask"), ("eos_id", "bos_id"):
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ConfigError(f"sources.{first} and sources.{second} are both set. Keep one of them.")
        return self

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path

    def anchored(self, base: Path) -> Self:
        paths = tuple(_anchor(path, base) for path in self.paths)
        return self.model_copy(update={"path": paths[0] if isinstance(self.path, str) else paths})


_SPECIAL_IDS = {"bos_id", "eos_id", "pad_id", "unk_id"}
_TOKENIZER_KEYS = {  # for each type: what it needs, and what else it takes
    "huggingface": ({"path"}, {"eos_token", "chat_template"}),
    "bpe": (set(), {"path", "mergeable_vocab_size", "pattern", *_SPECIAL_IDS}),
    "char": (set(), {"path", "include_unknown"}),
    "byte": (set(), {"path", "add_special_tokens"}),
    "pretokenized": ({"vocab_size"}, {"path", *_SPECIAL_IDS}),
}


class TokenizerConfig(Section):
    """How text becomes ids. `type` decides which other keys apply."""

    prefix = "tokenizer."

    type: Literal["huggingface", "bpe", "char", "byte", "pretokenized"] = "huggingface"
    path: PathText | None = None
    add_bos: bool = False
    add_eos: bool = True
    eos_token: str | None = None
    chat_template: str | None = None
    include_unknown: bool = True
    add_special_tokens: bool = True
    vocab_size: Positive | None = None
    mergeable_vocab_size: Annotated[Integer, Field(ge=256)] | None = None
    pattern: str | None = None
    bos_id: Natural | None = None
    eos_id: Natural | None = None
    pad_id: Natural | None = None
    unk_id: Natural | None = None

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        needed, optional = _TOKENIZER_KEYS[self.type]
        given = self.model_dump(exclude_defaults=True).keys() - {"type", "add_bos", "add_eos"}
        if missing := needed - given:
            raise ConfigError(f"tokenizer.{min(missing)} is required with type {self.type}.")
        if foreign := given - needed - optional:
            raise ConfigError(
                f"tokenizer.{min(foreign)} does not apply to type {self.type}, "
                f"which takes {', '.join(sorted(needed | optional))}."
            )
        return self

    def anchored(self, base: Path) -> Self:
        if self.path is None:
            return self
        path = _anchor(self.path, base)
        is_hub_name = self.type == "huggingface" and not self.path.startswith((".", "~")) and not Path(path).exists()
        return self if is_hub_name else self.model_copy(update={"path": path})


class OrderConfig(Section):
    """The order of samples, and where epochs end."""

    prefix = "order."

    sampler: Any = "shuffle"
    seed: int = 42
    splits: Natural = 1
    window_bytes: Positive = 2**25
    epoch_steps: Positive | None = None

    @field_validator("sampler")
    @staticmethod
    def _check_sampler(value: Any) -> Any:
        if isinstance(value, type) or not (hasattr(value, "indices") or value in ("shuffle", "sequential")):
            raise ValueError("it should be 'shuffle', 'sequential' or an instance of a Sampler")
        return value

    @field_validator("splits")
    @staticmethod
    def _count_zero_as_one(value: int) -> int:
        return max(value, 1)


class PackingConfig(Section):
    """How samples become rows. None stands for a default that depends on other settings."""

    prefix = "packing."

    seq_len: Annotated[Positive, Field(le=2**30)]
    strategy: Strategy | None = None
    overlong: Overlong | None = None


class BatchConfig(Section):
    """How rows become batches. None stands for a default that depends on other settings."""

    prefix = "batch."

    global_size: Positive | dict[Natural, Positive]
    micro_size: Positive | None = None
    layout: Layout = "packed"
    shape: Literal["fixed", "tight"] | None = None
    labels: Alignment = "next_token"
    ignore_index: Integer = -100
    pad_id: Natural | None = None
    padding_side: Side = "right"
    last: Literal["pad", "drop"] = "pad"
    balance: bool = False

    _size_schedule = field_validator("global_size")(_check_schedule)


class Config(Section):
    """All the settings of a pipeline."""

    sources: Annotated[tuple[SourceConfig, ...], Field(min_length=1)]
    tokenizer: TokenizerConfig | None = None
    order: OrderConfig = OrderConfig()
    packing: PackingConfig
    batch: BatchConfig

    @field_validator("sources", mode="before")
    @staticmethod
    def _read_sources(value: Any) -> list[SourceConfig]:
        return [SourceConfig.of(item) for item in (value if isinstance(value, list | tuple) else [value])]

    @field_validator("tokenizer", mode="before")
    @staticmethod
    def _read_tokenizer(value: Any) -> TokenizerConfig | None:
        return None if value is None else TokenizerConfig.of(value)

    @field_validator("order", "packing", "batch", mode="before")
    @classmethod
    def _read_section(cls, value: Any, info: Any) -> Any:
        section: Any = cls.model_fields[info.field_name].annotation
        return section.of({} if value is None else value)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        order, has_sampler = self.order, not isinstance(self.order.sampler, str)
        padded = self.batch.layout == "padded"
        rules = {
            "batch.layout padded holds one sample a row, so packing.strategy must be none. Use layout packed.": (
                padded and self.strategy != "none"
            ),
            "sources.eos_id and bos_id put several documents in a row, which needs batch.layout packed.": (
                padded and any(source.eos_id is not None or source.bos_id is not None for source in self.sources)
            ),
            "batch.padding_side left needs batch.layout padded.": not padded and self.batch.padding_side == "left",
            "order.splits cannot be used with a Sampler, which has its own epochs. Use SplitSampler.": (
                has_sampler and order.splits > 1
            ),
        }
        if self.is_mixture:
            rules |= {
                "Some sources have a weight and some have none. Give every source a weight, or no source.": any(
                    source.weight is None for source in self.sources
                ),
                "order.epoch_steps is required with weights: a mixture has no end of its own.": not order.epoch_steps,
                "order.splits cannot be used with weights. Set order.epoch_steps instead.": order.splits > 1,
                "A Sampler cannot be used with weights. Remove one of them.": has_sampler,
            }
        else:
            rules |= {
                "order.epoch_steps needs sources with weights. For shorter epochs set order.splits.": bool(
                    order.epoch_steps
                ),
                "sources.window_bytes needs sources with weights. Set order.window_bytes instead.": any(
                    source.window_bytes for source in self.sources
                ),
            }
        for message, broken in rules.items():
            if broken:
                raise ConfigError(message)
        return self

    @property
    def is_mixture(self) -> bool:
        return any(source.weight is not None for source in self.sources)

    @property
    def strategy(self) -> Strategy:
        return self.packing.strategy or ("none" if self.batch.layout == "padded" else "best_fit")

    @property
    def is_tight(self) -> bool:
        return self.batch.shape == "tight" if self.batch.shape else self.strategy == "none"

    def anchored(self, base: Path) -> Self:
        """With local paths made absolute, since workers run in other folders."""
        sources = tuple(source.anchored(base) for source in self.sources)
        tokenizer = self.tokenizer and self.tokenizer.anchored(base)
        return self.model_copy(update={"sources": sources, "tokenizer": tokenizer})
