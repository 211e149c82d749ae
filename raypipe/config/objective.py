"""The settings of an objective, and what it asks of the other sections."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, field_validator, model_validator

from raypipe.config.section import Natural, Section, Weight, brief
from raypipe.config.source import SourceConfig
from raypipe.errors import ConfigError
from raypipe.util.digest import shortened

ObjectiveName = Literal["causal", "masked", "classification", "contrastive", "generation"]
SomeSection = TypeVar("SomeSection", bound=Section)

_PADDED: dict[str, object] = {"batch.layout": "padded", "batch.labels": "none"}
_REQUIRED: dict[str, dict[str, object]] = {
    "masked": {"batch.labels": "same_position"},
    "classification": _PADDED,
    "contrastive": _PADDED,
    "generation": _PADDED | {"batch.padding_side": "left", "tokenizer.add_eos": False},
}
"""The settings that can have only one value with an objective."""
_DEFAULTS: dict[str, dict[str, object]] = {
    "masked": {"packing.overlong": "split"},
    "classification": {"packing.overlong": "truncate", "tokenizer.add_eos": False, "sources.label": "label"},
    "contrastive": {"packing.overlong": "truncate", "tokenizer.add_eos": False},
}
_KEY_OWNERS = {"rate": "masked", "mask_id": "masked", "classes": "classification", "regression": "classification"}
_COLUMN_OWNERS = {"label": "classification", "text_pair": "classification", "texts": "contrastive"}


class ObjectiveConfig(Section):
    """The `objective` section of a config: what the model learns, and so what a record becomes and a batch holds."""

    prefix = "objective."

    type: ObjectiveName = "causal"
    rate: Annotated[Weight, Field(gt=0, le=1)] = 0.15
    """The share of tokens that are chosen to be predicted."""
    mask_id: Natural | None = None
    """The id of the mask token, for a tokenizer that names none."""
    classes: Annotated[dict[str, Natural], Field(min_length=1)] | None = None
    """The number of each label. A list of labels numbers them from 0."""
    regression: bool = False
    """Whether the labels are quantities, even where all of them are whole."""

    @classmethod
    def of(cls, value: object) -> Self:
        """Makes the section from a mapping of its settings, or from a bare name such as `masked`."""
        return super().of({"type": value} if isinstance(value, str) else value)

    @field_validator("classes", mode="before")
    @staticmethod
    def _number_classes(value: Any) -> Any:
        if not isinstance(value, list | tuple | Mapping):
            return value
        if any(isinstance(name, bool) or not isinstance(name, str | int) for name in value):
            raise ValueError("each class should be a string or an integer. In YAML, quote words such as yes and no")
        if len(set(map(str, value))) < len(value):
            raise ValueError("it should name each class once")
        return dict(zip(map(str, value), value.values() if isinstance(value, Mapping) else range(len(value))))

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for key in self.model_dump(exclude_defaults=True, exclude={"type"}):
            if _KEY_OWNERS[key] != self.type:
                raise ConfigError(f"objective.{key} applies to type {_KEY_OWNERS[key]}, not to {self.type}.")
        if self.classes and self.regression:
            raise ConfigError("objective.classes and objective.regression are both set. Keep one of them.")
        return self

    @property
    def mixes_within_steps(self) -> bool:
        """Whether one step of a mixture may have rows of several sources under this objective."""
        return self.type != "contrastive"

    @property
    def rules(self) -> dict[str, object]:
        """The objective as a loader's state stores it. It is empty for `causal`, as in states of versions 1 and 2."""
        keys = self.model_dump(exclude_defaults=True, exclude={"type"})
        return {} if self.type == "causal" else {"objective": shortened(f"{self.type} {keys}" if keys else self.type)}

    def suit(self, section: SomeSection) -> SomeSection:
        """Returns another section with this objective's defaults filled in.

        A setting that cannot work with the objective raises a `ConfigError`.
        """
        required, update = _REQUIRED.get(self.type, {}), {}
        for name, value in (_DEFAULTS.get(self.type, {}) | required).items():
            if (key := name.removeprefix(section.prefix)) == name:
                continue
            if key not in section.model_fields_set or (given := getattr(section, key)) is None:
                update[key] = value
            elif name in required and given != value:
                raise ConfigError(f"{name} is {brief(given)}, but objective {self.type} needs {value!r}. Remove it.")
        return section.model_copy(update=update) if update else section

    def suit_source(self, source: SourceConfig) -> SourceConfig:
        """Returns a source with this objective's defaults, and refuses columns that belong to another objective."""
        for key, owner in _COLUMN_OWNERS.items():
            if getattr(source, key) and owner != self.type:
                raise ConfigError(f"sources.{key} is for `objective: {owner}`. Set that, or remove {key}.")
        if self.type == "contrastive" and not source.texts:
            raise ConfigError("objective contrastive needs each source's columns, as in `texts: [query, positive]`.")
        if source.reads_prompts != (self.type == "generation"):
            source = source.model_copy(update={"reads_prompts": not source.reads_prompts})
        return self.suit(source)
