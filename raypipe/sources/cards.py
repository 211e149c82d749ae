"""The configs that a data set's README declares in its YAML header, as on the Hugging Face hub."""

import posixpath
import re
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from raypipe.errors import ConfigError, printable
from raypipe.sources.unclear import UnclearFilesError
from raypipe.storage.files import File
from raypipe.storage.listing import matches_glob

CARD_NAME = "README.md"
_HEADER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---[ \t]*(\r?\n|$)", re.DOTALL)
_MOST_BYTES = 2**24

Declared = dict[File, str | None]
"""Files, each with the split that it is declared to be in, or None."""


class _SplitFiles(BaseModel):
    split: str
    path: str | list[str]


class _Config(BaseModel):
    config_name: str = "default"
    default: bool = False
    data_dir: str = ""
    data_files: str | list[str | _SplitFiles] = "**"

    def among(self, files: list[File]) -> Declared:
        found: Declared = {}
        for entry in _as_list(self.data_files):
            split, patterns = (None, [entry]) if isinstance(entry, str) else (entry.split, _as_list(entry.path))
            for pattern in patterns:
                glob = f"./{posixpath.normpath(posixpath.join(self.data_dir, pattern))}"
                # The plain start of a glob rules out most files at once, and a card may have hundreds of configs.
                start = re.split(r"[*?\[]", glob)[0].removeprefix("./")
                matches = (file for file in files if file.name.startswith(start) and matches_glob(file.name, glob))
                found = dict.fromkeys(matches, split) | found
        return {file: found[file] for file in files if file in found}


class _Card(BaseModel):
    configs: list[_Config] = []


def choose_config(files: list[File], card: File | None, wanted: str | None, where: str, is_glob: bool) -> Declared:
    """Gives the files of the config that the source names, or else of the default one, with their declared splits.

    A local copy often has only some of a data set's configs, so a config that has no files here does not count.
    """
    configs = {config.config_name: config for config in _read_configs(card, wanted)}
    everything: Declared = dict.fromkeys(files)
    if wanted in configs:
        if found := configs[wanted].among(files):
            return found
        raise ConfigError(f"sources.config is {wanted!r}, but {where} has none of the files that {card} gives it.")
    if wanted == "all":
        return everything
    if wanted:
        declared = f"The configs there are {list(configs)!s:.2000}" if configs else "Remove the setting"
        raise ConfigError(f"sources.config is {wanted!r}, but no {CARD_NAME} at {where} declares that. {declared}.")
    defaults = [name for name, config in configs.items() if config.default or name == "default"]
    if len(defaults) == 1 and (found := configs[defaults[0]].among(files)):
        if is_glob and len(found) < len(files):
            other = next(file for file in files if file not in found)
            raise UnclearFilesError(
                f"{where} matches the files of the default config that {card} declares, and also others, such as "
                f"{other.name!r}, which may be copies. Set `config: {printable(defaults[0])}` on the source to leave "
                "those out, or `config: all` to read them too.",
                config=defaults[0],
            )
        return found
    present = {name: found for name, config in configs.items() if (found := config.among(files))}
    if not present:
        return everything
    if len({tuple(found.items()) for found in present.values()}) == 1:
        return next(iter(present.values()))
    if is_glob:  # With no default, the glob is how the user has chosen.
        return everything | {file: split for found in present.values() for file, split in found.items()}
    raise UnclearFilesError(
        f"{where} holds the configs {list(present)!s:.2000}, and none of them is the default. Choose one, as in "
        f"`config: {printable(next(iter(present)))}`, or set `config: all` to read every file.",
        config=next(iter(present)),
    )


def _read_configs(card: File | None, wanted: str | None) -> list[_Config]:
    header = card and _HEADER.match(card.head(_MOST_BYTES).decode("utf-8-sig", "replace"))
    if not (card and header and re.search(r"(?m)^configs\s*:", header[1])):
        return []
    try:
        # This loader makes every value a string, so that the config `no`, for Norwegian, does not become False.
        return _Card.model_validate(yaml.load(header[1], yaml.CBaseLoader)).configs
    except (yaml.YAMLError, ValidationError, RecursionError) as error:
        if wanted == "all":
            return []
        cause = printable(" ".join(str(error).split())[:300])
        raise card.fault(
            f"declares configs that cannot be read ({cause}). Mend them, or set `config: all` to read every file."
        ) from None


def _as_list(value: str | list[Any]) -> list[Any]:
    return [value] if isinstance(value, str) else value
