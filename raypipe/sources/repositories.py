"""Which files of a repository on the hub make up each split, by the rules that `datasets.load_dataset` follows."""

import posixpath
import re
from collections import Counter

from raypipe.config import SourceConfig
from raypipe.errors import ConfigError, UnclearError, printable
from raypipe.formats.registry import READERS, reader_by_suffix
from raypipe.sources.candidates import choose_data
from raypipe.sources.cards import CARD_NAME, CardConfig, default_configs, read_configs
from raypipe.sources.splits import is_held_out, is_training, keep_split, keep_training_split, name_splits
from raypipe.storage.files import File
from raypipe.storage.listing import Listing, below

_SHARDED = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*$")
_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_GAP = r"[-._ \d]"
_IN_FOLDER, _IN_FILE = (
    {split: re.compile(rf"(?:^|/|{_GAP})(?:{words}){ending}") for split, words in _WORDS.items()}
    for ending in (rf"(?:{_GAP}[^/]*)?/", rf"{_GAP}[^/]*$")
)

SplitFiles = dict[str, list[File]]


def choose_in_repository(files: list[File], listing: Listing, source: SourceConfig, where: str) -> list[File] | None:
    """Gives the data files of the source's config and split.

    It gives None where the rules for any folder apply: the path names a part of a repository, or the source asks for
    all configs, or the names of the files leave it open which of them are to be trained on.
    """
    if not listing.is_repository or source.config == "all":
        return None
    config = _choose_config(listing, source.config, where)
    if config and config.data_files:
        splits = config.splits(files, listing.root, "train")
    else:
        folder = posixpath.normpath(posixpath.join(listing.root, config.data_dir if config else ""))
        files = [file for file in files if file.path.startswith(f"{folder}/")]
        splits = _infer_splits(files, folder, source.split)
    if not splits:
        return None
    # A card may give one file to several splits, as to a set and to a sample of it.
    ranked = sorted(splits, key=lambda name: (name == source.split, name == "train", is_training(name)))
    declared = {file: name for name in ranked for file in splits[name]}
    if source.split is None:
        chosen = set(keep_training_split(declared, where))
    else:
        chosen = set(declared if source.split == "all" else keep_split(declared, source.split, where))
    data = choose_data([file for file in files if file in chosen], source, where)
    if (config and config.data_files) or source.split == "all":
        return data
    data = _in_commonest_format(data)
    is_for_training = source.split is None or is_training(source.split)
    return None if is_for_training and _has_held_out(data, declared.keys() - chosen) else data


def _choose_config(listing: Listing, wanted: str | None, where: str) -> CardConfig | None:
    card = next((file for file in listing.files if file.name == CARD_NAME), None)
    configs = {config.config_name: config for config in (read_configs(card, wanted) if card else [])}
    if not configs and wanted in (None, "default"):
        return None
    if wanted and wanted not in configs:
        raise ConfigError(f"sources.config is {wanted!r}, but {where} has only {list(configs) or ['default']!s:.2000}.")
    names = [wanted] if wanted else list(configs) if len(configs) == 1 else default_configs(configs)
    if len(names) != 1:
        raise UnclearError(
            f"{where} has the configs {list(configs)!s:.2000}, and none of them is the default. Choose one, as in "
            f"`config: {printable(next(iter(configs)))}`, or set `config: all` to read every file.",
            config=next(iter(configs)),
        )
    config = configs[names[0]]
    splits = config.splits(listing.files, listing.root, "train")
    if lost := [name for name, files in splits.items() if not files and is_training(name)]:
        raise ConfigError(
            f"{where} has none of the files that its {CARD_NAME} gives the split {lost[0]!r} of the config "
            f"{names[0]!r}. Offline, it has only those that were downloaded. Download them, or set another config."
        )
    return config


def _infer_splits(files: list[File], folder: str, wanted: str | None) -> SplitFiles:
    """The first of these that any data file shows decides: numbered shards in `data/`, folders' names, files' names.

    It gives none where that would put a file into two splits, or find only splits that are held out.
    """
    names = {file: below(file.path, folder) for file in files if reader_by_suffix(file.basename)}
    splits: SplitFiles = {}
    if wanted == "all":
        return {"train": files}
    for file, name in names.items():
        if found := _SHARDED.match(name):
            splits.setdefault(found[1], []).append(file)
    for patterns in _IN_FOLDER, _IN_FILE:
        if not splits:
            matches = {split: [file for file in names if word.search(names[file])] for split, word in patterns.items()}
            splits = {split: its for split, its in matches.items() if its}
    if not splits:
        return {"train": files}
    has_overlap = sum(map(len, splits.values())) > len(set().union(*splits.values()))
    return {} if has_overlap or not (wanted in splits or any(map(is_training, splits))) else splits


def _has_held_out(data: list[File], others: set[File]) -> bool:
    """`datasets` overlooks `Test.csv` and `training_data/test.csv`. A word that all files have marks none of them."""
    splits = name_splits(dict.fromkeys([*data, *others]))
    return len(set(splits.values())) > 1 and any(map(is_held_out, {splits[file] or "" for file in data}))


def _in_commonest_format(files: list[File]) -> list[File]:
    """Repositories often hold their data in several formats. Of equally common ones, Parquet comes first."""
    readers = {file: reader_by_suffix(file.basename) for file in files}
    counts = Counter(readers.values())
    commonest = max(READERS, key=counts.__getitem__)
    return [file for file in files if readers[file] in (commonest, None)]
