"""Which split each file belongs to, and which of the splits a source reads."""

import posixpath
import re
from collections.abc import Mapping

from raypipe.errors import ConfigError, UnclearError, printable
from raypipe.storage.files import File
from raypipe.storage.listing import escape, matches_glob

TRAINING = ("train", "training")
HELD_OUT = ("test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation", "heldout", "holdout")
_WORDS = re.compile(
    rf"(?<![a-z])(?:dev(?=test))?({'|'.join([*TRAINING, *HELD_OUT])})(?:set|data|(?<=test)[ab])?(?![a-z])"
)
_WHOLE_NAME = re.compile(rf"(?:^|/){_WORDS.pattern}[-_\d]*(?:[./]|$)")
_TRAINING_SPLIT = re.compile(
    r"(?:^|[/=])(train(?:ing)?_(?:\w+(?=-0{5}-of-)|(?!part|shard|chunk|batch|data|set|split|test|val)[a-z]{3,}))"
)
"""The name of one of several training splits, such as `train_sft`. `train_aa` and `train_part0` are shards of one."""
_NO_DIGITS = str.maketrans("123456789", "0" * 9)
_MOST_GLOBS = 20

Splits = Mapping[File, str | None]
"""Files, each with the name of its split, or None where nothing names one."""


def name_splits(declared: Splits) -> Splits:
    """Gives each file the split that it is declared to be in, or else the one that its name shows."""
    files = list(declared)
    splits = dict(declared)
    for file, word in zip(files, _split_words(files, finds_inner=True)):
        if word in TRAINING:
            longer = _TRAINING_SPLIT.search(file.name.translate(_NO_DIGITS).lower())
            word = file.name[longer.start(1) : longer.end(1)] if longer else word
        splits[file] = splits[file] or word
    return splits


def keep_training_split(splits: Splits, where: str) -> list[File]:
    """Gives the files to read where a source sets no `split`, and refuses a folder in which that is not clear."""
    names = sorted(set(filter(None, splits.values())))
    training = [name for name in names if is_training(name)]
    if len(set(training) - {"training"}) > 1 or (len(names) > 1 and not training):
        together = "`split: train` to read all that have that word, or " if training and "train" not in names else ""
        raise UnclearError(
            f"{where} holds the splits {names!s:.2000}, and it is not clear which to train on. Choose one, as in "
            f"`split: {printable((training or names)[0])}`, or set {together}`split: all` to read every file.",
            split=(training or names)[0],
        )
    held_out = [file for file, name in splits.items() if name and name not in training]
    if held_out and (nameless := [file for file, name in splits.items() if not name]):
        alone = f"`split: {printable(training[0])}` to read that split alone, " if training else ""
        globs = _globs_for(held_out, splits)
        raise UnclearError(
            f"{where} holds data that seems to be held out, such as {held_out[0].name!r}, and also files that name no "
            f"split, such as {nameless[0].name!r}. On the source, set `exclude: {globs}` to leave out what is "
            f"held out, {alone}or `split: all` to read every file.",
            exclude=globs,
        )
    return [file for file, name in splits.items() if name in training] if held_out and training else list(splits)


def keep_split(declared: Splits, split: str, where: str) -> list[File]:
    """A split that is not declared is found as whole words in a file's name or in its folders' names."""
    files = list(declared)
    for splits in declared, name_splits(declared):
        if split in splits.values():
            return [file for file in files if splits[file] == split]
    if split.lower() in (*TRAINING, *HELD_OUT):
        kept = [file for file, word in zip(files, _split_words(files)) if word == split.lower()]
    else:
        words = re.compile(rf"(?<![a-z0-9]){re.escape(split)}(?![a-z0-9])", re.IGNORECASE)
        kept = [file for file in files if words.search(file.name)]
    if files and not kept:
        names = sorted(set(filter(None, name_splits(declared).values())))
        raise ConfigError(
            f"sources.split is {split!r}, but no file in {where} has that in its name or its folder's. "
            f"The splits there are {names or 'unnamed'}, in files such as {files[0].name!r}. "
            "To choose records by a column, use `where`."
        )
    return kept


def is_training(split: str) -> bool:
    return any(word in TRAINING for word in _WORDS.findall(_in_words(split)))


def is_held_out(split: str) -> bool:
    return bool(_WORDS.search(_in_words(split))) and not is_training(split)


def is_named_for_split(file: File) -> bool:
    """Whether its name, or a folder's, is a split's word and nothing else."""
    return bool(_WHOLE_NAME.search(_in_words(file.name)))


def _in_words(name: str) -> str:
    """Gives a name in lower case, with the words of `StoriesValid` parted and those of `held_out` joined."""
    return re.sub(r"(h[eo]ld)[-_ ]out", r"\1out", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _split_words(files: list[File], finds_inner: bool = False) -> list[str | None]:
    """Gives each file's usual word for a split, from the outermost part of its name that has exactly one.

    So `train_test_split/test.csv` is test. A word that all files have tells nothing if splits lie below it, as in
    `training_data/test.csv`. With `finds_inner`, a held-out file below it is enough for that.
    """
    # Files mostly differ in their numbers alone, and those are no part of any word.
    names = [file.name.translate(_NO_DIGITS) for file in files]
    distinct = list(dict.fromkeys(names))
    parts = [[set(_WORDS.findall(part)) for part in _in_words(name).split("/")] for name in distinct]
    shared = {depth: set.intersection(*words) for depth, words in enumerate(zip(*parts))}

    def name_each(ignored: dict[int, set[str]]) -> list[str | None]:
        left = ([words - ignored.get(depth, set()) for depth, words in enumerate(its)] for its in parts)
        return [next((min(words) for words in its if len(words) == 1), None) for its in left]

    inner = name_each(shared)
    has_splits = set(inner) & set(HELD_OUT) and (finds_inner or set(inner) & set(TRAINING))
    splits = dict(zip(distinct, inner if has_splits else name_each({})))
    return [splits[name] for name in names]


def _globs_for(unwanted: list[File], splits: Splits) -> list[str]:
    """Gives globs for `exclude`: whole folders where those hold nothing else, and otherwise names with any digits."""
    left = set(splits).difference(unwanted)
    by_word = sorted({f"*{splits[file]}*" for file in unwanted})
    if len(unwanted) > _MOST_GLOBS and set(unwanted) == {
        file for file in splits if any(matches_glob(file.name, glob) for glob in by_word)
    }:
        return by_word
    needed = {file.name[: at.start()] for file in left for at in re.finditer("/", file.name)} | {""}
    globs: dict[str, None] = {}
    for file in unwanted:
        name = file.name
        while posixpath.dirname(name) not in needed:
            name = posixpath.dirname(name)
        globs[re.sub(r"\d", "[0-9]", escape(name)) if len(unwanted) > _MOST_GLOBS else escape(name)] = None
    return list(globs)[:_MOST_GLOBS]
