"""The commits of a run's hub data sets, in a file beside its manifests.

A job looks at its data before it has found its checkpoint. With this file, it then never meets a later push.
"""

from raypipe.config import Config
from raypipe.config.hub import SCHEME, Commits, Repository
from raypipe.export.destination import Destination
from raypipe.sources.cataloguing import digest_of_listing
from raypipe.util.digest import digest


class CommitPins:
    def __init__(self, config: Config, folder: str) -> None:
        self._destination = Destination(folder, config.storage)
        self.repositories = {
            repository: digest_of_listing(source)
            for source in config.sources
            for path in source.paths
            if not source.manifest and path.startswith(SCHEME) and (repository := Repository.of(path[len(SCHEME) :]))
        }
        """Each has a digest of the settings that choose its files. Other settings may need a later commit."""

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
