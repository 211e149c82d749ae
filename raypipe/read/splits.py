"""Which split a file belongs to, as its name or its folder's name says."""

import re

from raypipe.errors import ConfigError
from raypipe.read.storage.files import File

_TRAINING = ("train", "training")
_HELD_OUT = ("test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation")
_WORDS = re.compile(rf"(?<![a-z])({'|'.join([*_TRAINING, *_HELD_OUT])})(?:set|data)?(?![a-z])")
_NO_DIGITS = str.maketrans("123456789", "0" * 9)


def splits_of(files: list[File]) -> list[str | None]:
    """Each file's, from the outermost part of its name that names exactly one. `train_test_split/test.csv` is test.

    A word that all files have tells nothing if splits lie below it, as in `training_data/test.csv`.
    """
    # Files mostly differ in their numbers alone, and those are no part of any word.
    names = [file.name.translate(_NO_DIGITS) for file in files]
    distinct = list(dict.fromkeys(names))
    parts = [[set(_WORDS.findall(part)) for part in name.lower().split("/")] for name in distinct]
    shared = {depth: set.intersection(*words) for depth, words in enumerate(zip(*parts))}

    def name_each(ignored: dict[int, set[str]]) -> list[str | None]:
        left = ([words - ignored.get(depth, set()) for depth, words in enumerate(its)] for its in parts)
        return [next((min(words) for words in its if len(words) == 1), None) for its in left]

    splits = dict(zip(distinct, inner if _training_among(inner := name_each(shared)) else name_each({})))
    return [splits[name] for name in names]


def find_splits(files: list[File]) -> list[str]:
    return sorted(set(filter(None, splits_of(files))))


def training_split(files: list[File]) -> str | None:
    """Its name, if held-out data lies beside it."""
    return _training_among(splits_of(files))


def _training_among(splits: list[str | None]) -> str | None:
    return next((name for name in _TRAINING if name in splits), None) if set(splits) & set(_HELD_OUT) else None


def keep_split(files: list[File], split: str, where: str) -> list[File]:
    """A split of another name, such as `train_sft`, is found as whole words in a file's name or its folders'."""
    if split.lower() in (*_TRAINING, *_HELD_OUT):
        kept = [file for file, its in zip(files, splits_of(files)) if its == split.lower()]
    else:
        words = re.compile(rf"(?<![a-z0-9]){re.escape(split)}(?![a-z0-9])", re.IGNORECASE)
        kept = [file for file in files if words.search(file.name)]
    if files and not kept:
        raise ConfigError(
            f"sources.split is {split!r}, but no file in {where} has that in its name or its folder's. "
            f"The splits there are {find_splits(files) or 'unnamed'}, in files such as {files[0].name!r}."
        )
    return kept
