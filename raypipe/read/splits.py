"""Which split a file belongs to, as its name or its folder's name says."""

import re

from raypipe.errors import ConfigError
from raypipe.read.storage.files import File

_TRAINING = ("train", "training")
_HELD_OUT = ("test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation")


def split_of(file: File) -> str | None:
    """From the outermost part of its name that names exactly one, so `train_test_split/test.csv` is test."""
    for part in file.name.split("/"):
        if len(words := set(re.findall("[a-z]+", part.lower())) & {*_TRAINING, *_HELD_OUT}) == 1:
            return words.pop()
    return None


def find_splits(files: list[File]) -> list[str]:
    return sorted({split for split in map(split_of, files) if split})


def training_split(files: list[File]) -> str | None:
    """Its name, if held-out data lies beside it."""
    splits = find_splits(files)
    return next((split for split in splits if split in _TRAINING), None) if set(splits) & set(_HELD_OUT) else None


def keep_split(files: list[File], split: str, where: str) -> list[File]:
    """A split of another name, such as `train_sft`, is found as whole words in a file's name or its folders'."""
    if split.lower() in (*_TRAINING, *_HELD_OUT):
        kept = [file for file in files if split_of(file) == split.lower()]
    else:
        words = re.compile(rf"(?<![a-z0-9]){re.escape(split)}(?![a-z0-9])", re.IGNORECASE)
        kept = [file for file in files if words.search(file.name)]
    if files and not kept:
        raise ConfigError(
            f"sources.split is {split!r}, but no file in {where} has that in its name or its folder's. "
            f"The splits there are {find_splits(files) or 'unnamed'}, in files such as {files[0].name!r}."
        )
    return kept
