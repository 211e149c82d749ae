"""The configs that a data set's README declares in its YAML header, as on the Hugging Face hub."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from typing import Any

import yaml
from fsspec.utils import glob_translate
from pydantic import BaseModel, ValidationError

from raypipe.config import SourceConfig
from raypipe.errors import ConfigError, StorageError, UnavailableError, UnclearError, printable
from raypipe.storage.files import File
from raypipe.storage.listing import Listing, below

CARD_NAME = "README.md"
_HEADER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---[ \t]*(\r?\n|$)", re.DOTALL)
_ATTACHED_STARS = re.compile(r"(?<=[^/])\*\*+|\*\*+(?=[^/])")
"""fsspec refuses two stars that are only a part of a name, as in `**.json`."""
_MOST_BYTES, _MOST_CARDS, _LEVELS = 2**24, 64, 4

Declared = dict[File, str | None]
"""Files, each with the split that it is declared to be in, or None."""


class _SplitFiles(BaseModel):
    split: str
    path: str | list[str]


class CardConfig(BaseModel):
    config_name: str = "default"
    default: bool = False
    data_dir: str = ""
    data_files: str | list[str | _SplitFiles] = []

    def splits(self, files: list[File], folder: str, unnamed: str) -> dict[str, list[File]]:
        """Gives the files of each split. The config's globs start at the folder of its card."""
        names = [below(file.path, folder) for file in files]
        found: dict[str, list[File]] = {}
        for entry in _as_list(self.data_files or "**"):
            split, patterns = (unnamed, [entry]) if isinstance(entry, str) else (entry.split, _as_list(entry.path))
            for pattern in patterns:
                glob = posixpath.normpath(posixpath.join(self.data_dir, pattern))
                matches = re.compile(glob_translate(_ATTACHED_STARS.sub("*", glob))).match
                found.setdefault(split, []).extend(compress(files, map(matches, names)))
        return found

    def among(self, files: list[File], folder: str, wanted_split: str | None = None) -> Declared:
        """Gives the config's files. One that is in several splits counts for the wanted one, or else the first."""
        splits = self.splits(files, folder, "")
        ranked = sorted(splits, key=lambda split: split != wanted_split)
        found = {file: split or None for split in reversed(ranked) for file in splits[split]}
        return {file: found[file] for file in files if file in found}


class _Card(BaseModel):
    configs: list[CardConfig | str] = []
    """Old cards list bare names, which say nothing of the files."""


def choose_configs(files: list[File], listing: Listing, source: SourceConfig, where: str) -> Declared:
    """Gives the files of the config that the source names, or else of the default one, with their declared splits.

    Each file belongs to the nearest card above it that declares configs, so a folder may hold several data sets.
    """
    chosen: Declared = {}
    rest, has_card, wanted = files, False, source.config
    for card in _find_cards(listing):
        folder = posixpath.dirname(card.path)
        own = [file for file in rest if file.path.startswith(f"{folder}/")]
        if own and (configs := read_configs(card, wanted)):
            is_part = bool(listing.pattern) or listing.root.startswith(f"{folder}/")
            chosen |= _choose_config(own, card, configs, source, where, is_part)
            rest, has_card = [file for file in rest if not file.path.startswith(f"{folder}/")], True
        if not rest:
            break
    if wanted not in (None, "all") and not has_card:
        raise ConfigError(
            f"sources.config is {wanted!r}, but no {CARD_NAME} at {where} has configs. Remove the setting."
        )
    chosen |= dict.fromkeys(rest)
    return {file: chosen[file] for file in files if file in chosen}


def _find_cards(listing: Listing) -> Iterator[File]:
    """Gives the READMEs in the listing, the deepest first, and then those of its folder and of a few above that."""
    if listing.is_one_file:
        return
    inner = [file for file in listing.files if file.name.endswith(f"/{CARD_NAME}")]
    yield from sorted(inner[:_MOST_CARDS], key=lambda file: -file.name.count("/"))
    folder = listing.root
    for level in range(_LEVELS):
        try:
            yield from filter(None, [replace(listing.files[0], path=f"{folder}/", name="").sibling(CARD_NAME)])
        except UnavailableError as error:
            if not level or isinstance(error, StorageError):
                raise
            return  # What lies outside the source's path may be closed to us.
        if not (folder := posixpath.dirname(folder)).strip("/"):
            return


def _choose_config(
    files: list[File], card: File, listed: list[CardConfig], source: SourceConfig, where: str, is_part: bool
) -> Declared:
    """`is_part` is whether the source's path names only a part of the card's folder, as a glob does.

    A local copy often has only some of a data set's configs, so a config that has no files here does not count.
    """
    configs, folder = {config.config_name: config for config in listed}, posixpath.dirname(card.path)
    everything: Declared = dict.fromkeys(files)
    wanted = source.config
    if wanted in configs:
        if found := configs[wanted].among(files, folder, source.split):
            return found
        raise ConfigError(f"sources.config is {wanted!r}, but {where} has none of the files that {card} gives it.")
    if wanted == "all":
        return everything
    if wanted:
        raise ConfigError(f"sources.config is {wanted!r}, but {card} declares only {list(configs)!s:.2000}.")
    defaults = default_configs(configs)
    if len(defaults) == 1 and (found := configs[defaults[0]].among(files, folder, source.split)):
        if is_part and len(found) < len(files):
            other = next(file for file in files if file not in found)
            raise UnclearError(
                f"{where} matches the files of the default config that {card} declares, and also others, such as "
                f"{other.name!r}, which may be copies. Set `config: {printable(defaults[0])}` on the source to leave "
                "those out, or `config: all` to read them too.",
                config=defaults[0],
            )
        return found
    present = {name: found for name, config in configs.items() if (found := config.among(files, folder, source.split))}
    if not present:
        return everything
    if len({tuple(found.items()) for found in present.values()}) == 1:
        return next(iter(present.values()))
    if is_part and not defaults:  # The path is then how the user has chosen.
        return everything | {file: split for found in present.values() for file, split in found.items()}
    raise UnclearError(
        f"{where} holds the configs {list(present)!s:.2000}, and none of them is the default. Choose one, as in "
        f"`config: {printable(next(iter(present)))}`, or set `config: all` to read every file.",
        config=next(iter(present)),
    )


def default_configs(configs: dict[str, CardConfig]) -> list[str]:
    return [name for name, config in configs.items() if config.default or name == "default"]


def read_configs(card: File, wanted: str | None) -> list[CardConfig]:
    header = _HEADER.match(card.head(_MOST_BYTES).decode("utf-8-sig", "replace"))
    if not (header and re.search(r"(?m)^configs\s*:", header[1])):
        return []
    try:
        # This loader makes every value a string, so that the config `no`, for Norwegian, does not become False.
        configs = _Card.model_validate(yaml.load(header[1], yaml.CBaseLoader)).configs
        return [config for config in configs if isinstance(config, CardConfig)]
    except (yaml.YAMLError, ValidationError, RecursionError) as error:
        if wanted == "all":
            return []
        cause = printable(" ".join(str(error).split())[:300])
        raise card.fault(
            f"declares configs that cannot be read ({cause}). Mend them, or set `config: all` to read every file."
        ) from None


def _as_list(value: str | list[Any]) -> list[Any]:
    return [value] if isinstance(value, str) else value
