"""The commits of a run's hub data sets, in files beside the run's manifests.

A job opens its data before it has found its checkpoint. These files keep a restarted job from opening a commit that was
pushed after the run began.
"""

from raypipe.config import Config
from raypipe.config.hub import SCHEME, Commits, Repository
from raypipe.export.destination import Destination
from raypipe.sources.cataloguing import digest_of_listing
from raypipe.util.digest import digest


class CommitPins:
    """Reads and writes a folder's `.commit` files, one for each hub repository of a config."""

    def __init__(self, config: Config, folder: str) -> None:
        self._destination = Destination(folder, config.storage)
        self.repositories = {
            repository: digest_of_listing(source)
            for source in config.sources
            for path in source.paths
            if not source.manifest and path.startswith(SCHEME) and (repository := Repository.of(path[len(SCHEME) :]))
        }
        """A digest of the settings that choose each repository's files. If those change, a new commit is pinned."""

    def read(self) -> Commits:
        """Gives the commits that were written before. A repository that has no file yet is left out."""
        stored = {repository: self._destination.read(self._name(repository)) for repository in self.repositories}
        return {repository: content.decode().strip() for repository, content in stored.items() if content}

    def write(self, commits: Commits) -> None:
        for repository, commit in commits.items() - self.read().items():
            if repository in self.repositories:
                self._destination.write(self._name(repository), f"{commit}\n".encode())

    def _name(self, repository: Repository) -> str:
        return f"{digest(repository.root, self.repositories[repository])}.commit"
