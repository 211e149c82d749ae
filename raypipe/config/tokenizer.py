"""The settings of a tokenizer."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from raypipe.config.section import Integer, Natural, PathText, Positive, Section, anchor
from raypipe.config.tokenizer_object import TokenizerSnapshot, is_tokenizer_object, take_snapshot
from raypipe.errors import ConfigError

_SPECIAL_IDS = {"bos_id", "eos_id", "pad_id", "unk_id"}
RESERVED_TEMPLATE_VARIABLES = {"messages", "add_generation_prompt"}
_TOKENIZER_KEYS = {  # for each type: what it needs, and what else it takes
    "huggingface": ({"path"}, {"revision", "eos_token", "chat_template", "chat_template_file", "chat_template_kwargs"}),
    "bpe": (set(), {"path", "mergeable_vocab_size", "pattern", *_SPECIAL_IDS}),
    "char": (set(), {"path", "include_unknown"}),
    "byte": (set(), {"path", "add_special_tokens"}),
    "pretokenized": ({"vocab_size"}, {"path", *_SPECIAL_IDS}),
}


def is_jinja(template: str) -> bool:
    return "{{" in template or "{%" in template


class TokenizerConfig(Section):
    """The `tokenizer` section of a config: how text becomes ids. `type` decides which of the other settings apply."""

    prefix = "tokenizer."

    type: Literal["huggingface", "bpe", "char", "byte", "pretokenized"] = "huggingface"
    path: PathText | None = None
    """A tokenizer object that is given here becomes a `TokenizerSnapshot`."""
    revision: Annotated[str, Field(min_length=1)] | None = None
    add_bos: bool | None = None
    """If it is not set, BOS is added where the model's files show that the model needs it."""
    add_eos: bool = True
    eos_token: str | None = None
    chat_template: str | None = None
    chat_template_file: PathText | None = None
    chat_template_kwargs: dict[str, JsonValue] | None = None
    include_unknown: bool = True
    add_special_tokens: bool = True
    vocab_size: Positive | None = None
    mergeable_vocab_size: Annotated[Integer, Field(ge=256)] | None = None
    pattern: str | None = None
    bos_id: Natural | None = None
    eos_id: Natural | None = None
    pad_id: Natural | None = None
    unk_id: Natural | None = None

    @classmethod
    def of(cls, value: object) -> Self:
        """Makes the section from a mapping of its settings, a name on the hub, a path or a tokenizer object."""
        return super().of({"path": value} if is_tokenizer_object(value) else value)

    @field_validator("path", mode="wrap")
    @staticmethod
    def _take_object(value: object, check_path: Any) -> object:
        if isinstance(value, TokenizerSnapshot):
            return value
        return take_snapshot(value) if is_tokenizer_object(value) else check_path(value)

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
        if isinstance(self.path, TokenizerSnapshot) and (self.revision or self.type != "huggingface"):
            name = "revision" if self.revision else "type"
            raise ConfigError(f"tokenizer.{name} does not apply to a tokenizer object. Remove it.")
        if self.chat_template is not None and self.chat_template_file is not None:
            raise ConfigError(
                "tokenizer.chat_template and tokenizer.chat_template_file are both set. Keep one of them."
            )
        if self.chat_template and not is_jinja(self.chat_template):
            raise ConfigError(
                f"tokenizer.chat_template is {self.chat_template!r:.200}, which is not a Jinja template, and raypipe "
                "knows no templates by name. Give the template's text, or its file as tokenizer.chat_template_file. "
                "Remove the setting to use the model's own template."
            )
        if reserved := RESERVED_TEMPLATE_VARIABLES & set(self.chat_template_kwargs or ()):
            raise ConfigError(f"tokenizer.chat_template_kwargs sets {min(reserved)}, which raypipe sets. Remove it.")
        return self

    def anchored(self, base: Path) -> Self:
        """Returns a copy whose local paths are absolute, taking relative ones from the folder `base`."""
        if self.path is None:
            return self
        path = anchor(self.path, base)
        is_hub_name = self.type == "huggingface" and not self.path.startswith((".", "~")) and not Path(path).exists()
        is_kept = is_hub_name or isinstance(self.path, TokenizerSnapshot)
        template = self.chat_template_file and anchor(self.chat_template_file, base)
        return self.model_copy(update={"path": self.path if is_kept else path, "chat_template_file": template})
