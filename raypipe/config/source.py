"""The settings of one source."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, InstanceOf, PlainSerializer, field_validator, model_validator

from raypipe.config.blocklist import read_entry
from raypipe.config.condition import check_condition
from raypipe.config.hub import as_hub_url, at_revision
from raypipe.config.section import Natural, Overlong, PathText, Positive, Section, Weight, anchor, check_schedule
from raypipe.config.transform import Transform
from raypipe.errors import ConfigError, mask_signatures
from raypipe.objects.data import Data, is_object
from raypipe.util import order_constants
from raypipe.util.digest import digest_bytes

NAMED_ROLES = (
    *("text", "tokens", "labels", "mask", "messages", "prompt", "completion", "instruction", "input", "output"),
    *("chosen", "rejected", "text_pair", "label", "texts"),
)
"""The settings that name a column to train on."""
_FILE_SETTINGS = ("path", "format", "config", "revision", "exclude", "read_copies", "separator", "manifest", "dtype")
_MOST_PATHLESS_SOURCES = 8
"""A longer list of dicts that have no path holds records, even if all of their keys are also names of settings."""
ColumnName = Annotated[str, Field(min_length=1)]


class SourceConfig(Section):
    """One entry of a config's `sources`: where its records are, which of them are used, and what they mean.

    A source is either files of one kind, given as `path`, or the rows of a Python object, given as `data`.
    """

    prefix = "sources."

    path: PathText | Annotated[tuple[PathText, ...], Field(min_length=1)] = ()
    data: Annotated[InstanceOf[Data] | None, PlainSerializer(repr, when_used="unless-none")] = None
    """An object whose rows are read in place of files."""
    name: str | None = None
    format: str = "auto"
    """A `Pipeline` checks this name against the registered formats."""
    config: Annotated[str, Field(min_length=1)] | None = None
    """One of the configs that the folder's README declares."""
    revision: Annotated[str, Field(min_length=1)] | None = None
    """A branch, tag or commit of a repository on the hub, or a version or tag of a Lance table."""
    split: Annotated[str, Field(min_length=1)] | None = None
    exclude: tuple[PathText, ...] | None = None
    """An empty one says that links and leftovers are meant to be read."""
    read_copies: bool = False
    """Whether files are read although they are links to other files of the source, copies of those, or caches."""
    separator: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    """What stands between the documents of a text file."""
    manifest: PathText | None = None
    stream: bool = False
    open_files: Annotated[Positive, Field(le=1024)] | None = None
    """None leaves the number to `order.shuffle_bytes`."""
    blocklist: PathText | tuple[dict[str, Any], ...] | None = None
    """The files and records that are never trained on, or the path of a file that lists them."""
    where: Annotated[str, Field(max_length=10_000), AfterValidator(check_condition)] | None = None
    fraction: Annotated[Weight, Field(gt=0, le=1)] = 1.0
    holdout: Natural | Weight = 0
    holdout_copies: Literal["remove", "keep"] | None = None
    """What happens to copies of held-out samples. None removes them, and refuses a holdout too large for that."""
    is_validation: bool = False
    """Whether the held-out samples are read, and no others. `Pipeline.validation` sets it."""
    transform: Annotated[Any, PlainSerializer(str, when_used="unless-none")] = None
    on_error: Literal["raise", "skip"] = "raise"
    text: str | None = None
    tokens: str | None = None
    labels: str | None = None
    mask: str | None = None
    shifted_labels: bool | None = None
    """Whether each stored label is the target that follows its token, as Megatron and nanoGPT store them."""
    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    instruction: str | None = None
    input: str | None = None
    output: str | None = None
    text_pair: str | None = None
    label: str | None = None
    texts: Annotated[tuple[ColumnName, ...], Field(min_length=2, max_length=255)] | None = None
    reads_prompts: bool = False
    """Whether a prompt is read even without a reply. The objective sets it."""
    train_on: Literal["replies", "last", "all"] = "replies"
    empty_replies: Literal["mask", "train"] | None = None
    """Whether an empty reply teaches the model to stop at once. None masks it, except in a run that began otherwise."""
    ignore: tuple[ColumnName, ...] = ()
    """What may be left out of a record: columns, keys of messages, or `reasoning`, `tools` and `system`."""
    roles: dict[str, Literal["system", "user", "assistant", "tool"]] = Field(default_factory=dict)
    """The roles of speakers that raypipe does not know."""
    chat: bool | None = None
    """Whether a prompt and its completion are a user's turn and a reply."""
    special_tokens: Literal["text", "parse"] | Annotated[tuple[ColumnName, ...], Field(min_length=1)] | None = None
    """Which of the special tokens that a record spells get their ids: none, all, or those that are listed."""
    keep: tuple[ColumnName, ...] = ()
    keep_per_token: tuple[ColumnName, ...] = ()
    dtype: Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"] | None = None
    eos_id: Natural | None = None
    bos_id: Natural | None = None
    tail: Literal["keep", "drop"] = "keep"
    weight: Weight | dict[Natural, Weight] | None = None
    max_passes: Annotated[Weight, Field(gt=0)] | None = None
    overlong: Overlong | None = None
    window_bytes: Positive | None = None

    _weight_schedule = field_validator("weight")(check_schedule)

    @classmethod
    def of(cls, value: object) -> Self:
        """Makes a source from a mapping of settings, a bare path, or an object with rows, such as a list of dicts."""
        are_rows = isinstance(value, list) and value and isinstance(value[0], Mapping)
        return super().of({"data": value} if are_rows or is_object(value) else value)

    @field_validator("revision", mode="before")
    @staticmethod
    def _spell_version(value: object) -> object:
        return str(value) if type(value) is int and value.bit_length() <= 64 else value

    @field_validator("data", mode="before")
    @staticmethod
    def _read_data(value: object) -> Data | None:
        return None if value is None else Data.of(value)

    @field_validator("exclude", "ignore", "keep", "keep_per_token", mode="before")
    @staticmethod
    def _list_one(value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("blocklist", mode="before")
    @staticmethod
    def _read_blocklist(value: Any) -> object:
        if isinstance(value, Mapping) or hasattr(value, "_asdict"):
            return [read_entry(value)]
        return list(map(read_entry, value)) if isinstance(value, list | tuple | set) else value

    @field_validator("holdout")
    @staticmethod
    def _check_holdout(value: float) -> float:
        if value > 0.5 and value != int(value):
            raise ValueError("it should be a whole number of samples, or a share of at most 0.5")
        return int(value) if value == int(value) else value

    @field_validator("transform")
    @staticmethod
    def _read_transform(value: object) -> Transform | None:
        return None if value is None else Transform.of(value)

    @model_validator(mode="after")
    def _check_origin(self) -> Self:
        if not (self.path or self.data):
            raise ConfigError('sources.path is required. In Python, rows may be given in its place, as {"data": rows}.')
        given = self.model_dump(include=set(_FILE_SETTINGS), exclude_defaults=True)
        if self.data and given:
            raise ConfigError(f"sources.{next(iter(given))} applies to files, but the source has `data`. Remove one.")
        return self

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        kinds = [self.text or self.text_pair, self.tokens or self.labels or self.mask, self.messages, self.texts]
        pair = self.chosen or self.rejected
        kinds += [
            pair,
            self.completion or (None if pair else self.prompt),
            self.instruction or self.input or self.output,
        ]
        if sum(kind is not None for kind in kinds) > 1:
            raise ConfigError(
                "A source reads one kind of column: text, messages, prompt with completion, instruction with output, "
                "chosen with rejected (and prompt), texts, or tokens (with labels or mask). Name those of one kind."
            )
        if self.texts and len(set(self.texts)) < len(self.texts):
            raise ConfigError("sources.texts names a column twice. Name each once.")
        for first, second in ("labels", "mask"), ("eos_id", "bos_id"):
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ConfigError(f"sources.{first} and sources.{second} are both set. Keep one of them.")
        if repeated := [name for name in self.kept_names if self.kept_names.count(name) > 1]:
            raise ConfigError(f"sources.keep and keep_per_token name {repeated[0]!r} twice. Name it once.")
        return self

    @model_validator(mode="after")
    def _check_reading(self) -> Self:
        if not self.stream and self.open_files not in (None, order_constants.DEFAULT_OPEN_FILES):
            raise ConfigError("sources.open_files applies to a streamed source. Set `stream: true`, or remove it.")
        if self.stream and 0 < self.holdout < 1:
            raise ConfigError(
                f"sources.holdout is the share {self.holdout}, but a streamed source is not counted. Give a count."
            )
        if (self.holdout_copies or self.is_validation) and not self.holdout:
            name = "holdout_copies" if self.holdout_copies else "is_validation"
            raise ConfigError(f"sources.{name} applies to a source with a holdout. Give it one, or remove the setting.")
        if self.is_validation and (self.weight is not None or self.fraction < 1):
            raise ConfigError("sources.is_validation reads every held-out sample once. Remove weight and fraction.")
        if self.separator and (self.dtype or self.format not in ("auto", "text")):
            raise ConfigError("sources.separator applies to text files. Remove it, or remove format and dtype.")
        return self

    def check_suits_ids(self) -> None:
        """Raises a `ConfigError` if the source has a setting that does not apply to token files."""
        if self.stream:
            raise ConfigError("sources.stream is for tables and text. Token files need no counting, so remove it.")
        if self.where:
            raise ConfigError("sources.where needs columns, and token files have none. Remove it.")

    @property
    def paths(self) -> tuple[str, ...]:
        """The paths that are read. The source's `revision` is written into those on the Hugging Face hub."""
        return tuple(at_revision(path, self.revision) for path in self.given_paths)

    @property
    def given_paths(self) -> tuple[str, ...]:
        """The source's `path` as a tuple, whether one path was given or several."""
        return (self.path,) if isinstance(self.path, str) else self.path

    @property
    def has_signed_link(self) -> bool:
        """Whether one of the source's paths is a link with a signature or token, which its file's name then holds."""
        return any(path.startswith(("http://", "https://")) and mask_signatures(path) != path for path in self.paths)

    @property
    def kept_names(self) -> tuple[str, ...]:
        """The names of all columns that reach `batch.columns`: those of `keep`, then those of `keep_per_token`."""
        return self.keep + self.keep_per_token

    @property
    def selects(self) -> bool:
        """Whether the source may leave out or change records, so that its files' counts do not tell what it gives."""
        leaves_out = self.blocklist or self.where or self.fraction < 1 or self.holdout
        return bool(leaves_out or self.transform or self.on_error == "skip")

    @property
    def identity(self) -> list[object]:
        """Digests of the source's `transform` and `data`, which tell apart sources whose settings print alike."""
        return [self.transform and digest_bytes(self.transform.pickled), self.data and self.data.digests]

    def validation(self) -> Self:
        """Returns a copy of the source that reads its held-out samples, and no others."""
        unweighted = {"weight": None, "max_passes": None, "window_bytes": None, "fraction": 1.0}
        return self.model_copy(update=unweighted | {"is_validation": True})

    def anchored(self, base: Path) -> Self:
        """Returns a copy whose local paths are absolute, taking relative ones from the folder `base`."""
        paths = tuple(as_hub_url(path, base) or anchor(path, base) for path in self.given_paths)
        found = {
            "path": paths[0] if isinstance(self.path, str) else paths,
            "manifest": self.manifest and anchor(self.manifest, base),
            "blocklist": anchor(self.blocklist, base) if isinstance(self.blocklist, str) else self.blocklist,
            "transform": self.transform and self.transform.found(base),
        }
        return self.model_copy(update=found)


def is_list_of_rows(value: object) -> bool:
    """Tells a list of dicts that are records from one of dicts that are sources, where a path may be misspelt."""
    if not (isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value)):
        return False
    keys = {str(key) for item in value for key in item}
    if "data" in keys or difflib.get_close_matches("path", keys, cutoff=0.75):
        return False
    are_settings = keys <= SourceConfig.model_fields.keys() and not keys <= {*NAMED_ROLES, "split"}
    return not are_settings or len(value) > _MOST_PATHLESS_SOURCES
