"""The commits at which a state's sources on the hub were read, so that a resume reads the same ones."""

from collections.abc import Callable

from raypipe.config.hub import NO_COMMIT, Commits, Repository
from raypipe.errors import ConfigError, DataError, RaypipeError, StateError, StorageError
from raypipe.loader.state_format import State
from raypipe.sources.source import Source
from raypipe.util.digest import digest
from raypipe.util.threads import Result


def store_commits(source: Source) -> list[str]:
    """Gives an item for each repository: digests of its name and of its revision, and then the commit."""
    return [f"{_name(repository)}:{commit}" for repository, commit in source.commits.items()]


def may_depend_on_commit(error: RaypipeError) -> bool:
    """Tells whether an error in opening a pipeline might not occur at another commit."""
    return isinstance(error, ConfigError | DataError) and not isinstance(error, StorageError)


def open_at_commits(saved: State, newest: Commits, read: Callable[[Commits], Result], may_change: bool) -> Result:
    """Gives what `read` opens at the state's commits. With `may_change`, a commit that cannot be kept is given up.

    A state has only digests of its repositories' names, so they are learnt by opening the sources. `newest` has those
    that are known already. `read` adds any others to its argument, even if it then fails.
    """
    listed = _choose_commits(saved, newest, may_change)
    try:
        opened = read(listed)
        if _choose_commits(saved, listed | newest, may_change) == listed:
            return opened
    except RaypipeError as error:
        if not may_depend_on_commit(error):
            raise
        if _choose_commits(saved, listed | newest, may_change) == listed:
            moved = [f"{listed[one]:.40} of {one.id}" for one, commit in newest.items() if commit != listed[one]]
            if not moved:
                raise
            if may_change:
                return read(listed | newest)
            raise StateError(
                f"The state was saved at the commit {', '.join(moved)}, at which the sources cannot be read: {error} "
                "To go on with the newest commit, pass allow_source_changes=True."
            ) from error
    return open_at_commits(saved, listed | newest, read, may_change)


def _choose_commits(saved: State, newest: Commits, may_change: bool) -> Commits:
    """Gives the state's commit for each repository that it knows, and the newest for any other."""
    stored = {name: commit for one in saved.sources for name, _, commit in (at.rpartition(":") for at in one.commits)}
    wanted = {repository: stored.get(_name(repository), commit) for repository, commit in newest.items()}
    dropped = stored.keys() - set(map(_name, wanted))
    for repository, commit in wanted.items():
        then = [stored[name] for name in dropped if name.startswith(_name(repository).partition(":")[0])]
        if then and commit not in (*then, NO_COMMIT) and _name(repository) not in stored and not may_change:
            raise StateError(
                f"The state was saved at the commit {then[0]:.40} of {repository.id}, but the revision "
                f"{repository.revision!r} is the commit {commit}. Set sources.revision back, or to the former commit. "
                "To go on with the new one, pass allow_source_changes=True."
            )
    return wanted


def _name(repository: Repository) -> str:
    return f"{digest(repository.type, repository.id)[:6]}:{digest(repository.revision)[:6]}"
