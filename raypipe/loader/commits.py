"""The commits at which a state's sources on the hub were read, so that a resume reads the same ones."""

from collections.abc import Callable

from raypipe.config.hub import Commits, Repository
from raypipe.errors import ConfigError, DataError, StateError, StorageError
from raypipe.loader.state_format import State
from raypipe.sources.source import Source
from raypipe.stages.metadata import Metadata
from raypipe.util.digest import digest


def store_commits(source: Source) -> list[str]:
    """Gives an item for each repository: digests of its name and of its revision, and then the commit."""
    return [f"{_name(repository)}:{commit}" for repository, commit in source.commits.items()]


def open_at_commits(saved: State, now: Metadata, read: Callable[[Commits], Metadata], may_change: bool) -> Metadata:
    """Gives the metadata at the state's commits. With `may_change`, one that cannot be kept is given up."""
    stored = {name: commit for one in saved.sources for name, _, commit in (at.rpartition(":") for at in one.commits)}
    wanted = {repository: stored.get(_name(repository), commit) for repository, commit in now.commits.items()}
    dropped = stored.keys() - set(map(_name, wanted))
    for repository, commit in wanted.items():
        then = [stored[name] for name in dropped if name.startswith(_name(repository).partition(":")[0])]
        if then and commit not in then and _name(repository) not in stored and not may_change:
            raise StateError(
                f"The state was saved at the commit {then[0]:.40} of {repository.id}, but the revision "
                f"{repository.revision!r} is the commit {commit}. Set sources.revision back, or to the former commit. "
                "To go on with the new one, pass allow_source_changes=True."
            )
    if wanted == now.commits:
        return now
    try:
        return read(wanted)
    except (ConfigError, DataError) as error:
        if isinstance(error, StorageError):
            raise
        if may_change:
            return now
        moved = [f"{commit:.40} of {one.id}" for one, commit in wanted.items() if commit != now.commits[one]]
        raise StateError(
            f"The state was saved at the commit {', '.join(moved)}, at which the sources cannot be read: {error} "
            "To go on with the newest commit, pass allow_source_changes=True."
        ) from error


def _name(repository: Repository) -> str:
    return f"{digest(repository.type, repository.id)[:6]}:{digest(repository.revision)[:6]}"
