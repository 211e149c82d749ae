"""The files that describe a Hugging Face tokenizer, and what they say about its special tokens."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from raypipe.config.tokenizer_object import TokenizerSnapshot
from raypipe.errors import ConfigError, DataError

TOKENIZER = "tokenizer.json"
ADDED_TOKENS = "added_tokens.json"
_CONFIGS = ("config.json", "special_tokens_map.json", "tokenizer_config.json")
_TEMPLATE = "chat_template.jinja"
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_OPTIONAL = (*_CONFIGS, _TEMPLATE, _TOOL_TEMPLATE, ADDED_TOKENS)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class ModelFiles:
    name: str
    contents: Mapping[str, bytes]
    """By file name. Real folders lack any of them but `tokenizer.json`."""
    is_object: bool = False
    """Whether they describe a tokenizer object. That is final: no class and no config of a model changes its ids."""

    @staticmethod
    def find(name: str, revision: str | None = None) -> "ModelFiles":
        """Reads them from a folder, from a file and those beside it, or from the hub."""
        if isinstance(name, TokenizerSnapshot):
            return ModelFiles(str(name), name.contents, is_object=True)
        path = Path(name).expanduser()
        if path.exists():
            if revision:
                raise ConfigError(f"tokenizer.revision applies to a hub name, but {name} is a local path. Remove it.")
            main = path / TOKENIZER if path.is_dir() else path
            if not main.is_file():
                raise ConfigError(
                    f"{name} has no {TOKENIZER}. Load it with transformers and call `save_pretrained` to get one."
                )
            files = {TOKENIZER: main} | {other: file for other in _OPTIONAL if (file := main.parent / other).is_file()}
        else:
            from raypipe.tokenize.download import download

            files = download(name, TOKENIZER, _OPTIONAL, revision)
        return ModelFiles(name, {other: file.read_bytes() for other, file in files.items()})

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The keys of all the config files. The tokenizer's own file has the last word."""
        names = [name for name in _CONFIGS if not (self.is_object and name == "config.json")]
        return {key: value for name in names for key, value in self.parsed(name).items() if value is not None}

    def parsed(self, name: str) -> dict[str, Any]:
        """The keys of one JSON file, or none if the model lacks that file."""
        try:
            return dict(json.loads(self.contents.get(name) or b"{}").items())
        except (ValueError, AttributeError):
            raise DataError(f"{name} of {self.name} is not a JSON object.") from None

    @property
    def tokenizer_config(self) -> dict[str, Any]:
        """The settings that a saved tokenizer keeps, apart from its class and its templates."""
        mapped = self.parsed("special_tokens_map.json")
        config = {key: spellings(entry) if isinstance(entry, list) else entry for key, entry in mapped.items()}
        config |= {key: spellings(entry)[0] for key, entry in mapped.items() if key.endswith("_token") and entry}
        if stops := self.settings.get("eos_token_id"):
            config["eos_token_id"] = stops
        config |= self.parsed("tokenizer_config.json")
        return {
            key: value for key, value in config.items() if key not in ("auto_map", "tokenizer_class", "chat_template")
        }

    @property
    def listed_tokens(self) -> list[AddedToken]:
        """The added tokens that the config lists, or else `added_tokens.json`, in the order of their ids."""
        listed = self.settings.get("added_tokens_decoder")
        try:
            if listed is None:
                named = [entry for key, entry in self.settings.items() if key.endswith(("_token", "_special_tokens"))]
                specials = spellings(named)
                listed = {
                    number: {"content": text, "special": text in specials, "normalized": text not in specials}
                    for text, number in self.parsed(ADDED_TOKENS).items()
                }
            entries = [listed[number] for number in sorted(listed, key=int)]
            return [
                AddedToken(one["content"], **{flag: one[flag] for flag in _FLAGS if flag in one}) for one in entries
            ]
        except (ValueError, TypeError, KeyError):
            raise DataError(f"The added tokens that {self.name} lists are not each a text with an id.") from None

    def token(self, role: str) -> str | None:
        """The text of a special token such as "eos"."""
        return next(iter(spellings(self.settings.get(f"{role}_token"))), None)

    def token_id(self, role: str) -> int | None:
        """The id that the model's config gives a special token. Of several, the first is the ordinary one."""
        found = self.settings.get(f"{role}_token_id")
        found = found[0] if isinstance(found, list) and found else found
        return found if isinstance(found, int) and found >= 0 else None

    @property
    def chat_template(self) -> str | None:
        return self._template_file(_TEMPLATE) or self._listed_template("default")

    @property
    def tool_template(self) -> str | None:
        """As in transformers, a template in a file of its own replaces all that the config lists."""
        listed = None if _TEMPLATE in self.contents else self._listed_template("tool_use")
        return self._template_file(_TOOL_TEMPLATE) or listed

    def _template_file(self, name: str) -> str:
        return self.contents.get(name, b"").decode("utf-8-sig")

    def _listed_template(self, name: str) -> str | None:
        listed = self.settings.get("chat_template")
        if isinstance(listed, list):
            listed = {entry["name"]: entry["template"] for entry in listed}
        return (listed if isinstance(listed, dict) else {"default": listed}).get(name)


def spellings(entry: Any) -> list[str]:
    """Special tokens are given as a string, as an object with `content`, or as a list of either."""
    if isinstance(entry, list):
        return [text for item in entry for text in spellings(item)]
    if isinstance(entry, dict):
        return spellings(entry.get("content"))
    return [entry] if isinstance(entry, str) else []
