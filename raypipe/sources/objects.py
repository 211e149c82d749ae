"""What a folder's layout and name settle for files: which splits of an object are read, and its source's name."""

from pyarrow import fs

from raypipe.config import Config, SourceConfig
from raypipe.errors import ConfigError
from raypipe.objects.data import Data
from raypipe.sources.discovery import source_name
from raypipe.sources.splits import keep_split, keep_training_split
from raypipe.storage.files import File


def settle_objects(config: Config) -> Config:
    """An object has no name of its own, so sources that would share the default one get their numbers too."""
    names, sources = list(map(source_name, config.sources)), list(map(_with_chosen_splits, config.sources))
    for number, (name, source) in enumerate(zip(names, sources)):
        if source.data and not source.name and names.count(name) > 1:
            sources[number] = source.model_copy(update={"name": f"{name}-{number}"})
    return config.model_copy(update={"sources": tuple(sources)})


def _with_chosen_splits(source: SourceConfig) -> SourceConfig:
    """Drops the other splits of a `DatasetDict`, which then are never read and never sent to another process."""
    if not (data := source.data) or source.split == "all":
        return source
    names = list(filter(None, data.splits))
    declared = {File(fs.LocalFileSystem(), "", name, name, 0, None): name for name in names}
    if source.split is None:
        chosen = keep_training_split(declared, f"The {data.kind}")
    else:
        try:
            chosen = keep_split(declared, source.split, "")
        except ConfigError:
            chosen = []
        if not chosen:
            raise ConfigError(
                f"sources.split is {source.split!r}, but the {data.kind} has "
                f"{f'the splits {names}' if names else 'no splits'}. To choose records by a column, use `where`."
            )
    kept = {file.name: data.splits[file.name] for file in chosen} or data.splits
    return source.model_copy(update={"data": Data(data.kind, kept)})
